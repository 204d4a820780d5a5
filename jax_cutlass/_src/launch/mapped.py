"""The Operands of Hopper's mainloops, with their tensor maps."""

from dataclasses import replace

from jax_cutlass._src.launch.output import call_buffers, padded, tensor_ref
from jax_cutlass._src.launch.params import Field, Pointer, TensorMap, divisor
from jax_cutlass._src.model.packing import WHOLE, block_count
from jax_cutlass._src.model.plan import HopperPlan, ceil_div, round_up, row_tiles
from jax_cutlass._src.model.problem import (
    ELEMENT_BYTES,
    MAX_EXTENT,
    TMA_BYTES,
    Matrices,
    Operand,
    Problem,
)
from jax_cutlass._src.model.spec import LINE_BYTES, DequantizingSpec

# The driver's numbers for types that move as bits, by their size. float32 is rounded to tf32.
_MAPPED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_TF32 = 11
_SWIZZLE_128 = 3
_PLAIN_ELEMENT_BYTES = 8  # MappedBytes::kElementBytes


def mainloop_operands(problem: Problem, plan: HopperPlan) -> Field:
    if isinstance(plan.kernel, DequantizingSpec):
        return _dequantizing(problem, plan.a, plan.kernel)
    tile, depth, buffers = plan.kernel.tile, plan.kernel.depth, call_buffers(problem)
    sides: list[tuple[Operand, int, tuple[Pointer, ...]]]
    sides = [(plan.a, problem.m, (buffers.a,)), (plan.b, problem.n, buffers.b)]
    (a, m, (a_data,)), (b, n, b_data) = sides[::-1] if plan.kernel.exchanged else sides
    if problem.three_pass:
        a, b, b_data = replace(a, dtype="uint32"), replace(b, dtype="uint32"), buffers.parts
    a_rows = min(tile.rows, m) if a.k_contiguous else tile.rows
    b_lines = (tile.columns // problem.accumulators if b.k_contiguous else depth) // tile.cluster
    operands = (
        _mapped(problem, a_data, a, m, a_rows if a.k_contiguous else depth),
        *(
            _packed_bytes(problem, data, b_lines)
            if problem.quantization
            else _mapped(problem, data, b, n, b_lines)
            for data in b_data
        ),
        (a_rows + plan.kernel.b_lines) * LINE_BYTES,
    )
    return (operands, _block_scales(problem)) if plan.kernel.mainloop == "Promoting" else operands


def tensor_map(
    problem: Problem, data: Pointer, matrices: Matrices, matrix: tuple[int, int], lines: int
) -> TensorMap:
    """For swizzled boxes. An axis along which the matrix is shared has extent 1."""
    steps = padded(matrices.batch_strides, 0)[:-1]
    batch = (
        size if step else 1 for size, step in zip(padded(problem.batch, 1), steps, strict=False)
    )
    size = ELEMENT_BYTES[matrices.dtype]
    strides = tuple(size * step or 16 for step in (matrices.stride, *steps))
    box = (LINE_BYTES // size, lines, 1, 1, 1)
    element = _TF32 if matrices.dtype == "float32" else _MAPPED_TYPES[size]
    return TensorMap(data.buffer, element, _SWIZZLE_128, box, (*matrix, *batch), strides)


def _mapped(problem: Problem, data: Pointer, operand: Operand, outer: int, lines: int) -> Field:
    """mainloop/mapped_operand.h."""
    matrix = (problem.k, outer) if operand.k_contiguous else (outer, problem.k)
    depth = LINE_BYTES // ELEMENT_BYTES[operand.dtype]
    if problem.ragged == "depth" and operand.k_contiguous:
        matrix, data = (depth, outer), call_buffers(problem).workspaces[1]
        problem = replace(problem, batch=(row_tiles(problem, depth),))
    elif problem.ragged == "depth":  # As the windows of mainloop/warpgroup_mainloop.h.
        matrix = (outer, depth)
        problem = replace(problem, batch=(problem.k,))
        operand = replace(operand, batch_strides=(operand.stride,))
    return tensor_map(problem, data, operand, matrix, lines), tensor_ref(data, operand), matrix, 0


def _packed_bytes(problem: Problem, data: Pointer, lines: int) -> Field:
    """The same for quantised weights."""
    matrix = (LINE_BYTES, ceil_div(problem.k, LINE_BYTES) * problem.n)
    mapping = tensor_map(problem, data, problem.b, matrix, lines)
    return mapping, tensor_ref(data, problem.b), matrix, problem.n


def _beside_weights(problem: Problem, dtype: str, line: int, lines: int) -> Matrices:
    """An array with such a matrix for each matrix of packed weights."""
    size = round_up(problem.k, problem.b.stride) * problem.n
    steps = (stride // size * line * lines for stride in problem.b.batch_strides)
    return Matrices(dtype, line, tuple(steps))


def _unswizzled(
    problem: Problem, data: Pointer, matrix: tuple[int, int], box: tuple[int, int]
) -> Field:
    """mainloop/mapped_bytes.h, for an array beside the weights. Lines count bytes."""
    pitch, lines = round_up(matrix[0], TMA_BYTES), matrix[1]
    matrices = _beside_weights(problem, "int8", pitch, lines)
    mapping = replace(
        tensor_map(problem, data, matrices, (pitch // _PLAIN_ELEMENT_BYTES, lines), box[1]),
        element_type=_MAPPED_TYPES[_PLAIN_ELEMENT_BYTES],
        swizzle=0,
        box=(box[0] // _PLAIN_ELEMENT_BYTES, box[1], 1, 1, 1),
    )
    return mapping, tensor_ref(data, matrices), (pitch, lines)


def _block_divisor(block: int) -> Field:
    return divisor(MAX_EXTENT if block == WHOLE else block)


def _dequantizing(problem: Problem, a: Operand, kernel: DequantizingSpec) -> Field:
    """mainloop/dequantizing_mainloop.h. The scales have an entry for each column."""
    assert problem.quantization is not None
    tile, buffers, packing = kernel.tile, call_buffers(problem), problem.quantization.packing
    n, width, block = problem.n, tile.rows // kernel.parts, packing.block[0]
    rows = tile.columns if tile.cluster > 1 else min(tile.columns, problem.m)

    def codes(data: Pointer) -> Field:
        if packing.codes != "int4":
            return _packed_bytes(problem, data, width)
        box = (16 * width, kernel.depth // packing.run)
        return _unswizzled(problem, data, (16 * n, ceil_div(problem.k, packing.run)), box)

    def side(data: Pointer, size: int) -> Field:
        matrix = (size * n, block_count(problem.k, block))
        return _unswizzled(
            problem, data, matrix, (size * width, kernel.depth // kernel.block_depth)
        )

    sizes = (ELEMENT_BYTES[kernel.scales], *[1] * kernel.zero_points) * kernel.parts
    return (
        _mapped(problem, buffers.a, a, problem.m, rows // tile.cluster),
        *map(codes, buffers.b),
        *map(side, buffers.extras, sizes),
        _block_divisor(block),
        2 * rows * kernel.depth + kernel.code_bytes + kernel.parts * sum(kernel.scale_bytes),
    )


def _block_scales(problem: Problem) -> Field:
    """mainloop/promoting_mainloop.h."""
    quantization, k = problem.quantization, problem.k
    if quantization is None or not quantization.lhs_block:
        unset = (tensor_ref(Pointer(0), problem.a), divisor(1), divisor(1))
        return (unset,) * (1 + problem.accumulators)
    of_lhs, *of_weights = call_buffers(problem).extras
    depth, (down, across) = quantization.lhs_block, quantization.packing.block
    stride, *steps = (
        step // k * block_count(k, depth) for step in (problem.a.stride, *problem.a.batch_strides)
    )
    lhs = tensor_ref(of_lhs, Matrices("float32", stride, tuple(steps)))
    matrices = _beside_weights(
        problem, "float32", block_count(problem.n, across), block_count(k, down)
    )
    blocks = (_block_divisor(down), _block_divisor(across))
    weights = ((tensor_ref(data, matrices), *blocks) for data in of_weights)
    return (lhs, _block_divisor(depth), divisor(1)), *weights
