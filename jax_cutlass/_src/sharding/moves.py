"""How an array gets from one sharding to another, and what that costs.

XLA reshards the arrays of a partitioned custom call well only in simple ways. For others, such as a
mesh axis that passes from one axis of a partly replicated array to another, it gathers everything.
The devices' own code then makes the move.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import PartitionSpec

Mesh = Mapping[Hashable, int]  # The size of each axis.
Split = tuple[Hashable, ...]  # The mesh axes along one axis of an array, major to minor.
Splits = tuple[Split, ...]  # It has one for each axis of an array.


class Step(NamedTuple):
    """Mesh axes stop splitting one axis of the array, start splitting another, or both."""

    axes: Split
    leaves: int | None
    joins: int | None


class Retiling(NamedTuple):
    """A move that may use parts of mesh axes, and so is told in numbers of tiles.

    Slices and all-to-alls make tiles of the right shape on the wrong devices. One permutation takes
    them to the right devices, which then gather.
    """

    source: Splits
    target: Splits
    # Each has a factor, the axis that loses it, which is None for a slice, and the one that gains.
    exchanges: tuple[tuple[int, int | None, int], ...]


Steps = tuple[Step | Retiling, ...]


class Move(NamedTuple):
    """An array's way between the rest of the program and the devices' product."""

    fraction: float  # Each device receives this much of the whole array.
    border: Splits  # XLA hands the array to the devices' own code so, or takes it from that.
    steps: Steps = ()  # That code takes these steps.

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*(split or None for split in self.border))


def parts(mesh: Mesh, *splits: Split) -> int:
    return math.prod(mesh[axis] for split in splits for axis in split)


def starts(split: Split) -> list[Split]:
    """Returns the prefixes of a split, with the longest first."""
    return [split[:length] for length in range(len(split), -1, -1)]


def common(*splits: Split) -> Split:
    return next(s for s in starts(splits[0]) if all(s == other[: len(s)] for other in splits))


def cheapest_move(
    mesh: Mesh,
    shape: tuple[int, ...],
    forms: Sequence[Splits],
    inside: Splits,
    leaving: bool,
    explicit: bool,
) -> Move:
    """Returns the move between the first of `forms` and `inside`. XLA has made the other forms."""
    outside = forms[0]
    source, target = (inside, outside) if leaving else (outside, inside)
    held, block = 1 / parts(mesh, *source), 1 / parts(mesh, *target)
    counts = [(parts(mesh, old), parts(mesh, new)) for old, new in zip(source, target, strict=True)]
    if (kept := tuple(map(common, source, target))) == source or inside in forms:
        return Move(0, inside)
    nested = any(all(pair[i] % pair[1 - i] == 0 for pair in counts) for i in (0, 1))
    moves = [Move(block - held if kept == target else block if nested else 1, inside)]
    for border in forms:
        if found := own_move(mesh, shape, *((inside, border) if leaving else (border, inside))):
            moves.append(Move(found[0], border, found[1]))
    best = min(moves, key=lambda move: move.fraction)
    # XLA's own exchange is made only once for all products.
    exchanges = [isinstance(step, Step) and None not in step for step in best.steps]
    lone = best.border == outside and exchanges == [True]
    replicated = parts(mesh, *source) < math.prod(mesh.values())
    return Move(best.fraction, inside) if lone and (explicit or not replicated) else best


def own_move(
    mesh: Mesh, shape: Sequence[int], source: Splits, target: Splits
) -> tuple[float, Steps] | None:
    """Returns the cost and the steps of the best move that the devices' own code can make."""
    pairs = zip(shape, source, target, strict=True)
    if any(size % parts(mesh, split) for size, *splits in pairs for split in splits):
        return None
    found = [_retiled(mesh, source, target, slices_most) for slices_most in (False, True)]
    return min(filter(None, (_stepwise(mesh, source, target), *found)), key=lambda way: way[0])


def _retiled(mesh: Mesh, source: Splits, target: Splits, slices_most: bool) -> tuple[float, Steps]:
    """Returns a cost and a retiling. It slices either all that it can or only what it must."""
    counts, wanted = ([parts(mesh, split) for split in x] for x in (source, target))
    tiles, exchanges, fraction = math.prod(counts), [], 0.0
    most = math.prod(mesh.values()) if slices_most else math.lcm(tiles, math.prod(wanted))
    for leaves, joins in itertools.product((None, *range(len(counts))), range(len(counts))):
        if leaves is None:
            spare = most // tiles
        else:
            spare = counts[leaves] // math.gcd(counts[leaves], wanted[leaves])
        factor = math.gcd(spare, wanted[joins] // math.gcd(counts[joins], wanted[joins]))
        if factor > 1:
            exchanges.append((factor, leaves, joins))
            counts[joins] *= factor
            if leaves is None:
                tiles *= factor
            else:
                counts[leaves] //= factor
                fraction += (1 - 1 / factor) / tiles
    # The permutation and the gathers together bring each device its whole block.
    return fraction + 1 / math.prod(wanted), (Retiling(source, target, tuple(exchanges)),)


def _stepwise(mesh: Mesh, source: Splits, target: Splits) -> tuple[float, Steps] | None:
    """Returns a cost and steps. They slice first and gather last, so that small blocks move."""
    current, steps, fraction = list(source), [], 0.0
    while tuple(current) != target:
        if (step := _next_step(tuple(current), target)) is None:
            return None
        steps.append(step)
        held, count = 1 / parts(mesh, *current), parts(mesh, step.axes)
        if step.leaves is not None:
            current[step.leaves] = current[step.leaves][: -len(step.axes)]
            fraction += held * (count - 1) / (1 if step.joins is None else count)
        if step.joins is not None:
            current[step.joins] += step.axes
    return fraction, tuple(steps)


def _next_step(current: Splits, target: Splits) -> Step | None:
    kept = list(map(len, map(common, current, target)))
    extra = [own[length:] for own, length in zip(current, kept, strict=True)]
    missing = {i: target[i][kept[i] :] for i in range(len(target)) if not extra[i]}
    for joins, axes in missing.items():
        if axes and not any(axes[0] in own for own in current):
            return Step(axes[:1], None, joins)
    for joins, axes in missing.items():
        for leaves, spare in enumerate(extra):
            for start in starts(axes)[:-1]:
                if spare[-len(start) :] == start:
                    return Step(start, leaves, joins)
    for leaves, spare in enumerate(extra):
        if spare and not any(spare[-1] in own for own in target):
            return Step(spare[-1:], leaves, None)
    return None
