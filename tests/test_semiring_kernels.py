"""What the kernels compute for a semiring. NumPy evaluates the plain expression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_cutlass._src.kernels.families import simt
from tests.support import ON_GPU, assert_equal, only_plans, semiring, tile_name, tiled, values


def expected(a, b, multiply, reduce):
    with np.errstate(all="ignore"):
        terms = multiply(a[..., None], b[..., None, :, :])
    return getattr(np, reduce)(terms, -2, **{"dtype": terms.dtype} if reduce == "sum" else {})


def run(wanted, a, b, multiply, reduce, layout="nn"):
    def turned(a, b):
        return a.mT if layout[0] == "t" else a, b.mT if layout[1] == "t" else b

    with only_plans(wanted):
        return jax.jit(lambda *stored: semiring(*turned(*stored), multiply, reduce))(*turned(a, b))


def check(wanted, dtype, m, n, k, reduce="min", layout="nn"):
    """A term of padding would be 0, less than all others, or 100 more in a sum."""
    a, b = values(dtype, m, k, limit=99), values(dtype, k, n, seed=1, limit=99)
    a, b = abs(a) + 50, abs(b)

    def multiply(x, y):
        return x - y + 100 if reduce == "sum" else (x + y) * (1 if reduce == "min" else -1)

    assert_equal(run(wanted, a, b, multiply, reduce, layout), expected(a, b, multiply, reduce))


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [*(("float32", t) for t in simt.TILES[1]), *(("float64", t) for t in simt.TILES[2])],
    ids=tile_name,
)
@pytest.mark.usefixtures("x64")
def test_tiles_stop_at_the_edge_of_k(dtype, tile):
    layout = "nn" if tile.k < 32 else "tt"
    for k in (1, tile.k, tile.k * (tile.stages + 1) + 5):
        check(tiled(tile), dtype, tile.m + 3, tile.n + 4, max(k, 2), layout=layout)


@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
def test_split_k(reduce):
    check(tiled(split=True), "float32", 19, 22, 1003, reduce)


@settings(max_examples=30 if ON_GPU else 5)
@given(st.tuples(*[st.integers(1, 70)] * 3))
def test_any_size(sizes):
    check(tiled(), "float32", *sizes)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_infinities_and_nan_behave_as_in_the_plain_expression(reduce, split):
    a, b = values("float32", 19, 1003), values("float32", 1003, 22, seed=1)
    a[0], a[1], a[2, 1002], a[3, 0], a[4, 500] = np.inf, -np.inf, np.nan, np.nan, np.inf
    b[:, 0], b[500, 1] = np.inf, -np.inf
    result = run(tiled(split=split), a, b, lambda x, y: x + y, reduce)
    assert_equal(result, expected(a, b, np.add, reduce))


def test_a_negative_zero_is_kept():
    zeros = np.full((19, 19), -0.0, np.float32)
    assert np.signbit(semiring(zeros, zeros, jnp.add, "min")).all()


@pytest.mark.parametrize(
    ("lhs", "rhs", "multiply", "reduce"),
    [
        ("bool", "bool", lambda x, y: x & y, "max"),
        ("bool", "bool", lambda x, y: x | ~y, "min"),
        ("uint8", "uint8", lambda x, y: x != y, "sum"),
        ("uint32", "uint32", lambda x, y: x + y, "max"),
        ("int8", "int8", lambda x, y: x + y, "min"),
        ("int16", "int16", lambda x, y: x * y, "sum"),
        ("int64", "int64", jnp.minimum, "max"),
        ("bfloat16", "bfloat16", lambda x, y: abs(x - y), "sum"),
        ("float16", "int32", lambda x, y: jnp.where(y > 0, x, -x), "max"),
        ("float64", "float32", lambda x, y: x - 2 * y, "min"),
        ("float32", "float32", lambda x, y: y, "max"),
    ],
)
@pytest.mark.usefixtures("x64")
def test_types_are_those_of_the_plain_expression(lhs, rhs, multiply, reduce):
    a, b = values(lhs, 19, 37), values(rhs, 37, 22, seed=1)
    with jax.default_device(jax.devices("cpu")[0]):
        terms = multiply(*jnp.broadcast_arrays(a[:, :, None], b))
        plain = getattr(jnp, reduce)(terms, axis=1)
    assert_equal(semiring(a, b, multiply, reduce), plain)


def test_a_long_function():
    a, b = values("float32", 19, 37) / 4, values("float32", 37, 22, seed=1) / 4

    def multiply(x, y, library=jnp):
        return library.exp(-((x - y) ** 2)) * library.tanh(x) + library.log1p(abs(y))

    plain = multiply(np.float64(a)[:, :, None], np.float64(b), np).sum(1)
    np.testing.assert_allclose(semiring(a, b, multiply, "sum"), plain, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
def test_large_products(reduce):
    a, b = values("float32", 2051, 517, limit=999), values("float32", 517, 2050, seed=1, limit=999)

    def distance(x, y):
        return abs(x - 2 * y)

    assert_equal(semiring(a, b, distance, reduce)[::50], expected(a[::50], b, distance, reduce))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        *(("float32", t) for t in simt.TILES[1] if t.thread_m == 4),
        ("float64", next(iter(simt.TILES[2]))),
    ],
    ids=tile_name,
)
@pytest.mark.usefixtures("x64")
def test_a_gradients_further_operands_reach_every_tile(dtype, tile, split):
    a, b = values(dtype, 135, 137, limit=30), values(dtype, 137, 139, seed=1, limit=30)
    terms = a[:, :, None] * b
    wins = terms == terms.max(1, keepdims=True)
    weights = values(dtype, 135, 139, seed=2)
    shares = wins * weights[:, None]

    def gradients(a, b, cotangent):
        return jax.vjp(lambda a, b: semiring(a, b, jnp.multiply, "max"), a, b)[1](cotangent)

    with only_plans(tiled(tile, split=split)):
        actual = jax.jit(gradients)(a, b, (weights * wins.sum(1)).astype(dtype))
    assert_equal(actual[0], (shares * b).sum(2))
    assert_equal(actual[1], (shares * a[:, :, None]).sum(0))
