"""What identifies a kernel. Sizes are run-time arguments, so they are not here."""

import math
from dataclasses import dataclass

from jax_cutlass._src.model.card import REGISTERS, WARP
from jax_cutlass._src.model.function import NARROW_TYPES, Function, Output
from jax_cutlass._src.model.packing import FP8_TYPES
from jax_cutlass._src.model.problem import ELEMENT_BYTES, accumulator_dtype, words

LINE_BYTES = 128  # Of Hopper's swizzled tiles. A stage is one line deep.
WARP_TILE_ROWS = 16  # epilogue/warp_tile.h

# Whether A and B run along K in a layer's forward product and in its two backward ones.
USUAL_LAYOUTS = ((True, False), (True, True), (False, False))

_MAX_WARP_TILES = 4
_CELL = 4
_HOPPER_SHARED_FLOATS = 227 * 256  # The most that one block may have.


def _registers(resident_threads: int) -> int:
    """The most that a thread may have."""
    return min(255, REGISTERS // resident_threads // 8 * 8)


@dataclass(frozen=True)
class Tile:
    """A block's share of the product, and a thread's share of that."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    lane_rows: int  # The lanes of a warp that lie along the rows.
    slices: int  # Groups of warps that split each stage's depth between them.
    stages: int  # With cp.async. Loading through registers takes two.
    min_blocks: int  # On one SM, which caps a thread's registers.
    k_major: bool = False  # Operands that are contiguous along K stay so in shared memory.

    @property
    def threads(self) -> int:
        return self.rows * self.columns * self.slices // (self.thread_rows * self.thread_columns)


@dataclass(frozen=True)
class GemmSpec:
    """The tiled kernel, kernel/simt_gemm.h."""

    tile: Tile
    a: str
    b: str
    out: Output
    a_k_contiguous: bool
    b_k_contiguous: bool
    async_copy: bool
    max_blocks: int  # That the card keeps on one SM, however small.
    ragged: str = ""  # As a problem's.
    term: Function | None = None  # A semiring's function of A's value and B's.
    reduce: str = "sum"

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def stages(self) -> int:
        return self.tile.stages if self.async_copy else 2

    @property
    def min_blocks(self) -> int:
        """Loading through registers needs more of them, and so do two K-major operands."""
        both_k_major = self.tile.k_major and self.a_k_contiguous and self.b_k_contiguous
        halved = both_k_major or not self.async_copy
        return min(
            self.max_blocks, (self.tile.min_blocks + 1) // 2 if halved else self.tile.min_blocks
        )

    @property
    def registers(self) -> int:
        return _registers(self.threads * self.min_blocks)

    @property
    def shared_floats(self) -> int:
        """The kernel's source asserts that this is what the templates lay out."""
        tile = self.tile

        def size(outer: int, k_contiguous: bool) -> int:
            if k_contiguous and tile.k_major:
                return outer * (tile.depth + 1)
            return tile.depth * (outer + _CELL if k_contiguous and outer % 8 == 0 else outer)

        stage = words(self.a) * size(tile.rows, self.a_k_contiguous)
        stage += words(self.b) * size(tile.columns, self.b_k_contiguous)
        band_rows = tile.rows * _CELL // tile.thread_rows
        staged = tile.slices * band_rows * (tile.columns + _CELL)
        return max(self.stages * stage, words(accumulator_dtype(self.out)) * staged)


@dataclass(frozen=True)
class MmaTile:
    """A block's share of the product, and a warp's share of that."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    slices: int  # Groups of warps that split each stage's depth between them.
    stages: int
    min_blocks: int


@dataclass(frozen=True)
class MmaSpec:
    """The tiled kernel on mma.sync, kernel/mma_gemm.h."""

    tile: MmaTile
    a: str
    b: str
    out: Output
    a_k_contiguous: bool
    b_k_contiguous: bool

    @property
    def stages(self) -> int:
        return self.tile.stages

    @property
    def min_blocks(self) -> int:
        return self.tile.min_blocks

    @property
    def threads(self) -> int:
        tile = self.tile
        return WARP * tile.slices * tile.rows * tile.columns // tile.warp_rows // tile.warp_columns

    @property
    def registers(self) -> int:
        return _registers(self.threads * self.min_blocks)

    @property
    def shared_floats(self) -> int:
        """The kernel's source asserts that this is what the templates lay out."""
        tile = self.tile
        sides = ((tile.rows, self.a_k_contiguous), (tile.columns, self.b_k_contiguous))
        size = ELEMENT_BYTES[self.a]
        padding = 4 if size == 2 else 8
        stage = (tile.rows + tile.columns) * tile.depth * size // 4 + sum(
            outer * max(padding, size) if k_contiguous else tile.depth * padding
            for outer, k_contiguous in sides
        )
        staged = tile.slices * tile.rows * (tile.columns + 8)
        return max(self.stages * stage, words(self.a) * staged)


