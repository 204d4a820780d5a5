"""Quantised operands whose values the tests know without asking the product."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from tests.support import exact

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
    factors = rng.choice([2 if scales == E8M0 else -0.5, 0.25, 0.5, 1], blocks)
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


def rounding(*shape, codes, block, dtype="bfloat16", scales="float32", seed=0):
    """A QuantizedArray with every code, whose products with its scales must be rounded."""
    rng = np.random.default_rng([seed, *shape])
    array = jc.quantize(rng.normal(size=shape).astype(jnp.dtype(dtype)), codes, block)
    (packed, own, *rest), tree = jax.tree.flatten(array)
    factors = np.exp2(rng.uniform(-6, 2, own.shape)).astype(jnp.dtype(scales))
    return tree.unflatten([packed, jnp.asarray(factors), *rest])


def nvfp4(*shape, dtype="bfloat16", seed=0):
    """Weights with a tensor scale for each matrix, and their values in float64."""
    rng, (*batch, rows, columns) = np.random.default_rng([seed, *shape]), shape
    numbers = rng.choice([-6, -1.5, -0.5, 0, 0.5, 1, 2, 3, 4], shape)
    factors = rng.choice([0.5, 1.5, 4], (*batch, -(-rows // 16), columns))
    each = rng.choice([0.25, 0.5, 2], (*batch, 1, 1))
    codes, scales = numbers.astype(jnp.dtype(E2M1)), factors.astype(jnp.dtype(E4M3))
    array = jc.QuantizedArray.from_scaled(codes, scales, (16, 1), tensor_scale=each, dtype=dtype)
    return array, numbers * factors.repeat(16, -2)[..., :rows, :] * each


def is_quantized(node):
    return isinstance(node, jc.QuantizedArray)


def dense(tree):
    return jax.tree.map(
        lambda x: x.dequantize() if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


def expansions(fn, *args):
    """What `explain` says wherever the accelerated function expands a QuantizedArray."""
    rows = jc.explain(jc.accelerate(fn), *args).rows
    return [x.outcome for x in rows if "dequantises" in x.outcome or "expanded" in x.outcome]


def assert_acts_as_its_values(fn, *args, tolerance=0):
    """`tolerance` is relative to each result's largest value."""
    ours, theirs = (
        dense(jc.accelerate(fn)(*args)),
        jc.accelerate(fn, implementation="xla")(*dense(args)),
    )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    for own, other in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        most = np.nanmax(abs(exact(other)), initial=0)
        np.testing.assert_allclose(exact(own), exact(other), rtol=0, atol=tolerance * most)


def in_activation_order(seed):
    rng = np.random.default_rng(seed)
    words, groups = rng.integers(2**31, size=(32, 16), dtype=np.int32), rng.permutation(256) // 128
    scales, zeros = np.repeat([[1], [2]], 16, 1).astype(jnp.bfloat16), np.full((2, 2), 0x77777777)
    return jc.QuantizedArray.from_gptq(words, scales, zeros.astype(np.int32), groups)
