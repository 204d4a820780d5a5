"""The order in which every kernel adds a row's terms under `batch_invariant=True`.

No kernel then splits K over blocks, since for many rows that would take too much memory. Kernels
add in the order of K, except for float32 sums of 1024 terms or more without tensor cores. A few
rows would there leave most threads idle. So four slices take turns at eight terms each, and their
sums are then added in order.
"""

from jax_cutlass._src.kernels.problem import Problem

SLICE_K = 8
_SLICES = 4
_LONG_K = 1024


def invariant_slices(problem: Problem) -> int | None:
    """Returns the slices of K that a plan must have, or None if it may have any."""
    if not problem.gemm.batch_invariant:
        return None
    is_simt = problem.accumulator_dtype == "float32" and not problem.tensor_cores
    return _SLICES if is_simt and problem.k >= _LONG_K else 1
