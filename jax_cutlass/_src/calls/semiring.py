"""Reads the arguments of `semiring_matmul`. `jax.numpy.matmul` checks the shapes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src import compat
from jax_cutlass._src.calls.call import Call, matmul_contraction
from jax_cutlass._src.lowering.epilogue import trace_epilogue
from jax_cutlass._src.lowering.expression import REDUCTIONS, Expression
from jax_cutlass._src.lowering.handoff import Handoff
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.semiring import Semiring
from jax_cutlass._src.model.contraction import Contraction


@dataclasses.dataclass(frozen=True)
class SemiringCall(Call):
    multiply: Any = None
    reduce: str = "sum"

    def with_semiring(self, multiply: Any, reduce: Any) -> "SemiringCall":
        if not callable(multiply):
            raise TypeError(f"multiply must be a function of two scalars, not {multiply!r}")
        if not isinstance(reduce, str) or reduce not in REDUCTIONS:
            raise ValueError(f'reduce must be "sum", "min" or "max", not {reduce!r}')
        return dataclasses.replace(self, multiply=multiply, reduce=reduce)

    def in_jax(self) -> Callable[[Any, Any], jax.Array]:
        def plain(lhs: Any, rhs: Any) -> jax.Array:
            sharding = _result_sharding(lhs, rhs)
            matrices, labels = matmul_contraction(jnp.asarray(lhs), jnp.asarray(rhs))
            return self._expression(labels, sharding).whole(*matrices)

        return plain

    def multiplied_dtypes(
        self, operands: Sequence[Any], result: np.dtype[Any]
    ) -> list[np.dtype[Any]]:
        if len(dtypes := dict.fromkeys(jnp.result_type(x).name for x in operands[1:])) > 1:
            raise TypeError(
                f"a semiring's pair of weights needs one dtype, not {' and '.join(dtypes)}"
            )
        return [result]

    def resolve(
        self, lhs: Any, weights: Sequence[Any], stored: Sequence[Any] = ()
    ) -> Handoff | tuple[list[jax.Array], Product]:
        if self.implementation == "xla":
            return Handoff.ASKED
        result = jax.make_jaxpr(self.in_jax())(lhs, weights[0]).out_avals[0]
        matrices, labels = matmul_contraction(*map(jnp.asarray, (lhs, *weights)))
        if any(compat.is_reduced_or_unreduced(jax.typeof(x)) for x in matrices):
            return Handoff.SHARDING
        matrices = compat.vary_together(*matrices, like=result)
        scalars = [compat.scalar_aval(jax.typeof(x)) for x in matrices[:2]]
        multiply, captured = trace_epilogue(
            lambda x, y: [self._term(x, y)], scalars, batch_invariant=True
        )
        if multiply.jaxpr.effects:
            return Handoff.MULTIPLY_EFFECTS
        return [*matrices, *captured], Product(
            labels,
            (lax.Precision.HIGHEST, lax.Precision.HIGHEST),
            None,
            result.dtype,
            result.weak_type,
            batch_invariant=False,
            kernel_required=self.implementation == "cuda",
            out_sharding=_result_sharding(lhs, weights[0]),
            semiring=Semiring(multiply, self.reduce),
        )

    def _expression(self, labels: Contraction, sharding: NamedSharding | None) -> Expression:
        return Expression(self._term, self.reduce, labels, self.preferred_element_type, sharding)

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
    """That of a matrix product, in which a sum over devices leaves each with the whole result."""

    def whole_along(matrix: jax.Array, axis: int) -> Any:
        if (sharding := compat.explicit_sharding(jax.typeof(matrix))) is None or not matrix.ndim:
            return matrix
        spec = list(sharding.spec)
        spec[max(axis, -matrix.ndim)] = None
        return jax.sharding.reshard(matrix, sharding.update(spec=PartitionSpec(*spec)))

    def product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return jnp.matmul(whole_along(lax.ne(lhs, lhs), -1), whole_along(lax.ne(rhs, rhs), -2))

    for operand in (lhs, rhs):
        if not isinstance(operand, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"semiring_matmul takes arrays, not {type(operand).__name__}")
    return compat.explicit_sharding(jax.make_jaxpr(product)(lhs, rhs).out_avals[0])
