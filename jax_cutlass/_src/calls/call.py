"""Reads a call's arguments by tracing the JAX function that it stands in for.

That checks them with JAX's own errors, and settles the precision and the result's type by JAX's own
rules.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.fallback import announce_fallback
from jax_cutlass._src.lowering.handoff import Handoff, find_handoff
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.model.contraction import Contraction, DimensionNumbers
from jax_cutlass._src.model.problem import GENERAL_TYPES

Implementation = Literal["cuda", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Call:
    """All of a call but its arrays and its epilogue."""

    dimension_numbers: DimensionNumbers | None  # None for `matmul`.
    precision: Any
    preferred_element_type: Any
    keywords: tuple[tuple[str, Any], ...]  # The others for JAX's function.
    batch_invariant: bool
    implementation: Implementation

    dot: ClassVar[str] = "dot_general"  # The primitive in what `as_traced` does.

    @staticmethod
    def stands_for(dimension_numbers: DimensionNumbers | None) -> Callable[..., jax.Array]:
        return jnp.matmul if dimension_numbers is None else lax.dot_general

    @classmethod
    def checked(
        cls,
        dimension_numbers: DimensionNumbers | None,
        precision: Any,
        preferred_element_type: Any,
        batch_invariant: bool,
        implementation: Implementation,
        **keywords: Any,
    ) -> Self:
        if implementation not in (None, "cuda", "xla"):
            raise ValueError(
                f'implementation must be None, "cuda" or "xla", not {implementation!r}'
            )
        if not isinstance(batch_invariant, bool | np.bool_):
            raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
        if unknown := keywords.keys() - _parameters(cls.stands_for(dimension_numbers)):
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        for_jax = (dimension_numbers, precision, preferred_element_type, tuple(keywords.items()))
        numbers, precision, preferred, items = _hashable(for_jax)
        return cls(numbers, precision, preferred, items, bool(batch_invariant), implementation)

    def options(self) -> dict[str, Any]:
        own = {"precision": self.precision, "preferred_element_type": self.preferred_element_type}
        return dict(self.keywords) | own

    def in_jax(self) -> Callable[[Any, Any], jax.Array]:
        if self.dimension_numbers is None:
            return functools.partial(jnp.matmul, **self.options())
        return functools.partial(
            lax.dot_general, dimension_numbers=self.dimension_numbers, **self.options()
        )

    def as_traced(self) -> Callable[[Any, Any], jax.Array]:
        """It has the errors and the types of `in_jax`."""
        return self.in_jax()

    def operands(
        self, matrices: list[jax.Array], params: dict[str, Any]
    ) -> tuple[list[jax.Array], Contraction]:
        """Of our primitive, given the parameters of JAX's."""
        if self.dimension_numbers is None:
            return matmul_contraction(*matrices)
        ranks = (matrices[0].ndim, matrices[1].ndim)
        return matrices, Contraction.from_dimension_numbers(*ranks, params["dimension_numbers"])

    def multiplied_dtypes(
        self, operands: Sequence[Any], result: np.dtype[Any]
    ) -> list[np.dtype[Any]]:
        """Those that an epilogue's accumulator must hold."""
        return [jnp.result_type(x) for x in operands]

    def announce(self, handoff: Handoff) -> None:
        required = self.implementation == "cuda"
        announce_fallback(
            handoff.value, kernel_required=required, batch_invariant=self.batch_invariant
        )

    def read(self, lhs: Any, rhs: Any) -> tuple[JaxprEqn, Any, Any]:
        """JAX's own product, its canonical precision, and the result's aval."""
        traced = jax.make_jaxpr(self.as_traced())(lhs, rhs)
        (dot,) = _dots(traced.jaxpr, self.dot)
        precision = dot.params["precision"]
        if precision in (None, lax.DotAlgorithmPreset.DEFAULT):
            precision = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)
        return dot, precision, traced.out_avals[0]

    def resolve(
        self, lhs: Any, weights: Sequence[Any], stored: Sequence[Any] = ()
    ) -> Handoff | tuple[list[jax.Array], Product]:
        """The primitive's matrices and parameters, or why JAX's function must run.

        `stored` has arrays that stand for the operands, and have their leading axes.
        """
        for rhs in weights:
            dot, precision, result = self.read(lhs, rhs)
            if self.implementation == "xla":
                return Handoff.ASKED
            avals = [*(var.aval for var in dot.invars[:2]), result]
            if handoff := find_handoff(avals, precision, dict(self.keywords)):
                return handoff

        arrays = list(map(jnp.asarray, stored or (lhs, *weights)))
        if not stored:
            arrays = _converted(arrays, result.dtype)
        matrices, contraction = self.operands(arrays, dot.params)
        return matrices, Product(
            contraction,
            precision,
            dot.params["preferred_element_type"],
            result.dtype,
            result.weak_type,
            self.batch_invariant,
            kernel_required=self.implementation == "cuda",
            out_sharding=compat.explicit_sharding(result),
        )


def _converted(matrices: list[jax.Array], result: np.dtype[Any]) -> list[jax.Array]:
    """JAX converts operands to the result's type. Kernels do that only for small integers."""
    first, *others = (matrix.dtype for matrix in matrices)
    small = all(x.kind in "biu" and x.itemsize <= 4 for x in (first, result))
    if result.name not in GENERAL_TYPES or (small and {*others} == {first}):
        return matrices
    return [
        matrix if matrix.dtype == result else lax.convert_element_type(matrix, result)
        for matrix in matrices
    ]


@functools.cache
def _parameters(fn: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(fn).parameters)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    is_collection = type(value) in (list, tuple, range) or isinstance(value, Set)
    return tuple(map(_hashable, value)) if is_collection else value


def _dots(jaxpr: Jaxpr, name: str) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in compat.inner_jaxprs(equation):
            yield from _dots(inner, name)


def matmul_contraction(a: jax.Array, *weights: jax.Array) -> tuple[list[jax.Array], Contraction]:
    """An axis that broadcasts is dropped, which leaves it a free axis of the other operand."""
    row, column, summed = -1, -2, -3
    b = weights[0]

    # A batch axis is labelled by its distance from the matrices.
    a_batch, b_batch = (dict(enumerate(x.shape[-3::-1])) if x.ndim > 2 else {} for x in (a, b))

    def kept(own: dict[int, int], other: dict[int, int]) -> list[int]:
        return [label for label in reversed(own) if not own[label] == 1 != other.get(label, 1)]

    def squeezed(x: jax.Array, labels: list[int]) -> jax.Array:
        return lax.squeeze(x, [i for i in range(x.ndim - 2) if x.ndim - 3 - i not in labels])

    rows, columns = [row] * (a.ndim > 1), [column] * (b.ndim > 1)
    a_labels, b_labels = kept(a_batch, b_batch), kept(b_batch, a_batch)
    matrices = [squeezed(a, a_labels), *(squeezed(weight, b_labels) for weight in weights)]
    out = (*reversed(a_batch | b_batch), *rows, *columns)
    return matrices, Contraction((*a_labels, *rows, summed), (*b_labels, summed, *columns), out)
