"""Hopper's family for two fp8 operands, with any block scales (mainloop/promoting_mainloop.h).

Tensor cores accumulate fp8 products in about 14 bits. So each stage is accumulated on its own, and
then scaled and added in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.dtypes import FP8_TYPES, PLAIN_TYPES
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.packing import block_count
from jax_cutlass._src.kernels import packed
from jax_cutlass._src.kernels.families import hopper
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, divisor
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config
from jax_cutlass._src.kernels.warp_specialized import HopperTile, why_no_wgmma

# A tile needs registers for two sets of accumulators, and must lie in one block of scales.
TILES = (
    HopperTile(256, 128, cluster=2),
    HopperTile(256, 128),
    HopperTile(128, 128),
    HopperTile(128, 64),
    HopperTile(64, 128, ping_pong=True),
    HopperTile(64, 64, ping_pong=True),
)


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    gemm = problem.gemm
    if not gemm.lhs.dtype == gemm.rhs[0].dtype in FP8_TYPES:
        return f"kernels do not multiply {gemm.lhs.dtype} by {gemm.rhs[0].dtype}"
    if reason := why_no_wgmma(problem, gpu, "our kernels for 4-bit and 8-bit operands"):
        return reason
    if gemm.dtype.name not in PLAIN_TYPES:
        return f"kernels do not make {gemm.dtype.name} from {gemm.lhs.dtype}"
    if not gemm.allows_tf32:
        return "tensor cores add fp8 products less precisely than was asked for"
    return None


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return not problem.gemm.semiring and not {problem.a.dtype, problem.b.dtype}.isdisjoint(
        FP8_TYPES
    )


def plans(problem: Problem, gpu: Gpu) -> Iterator["Fp8Plan"]:
    for a, b, _ in hopper.operand_forms(problem):
        for tile in TILES:
            plan = Fp8Plan(problem, gpu, tile, problem.k, a, b)
            yield from plan.variants(may_split=tile in hopper.SPLITTING_TILES)


@dataclass(frozen=True)
class Fp8Plan(hopper.HopperPlan):
    mainloop: ClassVar[str] = "PromotingMainloop"
    header: ClassVar[str] = "mainloop/promoting_mainloop.h"

    @property
    def is_scaled(self) -> bool:
        """Returns whether scales change along K. Those that do not are a part of the epilogue."""
        return self.problem.gemm.lhs.scales is not None

    @property
    def name(self) -> str:
        return super().name + "_scaled" * self.is_scaled

    @property
    def stores_sectors(self) -> bool:
        """Returns False for the largest tile with block scales, which would spill registers.

        That mainloop also holds the scales and a second set of accumulators.
        """
        return super().stores_sectors and not (self.is_scaled and self.thread_accumulators > 64)

    def mainloop_config(self) -> Config:
        return {"kScaled": self.is_scaled}

    def operands(self) -> Struct:
        return {"codes": super().operands(), "scales": [*self._block_scales()]}

    def _block_scales(self) -> list[Struct]:
        """Returns the `BlockScales` of A, and then those of each weight."""
        problem, gemm, k = self.problem, self.problem.gemm, self.problem.k
        if not (self.is_scaled and gemm.lhs.quantization and gemm.quantization):
            unused = self.a.tensor_refs()[0]
            return [{"matrices": unused, "block_k": divisor(1), "block_n": divisor(1)}] * (
                1 + len(gemm.rhs)
            )

        def scales(matrices: Matrices, block_k: int, block_n: int) -> list[Struct]:
            blocks = {
                "block_k": packed.block_divisor(block_k),
                "block_n": packed.block_divisor(block_n),
            }
            return [{"matrices": ref, **blocks} for ref in matrices.tensor_refs()]

        (_, lhs_k), (block_k, block_n) = (
            gemm.lhs.quantization.packing.block,
            gemm.quantization.packing.block,
        )
        stride, *steps = (
            x // k * block_count(k, lhs_k) for x in (problem.a.stride, *problem.a.batch_strides)
        )
        of_lhs = Matrices((gemm.lhs.scales,), "float32", stride, tuple(steps))
        buffers, line = tuple(x.scales for x in gemm.rhs), block_count(problem.n, block_n)
        of_weights = packed.beside_weights(
            problem, buffers, "float32", line, block_count(k, block_k)
        )
        return scales(of_lhs, lhs_k, 1) + scales(of_weights, block_k, block_n)
