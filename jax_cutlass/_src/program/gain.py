"""Estimates how many cycles a fusion saves over XLA's own code for the same steps.

XLA's product is taken to be as fast as our best plain kernel, except where it is known to differ.
What a fusion saves is the pass over memory that XLA would make after it.
"""

import math
from dataclasses import replace

import jax

from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.fusion.views import why_copied
from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import cost, planner
from jax_cutlass._src.kernels.families.simt import SimtPlan
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.lowering.routing import Setting, route
from jax_cutlass._src.program.fusing import Fusion
from jax_cutlass._src.program.memory import is_stored_for_kernel, takes_more_memory
from jax_cutlass._src.program.products import PRODUCTS, View
from jax_cutlass._src.program.uses import Uses, is_for_stack

_MARGIN = 0.97  # The estimates are no better than this.
# Where no result must be stored, XLA may fuse the steps into their users, and saves about half.
_UNSTORED_SHARE = 0.5
# XLA's small products start sooner than ours, so a saved launch counts for no more than this share.
_LAUNCH_SHARE = 1 / 16
_THIN_SLOWDOWN = 0.7  # With a short K or small matrices, XLA may need only this share of our time.
# With fewer rows or columns, reading the other operand takes longer than multiplying. XLA then
# gains by computing that operand inside its product.
_MEMORY_BOUND_EXTENT = 512
# Beside its kernels, a loss without a pass over its logits takes so many more launches, and so many
# more passes over the activations.
_LOSS_LAUNCHES, _LOSS_PASSES = 8, 7
# Where the estimates are not fitted to the GPU, never storing so large a product is gain enough.
_LARGE_PRODUCT_BYTES = 2**30
_TOP_K_CYCLES = 1.0  # XLA's top_k takes at least this long for each value.


def gain(
    fusion: Fusion, plan: Plan, uses: Uses, setting: Setting, *, is_loop: bool, is_part: bool
) -> float:
    """Returns the cycles that are saved, which are negative for a loss.

    The product may be in the body of a loop, and it may be a part of one that was sliced.
    """
    region, graph, gpu, problem = fusion.region, uses.graph, plan.gpu, plan.problem
    is_ours = region.products[0].name not in PRODUCTS  # Without the fusion, it has a plain kernel.
    if isinstance(plan, SimtPlan) and problem.tensor_cores and not (problem.ragged or is_ours):
        return -math.inf  # XLA has tensor cores for so thin a product, and fuses its epilogue too.
    routed = (route(replace(x, kernel_required=True), setting) for x in region.gemm.products())
    plain = [x for x in routed if isinstance(x, Plan)]
    theirs = sum(
        planner.total_cycles(x) if is_ours else x.cycles() * _slowdown(x.problem) for x in plain
    )
    size = math.prod(fusion.gemm.shape)

    def nbytes(value: int) -> int:
        return int(graph.avals[value].size * graph.avals[value].dtype.itemsize)

    accumulators = region.accumulators
    made = [value for value in fusion.results if value not in accumulators]
    read = [x.value for x in jax.tree.leaves(fusion.gemm.epilogue) if math.prod(x.shape) == size]
    launch = min(cost.CudaCoreCosts.launch, _LAUNCH_SHARE * theirs)
    saved = launch + cost.memory_cycles(sum(map(nbytes, (*accumulators, *read, *made))), gpu)
    if uses.stored.isdisjoint(made):
        saved *= _UNSTORED_SHARE if made and (read or len(accumulators) > 1) else 0
    saved += _reduction_cycles(fusion, uses, gpu) - shared_pass(fusion, uses, gpu)
    if is_part:  # XLA launches the whole product once, and copies each slice that is stored.
        theirs -= cost.CudaCoreCosts.launch
        saved += sum(cost.copy_cycles(nbytes(x), gpu) for x in accumulators if x in uses.stored)
    # XLA concatenates anew for each of its products, where kernels share one copy.
    for value in (value for step in region.products for value in step.inputs):
        if (source := graph.producers.get(uses.viewed(value))) and source.name == "concatenate":
            share = 1 - 1 / len(uses.readers[source.outputs[0]])
            saved += share * cost.memory_cycles(2 * nbytes(value), gpu)

    # XLA updates a loop's carry or a donated array in place, but a kernel's result would take
    # more memory and a copy. What a weight gradient updates is most likely donated, and neither of
    # its operands is K-major.
    in_place = is_loop or not (problem.a.k_major or problem.b.k_major)
    updated = {graph.avals[x].dtype for x in read if in_place and x < len(graph.jaxpr.invars)}
    carried = (x for x in made if x in uses.outputs and not is_for_stack(graph.producers[x]))
    if any(graph.avals[value].dtype in updated for value in carried):
        return -math.inf
    extra = [x for x in read if is_stored_for_kernel(x, fusion, uses)]
    if not fusion.gemm.kernel_required and takes_more_memory(fusion, extra, uses):
        return -math.inf
    copied = extra + ([] if is_ours else _operands_that_xla_computes(fusion.gemm, problem, uses))
    lost = sum(cost.copy_cycles(nbytes(value), gpu) for value in copied)
    cycles = _MARGIN * theirs + saved - lost - planner.total_cycles(plan)
    spared = 0 if fusion.results else sum(map(nbytes, accumulators))
    return max(cycles, 1) if spared >= _LARGE_PRODUCT_BYTES and not gpu.is_timed else cycles


