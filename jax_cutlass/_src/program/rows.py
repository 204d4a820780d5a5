"""Recognises the values that are constant along a row, or that mark one entry in each."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Graph


def is_constant_along(graph: Graph, value: int, axes: Sequence[int]) -> bool:
    """The value is a scalar, or has the rank of the array whose axes these are."""
    shape, step = graph.avals[value].shape, graph.producers.get(value)
    if not shape or all(shape[axis] == 1 for axis in axes):
        return True
    if step is None or step.name != "broadcast_in_dim":
        return False
    if any(graph.avals[value].sharding.spec[axis] for axis in axes):
        return False  # JAX cannot slice an axis that is sharded explicitly.
    kept, sizes = step.params["broadcast_dimensions"], graph.avals[step.inputs[0]].shape
    return not any(axis in axes and size > 1 for axis, size in zip(kept, sizes, strict=True))


def first_along(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns a scalar as it is, and of any other array the first entries along these axes."""
    for axis in axes if array.ndim else ():
        array = array if array.shape[axis] == 1 else lax.slice_in_dim(array, 0, 1, axis=axis)
    return array


def one_hot_label(graph: Graph, value: int, axis: int) -> int | None:
    """Returns the integers whose one-hot encoding along the axis this value is, if any."""
    shape = graph.avals[value].shape
    while (step := graph.producers.get(value)) and step.name == "convert_element_type":
        value = step.inputs[0]
    if step is None or step.name != "eq":
        return None
    for label, places in itertools.permutations(step.inputs):
        iota, aval = graph.producers.get(places), graph.avals[places]
        is_iota = iota and iota.name == "iota" and iota.params["dimension"] == axis
        if is_iota and aval.shape[axis] == shape[axis] > 1 and is_label(graph, label):
            return label if is_constant_along(graph, label, [axis]) else None
    return None


def is_label(graph: Graph, value: int) -> bool:
    """Returns whether its integers are wide enough for the length of any row."""
    return graph.avals[value].dtype in (np.int32, np.int64)
