"""Hopper's family for quantised weights and 16-bit activations (mainloop/dequantizing_mainloop.h).

It swaps the operands, so that the weights pass through registers and are expanded there. A tile's M
therefore counts the weights' outputs, and its N the activations' rows.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import cost, tma
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config
from jax_cutlass._src.kernels.staged_weights import StagedWeights, aligned_operands, quantization_of
from jax_cutlass._src.kernels.warp_specialized import (
    HopperCosts,
    HopperTile,
    WarpSpecializedPlan,
    why_no_wgmma,
)

# Other tiles, such as 256 x 128, gained nothing.
TILES = tuple(HopperTile(128, n, cluster=2 if n > 128 else 1) for n in (16, 32, 64, 128, 192, 256))

_MAX_GATHERED_ROWS = 128  # Each of the producer's threads holds the index of one.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    if not is_exclusive(problem, gpu):
        return "its weights are not quantised on their own"
    return why_no_wgmma(problem, gpu, "our kernels for 4-bit and 8-bit operands")


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return problem.gemm.quantization is not None and problem.gemm.quantization.dtype is not None


def plans(problem: Problem, gpu: Gpu) -> Iterator["DequantizingPlan"]:
    """Without splits, every tile adds a row's terms in the same order."""
    a, b = aligned_operands(problem)
    for tile in (x for x in TILES if not a.row_index or x.n <= _MAX_GATHERED_ROWS):
        own = tile._replace(cluster=1) if problem.ragged else tile
        plan = DequantizingPlan(problem, gpu, own, problem.k, a, b, swap_ab=True)
        yield from plan.variants(may_split=tile.cluster == 1)


@dataclass(frozen=True)
class DequantizingPlan(WarpSpecializedPlan):
    mainloop: ClassVar[str] = "DequantizingMainloop"
    header: ClassVar[str] = "mainloop/dequantizing_mainloop.h"

    @property
    def tile_k(self) -> int:
        """A narrow tile's stage has too little work unless it has 16 KB of codes."""
        return 256 if quantization_of(self.problem).packing.bits == 4 and self.tile.n <= 32 else 128

    @functools.cached_property
    def weights(self) -> StagedWeights:
        return StagedWeights(self.problem, self.b, self.tile.m, self.tile_k)

    @property
    def subtile_m(self) -> int:
        """The widest tile needs the room for its stages."""
        return 16 if self.tile.n in (16, 256) else 32

    @property
    def stages(self) -> int:
        """With few rows, loads that run further ahead make the memory slower."""
        stages = self._stages_beside(self.epilogue_buffers)
        return min(stages, 5) if self.tile.n <= 32 else stages

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tile.n * self.tile_k + self.weights.stage_bytes

    def mainloop_config(self) -> Config:
        types = {"ByteBoxes": "jc::TmaBytes", "ByteTiles": "jc::TmaOperand<jc::Uint8>"}
        return {**types, "kTileK": self.tile_k, **self.weights.config()}

    def operands(self) -> Struct:
        problem, tile = self.problem, self.tile
        rows = tile.n if tile.cluster > 1 else min(tile.n, problem.m)
        extent = (problem.k, problem.row_index.table_rows or problem.m)
        loaded = self.weights.loaded_bytes + (0 if self.a.row_index else 2 * rows * self.tile_k)
        return {
            "activations": tma.operands(self.a, problem.batch, extent, rows // tile.cluster)[0],
            **self.weights.arrays(),
            "transaction_bytes": loaded,
            **self.weights.constants(),
            "row_index": problem.row_index._asdict(),
        }

    def step_cycles(self, waves: int) -> float:
        tile, costs, codes = self.tile, HopperCosts, self.tile.m * self.tile_k
        loaded = (
            self.weights.code_bytes + 2 * min(tile.n, self.problem.m) * self.tile_k * tile.own_share
        )
        return cost.overlapped(
            costs.overlap,
            costs.mma * 2 * codes * tile.n / cost.TENSOR_CORE_BYTES,
            costs.l2_byte * costs.drift * loaded,
            costs.step_latency + self.weights.expanding_cycles,
        )
