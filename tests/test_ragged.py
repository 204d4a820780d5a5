"""`ragged_dot` as a JAX function: its arguments, epilogues and transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.handler import TARGET
from tests.meshes import AUTO, EXPLICIT, make_mesh, put, received_bytes
from tests.ragged import expected, looped, ragged_dot, with_gradients
from tests.support import (
    assert_close,
    assert_same,
    copies,
    exact,
    gpu,
    integers,
    kernel_calls,
    large_results,
    normal,
    only_plans,
    tiled,
)

SIZES = np.array([5, 0, 17, 8], np.int32)  # The last two rows have no group.
EXPERT = np.repeat(np.arange(5, dtype=np.int32), [*SIZES, 2])
X, W, COTANGENT = integers(32, 16, limit=1), integers(4, 16, 24, limit=1), integers(32, 24, limit=1)
needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def ours(lhs, rhs, sizes=SIZES, **options):
    return ragged_dot(lhs, rhs, sizes, **options)


@pytest.fixture
def one_tile():
    """So that few kernels are compiled."""
    with only_plans(tiled(next(iter(simt.TILES[1])))):
        yield


@pytest.fixture(params=["kernels", "xla"])
def product(request, monkeypatch, one_tile):
    """By default: on our kernels, and on a platform that has none."""
    if request.param == "xla":
        monkeypatch.delitem(BACKENDS, "cuda" if "cpu" not in BACKENDS else "cpu")
    jax.clear_caches()
    yield functools.partial(jc.ragged_dot, precision="highest")
    jax.clear_caches()


def outcome(fn, *args, **options):
    try:
        return jax.make_jaxpr(functools.partial(fn, **options))(*args).out_avals
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((X, W, SIZES), {"preferred_element_type": "bfloat16"}),
        ((X.astype("int32"), W.astype("int32"), SIZES), {}),
        ((np.asarray(X), np.asarray(W), SIZES.astype("int8")), {}),
        ((X[:0], W, SIZES), {}),
        ((X[:, :0], W[:, :0], SIZES), {}),
        ((X, W[..., None], SIZES), {}),
        ((X, W, SIZES[:3]), {}),
        ((X, W, SIZES.astype("float32")), {}),
        ((X, W, SIZES[0]), {}),
        ((X, W[0], SIZES), {}),
        ((X[:, :3], W, SIZES), {}),
        ((X, W, SIZES), {"precision": "finest"}),
        ((X, W, SIZES), {"unheard_of": 1}),
    ],
)
def test_types_and_errors_are_those_of_jax(args, options):
    options = {"precision": "highest"} | options
    assert outcome(jc.ragged_dot, *args, **options) == outcome(lax.ragged_dot, *args, **options)


@pytest.mark.parametrize("arrays", [(X[:0], W), (X[:, :0], W[:, :0]), (X, W[..., :0])])
def test_empty_operands(arrays):
    cotangent = COTANGENT[: len(arrays[0]), : arrays[1].shape[2]]
    assert_same(with_gradients(ours)(*arrays, cotangent), expected(*arrays, cotangent, SIZES))


@pytest.mark.parametrize(
    ("sizes", "offset", "report"),
    [(SIZES, 0.5, "one integer"), (SIZES, [0, 1], "one integer"), (SIZES[:3], 0, "at least the 4")],
)
def test_a_bad_offset_is_refused(sizes, offset, report):
    with pytest.raises(TypeError, match=report):
        jc.ragged_dot(X, W, sizes, group_offset=offset)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    ("sizes", "offset"),
    [([3, -5, 9, 0], None), ([9, 2**31 - 1, 2**31 - 1, 9], None), ([3, 0, 9, 4, 5], 1)],
)
def test_xla_reads_bad_sizes_and_offsets_as_the_kernels_do(product, implementation, sizes, offset):
    w = W.at[0 if offset else 3].set(np.nan)
    fn = functools.partial(product, group_offset=offset, implementation=implementation)
    x, cotangent = (a.at[31].set(np.nan) if max(sizes) < 10 else a for a in (X, COTANGENT))
    results = jax.jit(with_gradients(fn))(x, w, cotangent, np.array(sizes, np.int32))
    assert_same(results, expected(x, w, cotangent, sizes, offset or 0))


def test_sizes_of_64_bits_do_not_wrap_around(one_tile):
    sizes = [3, 1 - 2**32, 2**32 + 1, 1]
    assert_same(ours(X, W, np.array(sizes)), expected(X, W, COTANGENT, sizes)[0])
    with jax.enable_x64():
        assert_same(ours(X, W, jnp.array(sizes)), expected(X, W, COTANGENT, sizes)[0])


def test_the_gradients_are_two_more_kernels_and_copy_nothing(one_tile):
    assert kernel_calls(with_gradients(ours), X, W, COTANGENT, SIZES) == 3
    assert copies(with_gradients(ours), X, W, COTANGENT, SIZES) == []
    lines = str(jc.explain(with_gradients(ours), X, W, COTANGENT)).splitlines()
    assert lines[0].startswith(
        "ragged f32[32,16] x f32[4,16,24] -> f32[32,24]: kernel jc_simt_ragged"
    )
    assert sum(line.startswith("backward ragged") for line in lines) == 2


@pytest.mark.tensor_cores
def test_a_float32_result_keeps_the_gradients_of_bfloat16_on_tensor_cores():
    step = with_gradients(functools.partial(ours, precision=None, preferred_element_type="float32"))
    args = (X.astype("bfloat16"), W.astype("bfloat16"), COTANGENT)
    assert_same(jax.jit(step)(*args), expected(*args, SIZES))
    family = "hopper" if gpu().has_wgmma else "multistage"
    assert str(jc.explain(step, *args)).count(f"kernel jc_{family}") == 3


def squares(fn):
    return lambda x, w: jnp.sum(fn(x, w) ** 2)


def scanned(fn):
    return lambda x, w: lax.scan(lambda x, w: (fn(x, w[..., :16]), None), x, jnp.stack([w, w]))[0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: lambda x, w: jax.jvp(fn, (x, w), (x + 1, w - 1)),
        lambda fn: jax.grad(
            lambda x, w: sum(g.sum() for g in jax.grad(squares(fn), (0, 1))(x, w)), (0, 1)
        ),
        lambda fn: lambda x, w: jax.hessian(lambda s: squares(fn)(x * s[0], w + s[1]))(jnp.ones(2)),
        lambda fn: jax.grad(lambda x, w: scanned(jax.checkpoint(fn))(x, w).sum(), (0, 1)),
    ],
    ids=["jvp", "grad of grad", "hessian", "scan and checkpoint"],
)
def test_transformations(product, transform):
    program = transform(lambda x, w: product(x, w, SIZES))
    assert_same(jax.jit(program)(X, W), jax.jit(transform(looped(SIZES)))(X, W))


def test_our_policy_saves_a_ragged_product(one_tile):
    def calls(policy):
        layer = jax.checkpoint(squares(ours), policy=policy)
        return kernel_calls(jax.value_and_grad(layer, (0, 1)), X, W)

    assert (calls(None), calls(jc.dots_with_no_batch_dims_saveable)) == (4, 3)


@pytest.mark.parametrize("axes", [(0, None, 0), (1, 2, None), (None, None, 1), (None, 0, None)])
def test_vmap_and_its_gradients(product, axes):
    members = [(X, W, SIZES), (-X[::-1], W[::-1], SIZES[::-1])]
    members[1] = [b if axis is not None else a for a, b, axis in zip(*members, axes, strict=True)]
    args = [
        a if axis is None else jnp.stack([a, b], axis)
        for a, b, axis in zip(*members, axes, strict=True)
    ]
    mapped = jax.vmap(functools.partial(product, epilogue=lambda acc: 2 * acc), axes)
    results = jax.jit(with_gradients(mapped))(*args[:2], jnp.stack([COTANGENT] * 2), args[2])
    each = zip(*(expected(x, w, COTANGENT, sizes) for x, w, sizes in members), strict=True)
    for result, pair, axis in zip(results, each, (0, *axes), strict=False):
        assert_same(result, 2 * (sum(pair) if axis is None else np.stack(pair, axis)))


def experts(fn, x, gate, up, down, bias, share):
    hidden = fn(x, (gate, up), epilogue=lambda g, u: jax.nn.silu(g) * u)
    return fn(hidden, down, epilogue=lambda acc: share[:, None] * (acc + bias[EXPERT]))


def expert_arrays(dtype):
    shapes = [(32, 16), (4, 16, 24), (4, 16, 24), (4, 24, 16), (4, 16), (32,)]
    return [normal(*shape, dtype=dtype, seed=i) / 2 for i, shape in enumerate(shapes)]


def expert_step(fn):
    def step(*arrays):
        result, pull_back = jax.vjp(functools.partial(experts, fn), *arrays)
        return result, *pull_back(jnp.ones_like(result))

    return jax.jit(step)


def test_a_gated_pair_with_a_bias_and_a_routing_weight():
    arrays = expert_arrays("float32")
    assert_close(expert_step(ours)(*arrays), expert_step(looped(SIZES))(*arrays))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_those_layers_on_tensor_cores(dtype):
    arrays, step = expert_arrays(dtype), expert_step(functools.partial(ours, precision=None))
    for found, wanted in zip(step(*arrays), expert_step(looped(SIZES))(*arrays), strict=True):
        scale = abs(exact(wanted)).mean()
        np.testing.assert_allclose(exact(found), exact(wanted), rtol=2**-6, atol=scale / 16)
    report = str(jc.explain(step, *arrays))
    assert "XLA" not in report
    assert ("fuses convert mul, writes 2 arrays" in report) == (dtype == "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("lines", [1, 4])
def test_the_kernel_picks_each_rows_bias_itself(dtype, lines):
    def layer(fn, x, w, bias, expert):
        return fn(x, w, epilogue=lambda acc: acc + bias[expert])

    expert = np.random.default_rng(0).integers(-9, 9, 32, np.int32)
    args = (X.astype(dtype), W.astype(dtype), integers(lines, 24, dtype=dtype), expert)
    fused = functools.partial(layer, ours)
    assert_same(jax.jit(fused)(*args), jax.jit(functools.partial(layer, looped(SIZES)))(*args))
    assert large_results(fused, *args) == 1


def test_the_gradient_of_a_narrow_bias_is_summed_in_float32():
    x, w = jnp.zeros((1000, 16), "bfloat16"), W.astype("bfloat16")

    def loss(bias):
        return ours(x, w, epilogue=lambda acc: acc + bias[np.zeros(1000, np.int32)]).sum()

    gradient = jax.jit(jax.grad(loss))(jnp.zeros((4, 24), "bfloat16"))
    np.testing.assert_array_equal(exact(gradient[:, 0]), [1000, 0, 0, 0])  # Not stuck at 256.


@needs_devices
def test_expert_parallelism_under_shard_map(product):
    def local(x, w, sizes):
        return lax.psum(product(x, w, sizes, group_offset=2 * lax.axis_index("x")[None]), "x")

    mapped = jax.shard_map(local, mesh=make_mesh((2,)), in_specs=(P(), P("x"), P()), out_specs=P())
    results = jax.jit(with_gradients(mapped))(X, W, COTANGENT, SIZES)
    assert_same(results, expected(X, W, COTANGENT, SIZES))


@needs_devices
@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [
        (P("y"), P()),
        (P(), P("y")),
        (P("x"), P("y")),
        (P("y"), P("y")),
        (P("x"), P(None, None, "y")),
        (P("x", "y"), P(None, "y")),
        (P("x"), P("y", "x")),
    ],
)
def test_on_an_automatic_mesh_no_more_bytes_move_than_for_jax(one_tile, x_spec, w_spec):
    mesh = make_mesh((2, 4))
    args = (put(mesh, X, *x_spec), put(mesh, W, *w_spec), put(mesh, COTANGENT, *x_spec[:1]), SIZES)
    shardings = (args[2].sharding, args[0].sharding, args[1].sharding)
    compiled, stock = (
        jax.jit(with_gradients(fn), out_shardings=shardings).lower(*args).compile()
        for fn in (ours, lax.ragged_dot)
    )
    assert_same(compiled(*args), expected(X, W, COTANGENT, SIZES))
    assert compiled.as_text().count(f'"{TARGET}"') == 3
    assert received_bytes(compiled.as_text()) <= received_bytes(stock.as_text())


@needs_devices
def test_a_sharded_batch_moves_only_its_weights_gradient(product):
    mesh = make_mesh((8,))
    x, sizes = put(mesh, [X] * 8, "x"), put(mesh, [np.roll(SIZES, i) for i in range(8)], "x")
    step = jax.jit(with_gradients(jax.vmap(product, (0, None, 0))))
    args = (x, put(mesh, W), put(mesh, [COTANGENT] * 8, "x"), sizes)
    y, dx, dw = zip(*(expected(X, W, COTANGENT, own) for own in np.asarray(sizes)), strict=True)
    assert_same(step(*args), (np.stack(y), np.stack(dx), sum(dw)))
    assert received_bytes(step.lower(*args).compile().as_text()) == 2 * W.nbytes * 7 / 8


@needs_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_sharded_experts_with_an_offset_and_a_bias(product, kind):
    mesh, sizes = make_mesh((2, 4), kind), np.array([3, 5, 0, 17, 4, 1, 0, 0], np.int32)
    bias = integers(4, 24)

    def layer(fn, **options):
        return lambda x, w: fn(x, w, epilogue=lambda acc: abs(acc + bias[EXPERT]), **options)

    wanted = with_gradients(layer(looped(sizes, 1)))(X, W, COTANGENT)
    fn = functools.partial(product, group_sizes=put(mesh, sizes, "y"), group_offset=1)
    sharded = layer(fn, out_sharding=P("x") if kind == EXPLICIT else None)
    with jax.set_mesh(mesh):
        args = (put(mesh, X, "x"), put(mesh, W, "y"), put(mesh, COTANGENT, "x"))
        assert_same(jax.jit(with_gradients(sharded))(*args), wanted)


@needs_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("rows", [256, 65536, 2**20])
@pytest.mark.parametrize("x_spec", [P(), P("x")])
def test_no_device_receives_anothers_experts(one_tile, kind, rows, x_spec):
    mesh = make_mesh((8,), kind)

    def array(shape, spec, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    x, w = array((rows, 768), x_spec), array((128, 768, 2048), P("x"))
    args = (x, w, array((rows, 2048), x_spec), array((128,), P(), "int32"))
    dot = functools.partial(ours, out_sharding=x_spec if kind == EXPLICIT else None)
    shardings = (args[2].sharding, x.sharding, w.sharding)
    with jax.set_mesh(mesh):
        text = (
            jax.jit(with_gradients(dot), out_shardings=shardings).lower(*args).compile().as_text()
        )
    assert text.count(f'"{TARGET}"') == 3
    assert "[16,768,2048]" in text
    assert "[128,768,2048]" not in text
