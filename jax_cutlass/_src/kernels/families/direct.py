"""The family for products so small that only latency counts (kernel/direct_gemm.h).

Each of its kernels is compiled for one shape, and loads its operands straight into registers.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import CXX_TYPES, Config, Launch, struct_source

_MAX_BYTES = 2**23  # This also keeps every offset within 32 bits.
_MAX_TERMS, _SHORT_K = 2**22, 8  # With a short K there may be more terms.
_MAX_LOADS = 48  # A thread holds so many values in its registers.
_FEW_COLUMNS = 8
_USUAL_THREADS = 256  # A larger block is only for more slices.
_LINE_BYTES = 128


class DirectCosts:
    latency = 2340.0
    # These add to it, for each of a thread's loads, products and shuffles, for adding the sums
    # of several warps and for each of those, and for each doubling of the grid.
    load_latency = 4.41
    product_latency = 2.45
    shuffle_latency = 19.0
    barrier_latency = 101.0
    slice_latency = 5.45
    grid_latency = 46.6
    # These keep an SM busy. A line is one of L1 that a load of a warp touches.
    block = 60.2
    warp = 9.5
    access = 0.814
    line = 0.493
    product = 0.152
    l2_byte = 0.0143
    memory_byte = 0.972  # This is relative to the GPU's bandwidth.
    overlap = 4.0


class DirectTile(NamedTuple):
    """A thread's tile of the result, and how a block's threads share the work."""

    rows: int
    width: int
    slices: int  # So many threads share a tile, and take turns along K.
    lanes: int  # So many neighbouring threads belong to one slice.
    threads: int


def why_not(problem: Problem, gpu: Gpu) -> str | None:
    terms = problem.matrices * problem.m * problem.n * problem.k
    takes = (
        problem.may_compile_sizes(gpu)
        and not (problem.visitor.is_fused or problem.gemm.batch_invariant)
        and sum(problem.array_bytes) <= _MAX_BYTES
        and (terms <= _MAX_TERMS or problem.k <= _SHORT_K)
    )
    return None if takes else "the direct kernel takes small plain products"


def is_exclusive(problem: Problem, gpu: Gpu) -> bool:
    return False


def plans(problem: Problem, gpu: Gpu) -> Iterator["DirectPlan"]:
    heights = {ceil_div(problem.m, ceil_div(problem.m, x)) for x in (1, 2, 4, 8)}
    counts = [2**power for power in range(10) if 2**power <= problem.k]
    aligned = math.gcd(problem.out.alignment_bytes(problem.n), VECTOR_BYTES)
    widths = [x for x in (1, 2, 4, 8) if x * ELEMENT_BYTES[problem.out.dtype] <= aligned]
    for rows, slices, threads in itertools.product(sorted(heights), counts, (64, 128, 256, 512)):
        # Neighbouring lanes should read neighbouring elements of B.
        is_across = slices > 1 and problem.n > _FEW_COLUMNS and not problem.b.k_major
        forms = itertools.product(widths if slices == 1 else (1,), (8, WARP) if is_across else (1,))
        for width, lanes in forms:
            loads = (rows + width) * ceil_div(problem.k, slices)
            is_needed = threads <= _USUAL_THREADS or threads == lanes * slices
            if loads <= _MAX_LOADS and lanes * slices <= threads and is_needed:
                yield DirectPlan(problem, gpu, DirectTile(rows, width, slices, lanes, threads))


@dataclass(frozen=True)
class DirectPlan(Plan):
    tile: DirectTile

    costs: ClassVar = DirectCosts
    has_exact_sizes: ClassVar = True

    @property
    def name(self) -> str:
        problem = self.problem
        return f"jc_direct_{self.signature(problem.visitor, problem.a.k_major, problem.b.k_major)}"

    def describe(self) -> str:
        tile = self.tile
        return f"kernel {self.name}, thread tile {tile.rows}x{tile.width}, slices {tile.slices}"

    @property
    def blocks(self) -> int:
        problem, tile = self.problem, self.tile
        tiles = problem.matrices * ceil_div(problem.m, tile.rows) * problem.n // tile.width
        return ceil_div(tiles, tile.threads // tile.slices)

    @property
    def launches(self) -> list[Launch]:
        problem, tile, a, b = self.problem, self.tile, self.problem.a, self.problem.b

        def array(name: str, matrices: Matrices, is_row_major: bool) -> str:
            strides = (matrices.stride, 1) if is_row_major else (1, matrices.stride)
            members: Config = {
                "Element": CXX_TYPES[matrices.dtype],
                "kMatrixStride": matrices.batch_strides[0] if problem.batch else 0,
                "kRowStride": strides[0],
                "kColumnStride": strides[1],
            }
            return struct_source(name, members)

        launch = Launch(
            name=self.name,
            template="DirectGemm<Config>",
            headers=["kernel/direct_gemm.h"],
            definitions=[
                array("ArrayA", a, a.k_major),
                array("ArrayB", b, not b.k_major),
                array("ArrayOut", problem.out, is_row_major=True),
            ],
            config={
                **{name: f"Array{name}" for name in ("A", "B", "Out")},
                "kMatrices": problem.matrices,
                "kM": problem.m,
                "kN": problem.n,
                "kK": problem.k,
                "kRows": tile.rows,
                "kWidth": tile.width,
                "kSlices": tile.slices,
                "kLanes": tile.lanes,
                "kThreads": tile.threads,
            },
            params={"a": a.buffers[0], "b": b.buffers[0], "out": problem.out.buffers[0]},
            grid=(self.blocks, 1, 1),
            threads=tile.threads,
            shared_floats=tile.rows * tile.width * tile.threads * (tile.lanes * tile.slices > WARP),
        )
        return [launch]

    def cycles(self) -> float:
        problem, tile, costs, blocks = self.problem, self.tile, DirectCosts, self.blocks
        terms, warps = ceil_div(problem.k, tile.slices), tile.threads // WARP
        loads, products = terms * (tile.rows + tile.width), terms * tile.rows * tile.width
        shuffled = min(tile.slices, WARP // tile.lanes)  # One warp has so many slices.
        adding = costs.barrier_latency + costs.slice_latency * tile.rows * tile.slices / shuffled
        latency = (
            costs.latency
            + costs.load_latency * loads
            + costs.product_latency * products
            + costs.shuffle_latency * tile.rows * math.log2(shuffled)
            + adding * (tile.slices > shuffled)
            + costs.grid_latency * math.log2(min(blocks, self.gpu.sms))
        )
        accesses = costs.access * (loads + tile.rows) + costs.line * terms * self._lines
        issue = costs.block + warps * (costs.warp + accesses + costs.product * products)
        block = cost.overlapped(costs.overlap, issue, costs.l2_byte * self._block_bytes)
        memory = costs.memory_byte * sum(problem.array_bytes) / self.gpu.memory_bytes_per_cycle
        busy = cost.overlapped(costs.overlap, ceil_div(blocks, self.gpu.sms) * block, memory)
        return cost.LAUNCH_GAP + latency + busy

    @functools.cached_property
    def _lines(self) -> int:
        """Returns how many lines of L1 the first warp's loads touch for one term of each lane."""
        problem, tile, size = self.problem, self.tile, ELEMENT_BYTES[self.problem.a.dtype]
        down, across = ceil_div(problem.m, tile.rows), problem.n // tile.width

        def line(operand: Matrices, matrix: int, outer: int, k: int) -> int:
            offset = outer * operand.stride + k if operand.k_major else k * operand.stride + outer
            return (offset + matrix * sum(operand.batch_strides)) * size // _LINE_BYTES

        a, b = set(), set()
        for lane in range(WARP):
            group, k = divmod(lane // tile.lanes, tile.slices)
            band, column = divmod(group * tile.lanes + lane % tile.lanes, across)
            matrix, row = divmod(band % (problem.matrices * down), down)
            a.add(line(problem.a, matrix, row * tile.rows, k))
            b.add(line(problem.b, matrix, column * tile.width, k))
        return len(a) * tile.rows + len(b) * tile.width

    @property
    def _block_bytes(self) -> int:
        """Returns how much of the operands a block reads from L2."""
        problem, tile, size = self.problem, self.tile, ELEMENT_BYTES[self.problem.a.dtype]
        count, down, k = (
            tile.threads // tile.slices * tile.width,
            ceil_div(problem.m, tile.rows),
            problem.k,
        )
        columns, rows = min(count, problem.n), tile.rows * min(ceil_div(count, problem.n), down)
        matrices = min(ceil_div(count, problem.n * down), problem.matrices)

        def read(operand: Matrices, own: int, whole: int) -> int:
            lines, line = (own, k) if operand.k_major else (k, own)
            return matrices * min(lines * round_up(line * size, SECTOR_BYTES), whole * k * size)

        return read(problem.a, rows, problem.m) + read(problem.b, columns, problem.n)
