"""What identifies a kernel. Sizes are run-time arguments, so they are not here."""

from dataclasses import dataclass

from jax_cutlass._src.model.function import Output

_WARP = 32
_CELL = 4


def _registers(resident_threads: int) -> int:
    """The most that a thread may have."""
    return min(255, 65536 // resident_threads // 8 * 8)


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

        stage = size(tile.rows, self.a_k_contiguous) + size(tile.columns, self.b_k_contiguous)
        band_rows = tile.rows * _CELL // tile.thread_rows
        staged = tile.slices * band_rows * (tile.columns + _CELL)
        return max(self.stages * stage, staged)


@dataclass(frozen=True)
class ReduceSpec:
    """The second step of split-K, kernel/split_k_reduce.h."""

    out: Output
    threads: int = 4 * _WARP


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
    threads: int = 8 * _WARP

    @property
    def registers(self) -> int:
        return _registers(self.threads * self.min_blocks)


KernelSpec = GemmSpec | ReduceSpec | TinySpec
