"""Hopper's family for 16-bit, TF32 and int8 operands (mainloop/warpgroup_mainloop.h).

wgmma reads only 16-bit operands in any layout. It takes a float32 A that is not K-major through
registers, and the kernel swaps the operands to do the same for B. XLA transposes all others.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from jax_cutlass._src.ir.dtypes import BYTE_TYPES, DOUBLE_TYPES, ELEMENT_BYTES, NARROW_TYPES
from jax_cutlass._src.ir.gpu import WARP, Gpu
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost, packed, tma
from jax_cutlass._src.kernels.buffers import Argument, Workspace
from jax_cutlass._src.kernels.invariance import segment_k
from jax_cutlass._src.kernels.matrices import Matrices, RowIndex
from jax_cutlass._src.kernels.params import Int64, Struct, divisor
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Launch
from jax_cutlass._src.kernels.tiled import ragged_tiles
from jax_cutlass._src.kernels.warp_specialized import (
    HopperCosts,
    HopperTile,
    WarpSpecializedPlan,
    why_no_wgmma,
)

TILES = (
    HopperTile(128, 256, cluster=2),
    HopperTile(128, 256),
    HopperTile(128, 192),
    HopperTile(192, 192),
    HopperTile(128, 128),
    HopperTile(128, 64),
    HopperTile(128, 192, ping_pong=True, cluster=2),
    HopperTile(128, 192, ping_pong=True),
    HopperTile(128, 128, ping_pong=True),
    HopperTile(64, 256, ping_pong=True),
    HopperTile(64, 192, ping_pong=True),
    HopperTile(64, 128, ping_pong=True),
    HopperTile(128, 64, ping_pong=True),
    HopperTile(64, 64, ping_pong=True),
)
# Segments of K leave no registers for the tiles with clusters above, so they also get this one.
_SEGMENTED_TILE = HopperTile(128, 192, cluster=2)
# The others gain nothing from splitting K.
SPLITTING_TILES = (
    HopperTile(192, 192),
    HopperTile(128, 192),
    HopperTile(128, 128),
    HopperTile(128, 64),
    HopperTile(64, 128, ping_pong=True),
    HopperTile(64, 64, ping_pong=True),
)
# Each of these has a factor on its estimate, so that the planner ranks them as an H100 did.
# Clusters lose whichever operand they share, and large tiles balance groups of uneven K badly.
RAGGED_TILES = {
    "m": {
        HopperTile(128, 256): 1.02,
        HopperTile(128, 128): 1.1,
        HopperTile(128, 192, ping_pong=True): 1.0,
        HopperTile(128, 128, ping_pong=True): 1.05,
        HopperTile(64, 256, ping_pong=True): 1.05,
        HopperTile(64, 128, ping_pong=True): 1.1,
        HopperTile(64, 64, ping_pong=True): 1.1,
    },
    "k": {
        HopperTile(128, 256): 1.2,
        HopperTile(128, 128): 1.1,
        HopperTile(128, 192, ping_pong=True): 0.95,
        HopperTile(128, 128, ping_pong=True): 1.0,
        HopperTile(64, 64, ping_pong=True): 1.1,
    },
}

# A gather costs more for each row, so it has these further factors against the narrow tiles.
_GATHERING_FACTORS = {
    HopperTile(128, 256): 0.92,
    HopperTile(128, 128): 1.1,
    HopperTile(128, 128, ping_pong=True): 1.12,
}
_SWIZZLE_COLUMNS = 64  # Each weight of a pair needs whole chunks of a swizzled tile.
_HOT_ELEMENTS = 2**13  # All SMs ask one part of L2 for a B that is this small.
_MAX_GATHERED_ROWS = 128  # Each of the producer's threads holds the index of one.
_MAX_GATHERED_STAGES = 6  # With more, the blocks of a few rows measured slower.
_TF32_TILE_K = tma.LINE_BYTES // 4
_TRANSPOSE_THREADS = 4 * WARP


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    a = problem.a.dtype
    if not problem.tensor_cores or a in DOUBLE_TYPES:
        return "its types or its precision rule out wgmma"
    if a == "int8" and problem.gemm.dtype.name != "int32":
        return f"kernels do not make {problem.gemm.dtype.name} from int8"
    bytes_ = a == "int8" and is_exclusive(problem, gpu)
    kernels = "our kernels for 4-bit and 8-bit operands" if bytes_ else "our kernels for those"
    return why_no_wgmma(problem, gpu, kernels)


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    """No other family comes close on int8 or ragged products, or rounds as this one does."""
    a, b, gemm = problem.a.dtype, problem.b.dtype, problem.gemm
    takes = problem.tensor_cores and gpu.has_wgmma and a == b and a not in DOUBLE_TYPES
    return bool(
        gemm.quantization or (takes and (a == "int8" or gemm.groups or gemm.batch_invariant))
    )


def plans(problem: Problem, gpu: Gpu) -> Iterator["HopperPlan"]:
    """Every tile adds a row's terms in the same order."""
    dense = (*TILES, _SEGMENTED_TILE) if segment_k(problem) else TILES
    for a, b, swap_ab in operand_forms(problem):
        for tile in RAGGED_TILES[problem.ragged] if problem.ragged else dense:
            kind = GatheringPlan if a.row_index or b.row_index else HopperPlan
            plan = kind(problem, gpu, tile, problem.k, a, b, swap_ab=swap_ab)
            yield from plan.variants(may_split=tile in SPLITTING_TILES)


