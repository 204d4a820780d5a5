"""Sees through the operations that only relabel an array's axes, and finds those that copy it.

XLA cannot fuse anything into a custom call. So a transposed operand is free only if the call takes
the array as it was before the transpose, under other labels.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.gemm import Gemm, Input, Operand

# For each axis of an array, the label that it runs along. An axis of size 1 has None.
Axes = tuple[int | None, ...]
Part = TypeVar("Part", Operand, Input)

IDENTITIES = ("copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient")
MOVES = """broadcast_in_dim concatenate convert_element_type dynamic_slice gather pad reshape rev
slice split stack tile unstack""".split()  # noqa: SIM905


class _Link(NamedTuple):
    """A step upstream, from an array of the shape `after` to its operand."""

    name: str
    params: dict[str, Any]
    before: tuple[int, ...]
    after: tuple[int, ...]
    operand: Any  # It is a tracer, or a value of a graph.

    def axes(self, axes: Axes) -> Axes | None:
        """Returns the operand's axes, if the result, which has `axes`, is a view or a broadcast."""
        if self.name == "broadcast_in_dim":
            places = zip(self.params["broadcast_dimensions"], self.before, strict=True)
            return tuple(axes[place] if size != 1 else None for place, size in places)
        if self.name == "transpose":
            return tuple(axes[self.params["permutation"].index(i)] for i in range(len(axes)))
        reshapes = self.name == "squeeze" or (
            self.name == "reshape" and not self.params["dimensions"]
        )
        if not (reshapes and self.keeps_sizes):
            return None
        wide = (axis for axis, size in zip(axes, self.after, strict=True) if size != 1)
        return tuple(next(wide) if size != 1 else None for size in self.before)

    @property
    def is_contiguous(self) -> bool:
        """Returns whether the result is a run of its operand's elements, which needs no copy."""
        if self.name in ("slice", "dynamic_slice", "split"):
            strides = self.params.get("strides") or ()
            return self.before[1:] == self.after[1:] and set(strides) <= {1}
        return self.name == "reshape" or (self.name == "unstack" and self.params["axis"] == 0)

    @property
    def keeps_sizes(self) -> bool:
        return [x for x in self.before if x != 1] == [x for x in self.after if x != 1]


def wide_axes(labels: Iterable[int | None], shape: Sequence[int]) -> Axes:
    return tuple(label if size != 1 else None for label, size in zip(labels, shape, strict=False))


def viewed_axes(step: Step, graph: Graph, axes: Axes) -> Axes | None:
    """Returns the axes of the step's input, if its output is a view or a broadcast of that."""
    return _link(step, graph).axes(axes) if len(step.inputs) == len(step.outputs) == 1 else None


def source_of(
    graph: Graph, value: int, axes: Axes, passes: Callable[[int], bool]
) -> tuple[int, Axes]:
    """Returns the array of which the value is a view, and its axes. `passes` ends the search."""
    for link in _stored_order(graph.avals[value].shape, _graph_links(graph, value))[1]:
        if not passes(value):
            break
        value, axes = link.operand, axes if link.name in IDENTITIES else link.axes(axes) or ()
    return value, axes


def without_transposes(gemm: Gemm) -> Gemm:
    """Returns the same product, with each array as it was before any transposes."""
    if not gemm.quantization:
        (lhs,), rhs = _as_stored([gemm.lhs]), _as_stored(gemm.rhs)
        gemm = replace(gemm, lhs=lhs, rhs=tuple(rhs))
    if gemm.epilogue:
        inputs = (x if x.data is None else _as_stored([x])[0] for x in gemm.epilogue.inputs)
        gemm = replace(gemm, epilogue=replace(gemm.epilogue, inputs=tuple(inputs)))
    return gemm


def why_copied(graph: Graph, value: int) -> str | None:
    """Returns the operation for which XLA copies a stored array to make that value, if any."""
    cause, dtype = None, graph.avals[value].dtype
    while True:
        order, views = _stored_order(graph.avals[value].shape, _graph_links(graph, value))
        cause = cause or ("transpose" if order != sorted(order) else None)
        value = graph.source(views[-1].operand if views else value)
        step = graph.producers.get(value)
        if step is None or step.name not in MOVES:
            # XLA writes what it computes in any form, at no further cost.
            computes = step is not None and (step.name == "iota" or is_elementwise(step, graph))
            if graph.avals[value].dtype != dtype:  # XLA cancels conversions that go there and back.
                cause = cause or "convert_element_type"
            return None if computes or not graph.avals[value].shape else cause
        link = _link(step, graph)
        if not link.is_contiguous and step.name != "convert_element_type":
            cause = cause or step.name
        value = link.operand


def _as_stored(parts: Sequence[Part]) -> Sequence[Part]:
    """Returns arrays that share their labels, with their axes in the order of the first one's."""
    shape = jax.typeof(parts[0].data).shape
    order: list[int] = _stored_order(shape, _traced_links(parts[0].data))[0]
    if order == sorted(order) or parts[0].row_index is not None:
        return parts
    narrow: list[int] = [axis for axis in range(len(shape)) if axis not in order]

    def as_stored(part: Part) -> Part:
        """Returns the array from before its views, or else undoes them, which XLA then cancels."""
        data, axes = part.data, wide_axes(range(len(shape)), shape)
        for link in _stored_order(shape, _traced_links(data))[1]:
            if isinstance(link.operand, int) or (viewed := link.axes(axes)) is None:
                break
            data, axes = link.operand, viewed
        data = lax.squeeze(data, [i for i, axis in enumerate(axes) if axis is None])
        data = lax.transpose(data, list(map([x for x in axes if x is not None].index, order)))
        labels: Any = tuple(part.labels[axis] for axis in (*narrow, *order))
        return replace(part, data=lax.expand_dims(data, range(len(narrow))), labels=labels)

    return list(map(as_stored, parts))


def _stored_order(shape: Sequence[int], links: Iterable[_Link]) -> tuple[list[int], list[_Link]]:
    """Returns the axes longer than 1 from major to minor, and the views that lead to them."""
    axes, views = wide_axes(range(len(shape)), shape), []
    for link in links:
        viewed = axes if link.name in IDENTITIES else link.axes(axes)
        if viewed is None or not (link.keeps_sizes or link.name == "transpose"):
            break
        axes = viewed
        views.append(link)
    return [axis for axis in axes if axis is not None], views


def _link(step: Step, graph: Graph) -> _Link:
    before, after = (getattr(graph.avals[x[0]], "shape", ()) for x in (step.inputs, step.outputs))
    return _Link(step.name, step.params, before, after, step.inputs[0])


def _graph_links(graph: Graph, value: int) -> Iterator[_Link]:
    while (step := graph.producers.get(graph.source(value))) and len(step.inputs) == 1:
        yield _link(step, graph)
        value = step.inputs[0]


def _traced_links(value: Any) -> Iterator[_Link]:
    """Yields the steps upstream in the jaxpr that is being traced, and in its short calls."""
    while (made := compat.producer(value)) and len(made[1]) == 1:
        name, (operand,), params = made
        called = compat.called_jaxpr(name, params)
        if called and len(called[0].outvars) == len(called[0].eqns) == 1 and not called[1]:
            graph = Graph(*called)
            yield from (links := list(_graph_links(graph, graph.outputs[0])))
            if not links or links[-1].operand != 0:
                return
        else:
            yield _Link(name, params, getattr(operand, "shape", ()), value.shape, operand)
        value = operand
