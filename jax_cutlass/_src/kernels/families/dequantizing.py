"""Hopper's family for quantised weights and 16-bit activations (mainloop/dequantizing_mainloop.h).

It swaps the operands, so that the weights pass through registers and are expanded there. A tile's M
therefore counts the weights' outputs, and its N the activations' rows.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jax_cutlass._src.ir.gemm import Quantization
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.packing import CODEBOOKS, Packing
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost, packed, tma
from jax_cutlass._src.kernels.params import NULL, Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.scale_readers import ScaleReader, scale_reader
from jax_cutlass._src.kernels.source import CXX_TYPES, Config
from jax_cutlass._src.kernels.warp_specialized import (
    HopperCosts,
    HopperTile,
    WarpSpecializedPlan,
    why_no_wgmma,
)

# Other tiles, such as 256 x 128, gained nothing.
TILES = tuple(HopperTile(128, n, cluster=2 if n > 128 else 1) for n in (16, 32, 64, 128, 192, 256))

_MAX_GATHERED_ROWS = 128  # Each of the producer's threads holds the index of one.
_BOX_K = 128  # MMajorCodes::kBoxK


class DequantizingCosts(HopperCosts):
    paired_code = 0.016  # This is for expanding an int4 code whose scale is like the activations,
    single_code = 0.03  # and this for any other.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    if not is_exclusive(problem, gpu):
        return "its weights are not quantised on their own"
    return why_no_wgmma(problem, gpu, "our kernels for 4-bit and 8-bit operands")


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return problem.gemm.quantization is not None and problem.gemm.quantization.dtype is not None


def plans(problem: Problem, gpu: Gpu) -> Iterator["DequantizingPlan"]:
    """Without splits, every tile adds a row's terms in the same order."""
    a, b = tma.addressable(problem.a, problem.m, problem.k), problem.b
    if _quantization(problem).padding is None:
        b = tma.addressable(b, problem.n, problem.k)
    for tile in (x for x in TILES if not a.row_index or x.n <= _MAX_GATHERED_ROWS):
        own = tile._replace(cluster=1) if problem.ragged else tile
        plan = DequantizingPlan(problem, gpu, own, problem.k, a, b, swap_ab=True)
        yield from plan.variants(may_split=tile.cluster == 1)


def _quantization(problem: Problem) -> Quantization:
    assert problem.gemm.quantization is not None
    return problem.gemm.quantization


@dataclass(frozen=True)
class DequantizingPlan(WarpSpecializedPlan):
    costs: ClassVar = DequantizingCosts
    mainloop: ClassVar[str] = "DequantizingMainloop"
    header: ClassVar[str] = "mainloop/dequantizing_mainloop.h"

    @property
    def packing(self) -> Packing:
        return _quantization(self.problem).packing

    @property
    def tile_k(self) -> int:
        """A narrow tile's stage has too little work unless it has 16 KB of codes."""
        return 256 if self.packing.bits == 4 and self.tile.n <= 32 else 128

    @functools.cached_property
    def scales(self) -> ScaleReader:
        return scale_reader(self.problem, self._width, self.tile_k)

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
        scales = sum(round_up(size, tma.LINE_BYTES) for size in self.scales.box_bytes)
        return 2 * self.tile.n * self.tile_k + self._code_bytes + scales

    @property
    def _width(self) -> int:
        """Returns the outputs that a tile has of each weight."""
        return self.tile.m // self.problem.accumulators

    @property
    def _code_bytes(self) -> int:
        """Each weight's bytes come in whole runs, even if the tile has half as many outputs."""
        runs = self.problem.accumulators if self.packing.bits == 8 and not self.b.k_major else 1
        return runs * self.tile.m * self.tile_k * self.packing.bits // 8

    @property
    def _codebook(self) -> Sequence[float]:
        return CODEBOOKS.get(self.packing.codes, [0])  # An array in C++ cannot be empty.

    def mainloop_config(self) -> Config:
        weights = self.problem.gemm.rhs[0]
        return {
            "Code": CXX_TYPES[self.packing.codes],
            "Scale": CXX_TYPES[weights.scales.dtype.name],
            "CodeReader": f"jc::{'K' if self.b.k_major else 'M'}MajorCodes",
            "ScaleReader": self.scales.template,
            "kTileK": self.tile_k,
            "kCodebookSize": len(self._codebook),
            "kZeroPoints": weights.zero_points is not None,
            "kTensorScale": weights.tensor_scale is not None,
            **self.scales.config(),
        }

    def operands(self) -> Struct:
        problem, tile = self.problem, self.tile
        rows = tile.n if tile.cluster > 1 else min(tile.n, problem.m)
        extent = (problem.k, problem.row_index.table_rows or problem.m)
        loaded = self._code_bytes + sum(self.scales.box_bytes)
        loaded += 0 if self.a.row_index else 2 * rows * self.tile_k
        factors: Any = tuple(x.tensor_scale or NULL for x in problem.gemm.rhs)
        return {
            "activations": tma.operands(self.a, problem.batch, extent, rows // tile.cluster)[0],
            "codes": [*self._codes()],
            "scales": self.scales.params(),
            "transaction_bytes": loaded,
            "tensor_scales": [
                *packed.beside_weights(problem, factors, "float32", 1, 1).tensor_refs()
            ],
            "codebook": [struct.pack("<f", value) for value in self._codebook],
            "row_index": problem.row_index._asdict(),
        }

    def _codes(self) -> list[Struct]:
        """Returns the `Operand` of mainloop/code_readers.h for each weight."""
        problem, run, (rows, columns) = self.problem, self.packing.run, packed.shape(self.problem)
        if _quantization(problem).padding is None:
            return tma.operands(self.b, problem.batch, (rows, columns), self._width)
        down, across = (self.tile_k, self._width) if self.b.k_major else (self._width, _BOX_K)
        if self.packing.bits == 8:
            return packed.byte_codes(problem, across)
        run_bytes = run * self.packing.bits // 8
        runs, line = ceil_div(rows, run), run_bytes * columns
        matrices = packed.beside_weights(problem, problem.b.buffers, "int8", line, runs)
        box = (run_bytes * across, down // run)
        return tma.unswizzled(matrices, problem.batch, runs, box)

    def step_cycles(self, waves: int) -> float:
        tile, costs, codes = self.tile, DequantizingCosts, self.tile.m * self.tile_k
        scales = self.problem.gemm.rhs[0].scales.dtype.name
        in_pairs = self.packing.codes == "int4" and scales == self.a.dtype
        loaded = self._code_bytes + 2 * min(tile.n, self.problem.m) * self.tile_k * tile.own_share
        return cost.overlapped(
            costs.overlap,
            costs.mma * 2 * codes * tile.n / cost.TENSOR_CORE_BYTES,
            costs.l2_byte * costs.drift * loaded,
            costs.step_latency + codes * (costs.paired_code if in_pairs else costs.single_code),
        )
