"""The parameters of the schedules in tile/schedule.h."""

from jax_cutlass._src.launch.output import call_buffers, padded
from jax_cutlass._src.launch.params import Field, divisor
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div, result_tile, tile_count
from jax_cutlass._src.model.problem import Problem

_BAND_TILES = 8  # TileOrder::kBandTiles


def schedule_params(problem: Problem, plan: TiledPlan | HopperPlan) -> Field:
    m, n, (height, width) = problem.m, problem.n, result_tile(plan)
    down, across = ceil_div(m, height), ceil_div(n * problem.accumulators, width)
    table = call_buffers(problem).workspaces[0]
    if problem.ragged == "rows":
        return table, n, problem.k, divisor(_BAND_TILES * across)
    if problem.ragged == "depth":
        return table, m, n, tile_count(problem, plan), _tile_order(down, across)
    if isinstance(plan, HopperPlan) and plan.kernel.exchanged:
        m, n, down, across = n, m, across, down
    return m, n, problem.k, plan.split_depth, batch_shape(problem.batch), _tile_order(down, across)


def batch_shape(batch: tuple[int, ...]) -> Field:
    return tuple(map(divisor, padded(batch, 1)[:-1]))


def _tile_order(rows: int, columns: int) -> Field:
    return tuple(
        map(divisor, (rows * columns, _BAND_TILES * columns, rows % _BAND_TILES or _BAND_TILES))
    )
