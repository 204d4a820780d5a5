"""Turns a region into a `Gemm` with an epilogue, and splices that into the graph."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.cut import cheapest_cut
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.kernel_part import KernelPart, Rules, literal_of
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.views import Axes, source_of, wide_axes
from jax_cutlass._src.ir.contraction import Labels, without
from jax_cutlass._src.ir.dtypes import NARROW_TYPES, PLAIN_TYPES
from jax_cutlass._src.ir.gemm import Elementwise, Gemm, Input, Operand
from jax_cutlass._src.ir.reduction import Kind, Reduction
from jax_cutlass._src.primitives.gemm import bind
from jax_cutlass._src.program.growth import Growth
from jax_cutlass._src.program.products import ALL_PRODUCTS, View
from jax_cutlass._src.program.reductions import Reduced
from jax_cutlass._src.program.uses import VIEWS, Uses, is_exact, is_repeatable
from jax_cutlass._src.trees import filled

# Beside 16-bit results, one of another type takes a kernel off its fastest epilogue.
_MIXED_RESULT_COST = 3
# The first result of these other reductions is the same extremum.
_WITH_EXTREMUM: dict[Kind, tuple[Kind, ...]] = {"max": ("argmax", "sum_exp"), "min": ("argmin",)}


@dataclass(frozen=True)
class Fusion:
    """One way to run a region's products. XLA computes the rest of the region from `results`."""

    region: Growth
    results: Sequence[int]
    gemm: Gemm  # Its leaves are `View`s.
    # Each of these has the place of its first result among the kernel's.
    reductions: Mapping[Reduced, int] = field(default_factory=dict)

    def as_value(self, result: jax.Array, value: int, graph: Graph) -> jax.Array:
        """Returns a stored result in the form of one of the region's values."""
        out, order = self.gemm.out, self.region.frame.finest(self.region.axes[value])
        permutation = [out.index(label) for label in without(out, order) + order]
        return lax.reshape(lax.transpose(result, permutation), graph.avals[value].shape)

    def as_rows(self, result: jax.Array, reduced: Reduced, graph: Graph) -> jax.Array:
        """Returns a reduction's result with its source's rank, and top_k's along the same axis."""
        reduction, axes = reduced.reduction, self.region.axes[reduced.source]
        labels = (*without(self.gemm.out, reduction.labels), *reduction.labels[: bool(reduction.k)])
        order = tuple(label for label in self.region.frame.finest(axes) if label in labels)
        sizes = enumerate(graph.avals[reduced.source].shape)
        shape = [max(reduction.k, 1) if i in reduced.axes else size for i, size in sizes]
        permutation = list(map(labels.index, without(labels, order) + order))
        return lax.reshape(lax.transpose(result, permutation), shape)


def cheapest_results(region: Growth, uses: Uses, spared: Collection[Step] = ()) -> list[int]:
    """Returns what to write: the values that must be stored, and enough to recompute the rest."""
    graph, inside = uses.graph, {*region.steps, *spared}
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
        and (step.outputs[0] not in uses.sensitive or is_repeatable(step, graph))
    }
    values = {*map(region.root, region.axes), *(x for own in inputs.values() for x in own)}
    cut = cheapest_cut(wanted, inputs, {value: cost(value) for value in sorted(values)})
    return sorted((cut | wanted & uses.stored) & region.axes.keys())


