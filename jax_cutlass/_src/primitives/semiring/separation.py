"""Separates a semiring's term into the steps that read one operand, and those that read both.

The plain expression runs the first kind before it broadcasts. So their derivatives get the sum of
all terms' cotangents, which matters to a custom rule, a cast to 16 bits or a singularity.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph
from jax_cutlass._src.reference.semiring import isolated

# These bits say what a value depends on.
_LHS, _RHS, _CAPTURED = 1, 2, 4
_BOTH = _LHS | _RHS


class SeparatedTerm:
    """The jaxpr takes a value of each operand, and then the captured arrays."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._graph = graph = Graph(jaxpr, inlines=_inlines, opens=False)
        reads = dict.fromkeys(range(len(jaxpr.invars)), _CAPTURED) | {0: _LHS, 1: _RHS}
        crossing = [*graph.outputs]
        for step in graph.steps:
            own = functools.reduce(int.__or__, (reads.get(x, 0) for x in step.inputs), 0)
            if own & _BOTH and not all(_is_number(graph.avals[x]) for x in step.outputs):
                own |= _BOTH
            reads |= dict.fromkeys(step.outputs, own)
            crossing += step.inputs if own & _BOTH == _BOTH else ()

        def values(operands: int) -> list[int]:
            return sorted({x for x in crossing if reads.get(x) and reads[x] & _BOTH == operands})

        self._values = values(_LHS) or [0], values(_RHS) or [1], values(0)

    def parts(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> list[Any]:
        """Returns the arguments of `joint`, with each operand's values as whole arrays."""
        known = dict(enumerate(captured, 2))

        def of_operand(side: int, array: jax.Array) -> list[jax.Array]:
            def function(value: jax.Array) -> list[Any]:
                return self._graph.evaluate(known | {side: value}, self._values[side])

            mapped = functools.reduce(lambda f, _: jax.vmap(f), range(array.ndim), function)
            pairs = zip(self._values[side], mapped(array), strict=True)
            return [array if value == side else isolated(made) for value, made in pairs]

        scalars = zip(
            self._values[2], self._graph.evaluate({**known}, self._values[2]), strict=True
        )
        others = (made if value in known else isolated(made) for value, made in scalars)
        return [of_operand(0, lhs), of_operand(1, rhs), *others]

    def joint(self, left: Sequence[Any], right: Sequence[Any], *captured: Any) -> Any:
        """Returns the term."""
        given = zip(jax.tree.leaves(self._values), (*left, *right, *captured), strict=True)
        return self._graph.evaluate(dict(given), self._graph.outputs)[0]


def _inlines(equation: JaxprEqn) -> bool:
    """A derivative saves no terms, so a checkpoint has no effect on it."""
    return compat.is_plain_jit(equation) or equation.primitive.name == "remat2"


def _is_number(aval: Any) -> bool:
    return getattr(aval, "shape", None) == () and not jax.dtypes.issubdtype(
        aval.dtype, jax.dtypes.extended
    )
