"""Lets kernels write their results over the arrays that they are the last to read.

XLA's own elementwise code works in place. Without this, a derivative's kernel would need memory for
its results beside the saved values that they replace.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax import lax

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.fusion.views import MOVES
from jax_cutlass._src.ir.gemm import Input
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.program.products import ALL_PRODUCTS, PRODUCTS
from jax_cutlass._src.program.uses import VIEWS, Uses
from jax_cutlass._src.trees import filled, template_of

# Each kernel has the inputs that it may overwrite only once these other values have been computed.
Waits = Mapping[Step, Mapping[int, list[int]]]


def donate_inputs(uses: Uses, splicer: Splicer, *, waits: bool) -> Waits:
    """Marks the epilogues' inputs that may be overwritten, and returns what kernels must wait for.

    If a kernel `waits`, it also overwrites an array that an earlier product reads, as a weight
    gradient reads the ReLU's result from which the kernel takes its mask.

    XLA keeps a wrong mark correct by copying the array, so these rules only avoid such copies.
    """
    graph, ancestors = uses.graph, _ancestors(uses)
    # A loop's carry, a stack or a donated argument already has its place in memory.
    placed = set(map(uses.viewed, uses.outputs))

    def other_readers(kernel: Step, value: int) -> list[Step] | None:
        """Returns those that may run after the kernel, or None unless it can wait for them all.

        XLA may fuse the steps after a value into their users, which then read it too.
        """
        pending, seen, found = [value], {kernel}, []
        while pending:
            if (own := pending.pop()) in uses.outputs:
                return None
            for user in [x for x in dict.fromkeys(uses.users[own]) if x not in seen]:
                seen.add(user)
                if is_fusable(user, uses):
                    pending += user.outputs
                elif ancestors[user] & ~ancestors[kernel]:
                    if not (waits and is_worth_waiting(kernel, user, value)):
                        return None
                    found.append(user)
        return found

    def is_worth_waiting(kernel: Step, reader: Step, value: int) -> bool:
        """A reader that comes earlier cannot depend on the kernel."""
        is_product = reader.name in PRODUCTS and reader.position < kernel.position
        return is_product and graph.avals[reader.outputs[0]].size < graph.avals[value].size

    def is_spent(kernel: Step, read: Input) -> bool:
        if read.data is None or graph.avals[read.data].size != graph.avals[kernel.outputs[0]].size:
            return False
        source = graph.producers.get(value := uses.viewed(read.data))
        if source is None or source.name in MOVES:  # Its array may be a part of an argument.
            return False
        is_made = source.name in ALL_PRODUCTS or is_elementwise(source, graph)
        is_read_once = list(map(uses.viewed, kernel.inputs)).count(value) == 1
        readers = other_readers(kernel, value) if is_made and is_read_once else None
        if readers:
            readers.sort(key=lambda step: step.position)  # One may read an earlier one's result.
            awaited.setdefault(kernel, {})[read.data] = [_last_view(x, uses) for x in readers]
        return readers is not None

    awaited: dict[Step, dict[int, list[int]]] = {}
    for step in uses.steps:
        if step.equation.primitive is gemm_p and placed.isdisjoint(step.outputs):
            gemm = filled(step.params["gemm"], step.inputs)
            reads = gemm.epilogue.inputs if gemm.epilogue else ()
            inputs = tuple(replace(x, is_donated=is_spent(step, x)) for x in reads)
            if inputs != reads:
                gemm = replace(gemm, epilogue=replace(gemm.epilogue, inputs=inputs))
                splicer.equations[step] = step.equation.replace(params={"gemm": template_of(gemm)})
    return awaited


def add_barriers(waits: Waits, splicer: Splicer) -> None:
    """Passes each such input through a barrier, together with the values that it waits for.

    XLA drops what no step reads from a barrier, so all readers of those values read them from it.
    """
    producers = splicer.graph.producers
    for kernel, awaited in waits.items():
        inputs = list(kernel.inputs)
        for array, values in awaited.items():
            for value in values:
                if value not in splicer.substitutes:
                    step = producers[value]
                    splicer.splice(step, step.unscoped().bind, step.inputs, step.outputs)
                place = kernel.inputs.index(array)
                both = inputs[place], splicer.substitutes[value]
                _, passed = splicer.add(kernel, _barrier, both)
                inputs[place], splicer.substitutes[value] = passed
        marked = replace(kernel, equation=splicer.equations.get(kernel, kernel.equation))
        splicer.splice(kernel, marked.unscoped().bind, inputs, kernel.outputs)


def _barrier(*arrays: Any) -> Any:
    return lax.optimization_barrier(arrays)


def _last_view(product: Step, uses: Uses) -> int:
    """Returns its result as later steps see it, since XLA folds a transpose into the product."""
    value = product.outputs[0]
    while len(users := uses.users[value]) == 1 and users[0].name == "transpose":
        value = users[0].outputs[0]
    return value


def is_fusable(step: Step, uses: Uses) -> bool:
    return step.name in (*VIEWS, *MOVES) or is_elementwise(step, uses.graph)


def _ancestors(uses: Uses) -> dict[Step, int]:
    """Returns for each step the unfusable ones that run no later than it, as a set of bits."""
    found: dict[Step, int] = {}
    bit = 1
    for step in uses.steps:
        found[step] = 0 if is_fusable(step, uses) else (bit := bit << 1)
        for source in filter(None, map(uses.graph.producers.get, step.inputs)):
            found[step] |= found[source]
    return found
