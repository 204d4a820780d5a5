"""Ragged products in plain JAX: what their sizes mean, and how XLA multiplies them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_ALONG_DEPTH = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def group_bounds(sizes: jax.Array, rows: Any, has_lead: bool) -> jax.Array:
    """Where each group starts, and the last one ends. kernel/group_table.h does the same."""
    axis = sizes.ndim - 1
    terms = jnp.pad(jnp.clip(sizes, 0, rows), [(0, 0)] * axis + [(1 - has_lead, 0)])
    # A sum may wrap around, but only after it has passed the last row.
    sums = lax.cumsum(terms.astype(jnp.uint32), axis)
    return lax.cummax(jnp.minimum(sums, jnp.asarray(rows, jnp.uint32)), axis).astype(jnp.int32)


def sizes_with_lead(bounds: jax.Array, first: Any, count: int) -> jax.Array:
    """Of `count` groups from `first` on. Those that do not exist are empty."""
    last = bounds.shape[-1] - 1
    places = jnp.clip(first, -count, last) + jnp.arange(count + 1, dtype=jnp.int32)
    return jnp.diff(bounds[..., jnp.clip(places, 0, last)], prepend=jnp.int32(0))


def plain_ragged_dot(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, has_lead: bool, **options: Any
) -> jax.Array:
    """`lax.ragged_dot`, or with a matrix for `rhs` its weights' gradient, for any sizes at all."""
    bounds = group_bounds(sizes, lhs.shape[0], has_lead)
    sizes = jnp.diff(bounds)

    def rolled(array: jax.Array, sign: int = -1) -> jax.Array:
        return jnp.roll(array, sign * bounds[0], 0) if has_lead else array

    if rhs.ndim == 2:
        return lax.ragged_dot_general(rolled(lhs), rolled(rhs), sizes, _ALONG_DEPTH, **options)
    # XLA multiplies every row by every group's weights, and zero times NaN is NaN.
    used = jnp.expand_dims(sizes > 0, range(1, rhs.ndim))
    weights = jnp.where(used, rhs, jnp.zeros_like(rhs))
    return rolled(lax.ragged_dot(rolled(lhs), weights, sizes, **options), 1)
