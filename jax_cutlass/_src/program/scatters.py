"""Turns the gradient of picking a few entries from each row into elementwise work.

That gradient is a scatter-add into zeros. XLA fuses nothing through a scatter, so a loss's gradient
would go through memory in float32 before the backward products read it in 16 bits. The gradient of
a router's `top_k` is another.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.program.uses import Uses

_MAX_ENTRIES = 16  # Each takes a comparison for every element.


def replace_scatters(uses: Uses, splicer: Splicer) -> None:
    for step in uses.steps:
        if step.name == "scatter-add" and _adds_to_each_row(step, uses.graph):
            splicer.splice(step, functools.partial(_selected, step), step.inputs, step.outputs)


def _adds_to_each_row(step: Step, graph: Graph) -> bool:
    """Only a broadcast qualifies as the operand, since XLA updates any other array in place."""
    numbers, source = step.params["dimension_numbers"], graph.producers.get(step.inputs[0])
    operand, _, updates = (graph.avals[value] for value in step.inputs)
    rows = math.prod(operand.shape[axis] for axis in numbers.operand_batching_dims)
    lengths = [operand.shape[axis] for axis in numbers.scatter_dims_to_operand_dims]
    return (
        not any(map(jax.export.is_symbolic_dim, operand.shape))
        and source is not None
        and source.name == "broadcast_in_dim"
        and len(lengths) == 1
        and 1 < lengths[0] < 2**31
        and 0 < rows == operand.size // lengths[0]
        and 0 < updates.size <= rows * _MAX_ENTRIES
        and all(updates.shape[axis] == 1 for axis in numbers.update_window_dims)
        and jnp.issubdtype(operand.dtype, jnp.floating)
        and not (compat.explicit_sharding(operand) or compat.is_annotated(step.equation))
    )


def _selected(
    step: Step, operand: jax.Array, indices: jax.Array, updates: jax.Array
) -> list[jax.Array]:
    numbers = step.params["dimension_numbers"]
    (axis,), shape = numbers.scatter_dims_to_operand_dims, operand.shape
    pairs = sorted(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    kept, own = [x for x, _ in pairs], [x for _, x in pairs]

    def spread(array: jax.Array) -> Iterator[jax.Array]:
        """Yields each of a row's entries in the operand's shape."""
        order = own + [x for x in range(array.ndim) if x not in own]
        array = array if order == sorted(order) else lax.transpose(array, order)
        rows = [shape[x] for x in kept]
        count = array.size // math.prod(rows)
        entries = jnp.split(array.reshape(*rows, count), count, -1) if count > 1 else [array]
        return (lax.broadcast_in_dim(lax.reshape(x, rows), shape, kept) for x in entries)

    updates = lax.squeeze(updates, numbers.update_window_dims)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, shape[axis] - 1)
    for index, update in zip(spread(indices), spread(updates), strict=True):
        is_picked = index == lax.broadcasted_iota(indices.dtype, shape, axis)
        operand = lax.select(is_picked, operand + update, operand)
    return [operand]
