"""Arrays as kernels see them: batches of pitch-linear matrices."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES, NIBBLE_TYPES
from jax_cutlass._src.kernels.buffers import Buffer
from jax_cutlass._src.kernels.params import NULL, Int64, Struct, padded


class RowIndex(NamedTuple):
    """The `RowIndex` of tile/row_index.h. By default it is one that no kernel reads."""

    entries: Buffer | Int64 = NULL
    table_rows: int = 0


@dataclass(frozen=True)
class Matrices:
    """One axis of each matrix is contiguous, and `stride` elements step along the other."""

    buffers: tuple[Buffer, ...]  # A pair of weights or several results share one layout.
    dtype: str
    stride: int
    batch_strides: tuple[int, ...]  # A stride is zero along an axis that shares one matrix.
    k_major: bool = False  # Whether an operand is contiguous along K. A result is so along N.
    row_index: RowIndex | None = None  # With it, the lines are gathered from the buffer's.

    def alignment(self, line: int) -> int:
        """Returns the most elements that divide lines of that length and every stride."""
        return math.gcd(line, self.stride, *self.batch_strides)

    def alignment_bytes(self, line: int) -> int:
        return self.alignment(line) * ELEMENT_BYTES[self.dtype]

    def own_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the batch with extent 1 along the axes that share one matrix."""
        return tuple(x if step else 1 for x, step in zip(batch, self.batch_strides, strict=True))

    def nbytes(self, batch: tuple[int, ...], elements: int) -> int:
        """Returns the size of one buffer, if each matrix has so many elements."""
        nibbles = 1 if self.dtype in NIBBLE_TYPES else 2 * ELEMENT_BYTES[self.dtype]
        return math.prod(self.own_batch(batch)) * elements * nibbles // 2

    def tensor_refs(self) -> list[Struct]:
        """Returns tile/tensor_ref.h's `TensorRef` for each buffer."""
        strides: list[Int64] = list(map(Int64, padded(self.batch_strides, 0)))
        return [
            {"data": buffer, "stride": Int64(self.stride), "batch_strides": [*strides]}
            for buffer in self.buffers
        ]
