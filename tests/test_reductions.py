"""An epilogue may reduce, and its kernel then never stores the product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.families import simt
from tests.accelerated import like, rows
from tests.support import (
    assert_close,
    assert_same,
    each,
    exact,
    integers,
    matmul,
    normal,
    only_plans,
    semiring,
    tensor_cores,
    tiled,
)
from tests.tiles import TILES

DTYPES = ["float32", pytest.param("bfloat16", marks=pytest.mark.tensor_cores)]
EXACT = (jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin)


def plain(a, b, epilogue):
    """JAX's own result. As in an epilogue, the product has float32 accumulators."""
    a, b = a.astype("float32"), b.astype("float32")
    return jax.jit(lambda a, b: epilogue(jnp.matmul(a, b, precision="highest")))(a, b)


def fused(a, b, epilogue, product=matmul):
    """The result of one product, whose kernel must store nothing of the product's shape."""

    def call(a, b):
        return product(a, b, epilogue=epilogue)

    (row,) = rows(call, a, b)
    assert "never stores the product" in row.outcome
    return jax.jit(call)(a, b)


def both_ways(z):
    return z.sum(1), z.argmax(1), z.min(0), z.argmin(0), jax.nn.logsumexp(z / 8, 1)


def check_both_ways(dtype, m, n):
    a, b = integers(m, 24, dtype=dtype), integers(24, n, dtype=dtype)
    *actual, normalizer = fused(a, b, both_ways)
    *expected, true_normalizer = plain(a, b, both_ways)
    assert_same(actual, expected)
    assert_close(normalizer, true_normalizer)


@pytest.mark.tensor_cores
@each(TILES)
def test_each_tensor_core_tile(tile, two_sms):
    with only_plans(tensor_cores(tile)):
        check_both_ways("bfloat16", 2 * tile.m + 21, tile.n + 88)


@pytest.mark.tensor_cores
@pytest.mark.parametrize(("m", "n"), [(256, 256), (248, 256), (256, 248)])
def test_whole_tiles_along_either_axis_or_both(m, n):
    with only_plans(tensor_cores()):
        check_both_ways("bfloat16", m, n)


@each([tile for tile in simt.TILES[1] if tile.slices == 1])
def test_each_simt_tile(tile):
    with only_plans(tiled(tile)):
        check_both_ways("float32", tile.m + 21, 2 * tile.n + 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [-1, -2, (-2, -1), (0, 2), None], ids=str)
def test_each_kind_along_each_axis(dtype, axis):
    a, b = integers(3, 37, 16, dtype=dtype), integers(3, 16, 72, dtype=dtype)

    def epilogue(z):
        kinds = EXACT[:3] if isinstance(axis, tuple) else EXACT
        return [kind(z, axis) for kind in kinds]

    assert_same(fused(a, b, epilogue), plain(a, b, epilogue))


def special_values(rows, columns, seed):
    """Added to a product, it gives rows and columns with NaN, infinities, and nothing but those."""
    rng, extra = np.random.default_rng(seed), np.zeros((rows, columns), np.float32)
    for value in np.nan, np.inf, -np.inf:
        extra[rng.integers(rows, size=4), rng.integers(columns, size=4)] = value
    extra[0], extra[1], extra[2], extra[3, :-1] = -np.inf, np.inf, np.nan, -np.inf
    return extra


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
@given(seed=st.integers(0, 2**31))
def test_ties_nans_and_infinities_are_as_in_jax(dtype, axis, seed):
    a, b = integers(40, 8, dtype=dtype, limit=1), integers(8, 264, dtype=dtype, limit=1)
    extra = special_values(40, 264, seed) if axis else special_values(264, 40, seed).T
    _, *actual, normalizer = _all_kinds(a, b, extra, axis)
    # On a CPU, XLA's own maximum may drop a NaN.
    with np.errstate(all="ignore"):
        z = (exact(a) @ exact(b) + extra).astype(np.float32)
        expected = [getattr(np, kind.__name__)(z, axis) for kind in EXACT]
        assert_close(normalizer, scipy.special.logsumexp(z, axis))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@functools.partial(jax.jit, static_argnums=3)
def _all_kinds(a, b, extra, axis):
    def epilogue(z):
        # The first keeps the kernel from turning a reduction along columns into one along rows.
        z += extra
        return z.sum(1 - axis), *(kind(z, axis) for kind in (*EXACT, jax.nn.logsumexp))

    return matmul(a, b, epilogue=epilogue)


