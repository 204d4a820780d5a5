"""The kernels of an expert layer, one by one: the gathers, the sort, top_k and the sum of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_cutlass as jc
from jax_cutlass._src.ir.gemm import Gemm, Groups, Operand
from jax_cutlass._src.kernels.counting_sort import MAX_KEYS
from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.kernels.warp_specialized import HopperTile
from jax_cutlass._src.lowering import row_kernels
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.runtime.backend import BACKENDS
from tests.ragged import expected
from tests.support import (
    ON_GPU,
    assert_equal,
    assert_same,
    each,
    exact,
    integers,
    normal,
    only_plans,
    tensor_cores,
    tiled,
)
from tests.tiles import RAGGED_TILES, is_ping_pong, takes

SIZES = np.int32([0, 3, 200, 0, 1, 64, 17, 0])
ROWS, K, N, GROUP = range(4)
PRODUCTS = ["forward", "left of the gradient", "right of the gradient"]
FORMS = [(x, tile) for x in PRODUCTS for tile in RAGGED_TILES["m" if x == "forward" else "k"]]


def gathering(product, table, index, other, sizes=SIZES, precision=jax.lax.Precision.DEFAULT):
    rows, columns = Operand(table, (ROWS, K), row_index=index), (ROWS, N)
    lhs, rhs, out = {
        "forward": (rows, Operand(other, (GROUP, K, N)), columns),
        "left of the gradient": (rows, Operand(other, columns), (GROUP, K, N)),
        "right of the gradient": (Operand(other, columns), rows, (GROUP, N, K)),
    }[product]
    options = {"precision": (precision,) * 2, "kernel_required": True}
    result = multiply(Gemm(lhs, (rhs,), out, table.dtype, Groups(sizes, ROWS, GROUP), **options))
    return result.mT if product.startswith("right") else result


def check_gather(product, dtype, k=136, n=200, **options):
    """Some indices lie outside the table, and the rows of no group would read NaN."""
    table = np.array(integers(50, k, dtype=dtype, limit=2))
    index = np.random.default_rng(0).integers(-3, 53, 300).astype(np.int32)
    table[7], index[index == 7], index[SIZES.sum() :] = np.nan, -(2**31), 7
    rows = np.where(((index >= 0) & (index < 50))[:, None], table[index % 50], table.dtype.type(0))
    weights, cotangent = (integers(*x, dtype=dtype, limit=2) for x in [(8, k, n), (300, n)])
    y, _, gradient = expected(rows, weights, cotangent, SIZES)
    other, wanted = (weights, y) if product == "forward" else (cotangent, gradient)
    fresh = jax.jit(functools.partial(gathering, product, **options))
    assert_same(fresh(table, index, other, SIZES), wanted)


@pytest.mark.tensor_cores
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("product", "tile"), FORMS if ON_GPU else FORMS[::3])
def test_each_tensor_core_tile_gathers(two_sms, product, tile, dtype):
    if not takes(tile, dtype) or (
        dtype == "float32" and product != "forward" and is_ping_pong(tile)
    ):
        pytest.skip("such a tile has too few registers for TF32")
    with only_plans(tensor_cores(tile)):
        check_gather(product, dtype)


@pytest.mark.hopper
def test_a_kernel_that_swaps_its_operands_gathers(two_sms):
    with only_plans(lambda plan: plan.swap_ab):
        check_gather("forward", "float32")


@pytest.mark.hopper
@pytest.mark.parametrize("gathers", [True, False])
def test_blocks_claim_the_tiles_of_a_long_k(two_sms, gathers):
    with only_plans(lambda plan: getattr(plan, "claims_items", False)):
        if gathers:
            check_gather("forward", "bfloat16", k=2120, n=520 if ON_GPU else 16)
        else:
            x, w = (
                integers(*shape, dtype="bfloat16", limit=1)
                for shape in [(300, 2120), (8, 2120, 16)]
            )
            product = jax.jit(lambda x, w: gathering("forward", x, None, w))(x, w)
            assert_same(product, expected(x, w, product, SIZES)[0])


@pytest.mark.hopper
def test_top_k_of_a_ragged_product_with_a_long_k_sees_every_tile_twice(two_sms, eager_to_reduce):
    x, w = (integers(*s, dtype="bfloat16", limit=1) for s in [(9, 2120), (3, 2120, 256)])
    sizes, options = np.int32([4, 2, 3]), {"implementation": "cuda"}
    with only_plans(tensor_cores(HopperTile(128, 128))):
        fn = jax.jit(
            lambda x, w: jc.ragged_dot(
                x, w, sizes, epilogue=lambda z: jax.lax.top_k(z, 1), **options
            )
        )
        values, _ = fn(x, w)
    products = np.einsum("mk,mkn->mn", exact(x), exact(w)[np.repeat(range(3), sizes)])
    assert_equal(exact(values), products.max(1, keepdims=True))


@each(list(simt.TILES[1])[:: 3 if ON_GPU else 24])
@pytest.mark.parametrize("product", PRODUCTS)
def test_simt_tiles_gather(product, tile):
    with only_plans(tiled(tile)):
        check_gather(product, "float32", 35, 70, precision=jax.lax.Precision.HIGHEST)


def test_the_simt_kernel_gathers_16_bit_rows():
    with only_plans(tiled()):
        check_gather("left of the gradient", "float16", 36, 20)


@pytest.mark.tensor_cores
@pytest.mark.emulator
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_table_may_start_anywhere(instruments, product):
    instruments.misalignment = 4
    check_gather(product, "bfloat16", 2120 if product == "forward" else 72, 16)


@pytest.mark.tensor_cores
def test_gathered_float32_is_rounded_to_tf32_and_not_truncated():
    table, identity = np.full((2, 8), 1 + 0.75 * 2**-10, np.float32), np.eye(8, dtype=np.float32)
    fn = jax.jit(lambda *xs: gathering("forward", *xs, np.int32([4])))
    assert_same(
        fn(table, np.int32([1, 0, 0, 1]), identity[None]), np.full((4, 8), 1 + 2**-10, "f4")
    )


@pytest.fixture(params=["kernel", "xla"])
def with_and_without_kernels(request, monkeypatch):
    if request.param == "xla":
        monkeypatch.delitem(BACKENDS, "cuda" if ON_GPU else "cpu")


@pytest.mark.parametrize(
    ("rows", "groups"), [(1, 1), (8, 128), (256, 2), (1025, MAX_KEYS), (2100, 7), (140_000, 129)]
)
def test_the_counting_sort_is_stable(with_and_without_kernels, rows, groups):
    if rows > 10_000 and not ON_GPU:
        pytest.skip("the emulator takes too long")
    keys = (np.random.default_rng(0).random(rows) ** 2 * groups).astype(np.int32)
    listed = max(groups - 1, 1) if rows <= 256 else 0
    made = jax.jit(lambda keys: row_kernels.sort_by_group(keys, groups, 3, listed))(keys)
    order, sizes = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=groups)
    for actual, wanted in zip(made, (order, order // 3, np.argsort(order), sizes), strict=False):
        assert_equal(actual, wanted.astype(np.int32))
    tiles = [
        [group if group < listed else -1, row, min(row + 64, end)]
        for group, end in enumerate(np.cumsum(sizes) if listed else ())
        for row in range(end - sizes[group], end, 64)
    ]
    table = np.reshape(made.tiles, (-1, 4))[: len(tiles)]
    assert table.tolist() == [[*tile, len(tiles)] for tile in tiles]


@functools.cache
def top_k(k):
    return jax.jit(lambda scores: row_kernels.top_k(scores, k))


SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, -np.nan]


@pytest.mark.parametrize(
    ("dtype", "columns", "k"),
    [("float32", 128, 8), ("bfloat16", 33, 32), ("float16", 5, 5), ("float32", 1024, 1)],
)
@settings(max_examples=20 if ON_GPU else 4)
@given(
    st.lists(st.sampled_from(SPECIAL), min_size=1, max_size=4), st.floats(0, 1), st.integers(0, 9)
)
def test_top_k_orders_ties_and_nan_as_jax_does(dtype, columns, k, special, share, seed):
    rng, scores = np.random.default_rng(seed), np.array(normal(2, 3, columns, seed=seed))
    scores = np.where(rng.random(scores.shape) < share, rng.choice(special, scores.shape), scores)
    scores = scores.astype(jnp.dtype(dtype))
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.lax.top_k(scores, k)
    assert_same(top_k(k)(scores), list(wanted))


@pytest.mark.parametrize(
    ("dtype", "result", "columns", "terms"),
    [
        ("bfloat16", "bfloat16", 72, 8),
        ("float16", "float32", 13, 3),
        ("float32", "bfloat16", 8, 17),
    ],
)
@pytest.mark.parametrize("has_starts", [False, True])
def test_row_sums_leave_out_the_terms_outside_the_table(
    with_and_without_kernels, dtype, result, columns, terms, has_starts
):
    rng, table = np.random.default_rng(0), integers(30, columns, dtype=dtype)
    index = rng.integers(-2, 33, (40, terms)).astype(np.int32)
    is_inside = (index >= 0) & (index < 30)
    weights = np.where(is_inside, integers(40, terms), np.float32("nan"))
    products = np.where(is_inside[..., None], exact(table)[index % 30] * weights[..., None], 0)
    starts = np.sort(rng.integers(0, index.size, 41)) if has_starts else np.arange(41) * terms
    sums = np.cumsum(np.pad(products.reshape(-1, columns), [(1, 0), (0, 0)]), 0)
    given = (
        (index.ravel(), weights.ravel(), starts.astype(np.int32))
        if has_starts
        else (index, weights)
    )
    actual = jax.jit(lambda table, index, *more: row_kernels.sum_rows(table, index, result, *more))
    assert_same(actual(table, *given), np.diff(sums[starts], axis=0).astype(jnp.dtype(result)))
