"""The mma.sync family (kernel/mma_gemm.h), which is the pipelined mainloop on tensor cores.

It takes float64 and complex128, and the 16-bit matrices that are too small for the tiles of the
other tensor-core families, or to be worth padding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax_cutlass._src.ir.dtypes import DOUBLE_TYPES, ELEMENT_BYTES, NARROW_TYPES, registers
from jax_cutlass._src.ir.gpu import WARP, Gpu
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.pipelined import PipelineCosts, PipelinedPlan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Launch


class MmaTile(NamedTuple):
    """A block's tile, and a warp's part of it."""

    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    slices: int  # These groups of warps split each stage's K between them.
    stages: int
    min_blocks: int

    @property
    def threads(self) -> int:
        return WARP * self.slices * self.m * self.n // self.warp_m // self.warp_n


# fmt: off
TILES = (
    #       m    n   k    warp    slices stages blocks
    MmaTile(16,  16, 32,  16, 16, 1,     2,     28),
    MmaTile(16,  32, 32,  16, 16, 1,     2,     16),
    MmaTile(16,  64, 64,  16, 16, 1,     2,     6),
    MmaTile(32,  32, 32,  16, 32, 1,     2,     12),
    MmaTile(32,  32, 64,  16, 16, 1,     3,     7),
    MmaTile(64,  16, 32,  32, 16, 1,     2,     10),
    MmaTile(128, 16, 32,  32, 16, 1,     2,     5),
    MmaTile(64,  32, 32,  32, 32, 1,     2,     8),
    MmaTile(64,  64, 64,  32, 32, 1,     2,     4),
    MmaTile(32,  32, 128, 32, 16, 4,     3,     3),
    MmaTile(16,  16, 256, 16, 16, 8,     4,     2),
)
# Each of these has its speed at multiplying, relative to the SIMT tiles.
DOUBLE_TILES = {
    "float64": {
        MmaTile(128, 64, 16, 32, 32, 1, 3, 2): 1.2,
        MmaTile(64,  64, 16, 32, 32, 1, 3, 3): 1.4,
        MmaTile(32,  32, 32, 16, 16, 1, 3, 4): 1.3,
        MmaTile(16,  64, 32, 16, 16, 1, 3, 3): 1.3,
        MmaTile(16,  16, 16, 16, 16, 1, 2, 20): 1.3,
    },
    "complex128": {
        MmaTile(64,  64, 8,  32, 32, 1, 3, 2): 1.25,
        MmaTile(32,  32, 16, 16, 16, 1, 3, 4): 1.4,
        MmaTile(16,  16, 8,  16, 16, 1, 2, 16): 1.4,
    },
}
# fmt: on
# The others gain nothing from splitting K.
SPLITTING_TILES = tuple(tile for tile in TILES if tile.slices > 1 or tile.n == 64)


class MmaCosts(cost.TensorCoreCosts):
    latency = 4090.0
    warp = 34.7  # Starting one takes this long.
    warp_step = 11.3
    # These are for one warp's access to an operand, by its width.
    vector_load = 15.1
    word_load = 3.37
    single_load = 3.62
    masked_load = 0.418  # This is relative, for an access outside the matrix.
    scalar_store = 0.0785
    staged = 0.0642  # This is for passing one accumulator through shared memory.
    load_latency = 288.0
    unaligned_latency = 350.0
    lone_warp = 7.51  # This is a warp's time alone, over its issue cycles.
    issue_overlap = 1.11


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    a, b = problem.a.dtype, problem.b.dtype
    narrow = a == b and a in NARROW_TYPES and problem.is_plain and problem.accumulators == 1
    takes = problem.tensor_cores and (a in DOUBLE_TYPES or (narrow and gpu.has_cp_async))
    return None if takes else "the mma.sync kernel takes doubles, and 16-bit operands from sm_80 on"


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    """It beats the SIMT kernel wherever it applies."""
    return why_not(problem, gpu) is None


def plans(problem: Problem, gpu: Gpu) -> Iterator["MmaPlan"]:
    """Without splits, every tile for doubles adds a row's terms in the same order."""
    for tile in DOUBLE_TILES.get(problem.a.dtype, ()):
        yield from DoublePlan(problem, gpu, tile, problem.k).variants(may_split=True)
    for tile in TILES if problem.a.dtype in NARROW_TYPES else ():
        yield from MmaPlan(problem, gpu, tile, problem.k).variants(
            may_split=tile in SPLITTING_TILES
        )


