"""`quantize`, and the checks of its arguments."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.ir.dtypes import BYTE_TYPES, NIBBLE_TYPES
from jax_cutlass._src.ir.packing import Packing
from jax_cutlass._src.quantized.array import QuantizedArray
from jax_cutlass._src.quantized.form import VALUE_TYPES, checked_block
from jax_cutlass._src.quantized.rounding import round_to_codes


def quantize(x: ArrayLike, dtype: DTypeLike, block_shape: tuple[int, int]) -> QuantizedArray:
    """Rounds each block of `x` to the nearest codes, with a scale that just holds its extremes.

    Args:
        x: Matrices in float32, bfloat16 or float16. Weights have the shape (..., K, N).
        dtype: Of the codes: int4, int8, float4_e2m1fn, "nf4", float8_e4m3fn or float8_e5m2. With
            uint4 and uint8, each block also has a zero point.
        block_shape: The rows and columns that share a scale. -1 stands for the whole axis.
    """
    name, block, array = checked_codes(dtype), checked_block(block_shape), jnp.asarray(x)
    if array.dtype.name not in VALUE_TYPES:
        raise TypeError(f"quantize takes float32, bfloat16 or float16 values, not {array.dtype}")
    if array.ndim < 2:
        raise ValueError(f"quantize takes matrices, not an array of shape {array.shape}")
    result: QuantizedArray = _quantize(array, Packing(name.lstrip("u"), block), name[0] == "u")
    return result


def checked_codes(dtype: DTypeLike) -> str:
    """Returns the name of a type of codes that `quantize` can make."""
    name = "nf4" if isinstance(dtype, str) and dtype == "nf4" else jnp.dtype(dtype).name
    if name not in (known := (*NIBBLE_TYPES, "uint4", "uint8", *BYTE_TYPES)):
        raise TypeError(f"codes must be one of {', '.join(known)}, not {name}")
    return name


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(x: jax.Array, packing: Packing, zero_points: bool) -> QuantizedArray:
    def packed(x: jax.Array) -> QuantizedArray:
        return QuantizedArray._packed(round_to_codes(x, packing, zero_points), x.dtype)

    return compat.sharded_like_first(packed)(x)
