"""A product as kernels see it: batches of pitch-linear matrices."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from jax_cutlass._src.model.function import (
    INTEGER_TYPES,
    NARROW_TYPES,
    Function,
    FusedOutput,
    Output,
)
from jax_cutlass._src.model.packing import BYTE_TYPES, FP8_TYPES, Quantization

# The types that all kernels read and write, by their NumPy names.
PLAIN_TYPES = ("float32", "float16", "bfloat16")
# Those that tensor cores multiply with mma.sync alone, if at all.
DOUBLE_TYPES = ("float64", "complex128")
# Those that the tiled kernel takes as well.
GENERAL_TYPES = ("bool", *INTEGER_TYPES, "complex64", *DOUBLE_TYPES)
ELEMENT_BYTES = (
    {name: np.dtype(name).itemsize for name in ("float32", *GENERAL_TYPES)}
    | dict.fromkeys(NARROW_TYPES, 2)
    | dict.fromkeys(BYTE_TYPES, 1)
)

BATCH_AXES = 4

# Kernels count rows, columns, depth and blocks in 32 bits, and step a few tiles past an end.
MAX_EXTENT = 2**31 - 2**16

MAX_GROUPS = 4096  # kernel/group_table.h must hold them in any card's shared memory.

# What TMA needs of a stride, in bytes.
TMA_BYTES = 16
_MAX_TMA_STRIDE = 2**40

_L2_BYTES = 50 * 2**20


def sum_dtype(dtype: str) -> str:
    """In which kernels compute with values of that type."""
    if dtype in (*NARROW_TYPES, *FP8_TYPES):
        return "float32"
    return dtype if dtype != "int4" and ELEMENT_BYTES[dtype] >= 4 else "int32"


def accumulator_dtype(output: Output) -> str:
    """Of a kernel that has this output operator."""
    return sum_dtype(output if isinstance(output, str) else output.function.nodes[0].dtype)


def words(dtype: str) -> int:
    """The floats that a value takes while kernels compute with it."""
    return ELEMENT_BYTES[sum_dtype(dtype)] // 4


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


class Terms(NamedTuple):
    """What a semiring has in place of multiplying and adding."""

    function: Function  # Of the left operand's value and the right one's. Its operands are scalars.
    reduce: str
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
    terms: Terms | None = None
    three_pass: bool = False  # Whether tensor cores must take each operand as two parts.
    swapped: bool = False  # A is the right operand.

    @property
    def sum_dtype(self) -> str:
        return accumulator_dtype(self.output)

    @property
    def output(self) -> Output:
        return self.fusion.output if self.fusion else self.out.dtype

    @property
    def reduce(self) -> str:
        return self.terms.reduce if self.terms else "sum"

    @property
    def words(self) -> int:
        """Of the widest value."""
        return max(map(words, (self.a.dtype, self.b.dtype, self.sum_dtype)))

    @property
    def is_general(self) -> bool:
        """Whether it is more than a product of floats of at most 32 bits."""
        return self.terms is not None or self.sum_dtype != "float32"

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

    def own_batch(self, matrices: Matrices) -> tuple[int, ...]:
        """With extent 1 along the axes that share one matrix."""
        pairs = zip(self.batch, matrices.batch_strides, strict=True)
        return tuple(extent if stride else 1 for extent, stride in pairs)

    @functools.cached_property
    def array_bytes(self) -> tuple[int, int, int]:
        """Of A, B and one result."""

        def size(matrices: Matrices, elements: int) -> int:
            count = math.prod(self.own_batch(matrices))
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
