"""The derivatives of `semiring_matmul` equal those of the plain expression."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.primitives.semiring.derivative import Derivative
from jax_cutlass._src.runtime.handler import TARGET
from tests.meshes import AUTO, EXPLICIT, make_mesh, put, received_bytes
from tests.semirings import A, B, check, lopsided, plain
from tests.support import (
    ON_GPU,
    assert_close,
    assert_same,
    integers,
    kernel_calls,
    normal,
    semiring,
)


@pytest.fixture(params=["kernels", "xla"])
def either_way(request, monkeypatch):
    """Derivatives run on kernels alone, or as they do where one of their products has none."""
    decide = Derivative.why_not_kernels

    def why_not(derivative, setting):
        assert decide(derivative, setting) is None
        return None if request.param == "kernels" else "a test says so"

    monkeypatch.setattr(Derivative, "why_not_kernels", why_not)


@pytest.mark.parametrize("epilogue", [{}, {"epilogue": lambda acc: acc * acc}])
@pytest.mark.usefixtures("either_way")
def test_multiply_may_close_over_traced_scalars(epilogue):
    def program(f, a, b, weights):
        def total(weight):
            return f(a, b, lambda x, y: x - weight * y, "min", **epilogue).sum()

        return jax.vmap(jax.value_and_grad(total))(weights)

    check(program, A, B, jnp.array([2.0, -3.0]), same=assert_close)


@pytest.mark.parametrize(
    ("multiply", "reduce"),
    [(lopsided, "min"), (jnp.minimum, "max"), (lambda x, y: abs(x - y), "sum")],
    ids=["min-plus", "bottleneck", "l1"],
)
@pytest.mark.usefixtures("either_way")
def test_gradients_share_ties_as_jax_does(multiply, reduce):
    """Small whole numbers tie everywhere, also between slices of K."""
    a, b = integers(30, 150), integers(150, 40, seed=1)

    def program(f, a, b):
        product = functools.partial(f, multiply=multiply, reduce=reduce)
        result, pull_back = jax.vjp(product, a, b)
        return pull_back(result + 0.5), jax.jvp(product, (a, b), (a[::-1], b[::-1]))

    check(program, a, b, same=assert_close)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("either_way")
def test_no_rounding_hides_the_term_that_wins(dtype):
    """XLA may fuse a multiply-add, or skip a rounding, in one place and not in another."""
    a, b = normal(16, 20, dtype=dtype), normal(20, 24, dtype=dtype, seed=1)
    for multiply in (jnp.add, lambda x, y: x + 0.3 * y):
        product = functools.partial(semiring, b=b, multiply=multiply, reduce="min")
        gradient = jax.jit(jax.grad(lambda a, product=product: product(1.5 * a).sum()))(a)
        np.testing.assert_allclose(np.float32(gradient).sum(1), 1.5 * 24, rtol=0.01)


@pytest.mark.usefixtures("either_way")
def test_terms_tie_after_their_rounding():
    a, b = jnp.ones((1, 2), jnp.bfloat16), jnp.array([[0], [2**-10]], jnp.bfloat16)
    assert_same(jax.grad(lambda a: semiring(a, b, jnp.add, "min").sum())(a), a / 2)


@pytest.mark.usefixtures("either_way")
def test_gradients_at_infinities_and_nan_are_jaxs():
    """On the CPU, XLA's own minimum may drop a NaN."""
    a, b = A.at[0].set(jnp.inf).at[1, :60].set(jnp.inf), B.at[3, 2].set(jnp.nan if ON_GPU else 0)

    def program(f, a, b):
        return jax.grad(lambda b: f(a, b, lopsided, "min").sum())(b)

    check(program, a, b, same=functools.partial(np.testing.assert_allclose, rtol=1e-6))


def test_second_derivatives_and_custom_rules():
    @jax.custom_jvp
    def steep(x):
        return x * x

    steep.defjvp(lambda xs, dots: (steep(*xs), 3 * xs[0] * dots[0]))

    def program(f, a, b):
        def loss(a):
            return jnp.sin(f(a, b, lambda x, y: steep(x - y), "max") / 9).sum()

        return jax.grad(lambda a: (jax.grad(loss)(a) ** 2).sum())(a)

    check(program, normal(9, 100), normal(100, 11, seed=1), same=assert_close)


