"""Turns a product whose result is only used in slices into one product for each slice.

Each part is then written to its own array, which spares the copy that a slice costs, and two parts
that meet again can share a kernel. The slices move to an operand, which must therefore be small.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.program.padding import skip_padding
from jax_cutlass._src.program.ranges import Range, bind_with_shape, input_ranges, ranges_of
from jax_cutlass._src.program.uses import Uses

_MAX_PARTS = 8
_MAX_STEPS = 16


def slice_products(
    uses: Uses, gemms: Mapping[Step, Gemm], splicer: Splicer
) -> dict[Step, list[Step]]:
    """Splices in the parts, and returns the new products for each old one that it replaces."""
    found, taken, shapes = {}, set[Step](), set[tuple[int, ...]]()
    for product, gemm in gemms.items():
        if (
            not gemm.groups
            and (closure := _closure(product, uses))
            and taken.isdisjoint(closure[0])
        ):
            steps, slices = closure
            if parts := _slice(product, gemm, steps, slices, splicer):
                found[product] = parts
                taken.update(steps)
                shapes.update(uses.graph.avals[x].shape for x in slices if len(slices) == 1)
    skip_padding(uses, shapes, splicer)
    return found


def _closure(product: Step, uses: Uses) -> tuple[list[Step], dict[int, tuple[int, Range]]] | None:
    """Returns the steps from the product to its slices, and each slice's source and range."""
    graph, steps, slices, pending = uses.graph, {product: None}, {}, list(product.outputs)
    while pending:
        if (value := pending.pop()) in uses.outputs or len(steps) > _MAX_STEPS:
            return None
        for user in uses.users[value]:
            keeps_size = all(graph.avals[x].size == graph.avals[value].size for x in user.outputs)
            is_view = user.name == "transpose" or (
                user.name == "reshape" and not user.params["dimensions"]
            )
            if (ranges := ranges_of(user, graph)) and all(
                0 < x.stop - x.start < x.period for x in ranges
            ):
                slices.update(
                    {x: (value, own) for x, own in zip(user.outputs, ranges, strict=True)}
                )
            elif (
                compat.is_annotated(user.equation)
                or not (is_view or is_elementwise(user, graph))
                or not keeps_size
            ):
                return None
            elif user not in steps:
                steps[user] = None
                pending += user.outputs
    slices = {x: own for x, own in slices.items() if uses.users[x] or x in uses.outputs}
    return (list(steps), slices) if 0 < len(slices) <= _MAX_PARTS else None


def _slice(
    product: Step,
    gemm: Gemm,
    steps: list[Step],
    slices: Mapping[int, tuple[int, Range]],
    splicer: Splicer,
) -> list[Step] | None:
    """Splices in the parts and returns their products, unless that repeats work or copies more."""
    graph, inside = splicer.graph, set(steps)
    inputs: dict[int, None] = {}
    reached: set[Range] = set()

    def plan(value: int, part: Range | None) -> Callable[[dict[Any, Any]], Any] | None:
        """Returns a function of the inputs that computes that part of the value, if any does."""
        step, shape = graph.producers.get(value), graph.avals[value].shape
        part = part if part and shape and shape[part.axis] != 1 else None
        if step is None or not (step in inside or (part and step.name == "broadcast_in_dim")):
            inputs[value] = None
            return lambda given: part.of(given[value]) if part else given[value]
        if part is None or (sources := _sources(step, part, graph, gemm)) is None:
            return None
        reached.update([part] if step is product else [])
        makers = [plan(*source) for source in zip(step.inputs, sources, strict=True)]
        own = part.shape(shape)

        def make(given: dict[Any, Any]) -> Any:
            if (value, part) not in given:
                arrays = [maker(given) for maker in makers if maker]
                given[value, part] = bind_with_shape(step, arrays, own)
            return given[value, part]

        return make if all(makers) else None

    plan = functools.cache(plan)
    makers = {output: plan(*source) for output, source in slices.items()}
    ranges = sorted(reached)
    is_disjoint = all(a[:2] == b[:2] and a.stop <= b.start for a, b in itertools.pairwise(ranges))
    if not (all(makers.values()) and is_disjoint and ranges):
        return None
    sliced = (x for x in (gemm.lhs, *gemm.rhs) if gemm.out[ranges[0].axis] in x.labels)
    if 2 * sum(math.prod(x.shape) for x in sliced) > math.prod(gemm.shape):
        return None

    def parts(*arrays: jax.Array) -> list[jax.Array]:
        given: dict[Any, Any] = dict(zip(inputs, arrays, strict=True))
        return [maker(given).reshape(graph.avals[x].shape) for x, maker in makers.items() if maker]

    made = splicer.splice(product, parts, list(inputs), list(makers))
    return [step for step in made if step.name == product.name]


def _sources(step: Step, part: Range, graph: Graph, gemm: Gemm) -> list[Range | None] | None:
    """Returns the part of each input that a part of the step's result needs."""
    if step.name != "dot_general":
        return input_ranges(step, part, graph)
    label, operands = gemm.out[part.axis], (gemm.lhs.labels, gemm.rhs[0].labels)
    return [part._replace(axis=own.index(label)) if label in own else None for own in operands]
