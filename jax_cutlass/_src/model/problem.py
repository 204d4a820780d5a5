"""A product as kernels see it: batches of pitch-linear matrices."""

import math
from dataclasses import dataclass

# The element types that kernels read and write, by their NumPy names, with their sizes in bytes.
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

BATCH_AXES = 4

# Kernels count rows, columns, depth and blocks in 32 bits, and step a few tiles past an end.
MAX_EXTENT = 2**31 - 2**16


@dataclass(frozen=True)
class Matrices:
    """One axis of each matrix is contiguous, and `stride` elements step along the other."""

    dtype: str
    stride: int
    batch_strides: tuple[int, ...]  # Zero along an axis that shares one matrix.


@dataclass(frozen=True)
class Operand(Matrices):
    k_contiguous: bool


@dataclass(frozen=True)
class Problem:
    """out[m, n] = sum over k of a[m, k] * b[k, n], for each index of `batch`, innermost first."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    a: Operand
    b: Operand
    out: Matrices  # Contiguous along n.

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)
