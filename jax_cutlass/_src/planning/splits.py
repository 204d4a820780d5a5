"""Split-K: blocks take parts of K and write unrounded sums, which a second kernel adds."""

from collections.abc import Iterable

from jax_cutlass._src.model.function import FusedOutput, Output, identity
from jax_cutlass._src.model.plan import ceil_div, round_up
from jax_cutlass._src.model.problem import Problem

# Partial sums should stay in L2 until they are added, and should not surprise anyone's memory.
_MAX_WORKSPACE_FLOATS = 2**23


def partial_sums(problem: Problem) -> Output:
    dtype = problem.sum_dtype
    return FusedOutput(identity(2, dtype), ()) if problem.accumulators == 2 else dtype


def split_depths(problem: Problem, counts: Iterable[int], tile_depth: int) -> list[int]:
    """The depths that come nearest to these numbers of splits."""
    allowed = {
        min(count, _MAX_WORKSPACE_FLOATS // (problem.sums * problem.words)) for count in counts
    }
    depths = {round_up(ceil_div(problem.k, count), tile_depth) for count in allowed if count > 1}
    return sorted((depth for depth in depths if depth < problem.k), reverse=True)
