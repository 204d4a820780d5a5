"""Chooses which mesh axes split which of a product's axes.

Among the placements that share the work between as many devices as XLA's own would, it takes the
one that moves the fewest bytes. Each product is placed on its own.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass._src.ir.contraction import Contraction, without
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.sharding.moves import (
    Mesh,
    Move,
    Split,
    Splits,
    Steps,
    cheapest_move,
    common,
    own_move,
    parts,
    starts,
)
from jax_cutlass._src.sharding.partitioner import Prediction, predict

ByLabel = Mapping[int | None, Split]

# The multiply-adds that an H100 does in the time that it receives one byte over NVLink.
_TERMS_PER_BYTE = 1000


class Role(enum.Enum):
    MATRIX = enum.auto()
    MAINLOOP = enum.auto()  # It is needed with the matrices, as scales are.
    EPILOGUE = enum.auto()  # It is needed after any sum over devices.
    RESULT = enum.auto()


class Sharded(NamedTuple):
    """An input as it is sharded, or a result as it is wanted."""

    role: Role
    labels: tuple[int | None, ...]  # None is for an axis that stays whole.
    shape: tuple[int, ...]
    element_bytes: int
    forms: tuple[Splits, ...]  # After its own, those that earlier products have had XLA make.

    @property
    def sizes(self) -> dict[int | None, int]:
        return dict(zip(self.labels, self.shape, strict=True))

    def block_bytes(self, mesh: Mesh, splits: ByLabel) -> float:
        """Returns the size of one device's block, if the array is split so."""
        count = parts(mesh, *(splits.get(label, ()) for label in self.labels))
        return math.prod(self.shape) * self.element_bytes / count

    def along(self, label: int) -> Split:
        return dict(zip(self.labels, self.forms[0], strict=True)).get(label, ())


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    product: ByLabel  # These splits hold while the devices multiply,
    scattered: ByLabel  # these after the sum, which may scatter the result along more axes,
    result: ByLabel  # and these during the epilogue.
    summed: Split  # Devices add their partial results over these axes.
    adds_a_sum: bool  # XLA may add fewer partial results, and so round less often.
    transfer: Steps  # These take the accumulators from `scattered` to `result`.
    inputs: tuple[Move, ...]
    results: tuple[Move, ...]


def place(
    gemm: Gemm,
    mesh: Mesh,
    arrays: Sequence[Sharded],
    partial_bytes: Callable[[bool], int],
    units: Mapping[int, int],
    explicit: bool,
) -> Placement:
    """Returns the best placement.

    `partial_bytes` gives the size of one element's partial results, for a value of `adds_a_sum`.
    A label in `units` is split only into a number of parts that divides its entry.
    """
    labels, ragged, batch_invariant = gemm.contraction, gemm.groups, gemm.batch_invariant
    matrices, results = ([x for x in arrays if x.role is y] for y in (Role.MATRIX, Role.RESULT))
    whole = _accumulators(gemm, matrices, results[0])
    every = list(dict.fromkeys(labels.lhs + labels.rhs + labels.out))
    xla = _prediction(gemm, mesh, matrices, whole)

    def allowed(label: int, split: Split) -> list[Split]:
        return [start for start in starts(split) if units.get(label, 0) % parts(mesh, start) == 0]

    pinned = dict[int, Split]()
    for label in labels.contracting if batch_invariant else ():
        pinned[label] = allowed(label, common(*(x.along(label) for x in matrices)))[0]
    if ragged:
        # Experts stay where they are: all of them together may not fit into one device's memory.
        holder = next(x for x in (*matrices, whole) if ragged.groups in x.labels)
        pinned[ragged.groups] = holder.along(ragged.groups)
    taken = set().union(*pinned.values())
    fixed = {
        label: next(filter(taken.isdisjoint, allowed(label, xla.splits.get(label, ()))))
        for label in every
    } | pinned
    busy = set().union(*fixed.values())
    sharers = math.prod(xla.counts.values())
    # XLA adds so many partial results in the result's type, since both operands split K.
    sure_terms = min(
        math.prod(xla.counts.get(label, 1) for label in labels.contracting),
        *(parts(mesh, *map(x.along, labels.contracting)) for x in matrices),
    )
    # Otherwise XLA uses a part of a mesh axis, or cuts where we may not.
    can_follow = all(parts(mesh, fixed[x]) == count for x, count in xla.counts.items())
    sizes = {x: size for array in (*matrices, whole) for x, size in array.sizes.items()}

    # XLA moves an operand once for all the products that read it. If another one does, avoiding
    # that move may save nothing, so it counts as made. If that is not known, XLA's splits stay.
    keeps_splits = gemm.shared_reads is None and can_follow and not ragged
    if gemm.shared_reads is not None and not ragged:
        arrays = list(arrays)
        places = (i for i, x in enumerate(arrays) if x.role is Role.MATRIX)
        for operand, (i, x) in enumerate(zip(places, matrices, strict=True)):
            form = tuple(fixed[label] for label in x.labels)
            is_xlas = all(parts(mesh, fixed[label]) == xla.counts[label] for label in x.labels)
            if is_xlas and operand in gemm.shared_reads:
                arrays[i] = x._replace(forms=(*x.forms, form))

    def options(label: int) -> list[Split]:
        if batch_invariant and label in labels.contracting:
            return [fixed[label]]
        given = [*(x.along(label) for x in (whole, *results, *arrays)), fixed[label]]
        if not (can_follow or ragged):  # Other mesh axes may have to take on the work.
            given += [(*x, axis) for x in given for axis in mesh if axis not in x]
        found = (start for split in given for start in allowed(label, split))
        least = fixed[label] if keeps_splits or label in pinned else ()
        return list(dict.fromkeys(start for start in found if start[: len(least)] == least))

    @functools.cache
    def move_to(array: Sharded, inside: Splits, leaving: bool) -> Move:
        return cheapest_move(mesh, array.shape, array.forms, inside, leaving, explicit)

    def move(array: Sharded, by_label: ByLabel, leaving: bool = False) -> Move:
        return move_to(array, tuple(by_label.get(label, ()) for label in array.labels), leaving)

    def placements() -> Iterator[tuple[float, Placement]]:
        """Yields each with the bytes that it moves."""
        for chosen in _disjoint([options(label) for label in every]):
            if not ragged or busy <= {*sum(chosen, ())}:
                yield from finishes(dict(zip(every, chosen, strict=True)))

    def finishes(product: ByLabel) -> Iterator[tuple[float, Placement]]:
        summed = sum((product[label] for label in labels.contracting), ())
        adds = parts(mesh, summed) > sure_terms
        accumulator_bytes = math.prod(whole.shape) * partial_bytes(adds)
        for scattered in _scatters(mesh, product, summed, whole):
            before, after = (tuple(x[label] for label in labels.out) for x in (product, scattered))
            # A reduce-scatter comes first, and then an all-reduce over the axes that are left.
            summing = (1 - 2 / parts(mesh, summed)) / parts(mesh, *before) + 1 / parts(mesh, *after)
            ways: list[tuple[ByLabel, float, Steps]] = [(scattered, 0, ())]
            # XLA moves the accumulators alone, which may be less than an epilogue reads and writes.
            may_wait = gemm.epilogue and not batch_invariant and after != whole.forms[0]
            if may_wait and (found := own_move(mesh, whole.shape, after, whole.forms[0])):
                ways.append(({label: whole.along(label) for label in every}, *found))
            for result, fraction, transfer in ways:
                given = (x for x in arrays if x.role is not Role.RESULT)
                inputs = tuple(
                    move(x, result if x.role is Role.EPILOGUE else product) for x in given
                )
                leaving = tuple(move(x, result, leaving=True) for x in results)
                pairs = zip(arrays, inputs + leaving, strict=True)
                moved = sum(math.prod(x.shape) * x.element_bytes * way.fraction for x, way in pairs)
                yield (
                    moved + accumulator_bytes * (summing + fraction),
                    Placement(
                        mesh, product, scattered, result, summed, adds, transfer, inputs, leaving
                    ),
                )

    def cost(candidate: tuple[float, Placement]) -> tuple[float, float, bool, int]:
        moved, placement = candidate
        devices = parts(mesh, *placement.product.values())
        if ragged:  # Its placements differ in each device's work and memory too.
            terms = math.prod(size for label, size in sizes.items() if label != ragged.groups)
            held = sum(x.block_bytes(mesh, placement.product) for x in matrices)
            partials = whole._replace(element_bytes=partial_bytes(placement.adds_a_sum))
            moved += held + partials.block_bytes(mesh, placement.product)
            moved += terms / devices / _TERMS_PER_BYTE
        repeats = 1 if ragged else max(sharers / devices, 1)
        return repeats, round(moved, 3), bool(placement.transfer), -devices

    return min(placements(), key=cost)[1]


