"""`matmul` and `dot_general` take what JAX's own functions take, and give what those give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax import lax
from jax.experimental import checkify
from jax.experimental.jet import jet

import jax_cutlass as jc
from tests.meshes import EXPLICIT, make_mesh, put
from tests.strategies import dot_cases, sizes
from tests.support import (
    assert_close,
    assert_product,
    assert_same,
    dot_general,
    exact,
    integers,
    kernel_calls,
    matmul,
    normal,
    semiring,
)

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]
NUMBERS = (((1,), (0,)), ((), ()))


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
    assert jax.typeof(dot_general(a, b, NUMBERS)) == jax.typeof(lax.dot_general(a, b, NUMBERS))


@pytest.mark.parametrize("weak_seed", [False, True])
@pytest.mark.parametrize("other", ["float32", "bfloat16", "complex64", "weak"])
def test_a_weak_operands_gradient_has_jaxs_type(other, weak_seed):
    a = jnp.full((4, 4), 2.0)
    b = a if other == "weak" else jnp.ones((4, 4), other)

    def types(product):
        def gradient():
            result, pullback = jax.vjp(lambda a: product(a, b), a)
            strong = jnp.ones(a.shape, result.dtype)
            return pullback(a if weak_seed and result.dtype == a.dtype else strong)

        return jax.make_jaxpr(gradient)().out_avals

    assert types(matmul) == types(jnp.matmul)
    assert types(lambda *x: dot_general(*x, NUMBERS)) == types(lax.dot)


def test_an_integer_product_transposes_to_float0():
    a = integers(4, 4, dtype=jnp.int32)
    (cotangent,) = jax.linear_transpose(lambda x: matmul(x, a), a)(a)
    assert (cotangent.shape, cotangent.dtype) == (a.shape, jax.dtypes.float0)


def test_numpy_arrays_and_python_scalars_are_operands():
    a = np.arange(12.0).reshape(3, 4)
    assert_same(matmul(a, a.T), jnp.matmul(a, a.T))
    assert_same(dot_general(2.0, a, (((), ()), ((), ()))), jnp.asarray(2 * a))


def test_dimension_numbers_may_be_lists_arrays_or_sets():
    a, b = integers(3, 4), integers(4, 5)
    assert_product(dot_general(a, b, [[[1], np.array([0])], [[], ()]]), a, b)
    assert_product(dot_general(a, b, (({1}, {0: None}.keys()), (set(), ()))), a, b)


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


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("epilogue", [None, jnp.negative])
@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
def test_debug_nans_and_debug_infs_name_the_product(check, epilogue, wrap):
    a, b = (np.full((8, 8), 1e30, np.float32) for _ in range(2))
    if check is jax.debug_nans:
        a[0, 0], b[0, 0] = np.inf, 0
    product = wrap(lambda a, b: matmul(a, b, epilogue=epilogue))
    with check(True), pytest.raises(FloatingPointError, match=r"in jax_cutlass_gemm"):
        product(a, b)


def test_checkify_finds_a_products_nan_at_the_next_operation():
    a = integers(8, 8)
    checked = checkify.checkify(lambda a, b: matmul(a, b) + 0, checkify.all_checks)
    error, result = checked(a, a)
    assert error.get() is None
    assert_product(result, a, a)
    assert "nan" in checked(a * np.inf, a)[0].get()


def series_of(fn, *shapes):
    primals = [integers(*shape, seed=i) for i, shape in enumerate(shapes)]
    series = [
        [integers(*x.shape, seed=9 * k + i) for k in (1, 2, 3)] for i, x in enumerate(primals)
    ]
    return jax.jit(lambda *both: jet(fn, *both))(primals, series)


@pytest.mark.usefixtures("highest_precision")
def test_jet_gives_a_products_higher_derivatives():
    shapes = (2, 8, 8), (8, 8)
    assert_close(series_of(matmul, *shapes), series_of(jnp.matmul, *shapes))


@pytest.mark.usefixtures("highest_precision")
def test_jet_passes_through_an_epilogue():
    mask = np.arange(8) % 3 > 0

    def finish(gate, up, bias):
        return jnp.where(mask, jnp.tanh((gate + bias) / 16) * up, 0)

    def fused(x, gate, up, bias):
        return matmul(x, (gate, up), epilogue=lambda *sums: finish(*sums, bias))

    def plain(x, gate, up, bias):
        return finish(x @ gate, x @ up, bias)

    shapes = (8, 8), (8, 8), (8, 8), (8,)
    assert_close(series_of(fused, *shapes), series_of(plain, *shapes))


@pytest.mark.usefixtures("highest_precision")
def test_jet_keeps_a_ragged_products_groups():
    def ragged(x, w):
        return jc.ragged_dot(x, w, np.array([3, 5]), implementation="cuda")

    def looped(x, w):
        return jnp.concatenate([x[:3] @ w[0], x[3:] @ w[1]])

    shapes = (8, 8), (2, 8, 8)
    assert_close(series_of(ragged, *shapes), series_of(looped, *shapes))


def test_jet_refuses_a_semiring():
    with pytest.raises(NotImplementedError, match="semiring"):
        series_of(lambda a, b: semiring(a, b, jnp.add, "min"), (8, 8), (8, 8))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int32])
@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.hopper
def test_an_epilogue_makes_integers_from_the_float32_sums_of_fp8(dtype, scale):
    a, b = (integers(16, 32, seed=seed) / 2 for seed in (0, 1))
    result = matmul(
        *(x.astype(jnp.float8_e4m3fn) for x in (a, b.T)),
        precision=None,
        preferred_element_type=dtype,
        epilogue=lambda sums: sums * scale if scale else sums,
    )
    assert_same(result, (exact(a) @ exact(b).T * (scale or 1)).astype(dtype))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("constant", [False, True])
def test_an_unreduced_result_of_auto_axes_is_right_or_refused(constant):
    a, mesh = np.asarray(integers(8, 8)), make_mesh((2,), EXPLICIT)
    x, w = put(mesh, a, None, "x"), put(mesh, a, "x")

    def wrapped(product, **spec):
        return jax.sharding.auto_axes(
            lambda x, w: product(a if constant else x, w), out_sharding=jax.P(**spec)
        )

    def total(product, **spec):
        return jax.sharding.reshard(jax.jit(wrapped(product, **spec))(x, w), jax.P())

    with jax.set_mesh(mesh):
        assert_product(total(matmul), a, a)
        assert_product(total(lambda *x: jc.matmul(*x, implementation="xla"), unreduced={"x"}), a, a)
        if jax.__version_info__ >= (0, 12, 2):
            assert_product(total(matmul, unreduced={"x"}), a, a)
        else:
            reason = "once for each device along 'x'"
            assert reason in str(jc.explain(wrapped(matmul, unreduced={"x"}), x, w))
            with pytest.raises(Exception, match=reason):
                total(matmul, unreduced={"x"})
