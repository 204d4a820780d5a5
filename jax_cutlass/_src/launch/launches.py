"""The grid and the parameters of each kernel in a plan. Each mirrors its header's Params."""

import math
from dataclasses import dataclass

from jax_cutlass._src.launch.params import Field, Offset, Pointer, divisor
from jax_cutlass._src.model.plan import Plan, TiledPlan, TinyPlan, TinyRegion, ceil_div
from jax_cutlass._src.model.problem import BATCH_AXES, Matrices, Problem
from jax_cutlass._src.model.spec import KernelSpec, ReduceSpec

# The call's buffers: its operands, then its results.
_A, _B, _OUT, _WORKSPACE = map(Pointer, range(4))

_BAND_TILES = 8  # SimtGemm::kBandTiles

_HOT_ELEMENTS = 2**15
_HOT_READERS = 256  # Fewer, and no SM reads it twice.


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    grid: tuple[int, int, int]
    shared_floats: int
    params: Field


def workspace_floats(problem: Problem, plan: Plan) -> int:
    if isinstance(plan, TiledPlan) and plan.reduce:
        return plan.splits * problem.matrices * problem.m * problem.n
    return 0


def launches(problem: Problem, plan: Plan) -> list[Launch]:
    if isinstance(plan, TinyPlan):
        return [_tiny(problem, plan)]
    if plan.reduce is None:
        return [_tiled(problem, plan, _tensor_ref(_OUT, problem.out))]
    size = problem.m * problem.n
    strides = tuple(size * math.prod(problem.batch[:axis]) for axis in range(BATCH_AXES))
    partials = _tensor_ref(_WORKSPACE, Matrices("float32", problem.n, strides))
    return [_tiled(problem, plan, partials), _reduce(problem, plan.reduce, plan.splits)]


def _padded(values: tuple[int, ...], fill: int) -> tuple[int, ...]:
    return values + (fill,) * (BATCH_AXES - len(values))


def _tensor_ref(data: Pointer, matrices: Matrices) -> Field:
    return data, Offset(matrices.stride), tuple(map(Offset, _padded(matrices.batch_strides, 0)))


def _batch_shape(problem: Problem) -> Field:
    return tuple(map(divisor, _padded(problem.batch, 1)[:-1]))


def _is_hot(problem: Problem, operand: Matrices, outer: int, readers: int) -> bool:
    """Whether so many blocks read so small a matrix that they should keep it in L1."""
    sharing = 1 if any(operand.batch_strides) else problem.matrices
    return outer * problem.k <= _HOT_ELEMENTS and readers * sharing >= _HOT_READERS


def _tiled(problem: Problem, plan: TiledPlan, output: Field) -> Launch:
    rows = ceil_div(problem.m, plan.kernel.tile.rows)
    columns = ceil_div(problem.n, plan.kernel.tile.columns)
    params = (
        _tensor_ref(_A, problem.a),
        _tensor_ref(_B, problem.b),
        problem.m,
        problem.n,
        problem.k,
        int(_is_hot(problem, problem.a, problem.m, columns)),
        int(_is_hot(problem, problem.b, problem.n, rows)),
        plan.split_depth,
        _padded(problem.batch, 1)[-1],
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
        _WORKSPACE,
        elements,
        splits,
        divisor(problem.n),
        divisor(problem.m),
        _batch_shape(problem),
        _tensor_ref(_OUT, problem.out),
    )
    return Launch(kernel, (ceil_div(elements, kernel.threads), 1, 1), 0, params)


def _tiny(problem: Problem, plan: TinyPlan) -> Launch:
    def region(place: TinyRegion) -> Field:
        return place.first, divisor(place.size), place.padding

    params = (
        (_A, region(plan.a), int(any(problem.a.batch_strides))),
        (_B, region(plan.b), int(any(problem.b.batch_strides))),
        region(plan.out),
        problem.matrices,
        plan.block_matrices,
        problem.m,
        problem.k,
        divisor(problem.n),
        divisor(ceil_div(problem.m, plan.kernel.cell)),
        divisor(ceil_div(problem.n, plan.kernel.cell)),
        _tensor_ref(_OUT, problem.out),
    )
    grid = (ceil_div(problem.matrices, plan.block_matrices), 1, 1)
    return Launch(plan.kernel, grid, plan.shared_floats, params)