def operand_forms(problem: Problem) -> Iterator[tuple[Matrices, Matrices, bool]]:
    """Yields A and B as a kernel may take them, and whether it swaps them."""

    def a(*, k_major: bool = False) -> Matrices:
        return _rounded(tma.addressable(problem.a, problem.m, problem.k, k_major=k_major))

    def b(*, k_major: bool = False) -> Matrices:
        return tma.addressable(problem.b, problem.n, problem.k, k_major=k_major)

    if problem.a.dtype in NARROW_TYPES:
        yield a(), b(), False
    elif problem.a.dtype in BYTE_TYPES:
        yield a(k_major=True), problem.b if problem.gemm.quantization else b(k_major=True), False
    elif problem.ragged == "k":
        # TF32 needs a K-major B, but groups start at unaligned K offsets. So
        # kernel/group_transpose.h transposes one stage of one group at a time.
        (source,), size = problem.b.buffers, _TF32_TILE_K * problem.n
        assert isinstance(source, Argument)
        floats = ragged_tiles(problem, _TF32_TILE_K) * size
        stages = Workspace("stages", floats, f"transposes {source.name}")
        yield a(), Matrices((stages,), problem.b.dtype, _TF32_TILE_K, (size,), k_major=True), False
    else:
        yield a(), b(k_major=True), False
        if not problem.b.k_major and problem.accumulators == 1:
            yield a(k_major=True), b(), True


def _split_share(operand: Matrices) -> float:
    """Returns the share of a stage's lines that span two lines of L2."""
    stride = operand.stride * ELEMENT_BYTES[operand.dtype]
    return 1 - math.gcd(stride, tma.LINE_BYTES) / tma.LINE_BYTES if stride > tma.LINE_BYTES else 0


def _rounded(operand: Matrices) -> Matrices:
    """TMA rounds float32 to TF32 and cp.async does not, so XLA rounds a gathered table."""
    if operand.row_index is None or operand.dtype != "float32":
        return operand
    tables = (x for x in operand.buffers if isinstance(x, Argument))
    return replace(operand, buffers=tuple(replace(x, rounds_to_tf32=True) for x in tables))


