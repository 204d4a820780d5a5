"""`semiring_matmul` is ordinary JAX: it equals the plain expression."""

import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.meshes import EXPLICIT, make_mesh, put
from tests.semirings import A, B, check, lopsided, plain
from tests.support import (
    assert_close,
    assert_same,
    integers,
    semiring,
)


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [((2, 1, 9, 20), (3, 20, 11)), ((20,), (2, 20, 11)), ((9, 20), (20,)), ((20,), (20,))],
)
@pytest.mark.parametrize("implementation", [None, "cuda", "xla"])
def test_shapes_broadcast_as_for_matmul(lhs, rhs, implementation):
    a, b = np.asarray(integers(*lhs)), np.asarray(integers(*rhs, seed=1))
    options = {"multiply": lambda x, y: (x + 1) * y, "reduce": "sum"}
    result = jc.semiring_matmul(a, b, implementation=implementation, **options)
    assert_same(result, np.asarray((a + 1) @ b))


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)])
def test_vmap(axes):
    a, b = (
        x if i is None else jnp.stack([x, x[::-1]], i) for x, i in zip((A, B), axes, strict=True)
    )
    check(lambda f, a, b: jax.vmap(lambda a, b: f(a, b, lopsided, "min"), axes)(a, b), a, b)


def test_a_vector_on_the_right_keeps_its_place_in_multiply():
    assert_same(semiring(A, B[:, 0], lopsided, "min"), lopsided(A, B[:, 0]).min(1))


def test_an_epilogue_is_fused():
    def relax(f, a, b, old):
        return f(a, b, lopsided, "min", epilogue=lambda new: jnp.minimum(new + 9, old))

    check(relax, A, B, integers(9, 11))
    assert "fuses add min" in str(jc.explain(functools.partial(relax, semiring), A, B, B[:9]))


def test_an_epilogue_takes_a_pair():
    result = semiring(A, (B, -B), lopsided, "min", epilogue=lambda x, y: x - 2 * y)
    assert_same(result, plain(A, B, lopsided, "min") - 2 * plain(A, -B, lopsided, "min"))


def test_an_epilogue_sees_unrounded_sums():
    ones = jnp.ones((9, 257), jnp.bfloat16)
    result = semiring(ones, ones.T, jnp.minimum, "sum", epilogue=lambda acc: acc - 256)
    assert_same(result, ones[:, :9])


def test_eager_calls_tell_functions_apart_and_compile_each_once(caplog):
    def call(weight):
        return semiring(A, B, lambda x, y: x - weight * y, "min")

    for weight in (2.0, 3.0):
        assert_same(call(weight), plain(A, weight * B, jnp.subtract, "min"))
    with jax.log_compiles():
        call(2.0)
    assert "Compiling" not in caplog.text


def test_bools_need_no_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert_same(semiring(A > 3, B > 3, jnp.logical_and, "max"), (A > 3) @ (B > 3))


def test_fp8_terms_are_added_in_float32():
    a = jnp.full((2, 4096), 1 / 16, jnp.float8_e4m3fn)
    assert (jc.semiring_matmul(a, a.T, multiply=jnp.minimum, reduce="sum") == 256).all()


def test_a_function_without_a_kernel_runs_in_xla_or_is_refused():
    table = jnp.arange(81.0).reshape(9, 9) % 7
    a, b = (x.astype(int) + 4 for x in (A, B))
    product = functools.partial(jc.semiring_matmul, multiply=lambda x, y: table[x, y], reduce="sum")
    assert_same(product(a, b), table[a[:, :, None], b].sum(1))
    assert "XLA, because multiply uses" in str(jc.explain(product, a, b))
    with pytest.raises(ValueError, match="has no kernel for this product: multiply uses"):
        product(a, b, implementation="cuda")


