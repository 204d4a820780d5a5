"""Evaluates a kernel's function with JAX, on arrays of any one shape."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_cutlass._src.model.function import ACCUMULATOR, CONSTANT, OPERAND, Function

_CASTS = {"bitcast": lax.bitcast_convert_type, "convert": lax.convert_element_type}
# Each other operation is the function of its name in `jax.lax`.
_SPELLINGS: dict[str, Any] = {
    "bit_and": lax.bitwise_and,
    "bit_not": lax.bitwise_not,
    "bit_or": lax.bitwise_or,
    "bit_xor": lax.bitwise_xor,
    "multiply_add": getattr(lax, "fmuladd", None),  # A JAX that lacks it makes none.
    "relaxed_erfc": lax.erfc,
    "relaxed_logistic": lax.logistic,
    "relaxed_one_plus_tanh": lambda x: lax.add(lax.full_like(x, 1), lax.tanh(x)),
    "round_away": lax.round,
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lax.select_n,
}


def evaluate(
    function: Function,
    accumulators: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    constants: Sequence[Any],
) -> list[jax.Array]:
    """Traced and fused again, this gives a kernel that computes the same bits."""
    filled = [lax.full(accumulators[0].shape, constant) for constant in constants]
    sources = {ACCUMULATOR: accumulators, OPERAND: operands, CONSTANT: filled}
    values: list[jax.Array] = []
    for operation, dtype, arguments in function.nodes:
        if operation in sources:
            values.append(lax.convert_element_type(sources[operation][arguments[0]], dtype))
        elif operation in _CASTS:
            values.append(_CASTS[operation](values[arguments[0]], dtype))
        else:
            spelled = _SPELLINGS.get(operation) or getattr(lax, operation)
            values.append(spelled(*(values[argument] for argument in arguments)))
    return [values[result] for result in function.results]
