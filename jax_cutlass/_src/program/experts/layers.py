"""Rewrites the expert layers of a graph. What is elementwise in them then fuses like any other."""

from collections.abc import Callable, Iterator, Mapping

import jax
from jax.extend.core import Jaxpr

from jax_cutlass._src.frontend.fused_call import FUSED_CALL
from jax_cutlass._src.fusion.graph import Step, reachable
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.program.experts.editor import Editor
from jax_cutlass._src.program.experts.operands import gather_operands
from jax_cutlass._src.program.experts.sorts import replace_sorts, replace_top_k
from jax_cutlass._src.program.experts.sums import replace_sums
from jax_cutlass._src.program.sources import traceback_of
from jax_cutlass._src.program.uses import VIEWS, Uses


def rewrite_experts(
    jaxpr: Jaxpr, read: Callable[[Jaxpr], Uses], ragged: Callable[[Uses], Mapping[Step, Gemm]]
) -> Jaxpr:
    """`read` makes a jaxpr's graph, and `ragged` finds the ragged products that kernels take."""
    uses = read(jaxpr)
    sizes = (size for aval in uses.graph.avals for size in getattr(aval, "shape", ()))
    if any(map(jax.export.is_symbolic_dim, sizes)) or not uses.steps:
        return jaxpr
    editor = Editor(uses)
    if gemms := ragged(uses):
        backwards = gather_operands(editor, gemms)
        replace_sums(editor, _linked_to_rows(uses, gemms), backwards)
        editor = Editor(read(editor.splicer.jaxpr(traceback_of)))
        replace_sorts(editor, gemms := ragged(editor.uses))
    elif not any(step.name == "jit" and step.params["name"] == FUSED_CALL for step in uses.steps):
        return jaxpr  # It calls no `moe` either.
    replace_top_k(editor, _linked_to_rows(editor.uses, gemms))
    return editor.splicer.jaxpr(traceback_of)


def _linked_to_rows(uses: Uses, gemms: Mapping[Step, Gemm]) -> set[int]:
    """Returns the arrays that elementwise steps and views link to the products' rows."""
    graph, rows = uses.graph, list[int]()
    for step, gemm in gemms.items():
        assert gemm.groups is not None
        operands = (gemm.lhs, *gemm.rhs)
        rows += (x.data.value for x in operands if gemm.groups.rows in x.labels)
        rows += step.outputs if gemm.groups.rows in gemm.out else ()

    def linked(value: int) -> Iterator[int]:
        for step in filter(None, (graph.producers.get(value), *uses.users[value])):
            if step.name in VIEWS or is_elementwise(step, graph):
                size = graph.avals[value].size
                yield from (x for x in (*step.inputs, *step.outputs) if graph.avals[x].size == size)

    return reachable(rows, linked)
