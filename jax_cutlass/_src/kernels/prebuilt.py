"""The kernels that the wheel ships, for plain products in float32, and in bfloat16 on Hopper."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import layout, planner
from jax_cutlass._src.kernels.buffers import Argument
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Source

_M, _N, _K, _BATCH = range(4)
# A long K brings out every split, a larger result the other kernel that adds the splits, and a
# batch of small matrices the kernel for tiny ones.
_SIZES = ((64, 64, 2**16, 1), (256, 256, 2**16, 1), (8, 8, 8, 2))
# With batch_invariant, so many results leave no memory for splits, and a block sums K in segments.
_SEGMENTED_SIZES = (4096, 4096, 4096, 1)


def plain_problem(
    sizes: tuple[int, ...], k_major: tuple[bool, bool], dtype: Any, *, tensor_cores: bool
) -> Problem:
    """Returns the product with these sizes of M, N, K and the batch."""

    def operand(index: int, outer: int) -> Operand:
        labels = (_BATCH, outer, _K) if k_major[index] else (_BATCH, _K, outer)
        shape = tuple(sizes[label] for label in labels)
        return Operand(Argument(index, ("lhs", "rhs")[index], shape, np.dtype(dtype)), labels)

    gemm = Gemm(operand(0, _M), (operand(1, _N),), (_BATCH, _M, _N), np.dtype(dtype))
    return next(layout.problems(gemm, tensor_cores))


def usual_kernels(gpu: Gpu) -> list[Source]:
    gpu = replace(gpu, compiles_sizes=False)
    kinds = [(np.float32, False), *[(np.float32, True), (ml_dtypes.bfloat16, True)] * gpu.has_wgmma]
    layouts = itertools.product((True, False), repeat=2)
    plans = (
        plan
        for (a_k_major, b_k_major), (dtype, tensor_cores) in itertools.product(layouts, kinds)
        # No layer has both operands transposed, forward or backward.
        if a_k_major or not b_k_major or dtype == np.float32
        for plan in _plans(gpu, (a_k_major, b_k_major), dtype, tensor_cores)
    )
    return list(dict.fromkeys(launch.source for plan in plans for launch in plan.launches))


def _plans(gpu: Gpu, k_major: tuple[bool, bool], dtype: Any, tensor_cores: bool) -> Iterator[Plan]:
    """Yields every plan without segments of K, and the best one with them."""
    for sizes in _SIZES:
        problem = plain_problem(sizes, k_major, dtype, tensor_cores=tensor_cores)
        yield from planner.candidates(problem, gpu)[0]
    problem = plain_problem(_SEGMENTED_SIZES, k_major, dtype, tensor_cores=tensor_cores)
    problem = replace(problem, gemm=replace(problem.gemm, batch_invariant=True))
    yield min(planner.candidates(problem, gpu)[0], key=planner.total_cycles)
