"""Plans for kernel/hopper_gemm.h, which every family on wgmma shares. Each adds its mainloop.

Blocks are persistent. One thread of a producer warpgroup fills a ring of stages with TMA, and two
or three consumer warpgroups multiply them.
"""

import abc
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES, NIBBLE_TYPES
from jax_cutlass._src.ir.gpu import SECTOR_BYTES, WARP, Gpu
from jax_cutlass._src.ir.sizes import MAX_EXTENT, ceil_div
from jax_cutlass._src.kernels import cost, packed, tma
from jax_cutlass._src.kernels.last_wave import LastWave, split_last_wave
from jax_cutlass._src.kernels.params import BATCH_AXES, NULL, Struct, TensorMap, divisor
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Config, Launch
from jax_cutlass._src.kernels.tensor_core_plan import (
    MAX_HELD_REGISTERS,
    WARP_TILE_COLUMNS,
    WARP_TILE_ROWS,
    TensorCorePlan,
)
from jax_cutlass._src.kernels.tiled import CLAIMED_ITEMS

_WGMMA_ROWS = 64
_MIN_STAGES = 3
# Blocks drift apart along K. Up to this many steps of K, L2 still holds the tiles that they share.
_MAX_DRIFTING_STEPS = 32
_STORE_BOUND_K = 256  # Up to this K, storing a 16-bit result takes longer than computing it.
_LONG_ROW = 4096  # Storing whole sectors of shorter rows measured no faster.
_QUEUE_FLOATS = 20  # ItemQueue::kFloats
_FRAGMENT_REGISTERS = 32  # An operand that passes through registers takes up to so many.
# This is the cost of a byte that another block of the cluster loads, relative to one's own. It is
# not fitted, because short timings do not show the power that multicast saves.
_MULTICAST = 0.5


class HopperTile(NamedTuple):
    """A block's tile. A cluster's tiles lie one below the other, and share B by multicast.

    Cooperative consumers split each tile's rows. Ping-pong consumers take whole tiles in turn, so
    that one's epilogue hides behind the other's mainloop.
    """

    m: int
    n: int
    ping_pong: bool = False
    cluster: int = 1

    @property
    def consumers(self) -> int:
        """Returns the number of consumer warpgroups, each of which takes whole bands of 64 rows."""
        return 3 if self.m == 192 else 2

    @property
    def own_share(self) -> float:
        """Returns a block's share of the cost of loading B."""
        return (1 + _MULTICAST * (self.cluster - 1)) / self.cluster


class HopperCosts(cost.TensorCoreCosts):
    latency = 5910.0
    cluster_latency = 2190.0
    tile = 218.0  # Starting one takes this long.
    mma = 1.13  # This is relative to the tensor cores' peak.
    l2_byte = 0.00545
    drift = 2.29  # Those bytes cost so much more once blocks no longer ask for them together.
    step_latency = 200.0
    short_line = 10.0  # This is for a line of a stage that TMA must fill up with zeros,
    hot_line = 11.0  # and this for one of a small B, which all SMs ask one part of L2 for.
    split_line = 4.0  # TMA takes this long for a line that is not aligned to one of L2's.
    register_operand = 240.0  # Reading a stage's A into registers takes this long.
    staged = 0.0891  # This is for passing one accumulator through shared memory.
    scalar_store = 0.0971
    burst = 0.06  # This is for moving one value while all SMs finish their tiles together.
    lone_warpgroup = 1.15  # An epilogue that has one warpgroup is slower by this factor.
    lone_reduction = 1.45  # One that reduces is slower by this factor again.
    exposed_stores = 0.815  # These are the shares of a hidden epilogue that still show.
    exposed_function = 0.3
    lone_fragment = 0.5  # A result waits this long if the visitor takes one fragment at a time.
    # A result that exceeds L2 costs these shares more from a tall tile, and from a tile that ends
    # inside a block of 256 bytes.
    tall_store = 0.06
    split_store = 0.1
    odd_store = 0.6  # Any result costs this share more if its rows are not whole sectors.
    segment = 100.0  # Adding a segment's sums stops the tensor cores for so long.
    # These are for splitting the last wave. The second is for each of a thread's partial results.
    # The third is a share of the whole time, since idle SMs let the others keep a higher clock.
    last_wave_latency = 20000.0
    last_wave_partial = 5.0
    last_wave_share = 0.015


