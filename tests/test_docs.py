"""The Python snippets of the docs. Those for models run on ones written without jax_cutlass."""

import io
import re

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.spatial.distance import cdist

import jax_cutlass as jc
from jax_cutlass._src.launch.handler import TARGET
from jax_cutlass._src.lowering.backend import BACKENDS
from tests.pages import blocks, snippets
from tests.support import assert_close, exact, integers, kernel_calls, normal

# A new snippet fails this line until it has a name, and a test.
LINEN, INTERCEPTED, NNX, EQUINOX, LAYERS, SHARDED = snippets("models")

X = normal(12, 8)
SCORES = 6  # Attention's two products of activations, and their four gradients.


pytestmark = pytest.mark.usefixtures("highest_precision")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def run(snippet, **names):
    names["__name__"] = __name__
    exec(snippet, names)
    return names


def trained(parameters):
    """Unlike fresh ones, these have biases that matter."""
    leaves, tree = jax.tree.flatten(parameters)
    return tree.unflatten(normal(*leaf.shape, seed=i) / 4 for i, leaf in enumerate(leaves))


def step(apply, parameters, x):
    """The numbers of our products and of XLA's, and the result with all gradients in one array."""

    def pulled_back(parameters, x):
        y, pull_back = jax.vjp(apply, parameters, x)
        # The gradient of a key's bias is pure rounding error, so it has no scale of its own.
        return jnp.hstack([leaf.ravel() for leaf in jax.tree.leaves((y, pull_back(jnp.cos(y))))])

    lowered = jax.jit(pulled_back).lower(parameters, x)
    text = lowered.as_text()
    counts = text.count(f"@{TARGET}"), text.count("stablehlo.dot_general")
    return counts, lowered.compile()(parameters, x)


def assert_switched(actual, original, layers):
    assert original[0] == (0, 3 * layers + SCORES)
    assert actual[0] == (3 * layers, SCORES)
    assert_close(actual[1], original[1])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.DenseGeneral((2, 4))(nn.MultiHeadAttention(num_heads=2)(x))
        return nn.Dense(8)(nn.gelu(x))


@pytest.fixture(scope="module")
def linen_original():
    variables = trained(jax.eval_shape(Block().init, jax.random.key(0), X))
    with jax.default_matmul_precision("highest"):
        return variables, step(Block().apply, variables, X)


def test_linen_with_hooks(linen_original):
    variables, original = linen_original
    assert_switched(step(run(LINEN)["Block"]().apply, variables, X), original, layers=6)


def test_linen_intercepted(linen_original):
    variables, original = linen_original
    apply = run(INTERCEPTED, model=Block())["apply"]
    assert_switched(step(apply, variables, X), original, layers=6)


def test_interception_spares_the_model_and_a_layers_own_hook():
    model = nn.Sequential([nn.Dense(8), nn.Dense(8, dot_general=jax.lax.dot_general)])
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    for apply, ours in ((run(INTERCEPTED, model=model)["apply"], 1), (model.apply, 0)):
        assert jax.jit(apply).lower(variables, X).as_text().count(f"@{TARGET}") == ours


def test_nnx(nnx):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
            nnx.LinearGeneral(8, (2, 4), rngs=rngs),
            nnx.Linear(4, 8, rngs=rngs),
        )

    def applying(model):
        graph = nnx.graphdef(model)
        return lambda state, x: nnx.merge(graph, state)(x)

    model = nnx.eval_shape(build)
    checkpoint = trained(nnx.state(model))
    original = step(applying(model), checkpoint, X)
    run(NNX, model=model)
    assert_switched(step(applying(model), checkpoint, X), original, layers=6)


class Encoder(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, seed):
        key = jax.random.key(seed)
        self.attention = eqx.nn.MultiheadAttention(2, 8, key=key)
        self.mlp = eqx.nn.MLP(8, 8, 8, depth=1, activation=jnp.tanh, key=key)

    def __call__(self, x):
        return jax.vmap(self.mlp)(self.attention(x, x, x))


