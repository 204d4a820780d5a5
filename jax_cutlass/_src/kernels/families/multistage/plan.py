"""What the multistage kernel's plans share: their stages, their launch and their cost model."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import WARP, blocks_with_all_registers
from jax_cutlass._src.ir.sizes import MAX_EXTENT, ceil_div
from jax_cutlass._src.kernels import cost, tma
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Int64, Struct, padded
from jax_cutlass._src.kernels.source import Config, Launch
from jax_cutlass._src.kernels.tensor_core_plan import WARP_TILE_ROWS, TensorCorePlan

_ENOUGH_STAGES = 3  # Blocks share an SM only if each gets so many.
_MAX_LINE_BYTES = 2**32 - 1
_MAX_SEGMENTED_ACCUMULATORS = 64
SHARED_BYTES_PER_CYCLE = 128
_STEP_BYTES = 32  # One mma.sync takes so many of K.


class MultistageTile(NamedTuple):
    """A block's tile, and a warp's part of it."""

    m: int
    n: int
    k_bytes: int  # A row of activations has so many in a stage.
    warp_m: int
    warp_n: int
    blocks: int  # At most so many share an SM.
    stages: int  # A GPU with little shared memory gets fewer.

    @property
    def warps(self) -> int:
        return self.m * self.n // (self.warp_m * self.warp_n)


class MultistageCosts(cost.TensorCoreCosts):
    """These are rounded from a few timings on an H100, and serve mostly to rank the tiles."""

    latency = 4000.0
    block_latency = 2500.0  # A block waits so long for its first stage and its last stores.
    load_latency = 900.0
    stage_latency = 300.0  # A warp takes at least so long for a stage,
    step_latency = 80.0  # and so much more for each of its steps.
    l2_byte = 0.03
    result = 0.03  # This is for storing one result,
    slot = 1.5  # and this for finishing a reducer's partial result.


def vector_operands(matrices: Matrices, run_stride: int = tma.LINE_BYTES) -> list[Struct]:
    """Returns mainloop/vector_tile_loader.h's `VectorOperand` for each buffer."""
    return [{"matrices": ref, "run_stride": Int64(run_stride)} for ref in matrices.tensor_refs()]