def _prediction(gemm: Gemm, mesh: Mesh, matrices: Sequence[Sharded], whole: Sharded) -> Prediction:
    """Returns how XLA would split the product. A ragged one counts as that of one group."""
    groups = (gemm.groups.groups,) if gemm.groups else ()
    labels = Contraction(*(without(own, groups) for own in gemm.contraction))
    pairs = zip((*matrices[:2], whole), labels, strict=True)
    layouts = ({label: array.along(label) for label in own} for array, own in pairs)
    return predict(mesh, labels, {x: gemm.sizes[x] for own in labels for x in own}, *layouts)


def _disjoint(options: Sequence[Sequence[Split]], used: Split = ()) -> Iterator[Splits]:
    """Yields the ways to take one split from each list that use no mesh axis twice."""
    if not options:
        yield ()
        return
    for split in options[0]:
        if {*used}.isdisjoint(split):
            yield from ((split, *rest) for rest in _disjoint(options[1:], used + split))


def _accumulators(gemm: Gemm, matrices: Sequence[Sharded], first: Sharded) -> Sharded:
    """Returns how the product is wanted. If it is only reduced, that follows from its operands."""
    if first.labels == gemm.out:
        return first
    used, splits = set[Hashable](), {}
    for label in sorted(gemm.out, key=lambda label: label not in first.labels):
        found = (start for x in (*matrices, first) for start in starts(x.along(label)))
        splits[label] = max((start for start in found if used.isdisjoint(start)), key=len)
        used.update(splits[label])
    return Sharded(
        Role.RESULT, gemm.out, gemm.shape, 0, (tuple(map(splits.__getitem__, gemm.out)),)
    )


def _scatters(mesh: Mesh, product: ByLabel, summed: Split, wanted: Sharded) -> Iterator[ByLabel]:
    """Yields the splits that the sum may leave. The first gives each device only what it keeps."""
    result = dict(product)
    for label, size, split in zip(wanted.labels, wanted.shape, wanted.forms[0], strict=True):
        own = product[label]
        for start in starts(split):
            scatters = start[: len(own)] == own and {*start[len(own) :]} <= {*summed}
            if scatters and size % parts(mesh, start) == 0:
                result[label] = start
                break
    yield result
    # A result that must move anyway is cheaper to move in small blocks.
    left = tuple(axis for axis in summed if not any(axis in result[x] for x in wanted.labels))
    if left and tuple(result[label] for label in wanted.labels) != wanted.forms[0]:
        for label, size in wanted.sizes.items():
            if size % parts(mesh, result[label], left) == 0:
                yield result | {label: result[label] + left}
