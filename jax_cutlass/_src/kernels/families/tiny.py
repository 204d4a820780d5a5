"""The family for batches of tiny matrices (kernel/tiny_gemm.h), which moves many as one run."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES, NARROW_TYPES
from jax_cutlass._src.ir.gpu import WARP, Gpu
from jax_cutlass._src.ir.sizes import MAX_EXTENT, ceil_div, round_up
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.invariance import segment_k
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, divisor
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import CXX_TYPES, Launch

TILES = (3, 4, 5)  # A thread computes a square of results with one of these sides.

_THREADS = 8 * WARP
# A prefetch helps if it runs this far ahead for each SM, in blocks and in bytes of their operands.
# Blocks that leave memory idle for longer take the larger number of bytes.
_MIN_PREFETCH_BLOCKS, _MAX_PREFETCH_BLOCKS = 2, 4
_PREFETCH_BYTES, _IDLE_PREFETCH_BYTES = 56 * 1024, 84 * 1024
_IDLE_INTENSITY = 10  # Memory idles from so many multiply-adds for each element of the operands.


class TinyCosts(cost.CudaCoreCosts):
    multiply_add = 0.189  # This and the next are for one warp's instruction.
    shared_load = 0.642
    element = 0.0689  # This is for moving one element in or out.
    latency = 2480.0
    step_latency = 13.4
    narrow = 0.298  # 16-bit operands are slower than float32 by this share.


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    def is_dense(matrices: Matrices, lines: int, line: int) -> bool:
        whole = lines == 1 or matrices.stride == line
        return whole and matrices.batch_strides in ((0,), (lines * line,))

    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b
    takes = (
        problem.is_plain
        and problem.accumulators == 1
        and not segment_k(problem)
        and problem.matrices <= MAX_EXTENT
        and is_dense(a, *((m, k) if a.k_major else (k, m)))
        and is_dense(b, *((n, k) if b.k_major else (k, n)))
        and is_dense(problem.out, m, n)
    )
    return None if takes else "the kernel for tiny matrices takes one dense batch of floats"


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return False


def plans(problem: Problem, gpu: Gpu) -> Iterator["TinyPlan"]:
    for tile in TILES:
        most = _THREADS // (ceil_div(problem.m, tile) * ceil_div(problem.n, tile))
        # Four matrices of any size are whole vectors, which keeps every block's run aligned.
        counts = {count // 4 * 4 or count for count in (most, most // 2, most // 4, most // 16)}
        for count in sorted(counts - {0}):
            if gpu.fits((plan := TinyPlan(problem, gpu, tile, count)).shared_floats):
                yield plan


class _Region(NamedTuple):
    """A block's matrices of one array in shared memory, counted in floats."""

    first: int
    size: int
    matrices: int

    @property
    def padding(self) -> int:
        """Neighbouring threads read the same element of neighbouring matrices.

        An odd number of vectors between those spreads the reads over the banks.
        """
        return 4 if self.size % 8 == 0 else 0

    @property
    def end(self) -> int:
        return self.first + round_up(self.matrices * (self.size + self.padding), 4)

    def params(self) -> Struct:
        return {"first": self.first, "size": divisor(self.size), "padding": self.padding}


