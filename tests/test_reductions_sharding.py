"""On a mesh, each device reduces its own block, and only the results travel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.accelerated import forced, rows
from tests.meshes import AUTO, EXPLICIT, gathered, make_mesh, put, received_bytes
from tests.support import assert_close, assert_same, integers, matmul

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

M, K, N = 32, 16, 4160
LAYOUTS = {
    "rows": (("x",), ()),
    "columns": ((), (None, "y")),
    "both": (("x",), (None, "y")),
    "columns twice": ((), (None, ("x", "y"))),
    "k": ((None, "x"), ("x", "y")),
}


def with_special_values():
    extra = np.zeros((M, N), np.float32)
    extra[0], extra[1, : N // 2], extra[2, [7, -9]], extra[3, [N // 2, -1]] = (
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
    )
    return extra


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_kind(name, kind):
    mesh, (left, right) = make_mesh((2, 2), kind), LAYOUTS[name]
    a, b, extra = np.asarray(integers(M, K)), np.asarray(integers(K, N)), with_special_values()
    spec = P((*left, None)[0], (*right, None, None)[1])

    def program(a, b, extra):
        def epilogue(z):
            y = z + extra
            return z.sum(0), z.min(), z.argmin(0), y.argmax(1), jax.nn.logsumexp(y / 8, 1)

        return matmul(a, b, epilogue=epilogue, out_sharding=spec if kind == EXPLICIT else None)

    args = put(mesh, a, *left), put(mesh, b, *right), put(mesh, extra, *spec)
    with jax.set_mesh(mesh):
        compiled = jax.jit(program).lower(*args).compile()
        assert "reduce_sum_exp" in rows(program, *args)[0].fused
    *actual, normalizer = gathered(compiled(*args))
    z = a @ b
    for ours, theirs in zip(
        actual, (z.sum(0), z.min(), z.argmin(0), (z + extra).argmax(1)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    assert_close(normalizer, jax.nn.logsumexp((z + extra) / 8, 1))
    assert name == "k" or received_bytes(compiled.as_text()) < 4 * K * N / 2


@pytest.mark.parametrize("name", LAYOUTS)
def test_top_k_and_a_pick(name):
    mesh, (left, right) = make_mesh((2, 2)), LAYOUTS[name]
    a, b = integers(M, K), integers(K, N)
    labels = jnp.arange(M).at[-3:].set(jnp.array([N // 2, N - 1, N])) * jnp.where(
        jnp.arange(M) < 20, 199, 1
    )

    def epilogue(z):
        return lax.top_k(z, 3), jnp.take_along_axis(z, labels[:, None], 1)

    def program(a, b):
        return matmul(a, b, epilogue=epilogue)

    args = put(mesh, a, *left), put(mesh, b, *right)
    compiled = jax.jit(program).lower(*args).compile()
    assert {"reduce_top_k", "reduce_pick"} <= set(rows(program, *args)[0].fused)
    assert_same(gathered(compiled(*args)), epilogue(jnp.matmul(a, b, precision="highest")))
    assert name == "k" or received_bytes(compiled.as_text()) < 4 * M * 64


@pytest.mark.usefixtures("eager_to_reduce", "highest_precision")
@pytest.mark.parametrize("name", ["rows", "both"])
def test_labels_and_shifts_may_be_sharded_otherwise(name):
    mesh, (left, right) = make_mesh((2, 2), EXPLICIT), LAYOUTS[name]

    def picked(a, b):
        return (jax.nn.log_softmax(a @ b / 64) * jax.nn.one_hot(jnp.arange(M), N)).sum(1)

    def shifted(a, b):
        z = a @ b / 64
        sharding = jax.typeof(z).sharding
        most = jnp.broadcast_to(z.max(1, keepdims=True), z.shape, out_sharding=sharding)
        return jnp.exp(z - most).sum(1)

    args = put(mesh, integers(M, K), *left), put(mesh, integers(K, N), *right)
    with jax.set_mesh(mesh):
        assert "reduce_pick" in rows(forced(picked), *args)[0].fused
        for program in (picked, shifted):
            assert_close(*(gathered(jax.jit(fn)(*args)) for fn in (forced(program), program)))


def test_shards_too_narrow_for_top_k():
    mesh, a, b = make_mesh((8,)), integers(4, K), integers(K, 1024)

    def program(a, b):
        return matmul(a, b, epilogue=lambda z: lax.top_k(z, 4))

    actual = jax.jit(program)(put(mesh, a), put(mesh, b, None, "x"))
    assert_same(gathered(actual), lax.top_k(jnp.matmul(a, b, precision="highest"), 4))