def test_the_special_values_reach_a_reducing_kernel():
    args = like(40, 8, dtype="float32"), like(8, 264, dtype="float32"), special_values(40, 264, 0)
    assert "reduce_sum_exp" in rows(lambda *own: _all_kinds(*own, 0), *args)[0].fused


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("k", "columns"), [(1, 520), (5, 2603), (32, 16400)])
def test_top_k(dtype, k, columns):
    a, b = integers(2, 9, 8, dtype=dtype), integers(2, 8, columns, dtype=dtype)
    extra = np.zeros((9, columns), np.float32)
    extra[0], extra[1, :-2], extra[2, [7, -1]], extra[3] = (
        -np.inf,
        -np.inf,
        np.inf,
        99 * np.arange(columns),
    )

    def epilogue(z):
        return list(lax.top_k(jnp.where(jnp.arange(9)[:, None] == 4, jnp.nan, z + extra), k))

    # With NaN, XLA's own order of ties differs between its CPU and its GPU code.
    z = np.asarray(plain(a, b, lambda z: z + extra)).copy()
    z[:, 4] = np.nan
    indices = np.argsort(-np.nan_to_num(z, nan=0, posinf=np.inf, neginf=-np.inf), stable=True)[
        ..., :k
    ]
    assert_same(
        fused(a, b, epilogue), [np.take_along_axis(z, indices, -1), indices.astype("int32")]
    )


def test_top_k_orders_zeros_and_nans_by_their_signs():
    table = np.tile(np.float32([-np.nan, -0.0, -np.nan, -np.inf]), (3, 200))
    table[0, [5, 700]], table[1], table[2, 799] = (0.0, np.nan), -np.nan, 0.0
    table[1, 798] = -np.inf

    def epilogue(z):
        return lax.top_k(jnp.where(z > 1e9, z, table), 3)[1]

    a, b = integers(3, 4), integers(4, 800)
    assert fused(a, b, epilogue).tolist() == [[700, 5, 1], [798, 0, 1], [799, 1, 5]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_k_along_columns(dtype):
    a, b = integers(1600, 8, dtype=dtype), integers(8, 16, dtype=dtype)

    def epilogue(z):
        return lax.top_k(z.T, 3)

    assert_same(fused(a, b, epilogue), plain(a, b, epilogue))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_a_label_picks_an_entry_from_each_row(dtype, mode):
    a, b = integers(7, 8, dtype=dtype), integers(8, 136, dtype=dtype)
    labels = jnp.array([0, 135, 136, -1, -137, 2**31 - 1, 64])

    def epilogue(z):
        return jnp.take_along_axis(z, labels[:, None], 1, mode=mode)

    assert_same(fused(a, b, epilogue), plain(a, b, epilogue))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [72, 75])
