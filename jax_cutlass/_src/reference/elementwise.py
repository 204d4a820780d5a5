"""Evaluates a kernel's function with JAX."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.function import ACCUMULATOR, CONSTANT, INPUT
from jax_cutlass._src.ir.gemm import Elementwise, Input
from jax_cutlass._src.reference.reduction import reduce_array

_CASTS = {"bitcast": lax.bitcast_convert_type, "convert": lax.convert_element_type}
# Each other operation is the function of its name in `jax.lax`.
_SPELLINGS: dict[str, Any] = {
    "bit_and": lax.bitwise_and,
    "bit_not": lax.bitwise_not,
    "bit_or": lax.bitwise_or,
    "bit_xor": lax.bitwise_xor,
    "multiply_add": lambda x, y, z: lax.add(lax.mul(x, y), z),
    "round_away": lax.round,
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lax.select_n,
}


def evaluate(
    elementwise: Elementwise, accumulators: Sequence[jax.Array], labels: Labels
) -> list[jax.Array]:
    """Returns its results, for accumulators whose axes have those labels."""
    shape, values = accumulators[0].shape, list[jax.Array]()
    if elementwise.flipped is not None:
        accumulators = (
            *accumulators,
            lax.rev(accumulators[0], [labels.index(elementwise.flipped)]),
        )
    with jax.enable_x64():  # Every type is explicit, and the caller's setting may have ended.
        for operation, dtype, (first, *others) in elementwise.function.nodes:
            if operation == ACCUMULATOR:
                value = lax.convert_element_type(accumulators[first], dtype)
            elif operation == INPUT:
                value = broadcast_input(elementwise.inputs[first], labels, shape)
            elif operation == CONSTANT:
                value = lax.full(shape, np.frombuffer(elementwise.constants[first], dtype)[0])
            elif operation in _CASTS:
                value = _CASTS[operation](values[first], dtype)
            else:
                spelled = _SPELLINGS.get(operation) or getattr(
                    lax, operation.removeprefix("relaxed_")
                )
                value = spelled(*(values[argument] for argument in (first, *others)))
            values.append(value)
        results = [values[result] for result in elementwise.function.results]
        if (rerun := elementwise.rerun) and rerun.previous is not None:
            results = [lax.select(rerun.needed, results[0], rerun.previous)]
        reduced = map(values.__getitem__, elementwise.function.reduced)
        for (reduction, pick), own in zip(
            elementwise.reductions_with_picks(), reduced, strict=True
        ):
            results += reduce_array(
                reduction, own, labels, pick and broadcast_input(pick, labels, shape)
            )
    return results


def index_array(shape: Sequence[int]) -> jax.Array:
    """Returns the values of an input without data, which count its elements in row-major order."""
    is_long = isinstance(size := math.prod(shape), int) and size > np.iinfo(np.int32).max
    return lax.iota(np.int64 if is_long else np.int32, size).reshape(shape)


def broadcast_input(read: Input, labels: Labels, shape: tuple[int, ...]) -> jax.Array:
    """Returns its values in an array of this shape, whose axes have these labels."""
    data, own = read.data, read.labels
    if read.row_index:
        data = jnp.take(data, read.row_index.data[:, 0], 0, mode="clip")
        own = (read.row_index.labels[0], own[1])
    axes = [labels.index(label) for label in own if label is not None]
    if data is None:
        data = index_array([shape[axis] for axis in axes])
    wide = lax.squeeze(data, [axis for axis, label in enumerate(own) if label is None])
    ordered = lax.transpose(wide, [axes.index(axis) for axis in sorted(axes)])
    return lax.broadcast_in_dim(ordered, shape, sorted(axes))
