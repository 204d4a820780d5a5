"""A `Gemm` viewed as a batch of matrix products, which is how kernels address its arrays."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.dtypes import PLAIN_TYPES, registers
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.matrices import Matrices, RowIndex
from jax_cutlass._src.kernels.reducer import Coordinates
from jax_cutlass._src.kernels.visitor import Visitor

_L2_BYTES = 50 * 2**20  # An H100 has this much.


@dataclass(frozen=True)
class Problem:
    """out[m, n] = sum over k of a[m, k] * b[k, n], for each index of `batch`, innermost first."""

    gemm: Gemm  # Its leaves are the call's arguments.
    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    a: Matrices
    b: Matrices
    out: Matrices  # Its dtype is the accumulators' unless the visitor only stores 16-bit values.
    out_order: Labels  # The kernel writes the results' axes in this order, from major to minor.
    coordinates: Coordinates
    contracting: Labels  # These lie along K, with the innermost first.
    visitor: Visitor
    tensor_cores: bool  # Whether its types and its precision allow them.
    swapped: bool = False  # Whether A is the right operand.
    # The one batch axis of a ragged problem is its groups. Each has a range of M or of K.
    ragged: Literal["m", "k"] | None = None

    @property
    def accumulators(self) -> int:
        return len(self.gemm.rhs)

    @property
    def accumulator_dtype(self) -> str:
        return self.visitor.accumulator_dtype

    @property
    def registers(self) -> int:
        """Returns how many registers its widest value takes."""
        return max(map(registers, (self.a.dtype, self.b.dtype, self.accumulator_dtype)))

    @property
    def is_plain(self) -> bool:
        """Returns whether it is a dense product that multiplies and adds in float32."""
        return not (self.ragged or self.gemm.semiring) and self.accumulator_dtype == "float32"

    @property
    def is_ordinary(self) -> bool:
        """Returns whether it is plain, and multiplies two arrays of one float type in one pass."""
        is_alike = self.a.dtype == self.b.dtype in PLAIN_TYPES and self.accumulators == 1
        return self.is_plain and is_alike and self.gemm.algorithm != "TF32_TF32_F32_X3"

    def may_compile_sizes(self, gpu: Gpu) -> bool:
        """Returns whether it may have a kernel that is compiled for its exact sizes.

        A program's rewrite does without those, because XLA fuses such products with their
        neighbours.
        """
        is_allowed = gpu.compiles_sizes and gpu.has_wgmma and not self.gemm.from_accelerate
        return is_allowed and self.is_ordinary and len(self.batch) <= 1

    @property
    def row_index(self) -> RowIndex:
        """Returns that of the operand that has one."""
        return self.a.row_index or self.b.row_index or RowIndex()

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @functools.cached_property
    def array_bytes(self) -> tuple[int, int, int]:
        """Returns the sizes of A, of all weights B, and of one result."""
        m, n, k, batch = self.m, self.n, self.k, self.batch
        b = self.b.nbytes(batch, k * n * self.accumulators)
        return self.a.nbytes(batch, m * k), b, self.out.nbytes(batch, m * n)

    @property
    def full_arrays(self) -> int:
        """Returns how many arrays of the result's shape it reads or writes."""
        return len(self.out.buffers) + (0 if self.visitor.flip else len(self.visitor.matrix_inputs))

    @property
    def exceeds_l2(self) -> bool:
        """Returns whether a result is too large to stay in L2."""
        return bool(self.out.buffers) and self.array_bytes[2] > _L2_BYTES
