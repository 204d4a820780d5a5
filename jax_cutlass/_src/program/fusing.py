"""Turns a region into a `Gemm` with an epilogue, and splices that into the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.cut import cheapest_cut
from jax_cutlass._src.fusion.kernel_part import KernelPart, Rules
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.views import Axes, source_of, wide_axes
from jax_cutlass._src.ir.contraction import Labels, without
from jax_cutlass._src.ir.dtypes import NARROW_TYPES, accumulator_dtype
from jax_cutlass._src.ir.gemm import Elementwise, Gemm, Input, Operand
from jax_cutlass._src.primitives.gemm import bind
from jax_cutlass._src.program.growth import Growth
from jax_cutlass._src.program.products import PRODUCTS, View
from jax_cutlass._src.program.uses import VIEWS, Uses, is_exact
from jax_cutlass._src.trees import filled

# Beside 16-bit results, one of another type takes a kernel off its fastest epilogue.
_MIXED_RESULT_COST = 3


@dataclass(frozen=True)
class Fusion:
    """One way to run a region's products. XLA computes the rest of the region from `results`."""

    region: Growth
    results: Sequence[int]
    gemm: Gemm  # Its leaves are `View`s.


def cheapest_results(region: Growth, uses: Uses) -> list[int]:
    """Returns what to write: the values that must be stored, and enough to recompute the rest."""
    graph, inside = uses.graph, set(region.steps)
    used = (x for x in region.axes if x in uses.outputs or not inside.issuperset(uses.users[x]))
    wanted = set(map(region.root, used))
    is_narrow = region.gemm.lhs.dtype in NARROW_TYPES

    def cost(value: int) -> float:
        """Later steps must read it, and the kernel must write it unless it is there anyway."""
        dtype = graph.avals[value].dtype
        if value not in region.axes or value in uses.stored:
            return float(dtype.itemsize)
        is_mixed = is_narrow and dtype.name not in NARROW_TYPES
        return float(2 * dtype.itemsize * (_MIXED_RESULT_COST if is_mixed else 1))

    def whole(value: int) -> int | None:
        if value in region.axes:
            return region.root(value)
        return uses.base(value) if graph.avals[value].size == math.prod(region.gemm.shape) else None

    inputs = {
        step.outputs[0]: [x for x in map(whole, step.inputs) if x is not None]
        for step in region.steps
        if step.outputs[0] not in region.roots
        and (step.outputs[0] not in uses.sensitive or is_exact(step, graph))
    }
    values = {*map(region.root, region.axes), *(x for own in inputs.values() for x in own)}
    cut = cheapest_cut(wanted, inputs, {value: cost(value) for value in sorted(values)})
    return sorted((cut | wanted & uses.stored) & region.axes.keys())


