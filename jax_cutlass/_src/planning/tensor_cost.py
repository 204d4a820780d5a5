"""Estimates the cycles that a plan on the tensor cores takes."""

import math
from dataclasses import dataclass

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div
from jax_cutlass._src.model.problem import Operand, Problem
from jax_cutlass._src.model.spec import LINE_BYTES, MmaSpec

TENSOR_BYTES = 4096  # The multiply-adds of a Hopper SM in one cycle, times their type's size.

_WARP = 32
_BAND = 64  # The rows of one wgmma.


@dataclass(frozen=True)
class TensorCostModel:
    """Cycles of one SM, unless noted. benchmarks/calibrate.py fits them to timings on an H100."""

    memory_byte: float = 1.04  # Relative to the card's rate.
    overlap: float = 2.7  # The exponent of the norm that combines limits which hide each other.
    reduce: float = 2680.0
    reduce_split: float = 26.2
    partial_byte: float = 0.112

    latency: float = 5540.0
    cluster: float = 1270.0  # Starting blocks in clusters.
    tile: float = 601.0  # Starting one.
    product: float = 1.15  # Relative to the tensor cores' peak.
    shared_byte: float = 0.003  # Into or out of a stage.
    l2_byte: float = 0.00964
    multicast_byte: float = 0.9  # Relative to that, one that another block loads.
    step_latency: float = 196.0
    load_latency: float = 100.0
    lone_step: float = 0.01  # The slowdown of a tile that has no other to take turns with.
    register_step: float = 250.0  # Reading an operand into registers.
    staged_result: float = 0.0984  # One accumulator, through the staged epilogue.
    register_result: float = 0.0167  # One value through a warp's tile.
    scalar_store: float = 0.126  # One result that cannot go in a vector.
    instruction: float = 0.01  # Of a fused function, on one element.
    short_group: float = 1.3  # The slowdown of an operator that takes one fragment at a time.
    burst: float = 0.02  # One value to or from memory, while all SMs finish their tiles together.
    lone_group: float = 1.11  # The slowdown of an epilogue that has one warpgroup.
    interference: float = 0.35  # The share of a hidden epilogue that still shows.

    mma_latency: float = 4020.0
    mma_warp: float = 34.7  # Starting one.
    mma_step: float = 6.54  # Of one warp.
    mma_product: float = 0.109  # One mma.sync.
    mma_vector: float = 21.1  # One warp's access to an operand, by its width.
    mma_word: float = 4.5
    mma_single: float = 3.05
    mma_empty: float = 0.382  # Relative to that, one that lies outside the matrix.
    mma_result: float = 0.005
    mma_scalar_store: float = 0.109
    mma_slice: float = 0.0969  # One accumulator, through shared memory.
    mma_load_latency: float = 198.0
    mma_gather_latency: float = 635.0
    mma_block_latency: float = 200.0
    mma_lone_warp: float = 5.97  # A warp's time alone, over what it takes of the SM's.
    mma_overlap: float = 1.48

    def cycles(self, problem: Problem, plan: HopperPlan | TiledPlan, card: Card) -> float:
        if isinstance(plan, HopperPlan):
            exposed, busy = self._hopper(problem, plan)
        else:
            assert isinstance(plan.kernel, MmaSpec)
            exposed, busy = self.mma_latency, self._mma(problem, plan, plan.kernel, card)
        memory = problem.moved_bytes * self.memory_byte / card.memory_bytes_per_cycle
        cycles = exposed + overlapped(self.overlap, busy, memory)
        if plan.reduce:
            cycles += self.reduce + self.reduce_split * plan.splits
            cycles += self.partial_byte * 4 * plan.splits * problem.sums / card.sms
        return cycles

    def _hopper(self, problem: Problem, plan: HopperPlan) -> tuple[float, float]:
        """The cycles in which memory has nothing to do, and the others."""
        kernel, tile, (m, n) = plan.kernel, plan.kernel.tile, plan.extents(problem)
        items = math.prod(tile.count(m, n)) * problem.matrices * plan.splits
        waves = ceil_div(items, plan.clusters)
        rows, columns = min(tile.rows, m), min(tile.columns, n)

        own_share = (1 + self.multicast_byte * (tile.cluster - 1)) / tile.cluster
        lines_read = tile.rows + tile.rows // _BAND * tile.columns
        step = overlapped(
            self.overlap,
            self.product * LINE_BYTES * tile.rows * tile.columns / TENSOR_BYTES,
            self.shared_byte * LINE_BYTES * (rows + tile.columns + lines_read),
            self.l2_byte * LINE_BYTES * (rows + tile.columns * own_share),
            self.step_latency + self.register_step * kernel.through_registers + self.load_latency / (kernel.stages - 1),
        )
        step *= 1 + self.lone_step * tile.ping_pong
        multiply = ceil_div(plan.split_depth, kernel.depth) * step

        each = 0.0 if isinstance(kernel.out, str) else self.instruction * kernel.out.instructions
        if kernel.warp_tiles:
            each *= self.short_group if kernel.group == 1 else 1
            each += self.register_result * problem.full_arrays
            aligned = problem.out.suits_tma(problem.n)
        else:
            each += self.staged_result * problem.accumulators
            aligned = problem.out.alignment(problem.n) % 4 == 0
        each += 0 if aligned else self.scalar_store
        # A warp's rows take as long however few the other warps have.
        finish = self.tile + min(tile.rows, 4 * rows) * columns * each / problem.accumulators
        if tile.ping_pong:
            finish *= self.lone_group
            period = max(multiply + self.interference * finish, (multiply + finish) / 2)
        else:
            finish += self.burst * rows * columns * problem.full_arrays / problem.accumulators
            period = multiply + finish
        start = self.latency + self.cluster * (tile.cluster - 1)
        return start + finish, (waves - 1) * period + multiply

    def _mma(self, problem: Problem, plan: TiledPlan, kernel: MmaSpec, card: Card) -> float:
        tile, warps = kernel.tile, kernel.threads // _WARP
        down, across = ceil_div(problem.m, tile.rows), ceil_div(problem.n, tile.columns)
        steps = ceil_div(plan.split_depth, tile.depth)

        def loading(operand: Operand, extent: int, tiles: int, outer: int) -> tuple[float, float]:
            """A stage's issue cycles, and how long the block waits for it."""
            alignment = operand.alignment(problem.k if operand.k_contiguous else extent)
            inside = extent / tiles / outer * plan.split_depth / steps / tile.depth
            accesses = outer * tile.depth / _WARP * (inside + (1 - inside) * self.mma_empty)
            if alignment % 2:
                return accesses * self.mma_single, self.mma_gather_latency
            return accesses * (self.mma_word / 2 if alignment % 8 else self.mma_vector / 8), 0

        a = loading(problem.a, problem.m, down, tile.rows)
        b = loading(problem.b, problem.n, across, tile.columns)
        products = tile.rows * tile.columns * tile.depth / (16 * 8 * 16)
        each = self.mma_result + self.mma_scalar_store * bool(problem.out.alignment(problem.n) % 4)
        if not isinstance(kernel.out, str):
            each += self.instruction * kernel.out.instructions
        work = steps * (a[0] + b[0] + self.mma_product * products + self.mma_step * warps)
        work += self.mma_warp * warps + tile.columns * (
            self.mma_slice * tile.slices * tile.rows + each * problem.m / down
        )
        alone = self.mma_block_latency + self.mma_lone_warp * work / warps
        alone += steps * (a[1] + b[1] + self.mma_load_latency / (tile.stages - 1))

        blocks = ceil_div(down * across * problem.matrices * plan.splits, card.sms)
        resident = card.resident_blocks(kernel.threads, kernel.registers, 4 * kernel.shared_floats)
        return overlapped(self.mma_overlap, blocks * work, max(1, blocks / resident) * alone)


def overlapped(exponent: float, *limits: float) -> float:
    return float(sum(limit**exponent for limit in limits) ** (1 / exponent))
