"""Plans for kernel/tiled_gemm.h, whose pipelined mainloop the SIMT and mma.sync families share."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import SECTOR_BYTES, WARP
from jax_cutlass._src.ir.sizes import MAX_EXTENT, ceil_div
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, padded
from jax_cutlass._src.kernels.source import CXX_TYPES, Config, Launch
from jax_cutlass._src.kernels.tiled import TiledPlan

_WARP_SCHEDULERS = 4
_L1_ELEMENTS = 2**15  # A larger matrix is not worth keeping in L1.


class PipelineCosts(cost.CudaCoreCosts):
    block = 10.7  # Starting one takes this long.
    block_latency = 1680.0
    load_latency = 791.0
    copy = 3.0  # This is for one warp's copy instruction,
    masked_copy = 0.682  # and this, relative to it, for one that lies outside the matrix.
    lone_warp = 0.485  # A warp that has a scheduler to itself is slower by this share.
    staged = 0.0948  # This is for passing one accumulator through shared memory.
    scalar_store = 0.201
    l2_byte = 0.0249
    odd_byte = 0.6  # An array costs this share more if its lines are not whole sectors.


@dataclass(frozen=True)
class PipelinedPlan(TiledPlan):
    """Its tile has `m`, `n`, `k`, `threads`, `slices`, `stages` and `min_blocks`."""

    l1_readers: ClassVar[int]  # A small matrix that so many blocks read is kept in L1.

    @property
    @abc.abstractmethod
    def family(self) -> str:
        """Returns the first part of its kernel's name."""

    @property
    @abc.abstractmethod
    def shared_floats(self) -> int:
        """Returns the shared memory that the templates lay out, which the source asserts."""

    @property
    def stages(self) -> int:
        return int(self.tile.stages)

    @property
    def min_blocks(self) -> int:
        return int(self.tile.min_blocks)

    @property
    def result_tile(self) -> tuple[int, int]:
        return self.tile.m, self.tile.n

    @property
    def occupancy(self) -> int:
        return self.gpu.occupancy(self.tile.threads, self.min_blocks, self.shared_floats)

    @property
    def name(self) -> str:
        tile, a, b = self.tile, self.problem.a, self.problem.b
        signature = self.signature(self.visitor, a.k_major, b.k_major)
        return f"jc_{self.family}_{signature}_{tile.m}x{tile.n}x{tile.k}"

    def describe(self) -> str:
        tile = self.tile
        return (
            f"kernel {self.name}, tile {tile.m}x{tile.n}x{tile.k}, stages {self.stages}, "
            f"slices {tile.slices}, splits {self.splits}"
        )

    def variants(self, *, may_split: bool) -> Iterator[Self]:
        """Yields itself if it fits the GPU, and the splits that give each SM whole blocks."""
        if self.tiles <= MAX_EXTENT and self.gpu.fits(self.shared_floats):
            yield self
            if may_split:
                counts = (self.gpu.sms * x // self.tiles for x in (1, 2, 3, 4, 6, 8, 12))
                yield from self.with_splits(counts, self.tile.k)

    def pipelined_launch(
        self, template: str, header: str, config: Config, warp: Struct, definitions: Sequence[str]
    ) -> Launch:
        """Returns the launch, given the family's `config` and its warp operator's `Params`."""
        problem, tile, (schedule, schedule_params) = self.problem, self.tile, self.schedule()
        down, across = (
            ceil_div(problem.m, tile.m),
            ceil_div(problem.n * problem.accumulators, tile.n),
        )

        def is_cached(operand: Matrices, outer: int, readers: int) -> int:
            sharing = 1 if any(operand.batch_strides) else problem.matrices
            return int(outer * problem.k <= _L1_ELEMENTS and readers * sharing >= self.l1_readers)

        return Launch(
            name=self.name,
            template=template,
            headers=[header],
            definitions=[*self.visitor.definitions(self.slots), *definitions],
            config={
                "ElementA": CXX_TYPES[problem.a.dtype],
                "ElementB": CXX_TYPES[problem.b.dtype],
                "Visitor": self.visitor.cxx,
                "Schedule": schedule,
                "kTileM": tile.m,
                "kTileN": tile.n,
                "kTileK": tile.k,
                "kSegmented": self.segment_k > 0,
                "kSlices": tile.slices,
                "kStages": self.stages,
                "kMinBlocks": self.min_blocks,
                "kKMajorA": problem.a.k_major,
                "kKMajorB": problem.b.k_major,
                "kGathersA": problem.a.row_index is not None,
                "kGathersB": problem.b.row_index is not None,
                **config,
            },
            params={
                "a": problem.a.tensor_refs()[0],
                "b": list(problem.b.tensor_refs()),
                "cache_a": is_cached(problem.a, problem.m, across),
                "cache_b": is_cached(problem.b, problem.n, down),
                "split_batch_step": padded(problem.batch, 1)[-1],
                "schedule": schedule_params,
                "visitor": self.visitor.params(self.out, self.slots),
                "warp": warp,
                "row_index": problem.row_index._asdict(),
                "segment_k": self.segment_k,
            },
            grid=(self.tiles, self.splits, 1),
            threads=tile.threads,
            shared_floats=self.shared_floats,
        )

    def compute_bound_cycles(self, term: float, *, transposes_operands: bool = False) -> float:
        """Returns the kernel's time if one term takes `term` times a float32 multiply-add."""
        problem, tile, costs, words = self.problem, self.tile, PipelineCosts, self.problem.registers
        n, warps = problem.n * problem.accumulators, tile.threads // WARP

        def copies(operand: Matrices, outer: int, extent: int) -> float:
            width, line = 4 // words, problem.k if operand.k_major else extent
            inside = min(1, extent / outer) * min(1, problem.k / tile.k)
            elements = outer * tile.k * (inside + (1 - inside) * costs.masked_copy)
            is_scalar = (operand.k_major and transposes_operands) or operand.alignment(line) % width
            return float(elements / WARP / (1 if is_scalar else width))

        step = tile.m * tile.n * tile.k / self.gpu.fma_per_cycle * term
        step += costs.copy * (copies(problem.a, tile.m, problem.m) + copies(problem.b, tile.n, n))
        fetch = costs.l2_byte * 4 * words * (min(tile.m, problem.m) + min(tile.n, n)) * tile.k
        store = costs.scalar_store if problem.out.alignment(problem.n) % 4 else 0
        ends = costs.block + tile.m * tile.n * words * (costs.staged * tile.slices + store)

        steps = ceil_div(self.split_k, tile.k)
        issue = steps * cost.overlapped(costs.overlap, step, fetch) + ends
        spare = _WARP_SCHEDULERS / warps
        slowdown = max(1, spare) * costs.lone_warp / ceil_div(warps, _WARP_SCHEDULERS)
        latency = costs.load_latency / (self.stages - 1)
        alone = steps * cost.overlapped(
            costs.overlap, step * (slowdown + max(0, spare - 1)), latency
        )
        blocks, alone = self.tiles * self.splits, alone + costs.block_latency
        waves = cost.wave_cycles(self.gpu, blocks, self.occupancy, issue, alone, steps)
        arrays = zip((problem.a, problem.b, problem.out), problem.array_bytes, strict=True)
        odd = sum(size for x, size in arrays if x.stride * ELEMENT_BYTES[x.dtype] % SECTOR_BYTES)
        return cost.kernel_cycles(problem, self.gpu, *waves, extra_bytes=costs.odd_byte * odd)
