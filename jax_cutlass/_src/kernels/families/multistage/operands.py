"""The multistage plans for two operands of one type (mainloop/operand_pipeline.h)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import tma
from jax_cutlass._src.kernels.families.multistage.plan import (
    SHARED_BYTES_PER_CYCLE,
    MultistagePlan,
    MultistageTile,
    vector_operands,
)
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.tensor_core_plan import WARP_TILE_COLUMNS

# A pair of weights needs warps of 128 columns, and those also halve a reducer's partial results.
# fmt: off
TILES = (
    #              m    n    k    warp     blocks stages
    MultistageTile(128, 256, 128, 64, 64,  1,     3),
    MultistageTile(128, 256, 64,  64, 64,  1,     4),
    MultistageTile(128, 256, 64,  32, 128, 1,     4),
    MultistageTile(128, 128, 64,  64, 64,  2,     4),
    MultistageTile(128, 128, 64,  32, 128, 2,     3),
    MultistageTile(64,  128, 64,  32, 64,  3,     4),
    MultistageTile(64,  128, 64,  16, 128, 2,     4),
    MultistageTile(64,  64,  128, 16, 64,  3,     3),
)
# fmt: on
_MAX_TF32_LINES = 144  # Rounding the fragments of more rows and columns would spill registers.


def plans(problem: Problem, gpu: Gpu) -> Iterator["OperandPlan"]:
    """ldmatrix cannot transpose bytes, so XLA makes those K-major."""
    k_major = problem.a.dtype == "int8"
    a, b = tma.addressable(problem.a, problem.m, problem.k, k_major=k_major), problem.b
    if not problem.gemm.quantization:
        b = tma.addressable(b, problem.n, problem.k, k_major=k_major)
    for tile in TILES:
        spills = a.dtype == "float32" and tile.warp_m + tile.warp_n > _MAX_TF32_LINES
        if tile.warp_n % (WARP_TILE_COLUMNS * problem.accumulators) == 0 and not spills:
            yield OperandPlan(problem, gpu, tile, problem.k, a, b)


@dataclass(frozen=True)
class OperandPlan(MultistagePlan):
    pipeline: ClassVar[str] = "OperandPipeline"
    header: ClassVar[str] = "mainloop/operand_pipeline.h"
    min_stages: ClassVar = 3  # With two, a stage's last piece would have no time to arrive.

    @property
    def stage_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * self.tile.k_bytes

    def operands(self) -> Struct:
        """Packed weights have the first run of every column, then the second, and so on."""
        problem = self.problem
        run_stride = tma.LINE_BYTES * (problem.n if problem.gemm.quantization else 1)
        return {
            "a": vector_operands(self.a)[0],
            "b": [*vector_operands(self.b, run_stride)],
            "row_index": problem.row_index._asdict(),
        }

    def fragment_cycles(self) -> float:
        tile = self.tile
        return tile.warps * (tile.warp_m + tile.warp_n) * tile.k_bytes / SHARED_BYTES_PER_CYCLE
