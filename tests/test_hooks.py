"""`dot_general` in the places where other libraries take one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cutlass as jc
from tests.support import assert_same, dot_general, integers, kernel_calls

pytestmark = pytest.mark.usefixtures("highest_precision")


def whole_numbers(params):
    return jax.tree.map(lambda leaf: integers(*leaf.shape, limit=2), params)


def check(program, *args, dot=jc.dot_general):
    assert_same(jax.jit(program(dot))(*args), jax.jit(program(lax.dot_general))(*args))
    assert kernel_calls(program(dot), *args) == 3


def with_gradients(fn):
    return jax.value_and_grad(lambda *args: jnp.sum(fn(*args) ** 2), (0, 1))


@pytest.mark.parametrize(
    "layer",
    [
        lambda dot: nn.Dense(7, dot_general=dot),
        lambda dot: nn.DenseGeneral((2, 3), axis=(-2, -1), dot_general=dot),
        lambda dot: nn.DenseGeneral(4, batch_dims=(0,), dot_general=dot),
    ],
)
def test_linen_layers(layer):
    x = integers(3, 4, 5, limit=2)
    params = whole_numbers(layer(jc.dot_general).init(jax.random.key(0), x))
    check(lambda dot: with_gradients(layer(dot).apply), params, x)


@pytest.mark.parametrize(
    "layer",
    [
        lambda nnx, dot: nnx.Linear(5, 7, dot_general=dot, rngs=nnx.Rngs(0)),
        lambda nnx, dot: nnx.LinearGeneral(
            (4, 5), 6, axis=(1, 2), dot_general=dot, rngs=nnx.Rngs(0)
        ),
    ],
)
def test_nnx_layers(layer):
    # NNX leans on JAX's internals, so a new JAX can be ahead of it.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def program(dot):
        graph, _ = nnx.split(layer(nnx, dot))
        return with_gradients(lambda state, x: nnx.merge(graph, state)(x))

    check(
        program, whole_numbers(nnx.state(layer(nnx, lax.dot_general))), integers(3, 4, 5, limit=2)
    )


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->ki", "bqhd,bkhd->bhqk", "i,j->ij", "bij,bij->b", "ijk,kjl->li"]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_einsum(subscripts, dtype):
    size = dict(zip("bdhijklq", [2, 3, 4, 5, 3, 4, 2, 5], strict=True))
    first, second = ([size[c] for c in part] for part in subscripts.split("->")[0].split(","))

    def program(dot):
        return with_gradients(lambda a, b: jnp.einsum(subscripts, a, b, _dot_general=dot))

    a, b = integers(*first, limit=1), integers(*second, dtype=dtype, limit=1)
    check(program, a, b, dot=dot_general)