@dataclass(frozen=True)
class TinyPlan(Plan):
    tile: int
    block_matrices: int

    costs: ClassVar = TinyCosts

    @functools.cached_property
    def regions(self) -> tuple[_Region, _Region, _Region]:
        """Returns those of A, of B and of the results, which lie over the operands."""

        def region(first: int, matrices: Matrices, size: int) -> _Region:
            return _Region(first, size, self.block_matrices if any(matrices.batch_strides) else 1)

        problem = self.problem
        a = region(0, problem.a, problem.m * problem.k)
        b = region(a.end, problem.b, problem.k * problem.n)
        return a, b, region(0, problem.out, problem.m * problem.n)

    @property
    def shared_floats(self) -> int:
        """A thread at the edge reads on past the last matrix."""
        return max(self.regions[1].end + round_up(self.tile, 4), self.regions[2].end)

    @property
    def min_blocks(self) -> int:
        """Older GPUs' instructions need more registers for the largest tile."""
        return 4 if self.gpu.capability >= 90 or self.tile < max(TILES) else 3

    @property
    def prefetch_distance(self) -> int:
        """Returns a number of matrices. That of the whole batch prefetches nothing."""
        problem, m, n = self.problem, self.problem.m, self.problem.n
        block_bytes = sum(
            self.block_matrices * lines * problem.k * ELEMENT_BYTES[operand.dtype]
            for operand, lines in ((problem.a, m), (problem.b, n))
            if any(operand.batch_strides)
        )
        converts = {problem.a.dtype, problem.b.dtype} != {"float32"}  # It loads through registers.
        idles = converts or m * n >= _IDLE_INTENSITY * (m + n)
        blocks = (_IDLE_PREFETCH_BYTES if idles else _PREFETCH_BYTES) // max(block_bytes, 1)
        if blocks < _MIN_PREFETCH_BLOCKS:
            return problem.matrices
        return min(blocks, _MAX_PREFETCH_BLOCKS) * self.gpu.sms * self.block_matrices

    @property
    def name(self) -> str:
        problem = self.problem
        signature = self.signature(problem.visitor, problem.a.k_major, problem.b.k_major)
        return f"jc_tiny_{signature}_{self.tile}x{self.tile}"

    def describe(self) -> str:
        return f"kernel {self.name}, matrices per block {self.block_matrices}"

    @functools.cached_property
    def launches(self) -> list[Launch]:
        problem, (a, b, out) = self.problem, self.regions

        def operand(matrices: Matrices, region: _Region) -> Struct:
            batched = int(any(matrices.batch_strides))
            return {"data": matrices.buffers[0], "region": region.params(), "batched": batched}

        launch = Launch(
            name=self.name,
            template="TinyGemm<Config>",
            headers=["kernel/tiny_gemm.h"],
            definitions=problem.visitor.definitions(),
            config={
                "ElementA": CXX_TYPES[problem.a.dtype],
                "ElementB": CXX_TYPES[problem.b.dtype],
                "Visitor": problem.visitor.cxx,
                "kThreadTile": self.tile,
                "kThreads": _THREADS,
                "kMinBlocks": self.min_blocks,
                "kKMajorA": problem.a.k_major,
                "kKMajorB": problem.b.k_major,
            },
            params={
                "a": operand(problem.a, a),
                "b": operand(problem.b, b),
                "results": out.params(),
                "matrices": problem.matrices,
                "block_matrices": self.block_matrices,
                "prefetch_distance": self.prefetch_distance,
                "m": problem.m,
                "k": problem.k,
                "n": divisor(problem.n),
                "row_tiles": divisor(ceil_div(problem.m, self.tile)),
                "column_tiles": divisor(ceil_div(problem.n, self.tile)),
                "visitor": problem.visitor.params(problem.out),
            },
            grid=(ceil_div(problem.matrices, self.block_matrices), 1, 1),
            threads=_THREADS,
            shared_floats=self.shared_floats,
            dynamic_shared=True,
        )
        return [launch]

    def cycles(self) -> float:
        problem, gpu, tile, costs = self.problem, self.gpu, self.tile, TinyCosts
        count, (a, b, _) = min(self.block_matrices, problem.matrices), self.regions
        down, across = ceil_div(problem.m, tile), ceil_div(problem.n, tile)

        def conflicts(operand: Matrices, region: _Region, inner: int, tiles: int) -> int:
            pitch = region.size + region.padding if region.matrices > 1 else 0
            lanes, stride = min(WARP, count * down * across), problem.k if operand.k_major else tile
            return _bank_conflicts(lanes, down * across, pitch, inner, tiles, stride)

        loads = conflicts(problem.a, a, across, down) + conflicts(problem.b, b, 1, across)
        step = costs.multiply_add * tile**2 * 128 / gpu.fma_per_cycle
        step += costs.shared_load * tile * loads
        elements = sum(
            x.size * min(x.matrices, count) * (3 if x.size * count % 4 else 1) for x in self.regions
        )
        issue = ceil_div(count * down * across, WARP) * problem.k * step + costs.element * elements
        alone = costs.latency + costs.step_latency * tile * problem.k
        occupancy = gpu.occupancy(_THREADS, self.min_blocks, self.shared_floats)
        blocks = ceil_div(problem.matrices, count)
        busy, tail = cost.wave_cycles(gpu, blocks, occupancy, issue, alone, 1)
        slowdown = 1 + costs.narrow * (problem.a.dtype in NARROW_TYPES)
        return cost.kernel_cycles(problem, gpu, slowdown * busy, tail)


@functools.lru_cache(maxsize=4096)
def _bank_conflicts(
    lanes: int, per_matrix: int, pitch: int, inner: int, tiles: int, stride: int
) -> int:
    """Returns the most words that one load by the first warp asks of one bank."""
    words = {lane // per_matrix * pitch + lane // inner % tiles * stride for lane in range(lanes)}
    return max(Counter(word % WARP for word in words).values())
