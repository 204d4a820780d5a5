"""Has ragged products gather their operands' rows themselves.

In a layer's backward pass, a factor on those rows moves to the result, or for a weight gradient to
the other operand. The backward product then has the hidden layer's cotangent before the routing
weights. Its epilogue recomputes the hidden layer, and makes all that needs both:

    cotangent of the routing weights = sum(cotangent * hidden, 1)
    operand of the weight gradient   = hidden * routing weights

Any other factor stays before its product, since it may be what keeps the sums from overflowing.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.views import source_of, wide_axes
from jax_cutlass._src.ir.gemm import Gemm, Groups, Operand
from jax_cutlass._src.primitives.gemm import bind
from jax_cutlass._src.program.experts.editor import Editor, masked
from jax_cutlass._src.program.experts.gathers import Rows, read_rows
from jax_cutlass._src.program.experts.recomputing import recompute
from jax_cutlass._src.program.products import View
from jax_cutlass._src.reference.ragged import group_bounds
from jax_cutlass._src.trees import filled, template_of


class Backward(NamedTuple):
    """A product of gathered rows with the transposed weights of the `forward` product."""

    forward: Step
    hidden: int  # This is the forward product's left operand,
    recomputed: int  # and this is the same from the backward product's epilogue, if possible.
    accumulator: int  # It is the backward product, before any factor or mask.
    in_groups: int  # It says for each row whether a group has it.


# Each backward product is listed under the table and the index of its rows.
Backwards = Mapping[tuple[int, int], Backward]


def gather_operands(editor: Editor, gemms: Mapping[Step, Gemm]) -> Backwards:
    """Rewrites those of the ragged products that have a gathered operand."""
    backwards: dict[tuple[int, int], Backward] = {}
    by_rows = {step: gemm for step, gemm in gemms.items() if _groups(gemm).rows in gemm.out}
    # The kernel for quantised weights cannot reduce, which the backward product's epilogue must.
    unquantized = (x for x in reversed(by_rows.items()) if not x[1].quantization)
    forwards = {_weights_key(editor, x): step for step, x in unquantized}
    for step, gemm in by_rows.items():
        if (rows := _rows_of(editor.at(step), gemm, gemm.lhs)) is None:
            continue
        key = None if gemm.quantization else _weights_key(editor, gemm, transposed=True)
        forward = forwards.get(key)
        if forward is None or forward.position > step.position:
            if rows.scale is None:
                _gather_left(editor, step, gemm, rows)
            continue
        if (accumulator := _gather_left(editor, step, gemm, rows)) is None:
            continue
        hidden, avals = gemms[forward].lhs.data.value, editor.graph.avals
        # Beside a wider result, the rounding of the gathered rows would be a new error.
        is_alike = gemm.dtype.name == gemm.lhs.dtype and _has_rows_first(gemms[forward])
        if is_alike and avals[hidden].shape == avals[accumulator].shape:
            again = recompute(editor, hidden, step, accumulator)
            found = Backward(forward, hidden, again, accumulator, _in_groups(editor, gemm))
            backwards[key_of(editor, rows)] = found
    for step in (step for step in gemms if step not in by_rows):
        _gather_along_k(editor.at(step), step, gemms[step], backwards)
    return backwards


def key_of(editor: Editor, rows: Rows) -> tuple[int, int]:
    assert rows.row_index is not None
    return rows.table, editor.vector(rows.row_index)


def as_table(array: jax.Array, *, dtype: Any) -> jax.Array:
    return array.reshape(-1, array.shape[-1]).astype(dtype)


def multiply(editor: Editor, gemm: Gemm) -> list[int]:
    """Returns the results of a product whose leaves are `View`s."""
    views = jax.tree.leaves(gemm)
    return editor.make_all(_bind, *(view.value for view in views), gemm=template_of(gemm))


def view_of(editor: Editor, value: int) -> View:
    return View(value, editor.graph.avals[value].shape, editor.graph.avals[value].dtype)


def _bind(*leaves: jax.Array, gemm: Gemm) -> list[jax.Array]:
    return bind(filled(gemm, leaves))


def _groups(gemm: Gemm) -> Groups:
    assert gemm.groups is not None
    return gemm.groups


def _has_rows_first(gemm: Gemm) -> bool:
    return gemm.epilogue is None and gemm.lhs.labels[0] == gemm.out[0] == _groups(gemm).rows


def _weights_key(editor: Editor, gemm: Gemm, *, transposed: bool = False) -> Any:
    """Returns a key that products share if they multiply by the same matrices, as precisely."""
    (weights, *_), groups = gemm.rhs, _groups(gemm)
    roles = [
        0 if label == groups.groups else 1 + ((label in gemm.out) != transposed)
        for label in weights.labels
    ]
    source = source_of(editor.graph, weights.data.value, wide_axes(roles, weights.shape), _always)
    sizes = editor.uses.viewed(groups.sizes.value), groups.has_row_offset
    return source, sizes, gemm.precision, gemm.dtype, gemm.lhs.dtype


def _always(_: int) -> bool:
    return True


def _rows_of(editor: Editor, gemm: Gemm, operand: Operand) -> Rows | None:
    """Returns the operand's rows, if they are gathered and a kernel can read them so."""
    is_alike = len({x.value_dtype for x in (gemm.lhs, *gemm.rhs)}) == 1
    if not is_alike or operand.labels[0] != _groups(gemm).rows or operand.row_index:
        return None
    rows = read_rows(editor, operand.data.value)
    if rows is None or rows.row_index is None:
        return None
    # In float16, the table may overflow where its scaled rows do not.
    is_narrowed = operand.dtype == "float16" != editor.graph.avals[rows.table].dtype.name
    return None if is_narrowed and rows.scale is not None else rows


