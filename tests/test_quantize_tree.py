"""`quantize_tree`, and each library's own layers on what it makes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_cutlass as jc
from tests.quantized import assert_acts_as_its_values, dense, expansions
from tests.support import assert_same, exact, normal

KEY, TOKENS = jax.random.key(0), np.array([[3, 70, 5]])
X = normal(3, 64, dtype="bfloat16")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def in_int4(params, **options):
    return jc.quantize_tree(params, jnp.int4, (32, 1), **options)


def test_it_takes_matrices_and_nothing_else():
    matrix, names = (
        normal(32, 8),
        [
            "bias",
            "scale",
            "lora_a",
            "norm1",
            "ln_f",
            "attention_norm",
            "ln1_g",
            "b1",
            "bq",
            "lora_A.default.weight",
            "cache.key",
            "attn_norm.w",
            "layernorm.weight",
        ],
    )
    others = dict.fromkeys(names, matrix) | {"layer_norm": {"weight": matrix}}
    others |= {"few": matrix[:12], "vector": matrix[:, 0], "ids": matrix.astype(int), "text": "a"}
    taken = {"kernel": matrix, "stack": np.ones((3, 32, 8), "f"), "normal": {"weight": matrix}}
    result = in_int4(others | taken)
    assert all(jax.tree.leaves(result[x])[0] is jax.tree.leaves(others[x])[0] for x in others)
    expected = jax.tree.map(lambda x: jc.quantize(x, "int4", (32, 1)), taken)
    assert_same({name: result[name] for name in taken}, expected)
    assert in_int4(result)["kernel"] is result["kernel"]


def test_where_chooses_among_the_matrices():
    params = dict.fromkeys(["head", "layer", "bias"], normal(32, 8))
    result = in_int4(params, where=lambda path, _: "head" not in jax.tree_util.keystr(path))
    assert [name for name, x in result.items() if isinstance(x, jc.QuantizedArray)] == ["layer"]
    with pytest.raises(TypeError, match="where must be a function"):
        in_int4(params, where="layer")


def test_it_takes_only_an_nnx_model_s_params_and_keeps_them_tied(nnx):
    layer = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    layer.table, layer.factor = nnx.Variable(normal(32, 8)), nnx.LoRAParam(normal(32, 8))
    first, second = in_int4(nnx.Sequential(layer, layer)).layers
    assert first is second
    values = (x.get_value() for x in (first.kernel, first.table, first.factor, layer.kernel))
    assert [isinstance(x, jc.QuantizedArray) for x in values] == [True, False, False, False]
    assert isinstance(in_int4(nnx.state(layer))["kernel"].get_value(), jc.QuantizedArray)


def test_an_attention_kernel_becomes_one_matrix():
    kernels = normal(3, 64, 2, 16)
    result, flat = in_int4(kernels), jc.quantize(kernels.reshape(3, 64, 32), "int4", (32, 1))
    assert (result.shape, result.nbytes) == (kernels.shape, flat.nbytes)
    assert_same(result[1].dequantize(), flat.dequantize()[1].reshape(64, 2, 16))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(num_heads=4, dtype="bfloat16")(nn.RMSNorm(dtype="bfloat16")(x))
        return x + nn.Dense(64, dtype="bfloat16")(nn.gelu(x)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(96, 64, dtype="bfloat16")
        layers = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return embed.attend(layers()(embed(tokens), None)[0])


@pytest.mark.tensor_cores
@pytest.mark.parametrize(("codes", "block"), [("int4", (32, 1)), ("int8", (-1, 1))])
def test_a_linen_transformer_with_a_scan_and_a_tied_head(codes, block):
    params = jc.quantize_tree(jax.jit(Model().init)(KEY, TOKENS), codes, block)
    assert not expansions(Model().apply, params, TOKENS)
    report = jc.explain(jc.accelerate(Model().apply), params, TOKENS)
    assert sum("packed" in row.product and bool(row.kernel) for row in report.rows) == 6
    assert_acts_as_its_values(Model().apply, params, TOKENS, tolerance=0.03)


@pytest.mark.tensor_cores
@pytest.mark.parametrize("block", [(32, 1), (1, 32)])
def test_equinox(block):
    options = {"dtype": "bfloat16", "key": KEY}
    layers = [eqx.nn.Embedding(96, 64, **options), eqx.nn.MLP(64, 40, 48, 1, **options)]
    model = jc.quantize_tree(eqx.nn.Sequential(layers), "uint4", block)

    def run(model, tokens):
        return jax.vmap(model)(tokens)

    assert not expansions(run, model, TOKENS[0])
    assert_acts_as_its_values(run, model, TOKENS[0], tolerance=0.02)
    halves = eqx.partition(model, eqx.is_inexact_array)
    joined = jc.accelerate(lambda halves: run(eqx.combine(*halves), TOKENS[0]))(halves)
    np.testing.assert_allclose(exact(joined), exact(run(dense(model), TOKENS[0])), atol=0.02)


@pytest.mark.tensor_cores
def test_qlora_trains_an_unedited_nnx_model(nnx):
    class Adapted(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.LoRALinear(
                64, 64, lora_rank=4, dtype="bfloat16", lora_dtype="bfloat16", rngs=rngs
            )
            self.second = nnx.LinearGeneral(64, (2, 8), dtype="bfloat16", rngs=rngs)

        def __call__(self, x):
            return self.second(nnx.gelu(self.first(x))).astype("float32")

    def step(model, optimizer, x):
        wrt = nnx.DiffState(0, nnx.LoRAParam)
        loss, gradients = nnx.value_and_grad(lambda m: (m(x) ** 2).mean(), argnums=wrt)(model)
        optimizer.update(model, gradients)
        return loss

    def losses(model, step):
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.LoRAParam)
        return [float(step(model, optimizer, X)) for _ in range(3)]

    model = in_int4(Adapted(nnx.Rngs(0)))
    expected, before = losses(dense(model), nnx.jit(step)), model.second.kernel.get_value()
    np.testing.assert_allclose(losses(model, jc.accelerate(step)), expected, rtol=0.02)
    assert expected[-1] < 0.9 * expected[0]
    assert_same(model.second.kernel.get_value(), before)
    assert "QuantizedArray" in repr(model)


@pytest.mark.tensor_cores
def test_our_own_layers_take_it_outside_accelerate(nnx):
    import jax_cutlass.flax as layers  # noqa: PLC0415

    options = {"dtype": "bfloat16", "rngs": nnx.Rngs(0)}
    for layer in (
        layers.Linear(64, 32, activation=nnx.relu, **options),
        layers.GatedMLP(64, 32, **options),
        layers.MoE(64, 32, num_experts=2, num_experts_per_token=2, **options),
    ):
        model = in_int4(layer)
        for row in jc.explain(lambda model, x: model(x), model, X).rows:
            assert "packed" in row.product
            assert row.kernel
        np.testing.assert_allclose(exact(model(X)), exact(dense(model)(X)), atol=0.04)


def test_a_param_holds_it(nnx):
    param = nnx.Param(jc.quantize(X.T, "int4", (32, 1)))
    assert (param.shape, param[...].shape) == ((64, 3), (64, 3))
    assert_same(X @ param, jc.matmul(X, param.get_value()))
