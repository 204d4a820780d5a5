"""The family for products that are bound by latency or by memory (kernel/direct_gemm.h).

Each of its kernels is compiled for one shape, and loads its operands straight into registers.
"""

from collections.abc import Iterator

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.families.direct.plan import DirectPlan
from jax_cutlass._src.kernels.families.direct.tiles import tiles
from jax_cutlass._src.kernels.problem import Problem

__all__ = ["DirectPlan", "is_exclusive", "plans", "why_not"]

_MAX_BYTES = 2**30  # This keeps every offset within 32 bits.
_MAX_TERMS, _TERMS_PER_BYTE = 2**23, 4  # A product that waits for memory may have more terms.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    terms, size = problem.matrices * problem.m * problem.n * problem.k, sum(problem.array_bytes)
    takes = (
        problem.may_compile_sizes(gpu)
        and not (problem.visitor.is_fused or problem.gemm.batch_invariant)
        and size <= _MAX_BYTES
        and terms <= max(_MAX_TERMS, _TERMS_PER_BYTE * size)
    )
    return None if takes else "the direct kernel takes plain products with little arithmetic"


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return False


def plans(problem: Problem, gpu: Gpu) -> Iterator[DirectPlan]:
    return (DirectPlan(problem, gpu, tile) for tile in tiles(problem))
