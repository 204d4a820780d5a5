"""Hopper's family for `TF32_TF32_F32_X3` (mainloop/three_pass_mainloop.h).

Each float32 operand is a high and a low part, and all products of parts but the two low ones' are
added. kernel/operand_split.h splits the kernel's second operand ahead, and the mainloop its first.
Values under 2^-113 lose bits, and products over 2^139 may give NaN.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from jax_cutlass._src.ir.gpu import WARP, Gpu
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost, tma
from jax_cutlass._src.kernels.buffers import Argument, Workspace
from jax_cutlass._src.kernels.families import hopper
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, batch_shape, divisor
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config, Launch
from jax_cutlass._src.kernels.warp_specialized import HopperTile, why_no_wgmma

# The narrow tile has the registers for compensated summation, and errs less than XLA's own kernels.
# The wide ones err a tenth of what cuBLAS does, which XLA calls if no side is short.
COMPENSATED_TILE = HopperTile(128, 64)
WIDE_TILES = (HopperTile(128, 128, cluster=2), HopperTile(128, 128))
_LONG_SIDE = 2048
_SPLIT_TILE, _SPLIT_THREADS = 64, 8 * WARP


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    if not is_exclusive(problem, gpu):
        return "it is not a product in three passes"
    return why_no_wgmma(problem, gpu, "our kernels for three passes")


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return problem.tensor_cores and problem.gemm.algorithm == "TF32_TF32_F32_X3"


def plans(problem: Problem, gpu: Gpu) -> Iterator["ThreePassPlan"]:
    m, n, k = problem.m, problem.n, problem.k
    forms = [(tma.addressable(problem.a, m, k), _parts(problem, problem.b, n), False)]
    if problem.accumulators == 1:
        forms.append((_parts(problem, problem.a, m), tma.addressable(problem.b, n, k), True))
    is_large = min(m, n, k) >= _LONG_SIDE and not problem.gemm.batch_invariant
    for a, b, swap_ab in forms:
        for tile in WIDE_TILES if is_large else [COMPENSATED_TILE]:
            plan = ThreePassPlan(problem, gpu, tile, k, a, b, swap_ab=swap_ab)
            yield from plan.variants(may_split=tile in hopper.SPLITTING_TILES)


def _parts(problem: Problem, operand: Matrices, lines: int) -> Matrices:
    """Returns the workspaces for the high parts of the operand's arrays, then the low ones."""
    pitch, batch = round_up(problem.k, tma.LINE_BYTES // 4), operand.own_batch(problem.batch)
    strides = (pitch * lines * math.prod(batch[:i]) * (size > 1) for i, size in enumerate(batch))
    buffers = (
        Workspace(
            f"{part}{x.index}", math.prod(batch) * lines * pitch, f"splits {x.name} into two parts"
        )
        for part in ("high", "low")
        for x in operand.buffers
        if isinstance(x, Argument)
    )
    return Matrices(tuple(buffers), operand.dtype, pitch, tuple(strides), k_major=True)


@dataclass(frozen=True)
class ThreePassPlan(hopper.HopperPlan):
    mainloop: ClassVar[str] = "ThreePassMainloop"
    header: ClassVar[str] = "mainloop/three_pass_mainloop.h"
    passes: ClassVar[int] = 3
    reduces_in_float64: ClassVar[bool] = True

    @property
    def b_lines(self) -> int:
        return 2 * self.tile.n

    @property
    def a_in_registers(self) -> bool:
        return True

    @property
    def chunk_n(self) -> int:
        return 1

    @property
    def warp_tiles(self) -> int:
        return 0

    @property
    def slot_shape(self) -> None:
        """Its two sets of accumulators leave no registers for a reducer."""

    @property
    def name(self) -> str:
        return super().name + "_three_pass"

    def mainloop_config(self) -> Config:
        """The left operand's low part is added first, so that no layout changes the bits."""
        low_first_a = self.problem.swapped == self.swap_ab
        return {"kLowFirstA": low_first_a, "kCompensated": self.tile == COMPENSATED_TILE}

    def tma_operands(self, operand: Matrices, outer: int, lines: int) -> list[Struct]:
        """The parts move as bits, since TMA would round float32 to TF32."""
        return super().tma_operands(replace(operand, dtype="uint32"), outer, lines)

    def copy_cycles(self) -> float:
        """Splitting writes twice what it reads."""
        size = self.problem.array_bytes[0 if self.swap_ab else 1]
        return super().copy_cycles() + cost.copy_cycles(size * 3 // 2, self.gpu)

    def prologue(self) -> list[Launch]:
        problem = self.problem
        given, parts = (problem.a, self.a) if self.swap_ab else (problem.b, self.b)
        lines, batch = problem.m if self.swap_ab else problem.n, given.own_batch(problem.batch)
        along, across = ceil_div(parts.stride, _SPLIT_TILE), ceil_div(lines, _SPLIT_TILE)
        return [
            Launch(
                name="jc_operand_split",
                template="OperandSplit<Config>",
                headers=["kernel/operand_split.h"],
                config={"kThreads": _SPLIT_THREADS, "kTile": _SPLIT_TILE},
                params={
                    "source": source,
                    "parts": list(parts.buffers[i :: len(given.buffers)]),
                    "k_major": int(given.k_major),
                    "lines": lines,
                    "k": problem.k,
                    "pitch": parts.stride,
                    "blocks_along": divisor(along),
                    "blocks_across": divisor(across),
                    "batch": batch_shape(batch),
                },
                grid=(along * across * math.prod(batch), 1, 1),
                threads=_SPLIT_THREADS,
            )
            for i, source in enumerate(given.tensor_refs())
        ]
