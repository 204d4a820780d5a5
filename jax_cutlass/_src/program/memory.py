"""Finds the fusions that would keep arrays in memory that XLA does without."""

from collections.abc import Iterable, Sequence

from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.program.fusing import Fusion
from jax_cutlass._src.program.uses import Uses

# XLA writes these as `x * x`, and fuses no step with two large operands into a product.
POWERS = ("integer_pow", "square")


def takes_more_memory(fusion: Fusion, extra: Sequence[int], uses: Uses) -> bool:
    """`extra` has the inputs of the epilogue that XLA would store only for this kernel."""

    def size(values: Iterable[int]) -> int:
        return sum(uses.graph.avals[value].dtype.itemsize for value in values)

    if not uses.sensitive.isdisjoint(extra):  # These last from the forward to the backward pass.
        return True
    results, accumulators = fusion.results, fusion.region.accumulators
    return len(results) > 1 and (
        size(results) > size({*accumulators, *uses.stored.intersection(results)})
        or any(_is_recomputed_by_xla(value, fusion, uses) for value in results)
    )


def is_stored_for_kernel(value: int, fusion: Fusion, uses: Uses) -> bool:
    """Returns whether XLA would compute this input of the epilogue without ever writing it."""
    if uses.is_in_memory(value) or not is_elementwise(uses.graph.producers[value], uses.graph):
        return False
    return value in uses.sensitive or set(uses.users[value]) <= set(fusion.region.steps)


def _is_recomputed_by_xla(value: int, fusion: Fusion, uses: Uses) -> bool:
    """Returns whether writing this result too would keep an array in memory that XLA does not keep.

    XLA's products compute a function of one array as they read it. So `sin(z)` takes no memory
    beside the `z` that its derivative needs, although a weight gradient reads it much later.
    """
    graph, region = uses.graph, fusion.region
    readers = uses.readers.get(uses.viewed(value), [])
    if (
        len(readers) < 2
        or value in uses.always_stored
        or any(x.name != "dot_general" for x in readers)
    ):
        return False
    while (step := graph.producers[value]) not in region.products:
        size, itemsize = graph.avals[value].size, graph.avals[value].dtype.itemsize
        whole = (x for x in step.inputs if graph.avals[x].size == size)
        value, *others = (x for x in whole if x in region.axes or uses.base(x) is not None)
        if others or step.name in POWERS or graph.avals[value].dtype.itemsize > itemsize:
            return False
        derived = {value}
        for later in region.steps:
            derived.update(() if derived.isdisjoint(later.inputs) else later.outputs)
        if derived.issuperset(fusion.results):
            return True
    return False
