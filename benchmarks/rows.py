"""A row of the benchmark is one computation, with our kernels and in plain JAX."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutlass as jc

Matmul = Callable[..., jax.Array]


@dataclass(frozen=True)
class Numerics:
    dtype: str
    precision: str | None
    tolerance: float  # Of an element, relative to its own size plus a typical one's.


FLOAT32 = Numerics("float32", "highest", 2e-4)
TF32 = Numerics("float32", None, 1e-2)
BFLOAT16 = Numerics("bfloat16", None, 0.1)


@dataclass(frozen=True)
class Alternative:
    """Another way that JAX offers to do a row's work, which may beat the baseline."""

    name: str
    function: Callable[..., Any]
    # Turns the row's operands into the function's, outside the timing.
    store: Callable[..., tuple[Any, ...]] = lambda *operands: operands


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    floor: float | None  # The speed, relative to the baseline, that the project aims to keep.
    numerics: Numerics
    shapes: tuple[tuple[int, ...], ...]
    flops: int
    program: Callable[..., Any]  # Takes a function like `jc.matmul`, then the operands.
    batch_invariant: bool = False
    scales: tuple[float, ...] = ()  # Each operand's standard deviation, unless all are 1.
    alternatives: tuple[Alternative, ...] = ()
    # With these, the products are ragged, and an array of them is the last operand.
    group_sizes: tuple[int, ...] = ()
    unread_bytes: int = 0
    # Turns the operands into those that `program` takes, outside the timing.
    store: Callable[..., tuple[Any, ...]] = lambda *operands: operands
    reference: Alternative | None = None  # The baseline, if that is not the same program.
    # Turns the operands into those for which the baseline's result must match ours.
    rounded: Callable[..., tuple[Any, ...]] | None = None

    @property
    def contenders(self) -> tuple[Alternative, Alternative]:
        same = Alternative("XLA", self.baseline, self.store)
        return Alternative("ours", self.ours, self.store), self.reference or same

    @property
    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        arrays = [jax.ShapeDtypeStruct(shape, self.numerics.dtype) for shape in self.shapes]
        sizes = [jax.ShapeDtypeStruct((len(self.group_sizes),), "int32")]
        return tuple(arrays + sizes if self.group_sizes else arrays)

    def default_is_xla(self) -> bool:
        """Whether a caller who names no implementation gets none of the kernels that are timed."""
        default = functools.partial(self.ours, implementation=None)
        stored = jax.eval_shape(self.store, *self.operands)
        return "kernel jc_" not in str(jc.explain(default, *stored))

    def ours(self, *operands: jax.Array, implementation: str | None = "cuda") -> Any:
        invariant = functools.partial(jc.matmul, batch_invariant=self.batch_invariant)
        product: Matmul = jc.ragged_dot if self.group_sizes else invariant
        matmul = functools.partial(
            product, precision=self.numerics.precision, implementation=implementation
        )
        return self.program(matmul, *operands)

    def baseline(self, *operands: jax.Array) -> Any:
        product: Matmul = jax.lax.ragged_dot if self.group_sizes else jnp.matmul
        product = functools.partial(product, precision=self.numerics.precision)

        def matmul(
            a: jax.Array, b: Any, *sizes: Any, epilogue: Matmul = lambda acc: acc, **options: Any
        ) -> Any:
            return epilogue(*(product(a, w, *sizes, **options) for w in jax.tree.leaves(b)))

        return self.program(matmul, *operands)


def plain(
    numerics: Numerics,
    name: str,
    sizes: tuple[int, int, int],
    floor: float | None = None,
    *,
    batch: int = 1,
    transposed: str = "",
    alternatives: tuple[Alternative, ...] = (),
) -> Row:
    m, n, k = sizes
    outer = (batch,) * (batch > 1)
    a_shape, b_shape = (k, m) if "A" in transposed else (m, k), (k, n)
    b_shape = b_shape[::-1] if "B" in transposed else b_shape

    def program(matmul: Matmul, a: jax.Array, b: jax.Array) -> jax.Array:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return matmul(a.T if "A" in transposed else a, b.T if "B" in transposed else b)

        return (jax.vmap(product) if outer else product)(a, b)

    work = f"{batch} of " * (batch > 1) + "x".join(map(str, sizes))
    work += f", {transposed} transposed" if transposed else ""
    shapes = (outer + a_shape, outer + b_shape)
    flops = 2 * batch * math.prod(sizes)
    return Row(name, work, floor, numerics, shapes, flops, program, alternatives=alternatives)


@dataclass(frozen=True)
class Epilogue:
    work: str
    function: Callable[..., jax.Array]  # Takes the accumulators, then the captured arrays.
    captured: tuple[str, ...] = ()  # The axes of each, as "mn" or "n".
    weights: int = 1


def fused(
    numerics: Numerics,
    name: str,
    epilogue: Epilogue,
    sizes: tuple[int, int, int],
    floor: float | None = None,
) -> Row:
    (m, n, k), weights = sizes, epilogue.weights

    def program(matmul: Matmul, a: jax.Array, *rest: jax.Array) -> jax.Array:
        b = rest[0] if weights == 1 else rest[:weights]
        return matmul(a, b, epilogue=lambda *accs: epilogue.function(*accs, *rest[weights:]))

    captured = (tuple({"m": m, "n": n}[axis] for axis in axes) for axes in epilogue.captured)
    shapes = ((m, k), *[(k, n)] * weights, *captured)
    work = f"{epilogue.work}, {m}x{n}x{k}"
    return Row(name, work, floor, numerics, shapes, 2 * weights * m * n * k, program)
