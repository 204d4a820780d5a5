"""Works out what arrays of indices hold, however a program spells them.

Most follow elementwise from one source, such as the order that a sort gives. Evaluating those steps
for every value of the source shows, for example, that `x[order // k]` stays in bounds and reads
each row k times.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.views import IDENTITIES

Lookup = np.ndarray[Any, Any]

# These bound the time and the memory of the evaluation.
_MAX_DEPTH, _MAX_ENTRIES = 64, 2**24


def _divide(x: Lookup, y: Lookup) -> Lookup:
    return (x - np.fmod(x, y)) // y  # type: ignore[no-any-return]


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": np.asarray,
    "div": _divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "sign": np.sign,
    "sub": np.subtract,
    **dict.fromkeys(IDENTITIES, np.asarray),
}


class Source(NamedTuple):
    """Integers from 0 to before some limit: a value of the graph, or the inverse of that."""

    value: int
    is_permutation: bool = False
    is_inverse: bool = False

    @property
    def inverse(self) -> "Source":
        return self._replace(is_inverse=not self.is_inverse)


class Known(NamedTuple):
    """An array that is `lookup[source]` once it is flattened. Without a source, it is `lookup`."""

    source: Source | None
    lookup: Lookup

    def equals(self, source: Source | None, lookup: Lookup) -> bool:
        return self.source == source and np.array_equal(self.lookup, lookup)

    def lies_in(self, limit: int) -> bool:
        return bool(self.lookup.min() >= 0 and self.lookup.max() < limit)

    @property
    def is_iota(self) -> bool:
        """Returns whether its lookup counts from zero."""
        return np.array_equal(self.lookup.ravel(), np.arange(self.lookup.size))

    @property
    def permutation(self) -> Source | None:
        """Returns the permutation that it is, if any."""
        return self.source if self.source and self.source.is_permutation and self.is_iota else None

    @property
    def constant(self) -> Any:
        """Returns the number that fills it, or None."""
        first = self.lookup.flat[0]
        return first if (self.lookup == first).all() else None


def indexes_first_axis(step: Step, graph: Graph) -> bool:
    """Returns whether a gather or a scatter takes whole slices along its operand's first axis."""
    operand, indices = (graph.avals[value] for value in step.inputs[:2])
    numbers, batch = step.params["dimension_numbers"], indices.ndim - 1
    window = tuple(range(batch, batch + operand.ndim - 1))
    if step.name == "gather":
        is_whole = step.params["slice_sizes"] == (1, *operand.shape[1:])
        return bool(is_whole and numbers == lax.GatherDimensionNumbers(window, (0,), (0,)))
    if step.name == "scatter" and step.params["update_jaxpr"] is not None:
        return False  # It comes from `.at[].apply`.
    is_whole = graph.avals[step.inputs[2]].shape[batch:] == operand.shape[1:]
    return bool(is_whole and numbers == lax.ScatterDimensionNumbers(window, (0,), (0,)))