def _has_odd_rows(problem: Problem) -> bool:
    """Returns whether it stores rows that are not whole sectors."""
    return bool(problem.out.buffers and problem.out.alignment_bytes(problem.n) % SECTOR_BYTES)


def why_no_wgmma(problem: Problem, gpu: Gpu, kernels: str) -> str | None:
    """Returns the reason that holds for every mainloop, if there is one."""
    if not gpu.has_wgmma:
        return f"{kernels} need Hopper, not {gpu.arch}"
    if problem.gemm.quantization and packed.is_too_large(problem):
        return f"{kernels} do not take quantised matrices so large"
    if problem.a.dtype != problem.b.dtype and not problem.gemm.quantization:
        return f"{kernels} do not take operands of two types"
    if len(problem.batch) >= BATCH_AXES:  # A tensor map has one fewer than a problem may.
        return f"{kernels} do not take four batch axes that do not merge"
    return None


@dataclass(frozen=True)
class WarpSpecializedPlan(TensorCorePlan):
    tile: HopperTile
    clusters: int = 0  # `variants` counts those in the grid.
    last_wave: LastWave | None = None

    costs: ClassVar = HopperCosts
    mainloop: ClassVar[str]  # This names its template.

    @abc.abstractmethod
    def step_cycles(self, waves: int) -> float:
        """Returns the estimated time of one stage, if each block has so many tiles."""

    def mainloop_config(self) -> Config:
        return {}

    @property
    def tile_k(self) -> int:
        return tma.LINE_BYTES // ELEMENT_BYTES[self.a.dtype]

    @property
    def a_in_registers(self) -> bool:
        """Returns whether wgmma cannot read the kernel's first operand from shared memory."""
        return self.swap_ab

    @property
    def result_tile(self) -> tuple[int, int]:
        rows = self.tile.m * self.tile.cluster
        return (self.tile.n, rows) if self.swap_ab else (rows, self.tile.n)

    @property
    def claims_items(self) -> bool:
        """Returns whether blocks take their tiles from a counter (mainloop/item_queue.h).

        Ping-pong consumers need to know their next tile sooner than the queue tells them. A kernel
        that runs twice, as for top_k, would find the counter used up.
        """
        is_long = self.problem.ragged == "m" and self.problem.k > _MAX_DRIFTING_STEPS * self.tile_k
        runs_twice = self.problem.visitor.runs_twice
        return is_long and self.makes_table and not (self.tile.ping_pong or runs_twice)

    def variants(self, *, may_split: bool) -> Iterator[Self]:
        """Yields itself if it fits the GPU, and the splits of K that fill its waves."""
        tile = self.tile
        if self.stages < _MIN_STAGES or self.tiles > MAX_EXTENT:
            return
        if not all(x.dtype in NIBBLE_TYPES or tma.can_address(x) for x in (self.a, self.b)):
            return
        most = self.gpu.sms // tile.cluster
        splits = self.with_splits((most // self.tiles, 2 * most // self.tiles), self.tile_k)
        # With segments, a thread holds its accumulators twice.
        held = 2 * self.thread_accumulators + _FRAGMENT_REGISTERS * self.a_in_registers
        for plan in (self, *splits) if may_split else (self,):
            if not plan.segment_k or (tile.consumers == 2 and held <= MAX_HELD_REGISTERS):
                yield replace(plan, clusters=min(most, plan.work_items))
        sizes = self.problem.k, self.tile_k, math.prod(self.result_tile)
        if self._may_split_last_wave and (found := split_last_wave(self.tiles, most, *sizes)):
            yield replace(self, clusters=most, last_wave=found)

    @property
    def _may_split_last_wave(self) -> bool:
        """Returns whether some tiles may add their terms in another order than the rest."""
        problem = self.problem
        return (
            self.gpu.compiles_sizes
            and not problem.gemm.batch_invariant
            and not problem.ragged  # Only the device knows the number of its tiles.
            # The kernel that adds the splits does so in float32, and runs no reducers.
            and not (self.reduces_in_float64 or problem.visitor.reducers)
        )

    @property
    def work_items(self) -> int:
        """Returns how many pairs of a tile and a range of K the clusters share."""
        last = self.last_wave
        return last.whole_tiles + last.tiles * last.splits if last else self.tiles * self.splits

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile.m // (4 * (1 if self.tile.ping_pong else self.tile.consumers)), self.tile.n

    @property
    def has_all_registers(self) -> bool:
        return self.tile.consumers == 2

    @property
    def edge_tile(self) -> tuple[int, int]:
        return self.result_tile

    @property
    def epilogue_buffers(self) -> int:
        """Returns as many as leave four stages. A ragged K waits for stores, and takes more."""
        wanted = (4, 2) if self.problem.ragged == "k" else (2,)
        return next((count for count in wanted if self._stages_beside(count) >= 4), 1)

    @functools.cached_property
    def stages(self) -> int:
        return self._stages_beside(self.epilogue_buffers)

    def _epilogue_floats(self, buffers: int) -> int:
        """Returns the shared memory of the consumer warps' slices, and of what follows them.

        A whole tile of results does not fit beside the stages, so the slices are small.
        """
        slices = 4 * self.tile.consumers * self.slice_floats(buffers)
        return slices + 4 + _QUEUE_FLOATS * self.claims_items

    def _stages_beside(self, buffers: int) -> int:
        """Returns how many stages fit, each with its two barriers."""
        room = self.gpu.shared_floats(1) - self._epilogue_floats(buffers)
        return room // (self.stage_bytes // 4 + 4)

    @property
    def stores_sectors(self) -> bool:
        """Returns whether the epilogue writes whole 32-byte sectors, by `WarpTile::store_sectors`.

        This is faster if the result exceeds L2, and its rows are long and not aligned to sectors.
        A sector may span two subtiles, so the previous subtile must still be in shared memory,
        where a matrix input would overwrite it. It also takes more registers. Only kernels that
        are compiled at run time do this.
        """
        problem, visitor = self.problem, self.visitor
        is_large = problem.exceeds_l2 and problem.n >= _LONG_ROW
        if not (self.gpu.compiles_sizes and is_large and _has_odd_rows(problem)):
            return False
        has_left = self.warp_tiles > 0 and self.tile.n > WARP_TILE_COLUMNS * problem.accumulators
        keeps_left = self.epilogue_buffers > 1 and not visitor.matrix_inputs
        has_registers = self.thread_accumulators <= 128 and not visitor.reducers
        beats_tma = problem.k <= _STORE_BOUND_K or not tma.can_address(problem.out, problem.n)
        return has_left and keeps_left and has_registers and beats_tma

    def _epilogue_params(self) -> Struct:
        if not self.visits_registers:
            return {}
        problem, out = self.problem, self.problem.out
        uses_tma = bool(self.warp_tiles and out.buffers) and tma.can_address(out, problem.n)
        maps = [TensorMap()] * max(len(out.buffers), 1)
        if uses_tma:
            maps = tma.tensor_maps(out, problem.batch, (problem.n, problem.m), WARP_TILE_ROWS)
        return {
            "maps": [*maps],
            "uses_tma": int(uses_tma),
            # Evicting results first keeps the operands in L2. A ragged K measured slower with it.
            "evict_first": int(problem.exceeds_l2 and problem.ragged != "k"),
        }

    @property
    def name(self) -> str:
        tile, signature = self.tile, self.signature(self.visitor, self.a.k_major, self.b.k_major)
        schedule = "pingpong" if tile.ping_pong else "cooperative"
        name = f"jc_hopper_{signature}_{tile.m}x{tile.n}_{schedule}_{tile.cluster}"
        return name + "_swap_ab" * self.swap_ab

    def describe(self) -> str:
        tile, last = self.tile, self.last_wave
        return (
            f"kernel {self.name}, tile {tile.m}x{tile.n}x{self.tile_k}, stages {self.stages}, "
            f"cluster {tile.cluster}, splits {self.splits}"
        ) + (f", splits in the last wave {last.splits}" if last else "")

    def launch(self) -> Launch:
        tile, last, (schedule, schedule_params) = self.tile, self.last_wave, self.schedule()
        stage_floats = self.stages * (self.stage_bytes // 4 + 4)
        return Launch(
            name=self.name,
            template=f"HopperGemm<Config, jc::{self.mainloop}, jc::{self.epilogue}>",
            headers=["kernel/hopper_gemm.h", self.header],
            definitions=self.visitor.definitions(self.slots),
            config={
                **self.shared_config(),
                "Schedule": schedule,
                "kStages": self.stages,
                "kHasTma": True,
                "kStoresSectors": self.stores_sectors,
                "kBandStep": _WGMMA_ROWS,
                "kClaimsItems": self.claims_items,
                "kSplitsLastWave": last is not None,
                "kCluster": tile.cluster,
                "kPingPong": tile.ping_pong,
                "kConsumers": tile.consumers,
                **self.mainloop_config(),
            },
            params={
                "operands": self.operands(),
                "items": self.work_items,
                "clusters": self.clusters,
                "split_items": divisor(last.tiles if last else self.tiles),
                "schedule": schedule_params | ({"split_k": last.split_k} if last else {}),
                "visitor": self.visitor.params(self.out, self.slots),
                "epilogue": self._epilogue_params(),
                "claimed_items": CLAIMED_ITEMS if self.claims_items else NULL,
                "partials": last.partials if last else NULL,
                "whole_tiles": last.whole_tiles if last else 0,
                "segment_k": self.segment_k,
            },
            grid=(self.clusters * tile.cluster, 1, 1),
            threads=4 * WARP * (1 + tile.consumers),
            shared_floats=stage_floats + self._epilogue_floats(self.epilogue_buffers),
            persistent_cluster=tile.cluster,
        )

    def reduce_launches(self) -> list[Launch]:
        if self.last_wave is None:
            return super().reduce_launches()
        tile, floats = self.tile, self.slice_floats(self.epilogue_buffers)
        warps = 4 * tile.cluster * (1 if tile.ping_pong else tile.consumers)
        return [self.last_wave.reduce_launch(self.launch(), self.visitor.name, warps, floats)]

    def kernel_cycles(self) -> float:
        problem, tile, costs, (m, n) = self.problem, self.tile, HopperCosts, self.extents
        waves = ceil_div(self.work_items, self.clusters)
        rows, columns = min(tile.m, m), min(tile.n, n)
        step = self.step_cycles(waves)
        mainloop = ceil_div(self.split_k, self.tile_k) * step
        mainloop += costs.segment * (self.segment_k and problem.k // self.segment_k)

        if self.warp_tiles or not problem.full_arrays:
            each, aligned = 0.0, not problem.out.buffers or tma.can_address(problem.out, problem.n)
        else:
            each = costs.staged * problem.accumulators
            aligned = problem.out.alignment(problem.n) % 4 == 0
        # A warp's rows take as long however few the other warps have.
        results = min(tile.m, 4 * rows) * columns / problem.accumulators
        stores = costs.tile + results * (each + (0 if aligned else costs.scalar_store))
        function = results * costs.instruction * self.visitor.instructions
        if tile.ping_pong:
            waits = self.visitor.is_fused and self.visits_registers and self.epilogue_fragments == 1
            exposed = costs.exposed_stores * stores + costs.exposed_function * function
            epilogue = (
                costs.lone_warpgroup * (stores + function) + results * costs.lone_fragment * waits
            )
            period = max(mainloop + costs.lone_warpgroup * exposed, (mainloop + epilogue) / 2)
            if self.visitor.reducers:  # One consumer's reduction leaves the other's no free units.
                period = max(period, costs.lone_reduction * epilogue)
        else:
            burst = costs.burst * rows * columns * problem.full_arrays / problem.accumulators
            epilogue = stores + function + burst
            period = mainloop + epilogue

        scatter = costs.tall_store * (tile.m > 64) + costs.split_store * (tile.n % 128 != 0)
        extra_bytes = scatter * problem.array_bytes[2] * problem.exceeds_l2
        # A sector is split at the edge of each subtile, or only at that of each tile.
        edges = WARP_TILE_COLUMNS * problem.accumulators / tile.n if self.stores_sectors else 1
        odd_bytes = problem.array_bytes[2] * problem.full_arrays * _has_odd_rows(problem)
        extra_bytes += costs.odd_store * edges * odd_bytes
        busy = (waves - 1) * period + mainloop
        if last := self.last_wave:
            whole = last.whole_tiles // self.clusters
            busy = whole * period + (waves - whole) * last.split_k // self.tile_k * step
            busy *= 1 + costs.last_wave_share
            partials = last.splits * self.thread_accumulators
            epilogue += costs.last_wave_latency + costs.last_wave_partial * partials
        busy = cost.tensor_core_cycles(problem, self.gpu, busy, extra_bytes)
        return costs.latency + costs.cluster_latency * (tile.cluster - 1) + epilogue + busy
