"""The tiles that are worth weighing for a thin product. They follow from its sizes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import VECTOR_BYTES, WARP, Gpu
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels.families.thin.caching import cached_while_planning
from jax_cutlass._src.kernels.invariance import segment_k
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.tiled import split_lengths
from jax_cutlass._src.kernels.xla_cost import is_xla_loop

_KIB = 1024
_MAX_RESULT_BYTES = 64 * _KIB
_MAX_BATCH_BYTES = 20 * _KIB  # A block takes several matrices only to have this much to move.
_MAX_SINGLE_STAGE_BYTES = 96 * _KIB
_MIN_SPLIT_BYTES = 2 * _KIB
# A loop over K has so many stages if each has from the first to the second number of bytes.
_STAGES = {2: (12 * _KIB, 40 * _KIB), 3: (4 * _KIB, 40 * _KIB), 5: (4 * _KIB, 20 * _KIB)}
# A tiny product always stores from registers, and one with a small result may do so in short runs.
_TINY_BYTES, _SMALL_RESULT_BYTES = 64 * _KIB, 512 * _KIB
_MAX_DIRECT_RESULTS = 1024  # With a long K, a larger tile goes through shared memory.
_SHORT_K = 4
_MAX_SLICES = 64
_MMA_SUBTILES = [(m, n) for m in (16, 32, 64) for n in (8, 16, 32, 64) if m * n <= 64 * WARP]
_SIMT_SUBTILES = [(m, n) for m in (1, 2, 4, 8) for n in (1, 2, 4, 8) if m * n <= 32]


class Block(NamedTuple):
    """The results that one block computes."""

    matrices: int
    m: int
    n: int


class ThinTile(NamedTuple):
    """A block's tile and a stage's part of K, and then a subtile's part of those."""

    matrices: int
    m: int
    n: int
    k: int
    subtile_m: int
    subtile_n: int
    slices: int
    stages: int
    threads: int
    uses_mma: bool
    stages_result: bool

    @property
    def down(self) -> int:
        return ceil_div(self.m, self.subtile_m)

    @property
    def across(self) -> int:
        return ceil_div(self.n, self.subtile_n)

    @property
    def accumulators(self) -> int:
        """Returns those of one thread."""
        return self.subtile_m * self.subtile_n // (WARP if self.uses_mma else 1)


def step_bytes(uses_mma: bool) -> int:
    """Returns how much of K an operator in mainloop/thin_ops.h takes at a time."""
    return VECTOR_BYTES * (1 + uses_mma)


def tiles_and_splits(problem: Problem, gpu: Gpu) -> Iterator[tuple[ThinTile, int]]:
    """Yields each tile with a block's part of K."""
    size, segment = ELEMENT_BYTES[problem.a.dtype], segment_k(problem) or problem.k
    for uses_mma in _operators(problem):
        for block in _blocks(problem, uses_mma):
            for split_k, tile_k, stages in _pipelines(problem, gpu, block):
                fixed = ceil_div(split_k, segment) if problem.gemm.batch_invariant else None
                for threads in (64, 128, 256):
                    subtile = _subtile(block, tile_k, size, threads, uses_mma, stages > 1, fixed)
                    if subtile is not None:
                        tile = ThinTile(*block, tile_k, *subtile, stages, threads, uses_mma, False)
                        yield from ((x, split_k) for x in _ways_to_store(problem, tile))


def _operators(problem: Problem) -> list[bool]:
    """Returns the choices for `uses_mma`. The smallest sizes would leave an MMA nearly empty."""
    if not problem.tensor_cores or problem.gemm.batch_invariant:
        return [problem.tensor_cores]
    if problem.a.dtype == "float32" and (is_xla_loop(problem) or problem.k <= _SHORT_K):
        return [False]  # TF32 would gain nothing, and may be less precise than JAX is there.
    m, n, k = problem.m, problem.n, problem.k
    is_minute = k <= _SHORT_K or m * n <= 32 or (problem.a.dtype == "float32" and min(m, n, k) <= 8)
    return [True, False] if is_minute else [True]


def _sides(size: int, unit: int) -> list[int]:
    """Returns the sides that divide `size` into nearly equal parts. Long ones are rounder."""
    sides = (ceil_div(size, ceil_div(size, 2**power)) for power in range(2, 13))
    return sorted({min(size, round_up(x, 32 if x > 64 else unit)) for x in sides})


