"""Reductions in plain JAX: of whole arrays, and of the partial results of tiles or devices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.reduction import Reduction

_FOLDS: dict[str, Any] = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}


def reduce_array(
    reduction: Reduction, values: jax.Array, labels: Labels, indices: Any
) -> list[jax.Array]:
    """Returns the reduction's results for values whose axes have these labels.

    Only a pick has indices, of the values' shape.
    """
    axes = list(map(labels.index, reduction.labels))
    if reduction.kind == "pick":
        hits = linear_index(values.shape, axes) == indices
        return [
            lax.reduce_max(jnp.where(hits, values, extreme(values.dtype, greatest=False)), axes)
        ]
    if reduction.kind == "sum_exp":
        return merge(reduction, [values, lax.full_like(values, 1)], axes)
    if reduction.has_indices:
        return merge(reduction, [values, linear_index(values.shape, axes)], axes)
    return merge(reduction, [values], axes)


def merge(reduction: Reduction, parts: Sequence[jax.Array], axes: Sequence[int]) -> list[jax.Array]:
    """Returns its results, given arrays like them that have further axes of partial results.

    Equal values for top_k must come in the order of their indices, along those axes in their order.
    """
    values, axes = parts[0], tuple(axes)
    if reduction.kind in _FOLDS:
        return [_FOLDS[reduction.kind](values, axes)]
    if reduction.kind == "sum_exp":
        most = lax.reduce_max(values, axes)
        shift = lax.expand_dims(shift_for(most), axes)
        return [most, lax.reduce_sum(parts[1] * lax.exp(values - shift), axes)]
    if reduction.kind == "top_k":
        order = [axis for axis in range(values.ndim) if axis not in axes]
        shape = [*(values.shape[axis] for axis in order), math.prod(values.shape[x] for x in axes)]
        values, indices = (lax.reshape(x, shape, (*order, *axes)) for x in parts)
        best, places = lax.top_k(values, min(reduction.k, shape[-1]))
        return [best, jnp.take_along_axis(indices, places, -1, mode="promise_in_bounds")]
    return _arg_extremum(reduction.kind == "argmax", *parts, axes=axes)


def shift_for(most: jax.Array) -> jax.Array:
    """Returns what sum_exp subtracts from values with this maximum."""
    return lax.select(lax.is_finite(most), most, lax.full_like(most, 0))


def linear_index(shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """Returns each element's index along these axes, of which the first is the major one."""
    index = lax.full(shape, 0, np.int32)
    for axis in axes:
        index = index * np.int32(shape[axis]) + lax.broadcasted_iota(np.int32, shape, axis)
    return index


def _arg_extremum(
    greatest: bool, values: jax.Array, indices: jax.Array, *, axes: Sequence[int]
) -> list[jax.Array]:
    def beats(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.eq(y, y) & ~(x <= y if greatest else x >= y)

    def combine(a: Any, b: Any) -> Any:
        keeps = lax.select(a[1] < b[1], ~beats(b[0], a[0]), beats(a[0], b[0]))
        return tuple(lax.select(keeps, *pair) for pair in zip(a, b, strict=True))

    start = (extreme(values.dtype, greatest=not greatest), extreme(indices.dtype, greatest=True))
    return list(lax.reduce((values, indices), start, combine, axes))


def extreme(dtype: Any, *, greatest: bool) -> Any:
    """Returns the greatest or the least value of a type."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(np.iinfo(dtype).max if greatest else np.iinfo(dtype).min, dtype)
    return np.asarray(np.inf if greatest else -np.inf).astype(dtype)
