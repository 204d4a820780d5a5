"""A semiring product's first derivatives, as further semiring products.

With terms t[i, k, j] = f(a[i, k], b[k, j]), the gradient of their sum over k is
da[i, k] = sum over j of c[i, j] * df/da. That is a product of `c` and `b`, whose term also reads
`a`. For a minimum, only the terms that equal it count, and `c` is divided by their number. So two
products come first, of which one finds the minimum and the other counts those terms.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.fusion.terms import semiring_of
from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.gemm import Gemm, Input, Operand
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.reference.semiring import Expression


class Products:
    """The derivatives at `primals`, which are both operands and then the captured scalars."""

    def __init__(self, gemm: Gemm, primals: Sequence[jax.Array]) -> None:
        self._gemm, self._primals, self._expression = gemm, primals, Expression.of(gemm)
        labels = gemm.lhs.labels, gemm.rhs[0].labels
        self._matrices = list(map(Operand, primals[:2], labels))
        self._best: list[Operand] = []  # A sum has no best term.
        if (reduce := self._expression.reduce) != "sum":
            best = self._product(self._term, self._matrices, gemm.dtype, reduce=reduce)
            self._best = [Operand(best, gemm.out)]

    def tangent(self, moving: Mapping[int, jax.Array]) -> jax.Array:
        """Returns the result's tangent, given those of the primals at some positions."""

        def part(position: int, dot: jax.Array) -> jax.Array:
            def term(*values: jax.Array) -> Any:
                function, primal = self._counted(position, *values[: len(fixed)])
                return jax.jvp(function, [primal], [values[-1] if dots else dot])[1]

            fixed = [*self._matrices, *self._best]
            dots = [replace(self._matrices[position], data=dot)] if position < 2 else []
            return self._product(term, fixed + dots, self._expression.dtype)

        return self._shared(functools.reduce(lax.add, map(part, moving, moving.values())))

    def cotangents(self, cotangent: jax.Array, positions: Sequence[int]) -> list[jax.Array]:
        """Returns the cotangents of the primals at these positions."""
        weights = Operand(self._shared(cotangent), self._gemm.out)

        def part(position: int) -> jax.Array:
            def term(weight: jax.Array, other: jax.Array, own: jax.Array, *best: Any) -> Any:
                x, y = (other, own) if side else (own, other)
                return jax.vjp(*self._counted(position, x, y, *best))[1](weight)[0]

            side, primal = int(position == 1), self._primals[position]
            own, other = self._matrices[side], self._matrices[1 - side]
            operands = [weights, other, own, *self._best]
            if position < 2:
                return self._product(term, operands, primal.dtype, like=own)
            sums = self._product(term, operands, self._expression.dtype, like=own)
            return sums.sum().astype(primal.dtype).reshape(primal.shape)

        return list(map(part, positions))

    def _term(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.asarray(self._expression.multiply(x, y, *self._primals[2:]))

    def _counted(
        self, position: int, x: jax.Array, y: jax.Array, best: jax.Array | None = None
    ) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
        """Returns a term as a function of one primal, and that primal. Losing terms are zero."""
        primals, dtype = [x, y, *self._primals[2:]], self._expression.dtype

        def function(own: jax.Array) -> jax.Array:
            arguments = (*primals[:position], own, *primals[position + 1 :])
            term = jnp.asarray(self._expression.multiply(*arguments)).astype(dtype)
            return term if best is None else term * self._wins(x, y, best).astype(dtype)

        return function, primals[position]

    def _wins(self, x: jax.Array, y: jax.Array, best: jax.Array) -> jax.Array:
        return self._term(x, y) == best

    def _shared(self, array: jax.Array) -> jax.Array:
        """Divides each element by the number of terms that tie for it."""
        if not self._best:
            return array
        ties = self._product(self._wins, self._matrices + self._best, np.int32)
        return lax.div(array, ties.astype(array.dtype))

    def _product(
        self,
        term: Callable[..., Any],
        operands: Sequence[Operand],
        dtype: Any,
        *,
        reduce: str = "sum",
        like: Operand | None = None,
    ) -> jax.Array:
        """Returns the terms reduced to the axes of `like`, or else to those of the result."""
        semiring = semiring_of(term, [x.data for x in operands], reduce)
        if semiring is None:
            raise SideEffectError
        lhs, rhs, *others = operands
        sharding = self._gemm.out_sharding
        out: Labels = like.labels if like else self._gemm.out
        if like and sharding:
            sharding = sharding.update(spec=jax.typeof(like.data).sharding.spec)
        gemm = Gemm(
            lhs,
            (rhs,),
            out,
            np.dtype(dtype),
            semiring=replace(semiring, operands=tuple(Input(x.data, x.labels) for x in others)),
            precision=self._gemm.precision,
            out_sharding=sharding,
            kernel_required=True,  # XLA would round some terms differently, and miss their ties.
        )
        return multiply(gemm)


class SideEffectError(Exception):
    """A derivative rule has a side effect or a collective, which no product's term may have."""
