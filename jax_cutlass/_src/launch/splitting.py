"""The kernels that run before a product in three passes, and their workspaces."""

import math

from jax_cutlass._src.launch.output import call_buffers, tensor_ref
from jax_cutlass._src.launch.params import Launch, divisor
from jax_cutlass._src.launch.schedules import batch_shape
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.model.spec import SplitSpec


def part_workspaces(problem: Problem, plan: TiledPlan | HopperPlan) -> list[int]:
    """In floats."""
    if not (problem.three_pass and isinstance(plan, HopperPlan)):
        return []
    given, split, lines = plan.split_operand(problem)
    size = math.prod(problem.own_batch(given)) * lines * split.stride
    return [size] * len(call_buffers(problem).parts)


def split_launches(problem: Problem, plan: TiledPlan | HopperPlan) -> list[Launch]:
    if not (problem.three_pass and isinstance(plan, HopperPlan)):
        return []
    kernel, buffers = SplitSpec(), call_buffers(problem)
    given, split, lines = plan.split_operand(problem)
    batch = problem.own_batch(given)
    along, across = ceil_div(split.stride, kernel.side), ceil_div(lines, kernel.side)
    sizes = (int(given.k_contiguous), lines, problem.k, split.stride)
    geometry = (divisor(along), divisor(across), batch_shape(batch))
    sources = (buffers.a,) if plan.kernel.exchanged else buffers.b
    return [
        Launch(
            kernel,
            (along * across * math.prod(batch), 1, 1),
            0,
            (tensor_ref(source, given), buffers.parts[i :: len(sources)], *sizes, *geometry),
        )
        for i, source in enumerate(sources)
    ]
