"""`accelerate` finds the reductions after a product, however they are spelled."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_cutlass as jc
from benchmarks.programs import layer_norm, rms_norm
from benchmarks.reductions import REDUCTIONS
from jax_cutlass._src.program.rewrite import _uses
from jax_cutlass._src.program.thresholds import find_thresholds
from tests.accelerated import assert_as_accurate, forced, like, rows
from tests.support import assert_close, assert_same, integers, normal, only_plans, tensor_cores

pytestmark = pytest.mark.tensor_cores


def picked(logits, labels):
    return jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def one_hot(logits, labels):
    return jax.nn.one_hot(labels, logits.shape[-1])


def is_word(logits):
    return jnp.arange(logits.shape[-1]) < logits.shape[-1] - 7


def by_hand(logits, labels):
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    return jnp.log(jnp.exp(shifted).sum(-1)) - picked(shifted, labels)


def with_z_loss(logits, labels):
    normalizer = jax.nn.logsumexp(logits, -1)
    return normalizer - picked(logits, labels) + 1e-2 * normalizer**2


INTEGER = optax.softmax_cross_entropy_with_integer_labels
LOSSES = {
    "optax": INTEGER,
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, one_hot(z, y)),
    "optax, safe": lambda z, y: optax.safe_softmax_cross_entropy(z, one_hot(z, y)),
    "optax, masked": lambda z, y: INTEGER(z, y, where=jnp.broadcast_to(is_word(z), z.shape)),
    "gather": lambda z, y: -picked(jax.nn.log_softmax(z), y),
    "masked gather": lambda z, y: -picked(jax.nn.log_softmax(z, where=is_word(z)), y),
    "one-hot": lambda z, y: -(jax.nn.log_softmax(z) * one_hot(z, y)).sum(-1),
    "one-hot logits": lambda z, y: jax.nn.logsumexp(z, -1) - (z * one_hot(z, y)).sum(-1),
    "selected logits": lambda z, y: (
        jax.nn.logsumexp(z, -1) - z.sum(-1, where=y[..., None] == jnp.arange(z.shape[-1]))
    ),
    "by hand": by_hand,
    "z-loss": with_z_loss,
    "soft cap": lambda z, y: INTEGER(3 * jnp.tanh(z / 3), y),
    "padded words": lambda z, y: INTEGER(jnp.where(is_word(z), z, -jnp.inf), y),
}
WITH_EXPONENTIALS = [
    "optax",
    "optax, one-hot",
    "gather",
    "one-hot",
    "one-hot logits",
    "by hand",
    "z-loss",
]
LARGE = like(4, 1024, 768), like(32768, 768), like(4, 1024, dtype="int32")


def mean_of(loss, store=lambda logits: logits):
    def mean(x, table, labels):
        return loss(store(jnp.einsum("bsd,vd->bsv", x, table)).astype("float32"), labels).mean()

    return mean


def small(dtype):
    labels = np.random.default_rng(0).integers(0, 500, (2, 40), "int32")
    return normal(2, 40, 16, dtype=dtype), normal(520, 16, dtype=dtype), jnp.asarray(labels)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_never_stores_its_logits(loss):
    (row,) = rows(jc.accelerate(mean_of(loss)), *LARGE)
    assert "reduce_sum_exp" in row.fused
    assert "never stores the product" in row.outcome


@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_stores_one_array_of_the_logits_size(name, monkeypatch):
    # With a one-hot, XLA stores no more than that either, so a lone loss has no memory to spare.
    monkeypatch.setattr("jax_cutlass._src.program.budget._TOLERANCE", np.inf)
    found = rows(jc.accelerate(jax.value_and_grad(mean_of(LOSSES[name]), (0, 1))), *LARGE)
    assert not any("writes" in row.outcome for row in found)
    if name in WITH_EXPONENTIALS:
        assert "relaxed_exp" in found[1].fused
    elif name == "optax, safe":  # Whether it stores exponentials depends on JAX's version.
        assert "reduce_sum_exp" in found[0].fused or "relaxed_exp" in found[1].fused
    else:
        assert "reduce_sum_exp" in found[0].fused


@pytest.mark.usefixtures("eager_to_reduce")
@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "gradients"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_is_as_accurate(loss, gradients):
    # On a GPU, XLA stores the logits in bfloat16. On a CPU, only a barrier makes it round them.
    fn, stock = mean_of(loss), mean_of(loss, lax.optimization_barrier)
    if gradients:
        fn, stock = (jax.value_and_grad(own, (0, 1)) for own in (fn, stock))
    assert any(x.startswith("reduce_") for x in rows(forced(fn), *small("bfloat16"))[0].fused)
    assert_as_accurate(stock, *small("bfloat16"), ours=forced(fn))


@pytest.mark.usefixtures("eager_to_reduce", "highest_precision")
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_keeps_its_special_values(loss):
    x, table, labels = small("float32")
    extra = np.zeros((2, 40, 520), np.float32)
    extra[0, 0], extra[0, 1, 3], extra[0, 2, 3], extra[0, 3], extra[0, 4] = (
        -np.inf,
        np.inf,
        -np.inf,
        1e4,
        -1e30,
    )
    labels = labels.at[1, :4].set(jnp.array([-1, 520, -521, 519]))

    def each_token(x, table, labels, extra):
        return loss(x @ table.T + extra, labels)

    args = x, table, labels, extra
    assert "never stores" in rows(forced(each_token), *args)[0].outcome
    actual, expected = (np.array(jax.jit(fn)(*args)) for fn in (forced(each_token), each_token))
    # Beside such large logits, a loss has no more digits than they have.
    np.testing.assert_allclose(actual[0, 3], expected[0, 3], rtol=1e-6, atol=4e-3)
    actual[0, 3] = expected[0, 3]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


SLICED = {
    "next token": lambda z, y: INTEGER(z[:, :-1], y[:, 1:]),
    "flattened": lambda z, y: INTEGER(z[:, 1:].reshape(-1, z.shape[-1]), y[:, 1:].ravel()),
    "fewer words": lambda z, y: INTEGER(z[..., :-8], y),
}


def sliced_step(loss, store=lambda logits: logits):
    def mean(x, table, bias, labels):
        return loss(store(x @ table.T + bias).astype("float32"), labels).mean()

    return jax.value_and_grad(mean, (0, 1, 2))


@pytest.mark.parametrize("loss", SLICED.values(), ids=SLICED)
def test_a_loss_of_sliced_logits_fuses_too(loss):
    x, table, labels = LARGE
    (row,) = rows(jc.accelerate(mean_of(loss)), *LARGE)
    assert "never stores the product" in row.outcome
    found = rows(jc.accelerate(sliced_step(loss)), x, table, like(32768), labels)
    assert "relaxed_exp" in found[1].fused
    assert not any("[4,1024,32768]" in row.product for row in found)


@pytest.mark.usefixtures("eager_to_reduce")
@pytest.mark.parametrize("loss", SLICED.values(), ids=SLICED)
def test_a_loss_of_sliced_logits_is_as_accurate(loss):
    x, table, labels = small("bfloat16")
    args = x, table, normal(520, dtype="bfloat16"), labels
    assert not any("[2,40,520]" in row.product for row in rows(forced(sliced_step(loss)), *args))
    stock = sliced_step(loss, lax.optimization_barrier)
    assert_as_accurate(stock, *args, ours=forced(sliced_step(loss)))


def weighted_step(loss, store, x, table, bias, labels, weights):
    def total(x, table, bias):
        logits = store((x @ table.T + bias).reshape(-1, len(table))).astype("float32")
        losses = loss(logits, labels.ravel())
        return (losses * weights.ravel()).sum(), losses

    return jax.grad(total, (0, 1, 2), has_aux=True)(x, table, bias)


def sure_of_the_labels(x, table, bias, labels, weights):
    return 2 * table[labels] + x / 4, table, bias, labels, weights


def with_bias(change):
    return lambda x, table, bias, *rest: (x, table, change(bias), *rest)


def in_other_units(factor, low):
    """The logits stay, but for a sample that is so much lower."""
    return lambda x, table, bias, *rest: (
        x * factor,
        table / factor,
        bias.at[:128].add(-low),
        *rest,
    )


def with_weights(factor, low):
    return lambda x, table, bias, labels, weights: (
        (x, table, bias.at[:128].add(-low), labels, weights * factor)
    )


HARD = {
    "ordinary": lambda *arrays: arrays,
    "sure of the labels": sure_of_the_labels,
    "large logits": with_bias(lambda bias: bias + 120),
    "small logits": with_bias(lambda bias: bias - 120),
    "a low sample": with_bias(lambda bias: bias.at[:128].add(-65)),
    "a sample that needs a second run": with_bias(lambda bias: bias.at[:128].add(-200)),
    "a masked sample and small logits": lambda x, table, bias, labels, weights: (
        x,
        table / 64,
        jnp.full_like(bias, -47).at[:128].set(-jnp.inf).at[200].set(-39),
        jnp.maximum(labels, 128),
        weights * 65536,
    ),
    "weights of zero": lambda *arrays: (*arrays[:4], arrays[4].at[0].set(0)),
    "large weights": with_weights(1e30, 0),
    "small weights": with_weights(1e-25, 65),
    "a small table": in_other_units(1e25, 0),
    "a large table": in_other_units(1e-28, 65),
}


@pytest.mark.usefixtures("eager_to_reduce")
@pytest.mark.parametrize("change", HARD.values(), ids=HARD)
@pytest.mark.parametrize("name", ["optax", "one-hot"])
def test_stored_exponentials_give_the_gradient(name, change):
    x, table, labels = small("bfloat16")
    args = change(x, table, normal(520, dtype="bfloat16"), labels, normal(2, 40))
    ours, stock = (
        functools.partial(weighted_step, LOSSES[name], store)
        for store in (lambda z: z, lax.optimization_barrier)
    )
    assert "relaxed_exp" in rows(forced(ours), *args)[1].fused
    assert_as_accurate(stock, *args, ours=forced(ours))


@pytest.mark.usefixtures("eager_to_reduce")
def test_stored_exponentials_with_odd_rows():
    def loss(z, y):
        """The first row has no gradient but at its label, and the next two have no label."""
        normalizers = jax.nn.logsumexp(z, -1) * (jnp.arange(len(z)) > 0)
        return normalizers - jnp.nan_to_num(picked(z, y))

    x, table, labels = small("bfloat16")
    bias = jnp.zeros(520, "bfloat16").at[:128].set(-jnp.inf)
    labels = jnp.maximum(labels, 128).at[0, 1:4].set(jnp.array([520, -521, -1]))
    args = x, table, bias, labels, jnp.zeros((2, 40)).at[0, :4].set(1)
    ours, stock = (
        functools.partial(weighted_step, loss, x) for x in (lambda z: z, lax.optimization_barrier)
    )
    assert "relaxed_exp" in rows(forced(ours), *args)[1].fused
    assert_as_accurate(stock, *args, ours=forced(ours))


@pytest.mark.usefixtures("eager_to_reduce", "highest_precision")
@pytest.mark.parametrize("seed", range(10))
def test_a_reduction_of_a_random_expression(seed):
    """Each step reads any two earlier values, of which one may be a row's maximum."""

    def fn(x, w):
        random, values = np.random.default_rng(seed), [x @ w]
        values.append(values[0] - values[0].max(1, keepdims=True))
        for _ in range(random.integers(1, 4)):
            operation = random.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum])
            others = [*values, values[0].min(1, keepdims=True), jnp.arange(48.0) % 3]
            values.append(operation(values[-1], others[random.integers(len(others))]))
        last, labels = values[-1], jnp.arange(48) * 5 % 48
        return picked(last, labels), (last * one_hot(last, labels)).sum(1), last.max(1)

    x, w = integers(48, 4, limit=1), integers(4, 48, seed=1, limit=1)
    assert_same(jax.jit(forced(fn))(x, w), jax.jit(fn)(x, w))


