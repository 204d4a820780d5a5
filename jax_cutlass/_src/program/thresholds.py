"""Has the derivative of a ReLU read its result, so that a kernel need not also write its operand.

`x > c` holds exactly where `max(x, c) > c` does, for NaN too.
"""

from collections.abc import Mapping

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.program.uses import VIEWS, Uses

_MAX_DEPTH = 8


def find_thresholds(uses: Uses) -> dict[Step, int]:
    """Returns each comparison that may read a maximum instead of its operand, and that maximum."""
    graph, found = uses.graph, {}
    for step in uses.steps:
        if step.name == "gt" and (threshold := literal_of(graph, step.inputs[1])[0]) is not None:
            # No kernel writes a norm's variance, and a trial in vain repeats the whole rewrite.
            if _follows_from_reductions(operand := step.inputs[0], graph):
                continue
            for user in (user for user in uses.users[operand] if user.name == "max"):
                others = [literal_of(graph, x)[0] for x in user.inputs if x != operand]
                if others == [threshold] and graph.avals[user.outputs[0]] == graph.avals[operand]:
                    found[step] = user.outputs[0]
    return found


def _follows_from_reductions(value: int, graph: Graph, depth: int = 0) -> bool:
    """Returns whether it is an elementwise function of nothing but reductions and literals."""
    if (step := graph.producers.get(value)) is None:
        return value in graph.literals
    if step.name in (*VIEWS, "broadcast_in_dim") or is_elementwise(step, graph):
        return depth < _MAX_DEPTH and all(
            _follows_from_reductions(x, graph, depth + 1) for x in step.inputs
        )
    return step.name.startswith("reduce_")


def compare_maxima(maxima: Mapping[Step, int], splicer: Splicer) -> None:
    for step, maximum in maxima.items():
        splicer.splice(step, step.bind, (maximum, step.inputs[1]), step.outputs)
