"""Grows a region from each of a graph's products, in one sweep.

A step joins the region of the last product that it depends on, if it depends on that one only
through the region. All else that it reads then follows from earlier products, so no kernel waits
for itself.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.fusion.views import IDENTITIES, Axes, wide_axes
from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.program.shared_reads import find_origins, recomputed_operands
from jax_cutlass._src.program.uses import Uses, is_for_stack

_MAX_STEPS = 256


class Frame:
    """The labels of a region. One that a reshape splits or merges consists of finer ones."""

    def __init__(self, gemm: Gemm) -> None:
        self.sizes = dict(gemm.sizes)
        self._parts: dict[int, Labels] = {}

    def finest(self, labels: Sequence[int | None]) -> Labels:
        """Returns the labels that these consist of, from major to minor."""
        found: list[int] = []
        for label in labels:
            if label is not None:
                found += self.finest(self._parts[label]) if label in self._parts else (label,)
        return tuple(found)

    def reshaped(self, axes: Axes, shape: Sequence[int], *, may_regroup: bool) -> Axes | None:
        """Returns the axes after a reshape, or None if no splits of the labels give that shape."""
        wide = [label for label in axes if label is not None]
        if [self.sizes[label] for label in wide] == [size for size in shape if size != 1]:
            return tuple(wide.pop(0) if size != 1 else None for size in shape)
        pending, result = list(self.finest(axes)), list[int | None]()
        for size in shape if may_regroup else ():
            parts: list[int] = []
            while (rest := size // math.prod(self.sizes[x] for x in parts)) > 1:
                label = pending.pop(0)
                if (own := self.sizes[label]) > rest and own % rest == 0:
                    self._parts[label] = (self._new(rest), self._new(own // rest))
                    pending[:0] = self._parts[label]
                elif rest % own == 0:
                    parts.append(label)
                else:
                    return None
            result.append(self._new(size, tuple(parts)) if parts else None)
        return tuple(result) if may_regroup else None

    def _new(self, size: int, parts: Labels = ()) -> int:
        if parts and (same := [x for x in self._parts if self.finest([x]) == parts]):
            return same[0]
        self.sizes[label := max(self.sizes) + 1] = size
        self._parts.update({label: parts} if parts else {})
        return label


@dataclass(eq=False)
class Growth:
    """One product or two siblings, and the steps that could run in their kernel."""

    products: list[Step]
    gemm: Gemm
    frame: Frame
    axes: dict[int, Axes]  # It has each value of the region.
    steps: list[Step] = field(default_factory=list)
    roots: dict[int, int] = field(default_factory=dict)  # Each view has the value that it shows.
    constraint: Step | None = None  # A sharding constraint in the region moves to its results.
    may_gather: bool = False  # A constraint has one of its values replicated over a mesh axis.
    flipped: int | None = None  # Its `rev` steps reverse the accumulator along this label.
    sibling: "Growth | None" = None  # The product before it has the same left operand.
    # It returns whether a value follows from earlier products alone.
    precedes: Callable[[int], bool] = lambda _: False

    @property
    def position(self) -> int:
        return self.products[-1].position

    @property
    def accumulators(self) -> tuple[int, ...]:
        return tuple(step.outputs[0] for step in self.products)

    def root(self, value: int) -> int:
        return self.roots.get(value, value)


def grow(uses: Uses, gemms: Mapping[Step, Gemm], *, partitioned: bool) -> list[Growth]:
    """Returns the regions in the order of their products."""
    # Each value has the position of the last product or effect before it.
    latest: dict[int, int] = {}
    regions: dict[int, Growth] = {}
    previous: Growth | None = None

    def last(values: Sequence[int]) -> int:
        position = max((latest.get(value, 0) for value in values), default=0)
        return regions[position].position if position in regions else position

    def is_open_to(region: Growth, steps: Sequence[Step]) -> bool:
        values = (value for step in steps for value in step.inputs)
        return all(value in region.axes or last([value]) != region.position for value in values)

    for step in uses.steps:
        position = step.position if step in gemms or step.equation.effects else last(step.inputs)
        if step in gemms:
            is_independent = previous and last(step.inputs) < previous.position
            is_sibling = previous and is_independent and _are_siblings(previous, gemms[step])
            sibling = previous if is_sibling else None
            previous = regions[position] = _seed(step, gemms[step], sibling)
        elif step.equation.effects:
            previous = None
        elif (region := regions.get(position)) and is_open_to(region, [step]):
            sibling = region.sibling
            meets = sibling is not None and not sibling.axes.keys().isdisjoint(step.inputs)
            meets = _join(region, step, uses, partitioned) and meets
            if (
                sibling
                and meets
                and _lie_alike(region, sibling)
                and is_open_to(sibling, region.steps)
            ):
                regions[sibling.position] = _merged(sibling, region)
        latest.update(dict.fromkeys(step.outputs, position))
    for own in regions.values():
        own.precedes = lambda value, position=own.position: last([value]) < position  # type: ignore[misc]
    found = list(dict.fromkeys(regions.values()))
    if not partitioned:
        _adopt_operands(found, uses, last)
    return found


def _adopt_operands(
    regions: Sequence[Growth], uses: Uses, last: Callable[[Sequence[int]], int]
) -> None:
    """Has a region also make another product's operand, if it reads all that this follows from.

    That product must then wait for the region's kernel. Each product waits or is waited for at most
    once, so no cycle arises. `last` returns the position of the last product before some values.
    """
    origins, free = find_origins(uses), {step for own in regions for step in own.products}
    operands = list(recomputed_operands(uses, origins, free))
    for region in regions if operands else ():
        reads = [(x, step) for step in region.steps for x in step.inputs if x not in region.axes]
        axes = {
            origin: region.axes[step.outputs[0]]
            for value, step in reads
            for origin in origins.get(value, ())
            if uses.graph.avals[origin].shape == uses.graph.avals[step.outputs[0]].shape
        }
        for step, reader, own in (x for x in operands if x.origins <= axes.keys()):
            needed = [*step.inputs, *(x for x, _ in reads)]
            needed += (x for product in region.products for x in product.inputs)
            is_early = last(needed) < reader.position and all(map(region.precedes, step.inputs))
            is_free = reader not in region.products and free >= {reader, *region.products}
            if is_early and is_free and len(orders := {axes[x] for x in own}) == 1:
                region.steps.append(step)
                region.axes[step.outputs[0]] = orders.pop()
                free -= {reader, *region.products}
                # The reader now waits for this kernel, so no reduction may read what follows it.
                limit = min(reader.position, region.position)
                region.precedes = lambda value, limit=limit: last([value]) < limit  # type: ignore[misc]


def _seed(step: Step, gemm: Gemm, sibling: Growth | None) -> Growth:
    axes = {step.outputs[0]: wide_axes(gemm.out, gemm.shape)}
    return Growth([step], gemm, sibling.frame if sibling else Frame(gemm), axes, sibling=sibling)


def _are_siblings(region: Growth, gemm: Gemm) -> bool:
    """Returns whether the products differ in nothing but which weights they read."""
    (weights, *_), (other,) = region.gemm.rhs, gemm.rhs

    def without_values(operand: Operand) -> Operand:
        types: Operand = jax.tree.map(lambda view: replace(view, value=0), operand)
        return replace(types, row_index=operand.row_index)

    is_alike = without_values(weights) == without_values(other)
    return is_alike and replace(gemm, rhs=(weights,)) == region.gemm


def _lie_alike(region: Growth, sibling: Growth) -> bool:
    """Returns whether each step has the axes of the sibling's values that it reads."""
    is_free = len(sibling.products) == 1 and not (region.constraint or sibling.constraint)
    is_free &= region.flipped is None and sibling.flipped is None
    return is_free and all(
        _finest_axes(sibling, value) == _finest_axes(region, step.outputs[0])
        for step in region.steps
        for value in step.inputs
        if value in sibling.axes
    )


