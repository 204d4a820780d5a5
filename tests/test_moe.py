"""`moe`, against a loop over the experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_cutlass as jc
from tests.experts import (
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOP,
    WIDTH,
    cotangent_of,
    expected,
    layer_arrays,
    random_ids,
    with_gradients,
    without,
)
from tests.support import assert_close, assert_same, exact, normal

pytestmark = pytest.mark.tensor_cores


def moe(a, ids, activation=jax.nn.relu, implementation="cuda", **options):
    def first(suffix):
        return (a["gate" + suffix], a["up" + suffix]) if "gate" in a else a["up" + suffix]

    if "up_bias" in a:
        options |= {"up_bias": first("_bias"), "down_bias": a["down_bias"]}
    options |= {"activation": activation, "implementation": implementation}
    return jc.moe(a["x"], ids, a["weights"], first(""), a["down"], **options)


def check(arrays, ids, **options):
    cotangent, step = cotangent_of(arrays), with_gradients(functools.partial(moe, **options))
    assert_same(jax.jit(step)(arrays, ids, cotangent), expected(arrays, ids, cotangent))


@pytest.mark.parametrize("missing", [(), ("bias",), ("gate", "gate_bias")], ids=str)
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest")],
)
def test_the_result_and_all_gradients(dtype, precision, missing):
    check(without(layer_arrays(dtype, tokens=90), *missing), random_ids(90), precision=precision)


@pytest.mark.parametrize(
    ("tokens", "top", "experts"), [(1, 1, 1), (1, 8, 128), (3, 16, 1024), (130, 1, 2), (70, 16, 3)]
)
def test_any_number_of_tokens_and_experts(tokens, top, experts):
    arrays = layer_arrays(tokens=tokens, top=top, experts=experts, width=16, hidden=8)
    arrays = without(arrays, "bias", *["gate"] * (experts > 128))
    check(arrays, random_ids(tokens, top, high=experts))


def test_odd_widths():
    check(layer_arrays(width=13, hidden=7), random_ids())


def test_xla_gives_the_same():
    check(layer_arrays("float32"), random_ids(low=-1, high=EXPERTS + 1), implementation="xla")


@functools.cache
def compiled_step():
    return jax.jit(with_gradients(lambda a, ids: moe(a, ids[0], group_offset=ids[1])))


@given(
    st.lists(st.integers(-2, 8) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=1, max_size=5),
    st.integers(-2, 4) | st.sampled_from([2**31 - 1, -(2**31)]),
    st.integers(0, 99),
)
def test_an_id_out_of_range_and_an_unused_expert_reach_nothing(choices, offset, seed):
    """All examples share one compiled program."""
    ids = np.random.default_rng(seed).choice(choices, (20, TOP)).astype(np.int32)
    arrays, local = layer_arrays(tokens=20), np.where(ids >= 0, ids.astype(int) - offset, -1)
    cotangent, is_valid = cotangent_of(arrays), (local >= 0) & (local < EXPERTS)
    wanted = expected(arrays, local, cotangent)
    arrays["weights"][~is_valid] = np.nan
    arrays["x"][~is_valid.any(1)] = cotangent[~is_valid.any(1)] = np.nan
    for name in arrays.keys() - {"x", "weights"}:
        arrays[name][~np.isin(np.arange(EXPERTS), local)] = np.nan
    assert_same(compiled_step()(arrays, (ids, np.int32(offset)), cotangent), wanted)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_ids_of_any_integer_type_do_not_wrap_around(dtype):
    arrays, ids = without(layer_arrays(tokens=4), "bias"), random_ids(4)
    given = ids.astype(dtype)
    ids[0], given[0] = -1, 2**32 + 1 if "64" in dtype else np.iinfo(dtype).max
    assert_same(moe(arrays, given), expected(arrays, ids, cotangent_of(arrays))[0])


@pytest.mark.parametrize("offset", [-2, np.int64(-2), np.int8(-2), np.int64(2**32), np.uint32(1)])
def test_an_offset_means_the_same_in_any_type(offset):
    arrays, ids = without(layer_arrays(tokens=4), "bias"), random_ids(4)
    wanted = expected(arrays, ids.astype(int) - int(offset), cotangent_of(arrays))[0]
    assert_same(moe(arrays, ids, group_offset=offset), wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_bias_gets_a_float32_gradient(dtype):
    """In 16 bits, 257 times 1024 is rounded or overflows."""
    shapes = {"x": (257, 8), "up": (1, 8, 8), "down": (1, 8, 8)}
    arrays = {name: np.zeros(shape, jnp.dtype(dtype)) for name, shape in shapes.items()}
    arrays |= {name: np.ones((1, 8), "float32") for name in ("up_bias", "down_bias")}
    arrays["weights"], arrays["down"][0, :, 0] = np.ones((257, 1), "float32"), 1
    arguments = arrays, np.zeros((257, 1), "int32"), np.full((257, 8), 1024, jnp.dtype(dtype))
    assert_same(jax.jit(with_gradients(moe))(*arguments), expected(*arguments))


def test_the_number_of_tokens_may_be_symbolic():
    arrays, ids = layer_arrays("float32", tokens=6), random_ids(6, low=-1)
    (tokens,) = jax.export.symbolic_shape("tokens")
    given = arrays["x"], arrays["weights"], ids
    types = (jax.ShapeDtypeStruct((tokens, x.shape[1]), x.dtype) for x in given)
    layer = jax.jit(
        lambda x, w, ids: moe(arrays | {"x": x, "weights": w}, ids, implementation=None)
    )
    wanted = expected(arrays, ids, cotangent_of(arrays))[0]
    assert_same(jax.export.export(layer)(*types).call(*given), wanted)


def clamped_swiglu(gate, up):
    gate = jnp.minimum(gate, 1.0)
    return (jnp.clip(up, -1.0, 1.0) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def dense(a, ids, hidden):
    """Every expert takes every token."""
    einsum = functools.partial(jnp.einsum, precision="highest")
    firsts = (einsum("td,edh->teh", a["x"], a[x]) + a[f"{x}_bias"] for x in ("gate", "up"))
    out = einsum("teh,ehd->ted", hidden(*firsts), a["down"]) + a["down_bias"]
    return einsum("ted,tke,tk->td", out, jax.nn.one_hot(ids, len(a["down"])), a["weights"])


def random_arrays(tokens=TOKENS):
    shapes = {name: x.shape for name, x in layer_arrays(tokens=tokens).items()}
    return {
        name: normal(*shape, seed=i) * (shape[-2] ** -0.5 if len(shape) == 3 else 1)
        for i, (name, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize(
    ("activation", "hidden"),
    [
        (jax.nn.silu, lambda g, u: jax.nn.silu(g) * u),
        (jax.nn.gelu, lambda g, u: jax.nn.gelu(g) * u),
        (jnp.multiply, jnp.multiply),
        (clamped_swiglu, clamped_swiglu),
    ],
    ids=["silu", "gelu", "ufunc", "clamped"],
)
def test_any_activation_and_its_gradient_fuse(activation, hidden):
    arguments = random_arrays(), random_ids(), normal(TOKENS, WIDTH, seed=9)
    step = with_gradients(functools.partial(moe, activation=activation, precision="highest"))
    assert_close(
        jax.jit(step)(*arguments),
        with_gradients(functools.partial(dense, hidden=hidden))(*arguments),
    )
    assert any("reduce_sum" in row.fused for row in jc.explain(step, *arguments).rows)


def silu_layers():
    ours = functools.partial(moe, activation=jax.nn.silu, precision="highest")
    return ours, functools.partial(dense, hidden=lambda g, u: jax.nn.silu(g) * u)


def under_vmap(layer, a, ids):
    batch = jnp.stack([a["x"], -a["x"]]), jnp.stack([ids, ids[::-1]])
    return jax.vmap(jax.grad(lambda a, x, ids: layer(a | {"x": x}, ids).sum()), (None, 0, 0))(
        a, *batch
    )


def under_scan(layer, a, ids):
    def loss(a):
        body = jax.checkpoint(lambda x, _: (jnp.tanh(layer(a | {"x": x}, ids)), None))
        return jax.lax.scan(body, a["x"], length=2)[0].sum()

    return jax.grad(loss)(a)


@pytest.mark.parametrize(
    "transformed",
    [
        under_vmap,
        under_scan,
        lambda layer, a, ids: jax.jvp(lambda a: layer(a, ids), [a], [a]),
        lambda layer, a, ids: jax.jvp(jax.grad(lambda a: (layer(a, ids) ** 2).sum()), [a], [a]),
        lambda layer, a, ids: jax.grad(lambda w: layer(a | {"weights": w}, ids).sum())(
            a["weights"]
        ),
        lambda layer, a, ids: jc.accelerate(jax.grad(lambda a: layer(a, ids).sum()))(a),
    ],
    ids=["vmap", "scan", "jvp", "second", "weights alone", "accelerate"],
)
def test_transformations(transformed):
    arguments = random_arrays(12), random_ids(12, low=-1)
    ours, theirs = (jax.jit(functools.partial(transformed, x))(*arguments) for x in silu_layers())
    assert_close(ours, theirs)


def test_an_activation_may_have_parameters_and_an_eager_call_sees_them_change():
    arrays, ids = random_arrays(6), random_ids(6)

    def ours(slope):
        leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        return moe(arrays, ids, leaky, precision="highest").sum()

    def theirs(slope):
        return dense(arrays, ids, lambda g, u: jax.nn.leaky_relu(g, slope) * u).sum()

    for slope in (0.1, 0.5):
        assert_close(ours(slope), theirs(slope))
    assert_close(jax.grad(ours)(0.3), jax.grad(theirs)(0.3))


def test_a_second_eager_call_compiles_nothing(caplog):
    arrays = jax.tree.map(jnp.asarray, without(layer_arrays(tokens=4), "bias"))
    moe(arrays, random_ids(4), jax.nn.silu)
    with jax.log_compiles():
        moe(arrays, random_ids(4, seed=1), lambda z: jax.nn.silu(z))
    assert "Compiling" not in caplog.text


def test_tokens_may_have_any_axes_and_weights_broadcast():
    arrays, ids = without(layer_arrays(tokens=6), "bias"), random_ids(6)
    arrays["weights"][...] = 2
    wanted = expected(arrays, ids, cotangent_of(arrays))[0]
    given = arrays | {"x": arrays["x"].reshape(2, 3, -1), "weights": 2}
    assert_same(moe(given, ids.reshape(2, 3, -1)), wanted.reshape(2, 3, -1))
    assert_same(moe(given | {"x": arrays["x"][0]}, ids[0]), wanted[0])


@pytest.mark.parametrize("empty", ["tokens", "top", "experts"])
def test_an_empty_layer_gives_zeros(empty):
    arrays = layer_arrays(**{empty: 0})
    check(arrays, np.zeros(arrays["weights"].shape, np.int32))


def test_only_the_arguments_and_the_pre_activations_are_saved():
    arrays, ids = layer_arrays(), random_ids()
    saved = jax.tree.leaves(jax.eval_shape(lambda a: jax.vjp(lambda a: moe(a, ids), a)[1], arrays))
    by_row = [
        (x.shape, x.dtype) for x in saved if x.size > TOKENS * TOP and TOKENS * TOP in x.shape
    ]
    assert by_row == [((TOKENS * TOP, HIDDEN), jnp.bfloat16)] * 2
    assert all(x.ndim < 3 or x.shape[0] == EXPERTS for x in saved)


@pytest.mark.parametrize("tokens", [2, 400])
def test_xla_is_left_no_sort_no_scatter_and_no_copy_of_the_tokens(tokens):
    arrays = without(layer_arrays(tokens=tokens), "bias")
    arguments = arrays, random_ids(tokens), cotangent_of(arrays)
    text = jax.jit(with_gradients(moe)).lower(*arguments).as_text()
    assert "stablehlo.sort" not in text
    assert "stablehlo.scatter" not in text
    made = [x for x in text.splitlines() if f"-> tensor<{tokens * TOP}x{WIDTH}x" in x]
    assert all("custom_call" in line or "reshape" in line for line in made)
    rows = jc.explain(with_gradients(moe), *arguments).rows
    assert sum(row.runs for row in rows) == 8
    assert sum("gathers its rows" in row.outcome for row in rows) == 5


def test_float16_overflows_only_where_the_plain_layer_does():
    """The weighted hidden layer is too large in one case, and its unweighted cotangent in one."""
    full = functools.partial(np.full, dtype="float16")
    for weight, x, cotangent in ((1024, 32, 2.0**-14), (2.0**-12, 2.0**-8, 2.0**14)):
        arrays = {"x": full((1, 8), x), "up": full((1, 8, 8), 1), "down": full((1, 8, 8), 1)}
        arrays["down"] /= 2**6 if weight > 1 else 1
        arrays["weights"], ids = np.float32([[weight]]), np.int32([[0]])
        arguments = arrays, ids, full((1, 8), cotangent)
        wanted = expected(*arguments)
        assert all(np.isfinite(exact(x)).all() for x in jax.tree.leaves(wanted))
        assert_same(jax.jit(with_gradients(moe))(*arguments), wanted)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((4, 3))}, ValueError, r"x needs the shape \(\.\.\., 72\)"),
        ({"x": np.ones((4, 72), int)}, TypeError, "x must have a floating-point dtype"),
        ({"expert_ids": np.ones((4, 3))}, TypeError, "expert_ids must be integers"),
        ({"expert_ids": np.ones(4, int)}, ValueError, "and one more axis"),
        ({"expert_weights": np.ones(4)}, ValueError, "expert_weights must broadcast"),
        ({"up": (np.ones((5, 72, 40)),) * 3}, ValueError, "not 3 arrays"),
        ({"down": np.ones((5, 72, 40))}, ValueError, "up and down need the shapes"),
        ({"up_bias": np.ones((5, 40))}, ValueError, "up_bias must be a pair"),
        ({"down_bias": np.ones(72)}, ValueError, r"down_bias needs the shape \(5, 72\)"),
        ({"group_offset": 1.0}, TypeError, "group_offset must be one integer"),
        ({"activation": "silu"}, TypeError, "activation must be a function"),
        ({"activation": jax.nn.glu}, ValueError, "activation must keep the shape"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(change, error, message):
    a = layer_arrays(tokens=4)
    arguments = {"x": a["x"], "expert_ids": random_ids(4), "expert_weights": a["weights"]}
    with pytest.raises(error, match=message):
        jc.moe(**arguments | {"up": (a["gate"], a["up"]), "down": a["down"]} | change)


@pytest.mark.gpu
def test_large_layers_give_the_same_bits_each_time():
    keys = ("x", "gate", "up", "down", "gate_bias", "up_bias", "down_bias")
    shapes = layer_arrays(tokens=4096, width=2304, hidden=256, experts=16, top=4)
    arrays = {x: normal(*shapes[x].shape, dtype="bfloat16", seed=i) for i, x in enumerate(keys)}
    arguments = arrays | {"weights": normal(4096, 4)}, random_ids(4096, 4, high=16), arrays["x"]
    step = jax.jit(with_gradients(moe))
    first = step(*arguments)
    for _ in range(5):
        assert_same(step(*arguments), first)
