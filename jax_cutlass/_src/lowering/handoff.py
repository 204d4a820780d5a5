"""Products that go to JAX's own function while tracing, and so never reach our primitive."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.epilogue import EFFECTS
from jax_cutlass._src.model.packing import FP8_TYPES
from jax_cutlass._src.model.problem import GENERAL_TYPES, PLAIN_TYPES

_SCOPE = "jax_cutlass_xla_"

# With the types that kernels take for each.
_ALGORITHMS = {
    lax.DotAlgorithmPreset.F32_F32_F32: {*PLAIN_TYPES},
    lax.DotAlgorithmPreset.TF32_TF32_F32_X3: {"float32"},
}


class Handoff(Enum):
    ASKED = 'implementation="xla" was asked for'
    DTYPE = (
        "kernels take floats of 16 or 32 bits, two operands of one fp8 type, or operands that fit "
        "into a result of bool, whole bytes, float64 or a complex type"
    )
    RAGGED_DTYPE = "ragged kernels take only float32, float16 and bfloat16 operands and results"
    ALGORITHM = (
        "the only dot algorithms that kernels follow are F32_F32_F32, on unquantised floats of 16 "
        "or 32 bits, and TF32_TF32_F32_X3, in a dense product of float32"
    )
    SHARDING = "an operand or the result has reduced or unreduced mesh axes"
    RANK = "kernels take a ragged product only of a matrix and a stack of matrices"
    MULTIPLY_EFFECTS = "multiply has a side effect or a collective"
    KEYWORD = "it has a keyword argument that only JAX implements"
    QUANTIZED_AXES = (
        "kernels take quantised weights only on the right, summed over their rows alone"
    )
    QUANTIZED_DTYPE = "quantised weights must stand for the activations' dtype, bfloat16 or float16"
    QUANTIZED_RESULT = "quantised products are made only in floats of 16 or 32 bits"
    QUANTIZED_BLOCK = "a block of quantised weights must have 32, 64, a multiple of 128 or all rows"
    QUANTIZED_ORDER = "stacked weights have an activation order (use vmap or scan over them)"
    # For these, the epilogue alone goes to XLA.
    EFFECTS = EFFECTS
    MAPPED = "a vmap over captured arrays alone, so that the product runs only once"
    MAPPED_RAGGED = "a vmap over a ragged product"


def find_handoff(
    avals: Sequence[Any], precision: Any, keywords: Mapping[str, Any]
) -> Handoff | None:
    """`avals` are the operands' and the result's, and `precision` is canonical."""
    if not _has_kernel(*(aval.dtype for aval in avals)):
        return Handoff.DTYPE
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    names = {aval.dtype.name for aval in avals}
    if is_algorithm and not names <= _ALGORITHMS.get(precision, set()):
        return Handoff.ALGORITHM
    if any(map(compat.is_reduced_or_unreduced, avals)):
        return Handoff.SHARDING
    if any(value is not None for name, value in keywords.items() if name != "out_sharding"):
        return Handoff.KEYWORD
    return None


def _has_kernel(lhs: Any, rhs: Any, result: Any) -> bool:
    if lhs == rhs and lhs.name in FP8_TYPES:
        return result.name in (*PLAIN_TYPES, *FP8_TYPES)
    names = {lhs.name, rhs.name}
    if result.name not in GENERAL_TYPES:
        return names | {result.name} <= {*PLAIN_TYPES}

    def fits(operand: Any) -> bool:
        """Integers wrap around alike whatever their signs, and JAX promotes them to any float."""
        if result.kind in "fc":
            return (
                operand.kind in "biu" or operand.name in PLAIN_TYPES or np.can_cast(operand, result)
            )
        return (
            operand.kind in ("b" if result.kind == "b" else "biu")
            and operand.itemsize <= result.itemsize
        )

    return names <= {*PLAIN_TYPES, *GENERAL_TYPES} and fits(lhs) and fits(rhs)


@contextmanager
def marked(handoff: Handoff) -> Iterator[None]:
    """Leaves the reason in the name stack, which JAX hands on to the backward products."""
    with jax.named_scope(_SCOPE + handoff.name.lower()):
        yield


def read_mark(name_stack: str) -> Handoff | None:
    found = re.search(rf"{_SCOPE}([a-z_]+)", name_stack)
    return Handoff.__members__.get(found[1].upper()) if found else None
