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
from jax_cutlass._src.ir.gemm import Gemm, Input, Operand
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.reference.semiring import Expression
from jax_cutlass._src.trees import filled

# A term's arguments go by name. That of a primal is its position among the leaves.
Values = Mapping[int | str, Any]


class NoProductError(Exception):
    """No product can compute this derivative."""


class Products:
    """The derivatives at `primals`, which are a list of arrays for each operand, and scalars."""

    def __init__(self, gemm: Gemm, expression: Expression, primals: Sequence[Any]) -> None:
        self._gemm, self._expression, self._primals = gemm, expression, primals
        self._leaves, (left, right, *_) = jax.tree.leaves(primals), primals
        labels = [gemm.lhs.labels] * len(left) + [gemm.rhs[0].labels] * len(right)
        self._arrays = dict[int | str, Operand](enumerate(map(Operand, self._leaves, labels)))
        self._firsts = 0, len(left)  # These are the positions of each operand's first array.
        if expression.reduce != "sum":
            best = self._product(self._term, self._firsts, gemm.dtype, reduce=expression.reduce)
            self._arrays["best"] = Operand(best, gemm.out)

    def tangent(self, moving: Mapping[int, jax.Array]) -> jax.Array:
        """Returns the result's tangent, given those of the primals at some positions."""

        def part(position: int, dot: jax.Array) -> jax.Array:
            def term(values: Values) -> Any:
                function, primal = self._masked_term(position, values)
                return jax.jvp(function, [primal], [values.get("dot", dot)])[1]

            array = self._arrays.get(position)
            more = {"dot": replace(array, data=dot)} if array else {}
            return self._product(term, self._firsts, self._expression.dtype, more=more)

        return self._divided_by_ties(functools.reduce(lax.add, map(part, moving, moving.values())))

    def cotangents(self, cotangent: jax.Array, positions: Sequence[int]) -> list[jax.Array]:
        """Returns the cotangents of the primals at these positions."""
        more = {"weight": Operand(self._divided_by_ties(cotangent), self._gemm.out)}

        def part(position: int) -> jax.Array:
            def term(values: Values) -> Any:
                return jax.vjp(*self._masked_term(position, values))[1](values["weight"])[0]

            (left, right), primal = self._firsts, self._leaves[position]
            if like := self._arrays.get(position):
                factors = "weight", right if position < right else left
                return self._product(term, factors, primal.dtype, like=like, more=more)
            dtype, like = self._expression.dtype, self._arrays[left]
            sums = self._product(term, ("weight", right), dtype, like=like, more=more)
            return sums.sum().astype(primal.dtype).reshape(primal.shape)

        if any(i not in self._arrays and self._leaves[i].size != 1 for i in positions):
            raise NoProductError  # A call with a custom rule takes a whole captured array.
        return list(map(part, positions))

    def _term(self, values: Values) -> jax.Array:
        leaves = (values.get(i, leaf) for i, leaf in enumerate(self._leaves))
        return jnp.asarray(self._expression.multiply(*filled(self._primals, leaves)))

    def _wins(self, values: Values) -> Any:
        return self._term(values).astype(self._gemm.dtype) == values["best"]

    def _masked_term(self, position: int, values: Values) -> tuple[Callable[..., Any], Any]:
        """Returns a term as a function of one primal, and that primal. Losing terms are zero."""

        def function(own: jax.Array) -> jax.Array:
            term = self._term({**values, position: own}).astype(self._expression.dtype)
            return term * self._wins(values).astype(term.dtype) if "best" in values else term

        return function, values.get(position, self._leaves[position])

    def _divided_by_ties(self, array: jax.Array) -> jax.Array:
        if "best" not in self._arrays:
            return array
        ties = self._product(self._wins, self._firsts, np.int32)
        return lax.div(array, ties.astype(array.dtype))

    def _product(
        self,
        term: Callable[[Values], Any],
        factors: tuple[int | str, int | str],
        dtype: Any,
        *,
        reduce: str = "sum",
        like: Operand | None = None,
        more: Mapping[str, Operand] | None = None,
    ) -> jax.Array:
        """Returns the terms reduced to the axes of `like`, or else to those of the result.

        A term has a value of each of its own arrays and of `more`. `factors` name A and B.
        """
        arrays = self._arrays | dict(more or {})
        names = list(dict.fromkeys([*factors, *arrays]))
        lhs, rhs, *others = operands = [arrays[name] for name in names]
        semiring = semiring_of(
            lambda *values: term(dict(zip(names, values, strict=True))),
            [x.data for x in operands],
            reduce,
        )
        if semiring is None:
            raise NoProductError  # A custom rule has a side effect or a collective.
        sharding = self._gemm.out_sharding
        if like and sharding:
            sharding = sharding.update(spec=jax.typeof(like.data).sharding.spec)
        gemm = Gemm(
            lhs,
            (rhs,),
            like.labels if like else self._gemm.out,
            np.dtype(dtype),
            semiring=replace(semiring, operands=tuple(Input(x.data, x.labels) for x in others)),
            precision=self._gemm.precision,
            out_sharding=sharding,
            kernel_required=True,  # XLA would round some terms differently, and miss their ties.
        )
        return multiply(gemm)
