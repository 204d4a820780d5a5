"""A semiring product and its derivative, in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src import compat
from jax_cutlass._src.ir.contraction import Contraction, Labels
from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.reference.elementwise import evaluate
from jax_cutlass._src.trees import filled

REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max}
DERIVATIVE = "jax_cutlass_semiring_derivative"  # The name of the call that computes it.

_COMBINATIONS = {"sum": lax.add, "min": lax.min, "max": lax.max}
# XLA takes K in slices, whose terms outnumber the operands' and the result's elements by this much.
_SLICE_GROWTH = 4
# A derivative cannot see a `vmap` around it, so it makes at least so many slices of a long K.
_LEAST_SLICES = 16
_SHORT_K = 32
# On a GPU, XLA fuses simple terms into their reductions. Those are fast only if they are long, and
# if their length is a power of two.
_FUSED_SLICES, _MAX_FUSED_TERMS = 4, 2**29
# IEEE fixes their results, and no compiler joins one to the next as it does a product to a sum.
_NEVER_CONTRACTED = frozenset(("abs", "add", "max", "min", "neg", "sub"))

# The function says which terms of a slice of K win. The array counts the winners of each element.
_Winners = tuple[Callable[..., jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Expression:
    """The plain JAX expression of a product over one contracting label."""

    multiply: Callable[..., Any]  # It takes two scalars and the captured arrays.
    reduce: str
    labels: Contraction
    dtype: Any  # The terms are reduced in this type. None leaves that to JAX.
    sharding: NamedSharding | None  # This is the result's, on an explicit mesh.
    rounds_alike: bool = False  # Whether a term has the same bits in any of XLA's fusions.
    in_derivative: bool = False
    on_gpu: bool = False  # Whether it is likely to run there, which changes only its speed.

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        """Its captured arrays are the definition's arguments, or else the function's inputs."""
        assert gemm.semiring is not None
        multiply, function = gemm.semiring.multiply, gemm.semiring.multiply.function

        def term(x: jax.Array, y: jax.Array, *captured: Any) -> Any:
            if multiply.definition:
                return jax.core.eval_jaxpr(multiply.definition.jaxpr, (), x, y, *captured)[0]
            return evaluate(filled(multiply, captured), [x, y], ())[0]

        widens = jnp.issubdtype(gemm.dtype, jnp.floating) and gemm.dtype.itemsize < 4
        is_narrow = any(node.dtype in NARROW_TYPES for node in function.nodes)
        *firsts, last = function.operations() or ["add"]
        is_fixed = _NEVER_CONTRACTED.issuperset(firsts) and last in (*_NEVER_CONTRACTED, "mul")
        rounds_alike = is_fixed and not (gemm.semiring.obstacle or is_narrow)
        dtype = np.dtype(np.float32) if widens else gemm.dtype
        return cls(
            term, gemm.semiring.reduce, gemm.contraction, dtype, gemm.out_sharding, rounds_alike
        )

    def whole(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        return self._reduced(captured, *self._arranged(lhs, rhs))

    def sliced(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        """Returns what `whole` does, without making an array of all terms."""
        reduced = functools.partial(self._reduced, captured)
        total: jax.Array = self._fold(
            reduced, _COMBINATIONS[self.reduce], *self._arranged(lhs, rhs)
        )
        return total

    def tangent(self, primals: Sequence[Any], tangents: Sequence[Any], *, on_gpu: bool) -> Any:
        """Returns the tangent that JAX's own rules give, or None if no operand has one."""
        moving = {i: dot for i, dot in enumerate(tangents) if dot is not None}
        if not moving or not jnp.issubdtype(self.dtype, jnp.inexact):
            return None

        def derivative(primals: Sequence[Any], moving: dict[int, Any]) -> Any:
            # What made the operands must not fuse into a term, and round it differently.
            primals = _isolated(primals)
            expression = dataclasses.replace(self, in_derivative=True, on_gpu=on_gpu)
            function = expression._with_same_tangent(*primals)

            def along(chosen: Sequence[int]) -> Any:
                def of_chosen(own: dict[int, Any]) -> Any:
                    return function(*(own.get(i, x) for i, x in enumerate(primals)))

                values, dots = ({i: arrays[i] for i in chosen} for arrays in (primals, moving))
                return jax.jvp(of_chosen, [values], [dots])[1]

            # XLA stores the terms that two gradients share, so each gets a loop if it could fuse.
            groups = [[i] for i in moving] if self.rounds_alike else [list(moving)]
            return functools.reduce(lax.add, map(along, groups))

        derivative.__name__ = DERIVATIVE
        return jax.jit(derivative)(primals, moving)

    def _with_same_tangent(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> Any:
        """Returns a function for the sum, or for the mean of the terms that win at these arguments.

        XLA finds those anew, since a kernel may round a term differently.
        """
        if self.reduce == "sum":
            return self.sliced
        indices = lax.iota(np.int32, lhs.shape[self.labels.lhs.index(*self.labels.contracting)])
        captured, matrices = lax.stop_gradient((captured, self._arranged(lhs, rhs)))
        find = self._winners_by_value if self.rounds_alike else self._winners_by_index
        wins, ties = find(captured, *matrices, indices)

        def mean(lhs: jax.Array, rhs: jax.Array, *scalars: Any) -> jax.Array:
            def attained(lhs: jax.Array, rhs: jax.Array, own: jax.Array) -> jax.Array:
                mask = wins(*lax.stop_gradient((lhs, rhs)), own).astype(self.dtype)
                return (self._terms(scalars, lhs, rhs) * mask).sum(self._axis)

            total = self._fold(attained, lax.add, *self._arranged(lhs, rhs), indices)
            return lax.div(total, ties.astype(self.dtype))

        return mean

    def _winners_by_value(self, captured: Sequence[Any], *arrays: jax.Array) -> _Winners:
        reduced = functools.partial(self._reduced, captured)
        best = self._fold(reduced, _COMBINATIONS[self.reduce], *arrays[:2])

        def wins(lhs: jax.Array, rhs: jax.Array, _: jax.Array) -> jax.Array:
            return self._terms(captured, lhs, rhs) == jnp.expand_dims(best, self._axis)

        return wins, self._fold(lambda *xs: wins(*xs).sum(self._axis, np.int32), lax.add, *arrays)

    def _winners_by_index(self, captured: Sequence[Any], *arrays: jax.Array) -> _Winners:
        """Two of XLA's fusions may round a term differently, so the first winner has its index."""
        axis, nowhere = self._axis, np.int32(np.iinfo(np.int32).max)

        def judged(lhs: jax.Array, rhs: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Returns the terms with their indices. Ties need the same bits in both passes."""
            exact = dataclasses.replace(self, dtype=None)._terms
            terms = _isolated(exact(*_isolated((captured, lhs, rhs))))
            places = jnp.expand_dims(own, [i for i in range(terms.ndim) if i != axis])
            return terms.astype(self.dtype), places

        def of_slices(*slices: jax.Array) -> Any:
            """Returns the best term, its least index, and how often it comes. A NaN never does."""
            terms, places = judged(*slices)
            best = REDUCTIONS[self.reduce](terms, axis)
            is_best = terms == jnp.expand_dims(best, axis)
            return best, jnp.where(is_best, places, nowhere).min(axis), is_best.sum(axis, np.int32)

        def merged(*both: Any) -> Any:
            (best, first, ties), (other, other_first, other_ties) = both
            winner = _COMBINATIONS[self.reduce](best, other)
            stays, joins = best == winner, other == winner
            first = jnp.minimum(
                jnp.where(stays, first, nowhere), jnp.where(joins, other_first, nowhere)
            )
            return winner, first, jnp.where(stays, ties, 0) + jnp.where(joins, other_ties, 0)

        found = self._fold(of_slices, merged, *arrays)
        best, first, ties = (jnp.expand_dims(x, axis) for x in found)

        def wins(*slices: jax.Array) -> jax.Array:
            terms, places = judged(*slices)
            return (places == first) | ((ties > 1) & (terms == best))

        return wins, found[2]

    @property
    def _order(self) -> Labels:
        """Returns the labels of the array of all terms."""
        return self.labels.out[:-1] + self.labels.contracting + self.labels.out[-1:]

    @property
    def _axis(self) -> int:
        return self._order.index(*self.labels.contracting)

    def _own(self, side: int) -> Labels:
        labels = self.labels.rhs if side else self.labels.lhs
        return tuple(label for label in self._order if label in labels)

    def _arranged(self, *matrices: jax.Array) -> list[jax.Array]:
        """Returns the matrices with their axes in the terms' order, sharded like the result."""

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

    def _fold(self, of_slices: Callable[..., Any], combine: Any, *arrays: jax.Array) -> Any:
        """Combines what `of_slices` makes of each slice of K. Its derivative recomputes that.

        A vector along K may follow the two matrices.
        """
        (lhs, rhs, *_), owns = arrays, (self._own(0), self._own(1), self.labels.contracting)
        sizes = dict(zip(owns[0] + owns[1], lhs.shape + rhs.shape, strict=True))
        if not all(isinstance(size, int) and size for size in sizes.values()):
            return of_slices(*arrays)
        if compat.can_transpose_checkpoints():
            of_slices = jax.checkpoint(of_slices, prevent_cse=False)
        (k,), elements = self.labels.contracting, math.prod(map(sizes.__getitem__, self.labels.out))
        length = _SLICE_GROWTH * (elements + lhs.size + rhs.size) // elements
        if self.in_derivative:
            length = min(length, max(_SHORT_K, sizes[k] // _LEAST_SLICES))
        if self.in_derivative and self.rounds_alike and self.on_gpu:
            fused = min(sizes[k] // _FUSED_SLICES, _MAX_FUSED_TERMS // elements)
            length = 2 ** (max(length, fused).bit_length() - 1)
        count = (sizes[k] - 1) // length
        first = sizes[k] - count * length

        def cut(array: jax.Array, own: Labels) -> tuple[jax.Array, jax.Array]:
            axis, shape = own.index(k), array.shape
            head, rest = lax.split(array, [first, count * length], axis)
            stacked = rest.reshape(*shape[:axis], count, length, *shape[axis + 1 :])
            return head, jnp.moveaxis(stacked, axis, 0)

        if count == 0:
            return of_slices(*arrays)
        heads, rests = zip(*map(cut, arrays, owns), strict=True)
        total, _ = lax.scan(
            lambda total, slices: (combine(total, of_slices(*slices)), None),
            of_slices(*heads),
            rests,
        )
        return total


def _isolated(tree: Any) -> Any:
    """Puts each array behind a barrier of its own.

    In `shard_map`, one barrier for all would make each vary over the mesh axes of all the others.
    """
    return jax.tree.map(lax.optimization_barrier, tree)
