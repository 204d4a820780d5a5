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

    def along(self, label: int | None) -> Split:
        return dict(zip(self.labels, self.forms[0], strict=True)).get(label, ())


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    product: ByLabel  # These splits hold while the devices multiply,
    scattered: ByLabel  # these after the sum, which may scatter the result along more axes,
    result: ByLabel  # and these during the epilogue.
    summed: Split  # Devices add their partial results over these axes.
    adds_a_sum: bool  # XLA may add fewer partial results, and so round less often.
    transfer: Move  # It takes the accumulators from `scattered` to `result`.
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
    # Without us, a constraint on an epilogue's result would leave the dot's own sharding open.
    is_open = gemm.epilogue is not None and not explicit
    xla = _prediction(gemm, mesh, matrices, _propagated(whole, matrices) if is_open else whole)

    def allowed(label: int, split: Split) -> list[Split]:
        return [start for start in starts(split) if units.get(label, 0) % parts(mesh, start) == 0]

    pinned = {x: allowed(x, split)[0] for x, split in _pinned(gemm, matrices, whole).items()}
    is_free = set().union(*pinned.values()).isdisjoint
    # These are XLA's splits, as far as whole mesh axes and our own limits let us follow them.
    usual = {x: next(filter(is_free, allowed(x, xla.splits.get(x, ())))) for x in every} | pinned
    followed: ByLabel = {x: usual[x] for x, n in xla.counts.items() if parts(mesh, usual[x]) == n}
    can_follow = len(followed) == len(xla.counts)
    # Where we cannot see which moves other products share, every split of XLA's stays.
    keeps_splits = gemm.shared_reads is None and can_follow and not ragged
    arrays = _with_shared_moves(arrays, () if ragged else gemm.shared_reads or (), followed)
    # XLA is sure to add so many partial results in the result's type.
    summands = min(
        math.prod(xla.counts.get(label, 1) for label in labels.contracting),
        *(parts(mesh, *map(x.along, labels.contracting)) for x in matrices),
    )

    def options(label: int) -> list[Split]:
        if batch_invariant and label in labels.contracting:
            return [usual[label]]
        given = [*(x.along(label) for x in (whole, *results, *arrays)), usual[label]]
        if not (can_follow or ragged):  # Other mesh axes may have to take on the work.
            given += [(*x, axis) for x in given for axis in mesh if axis not in x]
        found = (start for split in given for start in allowed(label, split))
        least = usual[label] if keeps_splits or label in pinned else ()
        return list(dict.fromkeys(start for start in found if start[: len(least)] == least))

    @functools.cache
    def move_to(array: Sharded, inside: Splits, leaving: bool) -> Move:
        return cheapest_move(mesh, array.shape, array.forms, inside, leaving, explicit)

    def move(array: Sharded, by_label: ByLabel, leaving: bool = False) -> Move:
        return move_to(array, tuple(by_label.get(label, ()) for label in array.labels), leaving)

    def placements(product: ByLabel) -> Iterator[Placement]:
        summed = sum((product[label] for label in labels.contracting), ())
        adds = parts(mesh, summed) > summands
        for scattered in _scatters(mesh, product, summed, whole):
            own = tuple(scattered[label] for label in labels.out)
            ways = [(scattered, Move(0, own))]
            # XLA moves the accumulators alone, which may be less than an epilogue reads and writes.
            may_wait = gemm.epilogue and not batch_invariant and own != whole.forms[0]
            if may_wait and (found := own_move(mesh, whole.shape, own, whole.forms[0])):
                ways.append(({x: whole.along(x) for x in every}, Move(found[0], own, found[1])))
            for result, transfer in ways:
                given = (x for x in arrays if x.role is not Role.RESULT)
                inputs = (move(x, result if x.role is Role.EPILOGUE else product) for x in given)
                moves = tuple(inputs), tuple(move(x, result, leaving=True) for x in results)
                yield Placement(mesh, product, scattered, result, summed, adds, transfer, *moves)

    def cost(placement: Placement) -> tuple[float, float, bool, int]:
        pairs = zip(arrays, placement.inputs + placement.results, strict=True)
        moved = sum(math.prod(x.shape) * x.element_bytes * way.fraction for x, way in pairs)
        partials = whole._replace(element_bytes=partial_bytes(placement.adds_a_sum))
        before, after, everything = (
            partials.block_bytes(mesh, x) for x in (placement.product, placement.scattered, {})
        )
        # A reduce-scatter, and then an all-reduce over the axes that are left.
        moved += before + after - 2 * before / parts(mesh, placement.summed)
        moved += everything * placement.transfer.fraction
        devices = parts(mesh, *placement.product.values())
        repeats = max(math.prod(xla.counts.values()) / devices, 1)
        if ragged:  # Its placements differ in each device's work and memory too.
            terms = gemm.size(without(tuple(gemm.sizes), (ragged.groups,)))
            held = sum(x.block_bytes(mesh, placement.product) for x in matrices) + before
            repeats, moved = 1, moved + held + terms / devices / _TERMS_PER_BYTE
        return repeats, round(moved, 3), bool(placement.transfer.steps), -devices

    # A ragged product's weights may dwarf its rows, so XLA's mesh axes may split any of its labels.
    busy = set().union(*usual.values()) if ragged else set()
    chosen = (x for x in _disjoint(list(map(options, every))) if busy <= {*sum(x, ())})
    products = (dict[int | None, Split](zip(every, splits, strict=True)) for splits in chosen)
    return min((x for product in products for x in placements(product)), key=cost)


