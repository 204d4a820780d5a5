"""Transposes, reshapes and slices quantised arrays without expanding them.

Each function returns None if the packed layout cannot show its result.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    form_of,
    leading_axes,
    packed_shape,
    parts_of,
    viewed,
)
from jax_cutlass._src.quantized.view import PLAIN, View


def with_dtype(array: QuantizedArray, dtype: Any) -> QuantizedArray:
    """Returns the same codes and scales, whose products are now rounded to `dtype`."""
    parts = parts_of(array)
    return parts._replace(form=parts.form._replace(dtype=jnp.dtype(dtype).name)).array()


def on_leading_axes(array: QuantizedArray, move: Callable[[jax.Array], Any]) -> QuantizedArray:
    """Returns the array after a function of each leaf that moves only its leading axes."""
    moved: QuantizedArray = jax.tree.map(lambda leaf: move(jnp.asarray(leaf)), array)
    return moved


def transposed(array: QuantizedArray, permutation: Sequence[int]) -> QuantizedArray | None:
    lead, view = leading_axes(array), form_of(array).view
    outer, inner = permutation[:lead], permutation[lead:]
    if any(axis >= lead for axis in outer):
        merged = as_one_matrix(array)
        return None if merged is None else transposed(merged, permutation)
    own = tuple(view.permutation[axis - lead] for axis in inner)
    array = on_leading_axes(array, lambda x: x.transpose(*outer, *range(lead, x.ndim)))
    return viewed(array, view._replace(permutation=own))


def reshaped(array: QuantizedArray, shape: Sequence[int]) -> QuantizedArray | None:
    if 0 in shape:
        return None
    lead = leading_axes(array)
    if (found := _view_of(array, shape)) is not None:
        batch, view = found
        return viewed(on_leading_axes(array, lambda x: x.reshape(*batch, *x.shape[lead:])), view)
    merged = as_one_matrix(array) if lead else None
    return None if merged is None else reshaped(merged, shape)


def _view_of(array: QuantizedArray, shape: Sequence[int]) -> tuple[list[int], View] | None:
    """Returns the leading axes and the view in which its matrices have that shape."""
    view, own = form_of(array).view, array.shape[leading_axes(array) :]
    first_column = len(view.rows) + 1
    # Neighbours that lie side by side in the rows or in the columns may be cut anew.
    spans: list[tuple[int, int]] = []  # Each has its last axis of the view, and its size.
    for axis, size in zip(view.permutation, own, strict=True):
        continues = spans and spans[-1][0] == axis - 1 and axis != first_column
        spans.append((axis, size * spans.pop()[1] if continues else size))
    left, parts = list(shape), list[tuple[int, int, int]]()
    for axis, size in reversed(spans):
        count = next((i for i in range(1, len(left) + 1) if math.prod(left[-i:]) == size), None)
        if count is None:
            return None
        parts[:0] = [(axis, i, x) for i, x in enumerate(left[-count:])]
        del left[-count:]
    stored = sorted(parts)
    rows = tuple(size for axis, _, size in stored if axis < first_column)
    columns = tuple(size for axis, _, size in stored if axis >= first_column)
    return left, View(rows[1:], columns[1:], tuple(map(stored.index, parts)))


def as_one_matrix(array: QuantizedArray) -> QuantizedArray | None:
    """Returns the same array, with its leading axes made a part of its rows."""
    lead, view = leading_axes(array), form_of(array).view
    *batch, rows, columns = packed_shape(array)
    merged = with_rows_stacked(array, lead)
    if merged is None or merged.shape[0] != math.prod(batch) * rows:
        return None
    inner = (*batch, *view.split(rows, columns)[: len(view.rows) + 1])[1:]
    permutation = (*range(lead), *(lead + axis for axis in view.permutation))
    return viewed(merged, View(inner, view.columns, permutation))


def with_rows_stacked(array: QuantizedArray, count: int) -> QuantizedArray | None:
    """Returns the packed matrices along its last `count` leading axes, one below the other.

    Each keeps the rows that fill up its last run.
    """
    form, codes, scales, zero_points, order, tensor_scale = parts_of(array)
    *batch, rows, columns = packed_shape(array)
    height = rows if form.is_plain else round_up(rows, form.packing.run)
    down = height if scales.shape[-2] == 1 else form.packing.block[0]
    if order is not None or tensor_scale is not None or 0 in array.shape or height % down:
        return None
    kept = batch[: len(batch) - count]

    def stacked(leaf: Any, lines: int) -> Any:
        padding = [*[(0, 0)] * len(batch), (0, lines - leaf.shape[-2]), (0, 0)]
        padded = leaf if lines == leaf.shape[-2] else jnp.pad(leaf, padding, "edge")
        return padded.reshape(*kept, -1, leaf.shape[-1])

    form = form._replace(
        packing=form.packing._replace(block=(down, form.packing.block[1])),
        shape=(math.prod(batch[len(kept) :]) * height, columns),
        view=PLAIN,
    )
    scales, zero_points = jax.tree.map(lambda x: stacked(x, height // down), (scales, zero_points))
    leaves = {
        "codes": stacked(codes, codes.shape[-2]),
        "scales": scales,
        "zero_points": zero_points,
    }
    return parts_of(array)._replace(form=form, **leaves).array()


def sliced(array: QuantizedArray, axis: int, start: int, stop: int) -> QuantizedArray | None:
    """Returns a part along one axis. That of a matrix must start where a block and a run do."""
    parts, lead = parts_of(array), leading_axes(array)
    if stop - start == array.shape[axis]:
        return array
    if axis < lead:
        return on_leading_axes(array, lambda x: lax.slice_in_dim(x, start, stop, axis=axis))
    if (side := _side(array, axis)) is None or start == stop:
        return None
    form, matrix = parts.form, list(packed_shape(array)[-2:])
    inner = math.prod((form.view.rows, form.view.columns)[side])
    start, stop, block = start * inner, stop * inner, form.packing.block[side]
    run, elements = (1, 1) if form.is_plain else (form.packing.run, form.packing.run_elements)
    # The rows that fill up a last run must be finite, which those of a longer matrix may not be.
    ends = (start,) if stop == matrix[side] else (start, stop)
    if start % abs(block) or (
        side == 0 and (parts.order is not None or any(x % run for x in ends))
    ):
        return None

    def part(leaf: Any, each: int, among: int) -> Any:
        """The leaf has `each` entries for every `among` values."""
        first, last = start // among * each, ceil_div(stop, among) * each
        return lax.slice_in_dim(leaf, first, last, axis=lead + side)

    codes = part(parts.codes, elements, 1) if side else part(parts.codes, 1, run)
    scaling = parts.scales, parts.zero_points
    scales, zeros = (
        scaling if block == WHOLE else jax.tree.map(lambda x: part(x, 1, block), scaling)
    )
    matrix[side] = stop - start
    form = form._replace(shape=(matrix[0], matrix[1]))
    return parts._replace(form=form, codes=codes, scales=scales, zero_points=zeros).array()


def leaf_specs(array: QuantizedArray, spec: jax.P, mesh_shape: Mapping[Any, int]) -> Any:
    """Returns the specs of the leaves of `viewed(array)` that shard the array so, or None."""
    parts, lead, matrix = parts_of(array), leading_axes(array), packed_shape(array)[-2:]
    entries = [*spec, *[None] * (array.ndim - len(spec))]
    sides: list[Any] = [None, None]
    for axis, entry in itertools.islice(enumerate(entries), lead, None):
        if entry is jax.P.UNCONSTRAINED:
            return None
        if (count := math.prod(map(mesh_shape.__getitem__, jax.tree.leaves(entry)))) == 1:
            continue
        if (side := _side(array, axis)) is None or (side == 0 and parts.order is not None):
            return None
        run = 1 if side or parts.form.is_plain else parts.form.packing.run
        if matrix[side] % (count * math.lcm(run, parts.form.packing.block[side])):
            return None
        sides[side] = entry

    def of_leaf(leaf: Any) -> jax.P:
        own = zip(sides, leaf.shape[lead:], strict=False)
        return jax.P(*entries[:lead], *(entry if size > 1 else None for entry, size in own))

    return jax.tree.map(of_leaf, viewed(array))


def in_view(plain: QuantizedArray, like: QuantizedArray) -> QuantizedArray:
    """Returns packed matrices, such as one device's part of `like`, in the view of `like`."""
    return viewed(plain, form_of(like).view)


def _side(array: QuantizedArray, axis: int) -> int | None:
    """Returns 0 or 1 if the axis is the outermost part of the packed rows or columns."""
    view = form_of(array).view
    return {0: 0, len(view.rows) + 1: 1}.get(view.permutation[axis - leading_axes(array)])
