"""The ways in which mainloop/scale_readers.h finds the scales of quantised weights."""

import abc
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import packed, tma
from jax_cutlass._src.kernels.buffers import Repacking
from jax_cutlass._src.kernels.params import NULL, Int64, Member, Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config


@dataclass(frozen=True)
class ScaleReader(abc.ABC):
    problem: Problem
    width: int  # A tile has so many outputs of each weight,
    tile_k: int  # and a stage so much of K.

    template: ClassVar[str]

    @abc.abstractmethod
    def params(self) -> Struct:
        """Returns its `Params`."""

    def config(self) -> Config:
        return {"kScaleK": self.scale_k}

    @property
    def box(self) -> tuple[int, int]:
        """Returns the lines that an array of scales has in a stage, and the entries in each."""
        return 0, 0

    @property
    def arrays(self) -> list[list[Any]]:
        """Returns each weight's scales, with any zero points."""
        return [[x.scales, *filter(None, [x.zero_points])] for x in self.problem.gemm.rhs]

    @property
    def box_bytes(self) -> list[int]:
        """Returns what each of those arrays has in a stage."""
        return [math.prod(self.box) * x.dtype.itemsize for own in self.arrays for x in own]

    @property
    def scale_k(self) -> int:
        """Returns how many values of K in a stage share a scale."""
        block = self.problem.gemm.scale_block[0]
        return self.tile_k if block == WHOLE else math.gcd(block, self.tile_k)


class _InBoxes(ScaleReader):
    def params(self) -> Struct:
        problem, (box_lines, entries), gemm = self.problem, self.box, self.problem.gemm

        def boxes(array: Any) -> Member:
            (*_, lines, line), size = array.shape, array.dtype.itemsize
            if (pitch := round_up(line, tma.ALIGNMENT // size)) != line:
                array = replace(array, repacking=Repacking(line, 1, pitch))
            matrices = packed.beside_weights(problem, (array,), "int8", size * pitch, lines)
            return tma.unswizzled(matrices, problem.batch, lines, (size * entries, box_lines))[0]

        return {
            "arrays": [[*map(boxes, own)] for own in self.arrays],
            "block_rows": packed.block_divisor(gemm.scale_block[gemm.contracts_columns]),
        }


class StagedScales(_InBoxes):
    template = "jc::StagedScales"

    @property
    def box(self) -> tuple[int, int]:
        return self.tile_k // self.scale_k, self.width


class ScalesAlongK(_InBoxes):
    template = "jc::ScalesAlongK"

    def config(self) -> Config:
        return {"kScaleLines": self.box[0]}

    @property
    def box(self) -> tuple[int, int]:
        block = self.problem.gemm.scale_block[1]
        if block == WHOLE:
            return 1, self.tile_k
        latest_start = block - math.gcd(block, self.width)
        return ceil_div(latest_start + self.width, block), self.tile_k


class GlobalScales(ScaleReader):
    template = "jc::GlobalScales"

    def params(self) -> Struct:
        gemm = self.problem.gemm
        (block_k, block_n), scales = gemm.scale_block, tuple(x.scales for x in gemm.rhs)
        *_, lines, line = scales[0].shape
        along_k, along_n = (1, line) if gemm.contracts_columns else (line, 1)
        matrices = packed.beside_weights(self.problem, scales, scales[0].dtype.name, line, lines)
        return {
            "scales": [*replace(matrices, stride=along_k).tensor_refs()],
            "zero_points": [x.zero_points or NULL for x in gemm.rhs],
            "output_stride": Int64(along_n),
            "block_outputs": packed.block_divisor(block_n),
            "block_k": packed.block_divisor(block_k),
        }


def scale_reader(problem: Problem, width: int, tile_k: int) -> ScaleReader:
    """Returns a reader that has the scales come with each stage, if TMA can fetch them."""
    gemm, staged = problem.gemm, StagedScales(problem, width, tile_k)
    block_k, block_n = gemm.scale_block
    if block_k == 1:
        return ScalesAlongK(problem, width, tile_k)
    is_aligned = all(problem.n * x.dtype.itemsize % tma.ALIGNMENT == 0 for x in staged.arrays[0])
    is_even = block_k in (WHOLE, staged.scale_k) or staged.scale_k == tile_k
    if block_n == 1 and is_aligned and is_even and not gemm.contracts_columns:
        return staged
    return GlobalScales(problem, width, tile_k)
