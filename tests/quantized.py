"""Quantised operands whose values the tests know without asking the product."""

import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc

E2M1, E4M3, E5M2, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"


def quantized(*shape, codes="int4", block=(128, 1), dtype="bfloat16", scales=None, seed=0):
    """A QuantizedArray, and its values in float64. Products of such values are exact in float32."""
    rng = np.random.default_rng([seed, *shape])
    least, most = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}.get(
        codes, (-4, 4)
    )
    numbers = rng.integers(least, most + 1, shape)
    down, across = (
        size if step == -1 else step for size, step in zip(shape[-2:], block, strict=True)
    )
    rows, columns = np.arange(shape[-2])[:, None] // down, np.arange(shape[-1]) // across
    blocks = (*shape[:-2], rows.max() + 1, columns.max() + 1)
    factors = rng.choice([-0.5, 0.25, 0.5, 1], blocks)
    zeros = rng.integers(least, most + 1, blocks) * (least == 0)
    array = jc.QuantizedArray.from_scaled(
        numbers.astype(jnp.dtype(codes)),
        factors.astype(jnp.dtype(scales or dtype)),
        block,
        zero_points=zeros if least == 0 else None,
        dtype=dtype,
    )
    return array, (numbers - zeros[..., rows, columns]) * factors[..., rows, columns]


def product(a, b, **options):
    """On our kernels, or an error."""
    return jc.matmul(a, b, implementation="cuda", **options)