def _merged(first: Growth, second: Growth) -> Growth:
    """Returns the second region, which has taken over the first."""
    second.products[:0], second.sibling = first.products, None
    second.gemm = replace(second.gemm, rhs=first.gemm.rhs + second.gemm.rhs)
    second.steps = sorted(first.steps + second.steps, key=lambda step: step.position)
    second.may_gather |= first.may_gather
    second.axes |= first.axes
    second.roots |= first.roots
    return second


def _finest_axes(region: Growth, value: int) -> list[Labels]:
    return [region.frame.finest([label]) for label in region.axes[value]]


def _join(region: Growth, step: Step, uses: Uses, partitioned: bool) -> bool:
    """Adds the step to the region and returns True, unless no kernel could run it there."""
    graph, gemm = uses.graph, region.gemm
    if (
        len(step.outputs) != 1
        or len(region.steps) >= _MAX_STEPS
        or compat.is_annotated(step.equation)
    ):
        return False
    (first, *others), (output,) = (x for x in step.inputs if x in region.axes), step.outputs
    before, after, axes = graph.avals[first], graph.avals[output], region.axes[first]
    is_view, found = True, None
    # A ragged product has just three axes, and splitting a sharded one may move data.
    may_regroup = not (gemm.groups or gemm.quantization or partitioned or gemm.out_sharding)
    if step.name == "transpose":
        found = tuple(axes[axis] for axis in step.params["permutation"])
    elif step.name in ("reshape", "squeeze", "broadcast_in_dim"):
        if before.size == after.size and not (step.name == "reshape" and step.params["dimensions"]):
            found = region.frame.reshaped(axes, after.shape, may_regroup=may_regroup)
    elif step.name == "rev" and may_regroup and not gemm.batch_invariant:
        labels = region.frame.finest([axes[axis] for axis in step.params["dimensions"]])
        is_pair = [region.frame.sizes[label] for label in labels] == [2]
        is_direct = region.accumulators == (region.root(first),)
        if is_pair and is_direct and region.flipped in (None, *labels):
            found, is_view, region.flipped = axes, False, labels[0]
    elif step.name == "sharding_constraint" and partitioned:
        region.may_gather |= _replicates(step.params["sharding"])
        # It moves to the results, so all must follow from it, and none may be sent for less.
        is_chain = all(len(uses.users[x]) == 1 and x not in uses.outputs for x in region.axes)
        is_wide = len(region.products) * gemm.dtype.itemsize <= after.dtype.itemsize
        if not (region.constraint or region.may_gather) and is_chain and is_wide:
            found, region.constraint = axes, step
    elif step.name in IDENTITIES:
        found, is_view = axes, not is_for_stack(step)
    elif is_elementwise(step, graph) and not gemm.batch_invariant:
        is_ragged_k = gemm.groups is not None and gemm.groups.groups in gemm.out
        alike = all(_finest_axes(region, x) == _finest_axes(region, first) for x in others)
        is_view = False
        found = axes if alike and after.shape == before.shape and not is_ragged_k else None
    if found is None or _shards(after, found) != _shards(before, axes):
        return False
    if compat.runs_on_host(step.equation.ctx, [graph.avals[value] for value in step.inputs]):
        return False
    region.steps.append(step)
    region.axes[output] = found
    region.roots.update({output: region.root(first)} if is_view else {})
    return True


def _replicates(sharding: Any) -> bool:
    if not isinstance(sharding, jax.NamedSharding):
        return True
    named = jax.tree.leaves(tuple(sharding.spec))
    return any(size > 1 and axis not in named for axis, size in sharding.mesh.shape.items())


def _shards(aval: object, axes: Axes) -> dict[int | None, object]:
    """Returns the explicit mesh axes along each label that has any."""
    sharding = compat.explicit_sharding(aval)
    return {x: own for x, own in zip(axes, sharding.spec, strict=False) if own} if sharding else {}
