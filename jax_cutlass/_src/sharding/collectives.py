"""What devices do together, inside the code that each runs on its own blocks."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax import lax

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.reduction import Reduction
from jax_cutlass._src.reference.reduction import merge, shift_for
from jax_cutlass._src.sharding.moves import Split, Step
from jax_cutlass._src.sharding.placement import Placement


def moved(block: jax.Array, steps: Sequence[Step]) -> jax.Array:
    for axes, leaves, joins in steps:
        if joins is None:
            block = lax.all_gather(block, axes, axis=leaves, tiled=True)
        elif leaves is None:
            size = block.shape[joins] // lax.axis_size(axes)
            block = lax.dynamic_slice_in_dim(block, lax.axis_index(axes) * size, size, joins)
        else:
            block = lax.all_to_all(block, axes, joins, leaves, tiled=True)
    return block


def without_padding(block: jax.Array, axis: int, split: Split, size: int) -> jax.Array:
    """Zeroes the padding of an axis that does not split evenly, which XLA fills with anything."""
    if not split or size % lax.axis_size(split) == 0:
        return block
    rest = size - lax.axis_index(split) * block.shape[axis]
    inside = lax.broadcasted_iota(np.int32, block.shape, axis) < rest
    return lax.select(inside, block, lax.full_like(block, 0))


def reduced(partial: jax.Array, reduce: str, labels: Labels, placement: Placement) -> jax.Array:
    """Returns the sum, the least or the greatest of the devices' partial results."""
    left = placement.summed
    if reduce != "sum":
        partial, left = _extremum(partial, reduce, left), ()
    for axis, label in enumerate(labels):
        scatter = placement.result[label][len(placement.product[label]) :]
        if scatter and reduce != "sum":
            partial = moved(partial, [Step(scatter, None, axis)])
        elif scatter:
            partial = lax.psum_scatter(partial, scatter, scatter_dimension=axis, tiled=True)
            left = tuple(name for name in left if name not in scatter)
    return lax.psum(partial, left) if left else partial


def merged(
    reduction: Reduction, own: Sequence[jax.Array], sizes: Mapping[int, int], placement: Placement
) -> list[jax.Array]:
    """Returns a reduction's results, given those over the device's own block."""
    axes = sum((placement.result[label] for label in reduction.labels), ())
    if not axes:
        return list(own)
    if reduction.kind == "sum":
        return [lax.psum(own[0], axes)]
    if reduction.has_indices:  # On a mesh, a region has no reshapes that merge labels.
        (label,) = reduction.labels
        own = own[0], own[1] + lax.axis_index(axes) * np.int32(sizes[label] // lax.axis_size(axes))
    if reduction.kind == "top_k":
        gathered = [lax.all_gather(x, axes, axis=x.ndim - 1, tiled=True) for x in own]
        return merge(reduction, gathered, [own[0].ndim - 1])
    best = _extremum(own[0], "min" if "min" in reduction.kind else "max", axes)
    if reduction.kind == "sum_exp":
        return [best, lax.psum(own[1] * lax.exp(own[0] - shift_for(best)), axes)]
    if reduction.has_indices:
        wins = lax.eq(own[0], best) | lax.ne(own[0], own[0])
        last = lax.full_like(own[1], np.iinfo(np.int32).max)
        return [best, lax.pmin(lax.select(wins, own[1], last), axes)]
    return [best]


def _extremum(partial: jax.Array, reduce: str, axes: Split) -> jax.Array:
    """Collectives may drop a NaN, so floats travel as integers of the same order."""
    collective: Callable[..., jax.Array] = lax.pmin if reduce == "min" else lax.pmax
    if partial.dtype.kind != "f":
        return collective(partial, axes)
    limits = np.iinfo(f"int{8 * partial.dtype.itemsize}")

    def flipped(bits: jax.Array) -> jax.Array:
        return lax.select(bits < 0, bits ^ limits.max, bits)

    keys = flipped(lax.bitcast_convert_type(partial, limits.dtype))
    winning = lax.full_like(keys, limits.min if reduce == "min" else limits.max)
    best = collective(lax.select(lax.ne(partial, partial), winning, keys), axes)
    return lax.bitcast_convert_type(flipped(best), partial.dtype)
