"""Models that are made of each library's own layers train under `accelerate` without a change."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_cutlass as jc
from tests.accelerated import forced, like, rows
from tests.support import assert_close, normal

pytestmark = [
    pytest.mark.tensor_cores,
    pytest.mark.usefixtures("highest_precision"),
]

X = normal(2, 6, 8)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


class Block(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        width, options = x.shape[-1], {"dtype": self.dtype}
        x += nn.MultiHeadAttention(num_heads=2, **options)(nn.LayerNorm(**options)(x))
        hidden = nn.gelu(nn.Dense(4 * width, **options)(nn.LayerNorm(**options)(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(width, **options)(hidden))


def linen_step(model, optimizer):
    def step(params, x):
        def loss(params):
            return (model.apply(params, x, rngs={"dropout": jax.random.key(0)}) ** 2).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return value, optax.apply_updates(params, updates)

    return step


def test_flax_linen():
    step, params = linen_step(Block(), optax.sgd(0.1)), Block().init(jax.random.key(0), X)
    assert_close(jax.jit(forced(step))(params, X)[0], jax.jit(step)(params, X)[0])
    ours, theirs = (
        jax.flatten_util.ravel_pytree(jax.jit(f)(params, X))[0] for f in (forced(step), step)
    )
    assert_close(ours, theirs)

    model, x = nn.remat(Block)("bfloat16"), like(16, 512, 1024)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    found = rows(jc.accelerate(linen_step(model, optax.adamw(0.1))), params, x)
    activations = [row for row in found if "relaxed_tanh" in row.fused]
    assert [row.layer.split("/")[-1] for row in activations] == ["Dense_0", "Dense_0", "Dense_1"]


def test_optaxs_own_products_are_reached():
    optimizer = optax.contrib.muon(0.1, ns_steps=2)

    def update(gradients):
        return optimizer.update(gradients, optimizer.init(gradients), gradients)[0]

    assert_close(jax.jit(forced(update))({"w": X[0]}), jax.jit(update)({"w": X[0]}))
    assert all(row.kernel for row in rows(forced(update), {"w": X[0]}))


def gated_mlp(nnx, width, dtype=None):
    class Mlp(nnx.Module):
        def __init__(self, rngs):
            options = {"use_bias": False, "dtype": dtype, "rngs": rngs}
            self.gate, self.up = (nnx.Linear(width, 3 * width, **options) for _ in range(2))
            self.down = nnx.Linear(3 * width, width, **options)
            self.norm, self.dropout = (
                nnx.BatchNorm(width, dtype=dtype, rngs=rngs),
                nnx.Dropout(0.1, rngs=rngs),
            )

        def __call__(self, x):
            y = self.norm(x)
            return x + self.dropout(self.down(nnx.silu(self.gate(y)) * self.up(y)))

    return Mlp(nnx.Rngs(0))


@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "nnx.jit"])
def test_updates_of_nnx_objects_arrive(nnx, jitted):
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def trained(step):
        model = gated_mlp(nnx, 8)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, X) for _ in range(3)]
        assert (optimizer.step[...], model.dropout.rngs.count[...]) == (3, 3)
        return losses, nnx.state(model, (nnx.Param, nnx.BatchStat))

    assert_close(
        trained((nnx.jit if jitted else lambda fn: fn)(forced(step))), trained(nnx.jit(step))
    )


@pytest.mark.parametrize(
    "around",
    [
        lambda nnx, fn, model: jax.jit(lambda x: fn(model, x))(X),
        lambda nnx, fn, model: jax.grad(fn, 1)(model, X),
        lambda nnx, fn, model: nnx.jit(lambda own: jax.lax.map(lambda x: fn(own, x), X))(model),
    ],
    ids=["jit", "grad", "scan"],
)
def test_a_transformation_may_close_over_an_nnx_model(nnx, around):
    def total(model, x):
        return model(x).sum()

    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    assert_close(around(nnx, forced(total), model), around(nnx, total, model))


def test_updates_arrive_beside_a_model_that_is_closed_over(nnx):
    frozen = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    def updated(change):
        step = jc.accelerate(lambda frozen, own: change(own, frozen(X)))
        own = nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0))
        nnx.jit(lambda own: step(frozen, own))(own)
        return own

    assert_close(updated(lambda own, y: own(y)).mean[...], frozen(X).mean((0, 1)))
    with pytest.raises(ValueError, match="changed the attributes of an NNX object"):
        updated(lambda own, y: setattr(own, "saved", nnx.Variable(y)))
    assert frozen.kernel.shape == (8, 8)


def test_an_accelerated_nnx_model_follows_its_weights(nnx):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    for fn in map(jc.accelerate, (model, model.__call__)):
        before = fn(X)
        model.kernel[...] *= 2
        assert_close(fn(X), 2 * before)


@pytest.mark.parametrize(
    "bind",
    [
        lambda model: partial(lambda own, x: own(x), model),
        lambda model: partial(lambda x, objects: objects["own"](x), objects={"own": model}),
        lambda model: partial(lambda fn, x: fn(x), partial(lambda x, own: own(x), own=model)),
        lambda model: partial(model.__call__, use_running_average=False),
    ],
    ids=["positional", "keyword", "nested", "method"],
)
def test_updates_arrive_in_an_nnx_model_that_a_partial_binds(nnx, bind):
    ours, theirs = (nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    step = jc.accelerate(bind(ours))
    for _ in range(2):
        assert_close((step(X), nnx.state(ours)), (theirs(X), nnx.state(theirs)))
        ours.scale[...] = theirs.scale[...] = 2 * theirs.scale[...]


def test_a_partial_still_closes_over_all_else(nnx):
    model, traces, shape = nnx.Linear(8, 4, rngs=nnx.Rngs(0)), [], np.array([4, 12])

    def step(own, log, sizes, names, x):
        log.append(names[1])
        return own(x).reshape(*sizes)

    fn = jc.accelerate(partial(step, model, traces, shape, {1: "one", "two": 2}))
    assert_close([fn(X), fn(X)], [model(X).reshape(4, 12)] * 2)
    assert traces == ["one"]


def test_a_partials_container_may_change_and_may_refer_to_itself(nnx):
    old, new, late = (nnx.Linear(8, 4, rngs=nnx.Rngs(seed)) for seed in range(3))
    held = {"first": old}
    held["parent"] = held
    fn = jc.accelerate(partial(lambda own, x: own["first"](x) + own["late"](x), held))
    held.update(first=new, late=late)
    assert_close(fn(X), new(X) + late(X))


def test_explain_sees_an_nnx_models_gate_and_up_as_one(nnx):
    model = gated_mlp(nnx, 512, "bfloat16")
    pair, _ = rows(jc.accelerate(lambda model, x: model(x)), model, like(16384, 512))
    assert "relaxed_logistic" in pair.fused
    assert model.dropout.rngs.count[...] == 0


def equinox_step(model, x):
    return eqx.filter_value_and_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model), model


def test_equinox():
    model = eqx.nn.MLP(8, 4, 16, 2, jax.nn.gelu, key=jax.random.key(0))
    (ours, same), (theirs, _) = (
        eqx.filter_jit(f)(model, X[0]) for f in (forced(equinox_step), equinox_step)
    )
    assert_close(ours, theirs)
    assert same.activation is model.activation

    model = eqx.filter_eval_shape(
        eqx.nn.MLP, 768, 768, 3072, 1, jax.nn.gelu, dtype="bfloat16", key=jax.random.key(0)
    )
    found = rows(jc.accelerate(equinox_step), model, like(8192, 768))
    activations = [row for row in found if "relaxed_tanh" in row.fused]
    assert [row.outcome.endswith("no copies") for row in activations] == [True, True]


class Dense(nn.Module):
    dot_general: object = None

    @nn.compact
    def __call__(self, x):
        return nn.gelu(nn.Dense(16, dot_general=self.dot_general)(x))


def with_qwix(model, kind):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    if kind == "lora":
        return qwix.apply_lora_to_model(model, qwix.LoraProvider(module_path=".*", rank=2, alpha=1))
    # On a GPU, XLA's own product of so small an int4 matrix is wrong under `jit` in JAX 0.11.2.
    rule = qwix.QuantizationRule(module_path=".*", weight_qtype="int8")
    return qwix.quantize_model(model, qwix.PtqProvider([rule]))


@pytest.mark.parametrize("kind", ["lora", "quantized"])
def test_qwix_sees_stock_layers_and_ours(kind):
    stock, ours = (with_qwix(Dense(dot_general), kind) for dot_general in (None, jc.dot_general))
    params, own = (model.init(jax.random.key(0), X) for model in (stock, ours))
    assert jax.tree.structure(own) == jax.tree.structure(params)
    assert len(jax.tree.leaves(params)) > 2
    if kind == "lora":
        params = jax.tree.map(lambda leaf: leaf + 0.5, params)
    expected = stock.apply(params, X)
    assert_close(ours.apply(params, X), expected)
    assert_close(jax.jit(jc.accelerate(stock.apply))(params, X), expected)


def test_qwix_adds_lora_to_our_nnx_layer(nnx):
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    layer = pytest.importorskip("jax_cutlass.flax").Linear(
        8, 4, activation=jnp.abs, rngs=nnx.Rngs(0)
    )
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=1)
    adapted = qwix.apply_lora_to_model(layer, provider, X, rngs=nnx.Rngs(1))
    assert len(jax.tree.leaves(nnx.state(adapted, nnx.LoRAParam))) == 2
    assert_close(adapted(X), layer(X))
