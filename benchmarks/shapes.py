"""Random shapes of products, for the planner's calibration and for the sweep."""

import math
import random
from collections.abc import Iterator

from benchmarks.plan_timer import POOL_BYTES
from jax_cutlass._src.model.plan import round_up
from jax_cutlass._src.model.problem import Matrices, Operand, Problem
from jax_cutlass._src.planning.cost import array_bytes

Shape = tuple[int, int, int, int, bool, bool]  # m, n, k, batch, and whether A and B run along K.


def dense_problem(shape: Shape, dtype: str = "float32", tensor_cores: bool = False) -> Problem:
    m, n, k, batch, a_along_k, b_along_k = shape
    a = Operand(dtype, k if a_along_k else m, (m * k,), a_along_k)
    b = Operand(dtype, k if b_along_k else n, (k * n,), b_along_k)
    return Problem(m, n, k, (batch,), a, b, Matrices(dtype, n, (m * n,)), tensor_cores=tensor_cores)


def random_shapes(seed: int) -> Iterator[Shape]:
    """Large, skinny, long and batched products in equal parts, two in three with round sizes."""
    rng = random.Random(seed)
    families = [
        ((512, 8192), (512, 8192), (32, 8192), (1, 1)),
        ((128, 2048), (128, 2048), (128, 4096), (1, 1)),
        ((1, 128), (512, 16384), (256, 16384), (1, 1)),
        ((2048, 400000), (4, 256), (8, 1024), (1, 1)),
        ((16, 512), (16, 512), (2048, 200000), (1, 1)),
        ((32, 512), (32, 512), (32, 512), (8, 1024)),
        ((12, 72), (12, 72), (12, 72), (512, 20000)),
        ((2, 20), (2, 20), (2, 20), (8000, 400000)),
    ]
    while True:
        for family in families:
            sizes = [
                round(math.exp(rng.uniform(math.log(low), math.log(high)))) for low, high in family
            ]
            if rng.random() < 2 / 3:
                sizes = [round_up(size, 2 ** max(0, size.bit_length() - 2)) for size in sizes]
            m, n, k, batch = sizes
            shape = (m, n, k, batch, rng.random() < 0.75, rng.random() < 0.3)
            if (
                m * n * k * batch < 2**35
                and sum(array_bytes(dense_problem(shape))) < POOL_BYTES // 3
            ):
                yield shape