@dataclass(frozen=True)
class MmaPlan(PipelinedPlan):
    tile: MmaTile

    costs: ClassVar[type] = MmaCosts
    l1_readers: ClassVar = 32  # Without L1, every block would prefetch the matrix.

    @property
    def family(self) -> str:
        return "mma"

    @property
    def shared_floats(self) -> int:
        tile, a, b = self.tile, self.problem.a, self.problem.b
        size = ELEMENT_BYTES[a.dtype]
        padding = 4 if size == 2 else 8
        stage = (tile.m + tile.n) * tile.k * size // 4 + sum(
            outer * max(padding, size) if operand.k_major else tile.k * padding
            for outer, operand in ((tile.m, a), (tile.n, b))
        )
        return max(tile.stages * stage, registers(a.dtype) * tile.slices * tile.m * (tile.n + 8))

    def launch(self) -> Launch:
        config = {"kWarpM": self.tile.warp_m, "kWarpN": self.tile.warp_n}
        return self.pipelined_launch("MmaGemm<Config>", "kernel/mma_gemm.h", config, {}, [])

    def kernel_cycles(self) -> float:
        problem, tile, costs, warps = self.problem, self.tile, MmaCosts, self.tile.threads // WARP
        down, across = ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)
        steps = ceil_div(self.split_k, tile.k)

        def loading(operand: Matrices, extent: int, tiles: int, outer: int) -> tuple[float, float]:
            """Returns a stage's issue cycles, and how long the block waits for it."""
            alignment = operand.alignment(problem.k if operand.k_major else extent)
            inside = extent / tiles / outer * self.split_k / steps / tile.k
            accesses = outer * tile.k / WARP * (inside + (1 - inside) * costs.masked_load)
            if alignment % 2:
                return accesses * costs.single_load, costs.unaligned_latency
            return accesses * (costs.word_load / 2 if alignment % 8 else costs.vector_load / 8), 0

        a_issue, a_wait = loading(problem.a, problem.m, down, tile.m)
        b_issue, b_wait = loading(problem.b, problem.n, across, tile.n)
        each = costs.scalar_store * bool(problem.out.alignment(problem.n) % 4)
        each += costs.instruction * self.visitor.instructions
        epilogue = tile.n * (costs.staged * tile.slices * tile.m + each * problem.m / down)
        issue = steps * (a_issue + b_issue + costs.warp_step * warps)
        issue += costs.warp * warps + epilogue
        alone = costs.lone_warp * issue / warps
        alone += steps * (a_wait + b_wait + costs.load_latency / (tile.stages - 1))

        blocks = ceil_div(self.tiles * self.splits, self.gpu.sms)
        waves = ceil_div(blocks, self.occupancy)
        busy = cost.overlapped(costs.issue_overlap, blocks * issue, waves * alone)
        return costs.latency + cost.tensor_core_cycles(problem, self.gpu, busy)


@dataclass(frozen=True)
class DoublePlan(MmaPlan):
    """Tensor cores multiply doubles so slowly that the SIMT kernel's cost model fits."""

    costs: ClassVar[type] = PipelineCosts

    def kernel_cycles(self) -> float:
        dtype = self.problem.a.dtype
        multiplies = 4 if dtype == "complex128" else 1
        return self.compute_bound_cycles(multiplies / DOUBLE_TILES[dtype][self.tile])
