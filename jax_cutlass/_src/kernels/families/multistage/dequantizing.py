"""The multistage plans for quantised weights (mainloop/dequantizing_pipeline.h).

They swap the operands, so a tile's M counts the weights' outputs, and its N the activations' rows.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.families.multistage.plan import (
    SHARED_BYTES_PER_CYCLE,
    MultistagePlan,
    MultistageTile,
    vector_operands,
)
from jax_cutlass._src.kernels.params import Member, Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config
from jax_cutlass._src.kernels.staged_weights import StagedWeights, aligned_operands, quantization_of

# fmt: off
TILES = (
    #              m    n    k    warp     blocks stages
    MultistageTile(64,  16,  512, 16, 16,  2,     4),
    MultistageTile(64,  16,  256, 16, 16,  2,     4),
    MultistageTile(64,  32,  256, 16, 32,  2,     4),
    MultistageTile(128, 64,  256, 16, 64,  1,     4),
    MultistageTile(128, 128, 256, 16, 128, 1,     3),
)
# fmt: on
_BYTE_STAGE = 256  # The readers of 8-bit codes take one run in a stage.


def plans(problem: Problem, gpu: Gpu) -> Iterator["DequantizingPlan"]:
    a, b = aligned_operands(problem)
    for tile in TILES:
        if quantization_of(problem).packing.bits == 4 or tile.k_bytes == _BYTE_STAGE:
            yield DequantizingPlan(problem, gpu, tile, problem.k, a, b, swap_ab=True)


def _without_tma(member: Member) -> Member:
    """Returns the parameters with an `AsyncBytes` in place of each array that has a tensor map."""
    match member:
        case dict() if "map" in member:
            return {name: member.get(name, 0) for name in ("matrices", "extent", "stage_lines")}
        case dict():
            return {name: _without_tma(inner) for name, inner in member.items()}
        case list():
            return list(map(_without_tma, member))
    return member


@dataclass(frozen=True)
class DequantizingPlan(MultistagePlan):
    pipeline: ClassVar[str] = "DequantizingPipeline"
    header: ClassVar[str] = "mainloop/dequantizing_pipeline.h"
    min_stages: ClassVar = 2  # A stage's copies all start in its first two steps.

    @functools.cached_property
    def weights(self) -> StagedWeights:
        return StagedWeights(self.problem, self.b, self.tile.m, self.tile_k)

    @property
    def subtile_m(self) -> int:
        return 16

    @property
    def stage_bytes(self) -> int:
        return self.tile.n * self.tile.k_bytes + self.weights.stage_bytes

    def pipeline_config(self) -> Config:
        return {
            "ByteBoxes": "jc::AsyncBytes",
            "ByteTiles": "jc::AsyncBytes",
            **self.weights.config(),
        }

    def operands(self) -> Struct:
        return {
            "activations": vector_operands(self.a)[0],
            **{name: _without_tma(x) for name, x in self.weights.arrays().items()},
            **self.weights.constants(),
            "row_index": self.problem.row_index._asdict(),
        }

    def fragment_cycles(self) -> float:
        tile = self.tile
        return max(
            tile.warps * tile.n * tile.k_bytes / SHARED_BYTES_PER_CYCLE,
            self.weights.expanding_cycles,
        )
