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
from jax_cutlass._src.reference.reduction import extreme
from jax_cutlass._src.trees import filled

REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max}
DERIVATIVE = "jax_cutlass_semiring_derivative"  # The name of the call that computes it.

_COMBINATIONS = {"sum": lax.add, "min": lax.min, "max": lax.max}
# XLA takes K in slices, whose terms outnumber the operands' and the result's elements by this much.
_SLICE_GROWTH = 4
# A derivative cannot see a `vmap` around it, so it makes at least so many slices of a long K.
_LEAST_SLICES = 16
_SHORT_K = 32

# The best term, the least index that has it, and how many do. For a NaN, none does.
_Winners = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Expression:
    """The plain JAX expression of a product over one contracting label.

    An operand may also be a list of arrays of one shape, of which `multiply` takes a value each.
    """

    multiply: Callable[..., Any]  # It takes two scalars and the captured arrays.
    reduce: str
    labels: Contraction
    dtype: Any  # The terms are reduced in this type. None leaves that to JAX.
    sharding: NamedSharding | None  # This is the result's, on an explicit mesh.
    rounds_once: bool = False  # Whether a term is one operation, which any fusion rounds alike.
    in_derivative: bool = False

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
        rounds_once = len(function.operations()) <= 1 and not (is_narrow or gemm.semiring.obstacle)
        dtype = np.dtype(np.float32) if widens else gemm.dtype
        reduce, sharding = gemm.semiring.reduce, gemm.out_sharding
        return cls(term, reduce, gemm.contraction, dtype, sharding, rounds_once)

    def whole(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        return self._reduced(captured, *self._arranged(lhs, rhs))

    def sliced(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        """Returns what `whole` does, without making an array of all terms."""
        reduced = functools.partial(self._reduced, captured)
        total: jax.Array = self._fold(
            reduced, _COMBINATIONS[self.reduce], *self._arranged(lhs, rhs)
        )
        return total

    def tangent(self, primals: Sequence[Any], moving: dict[int, Any]) -> Any:
        """Returns the tangent that JAX's own rules give, from those of some of the leaves."""

        def derivative(primals: Sequence[Any], moving: dict[int, Any]) -> Any:
            def of_moving(own: dict[int, Any]) -> Any:
                arguments = filled(primals, (own.get(i, x) for i, x in enumerate(leaves)))
                return dataclasses.replace(self, in_derivative=True)._with_same_tangent(*arguments)

            leaves = jax.tree.leaves(primals)
            return jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])[1]

        derivative.__name__ = DERIVATIVE
        return jax.jit(derivative)(primals, moving)

    def _with_same_tangent(self, lhs: jax.Array, rhs: jax.Array, *captured: Any) -> jax.Array:
        """Returns the sum, or the mean of the terms that attain the minimum or the maximum.

        XLA finds those anew, since a kernel may round a term differently. So may two of XLA's own
        fusions, which is why the first winner is known by its index and not by its value.
        """
        if self.reduce == "sum":
            return self.sliced(lhs, rhs, *captured)
        matrices, axis = self._arranged(lhs, rhs), self._axis
        indices = lax.iota(np.int32, _shape(lhs)[self.labels.lhs.index(*self.labels.contracting)])
        nowhere = np.int32(np.iinfo(np.int32).max)

        def judged(lhs: jax.Array, rhs: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Returns the terms with their indices. Ties need the same bits in both passes."""
            exact = dataclasses.replace(self, dtype=None)._terms
            apart: Any = (lambda x: x) if self.rounds_once else isolated
            terms = apart(exact(*apart(lax.stop_gradient((captured, lhs, rhs)))))
            places = jnp.expand_dims(own, [i for i in range(terms.ndim) if i != axis])
            return terms.astype(self.dtype), jnp.zeros_like(terms, np.int32) + places

        def merged(*both: Any) -> _Winners:
            (best, first, ties), (other, other_first, other_ties) = both
            winner = _COMBINATIONS[self.reduce](best, other)
            stays, joins = best == winner, other == winner
            first = lax.min(_where(stays, first, nowhere), _where(joins, other_first, nowhere))
            return winner, first, lax.add(_where(stays, ties, 0), _where(joins, other_ties, 0))

        def winners(*slices: jax.Array) -> Any:
            terms, places = judged(*slices)
            worst = extreme(self.dtype, greatest=self.reduce == "min")
            each = (terms, places, jnp.ones_like(places))
            return lax.reduce(each, (worst, nowhere, np.int32(0)), merged, [axis])

        found = self._fold(winners, merged, *lax.stop_gradient(matrices), indices)
        best, first, ties = (jnp.expand_dims(x, axis) for x in found)

        def attained(lhs: jax.Array, rhs: jax.Array, own: jax.Array) -> jax.Array:
            terms, places = judged(lhs, rhs, own)
            wins = (places == first) | ((ties > 1) & (terms == best))
            return (self._terms(captured, lhs, rhs) * wins.astype(self.dtype)).sum(axis)

        total = self._fold(attained, lax.add, *matrices, indices)
        return lax.div(total, found[2].astype(self.dtype))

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

        def arranged(side: int, matrix: jax.Array) -> Any:
            labels = self.labels.rhs if side else self.labels.lhs
            matrix = lax.transpose(matrix, list(map(labels.index, self._own(side))))
            if self.sharding is None:
                return matrix
            splits = dict(zip(self.labels.out, self.sharding.spec, strict=True))
            spec = PartitionSpec(*map(splits.get, self._own(side)))
            return jax.sharding.reshard(matrix, self.sharding.update(spec=spec))

        return [jax.tree.map(functools.partial(arranged, i), x) for i, x in enumerate(matrices)]

    def _terms(self, captured: Sequence[Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        def term(x: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.asarray(self.multiply(x, y, *captured))

        owns = self._own(0), self._own(1)
        dtypes = {x.dtype.name for x in jax.tree.leaves((lhs, rhs))}
        if self.in_derivative and dtypes & {*NARROW_TYPES}:
            # The gradient sums over the broadcast axes, which must not happen in 16 bits.
            lhs, rhs = _broadcast_in_float32((lhs, rhs), owns, self._order)
            owns = self._order, self._order
        mapped: Callable[..., jax.Array] = term
        for label in reversed(self._order):
            mapped = jax.vmap(mapped, [0 if label in own else None for own in owns])
        return mapped(lhs, rhs) if self.dtype is None else mapped(lhs, rhs).astype(self.dtype)

    def _reduced(self, captured: Sequence[Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        result = REDUCTIONS[self.reduce](self._terms(captured, lhs, rhs), self._axis)
        return result if self.dtype is None else result.astype(self.dtype)

    def _fold(self, of_slices: Callable[..., Any], combine: Any, *arrays: jax.Array) -> Any:
        """Combines what `of_slices` makes of each slice of K. Its derivative recomputes that.

        A vector along K may follow the two matrices.
        """
        (lhs, rhs, *_), owns = arrays, (self._own(0), self._own(1), self.labels.contracting)
        sizes = dict(zip(owns[0] + owns[1], _shape(lhs) + _shape(rhs), strict=True))
        if not all(isinstance(size, int) and size for size in sizes.values()):
            return of_slices(*arrays)
        if compat.can_transpose_checkpoints():
            of_slices = jax.checkpoint(of_slices, prevent_cse=False)
        (k,), elements = self.labels.contracting, math.prod(map(sizes.__getitem__, self.labels.out))
        stored = elements + math.prod(_shape(lhs)) + math.prod(_shape(rhs))
        length = _SLICE_GROWTH * stored // elements
        if self.in_derivative:
            length = min(length, max(_SHORT_K, sizes[k] // _LEAST_SLICES))
        count = (sizes[k] - 1) // length
        first = sizes[k] - count * length

        def cut(array: jax.Array, own: Labels) -> tuple[jax.Array, jax.Array]:
            axis, shape = own.index(k), array.shape
            head, rest = lax.split(array, [first, count * length], axis)
            stacked = rest.reshape(*shape[:axis], count, length, *shape[axis + 1 :])
            return head, jnp.moveaxis(stacked, axis, 0)

        if count == 0:
            return of_slices(*arrays)
        pairs = [
            cut(x, own)
            for tree, own in zip(arrays, owns, strict=False)
            for x in jax.tree.leaves(tree)
        ]
        heads, rests = (filled(arrays, parts) for parts in zip(*pairs, strict=True))
        total, _ = lax.scan(
            lambda total, slices: (combine(total, of_slices(*slices)), None),
            of_slices(*heads),
            rests,
        )
        return total


def _where(condition: jax.Array, value: jax.Array, otherwise: Any) -> jax.Array:
    """`jnp.where` is a call, and XLA's compiler crashes on one inside an unused reduction."""
    return lax.select(condition, value, lax.full_like(value, otherwise))


def _shape(operand: Any) -> tuple[int, ...]:
    return tuple(jax.tree.leaves(operand)[0].shape)


def _broadcast_in_float32(operands: Any, owns: Sequence[Labels], order: Labels) -> Any:
    """Returns the operands' arrays in their own types, each with all the axes of `order`."""
    wide = [
        jnp.expand_dims(
            x.astype(np.float32) if x.dtype.name in NARROW_TYPES else x,
            [axis for axis, label in enumerate(order) if label not in own],
        )
        for operand, own in zip(operands, owns, strict=True)
        for x in jax.tree.leaves(operand)
    ]
    whole = filled(operands, jnp.broadcast_arrays(*wide))
    return jax.tree.map(lambda x, y: y.astype(x.dtype), operands, whole)


def isolated(tree: Any) -> Any:
    """Puts each array behind a barrier of its own.

    In `shard_map`, one barrier for all would make each vary over the mesh axes of all the others.
    """
    return jax.tree.map(lax.optimization_barrier, tree)
