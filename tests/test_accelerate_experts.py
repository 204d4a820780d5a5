"""`accelerate` finds an expert layer in plain JAX, however it is spelled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from benchmarks.programs import experts
from tests.accelerated import assert_as_accurate, like, rows
from tests.experts import (
    EXPERTS,
    TOKENS,
    TOP,
    WIDTH,
    cotangent_of,
    expected,
    float_scatters,
    layer_arrays,
    random_ids,
    with_gradients,
    without,
)
from tests.support import ON_GPU, assert_same, normal

pytestmark = pytest.mark.tensor_cores


# Each takes the tokens and the order, which may be any array of indices.
DISPATCHES = {
    "index": lambda x, order: x[order // TOP],
    "take": lambda x, order: jnp.take(x, order // TOP, axis=0),
    "repeat": lambda x, order: jnp.repeat(x, TOP, axis=0)[order],
    "token ids": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), TOP)[order]],
    "cast after": lambda x, order: x.astype("float32")[order // TOP].astype(x.dtype),
}


def by_slot(y, order):
    return y[jnp.argsort(order)].reshape(-1, TOP, y.shape[1])


def scaled(y, order, weights):
    return y * weights.ravel()[order, None]


def inverted_by_scatter(y, order, weights):
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    return (jnp.take(y, places.reshape(-1, TOP), axis=0) * weights[:, :, None]).sum(1)


def unsorted_by_scatter(y, order, weights):
    slots = jnp.zeros_like(y).at[order].set(y, unique_indices=True)
    return (weights[..., None] * slots.reshape(-1, TOP, y.shape[1])).sum(1)


# Each takes the sorted results, the order and the routing weights.
COMBINES = {
    "gather": lambda y, order, w: (by_slot(y, order) * w[..., None]).sum(1),
    "einsum": lambda y, order, w: jnp.einsum("tkd,tk->td", by_slot(y, order), w.astype(y.dtype)),
    "weights first": lambda y, order, w: by_slot(scaled(y, order, w), order).sum(1),
    "inverse by scatter": inverted_by_scatter,
    "rows by scatter": unsorted_by_scatter,
    "scatter-add": lambda y, order, w: (
        jnp.zeros((len(w), y.shape[1])).at[order // TOP].add(scaled(y, order, w))
    ),
    "segment_sum": lambda y, order, w: jax.ops.segment_sum(
        scaled(y, order, w), order // TOP, len(w)
    ),
}


def layer(a, routing, dispatch="index", combine="gather", dot=lax.ragged_dot):
    """The routing is the ids, or else the ids and the order that sorts them."""
    ids, order = routing if isinstance(routing, tuple) else (routing, jnp.argsort(routing.ravel()))
    sizes, owners = jnp.bincount(ids.ravel(), length=len(a["down"])), ids.ravel()[order]

    def affine(rows, name):
        product = dot(rows, a[name], sizes)
        return product + a[f"{name}_bias"][owners] if f"{name}_bias" in a else product

    x = DISPATCHES[dispatch](a["x"], order)
    hidden = (
        jax.nn.relu(affine(x, "gate")) * affine(x, "up")
        if "gate" in a
        else jax.nn.relu(affine(x, "up"))
    )
    weights = a["weights"] if "weights" in a else jnp.ones(ids.shape)
    return COMBINES[combine](affine(hidden, "down"), order, weights).astype(x.dtype)


def check(fn, arrays, routing, *, gathers=5):
    """Returns the report's rows. No scatter-add may remain."""
    cotangent, step = cotangent_of(arrays), jc.accelerate(with_gradients(fn))
    lowered = jax.jit(step).lower(arrays, routing, cotangent)
    ids = routing[0] if isinstance(routing, tuple) else routing
    assert_same(lowered.compile()(arrays, routing, cotangent), expected(arrays, ids, cotangent))
    assert float_scatters(lowered.as_text()) == []
    found = rows(step, arrays, routing, cotangent)
    assert sum("gathers its rows" in row.outcome for row in found) >= gathers
    return found


@pytest.mark.parametrize(
    ("dispatch", "combine"), list(zip([*DISPATCHES, *DISPATCHES], COMBINES, strict=False))
)
def test_every_spelling_gathers_and_takes_the_routing_gradient_from_an_epilogue(dispatch, combine):
    fn = functools.partial(layer, dispatch=dispatch, combine=combine)
    found = check(fn, without(layer_arrays(), "bias"), random_ids(), gathers=4)
    assert any("reduce_sum" in row.fused for row in found)