def test_strict_promotion_allows_the_same_rewrite():
    with jax.numpy_dtype_promotion("strict"):
        found = rows(jc.accelerate(jax.value_and_grad(mean_of(INTEGER), (0, 1))), *LARGE)
    assert "relaxed_exp" in found[1].fused


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.hopper
def test_a_norms_statistics_come_from_the_product_before_it(norm):
    def block(x, w, v):
        y = x + jax.nn.relu(x @ w) @ v
        return norm(dtype="bfloat16").init_with_output(jax.random.key(0), y)[0] @ w @ v

    found = rows(jc.accelerate(block), like(16384, 1024), like(1024, 4096), like(4096, 1024))
    assert "reduce_sum" in found[1].fused


def test_a_relus_threshold_is_tried_but_not_that_of_a_variance():
    def thresholds(activation):
        def clipped(x):
            return jnp.maximum(y := activation(x), 0), y > 0

        return len(find_thresholds(_uses(jax.make_jaxpr(clipped)(like(8, 16)).jaxpr)))

    assert thresholds(lambda x: x - x.mean(1, keepdims=True)) == 1
    assert thresholds(lambda x: (x * x).mean(1, keepdims=True) - x.mean(1, keepdims=True) ** 2) == 0


@pytest.mark.usefixtures("eager_to_reduce")
@pytest.mark.parametrize("norm", [rms_norm, functools.partial(layer_norm, shift=0.5)])
def test_a_norms_gradient_has_its_sums_from_the_backward_product(norm):
    def step(x, scale, w, cotangent):
        return jax.vjp(lambda x, scale: norm(x, scale) @ w, x, scale)[1](cotangent)

    shapes = (136, 72), (72,), (72, 24), (136, 24)
    args = [normal(*shape, dtype="bfloat16") for shape in shapes]
    with only_plans(tensor_cores()):
        (row,) = rows(forced(step), *args)
        assert "reduce_sum" in row.fused
        assert_as_accurate(step, *args)


