"""Chooses the scales and the codes for an array of values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cutlass._src.model.packing import FP8_TYPES, WHOLE, Packing, block_count
from jax_cutlass._src.quantized.codes import spread


class Unpacked(NamedTuple):
    """A quantised array before it is packed. Its integers are signed, and int4 comes as int8."""

    packing: Packing
    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None
    order: jax.Array | None = None


def round_to_codes(x: jax.Array, packing: Packing, zero_points: bool) -> Unpacked:
    """A block that has a NaN or an infinity becomes NaN throughout."""
    floats = packing.codes in FP8_TYPES
    limits: Any = (jnp.finfo if floats else jnp.iinfo)(packing.codes)
    least, most = float(limits.min), float(limits.max)
    wide = _without_derivative(x).astype(jnp.float32)
    low, high = _extremes(wide, packing.block)
    if zero_points:
        needed = high / (most - least) - low / (most - least)
    else:
        needed = jnp.maximum(high / most, low / least)
    # Kernels scale int4 codes two at a time if the scales have 16 bits.
    scale_dtype = x.dtype if packing.codes == "int4" else jnp.dtype(jnp.float32)
    scales = jnp.where(jnp.isfinite(needed), _rounded(needed, scale_dtype), jnp.nan)
    divisors = jnp.where(scales > 0, scales, 1)
    # No code may stand for more than the dtype holds, although the scale was rounded.
    reach = spread(float(jnp.finfo(x.dtype).max) / divisors, packing.block, x.shape)
    codes = wide / spread(divisors, packing.block, x.shape)
    zeros = None
    if not floats:
        codes = jnp.clip(jnp.round(codes), -jnp.floor(reach), jnp.floor(reach))
    if zero_points:
        zeros = jnp.clip(least - jnp.round(low / divisors), least, most)
        codes += spread(zeros, packing.block, x.shape)
    codes = jnp.clip(codes, least, most).astype(packing.codes if floats else "int8")
    zeros = None if zeros is None else zeros.astype(jnp.int8)
    return Unpacked(packing, codes, scales.astype(scale_dtype), zeros)


def _rounded(scales: jax.Array, dtype: Any) -> jax.Array:
    """Still in float32. The barrier keeps XLA from leaving the rounding out."""
    narrow = scales.astype(dtype)
    return (narrow if dtype == jnp.float32 else jax.lax.optimization_barrier(narrow)).astype("f4")


def _extremes(x: jax.Array, block: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Of each block, and of zero."""
    *batch, rows, columns = x.shape
    sizes = [n if b == WHOLE else min(b, n) for n, b in zip((rows, columns), block, strict=True)]
    down, across = map(block_count, (rows, columns), block)
    padding = [(0, down * sizes[0] - rows), (0, across * sizes[1] - columns)]
    blocks = jnp.pad(x, [(0, 0)] * len(batch) + padding)
    blocks = blocks.reshape(*batch, down, sizes[0], across, sizes[1])
    blocks = jnp.where(jnp.isnan(blocks), jnp.inf, blocks)  # XLA may let a minimum drop a NaN.
    return blocks.min((-3, -1), initial=0), blocks.max((-3, -1), initial=0)


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "quantize has no derivative; leave activations unquantised to let a gradient through, or "
        "pass them through jax.lax.stop_gradient"
    )
