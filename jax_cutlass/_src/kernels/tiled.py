"""Plans whose blocks compute tiles of the result: their schedules, split-K and ragged groups.

With split-K, blocks take ranges of K and write unrounded partial results, which a second kernel
adds in a fixed order. A ragged schedule reads its tiles from a table that a first kernel makes.
"""

import abc
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

from jax_cutlass._src.ir.dtypes import registers
from jax_cutlass._src.ir.function import identity
from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.ir.sizes import LISTED_TILE_ROWS, TILE_ENTRY_WORDS, ceil_div, round_up
from jax_cutlass._src.kernels import invariance
from jax_cutlass._src.kernels.buffers import Argument, Buffer, Workspace
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import BATCH_AXES, Struct, batch_shape, divisor
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import CXX_TYPES, REDUCTIONS, Config, Launch
from jax_cutlass._src.kernels.visitor import Visitor

# Partial results should stay in L2 until they are added, and should not surprise anyone's memory.
MAX_WORKSPACE_FLOATS = 2**23
_BAND_TILES = 8  # TileOrder::kBandTiles
_REDUCE_THREADS, _TABLE_THREADS = 8 * WARP, 8 * WARP
_REDUCE_LOADS = 8  # SplitKReduce::kLoadsInFlight
_MAX_SLICE_BITS = 5  # With more slices, a warp would read less than a sector of each split.
_WIDE_REDUCE_ELEMENTS = 2**16  # So many fill the GPU even if each thread takes four.
CLAIMED_ITEMS = Workspace("claimed", 1)  # The kernel that makes the table clears this counter.