def _pinned(gemm: Gemm, matrices: Sequence[Sharded], whole: Sharded) -> dict[int, Split]:
    """Returns the splits that hold whatever XLA would do."""
    invariant = gemm.contraction.contracting if gemm.batch_invariant else ()
    pinned = {label: common(*(x.along(label) for x in matrices)) for label in invariant}
    if ragged := gemm.groups:
        # Experts stay where they are: all of them together may not fit into one device's memory.
        holder = next(x for x in (*matrices, whole) if ragged.groups in x.labels)
        pinned[ragged.groups] = holder.along(ragged.groups)
    return pinned


def _with_shared_moves(
    arrays: Sequence[Sharded], shared_reads: Sequence[int], splits: ByLabel
) -> list[Sharded]:
    """Counts the forms in which XLA would multiply these operands as made already.

    XLA moves an operand once for all the products that read it, so one of them alone saves nothing
    by avoiding that move.
    """
    arrays = list(arrays)
    matrices = [i for i, array in enumerate(arrays) if array.role is Role.MATRIX]
    for i in map(matrices.__getitem__, shared_reads):
        form = tuple(splits[label] for label in arrays[i].labels if label in splits)
        if len(form) == len(arrays[i].labels):
            arrays[i] = arrays[i]._replace(forms=(*arrays[i].forms, form))
    return arrays


def _prediction(gemm: Gemm, mesh: Mesh, matrices: Sequence[Sharded], whole: Sharded) -> Prediction:
    """Returns how XLA would split the product. A ragged one counts as that of one group."""
    groups = (gemm.groups.groups,) if gemm.groups else ()
    labels = Contraction(*(without(own, groups) for own in gemm.contraction))
    pairs = zip((*matrices[:2], whole), labels, strict=True)
    layouts = ({label: array.along(label) for label in own} for array, own in pairs)
    return predict(mesh, labels, {x: gemm.sizes[x] for own in labels for x in own}, *layouts)


def _propagated(result: Sharded, matrices: Sequence[Sharded]) -> Sharded:
    """Splits the result further as its operands are split, the larger one first, as Shardy does."""
    splits = dict(zip(result.labels, result.forms[0], strict=True))
    for matrix in sorted(matrices[:2], key=lambda x: -math.prod(x.shape)):
        for label in result.labels:
            used = {axis for other, split in splits.items() if other != label for axis in split}
            longest = next(filter(used.isdisjoint, starts(matrix.along(label))))
            if common(longest, splits[label]) == splits[label]:
                splits[label] = longest
    return result._replace(forms=(tuple(splits.values()),))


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