def test_equinox():
    def stepped(model):
        arrays, rest = eqx.partition(model, eqx.is_array)
        return step(lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), arrays, x)

    x, original, checkpoint = X.reshape(2, 6, 8), Encoder(0), io.BytesIO()
    eqx.tree_serialise_leaves(checkpoint, original)
    checkpoint.seek(0)
    switched = eqx.tree_deserialise_leaves(checkpoint, run(EQUINOX, model=Encoder(1))["model"])
    assert_switched(stepped(switched), stepped(original), layers=6)


def swiglu(mlp, x):
    gate, up, down = (layer.kernel[...] for layer in jax.device_get((mlp.gate, mlp.up, mlp.down)))
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


@pytest.mark.usefixtures("nnx")
def test_fused_layers():
    names = run(LAYERS, x=X)
    linear, mlp = names["linear"], names["mlp"]
    assert_close(names["y"], swiglu(mlp, jax.nn.gelu(X @ linear.kernel[...] + linear.bias[...])))
    assert [kernel_calls(lambda layer, x: layer(x), layer, X) for layer in (linear, mlp)] == [1, 2]


@pytest.mark.usefixtures("nnx")
def test_sharded_layer():
    names = run(SHARDED, x=X)
    mlp = names["mlp"]
    specs = [layer.kernel[...].sharding.spec for layer in (mlp.gate, mlp.up, mlp.down)]
    assert specs == [P(None, "model"), P(None, "model"), P("model", None)]
    assert_close(names["y"], swiglu(mlp, X))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_the_sharded_layers(capsys):
    (snippet,) = snippets("sharding")
    up, down = normal(8, 16), normal(16, 8)
    assert_close(run(snippet, x=X, up=up, down=down)["y"], jax.nn.relu(X @ up) @ down)
    assert "f32[6,4] x f32[4,8] -> f32[6,8], kernel jc_" in capsys.readouterr().out


def test_exporting_and_the_cache_setting(monkeypatch):
    exporting, setting = snippets("ahead-of-time")
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
    stored = run(exporting, x=X, w=normal(8, 8))["stored"]
    assert TARGET in jax.export.deserialize(stored).mlir_module()
    flag = "jax_remove_custom_partitioning_ptr_from_cache_key"
    run(setting)
    assert jax.config.values[flag]
    jax.config.update(flag, False)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_ragged_layers():
    plain, fused, parallel = snippets("ragged")
    sizes, (gate, up, down) = jnp.array([5, 0, 3, 4]), (normal(4, 8, 8, seed=i) for i in range(3))
    expert, bias, share = jnp.repeat(jnp.arange(4), sizes), normal(4, 8), normal(12)
    names = {"x": X, "w": gate, "sizes": sizes, "jax": jax, "jc": jc}

    def product(x, w):
        return jnp.einsum("mk,mkn->mn", x, w[expert])

    assert_close(run(plain, **names)["y"], product(X, gate))
    assert_close(run(parallel, **names)["y"], product(X, gate))
    arrays = {"w_gate": gate, "w_up": up, "w_down": down, "bias": bias, "share": share}
    hidden = jax.nn.silu(product(X, gate)) * product(X, up)
    wanted = share[:, None] * (product(hidden, down) + bias[expert])
    assert_close(run(fused, **names, **arrays, expert_of_row=expert)["y"], wanted)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_quantised_layers(tmp_path):
    products, sharded, by_leaf, storing = snippets("quantized")
    x, w, bias = (normal(*shape).astype(jnp.bfloat16) for shape in [(4, 256), (256, 32), (32,)])
    names = {"jax": jax, "jnp": jnp, "np": np, "jc": jc, "NamedSharding": NamedSharding, "P": P}
    with jax.default_matmul_precision(None):
        names = run(products, x=x, w=w, bias=bias, **names)
    x4, w4, x8, w8 = (
        np.float32(a) for a in [x, *(names[n].dequantize() for n in ("w4", "x8", "w8"))]
    )
    np.testing.assert_allclose(np.float32(names["y"]), x4 @ w4 + np.float32(bias), atol=0.25)
    np.testing.assert_allclose(np.float32(names["z"]), x8 @ w8, atol=0.4)
    np.testing.assert_allclose(np.float32(run(sharded, **names)["y"]), x4 @ w4, atol=0.25)
    rows = run(sharded + by_leaf, **names)["rows"]
    assert [leaf.sharding.spec for leaf in jax.tree.leaves(rows)] == [P("model"), P()]
    restored = run(storing, file=tmp_path / "w.npz", **names)["restored"]
    np.testing.assert_array_equal(np.float32(restored.dequantize()), w4)


