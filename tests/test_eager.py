"""What eager calls keep, and what they compile again."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from tests.support import assert_close, assert_same, integers, matmul, semiring


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda fn: fn])
def test_eager_calls_keep_no_array_that_their_function_closed_over(wrap):
    a, b = integers(9, 5), integers(5, 7)

    def call(value):
        bias, scale = jnp.full((9, 7), value), jnp.float32(value)
        shifted = jc.matmul(a, b, epilogue=wrap(lambda z: z + bias))
        assert_same(shifted, a @ b + value)
        sums = jc.matmul(a, b, epilogue=wrap(lambda z: (scale * z + bias).sum(1)))
        assert_same(sums, (value * (a @ b) + value).sum(1))
        least = jc.semiring_matmul(a, b, multiply=wrap(lambda x, y: x + scale * y), reduce="min")
        assert_same(least, (a[:, :, None] + value * b).min(1))
        return weakref.ref(bias), weakref.ref(scale)

    arrays = [array for value in range(3) for array in call(float(value))]
    gc.collect()
    assert [array() for array in arrays] == [None] * 6


def distances(a, b, epilogue):
    return semiring(a, b, lambda x, y: abs(x - y), "sum", epilogue=epilogue)


def plain_distances(a, b):
    return abs(a[:, :, None] - b).sum(1)


@pytest.mark.parametrize(
    ("product", "plain", "epilogue"),
    [
        (matmul, jnp.matmul, lambda z, v: jax.nn.relu(z + v)),
        (matmul, jnp.matmul, lambda z, v: jax.nn.relu(z + v).sum(1)),
        (matmul, jnp.matmul, lambda z, v: jax.jit(lambda z: jax.nn.logsumexp(z + v, 1))(z)),
        (matmul, jnp.matmul, lambda z, v: jnp.take_along_axis(z + v, jnp.ones((9, 1), int), 1)),
        (distances, plain_distances, lambda z, v: (z * v).min(1)),
    ],
    ids=["elementwise", "sum", "logsumexp", "pick", "semiring"],
)
def test_a_second_call_compiles_nothing_and_reads_its_own_arrays(product, plain, epilogue, caplog):
    a, b = integers(9, 5), integers(5, 7)
    for seed in range(2):
        v = integers(7, seed=seed)
        with jax.log_compiles(seed > 0):
            actual = product(a, b, epilogue=lambda z, v=v: epilogue(z, v))
        assert_close(actual, epilogue(plain(a, b), v))
    assert "Compiling" not in caplog.text


def test_a_reducing_epilogue_follows_its_numbers_and_its_derivative_rule():
    a, b = integers(9, 5), integers(5, 7)

    def total(a, number, slope):
        @jax.custom_jvp
        def shifted(z):
            return z + number

        shifted.defjvps(lambda tangent, *_: slope * tangent)
        return matmul(a, b, epilogue=lambda z: shifted(z).sum(1)).sum()

    for number, slope in (1.0, 2.0), (1.0, 3.0), (4.0, 3.0):
        assert total(a, number, slope) == (a @ b + number).sum()
        assert_same(jax.grad(total)(a, number, slope), slope * jnp.ones((9, 7)) @ b.T)