@pytest.mark.parametrize(
    ("multiply", "reduce"),
    [
        (jnp.add, "min"),
        (lambda x, y: (x - y) ** 2, "max"),
        (jnp.minimum, "sum"),
        (lambda x, y: jax.nn.relu(x * y + x), "max"),
        (lambda x, y: (jax.lax.complex(x, y) ** 2).real, "min"),
        (jnp.vectorize(lambda x, y: jnp.stack([x, y]).sum()), "min"),
    ],
)
def test_gradients_of_any_function_are_jaxs(multiply, reduce):
    def program(f, a, b):
        return jax.grad(lambda a, b: f(a, b, multiply, reduce).sum(), (0, 1))(a, b)

    for k in (256, 300):
        check(program, integers(20, k), integers(k, 21, seed=1), same=assert_close)


@pytest.mark.parametrize("reduce", ["sum", "min"])
@pytest.mark.usefixtures("either_way")
def test_gradients_of_16_bit_operands_are_summed_in_float32(reduce):
    a, b = jnp.ones((2, 1), "bfloat16"), jnp.ones((1, 1000), "bfloat16")
    gradient = jax.jit(jax.grad(lambda a: semiring(a, b, jnp.add, reduce).astype("f").sum()))
    assert_same(gradient(a), 1000 * a)
    assert "bf16[2,1] = reduce_sum" not in str(gradient.trace(a).jaxpr)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.usefixtures("either_way")
def test_terms_that_tie_only_after_rounding_share_the_gradient(dtype):
    a, b = (x.astype(dtype) for x in (normal(16, 300) / 64 + 1, normal(300, 1, seed=1) / 4096))
    ours = jax.jit(jax.grad(lambda a: semiring(a, b, jnp.add, "min").astype("float32").sum()))(a)
    terms = (np.float32(a) + np.float32(b).T).astype(a.dtype)
    wins = terms == terms.min(1, keepdims=True)
    np.testing.assert_allclose(np.float32(ours), wins / wins.sum(1, keepdims=True), rtol=2**-7)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, y: x * y + x / 3,
        lambda x, y: jnp.sin(x * y) - y * y,
        lambda x, y: abs(x) ** y + x,
        jnp.logaddexp,
        jnp.hypot,
    ],
)
@pytest.mark.gpu
@pytest.mark.usefixtures("either_way")
def test_repeated_terms_share_the_gradient_however_they_are_approximated(multiply):
    a, b = normal(64, 100), normal(100, 67, seed=1)

    def gradient(a, b):
        return jax.jit(jax.grad(lambda a: semiring(a, b, multiply, "min").sum()))(a)

    assert_close(gradient(jnp.tile(a, 3), jnp.tile(b, (3, 1))), jnp.tile(gradient(a, b), 3) / 3)


@pytest.mark.parametrize("last", [jnp.tanh, jnp.exp, jnp.square])
@pytest.mark.usefixtures("either_way")
def test_a_winner_counts_although_two_fusions_approximate_its_term_differently(last):
    def multiply(x, y):
        return last(x - y)

    a, b = abs(normal(64, 257)) / 4, -abs(normal(257, 67, seed=1)) / 4
    ours = jax.jit(jax.grad(lambda a: semiring(a, b, multiply, "min").sum()))(a)
    winners = (np.float64(a)[:, :, None] - np.float64(b)).min(1)
    assert_close(ours.sum(1), jax.vmap(jax.vmap(jax.grad(last)))(np.float32(winners)).sum(1))


def test_integer_terms_have_no_gradient():
    def loss(a):
        return (semiring(a, B, lambda x, y: x != y, "sum") * a[:, :1]).sum()

    counts = (A[:, :, None] != B).sum((1, 2))
    assert_same(jax.grad(loss)(A), jnp.zeros_like(A).at[:, 0].set(counts))


@pytest.mark.parametrize("reduce", ["sum", "min"])
@pytest.mark.parametrize("multiply", [jnp.hypot, lambda x, y: jnp.stack([x, y]).std()])
@pytest.mark.parametrize(("size", "saving"), [(512, 3), (4096, 8)])
def test_no_array_has_all_terms(size, saving, reduce, multiply):
    """The second function has no kernel."""
    a = jax.ShapeDtypeStruct((size, size), "float32")

    def loss(a, b):
        return jnp.square(jc.semiring_matmul(a, b, multiply=multiply, reduce=reduce)).sum()

    memory = jax.jit(jax.grad(loss, (0, 1))).lower(a, a).compile().memory_analysis()
    assert memory.temp_size_in_bytes < size**3 * 4 / saving


