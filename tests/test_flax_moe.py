"""The NNX mixture of experts, against running every expert on every token."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.meshes import AUTO, EXPLICIT, make_mesh, put
from tests.support import assert_close, assert_same, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

from jax_cutlass.flax import MoE  # noqa: E402

pytestmark = pytest.mark.usefixtures("highest_precision")

WIDTH, HIDDEN, EXPERTS, TOP = 8, 16, 4, 2
X = normal(2, 6, WIDTH)


def build(**options):
    """Returns a layer with random parameters. XLA runs it unless `implementation` is given."""

    seeds = itertools.count()

    def drawn(shape, dtype):
        return (np.random.default_rng(next(seeds)).standard_normal(shape) / 4).astype(dtype)

    def init(_, shape, dtype):  # All experts get the same values, so they are replaced below.
        return jnp.add(drawn(shape, dtype), 0)

    inits = dict.fromkeys(("kernel_init", "bias_init", "router_kernel_init"), init)
    options = inits | {"implementation": "xla"} | options
    layer = MoE(WIDTH, HIDDEN, EXPERTS, TOP, rngs=nnx.Rngs(0), **options)
    for _, part in nnx.to_flat_state(nnx.state((layer.gate, layer.up, layer.down))):
        part.set_value(jax.device_put(drawn(part.shape, part.dtype), part.get_value().sharding))
    return layer


def call(layer, *arguments):
    return layer(*arguments)


def training(apply):
    def step(layer, x):
        y, pull_back = jax.vjp(apply, layer, x)
        return y, pull_back(jnp.cos(y))

    return jax.jit(step)


def mixed(layer, x, shares):
    """Returns the sum of all experts' outputs, weighted by `shares` of shape (..., experts)."""

    def dense(part, rows):
        y = jnp.einsum("...ei,eio->...eo", rows, part.kernel[...])
        return y if part.bias is None else y + part.bias[...]

    rows = jnp.stack([x] * EXPERTS, -2)
    up = dense(layer.up, rows)
    if layer.gate is None:
        hidden = layer.activation(up)
    else:
        hidden = layer.activation(dense(layer.gate, rows)) * up
    return (dense(layer.down, hidden) * shares[..., None]).sum(-2)


def oracle(layer, x, normalize=True):
    probabilities = jax.nn.softmax(x @ layer.router.kernel[...])
    ranks = (probabilities[..., None, :] > probabilities[..., None]).sum(-1)
    shares = probabilities * (ranks < TOP)
    return mixed(layer, x, shares / shares.sum(-1, keepdims=True) if normalize else shares)


def shapes(layer):
    return {".".join(path): x.shape for path, x in nnx.to_flat_state(nnx.state(layer))}


class TestParameters:
    def test_shapes(self):
        assert shapes(build()) == {
            "router.kernel": (8, 4),
            "gate.kernel": (4, 8, 16),
            "up.kernel": (4, 8, 16),
            "down.kernel": (4, 16, 8),
        }
        assert shapes(build(gated=False, use_bias=True, out_features=3)) == {
            "router.kernel": (8, 4),
            "up.kernel": (4, 8, 16),
            "up.bias": (4, 16),
            "down.kernel": (4, 16, 3),
            "down.bias": (4, 3),
        }

    def test_each_expert_has_its_own_values_and_the_fan_in_of_one(self):
        layer = MoE(32, 128, 4, 2, rngs=nnx.Rngs(0))
        kernels = [np.asarray(part.kernel[...]) for part in (layer.gate, layer.up, layer.down)]
        for kernel in kernels:
            np.testing.assert_allclose(kernel.var((1, 2)), 1 / kernel.shape[1], rtol=0.1)
        assert len({matrix[0, 0] for kernel in kernels for matrix in kernel}) == 12

    def test_an_initialiser_sees_one_expert(self):
        def filled(factor):
            return lambda _, shape, dtype: np.full(shape, factor * shape[0], dtype)

        names = ("kernel", "bias", "down_kernel", "down_bias", "router_kernel")
        inits = {f"{name}_init": filled(i + 1) for i, name in enumerate(names)}
        layer = MoE(3, 5, 7, 2, use_bias=True, param_dtype="bfloat16", rngs=nnx.Rngs(0), **inits)
        parts = (layer.up.kernel, layer.gate.bias, layer.down.kernel, layer.down.bias)
        for part, value in zip((*parts, layer.router.kernel), (3, 10, 15, 12, 15), strict=True):
            assert_same(part[...], jnp.full(part.shape, value, "bfloat16"))

    @pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
    def test_an_initialiser_may_carry_the_sharding(self):
        init = nnx.with_partitioning(nnx.initializers.ones, ("x", None, None))
        with jax.set_mesh(make_mesh((2,))):
            layer = MoE(8, 16, 4, 2, kernel_init=init, rngs=nnx.Rngs(0))
        assert layer.down.kernel[...].addressable_shards[0].data.shape == (2, 16, 8)

    def test_it_can_be_built_abstractly(self):
        layer = nnx.eval_shape(lambda: MoE(WIDTH, HIDDEN, EXPERTS, TOP, rngs=nnx.Rngs(0)))
        assert shapes(layer) == shapes(build())


