"""Chooses the scales and the codes for an array of values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.ir.dtypes import FP8_TYPES
from jax_cutlass._src.ir.packing import CODEBOOKS, WHOLE, Packing, block_count
from jax_cutlass._src.quantized.codes import spread

_BEYOND_CODES = 2**10  # No integer code is this large.


class Unpacked(NamedTuple):
    """A quantised array before it is packed. Its integers are signed, and 4 bits come as int8."""

    packing: Packing
    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None
    order: jax.Array | None = None
    tensor_scale: jax.Array | None = None  # It has the shape (..., 1, 1).


def round_to_codes(x: jax.Array, packing: Packing, zero_points: bool) -> Unpacked:
    """Returns codes and scales. A block that has a NaN or an infinity becomes NaN throughout."""
    wide = _without_derivative(x).astype(jnp.float32)
    low, high = _extremes(wide, packing.block)
    least, most = _code_range(packing.codes)
    is_signed = packing.codes == "int4" and not zero_points
    if zero_points:
        needed = (high / 2 - low / 2) / ((most - least) / 2)
    elif is_signed:
        # The larger extreme gets the code -8, and the other may lie half a step beyond 7.
        needed = jnp.maximum(
            jnp.maximum(high, -low) / -least, jnp.minimum(high, -low) / (most + 0.5)
        )
    else:
        needed = jnp.maximum(high / most, low / least)
    # Kernels scale int4 codes two at a time if the scales have 16 bits.
    scale_dtype = x.dtype if packing.bits == 4 and packing.codes != "nf4" else jnp.float32
    # No code may stand for more than the dtype holds, although the scale is rounded.
    largest, margin = float(jnp.finfo(x.dtype).max), 1 - float(jnp.finfo(scale_dtype).eps)
    held = jnp.minimum(needed, largest / most * margin) if packing.codes in CODEBOOKS else needed
    # This turns an infinity into NaN without a constant, which `jax.debug_nans` would refuse.
    steps = jnp.where((high == 0) & (low == 0), 0, _rounded_up(held, scale_dtype)) + 0 * needed
    signs = jnp.where(high > -low, -1, 1).astype(jnp.float32) if is_signed else 1
    divisors = jnp.where(steps > 0, steps, 1)
    # XLA may multiply by the reciprocal, which must not underflow.
    shrink = jnp.where(divisors > 4, np.float32(0.25), np.float32(1))
    exact = wide * spread(shrink, packing.block, x.shape)
    exact /= spread(divisors * shrink * signs, packing.block, x.shape)
    reach = spread(largest / jnp.maximum(divisors, largest / _BEYOND_CODES), packing.block, x.shape)
    zeros = None
    if packing.codes in CODEBOOKS:
        codes = _nearest(exact, CODEBOOKS[packing.codes])
    elif packing.codes in FP8_TYPES:
        codes = jnp.clip(exact, least, most).astype(packing.codes)
    else:
        codes = jnp.clip(jnp.round(exact), -jnp.floor(reach), jnp.floor(reach))
        if zero_points:
            zeros = jnp.clip(least - jnp.round(low / divisors), least, most)
            codes, zeros = codes + spread(zeros, packing.block, x.shape), zeros.astype(jnp.int8)
        codes = jnp.clip(codes, least, most).astype(jnp.int8)
    return Unpacked(packing, codes, (steps * signs).astype(scale_dtype), zeros)


def _code_range(name: str) -> tuple[float, float]:
    if name in CODEBOOKS:
        return min(CODEBOOKS[name]), max(CODEBOOKS[name])
    limits: Any = (jnp.finfo if name in FP8_TYPES else jnp.iinfo)(name)
    return float(limits.min), float(limits.max)


def _nearest(exact: jax.Array, codebook: Sequence[float]) -> jax.Array:
    """Returns the index of the nearest entry."""
    best, error = jnp.zeros(exact.shape, jnp.int8), jnp.full(exact.shape, jnp.inf, jnp.float32)
    for index, value in enumerate(codebook):
        is_nearer = abs(exact - value) < error
        best = jnp.where(is_nearer, np.int8(index), best)
        error = jnp.where(is_nearer, abs(exact - value), error)
    return best


def _rounded_up(scales: jax.Array, dtype: Any) -> jax.Array:
    """Returns in float32 the least positive values of `dtype` that are not under these.

    They are normal in float32, since XLA may flush other values to zero.
    """
    limits = jnp.finfo(dtype)
    scales = jnp.maximum(scales, jnp.finfo(jnp.float32).tiny)
    spare = np.uint32(2 ** (jnp.finfo(jnp.float32).nmant - limits.nmant) - 1)
    bits = (lax.bitcast_convert_type(scales, jnp.uint32) + spare) & ~spare
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    if dtype != jnp.float16:
        return rounded
    step, tiny = float(limits.smallest_subnormal), float(limits.tiny)
    return jnp.where(scales < tiny, jnp.ceil(jnp.minimum(scales, tiny) / step) * step, rounded)


def _extremes(x: jax.Array, block: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Returns the least and the greatest value of each block, counting zero among them."""
    *batch, rows, columns = x.shape
    sizes = [n if b == WHOLE else min(b, n) for n, b in zip((rows, columns), block, strict=True)]
    down, across = map(block_count, (rows, columns), block)
    padding = [(0, down * sizes[0] - rows), (0, across * sizes[1] - columns)]
    blocks = jnp.pad(x, [(0, 0)] * len(batch) + padding)
    blocks = blocks.reshape(*batch, down, sizes[0], across, sizes[1])
    # XLA may let a maximum drop a NaN, so a block that has one gets an infinite maximum.
    divisors = (~jnp.isnan(blocks).any((-3, -1))).astype(blocks.dtype)
    high = blocks.max((-3, -1), initial=0) + (1 / divisors - 1)
    return blocks.min((-3, -1), initial=0), high


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "quantize has no derivative; leave activations unquantised to let a gradient through, or "
        "pass them through jax.lax.stop_gradient"
    )