@pytest.mark.usefixtures("eager_to_reduce")
def test_a_kernel_that_writes_an_operand_reads_no_mask_from_that_product():
    def program(saved, x, w):
        mask = jnp.square(saved) @ saved > 0
        z = x @ w + saved
        return jnp.where(mask, jnp.exp(z - z.max(1, keepdims=True)), 0).sum(1)

    args = integers(64, 64), integers(64, 16), integers(16, 64)
    assert_close(jax.jit(forced(program))(*args), jax.jit(program)(*args))


@pytest.mark.hopper
def test_the_global_norm_comes_from_the_weight_gradients():
    def step(w, x, cotangent):
        (gradient,) = jax.vjp(lambda w: x @ w.astype("bfloat16"), w)[1](cotangent)
        return optax.clip_by_global_norm(1.0).update(gradient, ())[0]

    large = like(2048, 2048, dtype="float32"), like(4096, 2048), like(4096, 2048)
    (row,) = rows(jc.accelerate(step), *large)
    assert "reduce_sum" in row.fused
    assert_as_accurate(step, normal(72, 24), *(normal(40, n, dtype="bfloat16") for n in (72, 24)))


def test_soft_labels_need_the_stored_logits():
    def loss(z, y):
        return optax.softmax_cross_entropy(z, optax.smooth_labels(one_hot(z, y), 0.1))

    (row,) = rows(forced(mean_of(loss)), *LARGE)
    assert "reduce_sum_exp" in row.fused
    assert "never stores" not in row.outcome


