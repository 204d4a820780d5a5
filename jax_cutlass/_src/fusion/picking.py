"""`table[index_of_row]` in a ragged product's epilogue."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_cutlass._src import compat
from jax_cutlass._src.model.function import NARROW_TYPES


def picks_rows(equation: JaxprEqn) -> bool:
    """Whether it takes whole rows of a matrix, and clamps their indices."""
    if equation.primitive is not lax.gather_p:
        return False
    params, avals = equation.params, list[Any](var.aval for var in equation.invars)
    modes = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    return (
        params["dimension_numbers"] == lax.GatherDimensionNumbers((1,), (0,), (0,))
        and params["slice_sizes"] == (1, *avals[0].shape[1:])
        and params["mode"] in modes
        and avals[1].dtype == np.int32
    )


def evaluate_with_wide_gradients(jaxpr: Jaxpr, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    """As `eval_jaxpr`, but a 16-bit table's gradient is summed in float32.

    Thousands of rows add to each of its rows, which XLA does slowly and coarsely in 16 bits.
    """
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        given = list(map(read, equation.invars))
        narrow = picks_rows(equation) and given[0].dtype.name in NARROW_TYPES
        results = [_picked(equation, *given)] if narrow else compat.bind_again(equation, given)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _picked(equation: JaxprEqn, table: jax.Array, indices: jax.Array) -> Any:
    def pick(table: jax.Array, indices: jax.Array) -> Any:
        return compat.bind_again(equation, [table, indices])[0]

    def tangent(dot: jax.Array, result: jax.Array, _: jax.Array, indices: jax.Array) -> Any:
        return pick(dot.astype(np.float32), indices).astype(result.dtype)

    widened = jax.custom_jvp(pick)
    widened.defjvps(tangent, None)
    return widened(table, indices)