def test_empty_products():
    assert_same(semiring(A[:, :0], B[:0], jnp.add, "sum", epilogue=jnp.cos), jnp.ones((9, 11)))
    assert semiring(A[:0], B, jnp.add, "min").shape == (0, 11)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reduce": "mean"}, ValueError, 'reduce must be "sum", "min" or "max", not \'mean\''),
        ({"reduce": jnp.min}, ValueError, "reduce must be"),
        ({"multiply": "add"}, TypeError, "multiply must be a function of two scalars"),
        ({"multiply": lambda x, y: (x, y)}, TypeError, "must return one scalar, not tuple"),
        ({"multiply": lambda x, y: x + B[0]}, ValueError, r"returns the shape \(11,\)"),
        ({"b": B[1:]}, TypeError, "contracting dimensions to have the same shape"),
        ({"b": B[0, 0]}, ValueError, "takes vectors or matrices"),
        ({"a": jnp.stack([A] * 2), "b": jnp.stack([B] * 3)}, ValueError, "do not broadcast"),
        ({"a": A[:, :0], "b": B[:0]}, ValueError, "zero-size array"),
        ({"a": [[1.0]]}, TypeError, "semiring_matmul takes arrays, not list"),
        ({"b": (B, B.astype(int)), "epilogue": jnp.add}, TypeError, "needs one dtype"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
    ],
)
def test_errors_name_their_cause(changes, error, message):
    with pytest.raises(error, match=message):
        jc.semiring_matmul(**{"a": A, "b": B, "multiply": jnp.add, "reduce": "min"} | changes)


@pytest.mark.emulator
@pytest.mark.parametrize("depth", [100, 101])
def test_a_split_of_k_adds_no_padding_and_keeps_nan(depth):
    mesh, a, b = make_mesh((2,)), abs(integers(18, depth)) + 1, abs(integers(depth, 22, seed=1))

    def product(a, b):
        a, b = jax.lax.with_sharding_constraint((a, b), (P(None, "x"), P("x")))
        return semiring(a, b, jnp.add, "min")

    a = a.at[0, 0].set(jnp.nan).at[1, -1].set(jnp.nan).at[2, 70].set(-9)
    expected = np.min(np.asarray(a)[:, :, None] + np.asarray(b), axis=1)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(product, out_shardings=NamedSharding(mesh, P("x")))(a, b), expected)


@pytest.mark.emulator
def test_odd_functions_on_an_explicit_mesh():
    mesh, weights = make_mesh((2,), EXPLICIT), jnp.array([2.0, -3.0])

    def each(f, weights):
        return jax.vmap(lambda weight: f(A, B, lambda x, y: x - weight * y, "min"))(weights)

    expected = each(plain, weights)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(functools.partial(each, semiring))(put(mesh, weights, "x")), expected)
        a, b = put(mesh, A, None, "x"), put(mesh, B, "x")
        constant = jc.semiring_matmul(a, b, multiply=lambda x, y: 1.5, reduce="sum")
    assert_same(constant, np.full((9, 11), 150, np.float32))


def test_a_reduction_may_be_named_by_a_subclass_of_str():
    class Reduction(str, enum.Enum):  # noqa: UP042 - a StrEnum formats as its value
        LEAST = "min"

    a, b = integers(9, 5), integers(5, 11)
    for reduce in (Reduction.LEAST, "min"):
        actual = semiring(a, b, lambda x, y: x - 3 * y, reduce)
        assert_same(actual, (a[:, :, None] - 3 * b).min(1))


@pytest.mark.emulator
@pytest.mark.parametrize("sharded", [0, 1])
def test_only_one_operands_batch_may_be_sharded(sharded):
    mesh, whole = make_mesh((2,), EXPLICIT), [integers(2, 9, 70), integers(2, 70, 11, seed=1)]

    def step(product):
        return jax.value_and_grad(lambda *xs: product(*xs).sum(), (0, 1))

    expected = step(lambda a, b: (a[..., None] - 3 * b[:, None]).min(2))(*whole)
    with jax.set_mesh(mesh):
        placed = [put(mesh, x, "x" if i == sharded else None) for i, x in enumerate(whole)]
        actual = jax.jit(step(lambda a, b: semiring(a, b, lambda x, y: x - 3 * y, "min")))(*placed)
    assert_close(actual, expected)


@pytest.mark.emulator
def test_rows_and_columns_on_one_mesh_axis_are_refused_with_their_types():
    mesh = make_mesh((2,), EXPLICIT)
    with jax.set_mesh(mesh), pytest.raises(Exception, match=r"4@x,1\].*1,4@x\].*illegally sharded"):
        semiring(
            put(mesh, integers(4, 4), "x"), put(mesh, integers(4, 4), None, "x"), jnp.add, "min"
        )