@pytest.mark.parametrize("tokens", [20, 130])
@pytest.mark.parametrize("combine", ["gather", "segment_sum"])
def test_biases_get_their_gradients_without_a_scatter(combine, tokens):
    """With many rows for each expert, their sums are a product."""
    check(
        functools.partial(layer, combine=combine), layer_arrays(tokens=tokens), random_ids(tokens)
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types_and_our_own_products(dtype):
    fn = functools.partial(layer, dot=jc.ragged_dot)
    check(fn, without(layer_arrays(dtype), "bias"), random_ids(), gathers=4)


def test_plain_experts_without_routing_weights():
    def unweighted(a, ids):
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=EXPERTS)
        hidden = jax.nn.relu(lax.ragged_dot(a["x"][order // TOP], a["up"], sizes))
        return jnp.zeros_like(a["x"]).at[order // TOP].add(lax.ragged_dot(hidden, a["down"], sizes))

    check(unweighted, without(layer_arrays(), "bias", "gate", "weights"), random_ids(), gathers=4)


def test_slots_may_come_before_tokens():
    def slots_first(a, ids):
        keys = ids.T.ravel()
        order, sizes = jnp.argsort(keys), jnp.bincount(keys, length=EXPERTS)
        hidden = jax.nn.relu(lax.ragged_dot(a["x"][order % TOKENS], a["up"], sizes))
        y = lax.ragged_dot(hidden, a["down"], sizes)[jnp.argsort(order)].reshape(TOP, TOKENS, -1)
        return (y * a["weights"].T[..., None]).sum(0).astype(y.dtype)

    check(slots_first, without(layer_arrays(), "bias", "gate"), random_ids(), gathers=4)


def test_sizes_may_count_the_sorted_ids():
    def routed(x, w):
        ids = lax.top_k(x[:, :EXPERTS], TOP)[1].ravel()
        order = jnp.argsort(ids)
        return lax.ragged_dot(x[order // TOP], w, jnp.bincount(ids[order], length=EXPERTS))

    arguments = layer_arrays()["x"], layer_arrays()["up"]
    assert_same(jc.accelerate(routed)(*arguments), jax.jit(routed)(*arguments))
    assert "stablehlo.scatter" not in jax.jit(jc.accelerate(routed)).lower(*arguments).as_text()


def test_a_product_with_an_epilogue_gathers_too():
    def fused(a, ids):
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=EXPERTS)
        pair, gated = (a["gate"], a["up"]), lambda g, u: jax.nn.relu(g) * u
        hidden = jc.ragged_dot(a["x"][order // TOP], pair, sizes, epilogue=gated)
        y = COMBINES["gather"](jc.ragged_dot(hidden, a["down"], sizes), order, a["weights"])
        return y.astype(hidden.dtype)

    check(fused, without(layer_arrays(), "bias"), random_ids(), gathers=3)


@functools.cache
def indexed_steps(mode):
    """Nothing is known about the indices, which are arguments. XLA's own step is the oracle."""

    def fn(a, indices):
        reads, writes, sizes = indices
        rows = a["x"].at[reads].get(mode=mode, **({"fill_value": 1} if mode == "fill" else {}))
        y = lax.ragged_dot(jax.nn.relu(lax.ragged_dot(rows, a["up"], sizes)), a["down"], sizes)
        return a["x"].at[writes].add(y * a["weights"].reshape(-1, 1), mode=mode)

    return jax.jit(jc.accelerate(with_gradients(fn))), jax.jit(with_gradients(fn))


@pytest.mark.parametrize("mode", ["clip", "fill"])
@settings(max_examples=30 if ON_GPU else 6)
@given(st.integers(0, 99), st.integers(0, 30), st.lists(st.integers(0, 12), min_size=5, max_size=5))
def test_indices_out_of_range_mean_what_they_do_in_jax(mode, seed, excess, sizes):
    arrays = without(layer_arrays("float32", tokens=20, width=16, hidden=8), "bias", "gate")
    reads, writes = np.random.default_rng(seed).integers(-excess, 20 + excess, (2, 60), np.int32)
    arguments = arrays, (reads, writes, np.int32(sizes)), cotangent_of(arrays)
    ours, theirs = indexed_steps(mode)
    assert_same(ours(*arguments), theirs(*arguments))
    assert "gathers its rows" in str(jc.explain(ours, *arguments))


def test_an_order_that_is_an_argument():
    ids = random_ids()
    routing = ids, np.argsort(ids.ravel(), kind="stable").astype(np.int32)
    arrays = without(layer_arrays(), "bias")
    step = jc.accelerate(with_gradients(functools.partial(layer, combine="segment_sum")))
    assert_same(
        step(arrays, routing, cotangent_of(arrays)), expected(arrays, ids, cotangent_of(arrays))
    )


@pytest.mark.parametrize("place", ["grad outside", "checkpoint"])
def test_the_layer_is_right_wherever_the_gradient_is_taken(place):
    arrays, ids = layer_arrays(), random_ids()
    step = with_gradients(jc.accelerate(layer))
    step = step if place == "grad outside" else jc.accelerate(with_gradients(jax.checkpoint(layer)))
    assert_same(
        jax.jit(step)(arrays, ids, cotangent_of(arrays)),
        expected(arrays, ids, cotangent_of(arrays)),
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_long_sum_in_float32_keeps_its_factors_in_float32(dtype):
    def fn(x, w, factors, segments):
        y = lax.ragged_dot(x, w, jnp.int32([130])).astype("float32")
        return jax.ops.segment_sum(y * factors[:, None] / 2**20, segments, 1)

    others = jnp.full(130, 1 + 2**-10), jnp.zeros(130, "int32")
    total = jc.accelerate(fn)(jnp.ones((130, 8), dtype), jnp.ones((1, 8, 8), dtype), *others)
    assert_same(total, np.full((1, 8), 130 * 8 * (1 + 2**-10) / 2**20, "float32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_factor_on_gathered_rows_still_keeps_their_sums_finite(dtype):
    def fn(x, w, index, factors):
        product = functools.partial(lax.ragged_dot, x[index] * factors[:, None])
        y, pull_back = jax.vjp(lambda w: product(w, jnp.int32([4])), w)
        return y, *pull_back(jnp.ones_like(y).at[3].set(2.0**100))

    x = jnp.broadcast_to(jnp.array([[2.0**127], [2.0**-100]], dtype), (2, 8))
    others = jnp.int32([0, 0, 1, 1]), jnp.array([0, 2.0**-120, 0, 2.0**100], dtype)
    arguments = x, jnp.ones((1, 8, 8), dtype), *others
    results = jc.accelerate(fn)(*arguments)
    assert all(np.isfinite(np.float32(result)).all() for result in results)
    assert_same(results, jax.jit(fn)(*arguments))


def test_a_less_precise_backward_product_stays_out_of_precise_sums():
    def fn(h, w, c, index):
        rows, sizes = c[index], jnp.int32([4])
        y = lax.ragged_dot(h, w, sizes, precision="highest")
        return (y * rows).sum(1), lax.ragged_dot(rows, w.mT, sizes, precision="default")

    arguments = jnp.ones((4, 8)), jnp.ones((1, 8, 8)), jnp.full((2, 8), 1 + 2**-14)
    sums, _ = jc.accelerate(fn)(*arguments, jnp.int32([0, 1, 1, 0]))
    assert_same(sums, np.full(4, 64 * (1 + 2**-14), "float32"))


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda x, order: x.at[order].apply(jnp.negative),
        lambda x, order: jnp.where(order[:, None] > 1, x[order], 0) / (order[:, None] > 0),
        lambda x, order: jnp.where(order[:, None] > 1, x[order], 0) * jnp.float32("inf"),
        pytest.param(
            lambda x, order: lax.optimization_barrier((lax.create_token(), x))[1][order],
            marks=pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX itself fails"),
        ),
    ],
    ids=["apply", "mask over zero", "mask times infinity", "token"],
)
def test_unusual_rows_keep_their_meaning(rows_of):
    def fn(x, w, keys):
        return lax.ragged_dot(rows_of(x, jnp.argsort(keys)), w, jnp.int32([4]))

    arguments = jnp.arange(1.0, 33).reshape(4, 8), jnp.ones((1, 8, 8)), jnp.int32([3, 0, 2, 1])
    assert_same(jc.accelerate(fn)(*arguments), jax.jit(fn)(*arguments))


def routed_step(p, x):
    y, pull_back = jax.vjp(lambda p, x: experts(p, x, TOP), p, x)
    return y, pull_back(x)


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_routed_layer_is_as_accurate_and_leaves_xla_no_sort_and_no_scatter(tokens):
    shapes = {name: layer_arrays()[name].shape for name in ("gate", "up", "down")}
    p = {x: normal(*shape, dtype="bfloat16", seed=len(x)) / 8 for x, shape in shapes.items()}
    arguments = (
        p | {"router": jnp.eye(WIDTH, EXPERTS, dtype="bfloat16")},
        normal(tokens, WIDTH, dtype="bfloat16"),
    )
    assert_as_accurate(routed_step, *arguments, ours=jc.accelerate(routed_step))
    text = jax.jit(jc.accelerate(routed_step)).lower(*arguments).as_text()
    assert not any(name in text for name in ("stablehlo.sort", "stablehlo.scatter", "top_k("))


def test_the_backward_pass_reads_only_the_pre_activations_of_a_large_layer():
    p = {"router": like(2048, 64), "gate": like(64, 2048, 768), "down": like(64, 768, 2048)}
    found = rows(jc.accelerate(routed_step), p | {"up": p["gate"]}, like(8192, 2048))
    (forward,) = (row for row in found if "x (bf16" in row.product)
    (backward,) = (row for row in found if "reduce_sum" in row.fused)
    assert "writes 3 arrays" in forward.outcome
    assert "writes 3 arrays" in backward.outcome
    assert any("logistic" in name for name in backward.fused)