def _gathered(editor: Editor, operand: Operand, table: int, index: int) -> Operand:
    data = editor.make(as_table, table, dtype=operand.data.dtype)
    return Operand(view_of(editor, data), operand.labels, row_index=view_of(editor, index))


def _gather_left(editor: Editor, step: Step, gemm: Gemm, rows: Rows) -> int | None:
    """Rewrites a product that keeps its rows, and returns it before any factor or mask."""
    gathering = replace(gemm, lhs=_gathered(editor, gemm.lhs, *key_of(editor, rows)))
    if rows.scale is None and rows.mask is None:
        results = multiply(editor, gathering)
        for old, new in zip(step.outputs, results, strict=True):
            editor.replace(old, new)
        return results[0] if _has_rows_first(gemm) else None
    if not _has_rows_first(gemm):
        return None
    if gemm.dtype == np.float16:  # Before its factors, the product may overflow.
        wide = np.dtype(np.float32)
        gathering = replace(gathering, dtype=wide, preferred_dtype=wide)
    (accumulator,) = multiply(editor, gathering)
    scale = _scale_in_groups(editor, gemm, rows)
    editor.replace(step.outputs[0], editor.make(_scaled, accumulator, scale, rows.mask))
    return accumulator


def _gather_along_k(editor: Editor, step: Step, gemm: Gemm, backwards: Backwards) -> None:
    """Rewrites a weight gradient. If both its operands are gathered, it gathers the wider one."""
    pairs = sorted(itertools.permutations((gemm.lhs, *gemm.rhs)), key=lambda x: -x[0].shape[-1])
    for own, other in pairs if gemm.epilogue is None else ():
        rows = _rows_of(editor, gemm, own)
        if rows is None or other.labels[0] != own.labels[0]:
            continue
        table, index = key_of(editor, rows)
        value, backward = other.data.value, backwards.get((table, index))
        # In float16, the other operand may overflow under an ordinary factor.
        if rows.scale is not None and (backward is None or own.dtype == "float16"):
            continue
        if backward and backward.hidden == value and backward.forward.position < step.position:
            value = backward.recomputed
        if rows.scale is not None:
            scale = editor.make(masked, _scale_in_groups(editor, gemm, rows), rows.mask)
            value = editor.make(_scaled, value, scale, None, dtype=other.data.dtype)
        gathered = _gathered(editor, own, table, editor.make(masked, index, rows.mask, fill=-1))
        lhs, rhs = gathered, Operand(view_of(editor, value), other.labels)
        lhs, rhs = (lhs, rhs) if own is gemm.lhs else (rhs, lhs)
        editor.replace(step.outputs[0], *multiply(editor, replace(gemm, lhs=lhs, rhs=(rhs,))))
        return


def _scaled(
    rows: jax.Array, scale: jax.Array | None, mask: jax.Array | None, *, dtype: Any = np.float32
) -> jax.Array:
    if scale is not None:
        rows = (rows.astype(np.float32) * scale.astype(np.float32)[:, None]).astype(dtype)
    return masked(rows, None if mask is None else mask[:, None])


def _scale_in_groups(editor: Editor, gemm: Gemm, rows: Rows) -> int | None:
    """A row outside the groups must stay zero, even if its factor is NaN."""
    return None if rows.scale is None else editor.make(masked, rows.scale, _in_groups(editor, gemm))


def _in_groups(editor: Editor, gemm: Gemm) -> int:
    groups = _groups(gemm)
    static = {"rows": gemm.sizes[groups.rows], "has_row_offset": groups.has_row_offset}
    return editor.make(_are_in_groups, groups.sizes.value, **static)


def _are_in_groups(sizes: jax.Array, *, rows: int, has_row_offset: bool) -> jax.Array:
    bounds, places = group_bounds(sizes, rows, has_row_offset), lax.iota(np.int32, rows)
    return (places >= bounds[0]) & (places < bounds[-1])