def ragged_tiles(problem: Problem, height: int) -> int:
    """Returns the most tiles of that height that cover the groups, and the rows outside them."""
    rows = problem.k if problem.ragged == "k" else problem.m
    return min(rows, rows // height + problem.matrices + 2)


def split_lengths(problem: Problem, counts: Iterable[int], tile_k: int) -> list[int]:
    """Returns the allowed lengths of splits of K whose numbers come nearest to `counts`."""
    most = MAX_WORKSPACE_FLOATS // _partial_floats(problem)
    if problem.ragged or problem.visitor.reducers:
        return []
    if problem.gemm.batch_invariant:
        length = invariance.segment_k(problem)
        return [length] if length and ceil_div(problem.k, length) <= most else []
    allowed = {min(count, most) for count in counts}
    lengths = {round_up(ceil_div(problem.k, x), tile_k) for x in allowed if x > 1}
    return sorted((x for x in lengths if x < problem.k), reverse=True)


def _partial_floats(problem: Problem) -> int:
    return problem.registers * problem.accumulators * problem.matrices * problem.m * problem.n


@dataclass(frozen=True)
class TiledPlan(Plan):
    split_k: int  # Each split has this much of K.

    # The kernel multiplies B's transpose by A's, and `tile` is of that product.
    swap_ab: bool = field(default=False, kw_only=True)

    costs: ClassVar[Any]  # This is its family's class of costs.
    reduces_in_float64: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def result_tile(self) -> tuple[int, int]:
        """Returns the rows and columns of the accumulators that a block or a cluster has."""

    @abc.abstractmethod
    def kernel_cycles(self) -> float:
        """Returns the estimated time of the main kernel, for a problem that is not ragged."""

    @abc.abstractmethod
    def launch(self) -> Launch:
        """Returns the main kernel's launch."""

    @property
    def splits(self) -> int:
        return ceil_div(self.problem.k, self.split_k)

    @property
    def segment_k(self) -> int:
        """Returns the length of the segments of K that one block sums apart, or 0 for none."""
        return invariance.segment_k(self.problem) if self.splits == 1 else 0

    @functools.cached_property
    def tiles(self) -> int:
        """Returns the most tiles that one split of K has."""
        problem, (rows, columns) = self.problem, self.result_tile
        across = ceil_div(problem.n * problem.accumulators, columns)
        if problem.ragged == "m":
            return ragged_tiles(problem, rows if self.makes_table else LISTED_TILE_ROWS) * across
        return ceil_div(problem.m, rows) * across * problem.matrices

    @functools.cached_property
    def visitor(self) -> Visitor:
        """Returns the main kernel's visitor, which stores partial results if K is split."""
        problem = self.problem
        if self.splits == 1:
            return problem.visitor
        return Visitor(identity(problem.accumulators, problem.accumulator_dtype))

    @functools.cached_property
    def out(self) -> Matrices:
        """Returns what the main kernel writes. Splits continue the outermost batch axis."""
        problem = self.problem
        if self.splits == 1:
            return problem.out
        size, dtype = problem.m * problem.n, problem.accumulator_dtype
        floats = self.splits * problem.matrices * size * registers(dtype)
        buffers = tuple(Workspace(f"partials{i}", floats) for i in range(problem.accumulators))
        strides = tuple(size * math.prod(problem.batch[:axis]) for axis in range(BATCH_AXES))
        return Matrices(buffers, dtype, problem.n, strides)

    def with_splits(self, counts: Iterable[int], tile_k: int) -> Iterator[Self]:
        """Yields the plans whose numbers of splits come nearest to these."""
        lengths = split_lengths(self.problem, counts, tile_k)
        return (replace(self, split_k=length) for length in lengths)

    def cycles(self) -> float:
        """A ragged plan counts as a dense one with the tiles of exponentially spread sizes."""
        problem, costs = self.problem, self.costs
        if problem.ragged == "k":
            k = ceil_div(problem.k, problem.matrices)
            return replace(self, problem=replace(problem, ragged=None, k=k), split_k=k).cycles()
        if problem.ragged == "m":
            rows, groups = self.result_tile[0], problem.matrices
            tiles = round(min(groups / -math.expm1(-rows * groups / problem.m), problem.m))
            dense = replace(problem, ragged=None, m=tiles * rows, batch=(1,))
            return replace(self, problem=dense).cycles()
        if self.splits == 1:
            return self.kernel_cycles()
        each = costs.reduce_split + costs.partial_byte * (
            4 * _partial_floats(problem) / self.gpu.sms
        )
        return self.kernel_cycles() + float(costs.reduce_launch + self.splits * each)

    @functools.cached_property
    def launches(self) -> list[Launch]:
        before = [self._group_table()] if self.makes_table else []
        after = self.reduce_launches()
        for reducer, slots in zip(self.visitor.reducers, self.slots, strict=True):
            if reducer.is_top_k:
                out, visitor = replace(self.out, buffers=()), self.visitor.selecting(reducer)
                again = replace(self, problem=replace(self.problem, out=out, visitor=visitor))
                after.append(reducer.top_k_launch(slots, chooses_slots=True))
                after += again.launch(), reducer.top_k_launch(slots, chooses_slots=False)
        return [*before, *self.prologue(), self.launch(), *after]

    def prologue(self) -> list[Launch]:
        """Returns the kernels that prepare its operands."""
        return []

    def reduce_launches(self) -> list[Launch]:
        """Returns the kernels that add its partial results."""
        return [self._reduce()] if self.splits > 1 else []

    @property
    def ragged_k_step(self) -> int | None:
        """Returns the step in which the table also lists each group's range of K, if it does."""
        return None

    @property
    def makes_table(self) -> bool:
        """Returns whether a first kernel must turn the group sizes into a table of tiles."""
        groups = self.problem.gemm.groups
        listed_rows = min(LISTED_TILE_ROWS, self.problem.m)
        is_listed = groups and groups.tiles and self.result_tile[0] >= listed_rows
        return bool(self.problem.ragged and not is_listed)

    @property
    def group_table(self) -> Buffer:
        problem = self.problem
        if problem.gemm.groups and not self.makes_table:
            return cast(Argument, problem.gemm.groups.tiles)
        if problem.ragged == "m":
            entries = ragged_tiles(problem, self.result_tile[0])
        else:
            step = self.ragged_k_step
            entries = problem.matrices + (ragged_tiles(problem, step) if step else 0)
        return Workspace("groups", TILE_ENTRY_WORDS * entries)

    def schedule(self) -> tuple[str, Struct]:
        """Returns the template of its schedule in tile/schedule.h, and that one's parameters."""
        problem, (height, width) = self.problem, self.result_tile
        m, n, k = problem.m, problem.n, problem.k
        down, across = ceil_div(m, height), ceil_div(n * problem.accumulators, width)
        if problem.ragged == "m":
            band = divisor(_BAND_TILES * across)
            name = f"jc::{'Swapped' * self.swap_ab}RaggedMSchedule"
            return name, {"table": self.group_table, "n": n, "k": k, "band_tiles": band}
        if problem.ragged == "k":
            tiles: Struct = {"tiles": self.tiles, "order": _tile_order(down, across)}
            return "jc::RaggedKSchedule", {"table": self.group_table, "m": m, "n": n, **tiles}
        if self.swap_ab:
            m, n, down, across = n, m, across, down
        order: Struct = {"batch": batch_shape(problem.batch), "order": _tile_order(down, across)}
        return "jc::DenseSchedule", {"m": m, "n": n, "k": k, "split_k": self.split_k, **order}

    @property
    def reduction(self) -> str:
        """Returns the C++ type that combines terms and partial results."""
        semiring = self.problem.gemm.semiring
        return REDUCTIONS[semiring.reduce if semiring else "sum"]

    def _reduce(self) -> Launch:
        problem, visitor = self.problem, self.problem.visitor
        elements = problem.matrices * problem.m * problem.n
        total = "float64" if self.reduces_in_float64 else visitor.accumulator_dtype
        dense = (problem.n * (problem.m > 1), *self.out.batch_strides[: len(problem.batch)])
        is_flat = not visitor.is_fused and dense == (problem.out.stride, *problem.out.batch_strides)
        is_wide = is_flat and problem.registers == 1 and elements % 4 == 0
        width = 4 if is_wide and elements >= _WIDE_REDUCE_ELEMENTS else 1
        slice_bits = 0 if width > 1 or problem.gemm.batch_invariant else self._slice_bits
        types: Config = {"Visitor": visitor.cxx, "Total": CXX_TYPES[total]}
        shape: Config = {"kThreads": _REDUCE_THREADS, "kWidth": width, "kIsFlat": is_flat}
        return Launch(
            name=f"jc_split_k_reduce_{visitor.name}",
            template="SplitKReduce<Config>",
            headers=["kernel/split_k_reduce.h"],
            definitions=visitor.definitions(),
            config={**types, "Reduction": self.reduction, **shape},
            params={
                "partials": list(self.out.buffers),
                "elements": elements,
                "splits": self.splits,
                "slice_bits": slice_bits,
                "visitor": visitor.params(problem.out),
                "columns": divisor(problem.n),
                "rows": divisor(problem.m),
                "batch": batch_shape(problem.batch),
            },
            grid=(ceil_div(elements, width * _REDUCE_THREADS >> slice_bits), 1, 1),
            threads=_REDUCE_THREADS,
            shared_floats=problem.accumulators * _REDUCE_THREADS * registers(total) * (width == 1),
        )

    @property
    def _slice_bits(self) -> int:
        """Slices of the splits pay until each thread has one round of loads, or the GPU is full."""
        room = self.gpu.sms * self.gpu.max_threads // 2 // _partial_floats(self.problem)
        wanted = (ceil_div(self.splits, _REDUCE_LOADS) - 1).bit_length()
        return max(0, min(wanted, room.bit_length() - 1, _MAX_SLICE_BITS))

    def _group_table(self) -> Launch:
        problem, groups, by_rows = (
            self.problem,
            self.problem.gemm.groups,
            self.problem.ragged == "m",
        )
        assert groups is not None
        step = self.result_tile[0] if by_rows else self.ragged_k_step
        return Launch(
            name="jc_group_table",
            template="GroupTable<Config>",
            headers=["kernel/group_table.h"],
            config={"kThreads": _TABLE_THREADS},
            params={
                "sizes": groups.sizes,
                "table": self.group_table,
                "claimed_items": CLAIMED_ITEMS,
                "groups": problem.matrices.to_bytes(2, "little"),
                "has_row_offset": int(groups.has_row_offset),
                "rows": problem.m if by_rows else problem.k,
                "group_entries": 0 if by_rows else problem.matrices,
                "by_tiles": int(step is not None),
                "tile_rows": divisor(step or WARP),
            },
            grid=(1, 1, 1),
            threads=_TABLE_THREADS,
            shared_floats=3 * (problem.matrices + 2),
            dynamic_shared=True,
        )


def _tile_order(rows: int, columns: int) -> Struct:
    return {
        "matrix_tiles": divisor(rows * columns),
        "band_tiles": divisor(_BAND_TILES * columns),
        "last_band_rows": divisor(rows % _BAND_TILES or _BAND_TILES),
    }
