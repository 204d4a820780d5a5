"""The family for products with a small M, N or K (kernel/thin_gemm.h).

Each of its kernels is compiled for one shape. That spares it most parameters and index arithmetic,
and lets a tile be exactly as wide as a narrow matrix.
"""

from collections.abc import Iterator

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.sizes import MAX_EXTENT
from jax_cutlass._src.kernels.families.thin.caching import CACHED
from jax_cutlass._src.kernels.families.thin.plan import ThinPlan
from jax_cutlass._src.kernels.families.thin.tiles import tiles_and_splits
from jax_cutlass._src.kernels.problem import Problem

__all__ = ["ThinPlan", "is_exclusive", "plans", "why_not"]

# Fixed tiles win if every size exceeds the first of these, and the number of terms the second.
_MAX_THIN_SIZE, _MAX_SMALL_TERMS = 160, 2**30
_FEW_RESULTS = 2**17  # Under batch_invariant, fixed tiles of so many may leave SMs idle.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    """It applies a function element by element, which pays only under `batch_invariant`."""
    m, n, k, visitor, gemm = problem.m, problem.n, problem.k, problem.visitor, problem.gemm
    is_thin = min(m, n, k) <= _MAX_THIN_SIZE or problem.matrices * m * n * k <= _MAX_SMALL_TERMS
    takes = (
        problem.may_compile_sizes(gpu)
        and (gemm.batch_invariant or not visitor.is_fused)
        and not (visitor.reducers or visitor.flip)
        and problem.matrices <= MAX_EXTENT
        and (is_thin or (gemm.batch_invariant and problem.matrices * m * n <= _FEW_RESULTS))
    )
    return None if takes else "the kernel for thin matrices takes plain products of floats"


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return False


def plans(problem: Problem, gpu: Gpu) -> Iterator[ThinPlan]:
    """mma.sync rounds as wgmma does, so these plans can keep the order of kernels/invariance.py."""
    for tile, split_k in tiles_and_splits(problem, gpu):
        plan = ThinPlan(problem, gpu, tile, split_k)
        if plan.tiles <= MAX_EXTENT and gpu.fits(plan.shared_floats):
            yield plan
    for cached in CACHED:  # Only one product's tiles have much in common.
        cached.cache_clear()