@dataclass(frozen=True)
class ReduceSpec:
    """The second step of split-K, kernel/split_k_reduce.h."""

    out: Output
    reduce: str = "sum"
    in_float64: bool = False
    threads: int = 4 * WARP


@dataclass(frozen=True)
class TableSpec:
    """The first step of a ragged product, kernel/group_table.h."""

    threads: int = 8 * WARP


@dataclass(frozen=True)
class TransposeSpec:
    """The second step of a weight's ragged gradient in tf32, kernel/group_transpose.h."""

    depth: int = LINE_BYTES // 4
    threads: int = 4 * WARP


@dataclass(frozen=True)
class SplitSpec:
    """The first step of a product in three passes, kernel/operand_split.h."""

    side: int = 64
    threads: int = 8 * WARP


@dataclass(frozen=True)
class TinySpec:
    """Batches of tiny matrices, kernel/tiny_gemm.h."""

    a: str
    b: str
    out: Output
    a_k_contiguous: bool
    b_k_contiguous: bool
    cell: int  # A thread computes cell x cell results.
    min_blocks: int
    threads: int = 8 * WARP

    @property
    def registers(self) -> int:
        return _registers(self.threads * self.min_blocks)


@dataclass(frozen=True)
class HopperTile:
    """A block's share of the product. A cluster's tiles lie one below the other."""

    rows: int
    columns: int
    ping_pong: bool
    cluster: int

    @property
    def consumers(self) -> int:
        """Warpgroups. Each multiplies whole bands of 64 rows."""
        return 3 if self.rows == 192 else 2


