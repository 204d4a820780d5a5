"""Predicts how XLA's partitioner would split a dot, which is the placement that ours must match.

XLA looks for dimensions that two of the three arrays split into equally many parts. It divides the
devices into a group for each part, and partitions what is left of the dot within the groups. It
tries batch dimensions, then M or N, and then K. It first demands that the two arrays have the parts
on the same devices, and then permutes one of them. If nothing matches, it follows the result.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass._src.ir.contraction import Contraction, Labels, without
from jax_cutlass._src.sharding.moves import Mesh, Split, parts

Layout = Mapping[int, Split]  # It has the split of each of an array's labels.


class Prediction(NamedTuple):
    splits: Layout  # Each ends before the first mesh axis of which XLA uses only a part.
    counts: Mapping[int, int]  # XLA splits each label into so many parts.


def predict(
    mesh: Mesh, labels: Contraction, sizes: Mapping[int, int], *layouts: Layout
) -> Prediction:
    """Returns how XLA splits a dot whose left operand, right operand and result lie so."""
    primes = {(axis, i): x for axis, size in mesh.items() for i, x in enumerate(_primes(size))}
    factors: dict[Hashable, Split] = {x: tuple(y for y in primes if y[0] == x) for x in mesh}

    def factored(split: Split) -> Split:
        return sum(map(factors.__getitem__, split), ())

    def whole_axes(split: Split) -> Split:
        first = next((x for x, own in factors.items() if split[: len(own)] == own), None)
        return () if first is None else (first, *whole_axes(split[len(factors[first]) :]))

    fine = dict[Hashable, int](primes.items())
    arrays = ({label: factored(split) for label, split in x.items()} for x in layouts)
    found = _Dot(fine, labels, sizes, *arrays).splits()
    counts = {label: parts(fine, split) for label, split in found.items()}
    return Prediction({label: whole_axes(split) for label, split in found.items()}, counts)


def _primes(number: int) -> list[int]:
    least = next((x for x in range(2, number + 1) if number % x == 0), None)
    return [least, *_primes(number // least)] if least else []


@dataclass(frozen=True)
class _Dot:
    """The part of a dot that one group of devices shares."""

    mesh: Mesh  # These are the axes within the group, and their sizes are primes.
    labels: Contraction
    sizes: Mapping[int, float]
    lhs: Layout
    rhs: Layout
    out: Layout

    def splits(self) -> Layout:
        """Returns the split of each label while the devices multiply."""
        for permutes in (False, True):
            for grouped in (self._by_batch, self._by_rows_or_columns, self._by_k, self._by_one):
                if found := grouped(permutes):
                    outer, inner = found
                    rest = inner.splits() if inner.mesh else {}
                    return {x: outer.get(x, ()) + rest.get(x, ()) for x in self.sizes}
        return {label: self.out.get(label, ()) for label in self.sizes}

    def _by_batch(self, permutes: bool) -> "Grouping | None":
        batch = self.labels.batch
        lhs, rhs, out = (_only(x, batch) for x in (self.lhs, self.rhs, self.out))
        if lhs == rhs and self._count(lhs) > 1 == self._copies(lhs):
            return lhs, replace(self, mesh={})
        if self._count(out) == 1 or self._count(out) not in (self._count(lhs), self._count(rhs)):
            return None
        if self._matching(lhs, rhs, batch) == batch and (permutes or lhs == rhs):
            return self._grouped(_only(self._larger, batch), self.lhs, self.rhs, self.out)
        if not (permutes or all(_only(x, batch) == out for x in (self.lhs, self.rhs) if _axes(x))):
            return None
        left, right = self._with_room(self.lhs, self.rhs), self._with_room(self.rhs, self.lhs)
        return self._grouped(out, left, right, self.out) if left and right else None

    def _with_room(self, own: Layout, other: Layout) -> Layout | None:
        """Returns an operand's layout with enough copies to split its batch as the result's is."""
        batch, k, free = self.labels.batch, self.labels.contracting, self._free(own)
        if (ratio := self._count(self.out, batch) / self._count(own, batch)) < 1:
            return None
        if self._copies(own) % ratio == 0:
            return own
        frees_k = ratio == self._count(own, k)
        if ratio == self._count(own, free) and (not frees_k or ratio == self._count(other, k)):
            return _whole(own, free)
        return _whole(own, k) if frees_k else None

    def _by_rows_or_columns(self, permutes: bool) -> "Grouping | None":
        sides = [(x, self._free(x)) for x in (self.lhs, self.rhs)]
        equal = [(x, y) for x, y in sides if 1 < self._count(x, y) == self._count(self.out, y)]
        split = [(x, y) for x, y in sides if min(self._count(x, y), self._count(self.out, y)) > 1]
        if equal:  # The larger operand stays, and the other is replicated.
            own, labels = max(equal[::-1], key=lambda x: self._block(x[0]) / self._count(*x))
        elif split:
            own, labels = split[0][0], self._matching(split[0][0], self.out, split[0][1])
        else:
            return None
        outer = _only(self.out, labels)
        if self._count(outer) == 1 or not (permutes or _only(own, labels) == outer):
            return None
        if own is self.lhs:
            return self._grouped(outer, own, self._replicated(self.rhs, own, outer), self.out)
        return self._grouped(outer, self._replicated(self.lhs, own, outer), own, self.out)

    def _replicated(self, own: Layout, other: Layout, outer: Layout) -> Layout:
        """Returns an operand's layout once every group has a copy of it."""
        k, free, count = self.labels.contracting, self._free(own), self._count(outer)
        if found := self._vacated(own, outer):
            return found
        gathers_k = self._count(own, k) == count
        gathers_k &= self._count(own, free) == self._count(self.out, free)
        gathers_free = self._count(own, free) == count
        gathers_free &= self._count(own, k) == self._count(other, k)
        if gathers_k and not (gathers_free and self._block(own) > self._block(self.out)):
            return _whole(own, k)
        if gathers_free:
            return _whole(own, free)
        # It is sharded anew as the result and the other operand imply, or else as the finer does.
        first, second = (_only(x, tuple(own)) for x in (self.out, other))
        merged = {label: max(first[label], second[label], key=len) for label in own}
        agree = all(merged[x][: len(y[x])] == y[x] for x in own for y in (first, second))
        fits = agree and len({*_axes(merged)}) == len(_axes(merged))
        implied = merged if fits else max(first, second, key=self._count)
        return self._vacated(implied, outer) or _whole(own, own)

    def _vacated(self, own: Layout, outer: Layout) -> Layout | None:
        """Returns that layout if the operand has spare copies, or dimensions on just these axes."""
        if self._copies(own) % self._count(outer) == 0:
            unused = tuple(axis for axis in self.mesh if axis not in _axes(own))
            swapped = (x for x, split in own.items() if {*_axes(outer)} <= {*split})
            return {**own, **dict.fromkeys(swapped, unused)}
        holders = _holders(own, _axes(outer))
        return _whole(own, holders) if holders else None

    def _by_k(self, permutes: bool) -> "Grouping | None":
        k = self.labels.contracting
        if self._count(self.lhs, k) != self._count(self.rhs, k):
            k = self._matching(self.lhs, self.rhs, k)
        outer, out = _only(self._larger, k), self.out
        if (count := self._count(outer)) == 1:
            return None
        if not (permutes or _only(self.lhs, k) == _only(self.rhs, k)):
            return None
        split = [x for x in (self.lhs, self.rhs) if self._count(x) > count]
        if self._copies(out) % count and len(split) == 1:
            coarse = {label: split[0].get(label, ()) for label in out}
            out = coarse if all(out[x][: len(y)] == y for x, y in coarse.items()) else out
        if self._copies(out) % count:  # The sum is scattered along dimensions that then are whole.
            kinds = (self._free(self.lhs), self._free(self.rhs), self.labels.batch)
            equal = (x for x in kinds if self._count(out, x) == count)
            out = _whole(out, _holders(out, _axes(outer)) or next(equal, self.labels.out))
        return self._grouped(outer, self.lhs, self.rhs, out)

    def _by_one(self, _: bool) -> "Grouping | None":
        """Follows one array that has one kind of dimension split over all devices."""
        every, k = math.prod(self.mesh.values()), self.labels.contracting
        kinds = (self.labels.batch, self._free(self.lhs), self._free(self.rhs))
        if any(self._count(self.out, labels) == every > 1 for labels in kinds):
            return self.out, replace(self, mesh={})
        for own, other in ((self.lhs, self.rhs), (self.rhs, self.lhs)):
            is_alone = self._count(own, k) == every and not _axes(other) + _axes(self.out)
            if is_alone and self._block(own) * every > self._block(self.out):
                return own, replace(self, mesh={})
        return None

    def _grouped(self, outer: Layout, lhs: Layout, rhs: Layout, out: Layout) -> "Grouping":
        mesh = {axis: size for axis, size in self.mesh.items() if axis not in _axes(outer)}

        def within(layout: Layout) -> Layout:
            """Permutes the array off the axes that tell the groups apart."""
            layout = _whole(layout, outer)
            spare = [axis for axis in mesh if axis not in _axes(layout)]
            names = {axis: axis for axis in mesh}
            for axis in (axis for axis in _axes(layout) if axis not in mesh):
                for found in [x for x in spare if mesh[x] == self.mesh[axis]][:1]:
                    names[axis] = found
                    spare.remove(found)
            return {x: tuple(names[axis] for axis in y if axis in names) for x, y in layout.items()}

        sizes = {x: size / parts(self.mesh, outer.get(x, ())) for x, size in self.sizes.items()}
        return outer, _Dot(mesh, self.labels, sizes, within(lhs), within(rhs), within(out))

    @property
    def _larger(self) -> Layout:
        return max(self.rhs, self.lhs, key=self._block)

    def _free(self, operand: Layout) -> Labels:
        return without(tuple(operand), self.labels.batch + self.labels.contracting)

    def _count(self, layout: Layout, labels: Labels | None = None) -> int:
        return parts(self.mesh, _axes(layout if labels is None else _only(layout, labels)))

    def _copies(self, layout: Layout) -> int:
        return math.prod(self.mesh.values()) // self._count(layout)

    def _block(self, layout: Layout) -> float:
        return math.prod(self.sizes[label] for label in layout) / self._count(layout)

    def _matching(self, first: Layout, second: Layout, labels: Labels) -> Labels:
        return tuple(x for x in labels if self._count(first, (x,)) == self._count(second, (x,)))


Grouping = tuple[Layout, _Dot]  # These splits tell the groups apart, and each has this dot.


def _axes(layout: Layout) -> Split:
    return sum(layout.values(), ())


def _only(layout: Layout, labels: Labels) -> dict[int, Split]:
    return {label: layout.get(label, ()) for label in labels}


def _whole(layout: Layout, labels: Iterable[int]) -> Layout:
    return {x: () if x in labels else split for x, split in layout.items()}


def _holders(layout: Layout, axes: Split) -> Labels:
    """Returns the labels that these axes split, if they split nothing else and no others do."""
    labels = tuple(label for label, split in layout.items() if {*split} & {*axes})
    return labels if {*_axes(_only(layout, labels))} == {*axes} else ()
