"""Quantised weights in `ragged_dot` and `moe`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.meshes import AUTO, EXPLICIT, make_mesh
from tests.quantized import E2M1, E4M3, E8M0, nvfp4, quantized
from tests.support import assert_same, exact, narrow, normal, only_plans
from tests.tiles import DEQUANTIZING_TILES

pytestmark = pytest.mark.tensor_cores

ragged = functools.partial(jc.ragged_dot, implementation="cuda")
SIZES = np.array([19, 0, 3, 9], np.int32)


def by_group(x, values, sizes=SIZES, start=0):
    result = np.zeros((len(x), values.shape[-1]))
    for size, matrix in zip(sizes, values, strict=True):
        result[start : start + size] = exact(x)[start : start + size] @ matrix
        start += size
    return result.astype(x.dtype)


def assert_stays_packed(fn, *args):
    rows = [row for row in jc.explain(fn, *args).rows if "ragged" in row.product]
    assert rows
    for row in rows:
        assert "packed" in row.product
        assert row.kernel
        assert "dequantises" not in row.outcome
        assert "of rhs" not in row.outcome


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(quantized, codes="uint4", block=(32, 1)),
        functools.partial(quantized, codes="int8", block=(-1, 1), scales="float32"),
        functools.partial(quantized, codes=E4M3, block=(128, 128), scales="float32"),
        functools.partial(quantized, codes=E2M1, block=(32, 1), scales=E8M0),
        nvfp4,
    ],
    ids=["uint4", "int8", "block fp8", "mxfp4", "nvfp4"],
)
def test_each_format_and_the_gradient_of_its_rows(two_sms, make):
    (w, values), x, cotangent = make(4, 160, 144), narrow(36, 160), narrow(36, 144)

    def both(x, w):
        y, pull_back = jax.vjp(lambda x: ragged(x, w, SIZES), x)
        return y, *pull_back(cotangent)

    assert_stays_packed(both, x, w)
    assert_same(jax.jit(both)(x, w), (by_group(x, values), by_group(cotangent, values.mT)))


@pytest.mark.parametrize("tile", DEQUANTIZING_TILES[1::2], ids=lambda tile: str(tile.n))
def test_a_gated_pair_with_a_group_offset(two_sms, tile):
    (gate, gates), (up, ups) = (quantized(2, 96, 104, seed=seed) for seed in (1, 2))
    x, options = narrow(36, 96), {"group_offset": 2, "epilogue": jnp.subtract}
    with only_plans(lambda plan: plan.tile.n == tile.n):
        result = jax.jit(lambda x, pair: ragged(x, pair, SIZES, **options))(x, (gate, up))
    assert_same(result, by_group(x, gates - ups, SIZES[2:], start=19))


def test_a_long_k_lets_blocks_claim_their_tiles(two_sms):
    (w, values), x = quantized(4, 33 * 256, 8, block=(-1, 1)), jnp.sign(narrow(31, 33 * 256))
    assert_same(ragged(x, w, SIZES), by_group(x, values))


def test_an_unused_group_may_hold_nan():
    x, weights = narrow(31, 64), jnp.ones((4, 64, 8), "bfloat16").at[1].set(jnp.nan)
    result = ragged(x, jc.quantize(weights, "int4", (32, 1)), SIZES)
    assert_same(result, by_group(x, np.ones((4, 64, 8))))


def test_vmap_over_layers_of_experts():
    (w, values), x = quantized(2, 4, 64, 16, codes="uint4"), narrow(31, 64)
    results = jax.vmap(lambda w: ragged(x, w, SIZES))(w)
    assert_same(results, np.stack([by_group(x, own) for own in values]))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_float32_rows_get_the_same_values(implementation):
    (w, values), x = quantized(4, 64, 16), narrow(31, 64).astype("float32")
    assert_same(jc.ragged_dot(x, w, SIZES, implementation=implementation), by_group(x, values))


def test_a_float32_result_has_a_gradient():
    (w, values), x = quantized(4, 64, 16), narrow(31, 64)
    gradient = jax.grad(lambda x: ragged(x, w, SIZES, preferred_element_type="float32").sum())(x)
    assert_same(gradient, by_group(jnp.ones((31, 16), x.dtype), values.mT))


def layer_arguments(tokens):
    shapes = ((4, 64, 64), (4, 64, 64), (4, 64, 32))
    matrices = (normal(*shape, dtype="bfloat16", seed=i) / 8 for i, shape in enumerate(shapes))
    ids = np.random.default_rng(0).integers(0, 5, (tokens, 2), np.int32)
    experts = [jc.quantize(x, "int4", (32, 1)) for x in matrices]
    return normal(tokens, 64, dtype="bfloat16"), ids, normal(tokens, 2), *experts


def step(x, ids, weights, gate, up, down):
    y, pull_back = jax.vjp(lambda x, w: jc.moe(x, ids, w, (gate, up), down), x, weights)
    return y, pull_back(y)


def assert_like_dense(results, arguments):
    dense = [x.dequantize() if isinstance(x, jc.QuantizedArray) else x for x in arguments]
    for ours, theirs in zip(*map(jax.tree.leaves, (results, jax.jit(step)(*dense))), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(exact(ours), exact(theirs), atol=0.03 * abs(exact(theirs)).max())


@pytest.mark.parametrize("tokens", [1, 40])
def test_moe_and_its_gradients_never_expand_the_experts(tokens):
    arguments = layer_arguments(tokens)
    assert_stays_packed(step, *arguments)
    assert_like_dense(jax.jit(step)(*arguments), arguments)


@pytest.mark.parametrize(
    "tile", [DEQUANTIZING_TILES[0], DEQUANTIZING_TILES[3]], ids=lambda tile: str(tile.n)
)
def test_the_kernel_gathers_its_rows(two_sms, tile):
    (w, values), table = quantized(4, 296, 136), narrow(9, 296)
    sizes, order = SIZES * (1 + tile.n // 20), np.random.default_rng(0).integers(0, 9, 230)
    layer = jc.accelerate(lambda table, order, w: ragged(table[order], w, sizes))
    with only_plans(lambda plan: plan.tile == tile):
        assert "gathers its rows" in str(jc.explain(layer, table, order, w))
        assert_same(layer(table, order, w), by_group(table[order], values, sizes))


@pytest.mark.emulator
def test_gathered_rows_may_start_anywhere(instruments):
    instruments.misalignment = 4
    (w, values), table, order = quantized(4, 72, 16), narrow(9, 72), np.arange(31) % 9
    layer = jc.accelerate(lambda table, order, w: ragged(table[order], w, SIZES))
    assert_same(layer(table, order, w), by_group(table[order], values))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("specs", [(P("x"), P("x")), (P(None, None, "x"), P(None, "x"))])
def test_moe_on_a_mesh(kind, specs):
    arguments, mesh = layer_arguments(8), make_mesh((2,), kind)
    *rest, gate, up, down = arguments
    with jax.set_mesh(mesh):
        experts = jax.device_put((gate, up), specs[0]), jax.device_put(down, specs[1])
        results = jax.jit(step)(*jax.device_put(rest, P()), *experts[0], experts[1])
    assert_like_dense(results, arguments)
