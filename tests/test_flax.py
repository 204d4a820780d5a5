"""The NNX layers, against the same models made of `nnx.Linear`."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.support import assert_close, assert_same, integers, kernel_calls, normal

try:
    from flax import nnx
except ImportError:  # NNX leans on JAX's internals, so a new JAX can be ahead of it.
    nnx = None
else:
    from jax_cutlass.flax import GatedMLP, Linear

needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx does not import")

X = normal(12, 8)


pytestmark = pytest.mark.usefixtures("highest_precision")


def fixed(seed):
    """An initialiser that compiles nothing."""
    return lambda _, shape, dtype: integers(*shape, dtype=dtype, seed=seed)


def build(kind, *features, **options):
    inits = {"kernel_init": fixed(1), "bias_init": fixed(2)}
    return kind(*features or (8, 8), rngs=nnx.Rngs(0), **inits | options)


def randomised(layer):
    leaves, tree = jax.tree.flatten(layer)
    return tree.unflatten(
        normal(*leaf.shape, dtype=leaf.dtype, seed=i) / 4 for i, leaf in enumerate(leaves)
    )


def call(layer, x):
    return layer(x)


def training(apply):
    def step(layer, x):
        y, pull_back = jax.vjp(apply, layer, x)
        return y, pull_back(jnp.cos(y))

    return jax.jit(step)


def by_hand(activation):
    """A gated MLP's formula, on its parameters alone."""

    def dense(layer, x):
        return x @ layer.kernel[...] + (0 if layer.bias is None else layer.bias[...])

    return lambda mlp, x: dense(mlp.down, activation(dense(mlp.gate, x)) * dense(mlp.up, x))


def report(layer, x=X):
    return str(jc.explain(call, layer, x))


def test_no_other_module_imports_flax():
    imports_flax = re.compile(r"^\s*(from|import) .*\bflax\b", re.MULTILINE).search
    sources = Path(jc.__file__).parent.rglob("*.py")
    assert {path.parent.name for path in sources if imports_flax(path.read_text())} == {"flax"}


def test_without_flax_the_error_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    monkeypatch.delitem(sys.modules, "jax_cutlass.flax", raising=False)
    with pytest.raises(ImportError, match="pip install --upgrade flax"):
        importlib.import_module("jax_cutlass.flax")