def test_gradients_of_each_row_keep_few_terms():
    def each_row(a, b):
        return jax.vmap(jax.grad(lambda row: (semiring(row, b, jnp.add, "min") ** 2).sum()))(a)

    a = jax.ShapeDtypeStruct((512, 512), "float32")
    memory = jax.jit(each_row).lower(a, a).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512**3 * 4 / 3


def test_explain_names_the_kernel_and_the_derivative():
    step = jax.value_and_grad(lambda a: semiring(a, B, jnp.add, "max").sum())
    forward, *others, backward = str(jc.explain(step, A)).splitlines()
    assert forward.startswith("max semiring f32[9,100] x f32[100,11] -> f32[9,11]: kernel jc_semi")
    assert backward.startswith(
        "backward sum semiring f32[9,11] x f32[100,11] -> f32[9,100]: kernel"
    )
    assert len(others) == 2


def test_a_derivative_runs_wholly_in_xla_if_one_of_its_products_has_no_kernel():
    @jax.custom_jvp
    def odd(x):
        return x * x

    odd.defjvp(lambda xs, dots: (odd(*xs), jax.scipy.special.i0(xs[0] / 9) * dots[0]))

    def program(f, a, b):
        return jax.grad(lambda a: f(a, b, lambda x, y: odd(x - y), "max").sum())(a)

    check(program, A, B, same=assert_close)
    step = functools.partial(program, semiring)
    assert str(jc.explain(step, A, B)).startswith("backward semiring product: XLA, because multip")
    assert kernel_calls(step, A, B) == 0


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [((2, 1, 9, 20), (3, 20, 11)), ((20,), (2, 20, 11)), ((9, 20), (20,)), ((20,), (20,))],
)
@pytest.mark.usefixtures("either_way")
def test_derivatives_broadcast_as_for_matmul(lhs, rhs, reduce):
    def derivatives(implementation, a, b):
        def product(a, b):
            options = {"reduce": reduce, "implementation": implementation}
            return jc.semiring_matmul(a, b, multiply=lambda x, y: x * y + x, **options)

        result, pull_back = jax.vjp(product, a, b)
        return pull_back(result + 0.5), jax.jvp(product, (a, b), (a + 1, b * b))

    a, b = integers(*lhs), integers(*rhs, seed=1)
    assert_close(*(jax.jit(functools.partial(derivatives, x))(a, b) for x in ("cuda", "xla")))


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.usefixtures("either_way")
def test_derivatives_under_vmap(jacobian, axes):
    arrays = integers(2, 3, 7), integers(2, 7, 5, seed=1)

    def program(f, a, b):
        return jax.vmap(jacobian(lambda a, b: f(a, b, jnp.multiply, "min"), (0, 1)), axes)(a, b)

    own = (x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True))
    check(program, *own, same=assert_close)


def test_a_mapped_tangent_can_be_transposed():
    def program(f, a, b):
        linear = jax.linearize(lambda a: f(a, b, jnp.multiply, "min"), a)[1]
        return jax.linear_transpose(jax.vmap(linear), jnp.stack([a, a]))(integers(2, 9, 11))

    check(program, A, B, same=assert_close)


@pytest.mark.emulator
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("lhs", "rhs", "out"), [(P("x"), P(None, "y"), P("x", "y")), (P("x", "y"), P("y"), P("x"))]
)
@pytest.mark.usefixtures("either_way")
def test_sharded_values_and_gradients(kind, lhs, rhs, out):
    mesh, a, b = make_mesh((2, 2), kind), integers(18, 100), integers(100, 22, seed=1)

    def step(f, a, b, weight):
        def product(a, b):
            return f(a, b, lambda x, y: x - weight * y, "min", epilogue=lambda acc: acc + 1)

        return product(a, b), jax.vjp(product, a, b)[1](product(a, b))

    expected = step(plain, a, b, 2.0)
    with jax.set_mesh(mesh):
        args = put(mesh, a, *lhs), put(mesh, b, *rhs)
        assert_close(jax.jit(functools.partial(step, semiring))(*args, 2.0), expected)
        ours = jax.jit(lambda a, b: semiring(a, b, lopsided, "max"), out_shardings=out)
        text = ours.lower(*args).compile().as_text()
    assert TARGET in text
    assert received_bytes(text) <= (9 * 22 * 4 if "y" in lhs else 0)


