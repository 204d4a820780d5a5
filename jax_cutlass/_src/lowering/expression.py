"""A semiring product and its derivative, in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src import compat
from jax_cutlass._src.model.contraction import Contraction, Labels

REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max}
DERIVATIVE = "jax_cutlass_semiring_derivative"  # The name of the call that computes it.

_COMBINATIONS = {"sum": lax.add, "min": lax.min, "max": lax.max}
# XLA takes K in slices, whose terms outnumber the operands' and the result's elements by this much.
_SLICE_GROWTH = 4
# A derivative cannot see a `vmap` around it, so it makes at least so many slices of a long K.
_LEAST_SLICES = 16
_SHORT_DEPTH = 32


@dataclasses.dataclass(frozen=True)
class Expression:
    """The plain JAX expression of a product over one summed label."""

    multiply: Callable[..., Any]  # Of two scalars and the captured arrays.
    reduce: str
    labels: Contraction
    dtype: Any  # In which the terms are reduced. None leaves that to JAX.
    sharding: NamedSharding | None  # The result's, on an explicit mesh.
    rounds_once: bool = False  # Whether a term is one operation, which any fusion rounds alike.
    in_derivative: bool = False

    def whole(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        return self._reduced(captured, *self._arranged(lhs, rhs))

    def sliced(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        """The same, without an array of all terms."""
        reduced = functools.partial(self._reduced, captured)
        total: jax.Array = self._fold(
            reduced, _COMBINATIONS[self.reduce], *self._arranged(lhs, rhs)
        )
        return total

    def tangent(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """As JAX's own rules give it. None if no operand has one."""
        moving = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}
        if not moving or not jnp.issubdtype(self.dtype, jnp.inexact):
            return None

        def derivative(primals: Sequence[Any], moving: dict[int, Any]) -> Any:
            # What made the operands must not fuse into a term, and round it differently.
            primals = lax.optimization_barrier(primals)
            expression = dataclasses.replace(self, in_derivative=True)

            def of_moving(own: dict[int, Any]) -> jax.Array:
                return expression._with_same_tangent(
                    *(own.get(i, x) for i, x in enumerate(primals))
                )

            return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])[1]

        derivative.__name__ = DERIVATIVE
        return jax.jit(derivative)(primals, moving)

    def _with_same_tangent(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        """For a minimum or a maximum, that is the mean of the terms that attain it.

        XLA finds those anew, since a kernel may round a term differently.
        """
        if self.reduce == "sum":
            return self.sliced(lhs, rhs, *captured)
        matrices, axis = self._arranged(lhs, rhs), self._axis

        def judged(*slices: jax.Array) -> jax.Array:
            """Both passes must get the same bits, so no other work may share the terms' fusion."""
            exact = dataclasses.replace(self, dtype=None)._terms
            isolated: Any = (lambda x: x) if self.rounds_once else lax.optimization_barrier
            terms: jax.Array = isolated(exact(*isolated(lax.stop_gradient((captured, *slices)))))
            return terms.astype(self.dtype)

        def attaining(terms: jax.Array, best: jax.Array) -> jax.Array:
            return (terms == jnp.expand_dims(best, axis)).astype(self.dtype)

        def best_and_ties(*slices: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = judged(*slices)
            best = REDUCTIONS[self.reduce](terms, axis)
            return best, attaining(terms, best).sum(axis)

        def merged(*pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
            best = _COMBINATIONS[self.reduce](*(own for own, _ in pairs))
            return best, sum(jnp.where(own == best, ties, 0) for own, ties in pairs)

        best, ties = self._fold(best_and_ties, merged, *lax.stop_gradient(matrices))

        def attained(*slices: jax.Array) -> jax.Array:
            return (self._terms(captured, *slices) * attaining(judged(*slices), best)).sum(axis)

        mean: jax.Array = self._fold(attained, lax.add, *matrices) / ties
        return mean

    @property
    def _order(self) -> Labels:
        """Of the terms' axes."""
        return self.labels.out[:-1] + self.labels.summed + self.labels.out[-1:]

    @property
    def _axis(self) -> int:
        return self._order.index(*self.labels.summed)

    def _own(self, side: int) -> Labels:
        labels = self.labels.rhs if side else self.labels.lhs
        return tuple(label for label in self._order if label in labels)

    def _arranged(self, *matrices: jax.Array) -> list[jax.Array]:
        """With their axes in the terms' order, and sharded as the result is."""

        def arranged(side: int, labels: Labels) -> Any:
            matrix = lax.transpose(matrices[side], list(map(labels.index, self._own(side))))
            if self.sharding is None:
                return matrix
            splits = dict(zip(self.labels.out, self.sharding.spec, strict=True))
            spec = PartitionSpec(*map(splits.get, self._own(side)))
            return jax.sharding.reshard(matrix, self.sharding.update(spec=spec))

        return [arranged(0, self.labels.lhs), arranged(1, self.labels.rhs)]

    def _terms(self, captured: Sequence[Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        def term(x: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.asarray(self.multiply(x, y, *captured))

        mapped: Callable[..., jax.Array] = term
        for label in reversed(self._order):
            mapped = jax.vmap(mapped, [0 if label in self._own(side) else None for side in (0, 1)])
        return mapped(lhs, rhs) if self.dtype is None else mapped(lhs, rhs).astype(self.dtype)

    def _reduced(self, captured: Sequence[Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        result = REDUCTIONS[self.reduce](self._terms(captured, lhs, rhs), self._axis)
        return result if self.dtype is None else result.astype(self.dtype)

    def _fold(self, of_slices: Callable[..., Any], combine: Any, *matrices: jax.Array) -> Any:
        """Combines what `of_slices` makes of each slice of K. Its derivative recomputes that."""
        sizes = dict(
            zip(self._own(0) + self._own(1), sum((x.shape for x in matrices), ()), strict=True)
        )
        if not all(isinstance(size, int) and size for size in sizes.values()):
            return of_slices(*matrices)
        if compat.can_transpose_checkpoints():
            of_slices = jax.checkpoint(of_slices, prevent_cse=False)
        (summed,), elements = self.labels.summed, math.prod(map(sizes.__getitem__, self.labels.out))
        depth = _SLICE_GROWTH * (elements + sum(x.size for x in matrices)) // elements
        if self.in_derivative:
            depth = min(depth, max(_SHORT_DEPTH, sizes[summed] // _LEAST_SLICES))
        count = (sizes[summed] - 1) // depth
        first = sizes[summed] - count * depth

        def cut(side: int) -> tuple[jax.Array, jax.Array]:
            axis, shape = self._own(side).index(summed), matrices[side].shape
            head, rest = lax.split(matrices[side], [first, count * depth], axis)
            stacked = rest.reshape(*shape[:axis], count, depth, *shape[axis + 1 :])
            return head, jnp.moveaxis(stacked, axis, 0)

        if count == 0:
            return of_slices(*matrices)
        heads, rests = zip(cut(0), cut(1), strict=True)
        total, _ = lax.scan(
            lambda total, slices: (combine(total, of_slices(*slices)), None),
            of_slices(*heads),
            rests,
        )
        return total
