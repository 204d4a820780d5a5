"""Which axes of two operands are summed, paired or kept, written as in einsum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

Labels = tuple[int, ...]
DimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


class Ragged(NamedTuple):
    """A product counts only the terms whose row lies in their group.

    Its last operand has the groups' sizes. The label of the groups is in just one of the other
    arrays, and that of the rows in the remaining two.
    """

    rows: int
    groups: int
    has_lead: bool  # Whether the sizes follow the number of rows before the first group.
    mapped: Labels = ()  # The labels that `vmap` has added,
    sizes: Labels = ()  # and those of them that the sizes have, before their axis of groups.

    def without(self, labels: Labels) -> "Ragged":
        mapped, sizes = _without(self.mapped, labels), _without(self.sizes, labels)
        return self._replace(mapped=mapped, sizes=sizes)


@dataclass(frozen=True)
class Contraction:
    """A label for each axis. Unless it is ragged, every label is in two arrays or more.

    Unlike dimension numbers, this can put the result's axes in any order, so gradients and `vmap`
    need no transposes.
    """

    lhs: Labels
    rhs: Labels
    out: Labels

    @classmethod
    def from_dimension_numbers(
        cls, lhs_rank: int, rhs_rank: int, numbers: DimensionNumbers
    ) -> Self:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
        lhs = tuple(range(lhs_rank))
        paired = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
        rhs = tuple(int(paired.get(axis, lhs_rank + axis)) for axis in range(rhs_rank))
        return cls(lhs, rhs, (*map(int, lhs_batch), *_without(lhs, rhs), *_without(rhs, lhs)))

    @property
    def summed(self) -> Labels:
        return _without(self.lhs + _without(self.rhs, self.lhs), self.out)

    @property
    def batch(self) -> Labels:
        return tuple(label for label in self.out if label in self.lhs and label in self.rhs)

    @property
    def lhs_free(self) -> Labels:
        return _without(self.lhs, self.rhs)

    @property
    def rhs_free(self) -> Labels:
        return _without(self.rhs, self.lhs)

    def dimension_numbers(self) -> tuple[DimensionNumbers, tuple[int, ...]]:
        """For `lax.dot_general`, with the permutation that puts its result in order."""

        def axes(labels: Labels) -> tuple[Labels, Labels]:
            return tuple(map(self.lhs.index, labels)), tuple(map(self.rhs.index, labels))

        produced = self.batch + self.lhs_free + self.rhs_free
        return (axes(self.summed), axes(self.batch)), tuple(map(produced.index, self.out))

    def sizes(self, lhs_shape: Sequence[int], rhs_shape: Sequence[int]) -> dict[int, int]:
        return dict(zip(self.lhs + self.rhs, (*lhs_shape, *rhs_shape), strict=True))

    def without(self, labels: Labels) -> "Contraction":
        return Contraction(*(_without(own, labels) for own in (self.lhs, self.rhs, self.out)))

    def mapped(self, lhs_axis: int | None, rhs_axis: int | None) -> "Contraction":
        """With one more label, at these axes of the operands and first in the result."""
        label = max(self.lhs + self.rhs + self.out, default=0) + 1

        def insert(labels: Labels, axis: int | None) -> Labels:
            return labels if axis is None else (*labels[:axis], label, *labels[axis:])

        return Contraction(
            insert(self.lhs, lhs_axis), insert(self.rhs, rhs_axis), (label, *self.out)
        )


def stride(order: Labels, sizes: Mapping[int, int], label: int) -> int:
    """In an array that lies in that order, major to minor. Zero if it lacks the label."""
    if label not in order:
        return 0
    return math.prod(sizes[inner] for inner in order[order.index(label) + 1 :])


def _without(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label not in others)
