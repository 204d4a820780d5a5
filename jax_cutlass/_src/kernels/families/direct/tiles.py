"""The ways in which the direct kernel's threads can share a product."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import VECTOR_BYTES, WARP
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.problem import Problem

_MAX_REGISTERS, _MAX_PRODUCTS = 80, 256  # These bound a thread's values, and its unrolled work.
_FEW_COLUMNS = 8
_USUAL_THREADS = 256  # A larger block is only for more slices.


class DirectTile(NamedTuple):
    """A thread's tile of the result, and how a block's threads share the work."""

    rows: int
    width: int
    slices: int  # So many threads share a tile, in interleaved runs of K.
    run: int  # A run has so many neighbouring terms.
    lanes: int  # So many neighbouring threads belong to one slice.
    threads: int

    @property
    def accumulators(self) -> int:
        return self.rows * self.width

    def terms(self, k: int) -> int:
        """Returns how many terms a thread adds to each accumulator."""
        return ceil_div(k, self.run * self.slices) * self.run

    def blocks(self, problem: Problem) -> int:
        tiles = problem.matrices * ceil_div(problem.m, self.rows) * problem.n // self.width
        return ceil_div(tiles, self.threads // self.slices)


class Operand(NamedTuple):
    """The layout of A's matrices, or of B's transposed."""

    matrix_stride: int
    row_stride: int
    column_stride: int
    k_major: bool
    alignment: int  # A load may take so many elements.

    @classmethod
    def of(cls, matrices: Matrices, rows: int, k: int) -> Self:
        row, column = (matrices.stride, 1) if matrices.k_major else (1, matrices.stride)
        k_major, batch = column == 1 and k > 1, sum(matrices.batch_strides)
        line, other = (k, row * (rows > 1)) if k_major else (rows, column * (k > 1))
        most = VECTOR_BYTES // ELEMENT_BYTES[matrices.dtype] if k_major or row == 1 else 1
        return cls(batch, row, column, k_major, math.gcd(most, line, other, batch))

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.matrix_stride, self.row_stride, self.column_stride

    def offset(self, matrix: int, row: int, k: int) -> int:
        return matrix * self.matrix_stride + row * self.row_stride + k * self.column_stride


class Fragment(NamedTuple):
    """What a thread loads from an operand."""

    operand: Operand
    vector: int  # A load takes so many elements.
    loads: int
    registers: int


def operands(problem: Problem) -> tuple[Operand, Operand]:
    return Operand.of(problem.a, problem.m, problem.k), Operand.of(problem.b, problem.n, problem.k)


def fragments(problem: Problem, tile: DirectTile) -> list[Fragment]:
    """Returns a thread's fragment of A and its fragment of B."""
    found, size = [], ELEMENT_BYTES[problem.a.dtype]
    for operand, rows in zip(operands(problem), (tile.rows, tile.width), strict=True):
        vector = math.gcd(operand.alignment, tile.run if operand.k_major else rows)
        loads = tile.terms(problem.k) * rows // vector
        found.append(Fragment(operand, vector, loads, loads * ceil_div(vector * size, 4)))
    return found


def tiles(problem: Problem) -> Iterator[DirectTile]:
    m, n, k, (a, b) = problem.m, problem.n, problem.k, operands(problem)
    heights = {ceil_div(m, ceil_div(m, x)) for x in (1, 2, 4, 8)}
    counts = [2**power for power in range(10) if 2**power <= k]
    aligned = math.gcd(problem.out.alignment_bytes(n), VECTOR_BYTES)
    widths = [x for x in (1, 2, 4, 8) if x * ELEMENT_BYTES[problem.out.dtype] <= aligned]
    longest = max((x.alignment for x in (a, b) if x.k_major), default=1)
    # Neighbouring lanes should read neighbouring elements of the operand that has more.
    is_across = (n > _FEW_COLUMNS and not b.k_major) or (m > _FEW_COLUMNS * n and not a.k_major)
    for rows, width, slices in itertools.product(sorted(heights), widths, counts):
        run = min(longest, 2 ** ((k // slices).bit_length() - 1))
        own = DirectTile(rows, width, slices, run, 1, slices)
        registers = own.accumulators + sum(x.registers for x in fragments(problem, own))
        if registers > _MAX_REGISTERS or own.accumulators * own.terms(k) > _MAX_PRODUCTS:
            continue
        sides = (8, WARP) if is_across and slices > 1 else (1,)
        for lanes, threads in itertools.product(sides, (64, 128, 256, 512)):
            if lanes * slices <= threads <= max(_USUAL_THREADS, lanes * slices):
                yield own._replace(lanes=lanes, threads=threads)
