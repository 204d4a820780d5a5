"""What devices do together, inside the code that each runs on its own blocks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.reduction import Reduction
from jax_cutlass._src.reference.reduction import merge, shift_for
from jax_cutlass._src.sharding.moves import Mesh, Retiling, Split, Splits, Step, Steps, parts
from jax_cutlass._src.sharding.placement import Placement

# It has the devices' numbers, with an axis for each of an array's and a last one for its copies.
Tiling = np.ndarray[Any, Any]


def moved(block: jax.Array, steps: Steps, mesh: Mesh) -> jax.Array:
    for step in steps:
        if isinstance(step, Retiling):
            block = _retiled(block, step, mesh)
            continue
        axes, leaves, joins = step
        if joins is None:
            block = lax.all_gather(block, axes, axis=leaves, tiled=True)
        elif leaves is None:
            size = block.shape[joins] // lax.axis_size(axes)
            block = lax.dynamic_slice_in_dim(block, lax.axis_index(axes) * size, size, joins)
        else:
            block = lax.all_to_all(block, axes, joins, leaves, tiled=True)
    return block


def _retiled(block: jax.Array, retiling: Retiling, mesh: Mesh) -> jax.Array:
    names, tiling = tuple(mesh), _tiling(mesh, retiling.source)
    for factor, leaves, joins in retiling.exchanges:
        groups, tiling = _regrouped(tiling, factor, leaves, joins)
        if leaves is None:
            size = block.shape[joins] // factor
            starts = (np.argsort(groups, axis=None) % factor * size).astype(np.int32)
            start = lax.dynamic_index_in_dim(starts, lax.axis_index(names), keepdims=False)
            block = lax.dynamic_slice_in_dim(block, start, size, joins)
        else:
            block = lax.all_to_all(
                block, names, joins, leaves, axis_index_groups=groups.tolist(), tiled=True
            )
    # The tiles go to the devices that would hold them if the target were sliced further.
    wanted, gathers = _tiling(mesh, retiling.target), []
    for axis in range(block.ndim):
        if (factor := tiling.shape[axis] // wanted.shape[axis]) > 1:
            groups, wanted = _regrouped(wanted, factor, None, axis)
            gathers.append((axis, groups.tolist()))
    if (tiling != wanted).any():
        pairs = zip(tiling.ravel().tolist(), wanted.ravel().tolist(), strict=True)
        block = lax.ppermute(block, names, list(pairs))
    for axis, members in reversed(gathers):
        block = lax.all_gather(block, names, axis_index_groups=members, axis=axis, tiled=True)
    return block


def _tiling(mesh: Mesh, splits: Splits) -> Tiling:
    order = dict.fromkeys((*sum(splits, ()), *mesh))
    devices = np.arange(parts(mesh, tuple(mesh))).reshape(*mesh.values())
    counts = (parts(mesh, split) for split in splits)
    return devices.transpose(*map(list(mesh).index, order)).reshape(*counts, -1)


def _regrouped(
    tiling: Tiling, factor: int, leaves: int | None, joins: int
) -> tuple[np.ndarray[Any, Any], Tiling]:
    """Moves a minor factor between axes. Returns the groups of devices along it, and the tiling."""
    leaves, shape = tiling.ndim - 1 if leaves is None else leaves, list(tiling.shape)
    shape[leaves] //= factor
    apart = tiling.reshape(*shape[: leaves + 1], factor, *shape[leaves + 1 :])
    shape[joins] *= factor
    groups = np.moveaxis(apart, leaves + 1, -1).reshape(-1, factor)
    return groups, np.moveaxis(apart, leaves + 1, joins + 1).reshape(shape)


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
        scatter = placement.scattered[label][len(placement.product[label]) :]
        if scatter and reduce != "sum":
            partial = moved(partial, (Step(scatter, None, axis),), placement.mesh)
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
