"""Split-K: blocks take parts of K and write unrounded sums, which a second kernel adds."""

from collections.abc import Iterable
from dataclasses import dataclass

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.function import FusedOutput, Output, identity
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div, round_up
from jax_cutlass._src.model.problem import Problem

# Partial sums should stay in L2 until they are added, and should not surprise anyone's memory.
_MAX_WORKSPACE_FLOATS = 2**23


@dataclass(frozen=True, kw_only=True)
class ReduceCost:
    """The part of a cost model that is the second kernel's, in cycles of one SM."""

    reduce: float
    reduce_split: float
    partial_byte: float

    def reduce_cycles(self, problem: Problem, plan: TiledPlan | HopperPlan, card: Card) -> float:
        if plan.reduce is None:
            return 0
        split_bytes = 4 * problem.words * problem.sums / card.sms
        return self.reduce + plan.splits * (self.reduce_split + self.partial_byte * split_bytes)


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