@dataclass(frozen=True)
class HopperSpec:
    """The tensor-core kernel, kernel/hopper_gemm.h. It multiplies float32 as tf32."""

    tile: HopperTile
    a: str
    b: str
    out: Output
    a_k_contiguous: bool
    b_k_contiguous: bool
    exchanged: bool = False  # It multiplies B's transpose by A's, and `tile` is of that product.
    ragged: str = ""  # As a problem's.
    scaled: bool = False  # Whether fp8 operands have scales that change along K.
    # With three passes, "a" or "b": the operand whose low part's terms are added first.
    low_first: str = ""

    @property
    def mainloop(self) -> str:
        if self.low_first:
            return "ThreePass"
        return "Promoting" if self.a in FP8_TYPES else "Warpgroup"

    @property
    def piece_rows(self) -> int:
        """Of TurnedPieces in epilogue/warp_epilogue.h."""
        return 32

    @property
    def threads(self) -> int:
        return 4 * WARP * (1 + self.tile.consumers)

    @property
    def registers(self) -> int:
        """At the launch. The loading warps then hand most of theirs to the others."""
        return _registers(self.threads)

    @property
    def depth(self) -> int:
        return LINE_BYTES // ELEMENT_BYTES[self.a]

    @property
    def compensated(self) -> bool:
        """Whether it takes three passes with the more exact sums."""
        return bool(self.low_first) and self.tile.columns == 64

    @property
    def b_lines(self) -> int:
        """Of its second operand in a stage."""
        return self.tile.columns * (2 if self.low_first else 1)

    @property
    def through_registers(self) -> bool:
        """Whether its first operand is one that wgmma cannot read from shared memory."""
        turned = self.a not in NARROW_TYPES and not self.a_k_contiguous
        return self.exchanged or turned or bool(self.low_first)

    @property
    def warp_tiles(self) -> int:
        """Those that one chunk of epilogue/register_epilogue.h needs. Zero if that cannot serve."""
        if self.exchanged or self.low_first:
            return 0
        if isinstance(self.out, str):
            return int(self.out in NARROW_TYPES)
        results, matrices = self.out.function.result_dtypes, self.out.matrix_operands
        narrow = {*results, *(dtype for dtype, _ in matrices)} <= {*NARROW_TYPES}
        count = max(len(results), len(matrices))
        fits = count <= _MAX_WARP_TILES and all(access.columns.contiguous for _, access in matrices)
        return count if narrow and fits else 0

    @property
    def buffers(self) -> int:
        """Of that epilogue. They are worth less than a fourth stage.

        A weights' ragged gradient mostly waits for its stores, and so takes more.
        """
        wanted = (4, 2) if self.ragged == "depth" else (2,)
        return next((count for count in wanted if self._stages_beside(count) >= 4), 1)

    @property
    def group(self) -> int:
        """The fragments that its operator takes at once: as many as the registers allow."""
        tile, out = self.tile, self.out
        if tile.rows * tile.columns // (1 if tile.ping_pong else tile.consumers) > 128 * 128:
            return 1
        short = isinstance(out, str) or (out.instructions <= 32 and self.warp_tiles == 1)
        return 4 if short and tile.consumers == 2 else 2

    @property
    def stages(self) -> int:
        return self._stages_beside(self.buffers)

    @property
    def shared_floats(self) -> int:
        """The kernel's source asserts that this is what the templates lay out."""
        return self.stages * self._stage_floats + self._other_floats(self.buffers)

    @property
    def _stage_floats(self) -> int:
        """With its two barriers."""
        return (self.tile.rows + self.b_lines) * LINE_BYTES // 4 + 4

    def _other_floats(self, buffers: int) -> int:
        """The epilogue's slice for each consumer warp, and two more barriers."""
        columns = math.gcd(self.tile.columns, 128)
        staged = self.piece_rows * 20 if self.exchanged else 8 * (columns + 8)
        tiles = buffers * self.warp_tiles * WARP_TILE_ROWS * LINE_BYTES // 4
        return 4 * self.tile.consumers * (tiles or staged) + 4

    def _stages_beside(self, buffers: int) -> int:
        """As many as fit."""
        return (_HOPPER_SHARED_FLOATS - self._other_floats(buffers)) // self._stage_floats


@dataclass(frozen=True, kw_only=True)
class DequantizingSpec(HopperSpec):
    """That kernel on mainloop/dequantizing_mainloop.h. It is exchanged, and `b` names the codes."""

    stage_depth: int
    block_depth: int  # The values of K in a stage that share a scale.
    scales: str
    zero_points: bool
    parts: int  # Two for a pair of weights.

    @property
    def mainloop(self) -> str:
        return "Dequantizing"

    @property
    def piece_rows(self) -> int:
        """The widest tile needs the room for its stages."""
        return 16 if self.tile.columns in (16, 256) else 32

    @property
    def depth(self) -> int:
        return self.stage_depth

    @property
    def stages(self) -> int:
        """With few rows, loads that run further ahead make the memory slower."""
        return min(super().stages, 5) if self.tile.columns <= 32 else super().stages

    @property
    def scale_bytes(self) -> tuple[int, int]:
        """Of one weight's scales in a stage, and of its zero points."""
        entries = self.tile.rows // self.parts * self.depth // self.block_depth
        return entries * ELEMENT_BYTES[self.scales], entries * self.zero_points

    @property
    def code_bytes(self) -> int:
        """In a stage."""
        return self.tile.rows * self.depth // (2 if self.b == "int4" else 1)

    @property
    def _stage_floats(self) -> int:
        sides = self.parts * sum(-(-size // LINE_BYTES) * LINE_BYTES for size in self.scale_bytes)
        return (2 * self.tile.columns * self.depth + self.code_bytes + sides) // 4 + 4


KernelSpec = (
    GemmSpec | HopperSpec | MmaSpec | ReduceSpec | SplitSpec | TableSpec | TinySpec | TransposeSpec
)
