"""The SIMT family (kernel/simt_gemm.h), which takes any type and any semiring without tensor cores.

The main tile is small, with four blocks on an SM. They hide each other's prologues and epilogues,
and no larger tile gained over 3% on an H100. Alignment is tested in the kernel, because XLA may
pass a slice from the middle of a buffer.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax_cutlass._src.ir.dtypes import accumulator_dtype, registers
from jax_cutlass._src.ir.function import Function
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.pipelined import PipelineCosts, PipelinedPlan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import CXX_TYPES, Launch
from jax_cutlass._src.kernels.term import term_of


class SimtTile(NamedTuple):
    """A block's tile, and a thread's part of it."""

    m: int
    n: int
    k: int
    thread_m: int
    thread_n: int
    lanes_m: int  # So many of a warp's lanes lie along M.
    slices: int  # These groups of warps split each stage's K between them.
    stages: int  # This holds with cp.async. Loading through registers takes two.
    min_blocks: int  # This launch bound caps a thread's registers.
    k_major: bool = False  # K-major operands stay so in shared memory.

    @property
    def threads(self) -> int:
        return self.m * self.n * self.slices // (self.thread_m * self.thread_n)


# These are the tiles for values of one, two and four registers, each with its relative speed at
# multiplying. The speeds for two registers are fitted to complex64.
# fmt: off
TILES = {
    1: {
        #        m    n    k   thread lanes slices stages blocks
        SimtTile(64,  128, 16, 8, 8,  4,    1,     2,     4): 0.957,
        SimtTile(64,  128, 32, 8, 16, 4,    4,     3,     1): 0.869,
        SimtTile(64,  64,  16, 8, 8,  4,    1,     2,     8): 1.06,
        SimtTile(64,  64,  32, 8, 8,  4,    4,     3,     2): 0.911,
        SimtTile(32,  128, 32, 8, 8,  4,    4,     3,     2): 0.956,
        SimtTile(32,  64,  64, 8, 8,  4,    8,     3,     1): 0.933,
        SimtTile(128, 32,  32, 8, 8,  8,    4,     3,     2): 0.884,
        SimtTile(32,  32,  32, 4, 4,  4,    1,     2,     12, k_major=True): 0.941,
        SimtTile(32,  16,  16, 4, 4,  8,    1,     2,     20, k_major=True): 1.16,
        SimtTile(128, 16,  16, 4, 4,  8,    1,     3,     6, k_major=True): 0.742,
        SimtTile(32,  16,  64, 4, 4,  8,    4,     4,     4, k_major=True): 0.749,
        SimtTile(16,  32,  64, 4, 4,  4,    4,     4,     4, k_major=True): 0.818,
        SimtTile(16,  128, 32, 4, 4,  4,    1,     3,     3, k_major=True): 0.823,
    },
    2: {
        SimtTile(32,  64,  16, 4, 4,  4,    1,     2,     4): 1.03,
        SimtTile(16,  128, 16, 4, 4,  4,    1,     3,     3): 1.08,
        SimtTile(32,  16,  16, 4, 4,  8,    1,     2,     12): 1.2,
    },
    4: {SimtTile(32,  64,  8,  4, 4,  4,    1,     2,     2): 1.0},
}
# fmt: on
# Slices serve so few rows better than these tiles, but batch_invariant rules slices out.
_INVARIANT_TILES = {SimtTile(32, 128, 16, 8, 8, 4, 1, 2, 8): 1.05}

_VECTOR = 4
_SMALL_THREAD_TILE = 16
_MIN_PAIR_N = 64  # Half of a narrower row does not cover the banks of shared memory.
# A thread's unrolled copies of a semiring's function must fit the instruction cache.
_MAX_LOOP_INSTRUCTIONS = 1024
_MAX_UNROLLED_INSTRUCTIONS = 48  # A longer visitor that reduces takes one row at a time.
# A term of each type costs so many float32 multiply-adds.
_TERM_COSTS = {"float32": 1, "int32": 2, "uint32": 2, "float64": 2, "complex64": 4}
_OTHER_TERM_COST = 8
_SEMIRING_SPEED = 0.95  # No tile is faster than the main one at a semiring's terms.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    return None


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return True


def plans(problem: Problem, gpu: Gpu) -> Iterator["SimtPlan"]:
    semiring = problem.gemm.semiring
    instructions = semiring.multiply.function.instructions + 1 if semiring else 1
    most = max(_SMALL_THREAD_TILE, _MAX_LOOP_INSTRUCTIONS // instructions)
    if _has_more_operands(problem):  # Each may take a register beside each accumulator.
        most = _SMALL_THREAD_TILE
    for tile in _speeds(problem):
        if (
            tile.thread_m * tile.thread_n <= most
            and not (problem.gemm.batch_invariant and tile.slices > 1)
            and not (problem.accumulators == 2 and tile.n < _MIN_PAIR_N)
        ):
            yield from SimtPlan(problem, gpu, tile, problem.k).variants(may_split=True)


def _has_more_operands(problem: Problem) -> bool:
    return bool(problem.gemm.semiring and problem.gemm.semiring.operands)


def _speeds(problem: Problem) -> dict[SimtTile, float]:
    """Returns the problem's tiles, each with its relative speed."""
    has_more = problem.gemm.batch_invariant and problem.is_ordinary
    return TILES[problem.registers] | (_INVARIANT_TILES if has_more else {})