def loss_gain(fusion: Fusion, plan: Plan, uses: Uses, setting: Setting) -> float:
    """Returns the cycles saved by the plan that stores a loss's exponentials. See losses.py."""
    problem, gpu = plan.problem, plan.gpu
    small = problem.array_bytes[0]
    extra = _LOSS_LAUNCHES * cost.CudaCoreCosts.launch + cost.memory_cycles(
        _LOSS_PASSES * small, gpu
    )
    saved = cost.memory_cycles(2 * problem.array_bytes[2], gpu)
    return gain(fusion, plan, uses, setting, is_loop=False, is_part=False) + saved - extra


def shared_pass(fusion: Fusion, uses: Uses, gpu: Gpu) -> float:
    """Returns the time of the reductions that XLA has for free in its own elementwise pass.

    After a kernel that only writes that pass's results, they take a pass of their own.
    """
    made = set(fusion.results) - set(fusion.region.accumulators)
    is_shared = any(x.reduction.kind != "top_k" and not x.path for x in fusion.reductions)
    return _pass_cycles(fusion, uses, gpu) if is_shared and made & uses.stored else 0


def _reduction_cycles(fusion: Fusion, uses: Uses, gpu: Gpu) -> float:
    """Returns XLA's time for the reductions. Those that need no other's result share a pass."""
    reductions = [x for x in fusion.reductions if not x.is_optional]
    passes = len({bool(x.path) for x in reductions if x.reduction.kind != "top_k"})
    sorted_values = math.prod(fusion.gemm.shape) * sum(bool(x.reduction.k) for x in reductions)
    return passes * _pass_cycles(fusion, uses, gpu) + _TOP_K_CYCLES * sorted_values / gpu.sms


def _pass_cycles(fusion: Fusion, uses: Uses, gpu: Gpu) -> float:
    """Returns the time of reading the product once."""
    avals = (uses.graph.avals[value] for value in fusion.region.accumulators)
    size = sum(aval.size * aval.dtype.itemsize for aval in avals)
    return cost.CudaCoreCosts.launch + cost.memory_cycles(size, gpu)


def _slowdown(problem: Problem) -> float:
    """Returns a low estimate of XLA's time over ours, from docs/performance.md."""
    a, b = problem.a, problem.b
    if problem.ragged:  # It multiplies each row by the weights of every group.
        return max(1, problem.matrices / 2)
    if not problem.tensor_cores:
        return 4 if "int" in a.dtype else 1
    if min(problem.k, max(problem.m, problem.n)) < _MEMORY_BOUND_EXTENT:
        return _THIN_SLOWDOWN
    lines = (a.alignment(a.stride), b.alignment(b.stride), problem.out.alignment(problem.n))
    is_large = min(problem.m, problem.n) >= _MEMORY_BOUND_EXTENT
    return 2 if a.dtype in NARROW_TYPES and is_large and any(x % 2 for x in lines) else 1


def _operands_that_xla_computes(gemm: Gemm, problem: Problem, uses: Uses) -> list[int]:
    """Returns the large operands of a memory-bound product that only a kernel needs in memory."""
    if problem.ragged or min(problem.m, problem.n) >= _MEMORY_BOUND_EXTENT:
        return []
    graph, views = uses.graph, list[View](x.data for x in (gemm.lhs, *gemm.rhs))
    large = (x.value for x in views if math.prod(x.shape) > math.prod(gemm.shape))
    steps = ((x, graph.producers.get(x)) for x in large if x not in uses.written)
    return [
        x for x, step in steps if step and (is_elementwise(step, graph) or why_copied(graph, x))
    ]
