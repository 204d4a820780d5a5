"""Plans batches of tiny matrices for the kernel that moves many as one run."""

import itertools
from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.function import Output
from jax_cutlass._src.model.plan import TinyPlan, TinyRegion, ceil_div
from jax_cutlass._src.model.problem import ELEMENT_BYTES, MAX_EXTENT, Matrices, Problem
from jax_cutlass._src.model.spec import TinySpec

_CELLS = (3, 4, 5)
# How far ahead a prefetch helps, for each SM: in blocks, and in bytes of their operands. The larger
# number of bytes is for blocks that leave memory idle for longer.
_USEFUL_LEAD, _MOST_LEAD = 2, 4
_LEAD_BYTES, _IDLE_LEAD_BYTES = 56 * 1024, 84 * 1024
_IDLE_USES = 10  # Multiply-adds for each element of one product's operands.


def tiny_plans(problem: Problem, card: Card) -> Iterator[TinyPlan]:
    if not _is_dense_batch(problem) or problem.accumulators > 1 or problem.matrices > MAX_EXTENT:
        return
    a, b = problem.a, problem.b
    for cell in _CELLS:
        kernel = _kernel(
            cell, card, (a.dtype, b.dtype, problem.output), (a.k_contiguous, b.k_contiguous)
        )
        most = kernel.threads // (ceil_div(problem.m, cell) * ceil_div(problem.n, cell))
        # Four matrices of any size are whole vectors, which keeps every block's run aligned.
        counts = {count // 4 * 4 or count for count in (most, most // 2, most // 4, most // 16)}
        for count in sorted(counts - {0}):
            yield _plan(problem, kernel, count, _lead(problem, count, card))


def tiny_kernels(dtype: str, card: Card) -> list[TinySpec]:
    layouts = itertools.product((True, False), (True, False))
    return [_kernel(cell, card, (dtype,) * 3, layout) for layout in layouts for cell in _CELLS]


def _kernel(
    cell: int, card: Card, dtypes: tuple[str, str, Output], layouts: tuple[bool, bool]
) -> TinySpec:
    # Older cards' instructions need more registers for the largest cell.
    min_blocks = 4 if card.capability >= 90 or cell < max(_CELLS) else 3
    return TinySpec(*dtypes, *layouts, cell, min_blocks)


def _is_dense_batch(problem: Problem) -> bool:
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


def _lead(problem: Problem, block_matrices: int, card: Card) -> int:
    """In matrices. A lead of the whole batch prefetches nothing."""
    m, n, a, b = problem.m, problem.n, problem.a, problem.b
    block_bytes = sum(
        block_matrices * lines * problem.k * ELEMENT_BYTES[operand.dtype]
        for operand, lines in ((a, m), (b, n))
        if any(operand.batch_strides)
    )
    converts = {a.dtype, b.dtype} != {"float32"}  # So it loads through registers, in turns.
    idles = converts or m * n >= _IDLE_USES * (m + n)
    blocks = min(_MOST_LEAD, (_IDLE_LEAD_BYTES if idles else _LEAD_BYTES) // max(block_bytes, 1))
    return blocks * card.sms * block_matrices if blocks >= _USEFUL_LEAD else problem.matrices


def _plan(problem: Problem, kernel: TinySpec, block_matrices: int, lead: int) -> TinyPlan:
    def region(first: int, matrices: Matrices, size: int) -> TinyRegion:
        # Neighbouring threads read the same element of neighbouring matrices. An odd number of
        # vectors between them spreads that over the banks.
        padding = 4 if size % 8 == 0 else 0
        return TinyRegion(
            first, size, padding, block_matrices if any(matrices.batch_strides) else 1
        )

    a = region(0, problem.a, problem.m * problem.k)
    b = region(a.end, problem.b, problem.k * problem.n)
    out = region(0, problem.out, problem.m * problem.n)
    return TinyPlan(kernel, block_matrices, lead, a, b, out)