@dataclass(frozen=True)
class SimtPlan(PipelinedPlan):
    tile: SimtTile

    costs: ClassVar = PipelineCosts
    l1_readers: ClassVar = 256  # With fewer, no SM reads the matrix twice.

    @property
    def family(self) -> str:
        semiring = self.problem.gemm.semiring
        return f"semiring_{semiring.reduce}" if semiring else "simt"

    @functools.cached_property
    def uses_cp_async(self) -> bool:
        """Returns whether operands go straight to shared memory, which cannot convert them."""
        dtypes = (self.problem.a.dtype, self.problem.b.dtype)
        return self.gpu.has_cp_async and all(accumulator_dtype(x) == x for x in dtypes)

    @property
    def stages(self) -> int:
        return self.tile.stages if self.uses_cp_async else 2

    @property
    def min_blocks(self) -> int:
        """Some kernels need more registers, for loads, segments, or their operands' values."""
        blocks, a, b = self.tile.min_blocks, self.problem.a, self.problem.b
        halved = (self.tile.k_major and a.k_major and b.k_major) or not self.uses_cp_async
        halved |= self.segment_k > 0 or _has_more_operands(self.problem)
        return min(self.gpu.max_blocks, (blocks + 1) // 2 if halved else blocks)

    @property
    def slot_shape(self) -> tuple[int, int] | None:
        """A thread must hold whole sums, and the same columns of each weight."""
        tile, parts = self.tile, self.problem.accumulators
        fits = tile.slices == 1 and tile.thread_n >= _VECTOR * parts
        return (tile.m, tile.n // parts) if fits else None

    @property
    def shared_floats(self) -> int:
        tile, a, b = self.tile, self.problem.a, self.problem.b

        def elements(outer: int, k_major: bool) -> int:
            if k_major and tile.k_major:
                return outer * (tile.k + 1)
            return tile.k * (outer + _VECTOR if k_major and outer % 8 == 0 else outer)

        stage = registers(a.dtype) * elements(tile.m, a.k_major)
        stage += registers(b.dtype) * elements(tile.n, b.k_major)
        if self.visitor.reducers:
            rows, columns = (self.visitor.state_words(keeps_rows=x) for x in (True, False))
            tables = rows * (tile.n // tile.thread_n) * (tile.m + 1)
            tables += (
                columns * (tile.m // tile.thread_m) * (tile.n // self.problem.accumulators + 1)
            )
            return max(self.stages * stage, tables)
        epilogue = tile.slices * (tile.m * _VECTOR // tile.thread_m) * (tile.n + _VECTOR)
        return max(self.stages * stage, registers(self.problem.accumulator_dtype) * epilogue)

    def kernel_cycles(self) -> float:
        problem, speed = self.problem, _speeds(self.problem)[self.tile]
        if semiring := problem.gemm.semiring:
            instructions = semiring.multiply.function.instructions + 1
            term = instructions * problem.registers / min(speed, _SEMIRING_SPEED)
        else:
            term = _TERM_COSTS.get(problem.accumulator_dtype, _OTHER_TERM_COST) / speed
        transposes = self.uses_cp_async and not self.tile.k_major
        return self.compute_bound_cycles(term, transposes_operands=transposes)

    def launch(self) -> Launch:
        problem, tile, header = self.problem, self.tile, "kernel/simt_gemm.h"
        config: dict[str, str | int] = {
            "ValueA": CXX_TYPES[accumulator_dtype(problem.a.dtype)],
            "ValueB": CXX_TYPES[accumulator_dtype(problem.b.dtype)],
            "Reduction": self.reduction,
            "kThreadM": tile.thread_m,
            "kThreadN": tile.thread_n,
            "kLanesM": tile.lanes_m,
            "kKMajorShared": tile.k_major,
            "kAsync": self.uses_cp_async,
            "kUnrolled": self.visitor.instructions <= _MAX_UNROLLED_INSTRUCTIONS,
        }
        if problem.gemm.semiring is None:
            return self.pipelined_launch("SimtGemm<Config, jc::SimtWarpOp>", header, config, {}, [])
        term = term_of(problem)
        config |= {"Term": "SemiringTerm<Config>", "kUnroll": self._unroll(term.function)}
        template = "SimtGemm<Config, jc::SemiringWarpOp>"
        return self.pipelined_launch(template, header, config, term.params, [term.source])

    def _unroll(self, term: Function) -> int:
        tile = self.tile
        step = tile.thread_m * tile.thread_n * (term.instructions + 1)
        most = min(_MAX_LOOP_INSTRUCTIONS // step, tile.k // tile.slices // 2)
        # With eight steps, the loads of further operands would spill registers.
        counts = (4, 2) if _has_more_operands(self.problem) else (8, 4, 2)
        return next((count for count in counts if count <= most), 1)
