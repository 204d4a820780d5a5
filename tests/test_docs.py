"""The Python snippets of the docs. Those for models run on ones written without jax_cutlass."""

import operator
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from scipy.spatial.distance import cdist

import jax_cutlass as jc
from tests.accelerated import assert_as_accurate, rows
from tests.pages import blocks, snippets
from tests.quantized import dense
from tests.support import assert_close, exact, integers, kernel_calls, normal

# A new snippet fails this line until it has a name, and a test.
STEP, LIBRARIES, REPORT, LAYERS, SHARDED = snippets("models")

TARGET = "jax_cutlass_launch_v1"  # The custom call that docs/formats.md names.
X = normal(12, 8)


pytestmark = pytest.mark.usefixtures("highest_precision")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def run(snippet, **names):
    """Returns the names that a snippet defines. It gets the imports of the README's example."""
    names = {"__name__": __name__, "jax": jax, "jnp": jnp, "jc": jc, **names}
    exec(snippet, names)
    return names


def kernels(report):
    """Returns the names of our kernels in a report of `explain`."""
    return re.findall(r"\bjc_\w+", str(report))


def test_a_training_step(capsys):
    model, optimizer = nn.Sequential([nn.Dense(16), nn.gelu, nn.Dense(8)]), optax.sgd(0.1)

    def train_step(params, state, x):
        loss, gradients = jax.value_and_grad(lambda p: (model.apply(p, x) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params = model.init(jax.random.key(0), X)
    state = optimizer.init(params)
    expected = train_step(params, state, X)
    made = run(STEP + REPORT, train_step=train_step, params=params, state=state, batch=X)
    assert_close([made[name] for name in ("params", "state", "loss")], list(expected))
    assert len(made["report"].rows) == len(made["left_to_xla"]) + len(kernels(made["report"])) == 5
    assert capsys.readouterr().out.split()[:5] == blocks("models", "text")[0].split()[:5]


def test_the_libraries_own_jits(nnx):
    def nnx_train_step(layer):
        layer.kernel[...] += X.T @ layer(X)

    def equinox_train_step(model):
        return jax.vmap(model)(X)

    steps = {fn.__name__: fn for fn in (nnx_train_step, equinox_train_step)}
    made, layer = run(LIBRARIES, nnx=nnx, eqx=eqx, **steps), nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    expected = layer.kernel[...] + X.T @ layer(X)
    made["nnx_step"](layer)
    assert_close(layer.kernel[...], expected)
    model = eqx.nn.MLP(8, 8, 8, depth=1, key=jax.random.key(0))
    assert_close(made["equinox_step"](model), equinox_train_step(model))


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
    names = run(LAYERS + SHARDED, x=X)
    mlp = names["mlp"]
    specs = [layer.kernel[...].sharding.spec for layer in (mlp.gate, mlp.up, mlp.down)]
    assert specs == [P(None, "model"), P(None, "model"), P("model", None)]
    assert_close(names["y"], swiglu(mlp, X))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_the_sharded_layers(capsys):
    (snippet,) = snippets("sharding")
    up, down = normal(8, 16), normal(16, 8)
    assert_close(run(snippet, x=X, up=up, down=down)["y"], jax.nn.relu(X @ up) @ down)
    report = capsys.readouterr().out
    assert "f32[6,4]" in report  # One device's shard of the hidden layer.
    assert len(kernels(report)) == 2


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
    expert, bias = jnp.repeat(jnp.arange(4), sizes), normal(4, 8)
    names = {"x": X, "w": gate, "sizes": sizes}

    def product(x, w):
        return jnp.einsum("mk,mkn->mn", x, w[expert])

    assert_close(run(plain, **names)["y"], product(X, gate))
    assert_close(run(parallel, **names)["y"], product(X, gate))
    arrays = {"w_gate": gate, "w_up": up, "w_down": down, "bias": bias}
    hidden = jax.nn.silu(product(X, gate)) * product(X, up)
    wanted = product(hidden, down) + bias[expert]
    assert_close(run(fused, **names, **arrays, expert_of_row=expert)["y"], wanted)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_expert_layers():
    plain, clamped, _, parallel = snippets("experts")
    names = {name: normal(4, 8, 8, seed=i) for i, name in enumerate(("gate", "up", "down"))}
    names |= {f"{name}_bias": normal(4, 8, seed=i) for i, name in enumerate(names)}
    names = run(plain, x=X, router=normal(8, 4), **names)
    shares = jnp.einsum("tk,tke->te", names["weights"], jax.nn.one_hot(names["ids"], 4))
    gate, up = (jnp.einsum("td,edh->teh", X, names[name]) for name in ("gate", "up"))

    def mixed(hidden, bias=0):
        return jnp.einsum(
            "te,ted->td", shares, jnp.einsum("teh,ehd->ted", hidden, names["down"]) + bias
        )

    assert_close(names["y"], mixed(jax.nn.silu(gate) * up))
    assert_close(run(parallel, **names)["y"], mixed(jax.nn.silu(up)))
    made = run(clamped, **names)
    hidden = made["clamped_swiglu"](gate + names["gate_bias"], up + names["up_bias"])
    assert_close(made["y"], mixed(hidden, names["down_bias"]))


def test_the_expert_layer_in_flax():
    pytest.importorskip("jax_cutlass.flax", exc_type=ImportError)
    made = run(snippets("experts")[2], x=X)
    assert_close(made["y"], made["layer"](X))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_quantised_layers(tmp_path):
    whole, products, sharded, by_leaf, storing = snippets("quantized")
    model, tokens = nn.Sequential([nn.Embed(40, 128), nn.Dense(8)]), np.arange(3)
    made = run(whole, model=model, tokens=tokens, params=model.init(jax.random.key(0), tokens))
    assert_close(made["logits"], model.apply(dense(made["quantized"]), tokens))
    x, w, bias = (normal(*shape).astype(jnp.bfloat16) for shape in [(4, 256), (256, 32), (32,)])
    with jax.default_matmul_precision(None):
        names = run(products, x=x, w=w, bias=bias)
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
    expected = {
        "paths": (a[:, :, None] + b).min(1),
        "reachable": (a > 0) @ (b > 0),
        "minkowski": cdist(a, b.T, "minkowski", p=3),
    }
    assert_close({name: made[name] for name in expected}, expected)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def test_the_readme(monkeypatch, capsys):
    program, calls = snippets("README")
    with jax.default_matmul_precision(None):
        made = run(
            program.replace("4096", "16").replace("768", "128").replace("3072", "64") + calls
        )
        assert "bf16[16,128] x bf16[128,64]" in capsys.readouterr().out
        assert_as_accurate(made["train_step"], made["params"], made["x"], ours=made["step"])
        x, w, bias = (exact(made[name]) for name in ("x", "up", "bias"))
        rounded = exact(jc.quantize(made["up"], jnp.int4, (128, 1)).dequantize())
        for name, wanted in {"y": x @ w, "h": gelu(x @ w + bias), "q": x @ rounded}.items():
            np.testing.assert_allclose(exact(made[name]), wanted, rtol=2**-7, atol=1e-3)

        monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
        assert any(row.fused for row in rows(lambda: run(program)["params"]))
        on_hopper = jc.explain(lambda: operator.itemgetter("y", "h", "q")(run(calls, **made)))
        assert len(kernels(on_hopper)) == 3


def test_the_epilogues():
    first, chained = snippets("epilogues")
    shapes = {"w": (8, 8), "w_gate": (8, 16), "w_up": (8, 16), "w_down": (16, 8)}
    shapes |= {"x": (12, 8), "residual": (12, 8), "gate": (8,), "bias": (8,)}
    arrays = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    w, w_gate, w_up, w_down, x, residual, gate, bias = map(exact, arrays.values())
    h = (x @ w_gate) / (1 + np.exp(-x @ w_gate)) * (x @ w_up)
    for snippet, y in ((first, residual + gate * gelu(x @ w + bias)), (chained, h @ w_down)):

        def program(arrays, snippet=snippet):
            made = run(snippet, swiglu=lambda g, u: jax.nn.silu(g) * u, **arrays)
            return made["h"], made["y"]

        assert_close(jax.jit(program)(arrays), (h, y))
        assert kernel_calls(program, arrays) == 2


@pytest.mark.parametrize(("arch", "count"), [("sm_90a", 1), ("sm_86", 0)])
def test_explain_needs_no_gpu(monkeypatch, capsys, arch, count):
    (snippet,) = snippets("troubleshooting")
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    run(snippet)
    report = capsys.readouterr().out
    assert "bf16[8192,3072]" in report
    assert len(kernels(report)) == count


def test_reductions():
    reducing, loss = snippets("reductions")
    x, centres, norms = integers(12, 8), integers(2600, 8, seed=1), integers(2600)
    made, z = run(reducing, x=x, centres=centres, norms=norms), exact(x) @ exact(centres).T
    np.testing.assert_array_equal(made["nearest"], (exact(norms) - 2 * z).argmin(1))
    np.testing.assert_array_equal(made["indices"], np.argsort(-z, stable=True)[:, :5])
    np.testing.assert_array_equal(made["y"], z + exact(norms))
    np.testing.assert_array_equal(made["squares"], (z * z).sum(1))

    labels = jnp.arange(12)
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ centres.T, labels)
    assert_close(run(loss, hidden=x, table=centres, labels=labels)["loss"], losses[1:].mean())
