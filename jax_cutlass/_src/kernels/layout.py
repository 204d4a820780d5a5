"""Finds the ways to view a `Gemm`'s arrays, of any rank, as batches of matrices."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax_cutlass._src.ir.contraction import Contraction, Labels, stride
from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels.buffers import Result
from jax_cutlass._src.kernels.matrices import Matrices, RowIndex
from jax_cutlass._src.kernels.params import BATCH_AXES
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.reducer import Coordinates
from jax_cutlass._src.kernels.visitor import visitor_of


class _Axis(NamedTuple):
    """An index of the kernel, with its stride in A, in B and in the result."""

    size: int = 1
    a: int = 0
    b: int = 0
    out: int = 0
    labels: Labels = ()  # The innermost comes first.
    is_reduced: tuple[bool, ...] = ()  # It has an entry for each reduction.


def problems(gemm: Gemm, tensor_cores: bool) -> Iterator[Problem]:
    """Yields the views that have XLA copy the fewest arrays first.

    There is at least one, unless no kernel can run its reductions.
    """
    if gemm.quantization or gemm.groups:
        if problem := _packed(gemm) if gemm.quantization else _ragged(gemm, tensor_cores):
            yield problem
    else:
        choices = sorted(itertools.product((False, True), repeat=3), key=sum)
        orders = [_after_copies(gemm.contraction, *copies) for copies in choices]
        distinct = {tuple(gemm.wide(x) for x in order): order for order in reversed(orders)}
        for order in sorted(distinct.values(), key=orders.index):
            if problem := _dense(gemm, order, tensor_cores):
                yield problem


def copies_result(problem: Problem) -> bool:
    """Returns whether XLA must transpose the results after the kernel."""
    gemm = problem.gemm
    return bool(problem.out.buffers) and gemm.wide(problem.out_order) != gemm.wide(gemm.out)


def _after_copies(given: Contraction, lhs: bool, rhs: bool, out: bool) -> Contraction:
    """Returns the orders of the axes if each copied array follows an array that stays."""

    def like(order: Labels, labels: Labels) -> Labels:
        return tuple(sorted(labels, key=order.index))

    batch = like(given.lhs if out and not lhs else given.out, given.batch)
    rows = like(given.lhs if out else given.out, given.lhs_free)
    columns = like(given.rhs if out else given.out, given.rhs_free)
    contracting = like(given.rhs, given.contracting)
    return Contraction(
        batch + rows + contracting if lhs else given.lhs,
        batch + contracting + columns if rhs else given.rhs,
        batch + rows + columns if out else given.out,
    )


def _dense(gemm: Gemm, order: Contraction, tensor_cores: bool) -> Problem | None:
    """Returns None if kernels cannot address the arrays in these orders.

    K always runs in the order of the right operand's axes. A choice by size would make a row's bits
    depend on the number of rows.
    """
    wide = Contraction(*(gemm.wide(labels) for labels in order))
    swapped = len(gemm.rhs) == 1 and bool(wide.out) and wide.out[-1] in wide.lhs_free
    if swapped:
        wide = Contraction(wide.rhs, wide.lhs, wide.out)

    def axes(major_first: Labels, labels: Labels) -> list[_Axis]:
        return _merged([_axis(gemm, wide, x) for x in major_first[::-1] if x in labels])

    k, *more_k = axes(gemm.rhs[0].labels, wide.contracting) or [_Axis()]
    n, *more_n = axes(wide.out, wide.rhs_free) or [_Axis()]
    rows = axes(wide.out, wide.lhs_free)
    m, *more_m = sorted(rows, key=lambda row: (k.a > 1 and row.a > 1, -row.size)) or [_Axis()]
    batch = _merged(sorted(axes(wide.out, wide.batch) + more_m + more_n, key=lambda x: x.out))
    # Each matrix needs one contiguous axis.
    if more_k or min(m.a, k.a) > 1 or min(n.b, k.b) > 1 or n.out > 1 or len(batch) > BATCH_AXES:
        return None
    return _problem(gemm, order, (m, n, k), batch, tensor_cores=tensor_cores, swapped=swapped)


def _packed(gemm: Gemm) -> Problem | None:
    """Returns the view for packed weights. Their batch strides count the padding of their runs."""
    assert gemm.quantization is not None
    labels, (packing, padding, _) = gemm.contraction, gemm.quantization
    rows, columns = labels.rhs[-2:]
    run = 1 if padding is None else packing.run
    padded = gemm.sizes | {rows: round_up(gemm.sizes[rows], run)}

    def axis(label: int) -> _Axis:
        return _axis(gemm, labels, label)._replace(b=stride(labels.rhs, padded, label))

    down, across = axis(rows), axis(columns)
    if padding is not None:
        down, across = down._replace(b=1), across._replace(b=run)
    k, n = (across, down) if gemm.contracts_columns else (down, across)
    options: Any = {"tensor_cores": True}
    if gemm.quantization.dtype:
        options["k_major"] = True, padding is None or not gemm.contracts_columns
    if gemm.groups:
        groups = axis(gemm.groups.groups)._replace(labels=())
        return _problem(
            gemm, labels, (axis(gemm.groups.rows), n, k), [groups], ragged="m", **options
        )
    outer = _merged(list(map(axis, gemm.wide(labels.out[-2::-1]))))
    m = max((x for x in outer if x.b == 0), key=lambda x: x.size, default=_Axis(a=k.size))
    return _problem(gemm, labels, (m, n, k), [x for x in outer if x is not m], **options)


def _ragged(gemm: Gemm, tensor_cores: bool) -> Problem | None:
    """A group may start at any row, so neither the rows nor the groups may be contiguous."""
    assert gemm.groups is not None
    outer, outer_first = (gemm.groups.groups, gemm.groups.rows), gemm.groups.outer_first
    lhs, rhs = (outer_first(x) if x[-1] in outer else x for x in gemm.contraction[:2])
    order = Contraction(lhs, rhs, outer_first(gemm.out))
    *_, m, n = order.out
    (k,), swapped = {*lhs} & {*rhs}, m in rhs
    sides = Contraction(rhs, lhs, order.out) if swapped else order
    matrix, groups = [_axis(gemm, sides, x) for x in (m, n, k)], _axis(gemm, sides, outer[0])
    a, b = ((x[-1] == k) for x in sides[:2])
    options: Any = {"tensor_cores": tensor_cores, "swapped": swapped, "k_major": (a, b)}
    ragged = "k" if k == gemm.groups.rows else "m"
    return _problem(gemm, order, matrix, [groups._replace(labels=())], ragged=ragged, **options)


def _problem(
    gemm: Gemm,
    order: Contraction,
    matrix: Sequence[_Axis],
    batch: Sequence[_Axis],
    k_major: tuple[bool, bool] | None = None,
    **options: Any,
) -> Problem | None:
    """Returns the problem whose M, N and K are `matrix`, with the arrays' axes in `order`."""
    m, n, k = matrix

    def operand(side: int, outer: int, along_k: int, strides: tuple[int, ...]) -> Matrices:
        is_rhs = side != options.get("swapped", False)
        given, labels = (gemm.rhs, order.rhs) if is_rhs else ((gemm.lhs,), order.lhs)
        major = k_major[side] if k_major else along_k == 1 or (along_k == 0 and outer > 1)
        buffers = tuple(_in_order(gemm, x, labels) for x in given)
        entries, stride = given[0].row_index, outer if major else along_k
        index = RowIndex(entries, given[0].data.shape[0]) if entries else None
        return Matrices(buffers, given[0].dtype, stride, strides, major, index)

    coordinates = Coordinates(sum((axis.labels for axis in batch), ()), m.labels, n.labels)
    if (visitor := visitor_of(gemm, coordinates)) is None:
        return None
    if gemm.groups and not all(x.keeps_rows and options["ragged"] == "m" for x in visitor.reducers):
        return None
    dtypes = visitor.function.result_dtypes
    is_own = dtypes and (not visitor.is_fused or {*dtypes} <= {*NARROW_TYPES})
    dtype = dtypes[0] if is_own else gemm.dtype.name
    return Problem(
        gemm,
        m.size,
        n.size,
        k.size,
        tuple(axis.size for axis in batch),
        operand(0, m.a, k.a, tuple(axis.a for axis in batch)),
        operand(1, n.b, k.b, tuple(axis.b for axis in batch)),
        Matrices(tuple(map(Result, range(len(dtypes)))), dtype, m.out, tuple(x.out for x in batch)),
        order.out,
        coordinates,
        k.labels,
        visitor,
        **options,
    )


def _in_order(gemm: Gemm, operand: Operand, order: Labels) -> Any:
    """Returns the operand's buffer, which XLA copies unless its axes have that order."""
    if gemm.wide(operand.labels) == gemm.wide(order):
        return operand.data
    return replace(operand.data, order=tuple(map(operand.labels.index, order)))


def _axis(gemm: Gemm, order: Contraction, label: int) -> _Axis:
    a, b, out = (stride(labels, gemm.sizes, label) for labels in order)
    is_reduced = tuple(label in reduction.labels for reduction in gemm.reductions)
    return _Axis(gemm.sizes[label], a, b, out, (label,), is_reduced)


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Joins each axis to the one inside it, if it continues that one in all three arrays."""
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        continues = axis[1:4] == tuple(step * inner.size for step in inner[1:4])
        if continues and axis.is_reduced == inner.is_reduced:
            labels = inner.labels + axis.labels
            merged[-1] = inner._replace(size=inner.size * axis.size, labels=labels)
        else:
            merged.append(axis)
    return merged