@pytest.mark.emulator
def test_shard_map_sums_the_gradients_of_what_is_replicated():
    mesh, a, weights = make_mesh((2,)), integers(18, 100), jnp.array([2.0, -3.0])

    def program(f, a, b, weights):
        @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P("x"))
        def each(a, b, weights):
            weight = weights[0]
            return f(a, b, lambda x, y: x - weight * y, "min")

        return jax.value_and_grad(lambda *xs: each(*xs).sum(), (0, 1, 2))(a, b, weights)

    check(program, a, B, weights, same=assert_close)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("reduce", ["min", "sum"])
@pytest.mark.parametrize("varying", [0, 1])
def test_gradients_in_shard_map_with_a_captured_scalar(reduce, varying):
    specs = [(P("x"), P(), P()), (P(), P(None, "x"), P())][varying]

    def gradients(product):
        mapped = jax.shard_map(
            product, mesh=make_mesh((2,)), in_specs=specs, out_specs=specs[varying]
        )
        step = jax.grad(lambda *args: mapped(*args).sum(), (0, 1, 2))
        return jax.jit(step)(integers(16, 70), integers(70, 12), jnp.float32(2))

    actual = gradients(lambda a, b, p: semiring(a, b, lambda x, y: x + p * y, reduce))
    assert_close(actual, gradients(lambda a, b, p: getattr(jnp, reduce)(a[:, :, None] + p * b, 1)))


def loss_of(f, multiply=jnp.multiply):
    return lambda a, b: jnp.sin(f(a, b, multiply, "min") / 9).sum()


def in_a_scan(loss):
    def total(a, b):
        return jax.lax.scan(lambda sum_, own: (sum_ + loss(own, b), None), 0.0, a.reshape(3, 3, -1))

    return lambda a, b: total(a, b)[0]


@pytest.mark.parametrize("around", [jax.checkpoint, in_a_scan, jc.accelerate])
def test_gradients_run_on_kernels_inside_other_calls(around):
    def program(f, a, b):
        return jax.grad(around(loss_of(f)), (0, 1))(a, b)

    check(program, A, B, same=assert_close)
    assert "XLA" not in str(jc.explain(functools.partial(program, semiring), A, B))


@pytest.mark.parametrize(
    "dtypes", [("float16", "float32"), ("float32", "int8"), ("float64", "bfloat16")], ids="-".join
)
@pytest.mark.usefixtures("x64", "either_way")
def test_gradients_of_operands_of_two_types(dtypes):
    def program(f, a, b):
        multiply = lambda x, y: x.astype(wide) * y.astype(wide)  # noqa: E731
        return jax.grad(lambda a: f(a, b, multiply, "max").sum())(a)

    wide = jnp.promote_types(dtypes[0], "float32")
    a, b = (x.astype(dtype) for x, dtype in zip((A, B), dtypes, strict=True))
    check(program, a, b, same=functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=1e-4))


def test_a_custom_rule_with_a_side_effect_keeps_it():
    calls = []

    @jax.custom_jvp
    def noisy(x):
        return x * x

    @noisy.defjvp
    def rule(primals, dots):
        jax.debug.callback(lambda: calls.append(None))
        return noisy(*primals), 3 * primals[0] * dots[0]

    def program(f, a, b):
        return jax.jvp(lambda a: f(a, b, lambda x, y: noisy(x - y), "sum"), [a], [a])

    actual = jax.block_until_ready(program(semiring, A, B))
    jax.effects_barrier()
    assert calls
    assert_close(actual, program(plain, A, B))


def test_a_custom_vjp_gives_the_gradient():
    @jax.custom_vjp
    def clipped(x):
        return x * x

    clipped.defvjp(lambda x: (x * x, x), lambda x, cotangent: (cotangent * jnp.clip(x, -1, 1),))

    def program(f, a, b):
        return jax.grad(loss_of(f, lambda x, y: clipped(x - y)), (0, 1))(a, b)

    check(program, A, B, same=assert_close)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


