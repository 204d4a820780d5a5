"""The thin kernel's cost model. It counts a plan's work, and weighs each kind by a fitted cost."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_cutlass._src.ir.gpu import SECTOR_BYTES, WARP, Gpu, blocks_with_registers
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.cost import Counts
from jax_cutlass._src.kernels.families.thin.shared_tile import SharedTile
from jax_cutlass._src.kernels.families.thin.tiles import ThinTile, step_bytes
from jax_cutlass._src.kernels.problem import Problem

_SPREAD_BYTES = 2**26  # L2 no longer gathers the writes of resident blocks that have so many.
_BANKS_BYTES = 4 * WARP
_ADDRESS_REGISTERS = 2  # An address in global memory has 64 bits.


class ThinCosts:
    latency = 1600.0
    # These add to it, for a pass through shared memory, a loop over K, mma.sync, a tile with
    # partial vectors, each doubling of the grid, and each resident warp of an SM.
    staged_latency = 104.0
    summed_latency = 352.0
    loop_latency = 9.91
    mma_latency = 190.0
    odd_latency = 1.56
    grid_latency = 58.4
    warp_latency = 0.142
    # These add to it for each block that reads an element from L2, and for storing half sectors.
    reader_latency = 3.65
    half_sector_latency = 211.0
    load_latency = 886.0
    turnover = 1410.0  # A later block waits so much longer, for its place and for busy memory.
    exposed = 0.711  # This share of the first block's time passes before memory is busy.
    lone_block = 0.131  # A block that no other on its SM overlaps takes this share longer.
    lone_warp = 5.88  # This is a warp's time alone, over its issue cycles.
    overlap = 3.77  # These two are exponents for `overlapped`, over the GPU and within an SM.
    unit_overlap = 4.53
    # All of a block's warps move data. These are for one warp.
    block = 1.14
    warp = 24.5
    stage = 5.55
    loaded_vector = 3.65
    stored_vector = 3.34
    odd_vector = 5.67  # This is added if runs do not consist of whole vectors.
    edge = 7.68
    partial = 1.62
    # These are for an instruction of a warp that has subtiles.
    subtile = 3.42
    shared_load = 0.431
    mma = 4.06
    multiply_add = 0.35
    direct_store = 1.46
    # Shared memory and L2 work beside those.
    wavefront = 0.916
    skewed_byte = 0.0298  # cp.async is slower for a run that does not start at the first bank.
    l2_byte = 0.0182
    l2_run = 0.646
    reader = 1.01  # Blocks that read the same bytes take turns.
    # These count as so many bytes of memory's bandwidth. A run is contiguous, and a part is less
    # than a sector. Writes cost more as they spread beyond L2.
    read_byte = 0.959
    read_run = 4.51
    written_byte = 0.863
    written_run = 5.34
    spread_byte = 0.147
    spread_part = 44.4
    # These are for the kernel that adds the partial results of split-K.
    reduce_launch = 2960.0
    reduce_split = 4.21
    partial_byte = 0.0756


class Grid(NamedTuple):
    tiles: int
    splits: int
    split_k: int
    shared_floats: int
    min_blocks: int  # This launch bound caps the registers.


class Read(NamedTuple):
    shared: SharedTile
    readers: int  # So many blocks read each element.
    is_cached: bool


class Work(NamedTuple):
    """What one block does, and then what the whole grid does."""

    moving: Counts
    computing: Counts
    shared: Counts
    l2: Counts
    warps: int
    busy_warps: int
    waits: float  # It waits so often for memory.
    memory: Counts
    queue: Counts
    delays: Counts
    blocks: int  # The busiest SM has so many,
    occupancy: int  # holds about so many at once,
    waves: int  # and may need so many waves for them.


def cycles(work: Work, gpu: Gpu) -> float:
    costs, total = ThinCosts, functools.partial(cost.weighed, ThinCosts)
    moving, computing = total(work.moving), total(work.computing)
    units = moving + computing, total(work.shared), total(work.l2)
    issue = costs.block + cost.overlapped(costs.unit_overlap, *units)
    lone = costs.lone_warp * (moving / work.warps + computing / work.busy_warps)
    busy = cost.overlapped(costs.unit_overlap, lone, issue)
    first = costs.exposed * (costs.load_latency + busy / work.waits)
    alone = costs.load_latency * work.waits + busy
    waves = alone + (work.waves - 1) * (alone + costs.turnover)
    memory = total(work.memory) / gpu.memory_bytes_per_cycle
    limits = work.blocks * issue, memory, total(work.queue), max(waves - first, 1)
    rest = cost.overlapped(costs.overlap, *limits) * (1 + costs.lone_block / work.occupancy)
    return costs.latency + total(work.delays) + first + rest


def work_of(
    problem: Problem, gpu: Gpu, tile: ThinTile, grid: Grid, reads: Sequence[Read], out: SharedTile
) -> Work:
    (a, b), warps, blocks = (
        (x.shared for x in reads),
        tile.threads // WARP,
        grid.tiles * grid.splits,
    )
    stages, step = ceil_div(grid.split_k, tile.k), step_bytes(tile.uses_mma) // a.element_bytes
    subtiles = ceil_div(
        tile.slices * tile.matrices * tile.down * tile.across, 1 if tile.uses_mma else WARP
    )
    steps = subtiles * stages * ceil_div(ceil_div(tile.k, step), tile.slices)
    terms = min(step, tile.k)
    a_loads, a_wavefronts = _step_loads(
        tile, a, problem.a.k_major, min(tile.subtile_m, tile.m), terms
    )
    b_loads, b_wavefronts = _step_loads(
        tile, b, problem.b.k_major, min(tile.subtile_n, tile.n), terms
    )

    is_fused = problem.visitor.is_fused
    staged, summed = tile.stages_result, tile.slices > 1 or is_fused
    direct, stores = not (staged or summed), float(subtiles * tile.accumulators)
    if tile.uses_mma:  # It stores pairs if they are aligned, and skips the rows of a short tile.
        stores *= (1 if out.alignment == 1 else 0.5) * (1 if tile.m > 8 else 0.5)
    parts = 2 * (out.runs if staged else _pieces(out)) * (not out.whole_sectors)
    loaded, stored = stages * (_vectors(a) + _vectors(b)), _vectors(out) * staged
    odd = stages * sum(_vectors(x) for x in (a, b) if not x.whole_vectors)
    sums = (tile.slices + 8 + 4 * problem.visitor.instructions) * summed
    fetched = [x.shared for x in reads if not x.is_cached]

    occupancy = _occupancy(gpu, tile, grid, _registers(tile, step))
    # A loop over K may also keep the address of each load in registers. A few blocks that then miss
    # the last wave would run almost alone, so the number of waves assumes that it does.
    addresses = ceil_div(_ADDRESS_REGISTERS * (loaded + odd), stages * warps) * (tile.stages > 1)
    least_occupancy = _occupancy(gpu, tile, grid, _registers(tile, step) + addresses)
    spread = min(1, min(blocks, occupancy * gpu.sms) * _bytes(out) / _SPREAD_BYTES)
    *operands, result = problem.array_bytes
    return Work(
        moving={
            "warp": warps,
            "stage": stages * warps * (stages > 1),
            "loaded_vector": loaded,
            "stored_vector": stored,
            "odd_vector": odd + stored * (not out.whole_sectors),
            "edge": ceil_div(out.runs * 4 * out.vector, WARP) * staged * (not out.whole_vectors),
            "partial": sums * ceil_div(math.prod(out.tile), WARP),
        },
        computing={
            "subtile": subtiles,
            "shared_load": steps * (a_loads + b_loads),
            "mma": steps * tile.accumulators / 4 * tile.uses_mma,
            "multiply_add": steps * tile.accumulators * terms * (not tile.uses_mma),
            "direct_store": stores * direct,
        },
        shared={
            "wavefront": steps * (a_wavefronts + b_wavefronts)
            + stores * out.wavefronts * (not direct)
            + 4 * (loaded + stored),
            "skewed_byte": stages * sum(_bytes(x) * _skewed_share(x) for x in fetched),
        },
        l2={
            "l2_byte": stages * sum(map(_bytes, fetched)) + _bytes(out),
            "l2_run": stages * sum(x.runs * (2 - x.whole_sectors) for x in fetched),
        },
        warps=warps,
        busy_warps=min(warps, subtiles),
        waits=1 + (stages - 1) / max(1, tile.stages - 1),
        memory={
            "read_byte": sum(operands),
            "read_run": blocks * stages * sum(_pieces(x.shared) / x.readers for x in reads),
            "written_byte": result * (grid.splits == 1),
            "written_run": blocks * _pieces(out),
            "spread_byte": result * spread,
            "spread_part": blocks
            * (stores * _parts(problem, tile, out) if direct else parts)
            * spread,
        },
        queue={"reader": max(min(x.readers, gpu.sms) if x.is_cached else x.readers for x in reads)},
        delays={
            "staged_latency": staged,
            "summed_latency": summed,
            "loop_latency": stages > 1,
            "mma_latency": tile.uses_mma,
            "odd_latency": sum(x.alignment < x.vector for x in (a, b)),
            "grid_latency": math.log2(min(blocks, occupancy * gpu.sms)),
            "reader_latency": max(x.readers * (not x.is_cached) for x in reads),
            "half_sector_latency": direct and tile.uses_mma and out.element_bytes == 2,
            "warp_latency": warps * min(occupancy, ceil_div(blocks, gpu.sms)),
        },
        blocks=ceil_div(blocks, gpu.sms),
        occupancy=occupancy,
        waves=ceil_div(blocks, least_occupancy * gpu.sms),
    )


def _occupancy(gpu: Gpu, tile: ThinTile, grid: Grid, registers: int) -> int:
    """Returns how many blocks an SM holds if a thread wants so many registers."""
    fitting = blocks_with_registers(tile.threads, registers)
    return gpu.occupancy(tile.threads, max(grid.min_blocks, fitting), grid.shared_floats)


def _registers(tile: ThinTile, step: int) -> int:
    """Returns about how many a thread gets. The compiler loads up to two steps of K ahead."""
    ahead = min(2, ceil_div(ceil_div(tile.k, step), tile.slices) - 1)
    others = 60 if tile.stages > 1 else 16 + ahead * (15 if tile.accumulators >= 16 else 10)
    return tile.accumulators + others


def _step_loads(
    tile: ThinTile, shared: SharedTile, k_major: bool, outer: int, terms: int
) -> tuple[int, int]:
    """Returns the instructions and the wavefronts with which a subtile reads an operand's step."""
    is_narrow = shared.element_bytes == 2
    if not tile.uses_mma:
        loads = outer * ceil_div(terms, shared.alignment if k_major else 1)
        least = 2 if k_major and shared.alignment == shared.vector else 1  # 16 bytes take two.
        return loads + outer * terms * is_narrow, loads * max(least, shared.wavefronts)
    words = ceil_div(outer, 8) * ceil_div(terms, shared.vector)
    if shared.alignment == shared.vector and (k_major or is_narrow):  # It uses ldmatrix.
        instructions, loads = ceil_div(outer, 16), 4 * ceil_div(outer, 16)
    elif not is_narrow or (k_major and shared.alignment > 1):
        instructions, loads = words, words
    else:
        instructions, loads = 3 * words, 2 * words
    masks, roundings = words * (terms < 2 * shared.vector), words * (not is_narrow)
    return instructions + masks + roundings, loads * shared.wavefronts


