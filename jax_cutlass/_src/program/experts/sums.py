"""Rewrites the sums over an expert layer's rows, so that none needs a scatter-add.

A sum of gathered rows and a scatter-add of rows both become kernel/row_sum.h, or a ragged product
if each sum is long. The gradient of the routing weights moves into a backward product's epilogue.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.dtypes import PLAIN_TYPES
from jax_cutlass._src.ir.gemm import Gemm, Groups, Operand
from jax_cutlass._src.ir.sizes import MAX_EXTENT, MAX_GROUPS
from jax_cutlass._src.lowering.row_kernels import count_below, sum_rows
from jax_cutlass._src.primitives.gemm import bind
from jax_cutlass._src.program.experts.editor import (
    Editor,
    are_within,
    argsort,
    clamped,
    masked,
    take,
)
from jax_cutlass._src.program.experts.gathers import (
    Rows,
    expanded_product,
    move_rows,
    read_rows,
    reshape_rows,
    take_rows,
)
from jax_cutlass._src.program.experts.indices import Source, indexes_first_axis
from jax_cutlass._src.program.experts.operands import Backwards, as_table, key_of
from jax_cutlass._src.program.uses import is_exact

# One thread adds each sum's terms in turn, which for more of them takes longer than a product.
_MAX_TERMS = 64
_MIN_PRODUCT_ROWS = 8  # TMA needs so many 16-bit values in a row.


def replace_sums(editor: Editor, linked: Collection[int], backwards: Backwards) -> None:
    """`linked` has the values that elementwise steps link to the rows of a ragged product."""
    graph = editor.graph
    for step in editor.uses.steps:
        if step.name not in ("dot_general", "reduce_sum", "scatter-add"):
            continue
        result = graph.avals[step.outputs[0]]
        if result.dtype.name not in PLAIN_TYPES or not editor.may_replace(step):
            continue
        editor.at(step)
        if not 0 < result.size <= MAX_EXTENT:
            continue
        if step.name == "scatter-add":
            _replace_scatter(editor, step, linked)
        elif step.name == "reduce_sum":
            axes, rank = tuple(step.params["axes"]), graph.avals[step.inputs[0]].ndim
            _replace_sum(editor, step, step.inputs[0], rank - 1, axes, linked, backwards)
        elif (terms := expanded_product(step, editor)) is not None:
            axes = tuple(range(result.ndim, rank := graph.avals[terms].ndim))
            for column in (result.ndim - 1, rank - 1) if result.ndim else ():
                _replace_sum(editor, step, terms, column, axes, linked, backwards)


def _replace_sum(
    editor: Editor,
    step: Step,
    terms: int,
    column: int,
    axes: Sequence[int],
    linked: Collection[int],
    backwards: Backwards,
) -> None:
    if not axes or step.outputs[0] in editor.splicer.substitutes:
        return
    others = tuple(int(axis - (axis > column)) for axis in axes if axis != column)
    if column in axes:
        if backwards and (dots := _row_dots(editor, terms, column, backwards)) is not None:
            editor.replace(step.outputs[0], editor.make(jnp.sum, dots, axis=others))
        return
    if not _may_be_gathered(editor, terms, linked):
        return
    rows = read_rows(editor, terms, column)
    if rows is None or rows.row_index is None or rows.table not in linked:
        return
    count = math.prod(rows.shape[axis] for axis in others)
    if count > _MAX_TERMS or math.prod(rows.shape) > MAX_EXTENT:
        return
    order = (*(axis for axis in range(len(rows.shape)) if axis not in others), *others)
    rows = move_rows(editor, rows, lax.transpose, permutation=order)
    rows = reshape_rows(editor, rows, (math.prod(rows.shape) // count, count))
    _replace_by_row_sum(editor, step.outputs[0], rows)


def _may_be_gathered(editor: Editor, value: int, linked: Collection[int]) -> bool:
    """Returns whether one of `linked` may lead to it, which is quicker than reading its rows."""
    graph, pending, seen = editor.graph, [value], {value}
    while pending and len(seen) < 64:
        if (own := pending.pop()) in linked:
            return True
        step = graph.producers.get(own)
        inputs = () if step is None or step.name == "dot_general" else step.inputs
        fresh = {x for x in inputs if getattr(graph.avals[x], "ndim", 0) > 1} - seen
        pending += sorted(fresh, key=lambda x: getattr(graph.avals[x], "size", 0))
        seen |= fresh
    return False


def _replace_by_row_sum(editor: Editor, old: int, rows: Rows, starts: int | None = None) -> None:
    """The kernel also rounds the sum, if nothing else is done with it."""
    users, avals = editor.uses.users[old], editor.graph.avals
    is_cast = [x.name for x in users] == ["convert_element_type"] and old not in editor.uses.outputs
    if is_cast and avals[cast := users[0].outputs[0]].dtype.name in PLAIN_TYPES:
        old = cast if avals[cast].dtype.itemsize < avals[old].dtype.itemsize else old
    new = editor.make(_row_sum, rows.table, *rows[2:], starts, dtype=avals[old].dtype)
    editor.replace(old, new)


def _row_sum(table: Any, index: Any, scale: Any, mask: Any, starts: Any, *, dtype: Any) -> Any:
    terms = masked(index.astype(np.int32), mask, fill=-1)
    return sum_rows(as_table(table, dtype=table.dtype), terms, dtype, scale, starts)


def _replace_scatter(editor: Editor, step: Step, linked: Collection[int]) -> None:
    graph, (operand, places, updates), (output,) = editor.graph, step.inputs, step.outputs
    aval, count = graph.avals[output], graph.avals[places].size
    if not (0 < count <= MAX_EXTENT and indexes_first_axis(step, graph)):
        return
    source, is_linked = editor.indices.permutation(places), updates in linked or output in linked
    if source and aval.shape[0] == count == aval.size:  # These are the routing weights' cotangents.
        moved = editor.make(take, updates, editor.permutation(source.inverse))
        editor.replace(output, editor.make(_added, operand, moved))
    elif aval.ndim == 2 and is_linked and (rows := read_rows(editor, updates)):
        _replace_scatter_of_rows(editor, step, reshape_rows(editor, rows, (count,)))


def _replace_scatter_of_rows(editor: Editor, step: Step, rows: Rows) -> None:
    graph, (operand, places, _), (output,) = editor.graph, step.inputs, step.outputs
    (count,), segments, starts = rows.shape, graph.avals[output].shape[0], None
    if (terms := _regular_terms(editor, places, segments)) is not None:
        rows = take_rows(editor, rows, terms)
    else:
        clips = step.params["mode"] == lax.GatherScatterMode.CLIP
        keys = editor.make(_keys, places, segments=segments, clips=clips)
        rows = take_rows(editor, rows, order := editor.make(argsort, keys))
        if count > _MAX_TERMS * segments and segments <= MAX_GROUPS:
            rows = _with_narrow_scale(editor, rows, graph.avals[output].dtype)
            total = editor.make(_long_sums, rows.table, *rows[2:], keys, segments=segments)
            editor.replace(output, editor.make(_added, operand, total))
            return
        starts = editor.make(_starts, keys, order, segments=segments)
    if literal_of(graph, operand)[0] == 0:
        _replace_by_row_sum(editor, output, rows, starts)
    else:
        total = editor.make(_row_sum, rows.table, *rows[2:], starts, dtype=np.float32)
        editor.replace(output, editor.make(_added, operand, total))


def _with_narrow_scale(editor: Editor, rows: Rows, dtype: Any) -> Rows:
    """Returns the rows without their scale, unless a sum of that type lets it take the table's."""
    table = editor.graph.avals[rows.table].dtype
    if rows.scale is None or table in (np.float32, editor.graph.avals[rows.scale].dtype):
        return rows
    if table.name == dtype.name == "bfloat16":  # Each scaled row would be rounded as much.
        return rows
    single = reshape_rows(editor, rows, (*rows.shape, 1))
    return Rows(editor.make(_row_sum, rows.table, *single[2:], None, dtype=dtype), rows.shape)


