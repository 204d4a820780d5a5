"""The grid and the parameters of each kernel in a plan. Each mirrors its header's Params."""

import math
from dataclasses import dataclass

from jax_cutlass._src.launch.output import call_buffers, output_params, padded, tensor_ref
from jax_cutlass._src.launch.params import Field, divisor
from jax_cutlass._src.model.plan import Plan, TiledPlan, TinyPlan, TinyRegion, ceil_div
from jax_cutlass._src.model.problem import BATCH_AXES, Matrices, Problem
from jax_cutlass._src.model.spec import KernelSpec, ReduceSpec

_BAND_TILES = 8  # SimtGemm::kBandTiles

_HOT_ELEMENTS = 2**15
_HOT_READERS = 256  # Fewer, and no SM reads it twice.


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    grid: tuple[int, int, int]
    shared_floats: int
    params: Field


def workspace_floats(problem: Problem, plan: Plan) -> list[int]:
    """The size of each extra result that the call needs."""
    if isinstance(plan, TiledPlan) and plan.reduce:
        return [plan.splits * problem.matrices * problem.m * problem.n] * problem.accumulators
    return []


def launches(problem: Problem, plan: Plan) -> list[Launch]:
    if isinstance(plan, TinyPlan):
        return [_tiny(problem, plan)]
    if plan.reduce is None:
        return [_tiled(problem, plan, output_params(problem))]
    size = problem.m * problem.n
    strides = tuple(size * math.prod(problem.batch[:axis]) for axis in range(BATCH_AXES))
    dense = Matrices("float32", problem.n, strides)
    partials = tuple(tensor_ref(workspace, dense) for workspace in call_buffers(problem).workspaces)
    return [_tiled(problem, plan, partials), _reduce(problem, plan.reduce, plan.splits)]


def _batch_shape(problem: Problem) -> Field:
    return tuple(map(divisor, padded(problem.batch, 1)[:-1]))


def _is_hot(problem: Problem, operand: Matrices, outer: int, readers: int) -> bool:
    """Whether so many blocks read so small a matrix that they should keep it in L1."""
    sharing = 1 if any(operand.batch_strides) else problem.matrices
    return outer * problem.k <= _HOT_ELEMENTS and readers * sharing >= _HOT_READERS


def _tiled(problem: Problem, plan: TiledPlan, output: Field) -> Launch:
    rows = ceil_div(problem.m, plan.kernel.tile.rows)
    columns = ceil_div(problem.n * problem.accumulators, plan.kernel.tile.columns)
    buffers = call_buffers(problem)
    params = (
        tensor_ref(buffers.a, problem.a),
        tuple(tensor_ref(b, problem.b) for b in buffers.b),
        problem.m,
        problem.n,
        problem.k,
        int(_is_hot(problem, problem.a, problem.m, columns)),
        int(_is_hot(problem, problem.b, problem.n, rows)),
        plan.split_depth,
        padded(problem.batch, 1)[-1],
        _batch_shape(problem),
        divisor(rows * columns),
        divisor(_BAND_TILES * columns),
        divisor(rows % _BAND_TILES or _BAND_TILES),
        output,
    )
    grid = (rows * columns * problem.matrices, plan.splits, 1)
    return Launch(plan.kernel, grid, plan.kernel.shared_floats, params)


def _reduce(problem: Problem, kernel: ReduceSpec, splits: int) -> Launch:
    elements = problem.matrices * problem.m * problem.n
    params = (
        call_buffers(problem).workspaces,
        elements,
        splits,
        divisor(problem.n),
        divisor(problem.m),
        _batch_shape(problem),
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
        problem.m,
        problem.k,
        divisor(problem.n),
        divisor(ceil_div(problem.m, plan.kernel.cell)),
        divisor(ceil_div(problem.n, plan.kernel.cell)),
        output_params(problem),
    )
    grid = (ceil_div(problem.matrices, plan.block_matrices), 1, 1)
    return Launch(plan.kernel, grid, plan.shared_floats, params)