class TestRouting:
    def test_these_tests_have_no_near_ties(self):
        scores = np.sort(X @ build().router.kernel[...])
        assert np.diff(scores).min() > 1e-3

    @pytest.mark.parametrize("normalize", [True, False])
    def test_route(self, normalize):
        layer = build(normalize=normalize)
        powers = np.exp(np.asarray(X) @ np.asarray(layer.router.kernel[...]))
        probabilities = powers / powers.sum(-1, keepdims=True)
        ids = np.argsort(-probabilities)[..., :TOP]
        weights = np.take_along_axis(probabilities, ids, -1)
        routing = layer.route(X)
        assert_same(routing.expert_ids, ids.astype(np.int32))
        assert_close(routing.probabilities, probabilities)
        total = weights.sum(-1, keepdims=True) if normalize else 1
        assert_close(routing.expert_weights, weights / total)

    def test_given_routing_replaces_the_router(self):
        layer = build(use_bias=True, activation=nnx.PReLU(0.25))
        ids = np.random.default_rng(0).integers(-1, EXPERTS + 1, (2, 6, 3))
        weights = normal(2, 6, 3)

        def expected(layer, x):
            return mixed(layer, x, (jax.nn.one_hot(ids, EXPERTS) * weights[..., None]).sum(-2))

        actual = training(lambda layer, x: layer(x, ids, weights))(layer, X)
        assert_close(actual, training(expected)(layer, X))


class TestValues:
    def test_the_kernels_give_the_values_and_the_gradients(self):
        layer = build(implementation="cuda")
        assert_close(training(call)(layer, X), training(oracle)(layer, X))

    def test_the_kernels_train_an_activations_parameter(self):
        layer = build(implementation="cuda", gated=False, activation=nnx.PReLU(0.25))
        assert_close(training(call)(layer, X), training(oracle)(layer, X))

    @pytest.mark.parametrize(
        "options",
        [
            {"use_bias": True, "activation": jnp.tanh},
            {"use_bias": True, "gated": False, "out_features": 3},
            {"normalize": False},
        ],
    )
    def test_options(self, options):
        layer, normalize = build(**options), options.get("normalize", True)
        expected = training(lambda layer, x: oracle(layer, x, normalize))(layer, X)
        assert_close(training(call)(layer, X), expected)

    def test_one_token_without_jit(self):
        layer = build()
        assert_close(layer(X[0, 0]), jax.jit(oracle)(layer, X[0, 0]))

    def test_no_tokens(self):
        assert jax.jit(call)(build(), X[:0]).shape == (0, 6, WIDTH)

    @pytest.mark.parametrize(
        ("options", "dtype"),
        [
            ({"dtype": "bfloat16"}, "bfloat16"),
            ({"param_dtype": "bfloat16", "dtype": "float32"}, "float32"),
            ({"promote_dtype": lambda xs, **_: jax.tree.map(jnp.float16, xs)}, "float16"),
        ],
    )
    def test_dtypes_under_strict_promotion(self, options, dtype):
        layer = build(use_bias=True, **options)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            y, routing = jax.eval_shape(lambda layer: (layer(X), layer.route(X)), layer)
        assert y.dtype == dtype
        assert [x.dtype for x in routing] == ["int32", "float32", "float32"]

    def test_options_reach_the_products(self):
        def report(**options):
            return str(jc.explain(call, build(**options), X))

        assert "kernel jc_" in report(implementation=None)
        assert "kernel jc_" not in report(implementation="xla")
        assert "kernel jc_" not in report(implementation=None, precision="BF16_BF16_F32")


