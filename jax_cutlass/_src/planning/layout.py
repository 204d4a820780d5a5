"""Views a contraction of arrays of any rank as a batch of matrix products."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass._src.model.contraction import Contraction, Labels, stride
from jax_cutlass._src.model.packing import Quantization
from jax_cutlass._src.model.plan import round_up
from jax_cutlass._src.model.problem import BATCH_AXES, Matrices, Operand, Problem

ARRAY_NAMES = ("lhs", "rhs", "result")


@dataclass(frozen=True)
class Arrangement:
    problem: Problem
    memory: Contraction  # The order, major to minor, in which the kernel needs each array.
    copied: tuple[str, ...]  # The arrays that XLA must therefore copy.
    # The labels in a batch index, a row and a column, innermost first.
    coordinates: tuple[Labels, ...]


class _Axis(NamedTuple):
    size: int = 1
    a: int = 0
    b: int = 0
    out: int = 0
    labels: Labels = ()  # Innermost first.


def arrangements(
    stored: Contraction,
    sizes: Mapping[int, int],
    dtypes: tuple[str, str, str],
    accumulators: int,
    tensor_cores: bool,
) -> Iterator[Arrangement]:
    """The ways to run a product whose arrays lie in the orders `stored`, fewest copies first.

    The last one copies whatever is not in the plainest order, so there is always at least one.
    """

    def wide(labels: Labels) -> Labels:
        return tuple(label for label in labels if sizes[label] > 1)

    current = (stored.lhs, stored.rhs, stored.out)
    seen = set()
    for copies in sorted(itertools.product((False, True), repeat=3), key=sum):
        memory = _copied_orders(stored, *copies)
        orders = tuple(map(wide, (memory.lhs, memory.rhs, memory.out)))
        if orders in seen:
            continue
        seen.add(orders)
        if fitted := _fit(Contraction(*orders), wide(stored.rhs), sizes, dtypes, accumulators):
            problem, coordinates = fitted
            problem = replace(problem, tensor_cores=tensor_cores)
            changed = (old != new for old, new in zip(map(wide, current), orders, strict=True))
            yield Arrangement(
                problem,
                memory,
                tuple(itertools.compress(ARRAY_NAMES, changed)),
                coordinates,
            )


def packed_arrangement(
    labels: Contraction,
    sizes: Mapping[int, int],
    dtypes: tuple[str, str, str],
    accumulators: int,
    quantization: Quantization,
) -> Arrangement:
    """All arrays lie plainly. K is the left one's last axis, and N that of the other two."""
    k, n = labels.rhs[-2:]
    packing = quantization.packing
    padded = {**sizes, k: round_up(sizes[k], packing.run)}
    outer = _merged(
        [
            _axis(labels, sizes, label)._replace(b=stride(labels.rhs, padded, label))
            for label in labels.out[-2::-1]
            if sizes[label] > 1
        ]
    )
    rows = (axis for axis in outer if axis.b == 0)
    m = max(rows, key=lambda axis: axis.size, default=_Axis(a=sizes[k]))
    batch = [axis for axis in outer if axis is not m]
    problem = Problem(
        m.size,
        sizes[n],
        sizes[k],
        tuple(axis.size for axis in batch),
        Operand(dtypes[0], m.a, tuple(axis.a for axis in batch), k_contiguous=True),
        Operand(packing.codes, packing.run, tuple(axis.b for axis in batch), k_contiguous=True),
        Matrices(dtypes[2], m.out, tuple(axis.out for axis in batch)),
        accumulators,
        tensor_cores=True,
        quantization=quantization,
    )
    coordinates = (tuple(label for axis in batch for label in axis.labels), m.labels, (n,))
    return Arrangement(problem, labels, (), coordinates)


def _copied_orders(stored: Contraction, lhs: bool, rhs: bool, out: bool) -> Contraction:
    """Each copied array takes the order of its labels from an array that stays."""

    def like(order: Labels, labels: Labels) -> Labels:
        return tuple(sorted(labels, key=order.index))

    batch = like(stored.lhs if out and not lhs else stored.out, stored.batch)
    rows = like(stored.lhs if out else stored.out, stored.lhs_free)
    columns = like(stored.rhs if out else stored.out, stored.rhs_free)
    summed = like(stored.rhs, stored.summed)
    return Contraction(
        batch + rows + summed if lhs else stored.lhs,
        batch + summed + columns if rhs else stored.rhs,
        batch + rows + columns if out else stored.out,
    )


def _fit(
    memory: Contraction,
    sum_order: Labels,
    sizes: Mapping[int, int],
    dtypes: tuple[str, str, str],
    accumulators: int,
) -> tuple[Problem, tuple[Labels, ...]] | None:
    """None if kernels cannot address the arrays in these orders.

    K always runs in the order in which the right operand was stored. A choice by size would make a
    row's bits depend on the number of rows.
    """
    swapped = accumulators == 1 and bool(memory.out) and memory.out[-1] in memory.lhs_free
    if swapped:
        memory = Contraction(memory.rhs, memory.lhs, memory.out)
    a_type, b_type = (dtypes[1], dtypes[0]) if swapped else dtypes[:2]

    def axes(order: Labels, labels: Labels) -> list[_Axis]:
        return _merged([_axis(memory, sizes, label) for label in order[::-1] if label in labels])

    k, *more_k = axes(sum_order, memory.summed) or [_Axis()]
    n, *more_n = axes(memory.out, memory.rhs_free) or [_Axis()]
    rows = axes(memory.out, memory.lhs_free)
    m, *more_m = sorted(rows, key=lambda row: (k.a > 1 and row.a > 1, -row.size)) or [_Axis()]
    paired = axes(memory.out, memory.batch)
    batch = _merged(sorted(paired + more_m + more_n, key=lambda axis: axis.out))

    def operand(dtype: str, outer: int, deep: int, strides: tuple[int, ...]) -> Operand | None:
        if deep == 1 or (deep == 0 and outer > 1):
            return Operand(dtype, outer, strides, k_contiguous=True)
        return Operand(dtype, deep, strides, k_contiguous=False) if outer <= 1 else None

    a = operand(a_type, m.a, k.a, tuple(axis.a for axis in batch))
    b = operand(b_type, n.b, k.b, tuple(axis.b for axis in batch))
    if more_k or a is None or b is None or n.out > 1 or len(batch) > BATCH_AXES:
        return None
    out = Matrices(dtypes[2], m.out, tuple(axis.out for axis in batch))
    extents = tuple(axis.size for axis in batch)
    coordinates = (tuple(label for axis in batch for label in axis.labels), m.labels, n.labels)
    problem = Problem(m.size, n.size, k.size, extents, a, b, out, accumulators, swapped=swapped)
    return problem, coordinates


def _axis(memory: Contraction, sizes: Mapping[int, int], label: int) -> _Axis:
    a, b, out = (stride(order, sizes, label) for order in (memory.lhs, memory.rhs, memory.out))
    return _Axis(sizes[label], a, b, out, (label,))


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Joins each axis to the one inside it, if it continues that one in all three arrays."""
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        if axis[1:4] == tuple(step * inner.size for step in inner[1:4]):
            merged[-1] = inner._replace(
                size=inner.size * axis.size, labels=inner.labels + axis.labels
            )
        else:
            merged.append(axis)
    return merged