def _regular_terms(editor: Editor, places: int, segments: int) -> int | None:
    """Returns a matrix of the updates that go to each row, if all are known to get as many."""
    known = editor.indices.of(places)
    source: Source | None = known.source if known else None
    if known is None or source is None or not source.is_permutation:
        return None
    count, rest = divmod(known.lookup.size, segments)
    if rest or count > _MAX_TERMS:
        return None
    inverse, numbers = editor.permutation(source.inverse), np.arange(known.lookup.size)
    if np.array_equal(known.lookup, numbers // count):
        return editor.make(lax.reshape, inverse, new_sizes=(segments, count))
    if np.array_equal(known.lookup, numbers % segments):
        by_slot = editor.make(lax.reshape, inverse, new_sizes=(count, segments))
        return editor.make(lax.transpose, by_slot, permutation=(1, 0))
    return None


def _keys(places: jax.Array, *, segments: int, clips: bool) -> jax.Array:
    """Returns each update's row, or `segments` if it is dropped."""
    rows = clamped(places.ravel(), limit=segments)
    is_kept = None if clips else are_within(places.ravel(), limit=segments)
    return clamped(masked(rows, is_kept, fill=segments), limit=segments + 1)


def _starts(keys: jax.Array, order: jax.Array, *, segments: int) -> jax.Array:
    return count_below(take(keys, order), lax.iota(np.int32, segments + 1))


def _long_sums(table: Any, index: Any, scale: Any, mask: Any, keys: Any, *, segments: int) -> Any:
    """Returns the sums, such as a bias's gradient, as a ragged product of factors and rows."""
    index = lax.iota(np.int32, len(keys)) if index is None else index
    factors = masked(jnp.ones(index.shape) if scale is None else scale, mask).astype(table.dtype)
    k, m, n, group = range(4)
    lhs = Operand(lax.broadcast_in_dim(factors, (len(index), _MIN_PRODUCT_ROWS), [0]), (k, m))
    terms = masked(index.astype(np.int32), mask, fill=-1)
    rhs = Operand(as_table(table, dtype=table.dtype), (k, n), row_index=terms)
    groups = Groups(jnp.bincount(keys, length=segments).astype(np.int32), k, group)
    wide, highest = np.dtype(np.float32), (lax.Precision.HIGHEST,) * 2
    gemm = Gemm(lhs, (rhs,), (group, m, n), wide, groups, precision=highest, preferred_dtype=wide)
    return bind(gemm)[0][:, 0]


def _added(operand: jax.Array, total: jax.Array) -> jax.Array:
    return operand.astype(np.float32) + total.reshape(operand.shape).astype(np.float32)


def _row_dots(editor: Editor, terms: int, column: int, backwards: Backwards) -> int | None:
    """Returns the sums along the rows of a forward product times its cotangent, if it is those.

    `sum((h @ w) * c, 1)` equals `sum(h * (c @ w.T), 1)`, so the forward product need not be saved.
    """
    graph = editor.graph
    while (step := graph.producers.get(terms)) and step.name == "convert_element_type":
        if graph.avals[terms := step.inputs[0]].dtype.name not in PLAIN_TYPES:
            return None
    if step is None or step.name != "mul" or compat.is_annotated(step.equation):
        return None
    if any(graph.avals[x].shape != graph.avals[terms].shape for x in step.inputs):
        return None
    forwards = {backward.forward.outputs[0] for backward in backwards.values()}
    if not _may_be_gathered(editor, terms, forwards):
        return None
    for own, other in itertools.permutations(read_rows(editor, x, column) for x in step.inputs):
        if own is None or other is None or other.row_index is None:
            continue
        cotangent = Rows(other.table, other.shape, other.row_index)
        if own.row_index is not None:
            if (source := editor.indices.permutation(own.row_index)) is None:
                continue
            cotangent = take_rows(editor, cotangent, editor.permutation(source.inverse))
        table, index = key_of(editor, cotangent)
        backward, addends = backwards.get((table, index)), _addends(editor, own.table)
        if backward is None or backward.forward.outputs[0] not in addends:
            continue
        addends.remove(backward.forward.outputs[0])
        dots = editor.make(_dots, backward.recomputed, backward.accumulator, backward.in_groups)
        for addend in addends:  # This may be a bias.
            dots = editor.make(_plus_dots_of, dots, addend, table, index)
        dots = dots if own.row_index is None else editor.make(take, dots, own.row_index)
        return editor.make(_scaled_and_masked, dots, *own[3:], *other[3:], shape=own.shape)
    return None


def _addends(editor: Editor, value: int, depth: int = 0) -> list[int]:
    """Returns arrays of its shape whose sum it is."""
    graph, step = editor.graph, editor.graph.producers.get(value)
    if step is None or depth > 4 or not is_elementwise(step, graph):
        return [value]
    avals = [graph.avals[x] for x in step.inputs]
    is_sum = step.name in ("add", "add_any", "convert_element_type") or is_exact(step, graph)
    if not (is_sum and all(x.dtype.name in PLAIN_TYPES for x in avals)):
        return [value]
    return [x for own in step.inputs for x in _addends(editor, own, depth + 1)]


def _dots(hidden: jax.Array, accumulator: jax.Array, in_groups: jax.Array) -> jax.Array:
    return masked((accumulator.astype(np.float32) * hidden.astype(np.float32)).sum(1), in_groups)


def _plus_dots_of(
    dots: jax.Array, addend: jax.Array, table: jax.Array, index: jax.Array
) -> jax.Array:
    rows = jnp.take(as_table(table, dtype=np.float32), index, 0, mode="clip")
    return dots + (rows * lax.broadcast_to_rank(addend.astype(np.float32), 2)).sum(1)


def _scaled_and_masked(
    dots: Any, scale: Any, mask: Any, other_scale: Any, other_mask: Any, *, shape: Any
) -> Any:
    dots = dots.reshape(shape)
    for factor in (x for x in (scale, other_scale) if x is not None):
        dots *= factor.astype(np.float32)
    return masked(masked(dots, mask), other_mask)
