"""The kernels that run before a ragged product, and their workspaces."""

from jax_cutlass._src.launch.output import call_buffers
from jax_cutlass._src.launch.params import Launch, Offset, divisor
from jax_cutlass._src.model.plan import (
    HopperPlan,
    TiledPlan,
    ceil_div,
    result_tile,
    row_tiles,
    turned_stages,
)
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.model.spec import TableSpec, TransposeSpec

_ENTRY_WORDS = 4  # GroupRows in tile/schedule.h.


def group_workspaces(problem: Problem, plan: TiledPlan | HopperPlan) -> list[int]:
    """In floats: the table, and any turned stages."""
    if problem.ragged == "rows":
        return [_ENTRY_WORDS * row_tiles(problem, result_tile(plan)[0])]
    stages = turned_stages(problem, plan)
    table = _ENTRY_WORDS * (problem.matrices + stages)
    return [table, stages * problem.n * TransposeSpec.depth] if stages else [table]


def group_launches(problem: Problem, plan: TiledPlan | HopperPlan) -> list[Launch]:
    assert problem.groups is not None
    buffers, groups, stages = call_buffers(problem), problem.matrices, turned_stages(problem, plan)
    by_rows, (table, turned), turn = problem.ragged == "rows", buffers.workspaces, TransposeSpec()
    listing = (
        buffers.extras[0],
        table,
        groups.to_bytes(2, "little"),
        int(problem.groups.has_lead),
        problem.m if by_rows else problem.k,
        0 if by_rows else groups,
        int(by_rows or stages > 0),
        divisor(result_tile(plan)[0] if by_rows else turn.depth),
    )
    launches = [Launch(TableSpec(), (1, 1, 1), 3 * (groups + 2), listing)]
    if stages:
        across, stride = ceil_div(problem.n, turn.threads), Offset(problem.b.stride)
        turning = (table, buffers.b[0], turned, stride, groups, problem.n, divisor(across))
        launches.append(Launch(turn, (stages * across, 1, 1), 0, turning))
    return launches
