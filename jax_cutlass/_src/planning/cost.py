"""Estimates the cycles that a plan takes."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from jax_cutlass._src.model.card import WARP, Card
from jax_cutlass._src.model.function import NARROW_TYPES
from jax_cutlass._src.model.plan import (
    HopperPlan,
    Plan,
    TiledPlan,
    TinyPlan,
    TinyRegion,
    ceil_div,
    tile_count,
)
from jax_cutlass._src.model.problem import ELEMENT_BYTES, Operand, Problem
from jax_cutlass._src.model.spec import GemmSpec, MmaSpec, Tile
from jax_cutlass._src.planning.mma import DOUBLE_TILE_RATES
from jax_cutlass._src.planning.splits import ReduceCost
from jax_cutlass._src.planning.tensor_cost import TENSOR_BYTES, TensorCostModel, overlapped
from jax_cutlass._src.planning.tiles import TILE_RATES, WIDE_TILE_RATES

_SCHEDULERS = 4
# What a term costs without tensor cores, in float32 multiply-adds.
_TERM_COSTS = {"float32": 1, "int32": 2, "uint32": 2, "float64": 2, "complex64": 4}
_DEAREST_TERM = 8
_SEMIRING_RATE = 0.95  # No tile is faster than the main one at a semiring's terms.


@dataclass(frozen=True)
class CostModel(ReduceCost):
    """Cycles of one SM, unless noted. benchmarks/calibrate.py fits them to timings on an H100."""

    launch: float = 4100.0
    block: float = 10.7  # Starting one.
    block_latency: float = 1680.0
    load_latency: float = 791.0
    copy: float = 3.0  # One warp's copy instruction.
    empty_copy: float = 0.682  # Relative to that, one that lies outside the matrix.
    lone_warp: float = 0.485  # The slowdown of a warp that has a scheduler to itself.
    stage: float = 0.0948  # One accumulator, through shared memory.
    scalar_store: float = 0.201  # One result that cannot go in a vector.
    l2_byte: float = 0.0249
    memory_byte: float = 0.812  # Relative to the card's rate.
    reduce: float = 3040.0
    reduce_split: float = 33.1
    partial_byte: float = 0.0748
    tiny_product: float = 0.189  # One warp's multiply-add.
    tiny_read: float = 0.642  # One warp's read of shared memory.
    tiny_element: float = 0.0689  # One element, in or out.
    tiny_latency: float = 2480.0
    tiny_step_latency: float = 13.4
    tail: float = 1.33  # The steps of the last wave that no load overlaps.
    overlap: float = 1.92  # The exponent of the norm that combines limits which hide each other.
    tile_rates: Mapping[Tile, float] = field(default_factory=lambda: TILE_RATES)
    tensor: TensorCostModel = field(default_factory=TensorCostModel)

    def cycles(self, problem: Problem, plan: Plan, card: Card) -> float:
        """Without the repacking of operands."""
        if isinstance(plan, TinyPlan):
            busy, exposed = self._tiny(problem, plan, card)
            slower = 1 + self.tensor.tiny * (problem.a.dtype in NARROW_TYPES)
            return self._kernel(problem, card, slower * busy, exposed)
        if isinstance(plan, HopperPlan) or (
            isinstance(plan.kernel, MmaSpec) and problem.words == 1
        ):
            return self.tensor.cycles(problem, plan, card)
        cycles = self._kernel(problem, card, *self._tiled(problem, plan, plan.kernel, card))
        return cycles + self.reduce_cycles(problem, plan, card)

    def total_cycles(self, problem: Problem, plan: Plan, card: Card) -> float:
        return self.cycles(problem, plan, card) + self.repacking_cycles(problem, plan, card)

    def repacking_cycles(self, problem: Problem, plan: Plan, card: Card) -> float:
        operands = (plan.a, plan.b) if isinstance(plan, HopperPlan) else ()
        sizes = zip(operands, problem.array_bytes, strict=False)
        copied = [size for operand, size in sizes if operand.repacking]
        if problem.three_pass and isinstance(plan, HopperPlan):  # It writes twice what it reads.
            copied.append(problem.array_bytes[0 if plan.kernel.exchanged else 1] * 3 // 2)
        return sum(self.copy_cycles(size, card) for size in copied)

    def least_cycles(self, problem: Problem, card: Card) -> float:
        """No plan takes fewer."""
        products = problem.matrices * problem.m * problem.n * problem.k
        tensor_lanes = TENSOR_BYTES // ELEMENT_BYTES[problem.a.dtype]
        lanes = tensor_lanes if problem.tensor_cores else card.lanes
        return self._kernel(problem, card, products / (card.sms * lanes), 0)

    def copy_cycles(self, size_bytes: int, card: Card) -> float:
        """Of a transposing copy by XLA."""
        return self.launch + 2 * size_bytes * self.memory_byte / card.memory_bytes_per_cycle

    def _kernel(self, problem: Problem, card: Card, busy: float, exposed: float) -> float:
        """`exposed` is the part of `busy` in which memory has nothing to do."""
        memory = sum(problem.array_bytes) * self.memory_byte / card.memory_bytes_per_cycle
        return self.launch + exposed + self._overlapped(busy - exposed, memory)

    def _overlapped(self, first: float, second: float) -> float:
        return overlapped(self.overlap, first, second)

    def _waves(
        self, blocks: int, resident: int, work: float, alone: float, steps: int, card: Card
    ) -> tuple[float, float]:
        """The busiest SM's time, and how much of it comes after its last load.

        `work` is a block's issue cycles, and `alone` its time if it has an SM to itself.
        """
        full, rest = divmod(ceil_div(blocks, card.sms), resident)
        last = self._overlapped(rest * work, alone) if rest else 0
        busy = full * self._overlapped(resident * work, alone) + last
        return busy, min(1, self.tail / steps) * (resident if full else rest) * work

    def _tiled(
        self, problem: Problem, plan: TiledPlan, kernel: GemmSpec | MmaSpec, card: Card
    ) -> tuple[float, float]:
        tile = kernel.tile
        n = problem.n * problem.accumulators
        rows, columns = min(tile.rows, problem.m), min(tile.columns, n)
        warps, words = kernel.threads // WARP, problem.words
        transposes = isinstance(kernel, GemmSpec) and kernel.async_copy and not kernel.tile.k_major

        def copies(operand: Operand, outer: int, extent: int) -> float:
            transposed, width = operand.k_contiguous and transposes, 4 // words
            line = problem.k if operand.k_contiguous else extent
            inside = min(1, extent / outer) * min(1, problem.k / tile.depth)
            elements = outer * tile.depth * (inside + (1 - inside) * self.empty_copy)
            return elements / WARP / (1 if transposed or operand.alignment(line) % width else width)

        step = tile.rows * tile.columns * tile.depth / card.lanes * self._term(problem, kernel)
        step += self.copy * (
            copies(problem.a, tile.rows, problem.m) + copies(problem.b, tile.columns, n)
        )
        fetch = self.l2_byte * 4 * words * (rows + columns) * tile.depth
        store = self.scalar_store if problem.out.alignment(problem.n) % 4 else 0
        ends = self.block + tile.rows * tile.columns * words * (self.stage * tile.slices + store)

        steps = ceil_div(plan.split_depth, tile.depth)
        work = steps * self._overlapped(step, fetch) + ends
        thin = max(1, _SCHEDULERS / warps) * self.lone_warp / ceil_div(warps, _SCHEDULERS)
        step_alone = self._overlapped(
            step * (thin + max(0, _SCHEDULERS / warps - 1)), self.load_latency / (kernel.stages - 1)
        )
        alone = steps * step_alone + self.block_latency

        blocks = tile_count(problem, plan) * plan.splits
        resident = card.resident_blocks(kernel.threads, kernel.registers, 4 * kernel.shared_floats)
        return self._waves(blocks, resident, work, alone, steps, card)

    def _term(self, problem: Problem, kernel: GemmSpec | MmaSpec) -> float:
        """The time of one, relative to a float32 multiply-add's."""
        if isinstance(kernel, MmaSpec):
            return (4 if kernel.a == "complex128" else 1) / DOUBLE_TILE_RATES[kernel.a][kernel.tile]
        rate = WIDE_TILE_RATES.get(problem.words, self.tile_rates)[kernel.tile]
        if kernel.term:
            return (kernel.term.instructions + 1) * problem.words / min(rate, _SEMIRING_RATE)
        return _TERM_COSTS.get(problem.sum_dtype, _DEAREST_TERM) / rate

    def _tiny(self, problem: Problem, plan: TinyPlan, card: Card) -> tuple[float, float]:
        kernel, count = plan.kernel, min(plan.block_matrices, problem.matrices)
        down, across = ceil_div(problem.m, kernel.cell), ceil_div(problem.n, kernel.cell)

        lanes = min(WARP, count * down * across)

        def ways(operand: Operand, region: TinyRegion, inner: int, cells: int) -> int:
            """The most words that one read by the first warp asks of one bank."""
            pitch = region.size + region.padding if region.matrices > 1 else 0
            stride = problem.k if operand.k_contiguous else kernel.cell
            return _bank_depth(lanes, down * across, pitch, inner, cells, stride)

        reads = ways(problem.a, plan.a, across, down) + ways(problem.b, plan.b, 1, across)
        step = (
            self.tiny_product * kernel.cell**2 * 128 / card.lanes
            + self.tiny_read * kernel.cell * reads
        )
        elements = sum(
            region.size * min(region.matrices, count) * (1 if region.size * count % 4 == 0 else 3)
            for region in (plan.a, plan.b, plan.out)
        )
        work = ceil_div(count * down * across, WARP) * problem.k * step
        work += self.tiny_element * elements
        alone = self.tiny_latency + self.tiny_step_latency * kernel.cell * problem.k
        resident = card.resident_blocks(kernel.threads, kernel.registers, 4 * plan.shared_floats)
        return self._waves(ceil_div(problem.matrices, count), resident, work, alone, 1, card)


@functools.lru_cache(maxsize=4096)
def _bank_depth(
    lanes: int, per_matrix: int, pitch: int, inner: int, cells: int, stride: int
) -> int:
    words = {lane // per_matrix * pitch + lane // inner % cells * stride for lane in range(lanes)}
    return max(Counter(word % WARP for word in words).values())
