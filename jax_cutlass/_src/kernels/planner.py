"""Chooses the plan with the least estimated time. Nothing is timed, so the choice is repeatable."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

from jax_cutlass._src.ir.dtypes import BYTE_TYPES, DOUBLE_TYPES, PLAIN_TYPES
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.sizes import MAX_EXTENT, MAX_GROUPS
from jax_cutlass._src.kernels import cost, layout, xla_cost
from jax_cutlass._src.kernels.buffers import Argument
from jax_cutlass._src.kernels.families import (
    dequantizing,
    direct,
    fp8,
    hopper,
    mma,
    multistage,
    simt,
    thin,
    three_pass,
    tiny,
)
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem


class UnlessReduced(str):
    """A reason to use XLA that does not hold for a kernel that stores only reductions."""


class Family(Protocol):
    """What each module in families/ provides. Its plans know their cost, source and launches."""

    def why_not(self, problem: Problem, gpu: Gpu) -> str | None:
        """Returns why it cannot take the problem, or None if it can."""

    def is_exclusive(self, problem: Problem, gpu: Gpu) -> bool:
        """Returns whether the families after it must leave the problem alone."""

    def plans(self, problem: Problem, gpu: Gpu) -> Iterator[Plan]:
        """Yields its candidates for a problem that it can take."""


FAMILIES: tuple[Family, ...] = (
    multistage,
    dequantizing,
    fp8,
    three_pass,
    direct,
    thin,
    hopper,
    tiny,
    mma,
    simt,
)
# These lost to a kernel for the exact sizes on every shape that was timed.
_SMALL_TILE_FAMILIES: tuple[Family, ...] = (tiny, mma)

_TOO_LARGE = f"it has more than {MAX_EXTENT} rows, columns, values of K or tiles"
_CANNOT_REDUCE = "no kernel can run its reductions"
# A copy also takes memory, and XLA's may be slow, so it must promise a clear gain.
_COPY_MARGIN = 2.0
_COMPILE_MARGIN = 1.03  # So must a kernel that is compiled for one shape.
# Up to this K, float32 multiply-adds err no more than three passes in TF32 do.
_SHORT_K = 32
# Both estimates err by about a tenth. We take a product up to this ratio of ours to XLA's.
XLA_MARGIN = 1.04
_FEW_RESULTS = 64
_FEW_ROWS = 128  # Multiplying so many takes less time than XLA takes to expand the weights.


def choose(
    gemm: Gemm, gpu: Gpu, why_not: Callable[[Plan], str | None] = lambda _: None
) -> Plan | str:
    """Returns the best plan to which `why_not` has no objection, or the reason to use XLA.

    The leaves of `gemm` are `Argument`s, and its sizes are fixed and not zero.
    """
    if gemm.semiring and gemm.semiring.obstacle:
        return gemm.semiring.obstacle
    if gemm.groups and gemm.sizes[gemm.groups.groups] > MAX_GROUPS:
        return f"it has more than {MAX_GROUPS} groups"
    best: Plan | str = _CANNOT_REDUCE
    least = float("inf")
    for problem in layout.problems(gemm, may_use_tensor_cores(gemm, gpu)):
        copying = _copy_cycles(problem, gpu)
        margin = _COPY_MARGIN if copying else 1.0
        if least <= margin * (copying + cost.least_cycles(problem, gpu)):
            continue
        plans, reason = candidates(problem, gpu)
        best = reason if isinstance(best, str) else best
        for plan in plans:
            own = _COMPILE_MARGIN if plan.has_exact_sizes else 1.0
            if (cycles := margin * own * (copying + _own_cycles(plan))) >= least:
                continue
            if (objection := why_not(plan)) is None:
                best, least = plan, cycles
            elif isinstance(best, str):
                best = objection
    insists = gemm.kernel_required or gemm.batch_invariant
    return best if isinstance(best, str) or insists else _why_xla_is_faster(best) or best


def total_cycles(plan: Plan) -> float:
    """Returns the estimated time of a plan, with all the copies that XLA makes for it."""
    return _copy_cycles(plan.problem, plan.gpu) + _own_cycles(plan)


def _own_cycles(plan: Plan) -> float:
    """XLA merges the partial results of reducers, and top_k runs the kernel again."""
    cycles, reducers = plan.cycles(), plan.problem.visitor.reducers
    runs = 1 + sum(reducer.is_top_k for reducer in reducers)
    merges = (x.state_bytes(y) for x, y in zip(reducers, plan.slots, strict=True) if not x.indices)
    return runs * cycles + plan.copy_cycles() + sum(cost.copy_cycles(x, plan.gpu) for x in merges)


def _can_reduce(plan: Plan) -> bool:
    """top_k picks k slots, which spares nothing unless there are many more."""
    reducers = zip(plan.problem.visitor.reducers, plan.slots, strict=True)
    return plan.slot_shape is not None and all(2 * x.reduction.k <= y.count for x, y in reducers)


def candidates(problem: Problem, gpu: Gpu) -> tuple[list[Plan], str]:
    """Returns every plan that can run the problem, and the reason to give if there is none."""
    plans: list[Plan] = []
    for family in FAMILIES:
        reason = family.why_not(problem, gpu)
        is_beaten = family in _SMALL_TILE_FAMILIES and any(x.has_exact_sizes for x in plans)
        if reason is None and not is_beaten and max(problem.m, problem.n, problem.k) <= MAX_EXTENT:
            plans += family.plans(problem, gpu)
        if family.is_exclusive(problem, gpu):
            break
    if plans and problem.visitor.reducers:
        return list(filter(_can_reduce, plans)), _CANNOT_REDUCE
    if problem.visitor.flip:
        plans = [plan for plan in plans if plan.can_flip]
    return plans, reason or _TOO_LARGE


def may_use_tensor_cores(gemm: Gemm, gpu: Gpu) -> bool:
    """Returns whether its types and its precision allow them on that GPU."""
    lhs, rhs = gemm.lhs.dtype, gemm.rhs[0].dtype
    if gemm.semiring or gemm.algorithm == "F32_F32_F32":
        return False
    if gemm.algorithm == "TF32_TF32_F32_X3":  # Elsewhere it runs in float32, which is more precise.
        return gpu.has_wgmma and gemm.size(gemm.contraction.contracting) > _SHORT_K
    if lhs in DOUBLE_TYPES:
        return gpu.has_float64_mma
    if gemm.quantization or (lhs == rhs and lhs in ("float16", *BYTE_TYPES)):
        return True
    # Tensor cores multiply 16-bit values exactly, so "highest" does not rule them out for those.
    is_exact = lhs == rhs == "bfloat16"
    return gpu.capability >= 80 and (is_exact or (gemm.allows_tf32 and lhs in PLAIN_TYPES))


def _copy_cycles(problem: Problem, gpu: Gpu) -> float:
    return sum(cost.copy_cycles(size, gpu) for size in _copied_bytes(problem))


def _copied_bytes(problem: Problem) -> Iterator[int]:
    """Yields the size of each array that XLA must transpose for this view of the product."""
    *operands, out = problem.array_bytes
    for matrices, size in zip((problem.a, problem.b), operands, strict=True):
        if isinstance(first := matrices.buffers[0], Argument) and first.order:
            yield size
    if layout.copies_result(problem):
        yield out


def _why_xla_is_faster(plan: Plan) -> str | None:
    problem, gpu = plan.problem, plan.gpu
    gemm, a, b = problem.gemm, problem.a, problem.b
    if not gpu.is_timed and (reason := _why_gain_needs_tuning(plan)):
        return reason
    in_tf32 = gemm.algorithm == "TF32_TF32_F32_X3" or (gemm.allows_tf32 and a.dtype == "complex64")
    if in_tf32 and gpu.has_cp_async and a.dtype == "complex64":
        return 'its precision allows TF32, and our complex64 kernel computes at "highest"'
    if gemm.quantization or gemm.groups:
        return None
    if xla_cost.is_modelled(problem, gpu) and not gemm.from_accelerate:
        theirs = xla_cost.xla_cycles(problem, gpu) + _copy_cycles(problem, gpu)
        if total_cycles(plan) - cost.LAUNCH_GAP * len(plan.launches) > XLA_MARGIN * theirs:
            return "the cost model expects our kernels to be slower at these sizes"
    if plan.has_exact_sizes:
        return None
    # Fixed tiles suit only one product with a vector: a row times a matrix that is not K-major.
    suits_tiles = problem.m != problem.n and not (b if problem.m == 1 else a).k_major
    if problem.k == 1 or (min(problem.m, problem.n) == 1 and not suits_tiles):
        return "it is an outer product or works on vectors, where XLA is faster"
    # Tensor cores read int8 only if it is K-major.
    is_direct = problem.tensor_cores and a.k_major and b.k_major
    in_loops = gemm.semiring or ("int" in problem.accumulator_dtype and not is_direct)
    if in_loops and problem.m * problem.n <= _FEW_RESULTS:
        return "its matrices are too small for our tiles, and XLA's plain loops are faster"
    family: Family = hopper if gpu.has_wgmma else multistage
    if problem.tensor_cores and a.dtype in PLAIN_TYPES and (reason := family.why_not(problem, gpu)):
        return f"it may use tensor cores, and {reason}"
    return None


def _why_gain_needs_tuning(plan: Plan) -> str | None:
    """Returns None for the work that XLA does with far more arithmetic or memory traffic."""
    problem, gpu = plan.problem, plan.gpu
    gemm, dtype = problem.gemm, problem.a.dtype
    if gemm.groups:  # XLA multiplies each row by every group's weights.
        if problem.tensor_cores and not gpu.has_cp_async:
            return f"it may use tensor cores, and {multistage.why_not(problem, gpu)}"
        return None
    if gemm.quantization and gemm.quantization.dtype:
        if problem.matrices * problem.m <= _FEW_ROWS * math.prod(
            problem.b.own_batch(problem.batch)
        ):
            return None
        return (
            f"it has more than {_FEW_ROWS} rows, and our kernels have not been timed on {gpu.arch}"
        )
    # cuBLAS has no semirings, and no integers other than int8.
    runs_as_loops = gemm.semiring or ("int" in problem.accumulator_dtype and dtype != "int8")
    if runs_as_loops or (problem.visitor.reducers and not problem.out.buffers):
        return None
    return UnlessReduced(
        f"cuBLAS is tuned for {gpu.arch}, and our kernels have not been timed on it"
    )
