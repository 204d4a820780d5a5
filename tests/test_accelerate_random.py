"""Random programs agree with themselves under `accelerate`.

RANDOM_PROGRAMS=1000 runs the first so many seeds, and RANDOM_PROGRAMS=12:13 a range of them.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.accelerated import assert_as_accurate, forced
from tests.support import exact, normal

pytestmark = pytest.mark.tensor_cores

SEEDS = range(*map(int, os.environ.get("RANDOM_PROGRAMS", "24").split(":")))
BATCH, ROWS, WIDTH = 2, 24, 8  # Every step takes and gives arrays of this shape.


@jax.custom_vjp
def halved_gradient(x):
    return jnp.sin(x)


halved_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x) / 2,))


def crossed_siblings(x, w):
    first = x @ w[:, WIDTH:]
    return (first.mT + x @ w[:, :WIDTH]) * jnp.tanh(first)


# They are smooth, so that a rounding cannot put two right results far apart.
UNARY = [jnp.tanh, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, halved_gradient, lax.stop_gradient]
UNARY += [lambda x: x / 3 + 1, lambda x: jnp.sin(x.astype("float32")).astype(x.dtype)]
BINARY = [jnp.add, jnp.subtract, lambda x, y: x * jax.nn.sigmoid(y), lambda x, y: jnp.tanh(x) * y]
# In float32 a rounding is too small to cross a kink, so there the steps may have one.
KINKED = [lambda x, y: jnp.maximum(jnp.tanh(x), y), lambda x, y: x * jnp.clip(jax.nn.gelu(y), 0, 1)]
KINKED += [lambda x, y: jnp.where(x > y, x, y / 3), lambda x, y: jax.nn.softmax(x + y)]
PRODUCTS = [
    lambda x, w: x @ w[:, :WIDTH],
    lambda x, w: jax.vmap(jax.vmap(lambda row: w[:, WIDTH:] @ row))(x),
    lambda x, w: jnp.einsum("bsd,nd->nsb", x, w[:, :WIDTH]).T,
    lambda x, w: (x.reshape(-1, WIDTH) @ w[:, WIDTH:]).reshape(x.shape),
    lambda x, w: jnp.einsum("bsd,btd->bst", x, jnp.tanh(x))[..., :WIDTH] / 4,
    lambda x, w: jnp.multiply(*map(jnp.tanh, jnp.split(x @ w, 2, -1))),
    lambda x, w: jnp.subtract(*jnp.unstack((x @ w + w[0]).reshape(BATCH, ROWS, WIDTH, 2), axis=3)),
    lambda x, w: jax.nn.silu(x @ w[:, :WIDTH]) * (x @ w[:, WIDTH:]),
    lambda x, w: crossed_siblings(x.reshape(-1, WIDTH, WIDTH), w).reshape(x.shape),
    lambda x, w: lax.ragged_dot(x[0], jnp.stack(jnp.split(w, 2, 1)), jnp.array([7, 15])) + x,
]
OTHERS = [
    lambda x, w: x + w[0, :WIDTH],
    lambda x, w: x - x.mean(-1, keepdims=True),
    lambda x, w: x * jnp.tanh(x.mean((0, 1))),
    lambda x, w: (x.reshape(BATCH, ROWS, 2, 4) + w[:2, :4]).reshape(x.shape),
    lambda x, w: (x.reshape(-1, WIDTH, WIDTH).mT + w[:, :WIDTH]).reshape(x.shape),
    lambda x, w: jnp.tanh(x.reshape(3, -1)).reshape(x.shape),
    lambda x, w: jnp.where(lax.broadcasted_iota("int32", x.shape, 1) > 5, x, 0.5),
    lambda x, w: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x, 0),
    lambda x, w: jnp.roll(x, 1, 1),
]
CALLS = [
    jax.jit,
    jax.checkpoint,
    lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable),
    lambda fn: lambda x, w: lax.cond(w[0, 0, 0] < 9, fn, lambda x, _: x, x, w),
    lambda fn: (
        lambda x, w: lax.scan(lambda x, own: (y := fn(x, own), y), x, jnp.stack([w, -w]))[1].mean(0)
    ),
]


def draw(rng, has_kinks, depth=0):
    """A function of an array and of three weights, whose steps read any of the latest values."""
    steps = []
    for _ in range(rng.randint(3, 9 - 5 * depth)):
        kind = rng.choices([UNARY, BINARY, PRODUCTS, OTHERS, CALLS], [3, 3, 4, 2, 1 - depth])[0]
        fn = rng.choice(kind + KINKED * (has_kinks and kind is BINARY))
        fn = fn(draw(rng, has_kinks, depth + 1)) if kind is CALLS else fn
        steps.append((kind, fn, rng.choice([1, 1, 1, 2]), rng.randint(1, 4), rng.randrange(3)))

    def program(x, weights):
        values = [x] * 3 + [x @ weights[0, :, :WIDTH]]
        for kind, fn, first, second, which in steps:
            other = (
                values[-second] if kind is BINARY else weights if kind is CALLS else weights[which]
            )
            values.append(fn(values[-first]) if kind is UNARY else fn(values[-first], other))
        return values[-1] + values[-3]

    return program


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    rng = random.Random(seed)
    dtype, order = rng.choice(["float32", "bfloat16"]), rng.randrange(4)
    program = draw(rng, has_kinks=dtype == "float32")
    x, weights = (
        normal(BATCH, ROWS, WIDTH, dtype=dtype),
        normal(3, WIDTH, 2 * WIDTH, dtype=dtype) / 3,
    )

    def with_gradients(fn):
        def step(*args):
            result, pull_back = jax.vjp(fn, *args)
            return result, pull_back(jnp.cos(args[0]))

        return step

    stock = with_gradients(program) if order else program
    ours = with_gradients(forced(program)) if order == 1 else forced(stock)
    if dtype == "bfloat16":
        assert_as_accurate(stock, x, weights, ours=ours)
        return
    with jax.default_matmul_precision("highest"):
        results = (jax.tree.leaves(jax.jit(fn)(x, weights)) for fn in (ours, stock))
        for actual, expected in zip(*results, strict=True):
            scale = np.abs(exact(expected)).max()
            np.testing.assert_allclose(exact(actual), exact(expected), rtol=0, atol=2e-5 * scale)