def _blocks(problem: Problem, uses_mma: bool) -> Iterator[Block]:
    """A block takes a tile that is not much longer one way than the other, or whole matrices."""
    m, n, size = problem.m, problem.n, ELEMENT_BYTES[problem.out.dtype]
    heights, widths = _sides(m, 16 if uses_mma else 4), _sides(n, 8)
    for rows, columns in itertools.product(heights, widths):
        if rows < min(m, columns // 8, 32, 4 * problem.k) or columns < min(n, rows // 2, 128):
            continue
        powers = range(13 if (rows, columns) == (m, n) else 1)
        for count in sorted({min(2**power, problem.matrices) for power in powers}):
            stage = count * (rows + columns) * min(problem.k, 64)
            is_few = count == 1 or (stage + count * rows * columns) * size <= _MAX_BATCH_BYTES
            if is_few and count * rows * columns * size <= _MAX_RESULT_BYTES:
                yield Block(count, rows, columns)


def _pipelines(problem: Problem, gpu: Gpu, block: Block) -> Iterator[tuple[int, int, int]]:
    """Yields a block's part of K, a stage's part, and the number of stages."""
    size, k, whole = ELEMENT_BYTES[problem.a.dtype], problem.k, (problem.m, problem.n)
    each, step = block.matrices * (block.m + block.n) * size, step_bytes(True) // size
    tiles = ceil_div(problem.matrices, block.matrices)
    tiles *= ceil_div(problem.m, block.m) * ceil_div(problem.n, block.n)
    # Small parts of a matrix are only for filling the GPU, which splits of K do better.
    is_cut = any(side < min(size, 16) for side, size in zip(block[1:], whole, strict=True))
    shares = () if is_cut else (1, 2, 4, 8, 16)
    lengths = split_lengths(problem, (gpu.sms * x // 4 // tiles for x in shares), 4 * step)
    if not segment_k(problem):
        lengths = [k, *(x for x in lengths if each * x >= _MIN_SPLIT_BYTES)]
    elif each * k <= _MAX_SINGLE_STAGE_BYTES:  # Slices sum the segments apart, within one stage.
        yield k, k, 1
    for length in lengths:
        if each * length <= _MAX_SINGLE_STAGE_BYTES:
            yield length, length, 1
        for tile_k in (
            step * 2**power for power in range(1, 9) if step * 2 ** (power + 1) < length
        ):
            split_k = min(k, round_up(length, tile_k))
            for stages, (least, greatest) in _STAGES.items():
                if least <= each * tile_k <= greatest:
                    yield split_k, tile_k, stages


@cached_while_planning
def _subtile(
    block: Block, k: int, size: int, threads: int, uses_mma: bool, loops: bool, fixed: int | None
) -> tuple[int, int, int] | None:
    """Returns the subtile's sides and the slices that take a thread fewest instructions.

    Under `batch_invariant`, the number of slices is `fixed`. In a loop over K, each group of
    threads keeps one subtile. There may then be none that fits.
    """
    groups, (unit_m, unit_n) = (threads // WARP, (16, 8)) if uses_mma else (threads, (1, 1))
    steps, found = ceil_div(k * size, step_bytes(uses_mma)), []
    for most_m, most_n in _MMA_SUBTILES if uses_mma else _SIMT_SUBTILES:
        down, across = ceil_div(block.m, most_m), ceil_div(block.n, most_n)
        m, n = (
            round_up(ceil_div(block.m, down), unit_m),
            round_up(ceil_div(block.n, across), unit_n),
        )
        parts = block.matrices * down * across
        if loops and parts > groups:
            continue
        if uses_mma:
            step, ends = (m + n) / 4 + m * n / 64, 20 + m * n / 16
        else:
            step, ends = min(k, VECTOR_BYTES // size) * (2 * (m + n) + m * n), 20 + 2 * m * n
        step *= 8 if loops else 1  # A typical loop has so many stages.
        most = min(steps, groups // parts, _MAX_SLICES)
        for slices in {fixed} if fixed else {1, 2 ** max(0, most.bit_length() - 1)}:
            work = ceil_div(parts * slices, groups) * (ends + ceil_div(steps, slices) * step)
            adding = 30 + 2 * slices * ceil_div(block.matrices * block.m * block.n, threads)
            found.append((work + adding * (slices > 1), (m, n, slices)))
    return min(found)[1] if found else None


def _ways_to_store(problem: Problem, tile: ThinTile) -> Iterator[ThinTile]:
    """Memory is slow unless a warp stores long runs, but that matters only to a large result."""
    a, b, out = problem.array_bytes
    if tile.slices > 1 or problem.visitor.is_fused or a + b + out < _TINY_BYTES:
        yield tile
        return
    if 8 * out < a + b:
        yield tile._replace(stages_result=tile.n > 8 and tile.m * tile.n > _MAX_DIRECT_RESULTS)
        return
    yield tile._replace(stages_result=True)
    run = 8 if tile.uses_mma else tile.across
    is_long = run >= problem.n or run * ELEMENT_BYTES[problem.out.dtype] >= 4 * VECTOR_BYTES
    if is_long or out < _SMALL_RESULT_BYTES:
        yield tile
