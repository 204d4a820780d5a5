"""Ragged products and both their gradients, for any sizes of the groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_cutlass as jc
from jax_cutlass._src.ir.sizes import MAX_GROUPS
from jax_cutlass._src.kernels.families import simt
from tests.ragged import expected, ragged_dot, ranges, with_gradients
from tests.support import ON_GPU, assert_same, each, integers, only_plans, tensor_cores, tiled
from tests.tiles import RAGGED_TILES, is_ping_pong, takes

KINDS = [("float32", "highest"), ("bfloat16", None), ("float32", None)]
each_kind = pytest.mark.parametrize(("dtype", "precision"), KINDS, ids=["f32", "bf16", "tf32"])
UNEVEN = [0, 3, 300, 0, 1, 64, 17, 0]
FORMS = [(along, tile) for along, tiles in RAGGED_TILES.items() for tile in tiles]


def operands(rows, depth, columns, groups, dtype):
    shapes = [(rows, depth), (groups, depth, columns), (rows, columns)]
    return [integers(*shape, dtype=dtype, limit=2) for shape in shapes]


@functools.cache
def step(precision):
    def product(lhs, rhs, sizes, offset=None):
        return ragged_dot(lhs, rhs, sizes, precision=precision, group_offset=offset)

    return jax.jit(with_gradients(product))


def check(sizes, rows, depth, columns, dtype, precision=None):
    arrays = operands(rows, depth, columns, len(sizes), dtype)
    fresh = jax.jit(lambda *args: step.__wrapped__(precision)(*args))
    assert_same(fresh(*arrays, np.asarray(sizes, np.int32)), expected(*arrays, sizes))


@pytest.mark.tensor_cores
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("along", "tile"), FORMS if ON_GPU else FORMS[::3])
def test_tiles_of_the_tensor_core_kernel(two_sms, along, tile, dtype):
    if not takes(tile, dtype) or (dtype == "float32" and along == "k" and is_ping_pong(tile)):
        pytest.skip("such a tile has too few registers for TF32")
    arrays, sizes = operands(400, 136, 264, len(UNEVEN), dtype), np.array(UNEVEN, np.int32)
    wanted = slice(2) if along == "m" else 2
    with only_plans(tensor_cores(tile)):
        results = jax.jit(lambda *args: step.__wrapped__(None)(*args)[wanted])(*arrays, sizes)
    assert_same(results, expected(*arrays, sizes)[wanted])


@each(simt.TILES[1] if ON_GPU else list(simt.TILES[1])[::12])
def test_tiles_of_the_simt_kernel(tile):
    with only_plans(tiled(tile)):
        check(UNEVEN, 400, 35, 70, "float32", "highest")


@each_kind
@settings(max_examples=60 if ON_GPU else 12)
@given(
    st.lists(
        st.integers(-3, 70) | st.sampled_from([0, 2**31 - 1, -(2**31)]), min_size=6, max_size=6
    ),
    st.none() | st.integers(-4, 7) | st.sampled_from([2**31 - 1, -(2**31)]),
)
def test_any_sizes_are_harmless_and_what_is_unused_reaches_nothing(dtype, precision, sizes, offset):
    """All examples share two compiled programs."""
    groups = 6 if offset is None else 3
    lhs, rhs, cotangent = map(np.array, operands(150, 40, 24, groups, dtype))
    unused = np.ones(150, bool)
    for group, rows in enumerate(ranges(sizes, 150, offset or 0, groups)):
        unused[rows] = False
        rhs[group] = rhs[group] if rows.stop > rows.start else np.nan
    lhs[unused] = cotangent[unused] = np.nan
    given = [np.asarray(x, np.int32) for x in (sizes, offset) if x is not None]
    results = step(precision)(lhs, rhs, cotangent, *given)
    assert_same(results, expected(lhs, rhs, cotangent, sizes, offset or 0))


@each_kind
def test_nan_stays_in_its_own_group(dtype, precision):
    sizes = np.array([5, 1, 70, 0, 4, 70], np.int32)
    lhs, rhs, cotangent = map(np.array, operands(150, 40, 24, 6, dtype))
    lhs[5] = cotangent[5] = rhs[4] = np.nan
    assert_same(step(precision)(lhs, rhs, cotangent, sizes), expected(lhs, rhs, cotangent, sizes))


@each_kind
@pytest.mark.parametrize("shape", [(7, 1, 1), (1, 5, 3), (33, 13, 9)])
def test_odd_shapes_with_rows_left_over(dtype, precision, shape):
    check([shape[0] // 2, 0, 1], *shape, dtype, precision)


@pytest.mark.parametrize("groups", [1, 1024, MAX_GROUPS])
def test_few_and_many_groups(groups):
    sizes = np.bincount(np.random.default_rng(0).integers(groups, size=40), minlength=groups)
    lhs, rhs, cotangent = operands(40, 8, 8, groups, "bfloat16")
    assert_same(ragged_dot(lhs, rhs, sizes), expected(lhs, rhs, cotangent, sizes)[0])


def test_too_many_groups_are_refused():
    with pytest.raises(ValueError, match=f"more than {MAX_GROUPS} groups"):
        ragged_dot(jnp.ones((4, 1)), jnp.ones((MAX_GROUPS + 1, 1, 1)), np.ones(MAX_GROUPS + 1, int))


@pytest.mark.emulator
@each_kind
def test_operands_that_start_anywhere(instruments, dtype, precision):
    instruments.misalignment = 4
    arrays, sizes = operands(150, 40, 24, 6, dtype), np.array([5, 1, 70, 0, 4, 60], np.int32)
    assert_same(step(precision)(*arrays, sizes), expected(*arrays, sizes))


@each_kind
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (1, 2, 0)])
def test_weights_are_read_as_they_lie_unless_the_groups_are_contiguous(dtype, precision, order):
    lhs, rhs, cotangent = operands(150, 40, 24, 6, dtype)
    sizes = np.array([5, 1, 70, 0, 4, 60], np.int32)

    def product(lhs, stored):
        return ragged_dot(lhs, stored.transpose(np.argsort(order)), sizes, precision=precision)

    result = jax.jit(product)(lhs, rhs.transpose(order))
    assert_same(result, expected(lhs, rhs, cotangent, sizes)[0])
    report = str(jc.explain(product, lhs, rhs.transpose(order)))
    assert ("copies rhs" if order[-1] == 0 else "no copies") in report


@pytest.mark.parametrize("dtypes", [("float16", "float16"), ("bfloat16", "float32")])
def test_other_types(dtypes):
    lhs, rhs = integers(20, 8, dtype=dtypes[0]), integers(2, 8, 8, dtype=dtypes[1])
    sizes = np.array([12, 7], np.uint8)
    result = ragged_dot(lhs, rhs, sizes, preferred_element_type="float32")
    assert_same(result, expected(lhs, rhs, integers(20, 8), sizes)[0])


def test_an_empty_group_gets_a_gradient_of_zero():
    lhs, rhs = jnp.ones((16, 64), "bfloat16"), jnp.ones((4, 64, 32), "bfloat16")
    gradient = jax.grad(lambda rhs: ragged_dot(lhs, rhs, np.array([8, 0, 8, 0])).sum())(rhs)
    assert_same(gradient, rhs * jnp.array([8, 0, 8, 0], "bfloat16")[:, None, None])


def test_rows_past_the_last_group_are_zero_and_so_is_their_gradient():
    result, gradient, _ = step("highest")(
        jnp.ones((4, 2)), jnp.ones((2, 2, 1)), jnp.ones((4, 1)), np.array([1, 1])
    )
    np.testing.assert_array_equal(result[:, 0], [2, 2, 0, 0])
    np.testing.assert_array_equal(gradient[:, 0], [1, 1, 0, 0])


def test_a_padding_row_of_nan_does_not_leak():
    lhs = jnp.ones((4, 2)).at[3].set(np.nan)
    result, _, gradient = step("highest")(
        lhs, jnp.ones((2, 2, 1)), jnp.ones((4, 1)), np.array([1, 2])
    )
    np.testing.assert_array_equal(result[:, 0], [2, 2, 2, 0])
    np.testing.assert_array_equal(gradient[:, :, 0], [[1, 1], [2, 2]])


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("rows", "groups"), [(8192, 8), (20000, 128), (300, 1024), (70001, 3)])
def test_large_products(dtype, precision, rows, groups):
    rng = np.random.default_rng(groups)
    check(
        rng.multinomial(rows - 5, rng.dirichlet([0.5] * groups)), rows, 264, 520, dtype, precision
    )