@needs_nnx
class TestLinear:
    def test_it_takes_every_argument_of_nnx_linear(self):
        for method in ("__init__", "__call__"):
            ours, theirs = (inspect.signature(getattr(k, method)) for k in (Linear, nnx.Linear))
            assert theirs.parameters.keys() <= ours.parameters.keys()

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"use_bias": False},
            {"param_dtype": jnp.bfloat16, "kernel_init": fixed(3), "bias_init": fixed(4)},
            {"kernel_metadata": {"role": "weight"}, "bias_metadata": {"role": "offset"}},
        ],
    )
    def test_its_state_is_nnx_linears(self, options):
        ours = Linear(8, 24, activation=jax.nn.gelu, rngs=nnx.Rngs(3), **options)
        assert_same(nnx.state(ours), nnx.state(nnx.Linear(8, 24, rngs=nnx.Rngs(3), **options)))

    def test_loaded_parameters_give_the_same_values_and_gradients(self):
        ours, theirs = build(Linear, activation=jax.nn.gelu), randomised(build(nnx.Linear))
        nnx.update(ours, nnx.state(theirs))
        expected = training(lambda layer, x: jax.nn.gelu(layer(x)))(theirs, X)
        assert_close(training(call)(ours, X), expected)
        assert kernel_calls(training(call), ours, X) == 3
        assert "tanh" in report(ours)

    @pytest.mark.parametrize("shape", [(8,), (2, 6, 8), (0, 8)])
    def test_inputs_of_any_rank_under_strict_promotion(self, shape):
        options = {"dtype": jnp.bfloat16}
        ours, x = build(Linear, implementation="xla", **options), integers(*shape)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            assert_same(jax.jit(call)(ours, x), jax.jit(call)(build(nnx.Linear, **options), x))

    @pytest.mark.parametrize(
        ("options", "fuses"),
        [
            ({"dtype": "bfloat16"}, True),
            ({"param_dtype": "float16", "use_bias": False}, True),
            ({"dtype": "bfloat16", "preferred_element_type": "float32"}, True),
            ({"preferred_element_type": "bfloat16"}, False),
            ({"promote_dtype": lambda xs, **_: (*(x.astype("f2") for x in xs[:2]), xs[2])}, False),
            ({"promote_dtype": lambda xs, **_: [x.astype("int8") for x in xs]}, False),
            ({"param_dtype": "complex64"}, False),
        ],
    )
    def test_dtypes(self, options, fuses):
        x = integers(12, 8, dtype="int32")
        assert ("fuses" in report(build(Linear, activation=jnp.negative, **options), x)) == fuses
        ours = build(Linear, activation=jnp.negative, implementation="xla", **options)
        actual, expected = jax.jit(lambda: (ours(x), -build(nnx.Linear, **options)(x)))()
        assert actual.dtype == expected.dtype
        assert actual.tolist() == expected.tolist()

    @pytest.mark.parametrize("activation", [jax.nn.glu, lambda y: y > 0])
    def test_an_activation_may_change_the_shape_or_the_dtype(self, activation):
        ours = jax.jit(call)(build(Linear, activation=activation), X)
        theirs = jax.jit(lambda layer: activation(layer(X)))(build(nnx.Linear))
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)

    def test_an_activations_parameter_is_fused_and_trained(self):
        assert "select" in report(build(Linear, activation=nnx.PReLU()))
        ours = build(Linear, activation=nnx.PReLU(0.25), implementation="xla")
        _, (gradients, _) = training(call)(ours, X)
        theirs = nnx.Sequential(build(nnx.Linear), nnx.PReLU(0.25))
        _, (expected, _) = training(call)(theirs, X)
        assert_close(gradients.activation, expected.layers[1])

    def test_an_activations_state_advances_once_a_call(self):
        ours = build(Linear, activation=nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
        theirs = nnx.Sequential(build(nnx.Linear), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
        for apply in (call, nnx.jit(call)):
            assert_close(apply(ours, X), theirs(X))
        ours.eval()
        assert "fuses add" in report(ours)

    def test_another_dot_general_is_called(self):
        def doubled(*args, **options):
            return 2 * lax.dot_general(*args, **options)

        ours = build(Linear, activation=jnp.negative, dot_general=doubled)
        assert_same(ours(X), -build(nnx.Linear, dot_general=doubled)(X))

    @pytest.mark.parametrize("option", [{"batch_invariant": True}, {"implementation": "cuda"}])
    def test_another_dot_general_refuses_our_options(self, option):
        with pytest.raises(ValueError, match="another dot_general"):
            build(Linear, dot_general=lax.dot_general, **option)(X)


@needs_nnx
class TestGatedMLP:
    def test_its_state_is_that_of_three_nnx_linears(self):
        rngs, sizes = nnx.Rngs(3), {"gate": (8, 24), "up": (8, 24), "down": (24, 8)}
        theirs = {name: nnx.Linear(*sizes[name], use_bias=False, rngs=rngs) for name in sizes}
        assert_same(nnx.state(GatedMLP(8, 24, rngs=nnx.Rngs(3))), nnx.state(nnx.Dict(theirs)))

    def test_down_has_its_own_size_initialisers_and_metadata(self):
        inits = {"down_kernel_init": fixed(3), "down_bias_init": fixed(4), "use_bias": True}
        shared = {"kernel_metadata": {"role": "column"}, "bias_metadata": {"role": "offset"}}
        own = {"down_kernel_metadata": {"role": "row"}, "down_bias_metadata": {}}
        mlp = build(GatedMLP, 8, 24, 4, **inits, **shared, **own)
        row = {"kernel_init": fixed(3), "bias_init": fixed(4), "kernel_metadata": {"role": "row"}}
        assert_same(nnx.state(mlp.down), nnx.state(build(nnx.Linear, 24, 4, **row)))
        assert_same(nnx.state(mlp.up), nnx.state(build(nnx.Linear, 8, 24, **shared)))

    def test_values_and_gradients(self):
        mlp = randomised(build(GatedMLP))
        assert_close(training(call)(mlp, X), training(by_hand(jax.nn.silu))(mlp, X))
        assert kernel_calls(call, mlp, X) == 2

    def test_biases_and_another_activation(self):
        options = {"use_bias": True, "activation": jnp.tanh}
        assert report(build(GatedMLP, **options)).count("fuses add") == 2
        mlp = randomised(build(GatedMLP, implementation="xla", **options))
        assert_close(training(call)(mlp, X), training(by_hand(jnp.tanh))(mlp, X))

    @pytest.mark.parametrize(("param_dtype", "use_bias"), [("float32", True), ("bfloat16", False)])
    def test_the_backward_product_applies_the_factors(self, param_dtype, use_bias):
        mlp = build(GatedMLP, dtype="bfloat16", param_dtype=param_dtype, use_bias=use_bias)
        text = str(jc.explain(training(call), mlp, X.reshape(2, 6, 8)))
        assert text.count("fuses convert mul,") == 1

    @pytest.mark.parametrize("name", ["gate", "up", "down"])
    def test_a_replaced_layer_is_called(self, name):
        mlp, doubled = build(GatedMLP, implementation="xla"), build(GatedMLP)
        setattr(mlp, name, nnx.Sequential(getattr(mlp, name), lambda y: 2 * y))
        getattr(doubled, name).kernel[...] *= 2
        assert_close(mlp(X), by_hand(jax.nn.silu)(doubled, X))

    @pytest.mark.parametrize(
        "change", [{"dtype": "float16"}, {"implementation": "xla"}, {"activation": jnp.tanh}]
    )
    def test_layers_that_differ_run_apart(self, change):
        mlp = build(GatedMLP)
        mlp.up.set_attributes(**change)
        assert len(report(mlp).splitlines()) == 3


@needs_nnx
@pytest.mark.parametrize("kind", ["Linear", "GatedMLP"])
class TestBoth:
    @pytest.fixture
    def make(self, kind):
        return lambda **options: build({"Linear": Linear, "GatedMLP": GatedMLP}[kind], **options)

    def test_options_reach_every_product(self, make):
        assert "kernel jc_" not in report(make(implementation="xla"))
        assert "kernel jc_" not in report(make(precision="BF16_BF16_F32"))
        with pytest.raises(ValueError, match="kernels take floats of 16 or 32 bits"):
            make(implementation="cuda", dtype="float8_e5m2fnuz")(X)
        with pytest.raises(TypeError, match="batch_invariant"):
            make(batch_invariant="yes")(X)
        wide = make(dtype="bfloat16", preferred_element_type="float32")
        assert jax.eval_shape(call, wide, X).dtype == "float32"

    def test_out_sharding(self, make):
        layer = make()
        with jax.set_mesh(jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))):
            y = jax.eval_shape(lambda layer, x: layer(x, out_sharding=P("rows")), layer, X)
        assert y.sharding.spec == P("rows", None)

    def test_an_activation_must_be_callable(self, make):
        with pytest.raises(TypeError, match="activation must be a function"):
            make(activation="gelu")


@needs_nnx
def test_hidden_sharding():
    mlp = build(GatedMLP)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (AxisType.Explicit,))):
        y = jax.eval_shape(lambda mlp, x: mlp(x, hidden_sharding=P("rows")), mlp, X)
    assert y.sharding.spec == P("rows", None)
