"""The benchmark's ragged rows, and the Pallas kernels that ship with JAX for them."""

import functools
import importlib
import math
from typing import Any

import jax
import numpy as np

from benchmarks.rows import BFLOAT16, Alternative, Matmul, Numerics, Row

# A tile's rows and columns, the stages, and the columns of tiles that run together.
_PALLAS_FORWARD = ((192, 192, 2, 4), (128, 192, 4, 4), (192, 128, 4, 4), (128, 128, 5, 4))
_PALLAS_DECODE = ((64, 192, 6, 8), (64, 128, 6, 4), (64, 64, 6, 8))
_PALLAS_BACKWARD = ((128, 128, 4, 4), (128, 128, 2, 4), (64, 128, 4, 4))


def _pallas(backward: bool, rows: int, columns: int, stages: int, together: int) -> Alternative:
    def kernel(name: str, width: int) -> Any:
        # Experimental, and it needs absl, so no other row may depend on its import.
        module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu")
        return functools.partial(
            getattr(module, name),
            block_m=rows,
            block_n=columns,
            block_k=64,
            max_concurrent_steps=stages,
            grid_block_n=math.gcd(together, -(-width // columns)),
        )

    def forward(x: jax.Array, w: jax.Array, sizes: jax.Array) -> Any:
        return kernel("ragged_dot", w.shape[2])(x, w, group_sizes=sizes)

    def gradients(cotangent: jax.Array, x: jax.Array, w: jax.Array, sizes: jax.Array) -> Any:
        return (
            kernel("ragged_dot", w.shape[1])(cotangent, w, group_sizes=sizes, transpose_rhs=True),
            kernel("transposed_ragged_dot", w.shape[2])(x, cotangent, group_sizes=sizes),
        )

    name = f"Pallas ragged kernel, {rows}x{columns}, {stages} stages"
    return Alternative(name, gradients if backward else forward)


def _forward(product: Matmul, *operands: jax.Array) -> jax.Array:
    return product(*operands)


def _backward(product: Matmul, cotangent: jax.Array, x: Any, w: Any, sizes: jax.Array) -> Any:
    return jax.vjp(lambda x, w: product(x, w, sizes), x, w)[1](cotangent)


def ragged(
    name: str,
    sizes: tuple[int, int, int, int],
    floor: float | None = None,
    *,
    backward: bool = False,
    numerics: Numerics = BFLOAT16,
) -> Row:
    """Rows go to groups at random. With more than a few for each, so does a group's popularity."""
    rows, groups, n, k = sizes
    rng, decodes = np.random.default_rng(0), rows < 8 * groups
    counts = rng.multinomial(
        rows, [1 / groups] * groups if decodes else rng.dirichlet([2] * groups)
    )
    configurations = (
        _PALLAS_DECODE if decodes else _PALLAS_BACKWARD if backward else _PALLAS_FORWARD
    )
    work = f"{rows} rows in {groups} groups of {counts.min()} to {counts.max()}, N = {n}, K = {k}"
    return Row(
        name,
        "both gradients, " * backward + work,
        floor,
        numerics,
        (*[(rows, n)] * backward, (rows, k), (groups, k, n)),
        2 * rows * n * k * (1 + backward),
        _backward if backward else _forward,
        alternatives=tuple(_pallas(backward, *one) for one in configurations if floor),
        group_sizes=tuple(counts.tolist()),
        unread_bytes=int(np.sum(counts == 0)) * k * n * jax.numpy.dtype(numerics.dtype).itemsize,
    )
