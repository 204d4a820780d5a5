"""A product as kernels see it: batches of pitch-linear matrices."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jax_cutlass._src.model.function import FusedOutput, Output
from jax_cutlass._src.model.packing import BYTE_TYPES, Quantization

# The types that all kernels read and write, by their NumPy names.
PLAIN_TYPES = ("float32", "float16", "bfloat16")
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4} | dict.fromkeys(
    BYTE_TYPES, 1
)

BATCH_AXES = 4

# Kernels count rows, columns, depth and blocks in 32 bits, and step a few tiles past an end.
MAX_EXTENT = 2**31 - 2**16

MAX_GROUPS = 4096  # kernel/group_table.h must hold them in any card's shared memory.

# What TMA needs of a stride, in bytes.
TMA_BYTES = 16
_MAX_TMA_STRIDE = 2**40

_L2_BYTES = 50 * 2**20


def sum_dtype(operand: str) -> str:
    """Of a kernel's accumulators."""
    return "int32" if operand == "int8" else "float32"


@dataclass(frozen=True)
class Matrices:
    """One axis of each matrix is contiguous, and `stride` elements step along the other."""

    dtype: str
    stride: int
    batch_strides: tuple[int, ...]  # Zero along an axis that shares one matrix.

    def alignment(self, line: int) -> int:
        """The most elements that divide lines of that length, and every step between them."""
        return math.gcd(line, self.stride, *self.batch_strides)

    def suits_tma(self, line: int) -> bool:
        """Whether TMA can step between lines of that length."""
        size, widest = ELEMENT_BYTES[self.dtype], max(line, self.stride, *self.batch_strides)
        return size * self.alignment(line) % TMA_BYTES == 0 and size * widest < _MAX_TMA_STRIDE


class Repacking(NamedTuple):
    """XLA views an array as (-1, line, inner), moves `line` last, and pads it to `pitch`."""

    line: int
    inner: int
    pitch: int


@dataclass(frozen=True)
class Operand(Matrices):
    k_contiguous: bool
    repacking: Repacking | None = None  # What made it lie so.


class Run(NamedTuple):
    stride: int
    extent: int


@dataclass(frozen=True)
class Fusion:
    """A function of the sums, with all that it needs at run time."""

    output: FusedOutput
    maps: tuple[tuple[tuple[Run, ...], ...], ...]  # For each operand: tile/element_map.h.
    constants: tuple[bytes, ...]


class Groups(NamedTuple):
    """A problem with these has one batch axis, of groups. Each has a range of its rows or of K."""

    along: Literal["rows", "depth"]
    has_lead: bool  # Whether their sizes follow that of a range which is no group's.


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
    accumulators: int = 1  # With two there are two arrays `b`, which lie alike.
    # With it, `out` stands for each of its results, and is float32 unless all have 16 bits.
    fusion: Fusion | None = None
    tensor_cores: bool = False  # Whether its precision allows them.
    groups: Groups | None = None
    # With it, `b` is packed, and its batch strides count values with the padding of K.
    quantization: Quantization | None = None

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.a.dtype)

    @property
    def output(self) -> Output:
        return self.fusion.output if self.fusion else self.out.dtype

    @property
    def ragged(self) -> str:
        return self.groups.along if self.groups else ""

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def sums(self) -> int:
        return self.accumulators * self.matrices * self.m * self.n

    @property
    def full_arrays(self) -> int:
        """Those of the result's shape that it writes or reads."""
        output = self.output
        return (
            1
            if isinstance(output, str)
            else len(output.function.results) + len(output.matrix_operands)
        )

    @functools.cached_property
    def array_bytes(self) -> tuple[int, int, int]:
        """Of A, B and one result."""

        def size(matrices: Matrices, elements: int) -> int:
            pairs = zip(self.batch, matrices.batch_strides, strict=True)
            count = math.prod(extent for extent, stride in pairs if stride)
            nibbles = 1 if matrices.dtype == "int4" else 2 * ELEMENT_BYTES[matrices.dtype]
            return count * elements * nibbles // 2

        m, n, k = self.m, self.n, self.k
        return size(self.a, m * k), size(self.b, k * n * self.accumulators), size(self.out, m * n)

    @property
    def streams(self) -> bool:
        """Whether a result is too large to stay in a Hopper's L2."""
        return self.array_bytes[2] > _L2_BYTES

    @property
    def moved_bytes(self) -> int:
        a, b, out = self.array_bytes
        return a + b + self.full_arrays * out
