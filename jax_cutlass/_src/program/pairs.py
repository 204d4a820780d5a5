"""Rewrites the work on pairs of a product's columns, such as RoPE, as elementwise work.

Such work slices an array into the first and the second members of its pairs, and joins two results:

    join(f(first, second), g(first, second)) = where(is_first, f(z, flip(z)), g(flip(z), z))

Here `flip` exchanges the members of each pair. It moves up to the product, whose kernel has both
members in the registers of one thread.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.program.ranges import Range, bind_with_shape, input_ranges, ranges_of
from jax_cutlass._src.program.uses import Uses, is_exact

_MAX_DEPTH = 12
# A thunk computes an array later, from a dict with the rewrite's inputs and with earlier results.
Thunk = Callable[[dict[Any, Any]], Any]
Rearrange = Callable[[jax.Array, Range], jax.Array]


class _NotPairsError(Exception):
    """The steps before a join do something else."""


def find_joins(uses: Uses, products: Container[Step]) -> list["Join"]:
    """Returns the steps that join the members of pairs, which follow from one of the products."""
    graph, found = uses.graph, []
    for step in uses.steps:
        if step.name in ("concatenate", "stack") and len(step.inputs) == 2:
            first, second = (graph.avals[value] for value in step.inputs)
            is_fixed = all(isinstance(size, int) and size for size in first.shape)
            if first == second and is_fixed and not compat.explicit_sharding(first):
                try:
                    found.append(Join(step, graph, products))
                except _NotPairsError:
                    continue
    return found


class Join:
    """A step that joins the members of pairs, and the way to compute it without slices."""

    def __init__(self, step: Step, graph: Graph, products: Container[Step]) -> None:
        self._step, self._graph, self._candidates = step, graph, products
        self._products, self._inputs = set[Step](), dict[int, None]()
        self._shape = shape = graph.avals[step.outputs[0]].shape
        self._axis = axis = step.params["dimension" if step.name == "concatenate" else "axis"]
        # In row-major order, the members of a pair lie so many elements apart.
        self._distance, self._size = math.prod(shape[axis:]) // 2, math.prod(shape)
        for name in (
            "_follows",
            "_unsliced",
            "_flipped",
            "_rearranged",
        ):  # Steps share their operands.
            setattr(self, name, functools.cache(getattr(self, name)))
        if compat.is_annotated(step.equation) or not all(map(self._follows, step.inputs)):
            raise _NotPairsError
        self._sides = [self._unsliced(value, side) for side, value in enumerate(step.inputs)]
        if len(self._products) != 1:
            raise _NotPairsError
        (self.product,) = self._products

    def splice(self, splicer: Splicer) -> None:
        def joined(*arrays: jax.Array) -> list[jax.Array]:
            given: dict[Any, Any] = dict(zip(self._inputs, arrays, strict=True))
            axis, shape = self._axis, self._shape
            paired = (*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :])
            is_second = lax.broadcasted_iota("int32", paired, axis) == 1
            sides = (side(given).reshape(paired) for side in self._sides)
            return [lax.select_n(is_second, *sides).reshape(shape)]

        splicer.splice(self._step, joined, list(self._inputs), self._step.outputs)

    def _follows(self, value: int, depth: int = 0) -> bool:
        """Returns whether the value follows from a product, elementwise or by slices into two."""
        graph, step = self._graph, self._graph.producers.get(value)
        if step is None or depth > _MAX_DEPTH or compat.is_annotated(step.equation):
            return False
        if not all(isinstance(getattr(graph.avals[x], "size", None), int) for x in step.inputs):
            return False  # It reads a token, or an array whose shape is symbolic.
        if step in self._candidates:
            return bool(graph.avals[value].size == self._size)
        size = graph.avals[value].size
        is_view = step.name in ("broadcast_in_dim", "squeeze", "transpose") or (
            step.name == "reshape" and not step.params["dimensions"]
        )
        if is_view or is_elementwise(step, graph):
            inputs = [x for x in step.inputs if graph.avals[x].size == size]
        else:
            inputs = [*step.inputs] if 2 * size == self._size and ranges_of(step, graph) else []
        return any(self._follows(x, depth + 1) for x in inputs)

    def _unsliced(self, value: int, side: int) -> Thunk:
        """Returns `f(z, flip(z))` for a value `f(first, second)`, or `f(flip(z), z)` for side 1."""
        graph, step = self._graph, self._graph.producers[value]
        shape, pairs = self._doubled_shape(graph.avals[value].shape)
        if ranges := ranges_of(step, graph):
            part, (source,) = ranges[step.outputs.index(value)], step.inputs
            half, inner = part.stop - part.start, graph.avals[source].shape[part.axis + 1 :]
            is_member = part.period == 2 * half and part.start in (0, half)
            if not is_member or half * math.prod(inner) != self._distance:
                raise _NotPairsError
            is_own = part.start == side * half
            first = part._replace(start=0, stop=half)
            thunk = self._read(source) if is_own else self._flipped(source, first)
            return lambda given: thunk(given).reshape(shape)
        if step.name == "transpose":
            return self._transposed(step, self._unsliced(step.inputs[0], side), shape)
        thunks = [
            self._unsliced(x, side) if self._follows(x) else self._doubled_table(x, pairs, shape)
            for x in step.inputs
        ]
        if step.name == "broadcast_in_dim":
            return lambda given: thunks[0](given).reshape(shape)
        return _bound(step, thunks, shape)

    def _transposed(self, step: Step, thunk: Thunk, shape: tuple[int, ...]) -> Thunk:
        """Returns the transpose of a doubled array, if it moves only axes outside the pairs."""
        order, before = step.params["permutation"], self._graph.avals[step.inputs[0]].shape
        moved = 1 + max((place for place, axis in enumerate(order) if place != axis), default=-1)
        if math.prod(before[moved:]) % self._distance:
            raise _NotPairsError
        outer, order = before[:moved], (*order[:moved], moved)
        return _once(lambda given: thunk(given).reshape(*outer, -1).transpose(order).reshape(shape))

    def _doubled_shape(self, shape: Sequence[int]) -> tuple[tuple[int, ...], Range]:
        """Returns the shape with an axis for the members of a pair, and the first's range."""
        for axis, size in enumerate(shape):
            half, rest = divmod(self._distance, math.prod(shape[axis + 1 :]))
            if half and not rest and size % half == 0:
                doubled = (*shape[:axis], size // half, 2, half, *shape[axis + 1 :])
                return doubled, Range(axis, 2 * half, 0, half)
        raise _NotPairsError

    def _flipped(self, value: int, pairs: Range) -> Thunk:
        graph, step = self._graph, self._graph.producers[value]
        if step in self._candidates:
            self._products.add(step)
            return self._rearranged(value, pairs, _flip)
        if graph.avals[value].size != self._size:  # It is a slice that a later step broadcasts.
            raise _NotPairsError
        if step.name == "squeeze" or (sources := input_ranges(step, pairs, graph)) is None:
            raise _NotPairsError
        thunks = [
            self._flipped(x, own) if own and self._follows(x) else self._flipped_table(x, own)
            for x, own in zip(step.inputs, sources, strict=True)
        ]
        return _bound(step, thunks, graph.avals[value].shape)

    def _doubled_table(self, value: int, pairs: Range, shape: tuple[int, ...]) -> Thunk:
        """Returns a table in a doubled shape, with one entry for both members of a pair."""
        thunk, axes, own = self._table(value, pairs, _split)
        places = [axis + 2 * (axis > pairs.axis) for axis in axes]
        places = sorted([*places, pairs.axis + 2]) if own else places
        dtype = self._graph.avals[value].dtype
        return lambda given: lax.broadcast_in_dim(thunk(given), shape, places).astype(dtype)

    def _flipped_table(self, value: int, pairs: Range | None) -> Thunk:
        if pairs is None:
            return self._read(value)
        (thunk, axes, _), aval = self._table(value, pairs, _flip), self._graph.avals[value]
        return lambda given: lax.broadcast_in_dim(thunk(given), aval.shape, axes).astype(aval.dtype)

    def _table(
        self, value: int, pairs: Range, rearrange: Rearrange
    ) -> tuple[Thunk, list[int], bool]:
        """Returns the table that a value broadcasts, and where its axes lie in the value.

        The last result says whether it varies along the pairs' axis, and so was rearranged.
        """
        graph, axes = self._graph, list(range(self._graph.avals[value].ndim))
        while (step := graph.producers.get(value)) and (
            step.name == "broadcast_in_dim" or is_exact(step, graph)
        ):
            kept = step.params.get("broadcast_dimensions", range(len(axes)))
            value, axes = step.inputs[0], [axes[axis] for axis in kept]
        aval = graph.avals[value]
        if pairs.axis not in axes or aval.shape[own := axes.index(pairs.axis)] == 1:
            return self._read(value), axes, False
        if 2 * aval.size >= self._size:
            raise _NotPairsError
        return self._rearranged(value, pairs._replace(axis=own), rearrange), axes, True

    def _rearranged(self, value: int, pairs: Range, rearrange: Rearrange) -> Thunk:
        read = self._read(value)
        return _once(lambda given: rearrange(read(given), pairs))

    def _read(self, value: int) -> Thunk:
        self._inputs[value] = None
        return lambda given: given[value]


def _once(thunk: Thunk) -> Thunk:
    def make(given: dict[Any, Any]) -> Any:
        if make not in given:
            given[make] = thunk(given)
        return given[make]

    return make


def _bound(step: Step, thunks: Sequence[Thunk], shape: tuple[int, ...]) -> Thunk:
    return _once(lambda given: bind_with_shape(step, [thunk(given) for thunk in thunks], shape))


def _flip(array: jax.Array, pairs: Range) -> jax.Array:
    """Returns the array with the members of each pair exchanged."""
    before, after = array.shape[: pairs.axis], array.shape[pairs.axis + 1 :]
    members = array.reshape(*before, -1, 2, pairs.stop, *after)
    return lax.rev(members, [pairs.axis + 1]).reshape(array.shape)


def _split(array: jax.Array, pairs: Range) -> jax.Array:
    """Returns an array with an entry for each pair, with its axis split around that of a pair."""
    before, after = array.shape[: pairs.axis], array.shape[pairs.axis + 1 :]
    return array.reshape(*before, -1, pairs.stop, *after)
