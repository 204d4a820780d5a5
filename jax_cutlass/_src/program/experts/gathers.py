"""Reads an array as rows that are gathered from a table, each times a factor and under a mask.

The gradient of `(y[places].reshape(tokens, k, -1) * weights[..., None]).sum(1)`, for one, takes a
broadcast, a product, a reshape and a scatter-add to make `cotangent[order // k] * weights[order]`.
All those steps move or scale whole rows, so they can work on an index and a factor instead.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.contraction import Contraction
from jax_cutlass._src.ir.dtypes import PLAIN_TYPES
from jax_cutlass._src.program.experts.editor import Editor, are_within, clamped, masked, take
from jax_cutlass._src.program.experts.indices import indexes_first_axis
from jax_cutlass._src.program.rows import first_along, is_constant_along
from jax_cutlass._src.program.uses import is_exact

_MAX_DEPTH = 32
_UNCHANGED = ("convert_element_type", "copy", "name", "pvary", "reduce_precision", "stop_gradient")


class Rows(NamedTuple):
    """It stands for `where(mask, table[row_index] * scale, 0)`, with an axis for the columns.

    The table's other axes count as one. The index, the scale and the mask are values of this shape.
    """

    table: int
    shape: tuple[int, ...]
    row_index: int | None = None  # It lies in the table. Without it, the rows are the table's own.
    scale: int | None = None
    mask: int | None = None

    @property
    def is_plain(self) -> bool:
        return self[2:] == (None, None, None)


def expanded_product(step: Step, editor: Editor) -> int | None:
    """Returns the terms of a batch of products with vectors, whose last axes are then summed."""
    if step.name != "dot_general" or compat.is_annotated(step.equation):
        return None
    lhs, rhs, out = (editor.graph.avals[value] for value in (*step.inputs, *step.outputs))
    numbers = step.params["dimension_numbers"]
    labels = Contraction.from_dimension_numbers(lhs.ndim, rhs.ndim, numbers)
    is_matrices = labels.lhs_free and labels.rhs_free and labels.contracting
    if is_matrices or not {x.dtype.name for x in (lhs, rhs, out)} <= {*PLAIN_TYPES}:
        return None
    return editor.make(_terms, *step.inputs, labels=labels)


def _terms(lhs: jax.Array, rhs: jax.Array, *, labels: Contraction) -> jax.Array:
    order, sizes = labels.out + labels.contracting, labels.sizes(lhs.shape, rhs.shape)

    def spread(array: jax.Array, own: Sequence[int]) -> jax.Array:
        shape = [sizes[label] for label in order]
        return lax.broadcast_in_dim(array.astype(np.float32), shape, [*map(order.index, own)])

    return spread(lhs, labels.lhs) * spread(rhs, labels.rhs)


def read_rows(editor: Editor, value: int, column: int = -1) -> Rows | None:
    """Returns None if the columns are not the last axis of any table."""
    aval = editor.graph.avals[value]
    is_float = aval.ndim > 0 and aval.size > 0 and aval.dtype.name in PLAIN_TYPES
    return _Reader(editor).read(value, column % aval.ndim) if is_float else None


def move_rows(
    editor: Editor, rows: Rows, fn: Callable[..., jax.Array], *more: int, **static: Any
) -> Rows:
    """Returns the rows that a transpose, a broadcast or a gather makes of these."""
    index = editor.make(_count, shape=rows.shape) if rows.row_index is None else rows.row_index
    index = editor.make(fn, index, *more, **static)
    scale, mask = (x if x is None else editor.make(fn, x, *more, **static) for x in rows[3:])
    return Rows(rows.table, editor.graph.avals[index].shape, index, scale, mask)


def take_rows(editor: Editor, rows: Rows, index: int) -> Rows:
    """Returns these of the rows, which count in row-major order."""
    taken = move_rows(editor, rows, take, index)
    return taken._replace(row_index=index) if rows.row_index is None else taken


def reshape_rows(editor: Editor, rows: Rows, shape: tuple[int, ...]) -> Rows:
    arrays = (x if x is None else editor.make(lax.reshape, x, new_sizes=shape) for x in rows[2:])
    return Rows(rows.table, shape, *arrays)


def _without(items: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*items[:axis], *items[axis + 1 :])


class _Reader(NamedTuple):
    editor: Editor
    depth: int = 0

    def read(self, value: int, column: int) -> Rows | None:
        graph = self.editor.graph
        step = graph.producers.get(value)
        is_open = self.depth < _MAX_DEPTH and value not in self.editor.uses.outputs
        rows = None
        if step and is_open and self.editor.may_replace(step):
            rows = self._replace(depth=self.depth + 1)._of_step(step, column)
        return rows or self._table(value, column)

    def _table(self, value: int, column: int) -> Rows | None:
        shape = self.editor.graph.avals[value].shape
        return Rows(value, shape[:-1]) if column == len(shape) - 1 else None

    def _of_step(self, step: Step, column: int) -> Rows | None:
        editor, graph = self.editor, self.editor.graph
        if not step.inputs or len(step.outputs) != 1:
            return None
        if (after := graph.avals[step.outputs[0]]).dtype.name not in PLAIN_TYPES:
            return None
        if step.name in ("mul", "div", "select_n"):
            return self._scaled(step, column)
        if step.name == "dot_general":
            terms = expanded_product(step, editor)
            is_outer = terms is not None and graph.avals[terms].ndim == after.ndim
            return self.read(terms, column) if terms is not None and is_outer else None
        before, shape = graph.avals[first := step.inputs[0]], _without(after.shape, column)
        if getattr(before, "dtype", np.dtype(bool)).name not in PLAIN_TYPES:
            return None
        if step.name in _UNCHANGED and is_elementwise(step, graph):
            rows = self.read(first, column)
            is_wider = step.name == "convert_element_type" and is_exact(step, graph)
            return rows if rows and (is_wider or not rows.is_plain) else None
        if step.name == "transpose":
            order = step.params["permutation"]
            rows = self.read(first, order[column])
            others = tuple(x - (x > order[column]) for x in _without(order, column))
            if rows is None or others == tuple(sorted(others)):
                return rows
            return move_rows(editor, rows, lax.transpose, permutation=others)
        if step.name == "broadcast_in_dim":
            return self._broadcast(step, column)
        if column != after.ndim - 1 or before.shape[-1:] != after.shape[-1:]:
            return None
        if step.name == "squeeze" or (step.name == "reshape" and not step.params["dimensions"]):
            rows = self.read(first, before.ndim - 1)
            return rows and reshape_rows(editor, rows, shape)
        is_indexed = step.name in ("gather", "scatter", "scatter-add") and before.ndim == 2
        if not (is_indexed and indexes_first_axis(step, graph)):
            return None
        return self._gathered(step) if step.name == "gather" else self._permuted(step)

    def _moved(self, step: Step, value: int, column: int) -> Rows | None:
        """Returns the rows that the step moves.

        If it repeats them, XLA computes them first, which is cheaper than doing so for each copy.
        """
        avals, rows = self.editor.graph.avals, self.read(value, column)
        if rows is None or rows.is_plain:
            return rows
        size = avals[value].size
        is_cheaper = size < avals[step.outputs[0]].size or size < avals[rows.table].size
        return (self._table(value, column) if is_cheaper else None) or rows

    def _broadcast(self, step: Step, column: int) -> Rows | None:
        before, after = (self.editor.graph.avals[x[0]] for x in (step.inputs, step.outputs))
        kept, shape = tuple(step.params["broadcast_dimensions"]), _without(after.shape, column)
        if column not in kept or before.shape[own := kept.index(column)] != after.shape[column]:
            return None
        if (rows := self._moved(step, step.inputs[0], own)) is None:
            return None
        if before.size == after.size:
            return reshape_rows(self.editor, rows, shape)
        axes = tuple(int(x - (x > column)) for x in _without(kept, own))
        static = {"shape": shape, "broadcast_dimensions": axes}
        return move_rows(self.editor, rows, lax.broadcast_in_dim, **static)

    def _scaled(self, step: Step, column: int) -> Rows | None:
        editor, graph = self.editor, self.editor.graph
        shape = graph.avals[step.outputs[0]].shape
        if step.name == "select_n":
            if len(step.inputs) != 3 or graph.avals[step.inputs[0]].dtype != np.bool_:
                return None
            cases = itertools.permutations(step.inputs[1:])
            pairs = [(x, step.inputs[0]) for x, y in cases if literal_of(graph, y)[0] == 0]
        else:
            first, second = step.inputs
            pairs = [(first, second), (second, first)][: 1 + (step.name == "mul")]
        for array, other in pairs:
            is_whole = graph.avals[array].shape == shape
            if not (is_whole and is_constant_along(graph, other, [column])):
                continue
            if is_constant_along(graph, array, [column]) or not (rows := self.read(array, column)):
                continue
            own = editor.make(_by_row, other, column=column, shape=shape)
            if step.name != "select_n":
                scale, mask = editor.make(_scale, rows.scale, own, divides=step.name == "div"), None
                if rows.mask is not None:
                    scale, mask = editor.make_all(
                        _after_mask, scale, rows.mask, own, divides=step.name == "div"
                    )
                return rows._replace(scale=scale, mask=mask)
            negates = array == step.inputs[1]
            return rows._replace(mask=editor.make(_mask, rows.mask, own, negates=negates))
        return None

    def _gathered(self, step: Step) -> Rows | None:
        editor, (operand, places) = self.editor, step.inputs
        before, after = editor.graph.avals[operand], editor.graph.avals[step.outputs[0]]
        count, fill = before.shape[0], step.params["fill_value"]
        rows = self._moved(step, operand, 1)
        index, mask = editor.make(lax.reshape, places, new_sizes=after.shape[:-1]), None
        if rows is None or count == 0:
            return None
        if not editor.indices.lies_in(places, count):
            fills = step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            mask = editor.make(are_within, index, limit=count) if fills else None
            index = editor.make(clamped, index, limit=count)
            if fills and fill != 0:  # The table gets one more row, if that copy is the smaller one.
                if before.size >= after.size:
                    return None
                # The editor's cache finds a NaN again only if it is the same object.
                fill = math.nan if np.isnan(fill) else float(fill)
                table, index = editor.make_all(_with_fill, operand, index, mask, fill=fill)
                return Rows(table, after.shape[:-1], index)
        if rows.is_plain:
            return Rows(rows.table, after.shape[:-1], index, mask=mask)
        rows = take_rows(editor, rows, index)
        return rows if mask is None else rows._replace(mask=editor.make(_mask, rows.mask, mask))

    def _permuted(self, step: Step) -> Rows | None:
        """A scatter of every row to its own place is a gather by the inverse permutation."""
        editor, (operand, places, updates) = self.editor, step.inputs
        source, avals = editor.indices.permutation(places), editor.graph.avals
        replaces = step.name == "scatter" or literal_of(editor.graph, operand)[0] == 0
        if source is None or not replaces or avals[updates].size != avals[operand].size:
            return None
        rows = self.read(updates, avals[updates].ndim - 1)
        return rows and take_rows(editor, rows, editor.permutation(source.inverse))


def _count(*, shape: tuple[int, ...]) -> jax.Array:
    return lax.iota(np.int32, math.prod(shape)).reshape(shape)


def _by_row(array: jax.Array, *, column: int, shape: tuple[int, ...]) -> jax.Array:
    rows = lax.squeeze(first_along(array, [column]), [column]) if array.ndim else array
    return jnp.broadcast_to(rows, _without(shape, column))


def _scale(scale: jax.Array | None, factor: jax.Array, *, divides: bool) -> jax.Array:
    if scale is None and not divides:
        return factor
    wide = np.float32(1) if scale is None else scale.astype(np.float32)
    return wide / factor.astype(np.float32) if divides else wide * factor.astype(np.float32)


def _after_mask(scale: jax.Array, mask: jax.Array, factor: jax.Array, *, divides: bool) -> Any:
    """Returns the scale and the mask, for a factor that may turn the masked zeros into NaN."""
    is_nan = ~mask & ((factor == 0) | jnp.isnan(factor) if divides else ~jnp.isfinite(factor))
    return masked(scale, ~is_nan, fill=math.nan), mask | is_nan


def _mask(mask: jax.Array | None, other: jax.Array, *, negates: bool = False) -> jax.Array:
    other = ~other if negates else other
    return other if mask is None else mask & other


def _with_fill(table: jax.Array, index: jax.Array, is_inside: jax.Array, *, fill: float) -> Any:
    padded = lax.pad(table, table.dtype.type(fill), [(0, 1, 0), (0, 0, 0)])
    return padded, jnp.where(is_inside, index, np.int32(len(table)))