@pytest.mark.parametrize("reduce", ["sum", "min"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.usefixtures("either_way")
def test_a_custom_rule_on_one_argument_sees_its_whole_cotangent(reduce, dtype, around):
    def program(f, a, b, p):
        def multiply(x, y):
            return clip_gradient(x) * y + x * clip_gradient(p) - clip_gradient(y * p)

        return f(a, b, around(multiply), reduce).astype("float32").sum()

    a, b, p = (jnp.asarray(x, dtype) for x in (A[:5, :7], B[:7, :6], 2))
    ours, theirs = (jax.grad(program, (1, 2, 3))(f, a, b, p) for f in (semiring, plain))
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(*map(np.float32, (x, y)), atol=0.2), ours, theirs
    )


@pytest.mark.parametrize(
    ("multiply", "reduce", "a", "b", "scale", "expected"),
    [
        (lambda x, y: x.astype("float16") + y, "sum", [[1]], [[1] * 1024], 2**-27, [[2**-17]]),
        (lambda x, y: x.astype("float16") * y, "sum", [[1]], [[1e5, -1e5]], 1, [[0]]),
        (lambda x, y: jnp.sqrt(x) + y, "min", [[0, 1]], [[0, 5], [5, 0]], 1, [[np.inf, 0.5]]),
    ],
    ids=["underflow", "overflow", "singularity"],
)
@pytest.mark.usefixtures("either_way")
def test_steps_on_one_operand_are_differentiated_after_the_sum(
    multiply, reduce, a, b, scale, expected
):
    a, b, expected = map(np.float32, (a, b, expected))
    assert_same(jax.grad(lambda a: scale * semiring(a, b, multiply, reduce).sum())(a), expected)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, y: jnp.where(y > 0, x, 9.0),
        lambda x, y: jax.lax.stop_gradient(x * y),
        lambda x, y: jnp.where(x > y, 1.0, 2.0),
        lambda x, y: x / jax.lax.stop_gradient(y * 0),
    ],
)
def test_a_derivative_may_be_zero(multiply):
    def product(b):
        return semiring(A, b, multiply, "min")

    assert_same(jax.jit(jax.grad(lambda b: product(b).sum()))(B), jnp.zeros_like(B))
    assert_same(jax.jvp(product, [B], [B])[1], np.zeros((9, 11), np.float32))


def test_a_custom_rule_may_take_a_vector_and_close_over_a_tracer():
    def program(f, weights, slope):
        @jax.custom_jvp
        def mixed(x, y, w):
            return x * w[0] + y * w[1]

        mixed.defjvp(
            lambda xs, dots: (xs[0] * xs[2][0] + xs[1] * xs[2][1], (xs[0] - xs[1]) * dots[2].sum())
        )
        steep = jax.custom_jvp(lambda x: x * x)
        steep.defjvp(lambda xs, dots: (xs[0] * xs[0], slope * dots[0]))
        return (
            jax.grad(lambda w: f(A, B, lambda x, y: mixed(x, y, w), "sum").sum())(weights),
            jax.grad(lambda a: f(a, B[:7], lambda x, y: steep(x - y), "min").sum())(A[:, :7]),
        )

    check(program, jnp.array([2.0, 3.0]), 2.0, same=assert_close)


def test_the_gradient_of_16_bit_terms_and_an_epilogue_needs_no_promotion():
    a, b = A.astype("bfloat16"), B.astype("bfloat16")
    with jax.numpy_dtype_promotion("strict"):
        doubled = jax.grad(
            lambda a: semiring(a, b, jnp.add, "min", epilogue=lambda x: x * 2).sum()
        )(a)
    assert_same(doubled, 2 * jax.grad(lambda a: semiring(a, b, jnp.add, "min").sum())(a))


def test_checkify_sees_errors_in_a_derivative():
    gradient = jax.grad(lambda a: semiring(a, B, lambda x, y: jnp.sqrt(abs(x - y)), "sum").sum())
    assert "division by zero" in checkify.checkify(gradient, checkify.div_checks)(A)[0].get()


@settings(max_examples=30 if ON_GPU else 4)
@given(st.tuples(*[st.integers(1, 70)] * 3), st.sampled_from(["sum", "min", "max"]))
def test_derivatives_at_any_size(sizes, reduce):
    def program(f, a, b):
        def product(a, b):
            return f(a, b, lambda x, y: x * y + x * x, reduce)

        result, pull_back = jax.vjp(product, a, b)
        return pull_back(result + 0.5), jax.jvp(product, (a, b), (a + 1, b - 1))

    m, n, k = sizes
    check(program, integers(m, k), integers(k, n, seed=1), same=assert_close)
