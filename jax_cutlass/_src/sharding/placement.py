"""Chooses which mesh axes split which of a product's axes, so that the fewest bytes move."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass._src.model.contraction import Contraction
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


class Sharded(NamedTuple):
    """An input as it lies, or a result as it is wanted."""

    labels: tuple[int | None, ...]  # None is for an axis that stays whole.
    shape: tuple[int, ...]
    element_bytes: int
    forms: tuple[Splits, ...]  # After its own, those that earlier products have had XLA make.

    def along(self, label: int) -> list[Split]:
        return [dict(zip(self.labels, form, strict=True)).get(label, ()) for form in self.forms]


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    product: ByLabel  # While the devices multiply.
    result: ByLabel  # After the sum, which may scatter the result along more axes.
    summed: Split  # The axes over which devices add their partial sums.
    inputs: tuple[Move, ...]
    results: tuple[Move, ...]


def place(
    labels: Contraction,
    mesh: Mesh,
    matrices: Sequence[Sharded],
    captured: Sequence[Sharded],
    extras: Sequence[Sharded],
    results: Sequence[Sharded],
    sum_bytes: int,
    units: Mapping[int, int],
    *,
    batch_invariant: bool,
    explicit: bool,
    ragged: bool,
) -> Placement:
    """`sum_bytes` is the size of one element's partial sums.

    A label in `units` is split only into a number of parts that divides its entry.
    """
    arrays = (*matrices, *captured, *extras, *results)
    paired = {label: common(*(x.along(label)[0] for x in matrices)) for label in labels.batch}
    taken = {axis for x in matrices for label in labels.summed for axis in x.along(label)[0]}
    taken.update(*paired.values())

    def customary(label: int) -> Split:
        """XLA's choice. Another may move less, but repeat work or forgo a gather that is reused."""
        if label in labels.summed:
            forms = (x.along(label)[: 1 if batch_invariant else None] for x in matrices)
            return common(*itertools.chain(*forms))
        wanted = results[0].along(label)[0]
        if paired.get(label):
            return common(paired[label], wanted)
        free = next(start for start in starts(wanted) if taken.isdisjoint(start))
        return max(free, *(common(x.along(label)[0], wanted) for x in matrices), key=len)

    every = list(dict.fromkeys(labels.lhs + labels.rhs + labels.out))

    def allowed(label: int, split: Split) -> list[Split]:
        return [start for start in starts(split) if units.get(label, 0) % parts(mesh, start) == 0]

    fixed = {label: allowed(label, customary(label))[0] for label in every}
    busy = set().union(*fixed.values())

    def options(label: int) -> list[Split]:
        if batch_invariant and label in labels.summed:
            return [fixed[label]]
        found = (start for x in (*results, *arrays) for start in allowed(label, x.along(label)[0]))
        # A ragged product's weights may dwarf its rows, so its mesh axes may split any label.
        least = () if ragged else fixed[label]
        return list(dict.fromkeys(start for start in found if start[: len(least)] == least))

    @functools.cache
    def move_to(array: Sharded, inside: Splits, leaving: bool) -> Move:
        return cheapest_move(mesh, array.shape, array.forms, inside, leaving, explicit)

    def move(array: Sharded, by_label: ByLabel, leaving: bool = False) -> Move:
        return move_to(array, tuple(by_label.get(label, ()) for label in array.labels), leaving)

    def placements() -> Iterator[Placement]:
        for chosen in itertools.product(*map(options, every)):
            if len(used := sum(chosen, ())) == len(set(used)) and busy <= set(used):
                product: ByLabel = dict(zip(every, chosen, strict=True))
                summed = sum((product[label] for label in labels.summed), ())
                result = _scattered(mesh, product, summed, results[0])
                inputs = [move(x, product) for x in matrices]
                inputs += [move(x, result) for x in captured]
                inputs += [move(x, product) for x in extras]
                leaving = tuple(move(x, result, leaving=True) for x in results)
                yield Placement(mesh, product, result, summed, tuple(inputs), leaving)

    def cost(placement: Placement) -> tuple[float, int]:
        pairs = zip(arrays, placement.inputs + placement.results, strict=True)
        moved = sum(math.prod(x.shape) * x.element_bytes * way.share for x, way in pairs)
        before, after = (
            math.prod(results[0].shape)
            * sum_bytes
            / parts(mesh, *map(splits.__getitem__, labels.out))
            for splits in (placement.product, placement.result)
        )
        # A reduce-scatter, and then an all-reduce over the axes that are left.
        moved += before + after - 2 * before / parts(mesh, placement.summed)
        return moved, -parts(mesh, *placement.product.values())

    return min(placements(), key=cost)


def _scattered(mesh: Mesh, product: ByLabel, summed: Split, wanted: Sharded) -> ByLabel:
    """The result's splits, if the sum leaves each device only the part that it is to keep."""
    result = dict(product)
    for label, size, split in zip(wanted.labels, wanted.shape, wanted.forms[0], strict=True):
        own = product[label]
        for start in starts(split):
            scatters = start[: len(own)] == own and {*start[len(own) :]} <= {*summed}
            if scatters and size % parts(mesh, start) == 0:
                result[label] = start
                break
    return result