def test_stored_and_reduced_results_come_from_one_kernel(dtype, columns):
    a, b = integers(70, 16, dtype=dtype), integers(16, columns, dtype=dtype)
    residual = integers(70, columns, dtype=dtype)

    def epilogue(z):
        y = z + residual
        return {"y": y, "sums": (y.sum(0), (y * y).sum(1))}

    def call(a, b):
        return matmul(a, b, epilogue=epilogue)

    expected = plain(a, b, epilogue)
    assert_same(jax.jit(call)(a, b), expected | {"y": expected["y"].astype(dtype)})
    assert "reduce_sum" in rows(call, a, b)[0].fused


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_arrays_like_the_accumulator_are_cast(dtype):
    a, b = integers(8, 16, dtype=dtype), integers(16, 24, dtype=dtype)
    for count in 2, 4:
        results = matmul(a, b, epilogue=lambda z, n=count: (z, z > 0, z.max(1), z.argmax(1))[:n])
        assert [x.dtype for x in results] == [dtype, "bool", "float32", "int32"][:count]
        assert_same(results[1], np.asarray(exact(a) @ exact(b) > 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_counts_and_tests_of_a_row(dtype):
    a, b = integers(20, 8, dtype=dtype), integers(8, 136, dtype=dtype)

    def epilogue(z):
        return (z > 3).sum(1), (z > 50).any(1), (z > -50).all(1), z.astype("int8").max(1)

    assert_same(fused(a, b, epilogue), plain(a, b, epilogue))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pair_of_weights(dtype):
    a, gate, up = (
        integers(*x, dtype=dtype, seed=i) for i, x in enumerate([(33, 8), *[(8, 136)] * 2])
    )
    actual = fused(a, (gate, up), lambda g, u: (g * u).max(1))
    np.testing.assert_array_equal(
        actual, ((exact(a) @ exact(gate)) * (exact(a) @ exact(up))).max(1)
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
def test_a_semiring(dtype, x64):
    a, b = integers(33, 9, dtype=dtype, limit=50), integers(9, 530, dtype=dtype, limit=50)
    product = functools.partial(semiring, multiply=lambda x, y: abs(x - y), reduce="max")
    distances = np.abs(exact(a)[:, :, None] - exact(b)).max(1)
    nearest, total, (_, farthest) = fused(
        a, b, lambda z: (z.argmin(1), z.sum(0), lax.top_k(z, 2)), product
    )
    np.testing.assert_array_equal(nearest, distances.argmin(1))
    np.testing.assert_array_equal(total, distances.sum(0))
    np.testing.assert_array_equal(farthest, np.argsort(-distances, 1, stable=True)[:, :2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ragged_product(dtype):
    a, b, sizes = (
        integers(90, 8, dtype=dtype),
        integers(3, 8, 136, dtype=dtype),
        jnp.array([70, 0, 9]),
    )

    def product(a, b, **options):
        return jc.ragged_dot(a, b, sizes, "highest", "float32", **options)

    actual = fused(
        a, b, lambda z: (z + 1).sum(1), functools.partial(product, implementation="cuda")
    )
    left, right = np.asarray(a, np.float32), np.asarray(b, np.float32)
    expected = np.concatenate([left[:70] @ right[0], left[70:79] @ right[2], np.zeros((11, 136))])
    assert_same(actual, (expected + 1).sum(1).astype(np.float32))


@pytest.mark.tensor_cores
def test_quantised_weights_leave_the_reduction_to_xla():
    a, b = (
        normal(8, 128, dtype="bfloat16"),
        jc.quantize(normal(128, 64, dtype="bfloat16"), jnp.int4, (128, 1)),
    )
    stored = matmul(a, b, preferred_element_type="float32")
    assert_same(jc.matmul(a, b, epilogue=lambda z: z.argmax(1)), stored.argmax(1))
    with pytest.raises(ValueError, match="epilogue uses argmax, which no kernel"):
        matmul(a, b, epilogue=lambda z: z.argmax(1))


UNFUSED = {
    "lgamma": lambda z: lax.lgamma(z * z + 1).sum(1),
    "slice": lambda z: z[:, :-1].max(1),
    "top_k": lambda z: lax.top_k(z, 9)[0],
    "sub of the product": lambda z: ((z - z.mean(1, keepdims=True)) ** 2).sum(1),
}


@pytest.mark.parametrize("step", UNFUSED)
def test_a_required_kernel_refuses_what_xla_would_finish(step):
    a, b, epilogue = integers(12, 8), integers(8, 40), UNFUSED[step]
    assert_close(jc.matmul(a, b, epilogue=epilogue), plain(a, b, epilogue))

    def total(a):
        return matmul(a, b, epilogue=epilogue).sum()

    for fn in total, jax.jit(jax.value_and_grad(total)):
        with pytest.raises(ValueError, match=f"epilogue uses {step}.*leave implementation out"):
            fn(a)


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 1)], ids=str)
def test_a_required_kernel_refuses_no_trivial_reduction(shape):
    a, b = integers(*shape[:2]), integers(*shape[1:])
    assert_same(matmul(a, b, epilogue=lambda z: z.sum(1)), (a @ b).sum(1))


SMOOTH = {
    "sum": lambda z, v, _: (jnp.exp(z) * v).sum(1),
    "max": lambda z, v, _: (z + v).max(0),
    "logsumexp": lambda z, v, _: jax.nn.logsumexp(z * v, 1),
    "top_k": lambda z, v, _: lax.top_k(z + v, 2)[0],
    "pick": lambda z, v, labels: jnp.take_along_axis(jax.nn.log_softmax(z + v), labels, 1),
}


@pytest.mark.parametrize("epilogue", SMOOTH.values(), ids=SMOOTH)
def test_derivatives_and_vmap(epilogue):
    a, b, v = normal(3, 12, 8) / 3, normal(8, 600), normal(600)

    def transformed(product):
        def layer(a, b, v):
            labels = jnp.arange(12)[:, None] + (a[:, :1] > 0)
            return product(a, b, epilogue=lambda z: epilogue(z, v, labels))

        mapped = jax.vmap(layer, (0, None, None))
        loss = jax.value_and_grad(lambda *own: (mapped(*own) ** 2).sum(), (0, 1, 2))
        return jax.jit(lambda *own: (loss(*own), jax.jvp(mapped, own, own)))(a, b, v)

    assert_close(transformed(matmul), transformed(plain))


def test_a_vmap_still_stores_nothing():
    mapped = jax.vmap(lambda a, b: matmul(a, b, epilogue=lambda z: z.argmin(1)))
    a, b = integers(3, 40, 8), integers(3, 8, 70)
    assert "never stores" in rows(mapped, a, b)[0].outcome
    assert_same(mapped(a, b), plain(a, b, lambda z: z.argmin(2)))


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0), (1, 4, 5), (3, 4, 1)], ids=str)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_degenerate_sizes(shape, implementation):
    m, k, n = shape
    a, b = integers(m, k), integers(k, n)

    def epilogue(z):
        return z.sum(1), z.max(0, initial=-9)

    actual = jc.matmul(a, b, epilogue=epilogue, implementation=implementation)
    assert_same(actual, plain(a, b, epilogue))


def test_a_transposed_operand_is_not_copied():
    a, b = like(4096, 64, dtype="float32"), like(4096, 64, dtype="float32")
    (row,) = rows(lambda a, b: matmul(a, b.T, epilogue=lambda z: z.argmin(1)), a, b)
    assert row.outcome.endswith("never stores the product, no copies")
