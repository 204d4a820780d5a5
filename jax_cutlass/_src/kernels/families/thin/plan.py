"""A plan for kernel/thin_gemm.h: its tiles in shared memory, and its launch."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import VECTOR_BYTES, WARP
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.cost import LAUNCH_GAP
from jax_cutlass._src.kernels.families.thin import estimate
from jax_cutlass._src.kernels.families.thin.caching import cached_while_planning
from jax_cutlass._src.kernels.families.thin.shared_tile import (
    Access,
    Extent,
    SharedTile,
    shared_tile,
)
from jax_cutlass._src.kernels.families.thin.tiles import ThinTile
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.source import CXX_TYPES, Launch, struct_source
from jax_cutlass._src.kernels.tiled import TiledPlan

_M, _N, _K = range(3)
# So many blocks would queue at the few parts of L2 that hold an operand of up to this size.
_CACHED_READERS, _CACHED_BYTES = 128, 32 * 1024


@dataclass(frozen=True)
class ThinPlan(TiledPlan):
    tile: ThinTile

    costs: ClassVar = estimate.ThinCosts
    has_exact_sizes: ClassVar = True

    @property
    def result_tile(self) -> tuple[int, int]:
        return self.tile.m, self.tile.n

    @functools.cached_property
    def tiles(self) -> int:
        return math.prod(self._counts)

    @functools.cached_property
    def shared_tiles(self) -> tuple[SharedTile, SharedTile, SharedTile]:
        """Returns those of A, B and the result."""
        problem = self.problem
        a = self._shared_tile(problem.a, (_M, _K) if problem.a.k_major else (_K, _M))
        b = self._shared_tile(problem.b, (_N, _K) if problem.b.k_major else (_K, _N))
        split_step = problem.matrices * problem.m * problem.n * (self.splits > 1)
        return a, b, self._shared_tile(self.out, (_M, _N), split_step)

    @functools.cached_property
    def shared_floats(self) -> int:
        tile, (a, b, out) = self.tile, self.shared_tiles
        stages_sums = tile.slices > 1 or self.visitor.is_fused
        results = (
            tile.slices * math.prod(out.tile) if stages_sums else out.floats * tile.stages_result
        )
        stages = tile.stages * (a.floats + b.floats)
        return max(stages, results) if tile.stages > 1 else stages + results

    @property
    def min_blocks(self) -> int:
        """This launch bound leaves a thread about twice the registers that it needs."""
        tile, loops = self.tile, self.tile.stages > 1
        if tile.accumulators > 32:
            return (384 if loops else 512) // tile.threads
        return (1024 if tile.accumulators <= 8 and not loops else 512) // tile.threads

    @property
    def name(self) -> str:
        tile, problem = self.tile, self.problem
        signature = self.signature(self.visitor, problem.a.k_major, problem.b.k_major)
        return (
            f"jc_thin_{'mma' if tile.uses_mma else 'simt'}_{signature}_{tile.m}x{tile.n}x{tile.k}"
        )

    def describe(self) -> str:
        tile = self.tile
        return (
            f"kernel {self.name}, tile {tile.m}x{tile.n}x{tile.k}, stages {tile.stages}, "
            f"slices {tile.slices}, splits {self.splits}, matrices per block {tile.matrices}"
        )

    def launch(self) -> Launch:
        problem, tile, names = self.problem, self.tile, ("ArrayA", "ArrayB", "ArrayOut")
        arrays, cached = (problem.a, problem.b, self.out), (*self._cached, False)
        definitions = [
            struct_source(
                name,
                {"Element": CXX_TYPES[array.dtype], "kKMajor": array.k_major, **shared.config()}
                | {"kCached": is_cached, "kElements": size // ELEMENT_BYTES[array.dtype]},
            )
            for name, array, shared, is_cached, size in zip(
                names, arrays, self.shared_tiles, cached, problem.array_bytes, strict=True
            )
        ]
        return Launch(
            name=self.name,
            template=f"ThinGemm<Config, jc::{'Mma' if tile.uses_mma else 'Simt'}ThinOp>",
            headers=["kernel/thin_gemm.h"],
            definitions=[*self.visitor.definitions(), *definitions],
            config={
                **dict(zip(("A", "B", "Out"), names, strict=True)),
                "Visitor": self.visitor.cxx,
                "kIsFused": self.visitor.is_fused,
                "kIsInvariant": problem.gemm.batch_invariant,
                "kMatrices": problem.matrices,
                "kM": problem.m,
                "kN": problem.n,
                "kK": problem.k,
                "kTileK": tile.k,
                "kSplitK": self.split_k,
                "kStages": tile.stages,
                "kSubtileM": tile.subtile_m,
                "kSubtileN": tile.subtile_n,
                "kSlices": tile.slices,
                "kSegmentK": self.segment_k,
                "kUnroll": self._unroll,
                # Blocks that run together then share the larger operand, unless K is very short.
                "kRowsFirst": problem.m < min(problem.n, 4 * problem.k),
                "kStagesResult": tile.stages_result,
                "kThreads": tile.threads,
                "kMinBlocks": self.min_blocks,
            },
            params={
                "a": problem.a.buffers[0],
                "b": problem.b.buffers[0],
                "visitor": self.visitor.params(self.out),
            },
            grid=(self.tiles, self.splits, 1),
            threads=tile.threads,
            shared_floats=self.shared_floats,
        )

    def kernel_cycles(self) -> float:
        return LAUNCH_GAP * min(2, self.splits) + estimate.cycles(self.work, self.gpu)

    @functools.cached_property
    def work(self) -> estimate.Work:
        readers, cached, (a, b, out) = self._readers, self._cached, self.shared_tiles
        reads = [estimate.Read(*x) for x in zip((a, b), readers, cached, strict=True)]
        grid = estimate.Grid(
            self.tiles, self.splits, self.split_k, self.shared_floats, self.min_blocks
        )
        return estimate.work_of(self.problem, self.gpu, self.tile, grid, reads, out)

    @property
    def _unroll(self) -> int:
        """With few slices of K, a few warps must hide the latency of their loads alone."""
        tile = self.tile
        if self.problem.gemm.batch_invariant and tile.accumulators <= 8:
            return 16 if tile.uses_mma else 8
        return 4 if tile.uses_mma or tile.accumulators <= 8 else 2

    @property
    def _counts(self) -> tuple[int, int, int]:
        """Returns the number of tiles along the batch, M and N."""
        problem, tile = self.problem, self.tile
        matrices = ceil_div(problem.matrices, tile.matrices)
        return matrices, ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)

    @functools.cached_property
    def _readers(self) -> tuple[int, int]:
        """Returns how many blocks read each element of A, and each of B."""
        (matrices, down, across), problem = self._counts, self.problem
        a, b = (1 if any(x.batch_strides) else matrices for x in (problem.a, problem.b))
        return a * across, b * down

    @property
    def _cached(self) -> list[bool]:
        """Returns for A and for B whether it is loaded through L1."""
        pairs = zip(self._readers, self.problem.array_bytes, strict=False)
        return [readers >= _CACHED_READERS and size <= _CACHED_BYTES for readers, size in pairs]

    def _shared_tile(self, array: Matrices, axes: tuple[int, int], step: int = 0) -> SharedTile:
        """`axes` are those of the array's lines, and of the elements in one."""
        problem, tile, size = self.problem, self.tile, ELEMENT_BYTES[array.dtype]
        sizes, sides = (problem.m, problem.n, problem.k), (tile.m, tile.n, tile.k)
        lines, line = (sides[axis] for axis in axes)
        if not tile.uses_mma:
            parts = (tile.matrices, tile.down, tile.across, tile.slices)
            vector = VECTOR_BYTES // ELEMENT_BYTES[problem.a.dtype]
            access = _simt_access(*parts, self.segment_k or vector, vector, axes)
        elif _K not in axes:
            access = _mma_access(min(8, lines), 2, 2, is_transposed=False)
        else:  # ldmatrix reads aligned 16-bit lines alike, along whichever axis they run.
            transposed = axes[0] == _K and (size == 4 or array.alignment(line) % 8 != 0)
            access = _mma_access(min(8, lines), 4 // size, 1, is_transposed=transposed)
        return shared_tile(
            size,
            Extent(problem.matrices, *(sizes[axis] for axis in axes)),
            Extent(array.batch_strides[0] if problem.batch else 0, array.stride, 1),
            Extent(tile.matrices, lines, line),
            step,
            access,
        )


@cached_while_planning
def _simt_access(
    matrices: int, down: int, across: int, slices: int, apart: int, step: int, axes: tuple[int, int]
) -> Access:
    """Lanes count through a tile's columns, its rows, its matrices, and then the slices of K.

    Neighbouring slices start so many values of K `apart`.
    """
    parts, lanes = matrices * down * across, set()
    for lane in range(min(WARP, parts * slices)):
        place = lane // across % down, lane % across, lane // parts * apart
        lanes.add((lane % parts // (down * across), place[axes[0]], place[axes[1]]))
    return Access(frozenset(lanes), step if axes[1] == _K else 1)


@cached_while_planning
def _mma_access(lines: int, step: int, width: int, *, is_transposed: bool) -> Access:
    """Eight groups of lanes take a line each, in which their four lanes lie `step` apart."""
    pairs = [(lane // 4, lane % 4 * step)[:: -1 if is_transposed else 1] for lane in range(WARP)]
    return Access(frozenset((0, min(line, lines - 1), place) for line, place in pairs), width)
