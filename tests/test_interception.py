"""Products mean the same while a library, such as Qwix, has replaced JAX's own functions."""

import contextlib
import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src import compat
from tests.support import assert_close, assert_same, integers

pytestmark = pytest.mark.usefixtures("highest_precision")

NUMBERS = (((1,), (0,)), ((), ()))
dot = functools.partial(jc.dot_general, dimension_numbers=NUMBERS)


@contextlib.contextmanager
def replaced(name):
    """Yields a replacement that counts its calls, and changes no result."""
    with mock.patch.object(lax, name, wraps=getattr(lax, name)) as replacement:
        yield replacement


def full(value, dtype):
    return jnp.full((8, 8), value, dtype)


def codes(value, dtype):
    return jc.quantize(full(value, dtype), jnp.int8, (-1, 1))


@pytest.mark.parametrize(
    ("operand", "options", "expected"),
    [
        (full(256, "float16"), {"epilogue": lambda acc: acc / 1024}, full(512, "float16")),
        (full(17, "bfloat16"), {"epilogue": lambda acc: acc - 2311}, full(1, "bfloat16")),
        (full(10, "int8"), {"epilogue": lambda acc: acc // 16}, full(50, "int8")),
        (full(10, "int8"), {}, full(32, "int8")),
        (full(10, "int8"), {"preferred_element_type": "int32"}, full(800, "int32")),
        (full(1, "bool"), {}, full(1, "bool")),
        (
            full(1, "bool"),
            {"preferred_element_type": "float16", "epilogue": lambda acc: acc / 2},
            full(4, "float16"),
        ),
    ],
)
def test_an_intercepted_product_keeps_its_accumulator(operand, options, expected):
    assert_same(dot(operand, operand, **options), expected)
    with replaced("dot_general") as replacement:
        assert_same(dot(operand, operand, **options), expected)
    assert replacement.call_count == 1


def test_the_library_gets_no_bytes_whose_sums_xla_could_double():
    with replaced("dot_general") as replacement:
        dot(full(1, "int8"), full(1, "int8"), preferred_element_type="int32")
    assert [x.dtype for x in replacement.call_args.args[:2]] == [np.int32] * 2


@pytest.mark.parametrize("epilogue", [None, jnp.abs])
def test_an_intercepted_product_takes_quantized_operands(epilogue):
    x = full(127, "bfloat16")
    for lhs in (x, jc.quantize(x, jnp.int8, (1, -1))):
        with replaced("dot_general") as replacement:
            actual = dot(lhs, codes(127, "bfloat16"), epilogue=epilogue)
        assert_same(actual, full(8 * 127 * 127, "bfloat16"))
        assert replacement.call_count == 1


@pytest.mark.parametrize(
    ("rhs", "epilogue", "message"),
    [
        (full(1, "float32"), lambda acc: jnp.stack([acc, acc]), "must keep or reduce"),
        (full(1, "float32"), lambda acc: None, "must return arrays"),
        (full(1, "float32"), "relu", "must be a function"),
        ((full(1, "float32"), jnp.ones((8, 1))), jnp.add, "needs one shape"),
    ],
)
def test_an_intercepted_product_refuses_a_bad_epilogue(rhs, epilogue, message):
    with replaced("dot_general"), pytest.raises((TypeError, ValueError), match=message):
        dot(full(1, "float32"), rhs, epilogue=epilogue)


def experts(x, **options):
    """These are the middle two of four groups, the first of which has a size below zero."""
    sizes, weights = jnp.array([-2, 3, 4, 1]), integers(2, 8, 8)
    return jc.ragged_dot(x, weights, sizes, group_offset=1, **options)


def shortest_paths(x, **options):
    return jc.semiring_matmul(x, x, multiply=jnp.add, reduce="min", **options)


@pytest.mark.parametrize("epilogue", [None, jnp.abs])
def test_an_intercepted_ragged_product_keeps_its_groups(epilogue):
    expected = experts(integers(8, 8), epilogue=epilogue)
    assert expected.any()
    with replaced("ragged_dot") as replacement:
        assert_same(experts(integers(8, 8), epilogue=epilogue), expected)
        with pytest.raises(ValueError, match="another library has replaced ragged_dot"):
            experts(integers(8, 8), epilogue=epilogue, implementation="cuda")
    assert replacement.call_count == 1


@pytest.mark.parametrize("product", [experts, shortest_paths])
def test_other_products_keep_their_kernels_if_only_dot_general_is_replaced(product):
    expected = product(integers(8, 8))
    with replaced("dot_general"):
        assert_same(product(integers(8, 8), implementation="cuda"), expected)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_library_never_sees_a_semirings_product(implementation):
    def loss(x):
        return shortest_paths(x, implementation=implementation).sum()

    jax.clear_caches()  # A function that JAX has traced before would not call it again.
    with mock.patch("jax._src.lax.lax.dot_general", side_effect=AssertionError):
        jax.make_jaxpr(jax.value_and_grad(loss))(integers(8, 8))


class Mixture(nn.Module):
    def __call__(self, x, up, down, bias):
        ids = jnp.arange(2 * len(x)).reshape(-1, 2) % len(up)
        return jc.moe(x, ids, jnp.ones(ids.shape), up, down, up_bias=bias, down_bias=bias)


def mixtures():
    """Returns the layer as it is, the layer in int8, and their arguments."""
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    rule = qwix.QuantizationRule(module_path=".*", weight_qtype="int8", act_qtype="int8")
    models = Mixture(), qwix.quantize_model(Mixture(), qwix.QtProvider([rule]))
    shapes = enumerate([(8, 8), (4, 8, 8), (4, 8, 8), (4, 8)])
    arguments = [jax.random.normal(jax.random.key(seed), shape) for seed, shape in shapes]
    return *(functools.partial(model.apply, {}) for model in models), arguments


@pytest.mark.every_case
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_qwix_quantises_each_product_of_an_expert_layer_once(transform):
    exact, quantized, arguments = mixtures()

    def results(layer):
        gradients = jax.grad(lambda xs: jnp.square(layer(*xs)).sum())
        return [transform(layer)(*arguments), *transform(gradients)(arguments)]

    for actual, expected in zip(results(quantized), results(exact), strict=True):
        assert 1e-4 < jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected) < 0.05


def test_an_expert_layer_saves_no_more_under_qwix():
    def saved(layer):
        backward = jax.eval_shape(lambda: jax.vjp(layer, *arguments)[1])
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(backward))

    exact, quantized, arguments = mixtures()
    assert saved(quantized) <= saved(exact)


