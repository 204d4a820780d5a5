"""The direct kernel's cost model. It weighs each kind of a plan's work by a fitted cost."""

import functools
import math
from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import SECTOR_BYTES, WARP, Gpu, blocks_with_registers
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.cost import Counts
from jax_cutlass._src.kernels.families.direct.tiles import DirectTile, Operand, fragments
from jax_cutlass._src.kernels.problem import Problem

_LINE_BYTES = 128  # L1 handles one such line at a time.
_OTHER_REGISTERS = 10
_ABSORBED_BYTES = 3e7  # Up to about this size, L2 takes writes without making reads wait.


class DirectCosts:
    latency = 2550.0
    size_latency = 44.6  # This is added for each doubling of the operands.
    # These are a thread's own time. A partial sum is one that another warp has made.
    load = 6.0
    conversion = 3.31
    product = 1.43
    shuffle = 6.29
    barrier = 176.0
    partial_sum = 4.42
    # Each further wave of blocks takes this long, and so many times a thread's own time.
    wave = 2040.0
    wave_share = 2.31
    overlap = 4.69  # This is the exponent for `overlapped`.
    # A block keeps its SM's schedulers, its L1 and its path to L2 busy side by side.
    block = 128.0
    warp_product = 0.207
    loaded_line = 0.948
    lane_byte = 0.245
    exchange = 0.981
    l2_byte = 0.00171
    stored_line = 2.95
    reader = 4.4  # Blocks that read the same bytes take turns.
    # These count as so many bytes of memory's bandwidth. A piece is contiguous, and a part is
    # less than a sector.
    read_byte = 0.928
    read_piece = 8.9
    written_byte = 0.913
    written_part = 5.72
    unabsorbed_byte = 0.0626


class Work(NamedTuple):
    """What a thread does, what a block does, and then what the whole grid does."""

    thread: Counts
    issue: Counts
    l1: Counts
    l2: Counts
    memory: Counts
    queue: Counts
    delays: Counts
    blocks: int  # The busiest SM has so many,
    waves: int  # which run in so many waves.


class Read(NamedTuple):
    """What a block reads of an operand."""

    pieces: int
    nbytes: int


def cycles(work: Work, gpu: Gpu) -> float:
    costs, total = DirectCosts, functools.partial(cost.weighed, DirectCosts)
    own, memory = total(work.thread), total(work.memory) / gpu.memory_bytes_per_cycle
    units = (work.blocks * total(counts) for counts in (work.issue, work.l1, work.l2))
    waves = (work.waves - 1) * (costs.wave + costs.wave_share * own)
    busy = cost.overlapped(costs.overlap, *units, memory, total(work.queue), waves)
    return costs.latency + total(work.delays) + own + busy


def work_of(problem: Problem, gpu: Gpu, tile: DirectTile) -> Work:
    (a, b), (m, n, k) = fragments(problem, tile), (problem.m, problem.n, problem.k)
    size, result_size = ELEMENT_BYTES[problem.a.dtype], ELEMENT_BYTES[problem.out.dtype]
    warps, blocks, terms = tile.threads // WARP, tile.blocks(problem), tile.terms(k)
    values, shuffled = terms * (tile.rows + tile.width), min(tile.slices, WARP // tile.lanes)
    has_barrier = tile.slices > shuffled
    storing = WARP // shuffled  # So many lanes of a warp store.

    a_places, b_places, places = _first_warp(problem, tile, a.operand, b.operand)
    lines = sum(
        x.loads * _units(own, size, _LINE_BYTES) for x, own in ((a, a_places), (b, b_places))
    )
    stores = tile.rows * warps * shuffled / tile.slices
    sectors = _units(places, result_size, SECTOR_BYTES)
    has_partial_sectors = (tile.rows > 1 and n * result_size % SECTOR_BYTES > 0) or (
        storing * tile.width * result_size < sectors * SECTOR_BYTES
    )
    parts = stores * has_partial_sectors * min(sectors, 2 * ceil_div(storing * tile.width, n))

    count, down = tile.threads // tile.slices * tile.width, ceil_div(m, tile.rows)
    rows, columns = min(m, tile.rows * ceil_div(count, n)), min(count, n)
    matrices = min(ceil_div(count, n * down), problem.matrices)
    a_read, b_read = _read(a.operand, rows, m, k, size), _read(b.operand, columns, n, k, size)
    a_readers, b_readers = n / columns, m / rows

    registers = a.registers + b.registers + tile.accumulators + _OTHER_REGISTERS
    occupancy = gpu.occupancy(tile.threads, blocks_with_registers(tile.threads, registers), 0)
    *operands, result = problem.array_bytes
    return Work(
        thread={
            "load": a.loads + b.loads,
            "conversion": values * (size == 2),
            "product": terms * tile.accumulators,
            "shuffle": tile.accumulators * math.log2(shuffled),
            "barrier": has_barrier,
            "partial_sum": has_barrier * tile.accumulators * tile.slices / shuffled,
        },
        issue={"block": 1, "warp_product": warps * terms * tile.accumulators},
        l1={
            "loaded_line": warps * lines,
            "lane_byte": warps * values * size,
            "exchange": warps * tile.accumulators * (math.log2(shuffled) + 2 * has_barrier),
        },
        l2={
            "l2_byte": matrices * (a_read.nbytes + b_read.nbytes),
            "stored_line": stores * _units(places, result_size, _LINE_BYTES),
        },
        memory={
            "read_byte": sum(operands),
            "read_piece": blocks * (a_read.pieces / a_readers + b_read.pieces / b_readers),
            "written_byte": result,
            "written_part": blocks * parts,
            "unabsorbed_byte": max(0, sum(operands) + result - _ABSORBED_BYTES),
        },
        queue={"reader": min(gpu.sms, max(a_readers, b_readers))},
        delays={"size_latency": math.log2(1 + sum(operands) / 4096)},
        blocks=ceil_div(blocks, gpu.sms),
        waves=ceil_div(blocks, gpu.sms * occupancy),
    )


def _first_warp(
    problem: Problem, tile: DirectTile, a: Operand, b: Operand
) -> list[tuple[int, ...]]:
    """Returns the offsets of the first warp's first elements in A, in B and in the result."""
    down, across, out = ceil_div(problem.m, tile.rows), problem.n // tile.width, problem.out
    places = []
    for lane in range(WARP):
        group, slice_index = divmod(lane // tile.lanes, tile.slices)
        band, column = divmod(group * tile.lanes + lane % tile.lanes, across)
        matrix, row = divmod(band % (problem.matrices * down), down)
        row, column, k = row * tile.rows, column * tile.width, slice_index * tile.run
        result = matrix * sum(out.batch_strides) + row * out.stride + column
        places.append((a.offset(matrix, row, k), b.offset(matrix, column, k), result))
    return list(zip(*places, strict=True))


def _units(offsets: tuple[int, ...], element_bytes: int, unit_bytes: int) -> int:
    """Returns how many lines or sectors hold those elements."""
    return len({offset * element_bytes // unit_bytes for offset in offsets})


def _read(operand: Operand, rows: int, all_rows: int, k: int, size: int) -> Read:
    if operand.k_major or rows == all_rows:
        return Read(1, rows * k * size)
    has_partial_sectors = math.gcd(rows, all_rows) * size % SECTOR_BYTES > 0
    return Read(k, k * (round_up(rows * size, SECTOR_BYTES) + SECTOR_BYTES * has_partial_sectors))
