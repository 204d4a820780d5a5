"""`accelerate` fuses what it understands, and leaves every other part of a program as it is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies, lax
from jax.custom_derivatives import linear_call
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata

import jax_cutlass as jc
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.handler import TARGET
from tests.accelerated import assert_as_accurate, forced, like, rows
from tests.support import assert_close, assert_same, exact, integers, narrow, normal

pytestmark = pytest.mark.tensor_cores

X, W, V, BIAS = narrow(2, 12, 16), narrow(16, 24) / 8, narrow(24, 16) / 8, narrow(24) / 4
LARGE = like(8, 1024, 768), like(768, 3072), like(3072, 768), like(3072)


def mlp(x, w, v, bias, activation=jax.nn.gelu):
    return x + activation(x @ w + bias) @ v


def with_gradients(fn):
    def step(*args):
        result, pull_back = jax.vjp(fn, *args)
        return result, pull_back(
            jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype)
        )

    return step


def lowered(fn, *args):
    return jax.jit(fn).lower(*args).as_text()


@pytest.mark.parametrize(
    "activation",
    [jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False), jax.nn.relu, jax.nn.silu],
    ids=["gelu", "exact gelu", "relu", "silu"],
)
def test_an_activation_and_its_derivative_are_fused(activation):
    step = with_gradients(functools.partial(mlp, activation=activation))
    assert_as_accurate(step, X, W, V, BIAS)
    found = rows(jc.accelerate(step), *LARGE)
    up, down = (row for row in found if not row.product.startswith("backward"))
    # It writes the activation and its argument, but a ReLU's derivative needs only the former.
    assert ("writes 2 arrays" in up.outcome) == (activation is not jax.nn.relu)
    assert up.fused
    assert "add" in down.fused
    (derivative,) = (row for row in found[1:] if row.product.endswith("[8,1024,3072]"))
    assert derivative.fused
    assert "writes" not in derivative.outcome


def swiglu(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def split_swiglu(x, w, down):
    gate, up = jnp.split(x @ w, 2, -1)
    return (jax.nn.silu(gate) * up) @ down


def interleaved_swiglu(x, w, down):
    both = x @ w
    return (jax.nn.silu(both[..., ::2]) * both[..., 1::2]) @ down


@pytest.mark.parametrize("layer", [swiglu, split_swiglu, interleaved_swiglu])
def test_gate_and_up_share_a_kernel(layer):
    def arguments(make, rows, width):
        weights = [make(width, 2 * width)] * 2 if layer is swiglu else [make(width, 4 * width)]
        return make(rows, width), *weights, make(2 * width, width)

    assert_as_accurate(with_gradients(layer), *arguments(lambda *shape: narrow(*shape) / 4, 72, 16))
    first, _ = rows(jc.accelerate(layer), *arguments(like, 8192, 1024))
    assert "x (bf16[1024,2048], bf16[1024,2048])" in first.product
    assert "mul" in first.fused


@pytest.mark.parametrize("gated", [False, True], ids=["gelu", "swiglu"])
def test_a_checkpoints_activation_is_recomputed_beside_its_derivative(gated):
    @functools.partial(jax.checkpoint, policy=checkpoint_policies.dots_saveable)
    def layer(x, up, gate, down):
        return swiglu(x, gate, up, down) if gated else jax.nn.gelu(x @ up) @ down

    def arguments(make, rows, width):
        return make(rows, width), *[make(width, 4 * width)] * 2, make(4 * width, width)

    step = with_gradients(layer)
    assert_as_accurate(step, *arguments(lambda *shape: narrow(*shape) / 4, 72, 16))
    found = rows(jc.accelerate(step), *arguments(like, 8192, 1024))
    (derivative,) = (x for x in found[1:] if x.product.endswith("[8192,4096]") and "sub" in x.fused)
    assert f"writes {2 + gated} arrays" in derivative.outcome


def test_a_broadcast_may_also_transpose():
    def program(x, w, other):
        return jax.lax.broadcast_in_dim(x @ w, other.shape, (2, 1)) + other

    args = narrow(32, 8), narrow(8, 64), narrow(1, 64, 32)
    assert_as_accurate(program, *args)


def test_siblings_that_meet_transposed_do_not_share_a_kernel():
    def program(x, w, v):
        return ((a := x @ w).T + x @ v) * a

    args = integers(16, 8, limit=1), integers(8, 16, limit=1), integers(8, 16, limit=1, seed=1)
    assert_same(forced(program)(*args), program(*args))


@pytest.mark.parametrize(
    "split",
    [
        lambda y: jnp.split(y, 3, -1),
        lambda y: [y[..., : y.shape[-1] // 3], y[..., y.shape[-1] // 3 :]],
        lambda y: jnp.unstack(y.reshape(*y.shape[:2], 3, 2, -1), axis=2),
        lambda y: jnp.unstack(y.reshape(*y.shape[:2], 2, 3, -1), axis=3),
        lambda y: list(y.reshape(*y.shape[:2], 3, -1).transpose(2, 0, 1, 3)),
    ],
)
def test_each_slice_of_a_result_is_written_to_its_own_array(split):
    def project(x, w, bias):
        return split(x @ w + bias)

    x, w, bias = narrow(2, 40, 8), narrow(8, 48), narrow(48)
    assert_same(forced(project)(x, w, bias), project(x, w, bias))
    found = rows(jc.accelerate(project), like(8, 1024, 768), like(768, 2304), like(2304))
    assert len(found) == len(project(x, w, bias))
    assert all("add" in row.fused for row in found)


def test_slices_that_overlap_or_are_smaller_than_the_weights_stay():
    def overlapping(x, w):
        return (y := x @ w)[:, :2000], y[:, 1000:]

    assert len(rows(jc.accelerate(overlapping), like(8192, 768), like(768, 3072))) == 1
    halves = jc.accelerate(lambda x, w: jnp.split(x @ w, 2, -1))
    assert len(rows(halves, like(16, 768), like(768, 3072))) == 1


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: jnp.abs(jax.vmap(lambda row: w.T @ row + b)(x[0])),
        lambda x, w, b: jnp.abs((x @ w).reshape(-1, 3, 8) + b.reshape(3, 8)),
        lambda x, w, b: jnp.abs((x @ w + b).reshape(2, 12, 3, 8).transpose(0, 2, 1, 3)),
        lambda x, w, b: jnp.abs(jnp.einsum("bsd,dn->nbs", x, w)) * b[:, None, None],
        lambda x, w, b: (x @ w).reshape(24, 24) + lax.broadcasted_iota(x.dtype, (24, 24), 0),
        lambda x, w, b: (y := (x @ w).reshape(24, 24)) + y.T,
        lambda x, w, b: (x @ w).reshape(2, 8, 36) * 2,
        lambda x, w, b: lax.reduce_precision(x @ w + 0.37, 8, 3) + b,
        lambda x, w, b: ((x @ w) * 0.37).astype("int8").astype(x.dtype) + b,
        lambda x, w, b: ((x @ w) * 3).astype("float8_e4m3fn").astype(x.dtype) + b,
    ],
)
def test_views_and_roundings_keep_their_values(layer):
    x, w, bias = narrow(2, 12, 16), narrow(16, 24, seed=1), narrow(24)
    x, w = jnp.sign(x), jnp.sign(w)  # Now no sum is rounded.
    assert_same(forced(layer)(x, w, bias), jax.jit(layer)(x, w, bias))


@pytest.mark.hopper
def test_a_dropout_mask_and_a_sum_of_cotangents_are_fused():
    def layer(x, w, v, key):
        kept = jax.random.bernoulli(key, 0.5, (*x.shape[:-1], w.shape[1]))
        return jnp.where(kept, jnp.tanh(x @ w) / 0.5, 0) + jnp.sin(x @ v.T)

    step = with_gradients(lambda *args: layer(*args, jax.random.key(0)))
    assert_as_accurate(step, X, W, V)
    found = rows(jc.accelerate(step, implementation="cuda"), *LARGE[:3])
    assert "select" in found[0].fused
    assert any(row.fused == ("convert", "add") for row in found[2:])


@pytest.mark.hopper
def test_the_products_that_read_one_concatenation_share_it():
    step = with_gradients(lambda x, w: jnp.sin(jnp.stack(jnp.split(x @ w, 3, -1))))
    backward = rows(jc.accelerate(step), like(8, 1024, 768), like(768, 2304))[-2:]
    assert all(row.product.startswith("backward") and row.kernel for row in backward)


PICKS = {
    "along rows": lambda z, i: jnp.take_along_axis(z, i[..., None], -1),
    "clipped": lambda z, i: jnp.take_along_axis(z, i[..., None], -1, mode="clip"),
    "along columns": lambda z, i: jnp.take_along_axis(z.mT, i[:, None], 1),
    "mapped twice": jax.vmap(jax.vmap(lambda row, i: row[i]), (1, 1)),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8", "uint32"])
def test_the_gradient_of_a_pick_from_each_row_needs_no_scatter(pick, dtype):
    labels = np.resize([0, 5, 23, 24, 100, -1, -24, -25], (2, 12)).astype(dtype)
    step = jax.grad(lambda x, w, labels: pick(x @ w, labels).sum(), (0, 1))
    x, w = jnp.sign(X), jnp.sign(W)
    assert_same(forced(step)(x, w, labels), step(x, w, labels))
    assert "stablehlo.scatter" in lowered(step, x, w, labels)
    assert "stablehlo.scatter" not in lowered(forced(step), x, w, labels)


def test_picks_that_may_meet_keep_their_scatter():
    step = jax.grad(lambda x, w, labels: jnp.take_along_axis(x @ w, labels, -1).sum())
    x, w, labels = jnp.sign(X), jnp.sign(W), jnp.ones((2, 12, 2), "int32")
    assert_same(forced(step)(x, w, labels), step(x, w, labels))


def scanned(x, w, v, bias):
    layers = jax.tree.map(lambda a: jnp.stack([a, -a]), (w, v, bias))
    return lax.scan(lambda x, layer: (mlp(x, *layer), None), x, layers)[0]


@jax.custom_vjp
def doubled_gradient(x, w, v, bias):
    return mlp(x, w, v, bias)


doubled_gradient.defvjp(lambda *args: jax.vjp(mlp, *args), lambda pull_back, g: pull_back(2 * g))
WRAPPED = {
    "jit": jax.jit(mlp),
    "scan": scanned,
    "cond": lambda *args: lax.cond(args[3][0] < 9, mlp, lambda x, *_: x, *args),
    "checkpoint": jax.checkpoint(mlp),
    "custom_vjp": doubled_gradient,
    "vmap": jax.vmap(mlp, (0, None, None, None)),
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("inside", [False, True], ids=["around grad", "inside grad"])
def test_products_are_found_anywhere(name, inside):
    def place(accelerate):
        fn = WRAPPED[name]
        return with_gradients(accelerate(fn)) if inside else accelerate(with_gradients(fn))

    assert_as_accurate(place(lambda fn: fn), X, W, V, BIAS, ours=place(forced))
    assert "stablehlo.dot_general" not in lowered(place(forced), X, W, V, BIAS)
    assert any("relaxed_tanh" in row.fused for row in rows(jc.accelerate(WRAPPED[name]), *LARGE))


def test_a_while_loop_and_a_vmap_around_it():
    def repeated(x, w):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, abs(c[1] @ w)), (0, x))[1]

    x, w = jnp.sign(narrow(3, 8, 8)), jnp.eye(8, k=1, dtype="bfloat16") * 2
    assert_same(jax.vmap(forced(repeated), (0, None))(x, w), repeated(x, w))
    assert [row.runs for row in rows(forced(repeated), x, w)] == [None]


@pytest.mark.usefixtures("highest_precision")
@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: jax.scipy.sparse.linalg.cg(lambda x: a @ x + 9 * x, b)[0],
        jax.custom_batching.sequential_vmap(lambda a, b: abs(a @ b)),
        functools.partial(linear_call, lambda a, b: a @ b, lambda a, c: a.T @ c),
    ],
    ids=["solve", "custom_vmap", "linear_call"],
)
def test_products_are_found_in_rarer_calls(fn):
    a, b = jnp.eye(8) + 0.5, normal(8, 8)
    assert_close(forced(fn)(a, b), fn(a, b))
    assert "stablehlo.dot_general" not in lowered(forced(fn), a, b)


def test_a_result_that_a_scan_stacks_has_a_copy_of_its_own():
    def layers(x, weights):
        return lax.scan(lambda x, w: (jnp.sort(y := abs(x @ w), 0), y), x, weights)

    x, weights = jnp.sign(narrow(8, 8)), jnp.sign(narrow(2, 8, 8))
    assert_same(forced(layers)(x, weights), layers(x, weights))
    (row,) = rows(jc.accelerate(layers), like(8192, 1024), like(5, 1024, 1024))
    assert (row.runs, "writes 2 arrays" in row.outcome) == (5, True)


@pytest.mark.parametrize("policy", ["dots_saveable", "nothing_saveable"])
def test_jaxs_checkpoint_policies_keep_their_meaning(policy):
    def step(accelerate):
        block = accelerate(lambda *args: jnp.sin(mlp(*args)))
        return with_gradients(jax.checkpoint(block, policy=getattr(checkpoint_policies, policy)))

    ours, theirs = (rows(step(wrap), *LARGE) for wrap in (jc.accelerate, lambda fn: fn))
    assert len(ours) == len(theirs) == (6 if policy == "dots_saveable" else 8)
    barriers = [lowered(step(x), X, W, V, BIAS).count("barrier") for x in (forced, lambda fn: fn)]
    assert barriers[0] == barriers[1] > 0


def test_ragged_products_and_their_gradients():
    sizes = jnp.array([5, 0, 30, 2], "int32")

    def experts(x, gate, up, down):
        dot = functools.partial(lax.ragged_dot, group_sizes=sizes)
        return dot(jax.nn.silu(dot(x, gate)) * dot(x, up), down)

    args = [narrow(40, 16), *(narrow(4, 16, 16, seed=seed) / 8 for seed in range(3))]
    assert_as_accurate(with_gradients(experts), *args)
    found = rows(jc.accelerate(with_gradients(experts)), like(8192, 512), *[like(4, 512, 512)] * 3)
    assert all("ragged" in row.kernel for row in found)
    assert sum(row.flops for row in found) == 9 * 2 * 8192 * 512 * 512


def test_side_effects_and_references_keep_their_order():
    calls = []

    def note(value):
        return io_callback(lambda x: calls.append(float(x)) or x, value, value, ordered=True)

    def program(x, w):
        total = jax.new_ref(jnp.zeros((), "float32"))
        y = x @ w
        total[...] += note(y[0, 0])
        return y + note(total[...] + 1), note(y[1, 1])

    x, w = integers(4, 4), integers(4, 4, seed=1)
    assert_same(forced(program)(x, w)[0], x @ w + (x @ w)[0, 0] + 1)
    jax.effects_barrier()
    assert calls == [(y := exact(x @ w))[0, 0], y[0, 0] + 1, y[1, 1]]


def annotated(x, w):
    with set_xla_metadata(mine="1"):
        return jax.nn.gelu(x @ w)


@pytest.mark.parametrize(
    ("fn", "args", "reason"),
    [
        (jnp.matmul, LARGE[:2], "sees no gain"),
        (annotated, LARGE[:2], "says where or how"),
        (lambda x, w: jax.nn.gelu(x @ w), (like(16, 768), like(768, 3072)), "no gain"),
        (
            lambda x, w, g: w - x.T @ g,
            (like(1024, 4096), like(4096, 4096), like(1024, 4096)),
            "no gain",
        ),
        (
            lambda x, w: abs(x @ w.astype(x.dtype)),
            (like(8, 4096), like(4096, 4096, dtype="int8")),
            "no gain",
        ),
        (
            lambda x, w, g: w - jnp.einsum("bsk,bsn->kn", x, g),
            (*LARGE[:2], like(8, 1024, 3072)),
            "no gain",
        ),
        (lambda x, w: abs(jnp.matmul(x, w, precision="BF16_BF16_F32_X3")), LARGE[:2], "algorithms"),
    ],
)
def test_what_gains_nothing_is_lowered_as_without_it(fn, args, reason):
    (row,) = rows(jc.accelerate(fn), *args)
    assert reason in row.reason
    assert lowered(jc.accelerate(fn), *args) == lowered(
        jc.accelerate(fn, implementation="xla"), *args
    ).replace("accelerate_xla", "accelerate")


def test_without_a_gpu_nothing_changes(monkeypatch):
    for platform in list(BACKENDS):
        monkeypatch.delitem(BACKENDS, platform)
    step = with_gradients(mlp)
    assert TARGET not in lowered(jc.accelerate(step), *LARGE)
    assert_same(jax.jit(jc.accelerate(step))(X, W, V, BIAS), jax.jit(step)(X, W, V, BIAS))
    with pytest.raises(ValueError, match="has no kernel for this product: the platform is"):
        forced(step)(X, W, V, BIAS)


def test_an_inner_call_keeps_its_own_options():
    inner = jc.accelerate(lambda x, w: abs(x @ w), implementation="xla")
    found = rows(forced(lambda x, w, v: inner(x, w) @ v), X, W, V)
    assert [row.kernel is None for row in found] == [True, False]


def test_batch_invariance():
    fn = jc.accelerate(mlp, batch_invariant=True)
    x, w, v = (normal(*shape, dtype="bfloat16") for shape in [(130, 136), (136, 24), (24, 136)])
    assert_same(fn(x[:1], w, v, BIAS), fn(x, w, v, BIAS)[:1])


def test_arguments_and_results_need_not_be_arrays():
    @jc.accelerate
    def repeated(x, count, *, then, label):
        """Its docstring."""
        return {"y": then(jnp.tile(x, count)), "label": label, "count": count, "then": then}

    for count, label in (2, "a"), (3, "a"), (3, {1}), (3, -0.0), (3, 0.0), (3, False):
        found = repeated(X, count, then=jnp.abs, label=label)
        assert_same(found.pop("y"), abs(jnp.tile(X, count)))
        assert repr(found) == repr({"count": count, "label": label, "then": jnp.abs})
    assert (repeated.__name__, repeated.__doc__) == ("repeated", "Its docstring.")


def test_numpys_scalars_may_be_static():
    def reshaped(x, w, rows, flag):
        return (x @ w).reshape(rows, -1) if flag else x

    program = jax.jit(jc.accelerate(reshaped), static_argnums=(2, 3))
    assert program(X, W, np.int64(4), np.True_).shape == (4, 144)
    assert len(rows(reshaped, X, W, np.int64(4), X.dtype)) == 1


def test_a_changed_argument_is_seen():
    class Settings:
        scale = 1

    settings, scaled = Settings(), jc.accelerate(lambda settings, x: settings.scale * x)
    for settings.scale in 1, 2:
        assert_same(scaled(settings, X), settings.scale * X)


def test_a_required_kernel_is_required_without_jit_too():
    with jax.disable_jit(), pytest.raises(ValueError, match="has no kernel"):
        forced(annotated)(X, W)


def test_types_and_donation_survive():
    def update(w, x, scale):
        return w + x.T @ x, scale * 2

    x, w = integers(8, 8), integers(8, 8, seed=1)
    ours, theirs = (jax.eval_shape(fn, w, x, 1.0) for fn in (forced(update), update))
    assert ours == theirs
    expected = np.asarray(w + x.T @ x)
    assert_same(jax.jit(forced(update), donate_argnums=0)(w, x, 1.0)[0], expected)
    assert w.is_deleted()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 3}, TypeError, "takes a function, not 3"),
        ({"fn": mlp, "implementation": "fast"}, ValueError, "implementation must be"),
        ({"fn": mlp, "batch_invariant": 1}, TypeError, "batch_invariant must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jc.accelerate(**arguments)


def test_the_table_stays_short_for_a_deep_model():
    def model(x, *weights):
        for layer in range(48):
            with jax.named_scope(f"block_{layer}"):
                x = mlp(x, *weights)
        return x

    report = jc.explain(jc.accelerate(model), *LARGE)
    header, up, down, total = str(report).splitlines()
    assert header.split() == ["flops", "runs", "where", "product", "outcome"]
    line = mlp.__code__.co_firstlineno + 1
    assert up.split()[:4] == ["50.0%", "48", f"test_accelerate.py:{line}", "block_*"]
    assert "fuses convert add" in down
    assert total == "Our kernels run 100.0% of the flops."
    assert (len(report.rows), report.rows[-1].layer) == (96, "block_47")
    assert report.rows[0].flops == 2 * 8192 * 768 * 3072


def test_a_result_that_is_also_read_transposed_is_not_copied():
    def orthogonalize(x):
        for _ in range(2):
            x = 1.5 * x - 0.5 * (x @ x.mT) @ x
        return x

    found = rows(forced(orthogonalize), like(2, 64, 256))
    assert len(found) == 4
    assert all(row.outcome.endswith("no copies") for row in found)
    assert_as_accurate(orthogonalize, narrow(2, 16, 24) / 16)


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        lambda z: jnp.where(z > 1, jnp.maximum(z, 1), -z),
        lambda z: jnp.where(z > 1, jnp.maximum(z, 2), -z),
        lambda z: jnp.where(z >= 1, jnp.maximum(z, 1), -z),
        lambda z: jnp.where(z > 1, 0, 1 + jnp.minimum(z, 1)),
    ],
)
def test_a_threshold_keeps_its_ties_and_nans(activation):
    x = integers(2, 12, 16, limit=1).astype(jnp.bfloat16)
    w, v = (integers(*shape, limit=1).astype(jnp.bfloat16) for shape in ((16, 24), (24, 16)))
    bias = jnp.array([0, 1, jnp.nan, -jnp.inf] * 6, jnp.bfloat16)

    def step(x, w, v, bias):
        hidden, pull_back = jax.vjp(lambda bias: activation(x @ w + bias), bias)
        return hidden, pull_back(jnp.sign(x @ v.T))

    assert_same(jax.jit(forced(step))(x, w, v, bias), jax.jit(step)(x, w, v, bias))


@pytest.mark.parametrize("activation", [jnp.sin, lambda z: jnp.maximum(z, 0)])
def test_what_xla_recomputes_in_its_products_is_not_kept(activation):
    found = rows(
        jc.accelerate(with_gradients(functools.partial(mlp, activation=activation))), *LARGE
    )
    assert not any("writes 2 arrays" in row.outcome for row in found)
    assert any(row.fused for row in found)


def test_a_kernel_writes_no_more_than_xla_keeps():
    """The derivative of `softplus` needs the very bits of both its operand and its result."""

    def gated(x, gate, up, down):
        return (jax.nn.softplus(x @ gate) * (x @ up)) @ down

    x, up, down, _ = LARGE
    found = rows(jc.accelerate(with_gradients(gated)), x, up, up, down)
    assert not any("writes 4 arrays" in row.outcome for row in found)
    assert "writes 4 arrays" in rows(forced(with_gradients(gated)), x, up, up, down)[0].outcome


@pytest.mark.hopper
def test_a_derivative_reads_the_sum_with_the_bias_that_xla_keeps():
    found = rows(jc.accelerate(with_gradients(functools.partial(mlp, activation=jnp.sin))), *LARGE)
    (derivative,) = (row for row in found if "cos" in row.fused)
    assert "add" not in derivative.fused


@pytest.mark.parametrize(("factor", "moves"), [(2, True), (-4, True), (3, False), (0.5, False)])
def test_a_power_of_two_moves_from_an_operand_to_the_epilogue(factor, moves):
    def layer(x, w, bias):
        return abs(bias - factor * x @ w)

    assert ("mul" in rows(forced(layer), X, W, BIAS)[0].fused) == moves
    assert_as_accurate(layer, X, W, BIAS)


def test_only_a_loop_without_the_forward_pass_drops_a_checkpoints_barrier():
    def scanned(x, w, v, bias):
        block = jax.checkpoint(lambda x, own: mlp(x, *own, bias))
        return lax.scan(lambda x, own: (block(x, own), None), x, (w, v))[0]

    def inside(x, w, v, bias):
        step = with_gradients(jax.checkpoint(mlp))
        return lax.scan(lambda x, own: step(x, *own, bias), x, (w, v))

    args = X, jnp.stack([W, -W]), jnp.stack([V, V]), BIAS
    assert "optimization_barrier" in lowered(with_gradients(scanned), *args)
    assert "optimization_barrier" not in lowered(forced(with_gradients(scanned)), *args)
    assert "optimization_barrier" in lowered(forced(inside), *args)
    assert_as_accurate(with_gradients(scanned), *args)