@dataclass(frozen=True)
class MultistagePlan(TensorCorePlan):
    tile: MultistageTile

    costs: ClassVar = MultistageCosts
    pipeline: ClassVar[str]  # This names its template.
    min_stages: ClassVar[int]

    @abc.abstractmethod
    def fragment_cycles(self) -> float:
        """Returns the time that a block takes to bring one stage into registers."""

    def pipeline_config(self) -> Config:
        return {}

    @property
    def tile_k(self) -> int:
        return self.tile.k_bytes // ELEMENT_BYTES[self.a.dtype]

    @property
    def threads(self) -> int:
        return WARP * self.tile.warps

    @property
    def result_tile(self) -> tuple[int, int]:
        return (self.tile.n, self.tile.m) if self.swap_ab else (self.tile.m, self.tile.n)

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile.warp_m, self.tile.warp_n

    @property
    def edge_tile(self) -> tuple[int, int]:
        return self.warp_shape

    @functools.cached_property
    def blocks(self) -> int:
        """Returns how many blocks share an SM, which is fewer if they lack memory or registers."""
        roomy = blocks_with_all_registers(self.threads)
        needs_registers = self.segment_k or self.visitor.is_fused
        most = min(self.tile.blocks, roomy) if needs_registers else self.tile.blocks
        floats = max(_ENOUGH_STAGES * self.stage_bytes // 4, self.tile.warps * self.slice_floats(1))
        return next((x for x in range(most, 1, -1) if floats <= self.gpu.shared_floats(x)), 1)

    @property
    def has_all_registers(self) -> bool:
        return self.blocks <= blocks_with_all_registers(self.threads)

    @functools.cached_property
    def stages(self) -> int:
        room = 4 * self.gpu.shared_floats(self.blocks) // self.stage_bytes
        return min(room, self.tile.stages)

    @property
    def epilogue_buffers(self) -> int:
        """Returns as many as the stages have room for, if there are inputs to load ahead."""
        room = self.stages * self.stage_bytes // 4 // self.tile.warps
        wanted = (4, 2) if self.visitor.matrix_inputs else ()
        return next((count for count in wanted if self.slice_floats(count) <= room), 1)

    @property
    def epilogue_fragments(self) -> int:
        """Returns fewer than on Hopper for a long visitor, which would spill registers."""
        if self.is_unrolled:
            return super().epilogue_fragments
        return 1 if self.visitor.reducers and self.visitor.matrix_inputs else 2

    @property
    def shared_floats(self) -> int:
        slices = self.tile.warps * self.slice_floats(self.epilogue_buffers)
        return max(self.stages * self.stage_bytes // 4, slices)

    def variants(self) -> Iterator[Self]:
        """Yields itself if it fits the GPU, and the splits of K that give each SM whole blocks."""
        if self.stages < self.min_stages or self.tiles > MAX_EXTENT:
            return
        if self.a.stride * ELEMENT_BYTES[self.a.dtype] > _MAX_LINE_BYTES:
            return
        if not self.swap_ab and self.b.stride * ELEMENT_BYTES[self.b.dtype] > _MAX_LINE_BYTES:
            return
        counts = (self.gpu.sms * x // self.tiles for x in range(1, self.blocks + 1))
        for plan in (self, *self.with_splits(counts, self.tile_k)):
            fits = not plan.segment_k or plan.thread_accumulators <= _MAX_SEGMENTED_ACCUMULATORS
            if fits and self.gpu.fits(plan.shared_floats):
                yield plan

    @property
    def name(self) -> str:
        tile, signature = self.tile, self.signature(self.visitor, self.a.k_major, self.b.k_major)
        name = f"jc_multistage_{signature}_{tile.m}x{tile.n}x{self.tile_k}"
        return f"{name}_{tile.warp_m}x{tile.warp_n}" + "_swap_ab" * self.swap_ab

    def describe(self) -> str:
        return (
            f"kernel {self.name}, tile {self.tile.m}x{self.tile.n}x{self.tile_k}, "
            f"stages {self.stages}, splits {self.splits}"
        )

    def launch(self) -> Launch:
        schedule, schedule_params = self.schedule()
        return Launch(
            name=self.name,
            template=f"MultistageGemm<Config, jc::{self.pipeline}, jc::{self.epilogue}>",
            headers=["kernel/multistage_gemm.h", self.header],
            definitions=self.visitor.definitions(self.slots),
            config={
                **self.shared_config(),
                "Schedule": schedule,
                "kTileK": self.tile_k,
                "kWarpM": self.tile.warp_m,
                "kSlices": 1,
                "kStages": self.stages,
                "kMinBlocks": self.blocks,
                "kHasTma": False,
                "kStoresSectors": False,
                "kBandStep": WARP_TILE_ROWS,
                **self.pipeline_config(),
            },
            params={
                "operands": self.operands(),
                "split_batch_step": padded(self.problem.batch, 1)[-1],
                "schedule": schedule_params,
                "visitor": self.visitor.params(self.out, self.slots),
                "epilogue": {},
                "segment_k": self.segment_k,
            },
            grid=(self.tiles, self.splits, 1),
            threads=self.threads,
            shared_floats=self.shared_floats,
        )

    def kernel_cycles(self) -> float:
        problem, tile, costs, gpu = self.problem, self.tile, MultistageCosts, self.gpu
        steps = ceil_div(self.split_k, self.tile_k)
        step = cost.overlapped(
            costs.overlap,
            tile.m * tile.n * tile.k_bytes / cost.mma_sync_bytes(gpu),
            self.fragment_cycles() + self.stage_bytes / SHARED_BYTES_PER_CYCLE,
            costs.l2_byte * self.stage_bytes,
        )
        each = costs.result * problem.full_arrays + costs.instruction * self.visitor.instructions
        issue = steps * step + each * tile.m * tile.n / problem.accumulators
        slots = len(self.visitor.reducers) * tile.m * tile.n / tile.warp_n
        issue += costs.slot * slots
        own = costs.stage_latency + costs.step_latency * tile.k_bytes / _STEP_BYTES
        waits = max(costs.load_latency / (self.stages - 1), own)
        alone = cost.overlapped(costs.overlap, issue, steps * waits) + costs.block_latency
        full, rest = divmod(ceil_div(self.tiles * self.splits, gpu.sms), self.blocks)
        busy = full * max(self.blocks * issue, alone) + (rest and max(rest * issue, alone))
        return costs.latency + cost.tensor_core_cycles(problem, gpu, busy)
