"""The parts of the cost model that several kernel families share.

Costs are cycles of one SM, unless they are said to be relative. benchmarks/calibrate.py fits every
float in a class of costs to timings on an H100.
"""

from collections.abc import Mapping

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.problem import Problem

# A Hopper SM's tensor cores multiply this many bytes of one operand's values in a cycle.
TENSOR_CORE_BYTES = 4096
_MMA_SYNC_BYTES = 2048
# A plan's estimate includes this pause before each kernel, which a profile does not show.
LAUNCH_GAP = 1000

Counts = Mapping[str, float]  # Each name is that of a member of a class of costs.


class CudaCoreCosts:
    launch = 4100.0
    memory_byte = 0.812  # This is relative to the GPU's bandwidth.
    tail = 1.33  # No load overlaps so many steps of the last wave.
    overlap = 1.92  # This is the exponent for `overlapped`.
    # These are for the kernel that adds the partial results of split-K.
    reduce_launch = 3040.0
    reduce_split = 33.1
    partial_byte = 0.0748


class TensorCoreCosts:
    memory_byte = 1.02
    overlap = 2.42
    instruction = 0.00938  # An epilogue's instruction takes this long for one element.
    reduce_launch = 2970.0
    reduce_split = 26.1
    partial_byte = 0.0977


def mma_sync_bytes(gpu: Gpu) -> int:
    """Returns `tensor_core_bytes` for mma.sync, which no SM runs much faster than an A100's."""
    return min(gpu.tensor_core_bytes, _MMA_SYNC_BYTES)


def weighed(costs: type, counts: Counts) -> float:
    """Returns the sum of the counts, each times its cost."""
    return sum(count * float(getattr(costs, name)) for name, count in counts.items())


def overlapped(exponent: float, *limits: float) -> float:
    """Returns the time of overlapping work, as a norm between the sum and the maximum."""
    return float(sum(limit**exponent for limit in limits) ** (1 / exponent))


def copy_cycles(size_bytes: int, gpu: Gpu) -> float:
    """Returns the time of a transposing copy by XLA."""
    return CudaCoreCosts.launch + memory_cycles(2 * size_bytes, gpu)


def least_cycles(problem: Problem, gpu: Gpu) -> float:
    """Returns a time that no plan beats."""
    terms = problem.matrices * problem.m * problem.n * problem.k
    rate = TENSOR_CORE_BYTES // ELEMENT_BYTES[problem.a.dtype]
    busy = terms / (gpu.sms * (rate if problem.tensor_cores else gpu.fma_per_cycle))
    return kernel_cycles(problem, gpu, busy, 0)


def kernel_cycles(
    problem: Problem, gpu: Gpu, busy: float, tail: float, extra_bytes: float = 0
) -> float:
    """Returns the time of a kernel that is busy so long. Memory is idle in the `tail` of that."""
    memory = memory_cycles(sum(problem.array_bytes) + extra_bytes, gpu)
    return CudaCoreCosts.launch + tail + overlapped(CudaCoreCosts.overlap, busy - tail, memory)


def wave_cycles(
    gpu: Gpu, blocks: int, occupancy: int, issue: float, alone: float, steps: int
) -> tuple[float, float]:
    """Returns the busiest SM's time, and how much of it comes after its last load.

    `issue` is a block's issue cycles, and `alone` its time if it has an SM to itself.
    """
    full, rest = divmod(ceil_div(blocks, gpu.sms), occupancy)
    last = overlapped(CudaCoreCosts.overlap, rest * issue, alone) if rest else 0
    busy = full * overlapped(CudaCoreCosts.overlap, occupancy * issue, alone) + last
    return busy, min(1, CudaCoreCosts.tail / steps) * (occupancy if full else rest) * issue


def tensor_core_cycles(problem: Problem, gpu: Gpu, busy: float, extra_bytes: float = 0) -> float:
    """Returns the time in which a tensor-core kernel computes and moves its arrays."""
    a, b, out = problem.array_bytes
    moved = a + b + problem.full_arrays * out + extra_bytes
    memory = moved * TensorCoreCosts.memory_byte / gpu.memory_bytes_per_cycle
    return overlapped(TensorCoreCosts.overlap, busy, memory)


def memory_cycles(size_bytes: float, gpu: Gpu) -> float:
    """Returns the time of reading or writing so many bytes."""
    return size_bytes * CudaCoreCosts.memory_byte / gpu.memory_bytes_per_cycle
