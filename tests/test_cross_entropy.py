"""`linear_cross_entropy` agrees with Optax, in chunks of any size."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.accelerated import assert_as_accurate, like, rows
from tests.meshes import AUTO, EXPLICIT, gathered, make_mesh, put
from tests.support import ON_GPU, assert_close, assert_same, normal, only_plans, tensor_cores

pytestmark = pytest.mark.usefixtures("highest_precision")
CLASSES = 264


def inputs(dtype="float32", tokens=(2, 26)):
    labels = np.random.default_rng(0).integers(-CLASSES, CLASSES, tokens, "int32")
    x, w, bias = (normal(*x, dtype=dtype) for x in ((*tokens, 16), (16, CLASSES), (CLASSES,)))
    return x, w / 2, bias, abs(normal(*tokens)), jnp.asarray(labels)


def expected(x, w, labels, *, weights, bias, reduction="mean", **options):
    logits = jax.lax.optimization_barrier(x @ w + bias).astype("float32")
    if cap := options.get("softcap"):
        logits = cap * jnp.tanh(logits / cap)
    targets = optax.smooth_labels(
        jax.nn.one_hot(labels % CLASSES, CLASSES), options.get("label_smoothing", 0)
    )
    losses = optax.softmax_cross_entropy(logits, targets)
    losses = weights * (losses + options.get("z_loss", 0) * jax.nn.logsumexp(logits, -1) ** 2)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def with_gradients(fn, **options):
    def total(x, w, bias, weights, labels):
        loss = fn(x, w, labels, weights=weights, bias=bias, **options)
        return 3 * loss.sum(), loss

    return jax.grad(total, (0, 1, 2, 3), has_aux=True)


@pytest.fixture(params=[2**30, 15_000, 9_000], ids=["whole", "padded chunks", "small chunks"])
def chunks(request, monkeypatch):
    monkeypatch.setattr("jax_cutlass._src.api.chunked_loss._CHUNK_BYTES", request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


OPTIONS = {
    "mean": {},
    "sum with a z-loss": {"reduction": "sum", "z_loss": 0.01},
    "none": {"reduction": "none"},
    "capped and smoothed": {"softcap": 3.0, "label_smoothing": 0.1},
}


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_values_and_gradients(options):
    ours = with_gradients(jc.linear_cross_entropy, implementation="cuda", **options)
    theirs = with_gradients(expected, **options)
    assert_close(jax.jit(ours)(*inputs()), jax.jit(theirs)(*inputs()))


@pytest.mark.tensor_cores
@pytest.mark.usefixtures("chunks", "eager_to_reduce")
def test_bfloat16_is_as_accurate():
    ours, args = with_gradients(jc.linear_cross_entropy), inputs("bfloat16")
    with only_plans(tensor_cores()):
        assert any("relaxed_exp" in row.fused for row in rows(ours, *args))
        assert_as_accurate(with_gradients(expected), *args, ours=ours)


def test_forward_mode_second_derivatives_and_vmap():
    x, w, bias, weights, labels = inputs()

    def transformed(fn):
        def loss(x, w):
            return fn(x, w, labels, weights=weights, bias=bias)

        gradient = jax.grad(loss, 1)
        return (
            jax.jvp(loss, (x, w), (x, w)),
            jax.jvp(gradient, (x, w), (x, w)),
            jax.vmap(gradient, (0, None))(jnp.stack([x, -x]), w),
        )

    assert_close(transformed(jc.linear_cross_entropy), transformed(expected))


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_token_of_weight_zero_contributes_nothing(reduction):
    x, w, bias, weights, labels = inputs()
    weights = weights.at[0, :3].set(0)
    spoiled = x.at[0, 0].set(jnp.nan).at[0, 1].set(jnp.inf), labels.at[0, 2].set(-100_000)
    fn = jax.jit(with_gradients(jc.linear_cross_entropy, reduction=reduction))
    actual = fn(spoiled[0], w, bias, weights, spoiled[1])
    (*others, of_weights), loss = fn(x, w, bias, weights, labels)
    assert_same((actual[0][:3], actual[1]), (tuple(others), loss))
    assert_same(actual[0][3].ravel()[3:], of_weights.ravel()[3:])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))
    assert jc.linear_cross_entropy(spoiled[0], w, labels, weights=0) == 0


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_weight_of_zero_has_its_derivatives(reduction):
    x, w, bias, weights, labels = inputs()

    def derivatives(fn, weights):
        def loss(w, weights):
            return fn(x, w, labels, weights=weights, bias=bias, reduction=reduction).sum()

        mixed = jax.grad(lambda weights: (jax.grad(loss)(w, weights) * w).sum())(weights)
        return jax.grad(loss, 1)(w, weights), mixed

    both = (jc.linear_cross_entropy, expected)
    assert_close(*(jax.jit(derivatives, static_argnums=0)(fn, 0 * weights) for fn in both))


def test_a_masked_class_gives_no_nan_under_vmap():
    x, w, bias, _, labels = inputs()
    bias, labels = bias.at[-8:].set(-jnp.inf), abs(labels[0]) % 200

    def plain(x):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w + bias, labels).mean()

    ours = jax.vmap(lambda x: jc.linear_cross_entropy(x, w, labels, bias=bias))
    assert_close(jax.jit(ours)(x), jax.vmap(plain)(x))


def test_strict_promotion():
    args = inputs("bfloat16")
    usual = jax.jit(with_gradients(jc.linear_cross_entropy))(*args)
    with jax.numpy_dtype_promotion("strict"):
        assert_same(jax.jit(with_gradients(jc.linear_cross_entropy))(*args), usual)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16"])
def test_a_label_out_of_range_gives_what_optax_gives(dtype):
    x, w, *_ = inputs(tokens=(6,))
    labels = np.array([0, CLASSES - 1, CLASSES, 30000, -1, -CLASSES - 1]).astype(dtype)
    actual = jc.linear_cross_entropy(x, w, labels, reduction="none", implementation="cuda")
    wide = np.clip(labels.astype("int64"), -(2**30), 2**30)
    theirs = optax.softmax_cross_entropy_with_integer_labels(x @ w, wide)
    np.testing.assert_allclose(actual, theirs, rtol=1e-5)
    assert np.isnan(actual[2])


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)], ids=str)
def test_one_token_or_none(tokens):
    x, w, labels = jnp.zeros((*tokens, 4)), jnp.ones((4, 8)), jnp.zeros(tokens, int)
    loss, gradient = jax.value_and_grad(jc.linear_cross_entropy, 1)(x, w, labels)
    np.testing.assert_allclose(loss, 0 if tokens else np.log(8), rtol=1e-6)
    assert not gradient.any()


LARGE = like(65536, 2304), like(256000, 2304), like(65536, dtype="int32")


def tied(x, table, labels):
    return jc.linear_cross_entropy(x, table.T, labels)


@pytest.mark.tensor_cores
@pytest.mark.parametrize(("argnums", "products"), [((), 1), ((0,), 2), ((0, 1), 3)], ids=str)
def test_it_makes_only_the_products_that_it_needs(argnums, products):
    found = rows(jax.value_and_grad(tied, argnums) if argnums else tied, *LARGE)
    flops = sum(row.flops * row.runs for row in found)
    assert flops == pytest.approx(products * 2 * 65536 * 256000 * 2304, rel=1e-3)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_its_memory_does_not_grow_with_the_logits(softcap):
    def loss(x, table, labels):
        return jc.linear_cross_entropy(
            x, table.T, labels, softcap=softcap, implementation=None if ON_GPU else "xla"
        )

    def temporaries(tokens):
        args = like(tokens, 2304), LARGE[1], like(tokens, dtype="int32")
        step = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args)
        return step.compile().memory_analysis().temp_size_in_bytes

    large = temporaries(65536)
    assert large < temporaries(16384) + 16 * 65536 * 2304
    assert large < 6e9 or not ON_GPU  # On a CPU, XLA keeps float32 copies.


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize(
    "axes", [("x", None), (None, "y"), ("x", "y")], ids=["tokens", "classes", "both"]
)
def test_it_gathers_no_logits(kind, axes):
    mesh, (rows, columns), arrays = make_mesh((2, 2), kind), axes, inputs(tokens=(4, 32))
    specs = (rows,), (None, columns), (columns,), (rows,), (rows,)
    args = [put(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        ours = (
            jax.jit(with_gradients(jc.linear_cross_entropy, implementation="cuda"))
            .lower(*args)
            .compile()
        )
    assert_close(gathered(ours(*args)), jax.jit(with_gradients(expected))(*arrays))
    assert not re.search(r" (all-gather|all-to-all)\(", ours.as_text())


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("each", [True, False], ids=["weights", "one weight"])
def test_in_a_shard_map(each):
    def sharded(x, w, labels, weights, bias):
        def total(x, w, labels, weights, bias):
            options = {"weights": weights, "bias": bias, "reduction": "sum"}
            return jax.lax.psum(jc.linear_cross_entropy(x, w, labels, **options), "x")

        specs = {"in_specs": (P("x"), P(), P("x"), P("x") if each else P(), P()), "out_specs": P()}
        return jax.shard_map(total, mesh=make_mesh((2,)), **specs)(x, w, labels, weights, bias)

    x, w, bias, weights, labels = inputs()
    args = x, w, bias, weights if each else weights[0, 0], labels
    theirs = with_gradients(expected, reduction="sum")
    assert_close(jax.jit(with_gradients(sharded))(*args), jax.jit(theirs)(*args))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": jnp.zeros(3)}, TypeError, "labels must be integers"),
        ({"labels": jnp.zeros(4, int)}, ValueError, r"labels need the shape \(3,\)"),
        ({"w": jnp.ones((8, 4))}, ValueError, r"not \(3, 4\) and \(8, 4\)"),
        ({"x": jnp.ones((3, 4), int)}, TypeError, "x must have a floating-point dtype"),
        ({"bias": jnp.ones(4)}, ValueError, r"bias needs the shape \(8,\)"),
        ({"weights": jnp.ones((3, 1))}, ValueError, "weights must broadcast"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"label_smoothing": 2.0}, ValueError, "between 0 and 1"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"x": jnp.ones((3, 4)), "w": jnp.ones((4, 8)), "labels": jnp.zeros(3, int)}
    with pytest.raises(error, match=message):
        jc.linear_cross_entropy(**arguments | change)
