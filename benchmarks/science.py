"""The benchmark's rows for semirings, and for types other than floats of 16 and 32 bits."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.rows import FLOAT32, Alternative, Numerics, Row, plain

Sizes = tuple[int, int, int]

THREE_PASSES = Numerics("float32", "TF32_TF32_F32_X3", 2e-4)


def typed(name: str, dtype: str, sizes: Sizes, floor: float | None = None, batch: int = 1) -> Row:
    """A complex multiply-add counts as four real ones."""
    kind = jnp.dtype(dtype).kind
    tolerance = 0 if kind in "biu" else 2e-4 if dtype == "complex64" else 1e-12
    row = plain(Numerics(dtype, "highest", tolerance), name, sizes, floor, batch=batch)
    flops = row.flops * (4 if kind == "c" else 1)
    return dataclasses.replace(row, work=f"{dtype}, {row.work}", flops=flops)


def semiring(
    name: str,
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    reduce: Literal["sum", "min", "max"],
    sizes: Sizes,
    floor: float | None = None,
    *,
    gradients: bool = False,
    numerics: Numerics = FLOAT32,
) -> Row:
    def ours(a: jax.Array, b: jax.Array) -> jax.Array:
        return jc.semiring_matmul(a, b, multiply=multiply, reduce=reduce, implementation="cuda")

    def baseline(a: jax.Array, b: jax.Array) -> Any:
        return getattr(jnp, reduce)(multiply(a[:, :, None], b), axis=1)

    def step(product: Callable[..., Any]) -> Callable[..., Any]:
        def with_gradients(a: jax.Array, b: jax.Array) -> Any:
            result, pull_back = jax.vjp(product, a, b)
            return result, pull_back(result)

        return with_gradients if gradients else product

    row = plain(numerics, name, sizes, floor)
    return dataclasses.replace(
        row,
        work=f"{numerics.dtype}, " + "with both gradients, " * gradients + row.work,
        flops=row.flops * (3 if gradients else 1),
        program=lambda _, a, b: step(ours)(a, b),
        reference=Alternative("the plain expression", step(baseline)),
    )


def semiring_step(
    name: str, multiply: Callable[..., jax.Array], numerics: Numerics, floor: float | None = None
) -> Row:
    """Returns a minimum with both its gradients, at a size whose terms plain JAX can store."""
    return semiring(name, multiply, "min", (1024,) * 3, floor, gradients=True, numerics=numerics)
