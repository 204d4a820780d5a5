"""Has a backward product's epilogue recompute the activation from the pre-activation.

JAX saves whatever the activation's derivative reads, and the hidden layer for a weight gradient.
All those follow elementwise from a few arrays, which are then the only ones to save.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.cut import cheapest_cut
from jax_cutlass._src.fusion.graph import Step, reachable
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.program.experts.editor import Editor

_MAX_STEPS = 192  # An epilogue has room for no more.


def recompute(editor: Editor, hidden: int, product: Step, accumulator: int) -> int:
    """Returns the hidden layer as the epilogue makes it. `accumulator` stands for the product."""
    uses, graph, shape = editor.uses, editor.graph, editor.graph.avals[hidden].shape

    def is_whole(step: Step) -> bool:
        fits = is_elementwise(step, graph) and not compat.is_annotated(step.equation)
        return fits and graph.avals[step.outputs[0]].shape == shape

    def results(value: int) -> list[int]:
        return [step.outputs[0] for step in uses.users[value] if is_whole(step)]

    def arrays(value: int) -> list[int]:
        """Returns the inputs of the step that makes it, other than broadcasts."""
        step = graph.producers.get(value)
        inputs = step.inputs if step and is_whole(step) else ()
        return [x for x in inputs if graph.avals[x].shape == shape and uses.base(x) is not None]

    later = reachable(product.outputs, results)
    wanted = {hidden, *(x for value in later for x in arrays(value))} - later
    earlier = reachable(wanted, arrays)
    if len(earlier) + len(later) > _MAX_STEPS or not later.isdisjoint(earlier | {hidden}):
        return hidden
    inputs = {value: own for value in sorted(earlier) if (own := arrays(value))}
    costs = {value: float(graph.avals[value].dtype.itemsize) for value in sorted(earlier)}
    saved = cheapest_cut(wanted, inputs, costs)

    copies = {value: editor.make(_tied_to, value, accumulator) for value in sorted(saved)}
    between = reachable(wanted, lambda value: () if value in saved else arrays(value)) - saved
    steps = map(graph.producers.__getitem__, between | later - {*product.outputs})
    for step in sorted(steps, key=lambda step: step.position):
        if not copies.keys().isdisjoint(step.inputs):
            (copy,) = editor.copy(step, [copies.get(value, value) for value in step.inputs])
            if step.outputs[0] in later:
                editor.replace(step.outputs[0], copy)
            else:
                copies[step.outputs[0]] = copy
    return copies[hidden]


def _tied_to(value: jax.Array, accumulator: jax.Array) -> jax.Array:
    """Returns `value` from a step that reads the accumulator, and so joins its product's region."""
    return lax.select(jnp.asarray(True), value, accumulator.astype(value.dtype))
