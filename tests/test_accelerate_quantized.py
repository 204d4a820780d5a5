"""Under `accelerate`, a `QuantizedArray` acts as the array that it stands for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.meshes import AUTO, EXPLICIT, make_mesh
from tests.quantized import E4M3, assert_acts_as_its_values, expansions, nvfp4, quantized, rounding
from tests.support import assert_same, narrow

pytestmark = pytest.mark.tensor_cores

X, IDS = jnp.sign(narrow(3, 64)), np.array([[0, 63], [-1, 7]])
W, STACK = quantized(64, 64, block=(32, 1))[0], quantized(2, 64, 64, block=(32, 1))[0]


def wide(x):
    return x.astype("float32")


@jax.custom_vjp
def with_rule(x, w):
    return x @ w


with_rule.defvjp(lambda x, w: (x @ w, w), lambda w, dy: (2 * dy @ w.T, None))

PACKED = {
    "matmul": lambda x, w, _: jax.nn.relu(x @ w),
    "transposed": lambda x, w, _: x @ w.T,
    "on the left": lambda x, w, _: jax.vmap(lambda row: w @ row)(x),
    "split outputs": lambda x, w, _: jnp.einsum("bd,dhk->hbk", x, w.reshape(64, 4, 16)),
    "split inputs": lambda x, w, _: jnp.einsum(
        "bkh,hkd->bd", x.reshape(3, 16, 4), w.reshape(4, 16, 64)
    ),
    "heads": lambda x, _, stack: jnp.einsum("bd,hdk->bhk", x, stack),
    "sum over heads": lambda x, _, stack: jnp.einsum("hbk,hkd->bd", jnp.stack([x, -x]), stack),
    "merged": lambda x, _, stack: x @ stack.reshape(128, 64).T,
    "widened": lambda x, w, _: wide(x) @ wide(w),
    "parts": lambda x, w, _: [x @ part for part in jnp.split(w, [24], 1)] + [x[:, 32:] @ w[32:]],
    "alternate columns": lambda x, w, _: x @ lax.slice_in_dim(w, 1, None, 2, axis=1),
    "layers": lambda x, _, stack: [x @ stack[1], *(x @ w for w in stack)],
    "chosen layers": lambda x, _, stack: x @ jnp.take(stack, jnp.array([1, 1, 2]), 0),
    "lookup": lambda _, w, __: (w[IDS], w.T[IDS], jnp.take(w, IDS + 1, 0), wide(w)[5], w[3:9]),
    "scan": lambda x, _, stack: lax.scan(lambda x, w: (jnp.sign(x @ w), x), x, stack),
    "carry": lambda x, w, _: lax.scan(
        lambda c, _: ((jnp.sign(c[0] @ c[1]), c[1]), None), (x, w), length=2
    )[0][0],
    "while": lambda x, _, stack: lax.fori_loop(
        0, (x[0, 0] < 9) + 1, lambda i, x: jnp.sign(x @ stack[i]), x
    ),
    "cond": lambda x, w, _: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w.T),
    "checkpoint": lambda x, w, _: jax.grad(jax.checkpoint(lambda x: wide(abs(x @ w)).sum()))(x),
    "custom rule": lambda x, w, _: jax.jit(with_rule)(x, lax.stop_gradient(w)),
    "ragged": lambda x, _, stack: jax.grad(
        lambda x: wide(abs(lax.ragged_dot(x, stack, jnp.array([1, 2])))).sum()
    )(x),
    "our own": lambda x, w, stack: jc.matmul(x, (w, stack[0]), epilogue=lambda a, b: a - b + x),
}


@pytest.mark.parametrize("name", PACKED)
def test_it_stays_packed(name):
    assert not expansions(PACKED[name], X, W, STACK)
    assert_acts_as_its_values(PACKED[name], X, W, STACK)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w: x @ (w + 1), "this add needs its values"),
        (lambda x, w: wide(x) / 4 @ w, "the activations' dtype"),
        (lambda x, w: x[:, 8:] @ w[8:, :9], "this slice needs its values"),
        (lambda x, w: jnp.einsum("bh,hkd->bkd", x[:, :4], w.reshape(4, 16, 64)), "all their rows"),
        (lambda x, w: lax.scan(lambda _, row: (None, x * row), None, w)[1], "a scan runs along"),
        (lambda x, w: lax.fori_loop(0, 2, lambda _, w: -w, w), "a loop changes it"),
        (lambda x, w: wide(w), "the function returns it"),
    ],
)
def test_explain_says_where_it_is_expanded(fn, reason):
    assert reason in " ".join(expansions(fn, X, W))
    assert "expanded in memory, because" in str(jc.explain(jc.accelerate(fn), X, W))
    assert_acts_as_its_values(fn, X, W)


@st.composite
def moves(draw):
    """Some transposes, reshapes and slices of an array with 2 x 64 x 64 values."""
    shape, steps = (2, 64, 64), []
    for kind in draw(st.lists(st.sampled_from(["transpose", "reshape", "slice"]), max_size=4)):
        if kind == "transpose":
            axes = draw(st.permutations(range(len(shape))))
            steps.append(functools.partial(jnp.transpose, axes=axes))
        elif kind == "reshape":
            bits = int(np.log2(np.prod(shape)))
            cuts = sorted(draw(st.lists(st.integers(0, bits), min_size=1, max_size=3)))
            steps.append(functools.partial(jnp.reshape, shape=2 ** np.diff([0, *cuts, bits])))
        else:
            axis, half = draw(st.integers(0, len(shape) - 1)), draw(st.integers(0, 1))
            steps.append(lambda x, a=axis, h=half: jnp.split(x, 2, a)[h] if x.shape[a] > 1 else x)
        shape = jax.eval_shape(steps[-1], jax.ShapeDtypeStruct(shape, "f")).shape
    return steps


@given(
    moves(), st.sampled_from([("uint4", (32, 2)), ("int8", (-1, 1)), (E4M3, (1, 16))]), st.data()
)
def test_any_moves_and_any_contraction_give_the_same_values(steps, form, data):
    def moved(w):
        return functools.reduce(lambda w, step: step(w), steps, w)

    w, _ = quantized(2, 64, 64, codes=form[0], block=form[1])
    shape = jax.eval_shape(moved, w.dequantize()).shape
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    x = jnp.sign(narrow(2, *(shape[axis] for axis in axes)))

    def program(x, w):
        numbers = (range(1, x.ndim), axes), ((), ())
        return moved(w), lax.dot_general(x, moved(w), numbers, preferred_element_type="float32")

    assert_acts_as_its_values(program, x, w)


def test_an_outer_gradient_saves_codes_and_keeps_custom_rules():
    def layers(x, w, stack):
        return lax.scan(lambda x, w: (x @ w / 64, None), x @ w.T, stack)[0]

    _, pull_back = jax.vjp(lambda x: jc.accelerate(layers)(x, W, STACK), X)
    assert all(np.shape(leaf)[-2:] != W.shape for leaf in jax.tree.leaves(pull_back))
    ruled = jax.grad(lambda x: wide(jc.accelerate(with_rule)(x, W)).sum())(X)
    assert_same(ruled, 2 * jnp.ones_like(X) @ W.dequantize().T)


def test_a_step_hands_its_frozen_weights_on_as_they_were():
    def step(state, x):
        return lax.scan(lambda x, w: (x @ w, w), x, state["stack"])[1], state["w"]

    assert_same(jc.accelerate(step)({"w": W, "stack": STACK}, X), (STACK, W))


def test_the_gradient_of_the_weights_is_an_ordinary_array():
    assert_acts_as_its_values(jax.grad(lambda w, x: wide(x @ w + w[IDS[0, :1]]).sum()), W, X)


def test_a_gated_pair_and_its_activation_share_a_kernel():
    def layer(x, gate, up):
        return jax.nn.silu(x @ gate) * (x @ up)

    w = jax.eval_shape(lambda: jc.quantize(jnp.ones((4096, 4096), "bfloat16"), "int4", (128, 1)))
    x, other = jnp.ones((16, 4096), "bfloat16"), jax.tree.map(lambda leaf: leaf, w)
    (row,) = jc.explain(jc.accelerate(layer), x, w, other).rows
    assert "relaxed_logistic" in row.fused


@pytest.mark.parametrize("other", [quantized(64, 64, codes="uint4")[0], nvfp4(64, 64)[0], W.T])
def test_siblings_that_are_stored_differently(other):
    assert_acts_as_its_values(lambda x, a, b: jnp.maximum(x @ a, x @ b), X, W, other)


def test_float16_scales_meet_bfloat16_activations_on_a_kernel():
    w, values = quantized(64, 64, dtype="float16")
    for product in (jc.matmul, jc.accelerate(jnp.matmul)):
        (row,) = jc.explain(product, X, w).rows
        assert row.kernel
        assert_same(product(X, w), (np.float64(X) @ values).astype(X.dtype))
    assert_same(jc.accelerate(jax.jit(lambda x, w: (x @ w, w)))(X, w)[1], w)
    cast = jc.accelerate(lambda x, w, _: x.astype("bfloat16") @ w)
    assert cast(wide(X), w, X.astype("float16")).dtype == "bfloat16"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_float16_weights_that_meet_no_bfloat16_keep_their_precision(dtype):
    w = rounding(64, 64, codes="int8", block=(32, 1), dtype="float16")
    assert_acts_as_its_values(
        lambda x, w: jnp.eye(64, dtype=dtype)[:2].at[0, 0].add(x[0, 0].astype(dtype)) @ w, X, w
    )


def test_a_function_that_knows_quantised_arrays_still_works():
    assert_same(jc.accelerate(lambda x, w: x @ w.dequantize())(X, W), X @ W)
    with pytest.raises(AttributeError, match="no_such_name"):
        jc.accelerate(lambda w: w.no_such_name)(W)


def test_weights_that_an_optimiser_freezes_stay_packed():
    optimizer = optax.multi_transform({0: optax.set_to_zero(), 1: optax.sgd(1)}, (0, 1))

    def step(params):
        gradients = jax.grad(lambda p: wide(p[1] @ p[0]).sum())(params)
        return optax.apply_updates(params, optimizer.update(gradients, optimizer.init(params))[0])

    assert_same(jc.accelerate(step)((W, X))[0], W)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_on_a_mesh(kind):
    place = lax.with_sharding_constraint if kind == AUTO else jax.sharding.reshard

    def program(x, w):
        summed = jax.shard_map(
            lambda x, w: lax.psum(wide(x) @ wide(w), "x"),
            in_specs=(P(None, "x"), P("x")),
            out_specs=P(),
        )
        heads = jnp.einsum("bd,dhk->bhk", x, place(w.reshape(64, 4, 16), P(None, "x")))
        return heads, summed(place(x, P(None, "x")), place(w, P("x"))), w[IDS]

    with jax.set_mesh(make_mesh((2,), kind)):
        x, w = jax.device_put((X, W), P())
        assert not expansions(program, x, w)
        assert_acts_as_its_values(program, x, w)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_shard_map_cuts_a_transposed_array_only_from_inside():
    specs = {"in_specs": (P(None, "x"), P("y", "x")), "out_specs": P(None, "y")}
    product = jax.shard_map(lambda x, w: lax.psum(x @ w.T, "x"), mesh=make_mesh((2, 2)), **specs)
    assert_same(jc.accelerate(product)(X, W.T), X @ W)
    with pytest.raises(ValueError, match=r"give shard_map its \.mT"):
        product(X, W.T)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_an_attention_kernel_and_a_table_take_their_own_specs(kind):
    heads = jc.quantize_tree(W.dequantize().reshape(64, 4, 16), "int4", (32, 1))
    project, expected = functools.partial(jnp.einsum, "bd,dhk->bhk"), W[IDS]
    with jax.set_mesh(make_mesh((2,), kind)):
        sharded = jax.device_put(heads, P(None, "x", None))
        assert not expansions(project, X, sharded)
        assert_acts_as_its_values(project, X, sharded, tolerance=0.01)
        assert_same(jax.device_put(W, P(None, "x"))[IDS], expected)
