"""Estimates XLA's own time for a plain product of floats, so that it keeps what we would lose.

XLA picks the fastest of cuBLAS and of Triton's kernels for the exact sizes. It writes a product
with a vector as a loop. It splits a long K if there are few tiles, and first pads both operands
unless the parts come out even. The constants are fitted to JAX 0.11.2 on an H100, and err low.
"""

import math

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES, PLAIN_TYPES
from jax_cutlass._src.ir.gpu import Gpu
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
# Fewer tiles get more splits. So XLA pads if the tiles times K's alignment in bytes are under this.
_EVEN_BYTES = 5500


class XlaCosts:
    latency = 2580.0
    grid = 50.7  # The latency grows by this for each doubling of the arrays' size.
    step_latency = 14.9  # This is for each value of a short K,
    simt_latency = 34.4  # and this without tensor cores.
    split_latency = 4970.0
    tiny_latency = 9060.0
    matrix = 199.0  # Each matrix of a batch keeps an SM busy so long.
    # The others are relative to the GPU's peaks.
    read_byte = 0.95
    strided_byte = 1.16  # This is added for a slow loop,
    padded_byte = 2.13  # and this for operands that are padded first.
    written_byte = 1.0
    mma = 1.19
    multiply_add = 1.35
    # These are added if lines are not whole vectors, or if an operand in TF32 is not K-major.
    odd_read = 0.616
    odd_write = 0.746
    odd_mma = 3.26
    tf32_a = 0.984
    tf32_b = 0.144
    # Lines of whole words, or of whole vectors, cost these shares of the above.
    words = 0.41
    read_vectors = 0.0541
    written_vectors = 0.382
    overlap = 1.63


def is_modelled(problem: Problem, gpu: Gpu) -> bool:
    """Returns whether `xla_cycles` knows this kind of product."""
    gemm, is_alike = problem.gemm, problem.a.dtype == problem.b.dtype in PLAIN_TYPES
    is_bare = not (
        problem.visitor.is_fused or gemm.quantization or gemm.algorithm == "TF32_TF32_F32_X3"
    )
    return gpu.has_wgmma and problem.is_plain and is_alike and is_bare


def is_xla_loop(problem: Problem) -> bool:
    """Returns whether XLA writes it as a loop, which computes in float32 at any precision."""
    m, n, k = problem.m, problem.n, problem.k
    return min(m, n, k) == 1 or (problem.a.dtype == "float32" and (m + n) * k < _TINY_VALUES)


def xla_cycles(problem: Problem, gpu: Gpu) -> float:
    """Returns the time of its kernels, apart from any that transpose an array first."""
    costs, (m, n, k), size = XlaCosts, (problem.m, problem.n, problem.k), problem.array_bytes
    element, is_loop = ELEMENT_BYTES[problem.a.dtype], is_xla_loop(problem)

    def oddness(array: Matrices, line: int, vectors: float) -> float:
        """Returns 0 if its lines are whole sectors, and 1 if they are not even whole words."""
        alignment = math.gcd(array.alignment(line) * ELEMENT_BYTES[array.dtype], 32)
        return {2: 1, 4: costs.words, 8: costs.words, 16: vectors, 32: 0}[alignment]

    a = oddness(problem.a, k if problem.a.k_major else m, costs.read_vectors)
    b = oddness(problem.b, k if problem.b.k_major else n, costs.read_vectors)
    tiles = problem.matrices * ceil_div(m, _SPLIT_TILE) * ceil_div(n, _SPLIT_TILE)
    splits = tiles <= gpu.sms and k > _SHORT_K + 22 * tiles
    pads = splits and not is_loop and math.gcd(k, _SHORT_K) * element * tiles < _EVEN_BYTES
    if pads:
        a, b = a * (not problem.a.k_major), b * (not problem.b.k_major)
    read = size[0] * (1 + costs.odd_read * a) + size[1] * (1 + costs.odd_read * b)
    # Its loop over a long K is slow in float32 unless the matrix is K-major.
    is_strided = not (problem.b if m == 1 else problem.a).k_major
    is_slow = is_loop and splits and is_strided and element == 4
    moved = read * (costs.read_byte + costs.strided_byte * is_slow)
    moved += size[2] * (
        costs.written_byte
        + costs.odd_write * oddness(problem.out, n, costs.written_vectors) * (n > 64)
    )

    terms = math.prod(map(round_up, (m, n, k), _LEAST_TILE))
    if is_loop:
        each = 0.0
    elif problem.tensor_cores:
        slowdown = costs.mma + costs.odd_mma * max(a, b)
        if element == 4:
            slowdown += costs.tf32_a * (not problem.a.k_major) + costs.tf32_b * (
                not problem.b.k_major
            )
        each = costs.matrix + slowdown * terms * element / cost.TENSOR_CORE_BYTES
    else:
        each = costs.matrix + costs.multiply_add * terms / round_up(k, 16) * k / gpu.fma_per_cycle
    latency = costs.latency + costs.grid * math.log2(1 + sum(size) / 1024)
    if not is_loop:
        step = costs.step_latency if problem.tensor_cores else costs.simt_latency
        latency += step * min(k, _SHORT_K // 2)
    latency += costs.tiny_latency * ((m + n) * k < _TINY_VALUES and not is_loop)
    latency += costs.split_latency * splits / (1 + is_loop)
    if pads:
        latency += costs.padded_byte * sum(size[:2]) / gpu.memory_bytes_per_cycle
    busy = problem.matrices * each / gpu.sms
    return latency + cost.overlapped(costs.overlap, busy, moved / gpu.memory_bytes_per_cycle)