class Indices:
    """It also follows the values that are added to the graph later."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._known = graph, dict[int, Known | None]()

    def of(self, value: int, depth: int = 0) -> Known | None:
        if value not in self._known:
            aval = self._graph.avals[value]
            is_index = getattr(getattr(aval, "dtype", None), "kind", "") in ("b", "i", "u")
            fits = is_index and depth < _MAX_DEPTH and 0 < aval.size <= _MAX_ENTRIES
            self._known[value] = self._find(value, depth) if fits else None
        return self._known[value]

    def lies_in(self, value: int, limit: int) -> bool:
        known = self.of(value)
        return known is not None and known.lies_in(limit)

    def permutation(self, value: int) -> Source | None:
        known = self.of(value)
        return known.permutation if known else None

    def _find(self, value: int, depth: int) -> Known | None:
        graph, aval = self._graph, self._graph.avals[value]
        if value in graph.literals:
            return Known(None, np.asarray(graph.literals[value], aval.dtype))
        if (step := graph.producers.get(value)) is None:
            return None
        if step.name == "iota":
            return Known(None, np.indices(aval.shape, aval.dtype)[step.params["dimension"]])
        if step.name in ("argmax", "argmin", "top_k") and value == step.outputs[-1]:
            (axis,) = step.params.get("axes") or [step.params.get("axis", -1)]
            return self._bounded(value, graph.avals[step.inputs[0]].shape[axis] - 1)
        inputs = [self.of(x, depth + 1) for x in step.inputs]
        if step.name in _ELEMENTWISE:
            return self._elementwise(step, inputs) or self._clamped(step, inputs)
        if step.name == "sort":
            return self._sorted(step, inputs, step.outputs.index(value))
        if step.name == "scatter":
            return self._scattered(step, *inputs)
        if step.name == "gather":
            return self._gathered(step, *inputs)
        is_move = step.name in ("broadcast_in_dim", "reshape", "slice", "squeeze", "transpose")
        return self._moved(step, inputs[0]) if is_move and inputs[0] else None

    def _bounded(self, value: int, most: int) -> Known | None:
        """Returns a new source, of which nothing is known but that it lies from 0 to `most`."""
        lookup = np.arange(most + 1) if most < _MAX_ENTRIES else None
        dtype = self._graph.avals[value].dtype
        return None if lookup is None else Known(Source(value), lookup.astype(dtype))

    def _taken_from(self, value: int, known: Known) -> Known | None:
        """Returns what is known of a value that has some of these entries."""
        return self._bounded(value, int(known.lookup.max())) if known.lookup.min() >= 0 else None

    def _elementwise(self, step: Step, inputs: list[Known | None]) -> Known | None:
        aval, known = self._graph.avals[step.outputs[0]], [x for x in inputs if x]
        source, *others = {x.source for x in known if x.source} or [None]
        if others or len(known) < len(inputs):
            return None
        lookups = [x.lookup if x.source == source else x.constant for x in known]
        sizes = (self._graph.avals[i].size for i, x in zip(step.inputs, known, strict=True) if x[0])
        if any(x is None for x in lookups) or any(size != aval.size for size in sizes):
            return None
        if step.name in ("div", "rem") and not np.all(lookups[1] > 0):
            return None
        if step.name == "mul":  # Its result may have a wider type.
            lookups = [x.astype(aval.dtype) for x in lookups]
        with np.errstate(over="ignore"):
            lookup = np.asarray(_ELEMENTWISE[step.name](*lookups)).astype(aval.dtype)
        return Known(source, lookup if source else np.broadcast_to(lookup, aval.shape))

    def _clamped(self, step: Step, inputs: list[Known | None]) -> Known | None:
        low, high = inputs[0], inputs[-1]
        if step.name != "clamp" or low is None or high is None or low.lookup.min() < 0:
            return None
        return self._taken_from(step.outputs[0], high)

    def _sorted(self, step: Step, inputs: list[Known | None], place: int) -> Known | None:
        keys, own, value = inputs[0], inputs[place], step.outputs[place]
        if own is None:
            return None
        if own.source or own.lookup.ndim != 1 or not own.is_iota:
            return self._taken_from(value, own)
        source = keys.permutation if keys else None
        return Known(source.inverse if source else Source(value, is_permutation=True), own.lookup)

    def _scattered(
        self, step: Step, _: Known | None, places: Known | None, updates: Known | None
    ) -> Known | None:
        source = places.permutation if places else None
        if not (source and updates and updates.source is None):
            return None
        aval = self._graph.avals[step.outputs[0]]
        is_whole = aval.ndim == 1 and aval.shape == updates.lookup.shape
        is_whole = is_whole and indexes_first_axis(step, self._graph)
        return Known(source.inverse, updates.lookup) if is_whole else None

    def _gathered(self, step: Step, operand: Known | None, places: Known | None) -> Known | None:
        aval = self._graph.avals[step.inputs[0]]
        if not (operand and places and aval.ndim == 1 and places.lies_in(aval.size)):
            return None
        if not indexes_first_axis(step, self._graph):
            return None
        if operand.source:
            return self._taken_from(step.outputs[0], operand)
        lookup = operand.lookup[places.lookup]
        return Known(places.source, lookup if places.source else lookup[..., 0])

    def _moved(self, step: Step, known: Known) -> Known | None:
        before, after = (self._graph.avals[x[0]] for x in (step.inputs, step.outputs))
        is_reshape = step.name != "transpose" and not step.params.get("dimensions", ())
        if (is_reshape or step.name == "squeeze") and before.size == after.size:
            return known if known.source else Known(None, known.lookup.reshape(after.shape))
        if known.source or step.name in ("reshape", "slice"):
            return self._taken_from(step.outputs[0], known)
        if step.name == "transpose":
            return Known(None, known.lookup.transpose(step.params["permutation"]))
        sizes = dict(zip(step.params["broadcast_dimensions"], before.shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(after.ndim)]
        return Known(None, np.broadcast_to(known.lookup.reshape(shape), after.shape))
