"""Chooses which mesh axes split which of a product's axes.

It follows XLA's habits, and otherwise moves the fewest bytes. Each product is placed on its own.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.sharding.moves import (
    Mesh,
    Move,
    Split,
    Splits,
    cheapest_move,
    common,
    parts,
    starts,
)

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

    def along(self, label: int) -> list[Split]:
        return [dict(zip(self.labels, form, strict=True)).get(label, ()) for form in self.forms]


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    product: ByLabel  # These splits hold while the devices multiply,
    result: ByLabel  # and these after the sum, which may scatter the result along more axes.
    summed: Split  # Devices add their partial results over these axes.
    adds_a_sum: bool  # XLA may keep K whole along some of them, and so round only once.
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
    paired = {label: common(*(x.along(label)[0] for x in matrices)) for label in labels.batch}
    taken = {axis for x in matrices for label in labels.contracting for axis in x.along(label)[0]}
    taken.update(*paired.values())

    def customary(label: int) -> Split:
        """Returns XLA's choice. Another may move less, but repeat work or forgo a shared gather."""
        if label in labels.contracting:
            forms = (x.along(label)[: 1 if batch_invariant else None] for x in matrices)
            return common(*itertools.chain(*forms))
        wanted = whole.along(label)[0]
        if paired.get(label):
            return common(paired[label], wanted)
        free = next(start for start in starts(wanted) if taken.isdisjoint(start))
        return max(free, *(common(x.along(label)[0], wanted) for x in matrices), key=len)

    every = list(dict.fromkeys(labels.lhs + labels.rhs + labels.out))

    def allowed(label: int, split: Split) -> list[Split]:
        return [start for start in starts(split) if units.get(label, 0) % parts(mesh, start) == 0]

    fixed = {label: allowed(label, customary(label))[0] for label in every}
    if ragged:
        # Experts stay where they are: all of them together may not fit into one device's memory.
        holder = next(x for x in (*matrices, whole) if ragged.groups in x.labels)
        fixed[ragged.groups] = holder.along(ragged.groups)[0]
    busy = set().union(*fixed.values())
    sizes = {x: size for array in (*matrices, whole) for x, size in array.sizes.items()}

    def options(label: int, as_xla: bool) -> list[Split]:
        if batch_invariant and label in labels.contracting:
            return [fixed[label]]
        found = (
            start for x in (whole, *results, *arrays) for start in allowed(label, x.along(label)[0])
        )
        least = fixed[label] if as_xla or (ragged and label == ragged.groups) else ()
        return list(dict.fromkeys(start for start in found if start[: len(least)] == least))

    @functools.cache
    def move_to(array: Sharded, inside: Splits, leaving: bool) -> Move:
        return cheapest_move(mesh, array.shape, array.forms, inside, leaving, explicit)

    def move(array: Sharded, by_label: ByLabel, leaving: bool = False) -> Move:
        return move_to(array, tuple(by_label.get(label, ()) for label in array.labels), leaving)

    def placements(as_xla: bool) -> Iterator[Placement]:
        """Yields those that use all of XLA's mesh axes. With `as_xla`, each keeps its label."""
        for chosen in itertools.product(*(options(label, as_xla) for label in every)):
            if len(used := sum(chosen, ())) == len(set(used)) and busy <= set(used):
                product: ByLabel = dict(zip(every, chosen, strict=True))
                summed = sum((product[label] for label in labels.contracting), ())
                result = _scattered(mesh, product, summed, whole)
                given = (x for x in arrays if x.role is not Role.RESULT)
                inputs = (move(x, result if x.role is Role.EPILOGUE else product) for x in given)
                leaving = tuple(move(x, result, leaving=True) for x in results)
                adds = not {axis for x in labels.contracting for axis in fixed[x]} >= {*summed}
                yield Placement(mesh, product, result, summed, adds, tuple(inputs), leaving)

    def cost(placement: Placement) -> tuple[bool, float, int]:
        pairs = zip(arrays, placement.inputs + placement.results, strict=True)
        moved = sum(math.prod(x.shape) * x.element_bytes * way.fraction for x, way in pairs)
        before, after = (
            math.prod(whole.shape)
            * partial_bytes(placement.adds_a_sum)
            / parts(mesh, *map(splits.__getitem__, labels.out))
            for splits in (placement.product, placement.result)
        )
        # A reduce-scatter, and then an all-reduce over the axes that are left.
        moved += before + after - 2 * before / parts(mesh, placement.summed)
        devices = parts(mesh, *placement.product.values())
        if ragged:  # Its placements differ in each device's work and memory too.
            terms = math.prod(size for label, size in sizes.items() if label != ragged.groups)
            held = sum(x.block_bytes(mesh, placement.product) for x in matrices) + before
            return False, moved + held + terms / devices / _TERMS_PER_BYTE, -devices
        repeats_work = devices < parts(mesh, *whole.forms[0])
        return repeats_work, moved, -devices

    # A ragged product's weights may dwarf its rows, so its mesh axes may split any label.
    best = min(placements(as_xla=not ragged), key=cost)
    # XLA gathers an operand once for all the products that read it. So avoiding a gather is sure to
    # save its bytes only if no later product reads that operand.
    ways = (way for x, way in zip(arrays, best.inputs, strict=False) if x.role is Role.MATRIX)
    moves = [i for i, way in enumerate(ways) if way.fraction]
    if moves and set(moves) <= set(gemm.last_reads):
        return min(placements(as_xla=False), key=cost)
    return best


def _accumulators(gemm: Gemm, matrices: Sequence[Sharded], first: Sharded) -> Sharded:
    """Returns how the product is wanted. If it is only reduced, that follows from its operands."""
    if first.labels == gemm.out:
        return first
    used, splits = set[Hashable](), {}
    for label in sorted(gemm.out, key=lambda label: label not in first.labels):
        found = (start for x in (*matrices, first) for start in starts(x.along(label)[0]))
        splits[label] = max((start for start in found if used.isdisjoint(start)), key=len)
        used.update(splits[label])
    return Sharded(
        Role.RESULT, gemm.out, gemm.shape, 0, (tuple(map(splits.__getitem__, gemm.out)),)
    )


def _scattered(mesh: Mesh, product: ByLabel, summed: Split, wanted: Sharded) -> ByLabel:
    """Returns the result's splits, if the sum leaves each device only the part that it keeps."""
    result = dict(product)
    for label, size, split in zip(wanted.labels, wanted.shape, wanted.forms[0], strict=True):
        own = product[label]
        for start in starts(split):
            scatters = start[: len(own)] == own and {*start[len(own) :]} <= {*summed}
            if scatters and size % parts(mesh, start) == 0:
                result[label] = start
                break
    return result
