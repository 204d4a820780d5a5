"""What a careful user of JAX could run in place of a plain product."""

import importlib

import jax
import jax.numpy as jnp

from benchmarks.rows import Alternative


def _pallas(clustered: bool) -> Alternative:
    """With the largest tile and the deepest pipeline that its own tuning script tries."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        # Experimental, and it needs absl, so no other row may depend on its import.
        kernel = importlib.import_module("jax.experimental.pallas.ops.gpu.hopper_matmul_mgpu")
        axes = kernel.MatmulDimension
        config = kernel.TuningConfig(
            tile_m=128,
            tile_n=128,
            tile_k=64,
            max_concurrent_steps=4,
            grid_minor_dim=axes.N,
            grid_tile_width=8,
            wg_dimension=axes.N,
            cluster_dimension=axes.M if clustered else None,
        )
        result: jax.Array = kernel.matmul(a, b, None, config)
        return result

    return Alternative("Pallas Hopper kernel" + " in clusters" * clustered, jax.jit(product))


def _padded(multiple: int) -> Alternative:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        left, right = (jnp.pad(x, [(0, -size % multiple) for size in x.shape]) for x in (a, b))
        return (left @ right)[: a.shape[0], : b.shape[1]]

    return Alternative(f"padded by hand to multiples of {multiple}", product)


PALLAS = (_pallas(clustered=False), _pallas(clustered=True))
PADDED = (_padded(8), _padded(64))
TRANSPOSED = (Alternative("weight stored transposed", lambda a, b: a @ b.T, lambda a, b: (a, b.T)),)
