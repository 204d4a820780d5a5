"""Finds the operands of products that follow elementwise from the inputs of a jaxpr.

In the backward pass of a checkpoint, an activation follows so from the saved arrays. The kernel for
its derivative reads those anyway, and can write it too.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.program.uses import Uses


class Recomputed(NamedTuple):
    step: Step
    reader: Step  # Only this product uses the step's result.
    origins: frozenset[int]


def find_origins(uses: Uses) -> dict[int, frozenset[int]]:
    """Returns the inputs from which each value follows elementwise, beside smaller arrays."""
    graph = uses.graph
    origins = {value: frozenset([value]) for value in range(len(graph.jaxpr.invars))}
    for step in uses.steps:
        if origins.keys().isdisjoint(step.inputs) or not is_elementwise(step, graph):
            continue
        (output,) = step.outputs
        whole = [x for x in step.inputs if graph.avals[x].shape == graph.avals[output].shape]
        whole = [x for x in whole if not _is_broadcast(x, uses)]
        is_cheap = all(x in origins and (x in origins[x] or x not in uses.stored) for x in whole)
        if whole and is_cheap and not compat.is_annotated(step.equation):
            origins[output] = frozenset().union(*map(origins.__getitem__, whole))
    return origins


def recomputed_operands(
    uses: Uses, origins: dict[int, frozenset[int]], products: Container[Step]
) -> Iterator[Recomputed]:
    for value, own in origins.items():
        step, users = uses.graph.producers.get(value), uses.users[value]
        is_private = len(users) == 1 and value not in uses.outputs and value not in uses.sensitive
        if step and step.name != "convert_element_type" and is_private and users[0] in products:
            yield Recomputed(step, users[0], own)


def _is_broadcast(value: int, uses: Uses) -> bool:
    step, avals = uses.graph.producers.get(value), uses.graph.avals
    is_spread = step is not None and step.name == "broadcast_in_dim"
    return bool(step and is_spread and avals[step.inputs[0]].size < avals[value].size)