def fusion_of(
    region: Growth,
    results: Sequence[int],
    reductions: Sequence[Reduced],
    uses: Uses,
    partitioned: bool,
) -> Fusion | str:
    """Returns the kernel that has these results and reductions, or the limit that it would pass."""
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
        if gemm.quantization or given[0].row_index:
            return list(given)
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

    def indices(pick: Reduced) -> Input:
        assert pick.places is not None
        labels = without(in_order(gemm.out, region.axes[pick.source]), pick.reduction.labels)
        return Input(view(pick.places, labels), labels)

    def sharding(labels: Sequence[int | None]) -> Any:
        if (own := gemm.out_sharding) is None:
            return None
        splits = dict[int | None, Any](zip(gemm.out, own.spec, strict=True))
        return own.update(spec=jax.P(*map(splits.get, labels)))

    def is_spare(value: int) -> bool:
        """Returns whether only products read this view, of a value that is needed anyway."""
        root = region.root(value)
        is_read = root in uses.outputs or any(x.name not in VIEWS for x in uses.users[root])
        is_operand = all(x.name in ALL_PRODUCTS for x in uses.users[value])
        return value != root and value not in uses.outputs and is_operand and is_read

    # The kernel writes its results as the last step that needs one of them in memory has it.
    # A product reads any layout, so a spare view has no say.
    shown = [x for x in region.axes if region.root(x) in results and not is_spare(x)]
    if gemm.quantization:
        out = gemm.out
    elif shown:
        out = in_order(gemm.out, region.axes[max(shown, key=lambda x: (x in uses.stored, x))])
    else:  # Kernels reduce fastest along their rows.
        out = in_order(gemm.out, reductions[0].reduction.labels)
    is_plain = tuple(results) == accumulators[:1] == accumulators and not reductions
    unscaled, factor = (gemm.lhs, None) if is_plain else _without_factor(gemm, uses)
    (lhs,), rhs = operands([unscaled]), tuple(operands(gemm.rhs))
    readers = (uses.readers[uses.viewed(x.data.value)] for x in (gemm.lhs, *gemm.rhs))
    shared = tuple(i for i, own in enumerate(readers) if not {*own} <= {*region.products})
    fused = replace(gemm, lhs=lhs, rhs=rhs, out=out, out_sharding=sharding(out))
    fused = replace(fused, shared_reads=shared) if partitioned else fused
    if is_plain:
        return Fusion(region, results, fused)
    if region.may_gather:  # XLA chooses the cheapest step of the region at which to gather.
        return "a sharding constraint replicates one of its values"
    if region.constraint and not results:
        return "a sharding constraint needs a stored result"

    def computes(value: int) -> bool:
        step = graph.producers[value]
        if region.flipped is not None and is_exact(step, graph):  # Each use of a table may cast it.
            return True
        return graph.avals[value].size == size and uses.base(value) != value

    rules = Rules(
        gathers=gemm.groups is not None, widens=True, computes=computes, rounds=uses.sensitive
    )
    kernel = KernelPart(graph, accumulators, region.axes[accumulators[0]], rules, factor)
    needed = {*results, *(x.source for x in reductions)}
    for step in reversed(region.steps):
        needed.update(step.inputs if step.outputs[0] in needed else ())
    for step in region.steps:
        if step.outputs[0] in needed:
            kernel.add(step, region.axes[step.outputs[0]])
    reducers, places = _reducers(kernel, region, reductions, len(results))
    if excess := kernel.excess(len(results) + len(reducers), len(out)):
        return f"its epilogue would have {excess}"
    function = kernel.function(results, [node for node, _ in reducers]).contracted()
    inputs, kinds = tuple(map(visitor_input, kernel.inputs)), tuple(x for _, x in reducers)
    picks = tuple(map(indices, (x for x in places if x.places is not None)))
    flips = any(step.name == "rev" and step.outputs[0] in needed for step in region.steps)
    epilogue = Elementwise(function, kernel.constants, inputs, reductions=kinds, picks=picks)
    epilogue = replace(epilogue, flipped=region.flipped) if flips else epilogue
    epilogue, like = epilogue.pruned([True] * len(results)), graph.avals[accumulators[0]]
    avals = tuple(
        compat.result_aval(like, shape, jnp.dtype(dtype), False, sharding(labels))
        for labels, shape, dtype in replace(fused, epilogue=epilogue).result_types()
    )
    # The preferred type stays, so devices add their partial results in the type that they did.
    wide = np.dtype(np.float32) if gemm.dtype.name in NARROW_TYPES else gemm.dtype
    fused = replace(fused, dtype=wide, epilogue=replace(epilogue, out_avals=avals))
    return Fusion(region, results, fused, places)