def test_bias_gradients_under_qwix_make_no_array_larger_than_the_routed_rows():
    _, quantized, (_, up, down, bias) = mixtures()
    x = integers(64, 8)
    traced = jax.make_jaxpr(jax.grad(lambda bias: quantized(x, up, down, bias).sum()))(bias)
    sizes = [y.aval.size for own in compat.all_equations(traced.jaxpr) for y in own.outvars]
    assert max(sizes) == 2 * x.size


@pytest.mark.parametrize("seed", range(4))
def test_bias_derivatives_are_the_same_while_a_library_has_the_products(seed):
    """Some experts get no token, and some ids name no expert."""
    rng = np.random.default_rng(seed)
    ids = rng.choice([-1, 0, 2, 3, 5], (rng.integers(1, 20), 2))
    x, up, down, bias = integers(len(ids), 8), integers(5, 8, 8), integers(5, 8, 8), integers(5, 8)

    def layer(bias):
        options = {"up_bias": bias, "down_bias": bias, "activation": lambda h: h}
        return jc.moe(x, ids, jnp.ones(ids.shape), up, down, **options)

    def derivatives():
        return jax.jvp(layer, (bias,), (bias,)), jax.vjp(layer, bias)[1](x)

    expected = derivatives()
    with replaced("ragged_dot"):
        assert_same(derivatives(), expected)


def test_bias_gradients_are_exported_for_any_number_of_tokens_while_a_library_has_the_products():
    ids = jnp.array([[0, 2], [-1, 2], [3, 5], [2, 0], [0, 0]])
    x, up, down, bias = integers(5, 8), integers(5, 8, 8), integers(5, 8, 8), integers(5, 8)

    def gradient(x, ids):
        def total(bias):
            options = {"up_bias": bias, "down_bias": bias, "activation": lambda h: h}
            return (x * jc.moe(x, ids, jnp.ones(ids.shape), up, down, **options)).sum()

        return jax.grad(total)(bias)

    (tokens,) = jax.export.symbolic_shape("tokens")
    types = (jax.ShapeDtypeStruct((tokens, own.shape[1]), own.dtype) for own in (x, ids))
    with replaced("ragged_dot"):
        exported = jax.export.export(jax.jit(gradient))(*types)
    assert_same(exported.call(x, ids), gradient(x, ids))


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", lambda _: full(256, "float16"))
        scaled = dot(full(256, "float16"), kernel, epilogue=lambda acc: acc / 1024)
        return scaled, experts(x), shortest_paths(x), dot(x, codes(127, "float32"))


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize("provider", ["LoraProvider", "PtqProvider", "QtProvider"])
def test_qwix_changes_no_product_that_its_rules_leave_out(provider, transform):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    model = qwix.quantize_model(Layers(), getattr(qwix, provider)([]))
    x = integers(8, 8)
    params = Layers().init(jax.random.key(0), x)
    assert_same(transform(model.apply)(params, x), Layers().apply(params, x))


@pytest.mark.parametrize("provider", ["LoraProvider", "PtqProvider", "QtProvider"])
def test_qwix_applies_its_rules_as_to_jaxs_own_products(provider):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    sizes = jnp.array([5, 3])

    class Model(nn.Module):
        ours: bool

        @nn.compact
        def __call__(self, x):
            kernel = self.param("kernel", nn.initializers.normal(1), (8, 4))
            stack = jnp.stack([x / 3, x / 7])
            if self.ours:
                y = dot(x, kernel, epilogue=jnp.abs)
                return y, jc.ragged_dot(x, stack, sizes), shortest_paths(x)
            y = jnp.abs(lax.dot_general(x, kernel, NUMBERS))
            return y, lax.ragged_dot(x, stack, sizes), (x[:, :, None] + x).min(1)

    rule = qwix.QuantizationRule(module_path=".*", weight_qtype="int8", act_qtype="int8")
    if provider == "LoraProvider":
        rule = qwix.LoraRule(
            module_path=".*", rank=2, alpha=1, lora_b_initializer=jax.random.normal
        )
    x, results = integers(8, 8), []
    for ours in (True, False):
        model = qwix.quantize_model(Model(ours), getattr(qwix, provider)([rule]))
        results.append(jax.jit(model.init_with_output)(jax.random.key(0), x))
    assert_close(*results)
