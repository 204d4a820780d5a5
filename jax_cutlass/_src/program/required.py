"""Refuses a reducing epilogue of which XLA would run a part, if `implementation="cuda"` is given.

Which reductions fuse depends on the kernel, so this looks at the program after its rewrite.
"""

from jax_cutlass._src.frontend.epilogue import REQUIRED_RESULT, refusal
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.program.uses import VIEWS


def check_reductions_are_fused(graph: Graph) -> None:
    """Raises ValueError if a marked result needs work on a stored product that did not fuse.

    Only the epilogue's own results are marked, so XLA may still compute their derivatives.
    """
    marks = (x for x in graph.steps if x.name == "name" and x.params["name"] == REQUIRED_RESULT)
    stored, reduced = set[int](), set[int]()  # These follow from each kind of a kernel's results.
    for step in graph.steps_to((), also=marks):
        reads_reduced = not reduced.isdisjoint(step.inputs)
        if step.name == gemm_p.name:
            if all(graph.avals[value].size for value in step.inputs):
                epilogue = step.params["gemm"].epilogue
                count = len(epilogue.function.result_dtypes) if epilogue else 1
                stored.update(step.outputs[:count])
                reduced.update(step.outputs[count:])
        elif stored.isdisjoint(step.inputs):
            reduced.update(step.outputs if reads_reduced else ())
        elif reads_reduced:
            raise refusal(f"{step.name} of the product and its reduction, which cannot be fused")
        elif _keeps_each_element(step, graph):
            stored.update(step.outputs)
        else:
            raise refusal(f"{step.name}, which no kernel for this product can fuse")


def _keeps_each_element(step: Step, graph: Graph) -> bool:
    """Returns whether it is elementwise or a view. A reduction along an axis of size 1 counts."""
    if step.name.startswith(("argm", "broadcast_in_dim", "reduce_")) and "window" not in step.name:
        return bool(graph.avals[step.inputs[0]].size == graph.avals[step.outputs[0]].size)
    return step.name in VIEWS or is_elementwise(step, graph)
