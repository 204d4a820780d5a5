"""Lets kernels write their results over the arrays that they are the last to read.

XLA's own elementwise code works in place. Without this, a derivative's kernel would need memory for
its results beside the saved values that they replace.
"""

from dataclasses import replace

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.fusion.views import MOVES
from jax_cutlass._src.ir.gemm import Input
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.program.products import ALL_PRODUCTS
from jax_cutlass._src.program.uses import VIEWS, Uses
from jax_cutlass._src.trees import filled, template_of


def donate_inputs(uses: Uses, splicer: Splicer) -> None:
    """Marks the epilogues' inputs that may be overwritten.

    XLA keeps a wrong mark correct by copying the array, so these rules only avoid such copies.
    """
    graph, ancestors = uses.graph, _ancestors(uses)
    # A loop's carry, a stack or a donated argument already has its place in memory.
    placed = set(map(uses.viewed, uses.outputs))

    def is_last_reader(kernel: Step, value: int) -> bool:
        """XLA may fuse the steps after a value into their users, which then read it too."""
        pending, seen = [value], {kernel}
        while pending:
            if (own := pending.pop()) in uses.outputs:
                return False
            for user in set(uses.users[own]) - seen:
                seen.add(user)
                if _is_fusable(user, uses):
                    pending += user.outputs
                elif ancestors[user] & ~ancestors[kernel]:
                    return False
        return True

    def is_spent(kernel: Step, read: Input) -> bool:
        if read.data is None or graph.avals[read.data].size != graph.avals[kernel.outputs[0]].size:
            return False
        source = graph.producers.get(value := uses.viewed(read.data))
        if source is None or source.name in MOVES:  # Its array may be a part of an argument.
            return False
        is_made = source.name in ALL_PRODUCTS or is_elementwise(source, graph)
        is_read_once = list(map(uses.viewed, kernel.inputs)).count(value) == 1
        return is_made and is_read_once and is_last_reader(kernel, value)

    for step in uses.steps:
        if step.equation.primitive is gemm_p and placed.isdisjoint(step.outputs):
            gemm = filled(step.params["gemm"], step.inputs)
            reads = gemm.epilogue.inputs if gemm.epilogue else ()
            inputs = tuple(replace(x, is_donated=is_spent(step, x)) for x in reads)
            if inputs != reads:
                gemm = replace(gemm, epilogue=replace(gemm.epilogue, inputs=inputs))
                splicer.equations[step] = step.equation.replace(params={"gemm": template_of(gemm)})


def _is_fusable(step: Step, uses: Uses) -> bool:
    return step.name in (*VIEWS, *MOVES) or is_elementwise(step, uses.graph)


def _ancestors(uses: Uses) -> dict[Step, int]:
    """Returns for each step the unfusable ones that run no later than it, as a set of bits."""
    found: dict[Step, int] = {}
    bit = 1
    for step in uses.steps:
        found[step] = 0 if _is_fusable(step, uses) else (bit := bit << 1)
        for source in filter(None, map(uses.graph.producers.get, step.inputs)):
            found[step] |= found[source]
    return found
