"""`matmul` and `dot_general` take what JAX's own functions take, and give what those give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax import lax

import jax_cutlass as jc
from tests.strategies import dot_cases, sizes
from tests.support import (
    assert_product,
    assert_same,
    dot_general,
    exact,
    integers,
    kernel_calls,
    matmul,
    normal,
)

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]


@settings(max_examples=60)
@given(sizes, sizes, sizes, st.booleans(), st.booleans())
def test_any_size_and_layout_is_exact(m, n, k, transpose_a, transpose_b):
    a, b = integers(m, k), integers(k, n, seed=1)

    def product(a, b):
        return matmul(a.T if transpose_a else a, b.T if transpose_b else b)

    assert_product(jax.jit(product)(a.T if transpose_a else a, b.T if transpose_b else b), a, b)


@settings(max_examples=20)
@given(sizes, sizes, st.integers(1, 3000))
def test_each_element_is_within_the_rounding_bound(m, n, k):
    a, b = normal(m, k), normal(k, n, seed=1)
    error = np.abs(exact(matmul(a, b)) - exact(a) @ exact(b))
    bound = (2 + np.sqrt(k)) * 2.0**-24 * (np.abs(exact(a)) @ np.abs(exact(b)))
    assert (error <= bound).all()


@settings(max_examples=60)
@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=4, max_side=5))
def test_matmul_broadcasts_like_jax(shapes):
    a, b = (integers(*shape, seed=i) for i, shape in enumerate(shapes.input_shapes))
    assert_same(matmul(a, b), jnp.matmul(a, b))


@settings(max_examples=120)
@given(dot_cases())
def test_dot_general_takes_any_dimension_numbers(case):
    lhs, rhs = integers(*case.lhs), integers(*case.rhs, seed=1)
    assert_same(dot_general(lhs, rhs, case.numbers), lax.dot_general(lhs, rhs, case.numbers))


def test_more_batch_axes_than_a_kernel_has():
    a, b = integers(2, 1, 3, 1, 2, 1, 3, 4), integers(1, 2, 1, 2, 1, 3, 4, 5)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("preferred", [None, *FLOATS])
@pytest.mark.parametrize("b_dtype", FLOATS)
@pytest.mark.parametrize("a_dtype", FLOATS)
def test_dtypes_mix_as_in_jax(a_dtype, b_dtype, preferred):
    a, b = integers(19, 7, dtype=a_dtype), integers(7, 21, dtype=b_dtype)
    expected = jax.eval_shape(lambda: jnp.matmul(a, b, preferred_element_type=preferred))
    result = matmul(a, b, preferred_element_type=preferred)
    assert result.dtype == expected.dtype
    assert_product(result, a, b)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_result_is_rounded_once_to_nearest_even(dtype):
    a, b = integers(37, 200, dtype=dtype, limit=40), integers(200, 36, dtype=dtype, limit=40)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int32, jnp.bool_, jnp.complex64])
def test_other_dtypes_go_to_xla(dtype):
    a, b = integers(5, 6, dtype=dtype), integers(6, 7, dtype=dtype)
    np.testing.assert_array_equal(jc.matmul(a, b), jnp.matmul(a, b), strict=True)


@pytest.mark.parametrize("strong", [False, True])
def test_weak_types_survive_as_in_jax(strong):
    a = jnp.broadcast_to(2.0, (3, 4))
    b = jnp.ones((4, 5), jnp.bfloat16) if strong else jnp.broadcast_to(3.0, (4, 5))
    assert jax.typeof(matmul(a, b)) == jax.typeof(jnp.matmul(a, b))
    numbers = (((1,), (0,)), ((), ()))
    assert jax.typeof(dot_general(a, b, numbers)) == jax.typeof(lax.dot_general(a, b, numbers))


def test_numpy_arrays_and_python_scalars_are_operands():
    a = np.arange(12.0).reshape(3, 4)
    assert_same(matmul(a, a.T), jnp.matmul(a, a.T))
    assert_same(dot_general(2.0, a, (((), ()), ((), ()))), jnp.asarray(2 * a))


def test_dimension_numbers_may_be_lists_or_arrays():
    a, b = integers(3, 4), integers(4, 5)
    assert_product(dot_general(a, b, [[[1], np.array([0])], [[], ()]]), a, b)


@pytest.mark.parametrize("shapes", [((0, 3), (3, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 4))])
def test_empty_results_have_their_shape(shapes):
    a, b = map(jnp.ones, shapes)
    assert_same(matmul(a, b), jnp.matmul(a, b))


def test_special_values_reach_only_their_own_rows_and_columns():
    a, b = np.array(integers(37, 21)), np.array(integers(21, 35))
    a[36, 20], a[3, 0], b[20, 34], b[5, 5] = np.nan, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    assert_same(matmul(a, b), expected)


@pytest.mark.parametrize("precision", ["highest", lax.Precision.HIGHEST, "F32_F32_F32"])
def test_full_precision_runs_on_our_kernels_by_default(precision):
    a = integers(8, 8)
    assert kernel_calls(lambda a: jc.matmul(a, a, precision=precision), a) == 1


def test_a_change_of_jaxs_precision_setting_retraces():
    a, product = jnp.full((128, 128), 1 + 2.0**-20), jax.jit(lambda a, b: jc.matmul(a, b))
    product(a, jnp.eye(128))
    with jax.default_matmul_precision("highest"):
        assert kernel_calls(product, a, a) == 1
        assert_same(product(a, jnp.eye(128)), a)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert "dot_general" in product.lower(a, a).as_text()


def test_implementation_xla_is_the_plain_expression():
    a = integers(8, 8)
    text = jax.jit(lambda a: jc.matmul(a, a, precision="highest", implementation="xla")).lower(a)
    assert "dot_general" in text.as_text()
    assert "custom_call" not in text.as_text()
