"""Ranges of an array's axis, and how they pass backward through the steps that make the array."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_cutlass._src.fusion.graph import Graph, Step


class Range(NamedTuple):
    """The indices along an axis whose remainders by `period` lie from `start` to before `stop`."""

    axis: int
    period: int
    start: int
    stop: int

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        size = whole[self.axis] // self.period * (self.stop - self.start)
        return (*whole[: self.axis], size, *whole[self.axis + 1 :])

    def of(self, array: jax.Array) -> jax.Array:
        """Returns these entries of the array."""
        before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
        periods = array.reshape(*before, -1, self.period, *after)
        taken = lax.slice_in_dim(periods, self.start, self.stop, axis=self.axis + 1)
        return taken.reshape(self.shape(array.shape))


def ranges_of(step: Step, graph: Graph) -> list[Range] | None:
    """Returns what each output takes of the input, if that is a range of one axis."""
    if step.name not in ("slice", "split", "unstack"):
        return None
    params, shape = step.params, graph.avals[step.inputs[0]].shape
    if step.name != "slice":
        sizes = params["sizes"] if step.name == "split" else [1] * len(step.outputs)
        bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
        return [Range(params["axis"], shape[params["axis"]], *own) for own in bounds]
    after = graph.avals[step.outputs[0]].shape
    if len(axes := [axis for axis, size in enumerate(shape) if after[axis] != size]) != 1:
        return None
    (axis,), strides = axes, params["strides"] or [1] * len(shape)
    start, stride = params["start_indices"][axis], strides[axis]
    if stride == 1:
        return [Range(axis, shape[axis], start, start + after[axis])]
    is_periodic = start < stride and after[axis] * stride == shape[axis]
    return [Range(axis, stride, start, start + 1)] if is_periodic else None


def input_ranges(step: Step, part: Range, graph: Graph) -> list[Range | None] | None:
    """Returns the part of each input that a part of a view or of an elementwise result needs."""
    if step.name == "transpose":
        return [part._replace(axis=step.params["permutation"][part.axis])]
    if step.name == "broadcast_in_dim":
        kept = step.params["broadcast_dimensions"]
        return [part._replace(axis=kept.index(part.axis)) if part.axis in kept else None]
    if step.name != "reshape":
        return [part] * len(step.inputs)
    # The axis must lie inside one of the input's.
    before, after = graph.avals[step.inputs[0]].shape, graph.avals[step.outputs[0]].shape
    inner = math.prod(after[part.axis + 1 :])
    for axis, size in enumerate(before):
        scale, rest = divmod(inner, math.prod(before[axis + 1 :]))
        if scale and not rest and size % (scale * after[part.axis]) == 0:
            return [Range(axis, *(scale * bound for bound in part[1:]))]
    return None


def bind_with_shape(step: Step, inputs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Returns what the step makes of other inputs, with which its result has this shape."""
    if step.name in ("reshape", "squeeze"):
        return lax.reshape(inputs[0], shape)
    if step.name == "broadcast_in_dim":
        return lax.broadcast_in_dim(inputs[0], shape, step.params["broadcast_dimensions"])
    return step.equation.primitive.bind(*inputs, **step.params)
