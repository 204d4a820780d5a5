"""The element types that kernels know, by their NumPy names."""

import numpy as np

NARROW_TYPES = ("float16", "bfloat16")
# Every kernel family reads and writes these.
PLAIN_TYPES = ("float32", *NARROW_TYPES)
FLOAT_TYPES = (*PLAIN_TYPES, "float64")
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
# Hopper's tensor cores multiply these 8-bit types.
BYTE_TYPES = ("int8", *FP8_TYPES)
# Quantised weights may also have codes of these 4-bit types.
NIBBLE_TYPES = ("int4", "float4_e2m1fn", "nf4")
# Tensor cores multiply these only with mma.sync.
DOUBLE_TYPES = ("float64", "complex128")
# The SIMT kernel takes these beside the plain types.
GENERAL_TYPES = ("bool", *INTEGER_TYPES, "complex64", *DOUBLE_TYPES)
# An elementwise function computes in these. It may also convert fp8 inputs.
VALUE_TYPES = ("bool", *INTEGER_TYPES, *FLOAT_TYPES)

ELEMENT_BYTES = (
    {name: np.dtype(name).itemsize for name in ("float32", *GENERAL_TYPES)}
    | dict.fromkeys(NARROW_TYPES, 2)
    | dict.fromkeys(BYTE_TYPES, 1)
)


def accumulator_dtype(dtype: str) -> str:
    """Returns the type in which kernels accumulate values of `dtype`."""
    if dtype in (*NARROW_TYPES, *FP8_TYPES):
        return "float32"
    return dtype if dtype not in NIBBLE_TYPES and ELEMENT_BYTES[dtype] >= 4 else "int32"


def registers(dtype: str) -> int:
    """Returns how many 32-bit registers an accumulator for values of `dtype` takes."""
    return ELEMENT_BYTES[accumulator_dtype(dtype)] // 4
