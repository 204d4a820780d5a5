"""What identifies a kernel. Sizes are run-time arguments, so they are not here."""

from dataclasses import dataclass

_WARP = 32
_CELL = 4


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

    @property
    def threads(self) -> int:
        return self.rows * self.columns * self.slices // (self.thread_rows * self.thread_columns)

    @property
    def registers(self) -> int:
        return min(255, 65536 // (self.threads * self.min_blocks) // 8 * 8)


@dataclass(frozen=True)
class GemmSpec:
    """The tiled kernel, kernel/simt_gemm.h."""

    tile: Tile
    a: str
    b: str
    out: str
    a_k_contiguous: bool
    b_k_contiguous: bool
    async_copy: bool

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def stages(self) -> int:
        return self.tile.stages if self.async_copy else 2

    @property
    def shared_floats(self) -> int:
        """The kernel's source asserts that this is what the templates lay out."""
        tile = self.tile

        def pitch(outer: int, transposes: bool) -> int:
            return outer + _CELL if transposes and outer % 8 == 0 else outer

        pitches = pitch(tile.rows, self.a_k_contiguous) + pitch(tile.columns, self.b_k_contiguous)
        band_rows = tile.rows * _CELL // tile.thread_rows
        staged = tile.slices * band_rows * (tile.columns + _CELL)
        return max(self.stages * tile.depth * pitches, staged)


@dataclass(frozen=True)
class ReduceSpec:
    """The second step of split-K, kernel/split_k_reduce.h."""

    out: str
    threads: int = 4 * _WARP


@dataclass(frozen=True)
class TinySpec:
    """Batches of tiny matrices, kernel/tiny_gemm.h."""

    a: str
    b: str
    out: str
    threads: int = 4 * _WARP


KernelSpec = GemmSpec | ReduceSpec | TinySpec