def fusion_of(
    region: Growth, results: Sequence[int], uses: Uses, partitioned: bool
) -> Fusion | str:
    """Returns the kernel that writes these values, or the limit that it would pass."""
    graph, gemm, frame = uses.graph, region.gemm, region.frame
    accumulators = region.accumulators
    size = math.prod(gemm.shape)

    def view(value: int, labels: Sequence[int | None]) -> View:
        shape = tuple(1 if label is None else frame.sizes[label] for label in labels)
        return View(value, shape, graph.avals[value].dtype)

    def passes(value: int) -> bool:
        step = graph.producers[value]
        moves = partitioned and step.name in ("sharding_constraint", "reshard")
        return not (value in uses.written or moves or compat.is_annotated(step.equation))

    def in_order(labels: Labels, axes: Axes) -> Labels:
        """Puts the labels of size 1 first, and then those of `axes`."""
        return without(frame.finest(labels), frame.finest(axes)) + frame.finest(axes)

    def operands(given: Sequence[Operand]) -> list[Operand]:
        own = [(x.data.value, wide_axes(x.labels, x.shape)) for x in given]
        found = [source_of(graph, value, axes, passes) for value, axes in own]
        found = found if len({frame.finest(axes) for _, axes in found}) == 1 else own
        labels = in_order(given[0].labels, found[0][1])
        return [Operand(view(value, labels), labels) for value, _ in found]

    def visitor_input(read: Input) -> Input:
        if read.row_index:
            return jax.tree.map(lambda x: View(x, graph.avals[x].shape, graph.avals[x].dtype), read)  # type: ignore[no-any-return]
        labels = frame.finest(read.labels)
        return Input(None if read.data is None else view(read.data, labels), labels)

    def is_spare(value: int) -> bool:
        """Returns whether only products read this view, of a value that is needed anyway."""
        root = region.root(value)
        is_read = root in uses.outputs or any(x.name not in VIEWS for x in uses.users[root])
        is_operand = all(x.name in PRODUCTS for x in uses.users[value])
        return value != root and value not in uses.outputs and is_operand and is_read

    # The kernel writes its results as the last step that needs one of them in memory has it.
    # A product reads any layout, so a spare view has no say.
    shown = [x for x in region.axes if region.root(x) in results and not is_spare(x)]
    out = in_order(gemm.out, region.axes[max(shown, key=lambda x: (x in uses.stored, x))])
    sharding = gemm.out_sharding
    if sharding:
        splits = dict(zip(gemm.out, sharding.spec, strict=True))
        sharding = sharding.update(spec=jax.P(*map(splits.get, out)))
    (lhs,), rhs = operands([gemm.lhs]), tuple(operands(gemm.rhs))
    readers = (uses.readers[uses.viewed(x.data.value)] for x in (gemm.lhs, *gemm.rhs))
    last = tuple(i for i, own in enumerate(readers) if partitioned and own[-1] in region.products)
    fused = replace(gemm, lhs=lhs, rhs=rhs, out=out, out_sharding=sharding, last_reads=last)
    if tuple(results) == accumulators[:1] == accumulators:
        return Fusion(region, results, fused)
    if region.may_gather:  # XLA chooses the cheapest step of the region at which to gather.
        return "a sharding constraint replicates one of its values"

    def computes(value: int) -> bool:
        return graph.avals[value].size == size and uses.base(value) != value

    rules = Rules(
        gathers=gemm.groups is not None, widens=True, computes=computes, rounds=uses.sensitive
    )
    kernel = KernelPart(graph, accumulators, region.axes[accumulators[0]], rules)
    needed = set(results)
    for step in reversed(region.steps):
        needed.update(step.inputs if step.outputs[0] in needed else ())
    for step in region.steps:
        if step.outputs[0] in needed:
            kernel.add(step, region.axes[step.outputs[0]])
    if excess := kernel.excess(len(results), len(out)):
        return f"its epilogue would have {excess}"
    like, dtypes = graph.avals[accumulators[0]], (graph.avals[value].dtype for value in results)
    avals = tuple(compat.result_aval(like, fused.shape, dtype, False, sharding) for dtype in dtypes)
    function, inputs = kernel.function(results).contracted(), map(visitor_input, kernel.inputs)
    epilogue = Elementwise(function, kernel.constants, tuple(inputs), None, avals)
    epilogue = epilogue.pruned([True] * len(results))
    # The preferred type stays, so devices add their partial results in the type that they did.
    wide = np.dtype(accumulator_dtype(gemm.dtype.name))
    return Fusion(region, results, replace(fused, dtype=wide, epilogue=epilogue))


def splice(fusion: Fusion, splicer: Splicer, uses: Uses) -> None:
    """Has the kernel make its results and all views of them."""
    region, gemm, graph = fusion.region, fusion.gemm, uses.graph
    views, constraint = jax.tree.leaves(gemm), region.constraint
    shown = [value for value in region.axes if region.root(value) in fusion.results]

    def as_value(result: jax.Array, value: int) -> jax.Array:
        order = region.frame.finest(region.axes[value])
        permutation = [gemm.out.index(label) for label in without(gemm.out, order) + order]
        return lax.reshape(lax.transpose(result, permutation), graph.avals[value].shape)

    def constrained(result: jax.Array) -> Any:
        if constraint is None:
            return result
        order = region.frame.finest(region.axes[constraint.outputs[0]])
        labels = without(gemm.out, order) + order
        (result,) = constraint.bind(as_value(result, constraint.outputs[0]))
        result = lax.reshape(result, [gemm.sizes[label] for label in labels])
        return lax.transpose(result, list(map(labels.index, gemm.out)))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        leaves = (lax.reshape(array, view.shape) for array, view in zip(arrays, views, strict=True))
        made = dict(zip(fusion.results, map(constrained, bind(filled(gemm, leaves))), strict=True))
        return [as_value(made[region.root(value)], value) for value in shown]

    splicer.splice(region.products[-1], run, [view.value for view in views], shown)
    # A later kernel reads a transposed view as it lies in memory.
    orders = {value: region.frame.finest(region.axes[value]) for value in shown}
    direct = (x for x, order in orders.items() if gemm.out[len(gemm.out) - len(order) :] == order)
    uses.written.update(fusion.results, direct)