def test_semirings():
    a, b = np.asarray(integers(9, 20)), np.asarray(integers(20, 11, seed=1))
    (snippet,) = snippets("semirings")
    made = run(snippet, a=a, b=b, p=3.0)
    x, y = a[:, :, None], b
    expected = {
        "paths": (x + y).min(1),
        "viterbi": (x + y).max(1),
        "bottleneck": np.minimum(x, y).max(1),
        "reachable": (a > 0) @ (b > 0),
        "chebyshev": cdist(a, b.T, "chebyshev"),
        "hamming": 20 * cdist(a, b.T, "hamming"),
        "minkowski": cdist(a, b.T, "minkowski", p=3),
    }
    assert_close({name: made[name] for name in expected}, expected)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def results_and_routes(monkeypatch, snippet, wanted, arrays, **others):
    """A snippet's results, and for each product whether an H100 would run our kernel.

    Without a GPU the results are XLA's, since the emulator would compile a kernel for each line.
    """

    def program(arrays):
        made = run(snippet, jax=jax, jnp=jnp, jc=jc, **arrays, **others)
        return {name: made[name] for name in wanted}

    monkeypatch.delitem(BACKENDS, "cpu", raising=False)
    results = jax.jit(program)(arrays)
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
    return results, [
        ": kernel jc_" in line for line in str(jc.explain(program, arrays)).split("\n")
    ]


def test_the_readme(monkeypatch, capsys):
    (snippet,) = snippets("README")
    shapes = {"x": (12, 128), "w": (128, 16), "bias": (16,), "experts": (2, 128, 16)}
    arrays = {name: integers(*shape, dtype="bfloat16") for name, shape in shapes.items()}
    x, w, bias, experts = map(exact, arrays.values())
    rounded = jax.jit(lambda w: jc.quantize(w, jnp.int4, (128, 1)).dequantize())(arrays["w"])
    expected = {
        "y": x @ w,
        "h": gelu(x @ w + bias),
        "e": np.vstack([x[:5] @ experts[0], x[5:] @ experts[1]]),
        "q": x @ exact(rounded),
        "d": (x[:, :, None] + w).min(1),
    }
    params = jax.eval_shape(nn.Dense(512).init, jax.random.key(0), arrays["x"])
    others = {"flax": flax, "params": params, "group_sizes": np.int32([5, 7])}
    results, routes = results_and_routes(monkeypatch, snippet, expected, arrays, **others)
    for name, wanted in expected.items():
        np.testing.assert_allclose(exact(results[name]), wanted, rtol=2**-7, atol=1e-2)
    assert routes == [True] * 5
    assert "f32[12,128] x f32[128,512] -> f32[12,512]: kernel jc_" in capsys.readouterr().out


def test_the_epilogues(monkeypatch):
    first, chained = snippets("epilogues")
    shapes = {"w": (8, 8), "w_gate": (8, 16), "w_up": (8, 16), "w_down": (16, 8)}
    shapes |= {"x": (12, 8), "residual": (12, 8), "gate": (8,), "bias": (8,)}
    arrays = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    w, w_gate, w_up, w_down, x, residual, gate, bias = map(exact, arrays.values())
    h = (x @ w_gate) / (1 + np.exp(-x @ w_gate)) * (x @ w_up)
    for snippet, y in ((first, residual + gate * gelu(x @ w + bias)), (chained, h @ w_down)):
        with monkeypatch.context() as patch:
            results, routes = results_and_routes(
                patch, snippet, "hy", arrays, swiglu=lambda g, u: jax.nn.silu(g) * u
            )
        assert_close(results, {"h": h, "y": y})
        assert routes == [True, True]


def test_explain_prints_what_the_troubleshooting_shows(monkeypatch, capsys):
    (snippet,), (shown,) = snippets("troubleshooting"), blocks("troubleshooting", "text")
    for arch in ("sm_90a", "sm_86"):
        monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
        run(snippet)
    assert re.fullmatch(re.escape(shown).replace("…", ".*"), capsys.readouterr().out)
