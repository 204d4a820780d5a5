"""Random shapes of products, for the planner's calibration and for the sweep."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax

from benchmarks.rows import BFLOAT16, FLOAT32, TF32, Numerics, Row, fused, plain
from benchmarks.tables import EPILOGUES
from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels import layout
from jax_cutlass._src.kernels.prebuilt import plain_problem
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.lowering.routing import with_arguments
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.trees import filled

KINDS = {
    "bfloat16": BFLOAT16,
    "float16": Numerics("float16", None, 0.02),
    "tf32": TF32,
    "float32": FLOAT32,
}
MAX_BYTES = 2**29  # A shape's operands and result take no more together.
_MAX_SIZE, _MAX_TERMS = 200_000, 2**37


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    a_k_major: bool = True
    b_k_major: bool = False
    kind: str = "bfloat16"

    @property
    def nbytes(self) -> int:
        elements = self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)
        return elements * ELEMENT_BYTES[KINDS[self.kind].dtype]

    def row(self) -> Row:
        transposed = "A" * (not self.a_k_major) + "B" * self.b_k_major
        row = plain(KINDS[self.kind], "sweep", self[:3], batch=self.batch, transposed=transposed)
        return replace(row, work=f"{self.kind}, {row.work}")

    def problem(self) -> Problem:
        dtype, tensor_cores = jax.numpy.dtype(KINDS[self.kind].dtype), self.kind != "float32"
        return plain_problem(self[:4], self[4:6], dtype, tensor_cores=tensor_cores)


def random_shapes(seed: int) -> Iterator[Shape]:
    """Yields the kinds in turn, in any layout. Every size is log-uniform, and so is a batch.

    A third of the shapes are batched. A size is as drawn, or cut to a multiple of 8 or of 64.
    """
    rng = random.Random(seed)
    for number, kind in enumerate(itertools.cycle(KINDS)):
        while True:
            drawn = [(_size(rng, 1, _MAX_SIZE), rng.choice((1, 8, 64))) for _ in range(3)]
            m, n, k = (size // step * step or size // 8 * 8 or size for size, step in drawn)
            batch = _size(rng, 2, _MAX_SIZE) if number % 3 == 0 else 1
            shape = Shape(m, n, k, batch, rng.random() < 0.5, rng.random() < 0.5, kind)
            if m * n * k * batch <= _MAX_TERMS and shape.nbytes <= MAX_BYTES:
                yield shape
                break


def large_problem(shape: Shape, number: int) -> Problem:
    """Returns a bfloat16 problem. Odd numbers take the benchmark's epilogues in turn."""
    if number % 2 == 0:
        return shape.problem()
    row = fused(BFLOAT16, "large", EPILOGUES[number // 2 % len(EPILOGUES)], shape[:3])
    return next(layout.problems(traced_gemm(row), tensor_cores=True))


def traced_gemm(row: Row) -> Gemm:
    """Returns the row's one product as the planner receives it."""
    jaxpr = jax.make_jaxpr(row.ours)(*jax.eval_shape(row.store, *row.operands))
    (call,) = (eqn for eqn in jaxpr.eqns if eqn.primitive is gemm_p)
    gemm = filled(call.params["gemm"], (var.aval for var in call.invars))
    return with_arguments(gemm.without_definitions())


def large_shapes(seed: int) -> Iterator[Shape]:
    rng = random.Random(seed)
    while True:
        sizes = [_size(rng, low, 16384) for low in (1024, 512, 32)]
        m, n, k = _rounded(sizes) if rng.random() < 1 / 2 else (round_up(x, 64) for x in sizes)
        if 2**32 < m * n * k < 2**38 and m * n <= 2**27:
            yield Shape(m, n, k, 1, rng.random() < 0.75, rng.random() < 0.3)


def _rounded(sizes: list[int]) -> list[int]:
    return [round_up(size, 2 ** max(0, size.bit_length() - 2)) for size in sizes]


def _size(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