@pytest.mark.parametrize("name", REDUCTIONS)
def test_the_benchmarks_reduce_in_their_kernels(name):
    fn, init = REDUCTIONS[name]()
    row = rows(jc.accelerate(fn), *jax.eval_shape(init))[0]
    assert any(operation.startswith("reduce_") for operation in row.fused)


@pytest.mark.usefixtures("eager_to_reduce", "highest_precision")
@pytest.mark.parametrize(
    "reduce",
    [
        lambda z: z.reshape(6, 8, 3, 16).sum(-1),
        lambda z: z.reshape(6, 8, 3, 16).argmax(1),
        lambda z: z.reshape(6, 8, 3, 16).max((0, 2)),
        lambda z: z.reshape(6, 8, 48).mT.reshape(6, -1).argmin(1),
        lambda z: z.T.ravel().argmax(),
        lambda z: lax.top_k(z.reshape(48, 1, 48), 3),
        lambda z: (z.max(1), z.argmax(1), z.min(1), z.max(0)),
        lambda z: (z - z.max(1, keepdims=True)).sum(1),
        lambda z: (z - z.max(0)).sum(1),
        lambda z: (z.max(1, keepdims=True) - z).sum(1),
        lambda z: (z * z.max(1, keepdims=True)).sum(1),
        lambda z: ((z - z.max(1, keepdims=True)) * z).sum(1),
        lambda z: (z + (z - z.max(1, keepdims=True))).sum(1),
        lambda z: picked((y := z - z.max(1, keepdims=True)) * (1 - y), jnp.arange(48)),
        lambda z: picked(z * (z - z.max(1, keepdims=True)), jnp.arange(48)),
        lambda z: jnp.take_along_axis(z, z.argmin(1)[:, None], 1),
        lambda z: jnp.take_along_axis(z - z.max(0), jnp.arange(48)[:, None], 1),
        lambda z: jnp.take_along_axis(z, jnp.arange(48)[None] % 7, 0),
        lambda z: z[jnp.arange(48), jnp.arange(48) % 5],
    ],
)
def test_reductions_of_views_and_of_later_values(reduce):
    def fn(x, w):
        return reduce(x @ w)

    x, w = integers(48, 8), integers(8, 48)
    assert_same(jax.jit(forced(fn))(x, w), jax.jit(fn)(x, w))


