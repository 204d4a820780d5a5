"""Plans batches of tiny matrices for the kernel that moves many as one run."""

from jax_cutlass._src.model.plan import TinyPlan, TinyRegion, round_up
from jax_cutlass._src.model.problem import Matrices, Problem
from jax_cutlass._src.model.spec import TinySpec


def is_dense_batch(problem: Problem) -> bool:
    """Whether each array is whole matrices one after the other, or one shared matrix."""

    def dense(matrices: Matrices, lines: int, line: int) -> bool:
        whole = lines == 1 or matrices.stride == line
        return whole and matrices.batch_strides in ((0,), (lines * line,))

    m, n, k = problem.m, problem.n, problem.k
    return (
        dense(problem.a, *((m, k) if problem.a.k_contiguous else (k, m)))
        and dense(problem.b, *((n, k) if problem.b.k_contiguous else (k, n)))
        and dense(problem.out, m, n)
    )


def tiny_plan(problem: Problem, kernel: TinySpec, block_matrices: int) -> TinyPlan:
    regions = []
    floats = 0
    for matrices, size in (
        (problem.a, problem.m * problem.k),
        (problem.b, problem.k * problem.n),
        (problem.out, problem.m * problem.n),
    ):
        # Neighbouring threads read the same element of neighbouring matrices. An odd number of
        # vectors between them spreads that over the banks.
        pitch = size + 4 if size % 8 == 0 else size
        regions.append(TinyRegion(floats, pitch))
        floats += round_up(pitch * (block_matrices if any(matrices.batch_strides) else 1), 4)
    a, b, out = regions
    return TinyPlan(kernel, block_matrices, a, b, out, floats)
