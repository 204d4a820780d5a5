"""How kernels address packed weights, and the scales beside them."""

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.ir.sizes import MAX_EXTENT, ceil_div, round_up
from jax_cutlass._src.kernels import tma
from jax_cutlass._src.kernels.buffers import Buffer
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, divisor
from jax_cutlass._src.kernels.problem import Problem


def shape(problem: Problem) -> tuple[int, int]:
    """Returns the rows and the columns of a matrix of codes. Its runs lie along the rows."""
    return (problem.k, problem.n) if problem.b.k_major else (problem.n, problem.k)


def is_too_large(problem: Problem) -> bool:
    """Returns whether the packed weights have more lines, or longer ones, than kernels count."""
    rows, columns = shape(problem)
    return max(16, ceil_div(rows, tma.LINE_BYTES)) * columns > MAX_EXTENT


def byte_codes(problem: Problem, lines: int) -> list[Struct]:
    """Returns a `TmaOperand` for each weight's 8-bit codes, which are one tall matrix of runs."""
    rows, columns = shape(problem)
    extent = (tma.LINE_BYTES, ceil_div(rows, tma.LINE_BYTES) * columns)
    return tma.operands(problem.b, problem.batch, extent, lines, stage_lines=columns)


def beside_weights(
    problem: Problem, buffers: tuple[Buffer, ...], dtype: str, line: int, lines: int
) -> Matrices:
    """Returns arrays that have a matrix of that size for each matrix of packed weights."""
    rows, columns = shape(problem)
    size = round_up(rows, problem.b.stride) * columns
    steps = (stride // size * line * lines for stride in problem.b.batch_strides)
    return Matrices(buffers, dtype, line, tuple(steps))


def block_divisor(block: int) -> Struct:
    """Returns the `Divisor` that finds an index's block of scales."""
    return divisor(MAX_EXTENT if block == WHOLE else block)