@pytest.mark.usefixtures("eager_to_reduce", "highest_precision")
def test_a_sum_of_exponentials_with_any_shift():
    def fn(x, w):
        z = x @ w
        return [jnp.exp(z + c).sum(1) for c in (z.min(1, keepdims=True), -z.mean(1, keepdims=True))]

    x, w = normal(20, 8), normal(8, 300)
    assert "never stores" in rows(forced(fn), x, w)[0].outcome
    assert_close(jax.jit(forced(fn))(x, w), jax.jit(fn)(x, w))


@pytest.mark.usefixtures("eager_to_reduce")
def test_a_maximum_is_of_the_rounded_values():
    def fn(x, w):
        z = x @ w
        return z, z.argmax(1), z == z.max(1, keepdims=True)

    x, w = 1 + normal(64, 16, dtype="bfloat16") / 64, 1 + normal(16, 520, dtype="bfloat16") / 64
    assert "reduce_argmax" in rows(forced(fn), x, w)[0].fused
    z, best, is_best = jax.jit(forced(fn))(x, w)
    np.testing.assert_array_equal(best, np.asarray(z, np.float32).argmax(1))
    assert np.asarray(is_best).any(1).all()


def test_our_own_products_are_fused_too():
    def layer(product, x, w, bias):
        return jnp.abs(product(x, w) + bias)

    (row,) = rows(
        jc.accelerate(functools.partial(layer, jc.matmul)),
        like(8192, 768),
        like(768, 768),
        like(768),
    )
    assert "abs" in row.fused
    args = integers(512, 16), integers(16, 512), integers(512)
    ours = functools.partial(layer, functools.partial(jc.matmul, precision="highest"))
    assert "abs" in rows(jc.accelerate(ours), *args)[0].fused
    assert_same(jc.accelerate(ours)(*args), layer(jnp.matmul, *args))
