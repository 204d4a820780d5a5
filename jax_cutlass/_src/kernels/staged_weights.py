"""Quantised weights as a dequantising kernel's stage holds them (mainloop/code_readers.h)."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax_cutlass._src.ir.gemm import Quantization
from jax_cutlass._src.ir.packing import CODEBOOKS, Packing
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import packed, tma
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import NULL, Struct
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.scale_readers import ScaleReader, scale_reader
from jax_cutlass._src.kernels.source import CXX_TYPES, Config

_BOX_K = 128  # MMajorCodes::kBoxK
# These are the cycles to expand an int4 code whose scale is like the activations, and any other.
_PAIRED_CODE, _SINGLE_CODE = 0.016, 0.03


def quantization_of(problem: Problem) -> Quantization:
    assert problem.gemm.quantization is not None
    return problem.gemm.quantization


def aligned_operands(problem: Problem) -> tuple[Matrices, Matrices]:
    """Returns the activations and the codes, padded to lines of whole vectors."""
    a, b = tma.addressable(problem.a, problem.m, problem.k), problem.b
    is_packed = quantization_of(problem).padding is not None
    return a, b if is_packed else tma.addressable(b, problem.n, problem.k)


@dataclass(frozen=True)
class StagedWeights:
    problem: Problem
    codes: Matrices
    outputs: int  # A tile has so many, of all weights together,
    tile_k: int  # and a stage so much of K.

    @property
    def packing(self) -> Packing:
        return quantization_of(self.problem).packing

    @functools.cached_property
    def scales(self) -> ScaleReader:
        return scale_reader(self.problem, self._width, self.tile_k)

    @property
    def code_bytes(self) -> int:
        """Bytes that run along the outputs come in whole runs, however few the tile needs."""
        in_runs = self.packing.bits == 8 and not self.codes.k_major
        outputs = self.problem.accumulators * self.packing.run if in_runs else self.outputs
        return outputs * self.tile_k * self.packing.bits // 8

    @property
    def loaded_bytes(self) -> int:
        return self.code_bytes + sum(self.scales.box_bytes)

    @property
    def stage_bytes(self) -> int:
        return self.code_bytes + sum(round_up(x, tma.LINE_BYTES) for x in self.scales.box_bytes)

    @property
    def expanding_cycles(self) -> float:
        """Returns the time that an SM takes to expand a stage's codes."""
        scales = self.problem.gemm.rhs[0].scales.dtype.name
        in_pairs = self.packing.codes == "int4" and scales == self.problem.a.dtype
        return self.outputs * self.tile_k * (_PAIRED_CODE if in_pairs else _SINGLE_CODE)

    def config(self) -> Config:
        """Returns what the readers and the dequantizer need."""
        weights = self.problem.gemm.rhs[0]
        return {
            "Code": CXX_TYPES[self.packing.codes],
            "Scale": CXX_TYPES[weights.scales.dtype.name],
            "CodeReader": f"jc::{'K' if self.codes.k_major else 'M'}MajorCodes",
            "ScaleReader": self.scales.template,
            "kCodebookSize": len(self._codebook),
            "kZeroPoints": weights.zero_points is not None,
            "kTensorScale": weights.tensor_scale is not None,
            **self.scales.config(),
        }

    def arrays(self) -> Struct:
        """Returns the parameters of the readers."""
        return {"codes": [*self._code_operands()], "scales": self.scales.params()}

    def constants(self) -> Struct:
        """Returns the parameters of the dequantizer."""
        factors: Any = tuple(x.tensor_scale or NULL for x in self.problem.gemm.rhs)
        matrices = packed.beside_weights(self.problem, factors, "float32", 1, 1)
        return {
            "tensor_scales": [*matrices.tensor_refs()],
            "codebook": [struct.pack("<f", value) for value in self._codebook],
        }

    @property
    def _width(self) -> int:
        """Returns the outputs that a tile has of each weight."""
        return self.outputs // self.problem.accumulators

    @property
    def _codebook(self) -> Sequence[float]:
        return CODEBOOKS.get(self.packing.codes, [0])  # An array in C++ cannot be empty.

    def _code_operands(self) -> list[Struct]:
        problem, run, (rows, columns) = self.problem, self.packing.run, packed.shape(self.problem)
        if quantization_of(problem).padding is None:
            return tma.operands(self.codes, problem.batch, (rows, columns), self._width)
        down, across = (self.tile_k, self._width) if self.codes.k_major else (self._width, _BOX_K)
        if self.packing.bits == 8:
            return packed.byte_codes(problem, across)
        run_bytes = run * self.packing.bits // 8
        runs, line = ceil_div(rows, run), run_bytes * columns
        matrices = packed.beside_weights(problem, problem.b.buffers, "int8", line, runs)
        box = (run_bytes * across, down // run)
        return tma.unswizzled(matrices, problem.batch, runs, box)
