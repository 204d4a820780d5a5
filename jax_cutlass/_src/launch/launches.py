"""The grid and the parameters of each kernel in a plan. Each mirrors its header's Params."""

import math

from jax_cutlass._src.launch.groups import group_launches, group_workspaces
from jax_cutlass._src.launch.mapped import mainloop_operands, tensor_map
from jax_cutlass._src.launch.output import call_buffers, output_params, padded, tensor_ref
from jax_cutlass._src.launch.params import Field, Launch, divisor
from jax_cutlass._src.launch.schedules import batch_shape, schedule_params
from jax_cutlass._src.launch.splitting import part_workspaces, split_launches
from jax_cutlass._src.model.plan import (
    HopperPlan,
    Plan,
    TiledPlan,
    TinyPlan,
    TinyRegion,
    ceil_div,
    tile_count,
)
from jax_cutlass._src.model.problem import BATCH_AXES, Matrices, Problem, words
from jax_cutlass._src.model.spec import (
    WARP_TILE_ROWS,
    GemmSpec,
    MmaSpec,
    ReduceSpec,
)

_HOT_ELEMENTS = 2**15
# With under 256, no SM reads it twice. But the mma.sync kernel would prefetch it from every block.
_HOT_READERS = {GemmSpec: 256, MmaSpec: 32}


def workspace_floats(problem: Problem, plan: Plan) -> list[int]:
    """The size of each extra result that the call needs."""
    if isinstance(plan, TinyPlan):
        return []
    if problem.groups:
        return group_workspaces(problem, plan)
    partial = plan.splits * problem.matrices * problem.m * problem.n * words(problem.sum_dtype)
    return part_workspaces(problem, plan) + [partial] * problem.accumulators * bool(plan.reduce)


def launches(problem: Problem, plan: Plan) -> list[Launch]:
    if isinstance(plan, TinyPlan):
        return [_tiny(problem, plan)]

    def product(output: Field) -> Launch:
        return (
            _tiled(problem, plan, output)
            if isinstance(plan, TiledPlan)
            else _hopper(problem, plan, output)
        )

    if problem.groups:
        return [*group_launches(problem, plan), product(output_params(problem))]
    first = split_launches(problem, plan)
    if plan.reduce is None:
        return [*first, product(output_params(problem))]
    size = problem.m * problem.n
    strides = tuple(size * math.prod(problem.batch[:axis]) for axis in range(BATCH_AXES))
    dense = Matrices(problem.sum_dtype, problem.n, strides)
    partials = tuple(tensor_ref(workspace, dense) for workspace in call_buffers(problem).workspaces)
    return [*first, product(partials), _reduce(problem, plan.reduce, plan.splits)]


def _is_hot(problem: Problem, plan: TiledPlan, operand: Matrices, outer: int, readers: int) -> bool:
    """Whether so many blocks read so small a matrix that they should keep it in L1."""
    sharing = 1 if any(operand.batch_strides) else problem.matrices
    return (
        outer * problem.k <= _HOT_ELEMENTS and readers * sharing >= _HOT_READERS[type(plan.kernel)]
    )


def _tiled(problem: Problem, plan: TiledPlan, output: Field) -> Launch:
    rows = ceil_div(problem.m, plan.kernel.tile.rows)
    columns = ceil_div(problem.n * problem.accumulators, plan.kernel.tile.columns)
    buffers = call_buffers(problem)
    term: Field = (*buffers.extras, *problem.terms.constants) if problem.terms else ()
    params = (
        tensor_ref(buffers.a, problem.a),
        tuple(tensor_ref(b, problem.b) for b in buffers.b),
        int(_is_hot(problem, plan, problem.a, problem.m, columns)),
        int(_is_hot(problem, plan, problem.b, problem.n, rows)),
        padded(problem.batch, 1)[-1],
        schedule_params(problem, plan),
        output,
        term or bytes(1),
    )
    grid = (tile_count(problem, plan), plan.splits, 1)
    return Launch(plan.kernel, grid, plan.kernel.shared_floats, params)


def _result_maps(problem: Problem) -> Field:
    """epilogue/register_epilogue.h."""
    out, matrix = problem.out, (problem.n, problem.m)
    mappable = out.suits_tma(problem.n)
    maps = (
        tensor_map(problem, result, out, matrix, WARP_TILE_ROWS) if mappable else None
        for result in call_buffers(problem).results
    )
    # A weights' gradient, whose operands are small beside it, measured slower when evicted first.
    return tuple(maps), int(mappable), int(problem.streams and problem.ragged != "depth")


def _hopper(problem: Problem, plan: HopperPlan, output: Field) -> Launch:
    items = tile_count(problem, plan)
    params = (
        mainloop_operands(problem, plan),
        items * plan.splits,
        plan.clusters,
        divisor(items),
        schedule_params(problem, plan),
        output,
        _result_maps(problem) if plan.kernel.warp_tiles else bytes(1),
    )
    grid = (plan.clusters * plan.kernel.tile.cluster, 1, 1)
    return Launch(plan.kernel, grid, plan.kernel.shared_floats, params)


def _reduce(problem: Problem, kernel: ReduceSpec, splits: int) -> Launch:
    elements = problem.matrices * problem.m * problem.n
    params = (
        call_buffers(problem).workspaces,
        elements,
        splits,
        divisor(problem.n),
        divisor(problem.m),
        batch_shape(problem.batch),
        output_params(problem),
    )
    return Launch(kernel, (ceil_div(elements, kernel.threads), 1, 1), 0, params)


def _tiny(problem: Problem, plan: TinyPlan) -> Launch:
    def region(place: TinyRegion) -> Field:
        return place.first, divisor(place.size), place.padding

    buffers = call_buffers(problem)
    params = (
        (buffers.a, region(plan.a), int(any(problem.a.batch_strides))),
        (buffers.b[0], region(plan.b), int(any(problem.b.batch_strides))),
        region(plan.out),
        problem.matrices,
        plan.block_matrices,
        plan.lead,
        problem.m,
        problem.k,
        divisor(problem.n),
        divisor(ceil_div(problem.m, plan.kernel.cell)),
        divisor(ceil_div(problem.n, plan.kernel.cell)),
        output_params(problem),
    )
    grid = (ceil_div(problem.matrices, plan.block_matrices), 1, 1)
    return Launch(plan.kernel, grid, plan.shared_floats, params)
