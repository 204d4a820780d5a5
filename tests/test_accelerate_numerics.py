"""Where a program compares values, `accelerate` keeps every evaluation of them the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.accelerated import assert_as_accurate, forced
from tests.support import assert_close, assert_same, normal

pytestmark = pytest.mark.tensor_cores

# Their derivatives test whether an operand equals the result.
KINKED = {
    "clipped gelu": lambda z: jnp.clip(jax.nn.gelu(z), -10, 10),
    "capped silu": lambda z: jnp.minimum(jax.nn.silu(z), 7),
    "leaky": lambda z: jnp.maximum(z, 0.1 * z),
    "floored softplus": lambda z: jnp.maximum(jax.nn.softplus(z), 1e-3),
    "largest of a row": lambda z: (y := jnp.tanh(z / 8) * 3) + y.max(-1, keepdims=True),
}


def draw(dtype, *shapes):
    return [normal(*shape, dtype=dtype, seed=seed) / 2 for seed, shape in enumerate(shapes)]


@pytest.mark.usefixtures("highest_precision")
@pytest.mark.parametrize("activation", KINKED.values(), ids=KINKED)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_derivative_that_tests_equality_survives(activation, dtype):
    def loss(x, w, bias, v):
        return ((activation(x @ w + bias) @ v).astype("float32") ** 2).sum()

    gradients, args = jax.grad(loss, (0, 1, 3)), draw(dtype, (64, 16), (16, 24), (24,), (24, 16))
    if dtype == "float32":
        assert_close(forced(gradients)(*args), gradients(*args))
    else:
        assert_as_accurate(gradients, *args)


def test_a_backward_kernel_does_not_recompute_what_xla_took_the_maximum_of():
    def loss(x, scale, w):
        z = x * scale
        return ((z + 1) @ w).astype("float32").var() + z.max(-1).astype("float32").sum()

    assert_as_accurate(jax.grad(loss), *draw("bfloat16", (32, 16), (16,), (16, 24)))


def test_a_wholly_masked_softmax_keeps_its_gradient():
    def loss(q, k, v):
        scores = q @ k + jnp.where(jnp.arange(32) < 4, -1e4, 0).astype(q.dtype)[:, None]
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return (weights @ v)[:4].astype("float32").sum()

    q, k, v = (jnp.round(2 * x) for x in draw("bfloat16", (32, 8), (8, 16), (16, 8)))
    ours, theirs = (np.float32(jax.grad(fn)(q, k, v)) for fn in (forced(loss), loss))
    assert np.abs(ours).max() <= 2 * np.abs(theirs).max()


@pytest.mark.parametrize(
    "guard",
    [
        jnp.nan_to_num,
        jnp.isfinite,
        lambda y: jnp.where(jnp.isfinite(y), y, 0),
        lambda y: (y, jnp.isinf(y)),
        lambda y: jnp.where(abs(y + 1) < jnp.inf, y, 0),
        lambda y: jnp.isfinite((y + 1).astype("float32")),
    ],
)
def test_a_guard_sees_float16_overflow(guard):
    def program(x):
        return guard(x @ x)

    x = jnp.full((16, 16), 100, "float16")
    assert_same(forced(program)(x), program(x))
