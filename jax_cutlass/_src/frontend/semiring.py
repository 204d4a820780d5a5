"""Reads the arguments of `semiring_matmul`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import ASKED, UNREDUCED, Call, matmul_labelled
from jax_cutlass._src.fusion.terms import semiring_of
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.reference.semiring import REDUCTIONS, Expression
from jax_cutlass._src.trees import filled


@dataclasses.dataclass(frozen=True)
class SemiringCall(Call):
    multiply: Any = None
    reduce: str = "sum"

    stands_for: ClassVar[str | None] = None

    def with_semiring(self, multiply: Any, reduce: Any) -> "SemiringCall":
        if not callable(multiply):
            raise TypeError(f"multiply must be a function of two scalars, not {multiply!r}")
        if not isinstance(reduce, str) or reduce not in tuple(REDUCTIONS):
            raise ValueError(f'reduce must be "sum", "min" or "max", not {reduce!r}')
        # The name goes into a kernel's source, so it must be our own string and not a subclass.
        name = next(name for name in REDUCTIONS if name == reduce)
        return dataclasses.replace(self, multiply=multiply, reduce=name)

    def in_jax(self, lhs: Any, rhs: Any) -> jax.Array:
        _check_operands(lhs, rhs)
        sharding = _result_sharding(lhs, rhs)
        operands, labels = matmul_labelled([Operand(jnp.asarray(x), ()) for x in (lhs, rhs)])
        options = (self.reduce, labels, self.preferred_element_type, sharding)
        return Expression(self._term, *options).whole(*jax.tree.leaves(operands))

    as_traced = in_jax

    def multiplied_dtypes(
        self, operands: Sequence[Any], result: np.dtype[Any]
    ) -> list[np.dtype[Any]]:
        if len(dtypes := dict.fromkeys(jnp.result_type(x).name for x in operands[1:])) > 1:
            raise TypeError(
                f"a semiring's pair of weights needs one dtype, not {' and '.join(dtypes)}"
            )
        return [result]

    def resolve(
        self, lhs: Any, weights: Sequence[Any], stored: Sequence[Operand] = ()
    ) -> Gemm | str:
        if self.implementation == "xla":
            return ASKED
        result = jax.make_jaxpr(self.in_jax)(lhs, weights[0]).out_avals[0]
        operands, labels = matmul_labelled([Operand(jnp.asarray(x), ()) for x in (lhs, *weights)])
        if any(compat.is_reduced_or_unreduced(jax.typeof(x.data)) for x in operands):
            return UNREDUCED
        operands = filled(operands, compat.vary_together(*jax.tree.leaves(operands), like=result))
        semiring = semiring_of(self._term, [x.data for x in operands[:2]], self.reduce)
        if semiring is None:
            return "multiply has a side effect or a collective"
        return Gemm(
            operands[0],
            tuple(operands[1:]),
            labels.out,
            result.dtype,
            semiring=semiring,
            precision=(lax.Precision.HIGHEST, lax.Precision.HIGHEST),
            weak_type=result.weak_type,
            out_sharding=_result_sharding(lhs, weights[0]),
            kernel_required=self.implementation == "cuda",
        )

    def _term(self, x: jax.Array, y: jax.Array) -> jax.Array:
        term = self.multiply(x, y)
        if not isinstance(term, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"multiply must return one scalar, not {type(term).__name__}")
        if jnp.shape(term):
            raise ValueError(
                f"multiply must return one scalar for two scalars, but returns the shape "
                f"{jnp.shape(term)}; arrays that vary by row or column belong in the epilogue"
            )
        return jnp.asarray(term)


def _result_sharding(lhs: Any, rhs: Any) -> NamedSharding | None:
    """Returns that of a matrix product whose sum over devices leaves each the whole result.

    It traces no product, which a library that has replaced `dot_general` would take for a layer.
    """

    def outer(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        rows, columns = lax.ne(lhs, lhs).any(-1), lax.ne(rhs, rhs).any(-min(2, rhs.ndim))
        rows = rows[..., None] if rhs.ndim > 1 else rows
        columns = columns[..., None, :] if min(lhs.ndim, rhs.ndim) > 1 else columns
        rank = max(rows.ndim, columns.ndim)
        return lax.mul(*(lax.broadcast_to_rank(x.astype(np.int8), rank) for x in (rows, columns)))

    return compat.explicit_sharding(jax.make_jaxpr(outer)(lhs, rhs).out_avals[0])


def _check_operands(lhs: Any, rhs: Any) -> None:
    """Raises the types of error that `jax.numpy.matmul` does."""
    for operand in (lhs, rhs):
        if not isinstance(operand, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"semiring_matmul takes arrays, not {type(operand).__name__}")
    a, b = jnp.shape(lhs), jnp.shape(rhs)
    if not (a and b):
        raise ValueError(f"semiring_matmul takes vectors or matrices, not the shapes {a} and {b}")
    if any(x != y and 1 not in (x, y) for x, y in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"the batch axes of the shapes {a} and {b} do not broadcast")
    if a[-1] != b[-2:][0]:
        raise TypeError(
            "semiring_matmul needs the contracting dimensions to have the same shape, unlike "
            f"those of {a} and {b}"
        )
