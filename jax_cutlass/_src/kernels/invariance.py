"""The order in which every kernel adds a row's terms under `batch_invariant=True`.

A long K is cut into segments. Each is summed from zero in the order of K, and those sums are then
added in order. For a few rows, each segment is a split of K, or a slice of one block if all of K
fits its shared memory. For many rows the partial results would take too much memory, so one block
sums all segments, with a second set of accumulators.

The segments depend only on K, the types and the precision. They cannot depend on N, because a
library may put the weights on the left, and a mesh may shard them differently for another batch.
"""

from jax_cutlass._src.ir.dtypes import FP8_TYPES
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.problem import Problem

_TENSOR_CORE_SEGMENT, _SIMT_SEGMENT = 1024, 256  # No segment is shorter.
_MAX_SEGMENTS = 32


def segment_k(problem: Problem) -> int:
    """Returns the length of its segments, or 0 if it has none."""
    # These mainloops have a second set of accumulators already.
    promotes = problem.a.dtype in FP8_TYPES or problem.gemm.algorithm == "TF32_TF32_F32_X3"
    if not (problem.gemm.batch_invariant and problem.is_plain) or promotes:
        return 0
    least = _TENSOR_CORE_SEGMENT if problem.tensor_cores else _SIMT_SEGMENT
    length = max(least, 1 << (ceil_div(problem.k, _MAX_SEGMENTS) - 1).bit_length())
    return length if problem.k >= 2 * length else 0
