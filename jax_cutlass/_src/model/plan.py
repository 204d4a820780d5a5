"""The planner's answer: a kernel, and how the problem is dealt out to its blocks."""

from dataclasses import dataclass

from jax_cutlass._src.model.problem import Operand, Problem
from jax_cutlass._src.model.spec import GemmSpec, HopperSpec, MmaSpec, ReduceSpec, TinySpec


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class TiledPlan:
    """With several splits, `kernel` writes float32 partial sums and `reduce` adds them."""

    kernel: GemmSpec | MmaSpec
    split_depth: int
    splits: int
    reduce: ReduceSpec | None


@dataclass(frozen=True)
class TinyRegion:
    """A block's matrices of one array in shared memory, in floats."""

    first: int
    size: int
    padding: int
    matrices: int

    @property
    def end(self) -> int:
        return self.first + round_up(self.matrices * (self.size + self.padding), 4)


@dataclass(frozen=True)
class TinyPlan:
    kernel: TinySpec
    block_matrices: int
    lead: int  # A block prefetches the operands so many matrices after its own, if there are any.
    a: TinyRegion
    b: TinyRegion
    out: TinyRegion

    @property
    def shared_floats(self) -> int:
        # A cell at the edge reads on past the last matrix.
        return max(self.b.end + round_up(self.kernel.cell, 4), self.out.end)


@dataclass(frozen=True)
class HopperPlan:
    """Splits are as in a TiledPlan."""

    kernel: HopperSpec
    split_depth: int
    splits: int
    reduce: ReduceSpec | None
    a: Operand  # As the kernel gets them, which may be repacked.
    b: Operand
    clusters: int  # That are launched. Each works through many tiles.

    def split_operand(self, problem: Problem) -> tuple[Operand, Operand, int]:
        """With three passes: the kernel's second operand, as given and as split, and its lines."""
        if self.kernel.exchanged:
            return problem.a, self.a, problem.m
        return problem.b, self.b, problem.n

    def extents(self, problem: Problem) -> tuple[int, int]:
        """The rows and columns that the kernel's tiles cover."""
        m, n = problem.m, problem.n * problem.accumulators
        return (n, m) if self.kernel.exchanged else (m, n)


Plan = TiledPlan | TinyPlan | HopperPlan


def result_tile(plan: TiledPlan | HopperPlan) -> tuple[int, int]:
    """The rows and columns of the sums that a block, or a cluster, makes at once."""
    if isinstance(plan, TiledPlan):
        return plan.kernel.tile.rows, plan.kernel.tile.columns
    tile = plan.kernel.tile
    rows = tile.rows * tile.cluster
    return (tile.columns, rows) if plan.kernel.exchanged else (rows, tile.columns)


def row_tiles(problem: Problem, height: int) -> int:
    """The most that cover the groups. Two more stretches of rows are no group's."""
    rows = problem.k if problem.ragged == "depth" else problem.m
    return min(rows, rows // height + problem.matrices + 2)


def turned_stages(problem: Problem, plan: Plan) -> int:
    """The most that kernel/group_transpose.h makes of B. Zero if the plan reads B where it is."""
    if isinstance(plan, HopperPlan) and problem.ragged == "depth" and plan.b.k_contiguous:
        return row_tiles(problem, plan.kernel.depth)
    return 0


def tile_count(problem: Problem, plan: TiledPlan | HopperPlan) -> int:
    """In one split of K, and at most."""
    rows, columns = result_tile(plan)
    across = ceil_div(problem.n * problem.accumulators, columns)
    if problem.ragged == "rows":
        return row_tiles(problem, rows) * across
    return ceil_div(problem.m, rows) * across * problem.matrices