class TestTransformations:
    @pytest.mark.parametrize("wrap", [lambda fn: fn, nnx.remat], ids=["plain", "remat"])
    def test_nnx_jit_and_grad(self, wrap):
        def gradients(apply):
            return nnx.jit(nnx.grad(lambda layer: jnp.sin(apply(layer, X)).sum()))(layer)

        layer = build(activation=nnx.PReLU(0.25))
        assert_close(gradients(wrap(call)), gradients(oracle))

    def test_vmap_over_tokens(self):
        layer = build()
        assert_close(
            training(nnx.vmap(call, in_axes=(None, 0)))(layer, X), training(oracle)(layer, X)
        )

    def test_vmap_over_layers(self):
        layers = nnx.vmap(lambda key: MoE(WIDTH, HIDDEN, EXPERTS, TOP, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0))
        )
        assert_close(nnx.jit(nnx.vmap(call))(layers, X), jax.jit(jax.vmap(oracle))(layers, X))

    def test_accelerate(self):
        layer = build(implementation=None)
        assert_close(jax.jit(jc.accelerate(training(call)))(layer, X), training(oracle)(layer, X))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("tokens", "router", "up", "down", "has_slope"),
    [
        (("x",), (None, None), ("y", None, None), ("y", None, None), False),
        (("x",), (None, "x"), ("x", None, "y"), ("x", "y", None), False),
        (("x",), (None, None), ("x", None, "y"), ("x", "y", None), True),
        (("x", None, "y"), ("y", None), (None, "y", None), (None, None, "y"), False),
    ],
    ids=["data and expert", "expert and tensor", "activation's parameter", "width"],
)
def test_sharded_parameters(kind, tokens, router, up, down, has_slope):
    def make(**metadata):
        activation = nnx.PReLU(0.25) if has_slope else jax.nn.silu
        return build(use_bias=True, activation=activation, **metadata)

    specs = {
        "router_kernel": router,
        "kernel": up,
        "bias": up[::2],
        "down_kernel": down,
        "down_bias": down[::2],
    }
    metadata = {f"{name}_metadata": {"out_sharding": spec} for name, spec in specs.items()}
    expected = training(oracle)(make(), X)
    with jax.set_mesh(mesh := make_mesh((2, 2), kind)):
        layer = make(**metadata)
        actual = training(call)(layer, put(mesh, X, *tokens))
    parts = (layer.router.kernel, layer.gate.kernel, layer.up.bias, layer.down.kernel)
    for part, spec in zip((*parts, layer.down.bias), specs.values(), strict=True):
        assert part[...].sharding.is_equivalent_to(jax.NamedSharding(mesh, P(*spec)), part.ndim)
    assert_close(actual, expected)


def test_an_explicit_mesh_takes_inputs_that_are_not_on_it():
    expected = jax.jit(oracle)(build(activation=nnx.PReLU(0.25)), X)
    with jax.set_mesh(make_mesh((1,), EXPLICIT)):
        metadata = {"out_sharding": ("x", None, None)}
        layer = build(activation=nnx.PReLU(0.25), kernel_metadata=metadata)
        assert_close(jax.jit(call)(layer, np.asarray(X)), expected)


class TestErrors:
    @pytest.mark.parametrize(
        ("sizes", "error", "message"),
        [
            ((8, 16, 4, 5), ValueError, "at most num_experts, which is 4, not 5"),
            ((8, 16, 4, 0), ValueError, "num_experts_per_token must be at least 1"),
            ((8, 16, 0, 1), ValueError, "num_experts must be at least 1"),
            ((8, 8 * 8 / 3, 4, 2), TypeError, "hidden_features must be an integer"),
        ],
    )
    def test_sizes(self, sizes, error, message):
        with pytest.raises(error, match=message):
            MoE(*sizes, rngs=nnx.Rngs(0))

    def test_an_activation_must_be_callable(self):
        with pytest.raises(TypeError, match="activation must be a function"):
            build(activation="gelu")

    def test_an_activation_may_not_change_state(self):
        layer = build(activation=nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
        with pytest.raises(ValueError, match="activation may not change state"):
            nnx.jit(call)(layer, X)

    @pytest.mark.parametrize(
        ("given", "missing"), [("expert_ids", "expert_weights"), ("expert_weights", "expert_ids")]
    )
    def test_half_of_a_routing(self, given, missing):
        with pytest.raises(TypeError, match=f"{missing} is missing"):
            build()(X, **{given: np.zeros((2, 6, TOP), np.int32)})

    def test_inputs_of_another_width(self):
        with pytest.raises(ValueError, match=r"inputs need the shape \(\.\.\., 8\), not \(3, 7\)"):
            build()(normal(3, 7))
