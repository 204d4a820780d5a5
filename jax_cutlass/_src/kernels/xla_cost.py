"""Estimates XLA's own time for a plain product of floats, so that it keeps what we would lose.

XLA picks the fastest of cuBLAS and of Triton's kernels for the exact sizes. It writes a product
with a vector as a loop. It splits a long K if there are few tiles, and first pads both operands
unless the parts come out even. The constants are fitted to JAX 0.11.2 on an H100, and err low.
"""

import math

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import SECTOR_BYTES, Gpu
from jax_cutlass._src.ir.sizes import ceil_div, round_up
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.problem import Problem

_LEAST_TILE = (16, 8, 16)  # Triton's kernels multiply at least this much.
# Triton takes no matrices with fewer values in both operands. float32 then runs as a loop, and
# 16-bit operands are padded for cuBLAS.
_TINY_VALUES = 100
_SPLIT_TILE = 128  # XLA counts such tiles when it decides whether to split K.
_SHORT_K = 512
_SHORT_ROW = 8192  # A loop adds up a contiguous K of this length in one kernel.
# Fewer tiles get more splits. So XLA pads if the tiles times K's alignment in bytes are under this.
_EVEN_BYTES = 5500


class XlaCosts:
    latency = 2650.0
    grid = 55.5  # The latency grows by this for each doubling of the arrays' size.
    step_latency = 14.1  # This is for each value of a short K,
    simt_latency = 36.7  # and this without tensor cores.
    split_latency = 5310.0
    loop_latency = 2500.0
    loop_split_latency = 2800.0
    tiny_latency = 8540.0
    matrix = 197.0  # Each matrix of a batch keeps an SM busy so long.
    # The others are relative to the GPU's peaks.
    read_byte = 0.946
    strided_byte = 1.15  # This is added for a slow loop,
    padded_byte = 2.1  # and this for operands that are padded first.
    written_byte = 0.996
    narrow_write = 0.736  # A loop writes an outer product in 16 bits so much slower.
    mma = 1.24
    multiply_add = 1.41
    # These are added if lines are not whole vectors, or if an operand in TF32 is not K-major.
    odd_read = 0.347
    odd_write = 0.573
    odd_wide_write = 0.316
    odd_mma = 3.83
    tf32_a = 0.937
    tf32_b = 0.169
    # Lines of whole words, or of whole vectors, cost these shares of the above.
    words = 0.735
    read_vectors = 0.0459
    written_vectors = 0.455
    overlap = 1.64


def is_modelled(problem: Problem, gpu: Gpu) -> bool:
    """Returns whether `xla_cycles` knows this kind of product."""
    return gpu.has_wgmma and problem.is_ordinary and not problem.visitor.is_fused


def is_xla_loop(problem: Problem) -> bool:
    """Returns whether XLA writes it as a loop, which computes in float32 at any precision."""
    m, n, k = problem.m, problem.n, problem.k
    return min(m, n, k) == 1 or (problem.a.dtype == "float32" and (m + n) * k < _TINY_VALUES)


def xla_cycles(problem: Problem, gpu: Gpu) -> float:
    """Returns the time of its kernels, apart from any that transpose an array first."""
    estimate = _loop_cycles if is_xla_loop(problem) else _tiled_cycles
    return XlaCosts.grid * math.log2(1 + sum(problem.array_bytes) / 1024) + estimate(problem, gpu)


def _oddness(array: Matrices, line: int, vectors: float) -> float:
    """Returns 0 if its lines are whole sectors, and 1 if they are not even whole words."""
    alignment = math.gcd(array.alignment_bytes(line), SECTOR_BYTES)
    return {2: 1, 4: XlaCosts.words, 8: XlaCosts.words, 16: vectors, 32: 0}[alignment]


def _loop_cycles(problem: Problem, gpu: Gpu) -> float:
    costs, (a, b, out), results = (
        XlaCosts,
        problem.array_bytes,
        problem.matrices * problem.m * problem.n,
    )
    is_strided = not (problem.b if problem.m == 1 else problem.a).k_major
    is_long = problem.k > (_SHORT_K if is_strided else _SHORT_ROW)
    splits = is_long and results <= gpu.sms * _SPLIT_TILE
    is_slow = splits and is_strided and not problem.tensor_cores
    moved = (a + b) * (costs.read_byte + costs.strided_byte * is_slow)
    is_narrow = ELEMENT_BYTES[problem.out.dtype] == 2
    moved += out * (costs.written_byte + costs.narrow_write * is_narrow * (problem.k == 1))
    return (
        costs.loop_latency + costs.loop_split_latency * splits + moved / gpu.memory_bytes_per_cycle
    )


def _tiled_cycles(problem: Problem, gpu: Gpu) -> float:
    costs, (m, n, k), size = XlaCosts, (problem.m, problem.n, problem.k), problem.array_bytes
    element, left, right = ELEMENT_BYTES[problem.a.dtype], problem.a, problem.b
    tiles = problem.matrices * ceil_div(m, _SPLIT_TILE) * ceil_div(n, _SPLIT_TILE)
    splits = tiles <= gpu.sms and k > _SHORT_K + 22 * tiles
    pads = splits and math.gcd(k, _SHORT_K) * element * tiles < _EVEN_BYTES
    a, b = (
        0 if pads and x.k_major else _oddness(x, k if x.k_major else outer, costs.read_vectors)
        for x, outer in ((left, m), (right, n))
    )
    moved = costs.read_byte * (
        size[0] * (1 + costs.odd_read * a) + size[1] * (1 + costs.odd_read * b)
    )
    odd_write = _oddness(problem.out, n, costs.written_vectors) * (n > 64)
    odd_write *= costs.odd_write if element == 2 else costs.odd_wide_write
    moved += size[2] * (costs.written_byte + odd_write)

    rows, columns, terms = map(round_up, (m, n, k), _LEAST_TILE)
    if problem.tensor_cores:
        transposes = costs.tf32_a * (not left.k_major) + costs.tf32_b * (not right.k_major)
        slowdown = costs.mma + costs.odd_mma * max(a, b) + transposes * (element == 4)
        each, step = slowdown * terms * element / cost.TENSOR_CORE_BYTES, costs.step_latency
    else:
        each, step = costs.multiply_add * k / gpu.fma_per_cycle, costs.simt_latency
    busy = problem.matrices * (costs.matrix + rows * columns * each) / gpu.sms

    latency = costs.latency + step * min(k, _SHORT_K // 2) + costs.split_latency * splits
    latency += costs.tiny_latency * ((m + n) * k < _TINY_VALUES)
    latency += costs.padded_byte * pads * sum(size[:2]) / gpu.memory_bytes_per_cycle
    return latency + cost.overlapped(costs.overlap, busy, moved / gpu.memory_bytes_per_cycle)
