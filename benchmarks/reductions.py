"""Programs that are one product and a reduction of it, in the form of those in programs.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.programs import Program, f32, normal, tokens


def loss(count: int, words: int, width: int, gradients: bool = True) -> Program:
    """A language model's cross-entropy."""

    def mean(arrays: Any, labels: jax.Array) -> Any:
        x, table = arrays
        logits = (x @ table.T).astype(f32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def init() -> Any:
        table = normal(words, width, seed=1) * width**-0.5
        return (normal(count, width, seed=0), table), tokens((count,), words)

    return jax.value_and_grad(mean) if gradients else mean, init


def argmin(count: int, centres: int, width: int) -> Program:
    """Each point's nearest centre."""

    def nearest(x: jax.Array, data: Any) -> Any:
        c, norms = data
        return jnp.argmin(norms - 2 * jnp.matmul(x, c.T, preferred_element_type=f32), 1)

    def init() -> Any:
        c = normal(centres, width, seed=1)
        return normal(count, width, seed=0), (c, (c.astype(f32) ** 2).sum(1))

    return nearest, init


def top_k(queries: int, rows: int, width: int, k: int) -> Program:
    """A search by inner products."""

    def search(q: jax.Array, c: jax.Array) -> Any:
        return lax.top_k(jnp.matmul(q, c.T, preferred_element_type=f32), k)

    return search, lambda: (normal(queries, width, seed=0), normal(rows, width, seed=1))


def kernel_sum(count: int, width: int) -> Program:
    """A Gaussian kernel's matrix times a vector."""

    def summed(points: Any, data: Any) -> Any:
        (a, b), (p, v) = points, data
        return (jnp.exp(jnp.matmul(a, b.T, precision="highest") - p[:, None] - p) * v).sum(1)

    def init() -> Any:
        a = normal(count, width, dtype=f32, seed=0) / 2
        return (a, a + 0), ((a**2).sum(1) / 2, normal(count, dtype=f32, seed=1))

    return summed, init


REDUCTIONS: dict[str, Callable[[], Program]] = {
    "reduce-loss-large": partial(loss, 8192, 128256, 2048),
    "reduce-loss-small": partial(loss, 16384, 50304, 768),
    "reduce-loss-forward": partial(loss, 8192, 128256, 2048, gradients=False),
    "reduce-argmin": partial(argmin, 2**20, 1024, 128),
    "reduce-top-10": partial(top_k, 2048, 500_000, 128, 10),
    "reduce-kernel-sum": partial(kernel_sum, 50_000, 16),
}
