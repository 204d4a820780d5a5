"""Estimates the cycles that a plan on the tensor cores takes."""

from dataclasses import dataclass

from jax_cutlass._src.model.card import WARP, Card
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div, tile_count
from jax_cutlass._src.model.problem import Operand, Problem
from jax_cutlass._src.model.spec import LINE_BYTES, DequantizingSpec, MmaSpec
from jax_cutlass._src.planning.splits import ReduceCost

TENSOR_BYTES = 4096  # The multiply-adds of a Hopper SM in one cycle, times their type's size.

_HOT_ELEMENTS = 2**13
# What a byte costs that another block of the cluster loads, relative to one's own. It is not
# fitted, because short timings do not show the power that it saves.
_MULTICAST = 0.5


@dataclass(frozen=True)
class TensorCostModel(ReduceCost):
    """Cycles of one SM, unless noted. benchmarks/calibrate.py fits them to timings on an H100."""

    memory_byte: float = 1.02  # Relative to the card's rate.
    overlap: float = 2.42  # The exponent of the norm that combines limits which hide each other.
    tall_write: float = 0.06  # What a result that streams to memory costs more from a tall tile,
    split_write: float = 0.1  # and from one that ends inside a block of 256 bytes.
    tiny: float = 0.298  # How much slower the tiny kernel is on 16-bit operands than on float32.
    reduce: float = 2970.0
    reduce_split: float = 26.1
    partial_byte: float = 0.0977

    latency: float = 5910.0
    cluster: float = 2190.0  # Starting blocks in clusters.
    tile: float = 218.0  # Starting one.
    product: float = 1.13  # Relative to the tensor cores' peak.
    l2_byte: float = 0.00545
    drift: float = 2.29  # How much dearer those are once blocks no longer ask for them together.
    step_latency: float = 200.0
    short_line: float = 4.84  # A line of a stage that TMA must fill up with zeros.
    hot_line: float = 11.0  # One of a small B, which all SMs ask the same part of L2 for.
    register_step: float = 240.0  # Reading an operand into registers.
    staged_result: float = 0.0891  # One accumulator, through the staged epilogue.
    scalar_store: float = 0.0971  # One result that cannot go in a vector.
    instruction: float = 0.00938  # Of a fused function, on one element.
    burst: float = 0.06  # One value to or from memory, while all SMs finish their tiles together.
    lone_group: float = 1.15  # The slowdown of an epilogue that has one warpgroup.
    interference: float = 0.815  # The share of a hidden epilogue that still shows,
    function_interference: float = 0.3  # and of its function, which needs no memory.
    lone_fragment: float = 0.5  # One result's wait, if the function takes one fragment at a time.
    paired_code: float = 0.016  # Dequantising one in 16 bits,
    single_code: float = 0.03  # and in float32.

    mma_latency: float = 4090.0
    mma_warp: float = 34.7  # Starting one.
    mma_step: float = 11.3  # Of one warp.
    mma_vector: float = 15.1  # One warp's access to an operand, by its width.
    mma_word: float = 3.37
    mma_single: float = 3.62
    mma_empty: float = 0.418  # Relative to that, one that lies outside the matrix.
    mma_scalar_store: float = 0.0785
    mma_slice: float = 0.0642  # One accumulator, through shared memory.
    mma_load_latency: float = 288.0
    mma_gather_latency: float = 350.0
    mma_lone_warp: float = 7.51  # A warp's time alone, over what it takes of the SM's.
    mma_overlap: float = 1.11

    def cycles(self, problem: Problem, plan: HopperPlan | TiledPlan, card: Card) -> float:
        moved = float(problem.moved_bytes)
        if isinstance(plan, HopperPlan):
            exposed, busy = self._hopper(problem, plan)
            if problem.streams:
                tall, split = plan.kernel.tile.rows > 64, plan.kernel.tile.columns % 128 != 0
                scatter = self.tall_write * tall + self.split_write * split
                moved += scatter * problem.array_bytes[2]
        else:
            assert isinstance(plan.kernel, MmaSpec)
            exposed, busy = self.mma_latency, self._mma(problem, plan, plan.kernel, card)
        memory = moved * self.memory_byte / card.memory_bytes_per_cycle
        cycles = exposed + overlapped(self.overlap, busy, memory)
        return cycles + self.reduce_cycles(problem, plan, card)

    def _hopper(self, problem: Problem, plan: HopperPlan) -> tuple[float, float]:
        """The cycles in which memory has nothing to do, and the others."""
        kernel, tile, (m, n) = plan.kernel, plan.kernel.tile, plan.extents(problem)
        waves = ceil_div(tile_count(problem, plan) * plan.splits, plan.clusters)
        rows, columns = min(tile.rows, m), min(tile.columns, n)

        step = (
            self._dequantizing_step(kernel, columns)
            if isinstance(kernel, DequantizingSpec)
            else self._step(problem, plan, waves)
        )
        multiply = ceil_div(plan.split_depth, kernel.depth) * step

        each = 0.0
        if kernel.warp_tiles:
            aligned = problem.out.suits_tma(problem.n)
        else:
            each += self.staged_result * problem.accumulators
            aligned = problem.out.alignment(problem.n) % 4 == 0
        each += 0 if aligned else self.scalar_store
        # A warp's rows take as long however few the other warps have.
        results = min(tile.rows, 4 * rows) * columns / problem.accumulators
        moving, function, waiting = self.tile + results * each, 0.0, 0.0
        if not isinstance(kernel.out, str):
            function = results * self.instruction * kernel.out.instructions
            waiting = results * self.lone_fragment * (kernel.warp_tiles > 0 and kernel.group == 1)
        if tile.ping_pong:
            shown = self.interference * moving + self.function_interference * function
            finish = self.lone_group * (moving + function) + waiting
            period = max(multiply + self.lone_group * shown, (multiply + finish) / 2)
        else:
            burst = self.burst * rows * columns * problem.full_arrays / problem.accumulators
            finish = moving + function + burst
            period = multiply + finish
        start = self.latency + self.cluster * (tile.cluster - 1)
        return start + finish, (waves - 1) * period + multiply

    def _step(self, problem: Problem, plan: HopperPlan, waves: int) -> float:
        kernel, tile, (m, n) = plan.kernel, plan.kernel.tile, plan.extents(problem)
        rows, columns = min(tile.rows, m), min(tile.columns, n)
        first, second = (plan.b, plan.a) if kernel.exchanged else (plan.a, plan.b)
        short_lines = sum(
            lines * _short_share(problem.k if operand.k_contiguous else extent, kernel.depth)
            for operand, extent, lines in ((first, m, rows), (second, n, tile.columns))
        )
        passes = 3 if problem.three_pass else 1
        is_hot = problem.matrices == 1 and n * problem.k <= _HOT_ELEMENTS
        hot_lines = is_hot * columns / tile.cluster
        return overlapped(
            self.overlap,
            self.product * passes * LINE_BYTES * tile.rows * tile.columns / TENSOR_BYTES,
            self.l2_byte
            * LINE_BYTES
            * (rows + kernel.b_lines * _own_share(tile.cluster))
            * (self.drift if waves > 1 else 1),
            self.step_latency + self.register_step * kernel.through_registers,
            self.short_line * short_lines + self.hot_line * hot_lines,
        )

    def _dequantizing_step(self, kernel: DequantizingSpec, rows: int) -> float:
        """`rows` are the activations' that a tile has."""
        tile, codes = kernel.tile, kernel.tile.rows * kernel.depth
        in_pairs = kernel.b == "int4" and kernel.scales == kernel.a
        loaded = kernel.code_bytes + 2 * rows * kernel.depth * _own_share(tile.cluster)
        return overlapped(
            self.overlap,
            self.product * 2 * codes * tile.columns / TENSOR_BYTES,
            self.l2_byte * self.drift * loaded,
            self.step_latency + codes * (self.paired_code if in_pairs else self.single_code),
        )

    def _mma(self, problem: Problem, plan: TiledPlan, kernel: MmaSpec, card: Card) -> float:
        tile, warps = kernel.tile, kernel.threads // WARP
        down, across = ceil_div(problem.m, tile.rows), ceil_div(problem.n, tile.columns)
        steps = ceil_div(plan.split_depth, tile.depth)

        def loading(operand: Operand, extent: int, tiles: int, outer: int) -> tuple[float, float]:
            """A stage's issue cycles, and how long the block waits for it."""
            alignment = operand.alignment(problem.k if operand.k_contiguous else extent)
            inside = extent / tiles / outer * plan.split_depth / steps / tile.depth
            accesses = outer * tile.depth / WARP * (inside + (1 - inside) * self.mma_empty)
            if alignment % 2:
                return accesses * self.mma_single, self.mma_gather_latency
            return accesses * (self.mma_word / 2 if alignment % 8 else self.mma_vector / 8), 0

        a = loading(problem.a, problem.m, down, tile.rows)
        b = loading(problem.b, problem.n, across, tile.columns)
        each = self.mma_scalar_store * bool(problem.out.alignment(problem.n) % 4)
        if not isinstance(kernel.out, str):
            each += self.instruction * kernel.out.instructions
        work = steps * (a[0] + b[0] + self.mma_step * warps)
        work += self.mma_warp * warps + tile.columns * (
            self.mma_slice * tile.slices * tile.rows + each * problem.m / down
        )
        alone = self.mma_lone_warp * work / warps
        alone += steps * (a[1] + b[1] + self.mma_load_latency / (tile.stages - 1))

        blocks = ceil_div(tile_count(problem, plan) * plan.splits, card.sms)
        resident = card.resident_blocks(kernel.threads, kernel.registers, 4 * kernel.shared_floats)
        return overlapped(self.mma_overlap, blocks * work, ceil_div(blocks, resident) * alone)


def _own_share(cluster: int) -> float:
    """Of the cost of what a cluster's blocks share."""
    return (1 + _MULTICAST * (cluster - 1)) / cluster


def _short_share(extent: int, line: int) -> float:
    """Of the lines that cover the extent."""
    return bool(extent % line) / ceil_div(extent, line)


def overlapped(exponent: float, *limits: float) -> float:
    return float(sum(limit**exponent for limit in limits) ** (1 / exponent))
