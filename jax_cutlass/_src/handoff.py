"""Products that go to JAX's own function while tracing, and so never reach our primitive."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import jax
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.epilogue import EFFECTS
from jax_cutlass._src.model.function import INTEGER_TYPES
from jax_cutlass._src.model.packing import BYTE_TYPES, FP8_TYPES
from jax_cutlass._src.model.problem import PLAIN_TYPES

_SCOPE = "jax_cutlass_xla_"


class Handoff(Enum):
    ASKED = 'implementation="xla" was asked for'
    DTYPE = (
        "kernels take only float32, float16 and bfloat16 operands and results, or in a dense "
        "product two operands of int8 or of one fp8 type"
    )
    ALGORITHM = "the only dot algorithm that kernels follow is F32_F32_F32, on unquantised operands"
    SHARDING = "an operand or the result has reduced or unreduced mesh axes"
    RANK = "kernels take a ragged product only of a matrix and a stack of matrices"
    KEYWORD = "it has a keyword argument that only JAX implements"
    QUANTIZED_AXES = (
        "kernels take quantised weights only on the right, summed over their rows alone"
    )
    QUANTIZED_DTYPE = "quantised weights must stand for the activations' dtype, bfloat16 or float16"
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
    if is_algorithm and precision is not lax.DotAlgorithmPreset.F32_F32_F32:
        return Handoff.ALGORITHM
    if any(map(compat.is_reduced_or_unreduced, avals)):
        return Handoff.SHARDING
    if any(value is not None for name, value in keywords.items() if name != "out_sharding"):
        return Handoff.KEYWORD
    return None


def _has_kernel(lhs: Any, rhs: Any, result: Any) -> bool:
    if lhs != rhs or lhs.name not in BYTE_TYPES:
        return {lhs.name, rhs.name, result.name} <= {*PLAIN_TYPES}
    results = INTEGER_TYPES if lhs.name == "int8" else (*PLAIN_TYPES, *FP8_TYPES)
    return result.name in results and result.itemsize <= 4


@contextmanager
def marked(handoff: Handoff) -> Iterator[None]:
    """Leaves the reason in the name stack, which JAX hands on to the backward products."""
    with jax.named_scope(_SCOPE + handoff.name.lower()):
        yield


def read_mark(name_stack: str) -> Handoff | None:
    found = re.search(rf"{_SCOPE}([a-z_]+)", name_stack)
    return Handoff.__members__.get(found[1].upper()) if found else None