@dataclass(frozen=True)
class HopperPlan(WarpSpecializedPlan):
    mainloop: ClassVar[str] = "WarpgroupMainloop"
    header: ClassVar[str] = "mainloop/warpgroup_mainloop.h"
    passes: ClassVar[int] = 1  # Each term takes so many multiplications.

    @property
    def b_lines(self) -> int:
        """Returns the lines that the kernel's second operand has in a stage."""
        return self.tile.n

    @property
    def stage_bytes(self) -> int:
        return (self.tile.m + self.b_lines) * tma.LINE_BYTES

    @property
    def a_in_registers(self) -> bool:
        return self.swap_ab or (self.a.dtype not in NARROW_TYPES and not self.a.k_major)

    @property
    def chunk_n(self) -> int:
        """Returns the number of columns that the tile's must be a multiple of."""
        return _SWIZZLE_COLUMNS * self.problem.accumulators

    def variants(self, *, may_split: bool) -> Iterator[Self]:
        tile = self.tile
        reduces_with_inputs = self.visitor.reducers and self.visitor.matrix_inputs
        lacks_registers = (
            (tile.ping_pong and self.a_in_registers)
            or (tile.ping_pong and tile.cluster > 1 and self.a.dtype == "int8")
            or (self.epilogue_fragments == 1 and (self.warp_tiles > 1 or reduces_with_inputs))
        )
        if tile.n % self.chunk_n == 0 and not lacks_registers:
            yield from super().variants(may_split=may_split)

    def cycles(self) -> float:
        ragged = self.problem.ragged
        return super().cycles() * (RAGGED_TILES[ragged][self.tile] if ragged else 1)

    def step_cycles(self, waves: int) -> float:
        problem, tile, costs, (m, n) = self.problem, self.tile, HopperCosts, self.extents
        rows, columns = min(tile.m, m), min(tile.n, n)
        first, second = (self.b, self.a) if self.swap_ab else (self.a, self.b)

        def short_lines(operand: Matrices, outer: int, lines: int) -> float:
            extent = problem.k if operand.k_major else outer
            return lines * (bool(extent % self.tile_k) / ceil_div(extent, self.tile_k))

        a_lines = rows if first.k_major else round_up(rows, self.tile_k)
        short = short_lines(first, m, a_lines) + short_lines(second, n, tile.n)
        split = _split_share(first) * a_lines + _split_share(second) * self.b_lines / tile.cluster
        is_hot = problem.matrices == 1 and n * problem.k <= _HOT_ELEMENTS
        loaded = costs.l2_byte * tma.LINE_BYTES * (rows + self.b_lines * tile.own_share)
        return cost.overlapped(
            costs.overlap,
            costs.mma * self.passes * tma.LINE_BYTES * tile.m * tile.n / cost.TENSOR_CORE_BYTES,
            loaded * (costs.drift if waves > 1 else 1),
            costs.step_latency + costs.register_operand * self.a_in_registers,
            costs.short_line * short + costs.hot_line * (is_hot * columns / tile.cluster),
            costs.split_line * split,
        )

    def operands(self) -> Struct:
        problem, tile = self.problem, self.tile
        sides = [(self.a, problem.m), (self.b, problem.n)]
        (a, m), (b, n) = sides[::-1] if self.swap_ab else sides
        a_rows = min(tile.m, m) if a.k_major else tile.m
        b_lines = (tile.n // problem.accumulators if b.k_major else self.tile_k) // tile.cluster
        tma_lines = (0 if a.row_index else a_rows, 0 if b.row_index else self.b_lines)
        is_packed = problem.gemm.quantization is not None
        return {
            "a": self.tma_operands(a, m, a_rows if a.k_major else self.tile_k)[0],
            "b": [
                *(
                    packed.byte_codes(problem, b_lines)
                    if is_packed
                    else self.tma_operands(b, n, b_lines)
                )
            ],
            "transaction_bytes": sum(tma_lines) * tma.LINE_BYTES,
            "row_index": (a.row_index or b.row_index or RowIndex())._asdict(),
        }

    def tma_operands(self, operand: Matrices, outer: int, lines: int) -> list[Struct]:
        """With a ragged K, nothing past a group may be read, since it could be NaN.

        So the operand is mapped as overlapping windows of one stage. A group's last stage starts
        before its window, where TMA fills in zeros.
        """
        problem, k = self.problem, self.tile_k
        if index := operand.row_index:
            extent = (problem.k if operand.k_major else outer, index.table_rows)
            return tma.operands(operand, problem.batch, extent, lines)
        if problem.ragged != "k":
            extent = (problem.k, outer) if operand.k_major else (outer, problem.k)
            return tma.operands(operand, problem.batch, extent, lines)
        if operand.k_major:
            return tma.operands(operand, (ragged_tiles(problem, k),), (k, outer), lines)
        windows = replace(operand, batch_strides=(operand.stride,))
        return tma.operands(windows, (problem.k,), (outer, k), lines)

    @property
    def ragged_k_step(self) -> int | None:
        return self.tile_k if self.problem.ragged == "k" and self.b.k_major else None

    def prologue(self) -> list[Launch]:
        if self.ragged_k_step is None:
            return []
        problem, across = self.problem, ceil_div(self.problem.n, _TRANSPOSE_THREADS)
        transpose = Launch(
            name="jc_group_transpose",
            template="GroupTranspose<Config>",
            headers=["kernel/group_transpose.h"],
            config={
                "kThreads": _TRANSPOSE_THREADS,
                "kTileK": self.tile_k,
                "kGathers": problem.b.row_index is not None,
            },
            params={
                "table": self.group_table,
                "source": problem.b.buffers[0],
                "row_index": problem.row_index._asdict(),
                "stages": self.b.buffers[0],
                "stride": Int64(problem.b.stride),
                "first_entry": problem.matrices,
                "columns": problem.n,
                "blocks_across": divisor(across),
            },
            grid=(ragged_tiles(problem, self.tile_k) * across, 1, 1),
            threads=_TRANSPOSE_THREADS,
        )
        return [transpose]


@dataclass(frozen=True)
class GatheringPlan(HopperPlan):
    """One operand has a row index."""

    mainloop: ClassVar[str] = "GatheringMainloop"
    header: ClassVar[str] = "mainloop/gathering_mainloop.h"

    def variants(self, *, may_split: bool) -> Iterator[Self]:
        table = self.a if self.a.row_index else self.b
        is_short = table.stride * ELEMENT_BYTES[table.dtype] < 2**32
        rows = (self.tile.n if self.swap_ab else self.tile.m) * table.k_major
        if is_short and rows <= _MAX_GATHERED_ROWS:
            yield from super().variants(may_split=may_split)

    @functools.cached_property
    def stages(self) -> int:
        fitting = self._stages_beside(self.epilogue_buffers)
        return min(fitting, _MAX_GATHERED_STAGES) if self.problem.ragged == "m" else fitting

    def cycles(self) -> float:
        factor = _GATHERING_FACTORS.get(self.tile, 1) if self.problem.ragged else 1
        return super().cycles() * factor
