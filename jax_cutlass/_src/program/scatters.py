"""Turns the gradient of picking one entry from each row into elementwise work.

That gradient is a scatter-add into zeros. XLA fuses nothing through a scatter, so a loss's gradient
would go through memory in float32 before the backward products read it in 16 bits.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.program.uses import Uses


def replace_scatters(uses: Uses, splicer: Splicer) -> None:
    for step in uses.steps:
        if step.name == "scatter-add" and _adds_one_entry_to_each_row(step, uses.graph):
            splicer.splice(step, functools.partial(_selected, step), step.inputs, step.outputs)


def _adds_one_entry_to_each_row(step: Step, graph: Graph) -> bool:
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
        and 0 < updates.size == rows == operand.size // lengths[0]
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

    def spread(array: jax.Array) -> jax.Array:
        order = own + [x for x in range(array.ndim) if x not in own]
        array = array if own == sorted(own) else lax.transpose(array, order)
        rows = lax.reshape(array, [shape[x] for x in kept])
        return lax.broadcast_in_dim(rows, shape, kept)

    updates = lax.squeeze(updates, numbers.update_window_dims)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, shape[axis] - 1)
    is_picked = spread(indices) == lax.broadcasted_iota(indices.dtype, shape, axis)
    return [lax.select(is_picked, operand + spread(updates), operand)]