def _parts(problem: Problem, tile: ThinTile, out: SharedTile) -> float:
    """Returns how many sectors a warp's store from registers fills only in part."""
    width, rows = (8, 8) if tile.uses_mma else (min(tile.across, WARP), ceil_div(WARP, tile.across))
    rows = min(rows, tile.m * (1 if tile.uses_mma else tile.matrices))
    runs, length = (1, rows * problem.n) if width >= problem.n else (rows, width)
    sectors = length * out.element_bytes / SECTOR_BYTES
    is_whole = (
        sectors.is_integer() and out.whole_sectors and not (tile.uses_mma and out.alignment == 1)
    )
    return 0 if is_whole else runs * min(2, 1 + sectors)


def _bytes(shared: SharedTile) -> int:
    return math.prod(shared.tile) * shared.element_bytes


def _skewed_share(shared: SharedTile) -> float:
    """Returns the share of a tile's runs that do not start at the first bank of shared memory."""
    axes = zip(shared.tile[: 3 - shared.run_axes], shared.pitches, strict=False)
    pitches = (pitch * shared.element_bytes for count, pitch in axes if count > 1)
    return 1 - math.gcd(_BANKS_BYTES, *pitches) / _BANKS_BYTES


def _vectors(shared: SharedTile) -> int:
    """Returns how many instructions of a warp move the tile."""
    length = math.prod(shared.tile[3 - shared.run_axes :])
    return ceil_div(
        shared.runs * (ceil_div(length, shared.vector) + (not shared.whole_vectors)), WARP
    )


def _pieces(shared: SharedTile) -> int:
    """Returns how many contiguous pieces of the array a tile has."""
    (matrices, lines, line), strides = shared.tile, shared.strides
    if lines > 1 and strides.lines != line:
        return matrices * lines
    return 1 if strides.matrices == lines * line else matrices