def _without_factor(gemm: Gemm, uses: Uses) -> tuple[Operand, Any]:
    """Returns the left operand, and a factor that moves from it to the epilogue, if any.

    That spares XLA a pass. A power of two changes no rounding, and from 1 up hides no overflow.
    """
    graph, value = uses.graph, gemm.lhs.data.value
    step = graph.producers.get(value)
    is_kept = value in uses.written or value in uses.outputs
    is_spared = not is_kept and len(uses.users[value]) == 1
    is_float = gemm.lhs.dtype in PLAIN_TYPES and not gemm.semiring
    if (
        step
        and step.name == "mul"
        and is_spared
        and is_float
        and not compat.is_annotated(step.equation)
    ):
        for number, array in itertools.permutations(step.inputs):
            factor = literal_of(graph, number)[0]
            fraction, exponent = math.frexp(0 if factor is None else abs(float(factor)))
            is_whole = graph.avals[array] == graph.avals[value]
            if fraction == 0.5 and exponent > 0 and is_whole and uses.is_in_memory(array):
                return replace(gemm.lhs, data=replace(gemm.lhs.data, value=array)), factor
    return gemm.lhs, None


def _reducers(
    kernel: KernelPart, region: Growth, reductions: Sequence[Reduced], first: int
) -> tuple[list[tuple[int, Reduction]], dict[Reduced, int]]:
    """Returns the nodes to reduce, and the place of each reduction's first result."""
    reducers, places = dict[tuple[int, Reduction, int | None], int](), {}
    for own in sorted(reductions, key=lambda x: x.reduction.kind in _WITH_EXTREMUM):
        for step in own.prefix:
            kernel.add(step, region.axes[own.source])
        node, reduction = kernel.widened(own.value), own.reduction
        kinds = _WITH_EXTREMUM.get(reduction.kind, ())
        keys = [
            (node, reduction._replace(kind=kind), own.places) for kind in (*kinds, reduction.kind)
        ]
        key = next((x for x in keys if x in reducers), keys[-1])
        if key not in reducers:
            reducers[key] = first
            first += reduction.result_count
        places[own] = reducers[key]
    return [key[:2] for key in reducers], places


def splice(
    fusion: Fusion, splicer: Splicer, uses: Uses, multiply: Callable[[Gemm], list[Any]] = bind
) -> tuple[dict[Reduced, list[int]], list[int]]:
    """Has the kernel make its results and all views of them, and finishes its reductions.

    Returns the values of each reduction's results, and of any further results of `multiply`.
    """
    region, gemm, graph = fusion.region, fusion.gemm, uses.graph
    views, constraint = jax.tree.leaves(gemm), region.constraint
    shown = [value for value in region.axes if region.root(value) in fusion.results]

    def constrained(result: jax.Array) -> Any:
        if constraint is None:
            return result
        order = region.frame.finest(region.axes[constraint.outputs[0]])
        labels = without(gemm.out, order) + order
        (result,) = constraint.bind(fusion.as_value(result, constraint.outputs[0], graph))
        result = lax.reshape(result, [gemm.sizes[label] for label in labels])
        return lax.transpose(result, list(map(labels.index, gemm.out)))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        leaves = (lax.reshape(array, view.shape) for array, view in zip(arrays, views, strict=True))
        results = multiply(filled(gemm, leaves))
        made = {x: constrained(y) for x, y in zip(fusion.results, results, strict=False)}
        outputs = [fusion.as_value(made[region.root(value)], value, graph) for value in shown]
        for own, first in fusion.reductions.items():
            outputs += (
                fusion.as_rows(x, own, graph)
                for x in results[first : first + own.reduction.result_count]
            )
        return outputs + results[len(gemm.result_types()) :]

    outputs = iter(splicer.add(region.products[-1], run, [view.value for view in views])[1])
    splicer.substitutes.update(zip(shown, outputs, strict=False))
    made = {x: [*itertools.islice(outputs, x.reduction.result_count)] for x in fusion.reductions}
    for own, results in made.items():
        splicer.splice(own.step, own.finish, [*results, *own.arguments], own.step.outputs)
    # A later kernel reads a transposed view as it lies in memory.
    orders = {value: region.frame.finest(region.axes[value]) for value in shown}
    direct = (x for x, order in orders.items() if gemm.out[len(gemm.out) - len(order) :] == order)
    uses.written.update(fusion.results, direct)
    return made, list(outputs)
