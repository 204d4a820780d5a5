"""`accelerate` runs RoPE, and other work on pairs of columns, in a product's epilogue."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from tests.accelerated import assert_as_accurate, forced, like, rows
from tests.support import assert_same, each, integers, narrow, on_hopper, only_plans, tensor_cores
from tests.tiles import TILES, is_ping_pong

pytestmark = pytest.mark.tensor_cores


def split(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rotated_half(x, cos, sin):
    """Hugging Face's models spell it so."""
    half, (cos, sin) = x.shape[-1] // 2, (jnp.concatenate([y, y], -1) for y in (cos, sin))
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def strided(x, cos, sin):
    first, second = x[..., ::2], x[..., 1::2]
    both = [first * cos - second * sin, second * cos + first * sin]
    return jnp.stack(both, -1).reshape(x.shape)


def reshaped(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    first, second = pairs[..., 0], pairs[..., 1]
    both = [first * cos - second * sin, second * cos + first * sin]
    return jnp.stack(both, -1).reshape(x.shape)


def rotated_neighbours(x, cos, sin):
    """GPT-J spells it so."""
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * jnp.repeat(cos, 2, -1) + turned * jnp.repeat(sin, 2, -1)


SPELLINGS = [split, rotated_half, strided, reshaped, rotated_neighbours]


def projection(rope, *, heads_first=False):
    def project(x, w, bias, cos, sin):
        q = (x @ w + bias).reshape(*x.shape[:2], -1, 2 * cos.shape[-1]).astype(cos.dtype)
        if heads_first:
            return rope(q.transpose(0, 2, 1, 3), cos, sin).astype(x.dtype)
        return rope(q, cos[:, None], sin[:, None]).astype(x.dtype)

    return project


def arguments(length, heads, width, dtype="bfloat16", tables="float32"):
    shapes = [(2, length, 24), (24, heads * width), (heads * width,)]
    cos, sin = (integers(length, width // 2).astype(tables) for _ in range(2))
    return *(integers(*shape).astype(dtype) for shape in shapes), cos, sin


def flips(fn, *args):
    return ["rev" in row.fused for row in rows(fn, *args)]


def assert_exact(fn, x, *args):
    """Sums of small whole numbers are exact in float32, so only the last step rounds."""
    wide = jax.jit(fn)(*(array.astype("float32") for array in (x, *args)))
    assert_same(jax.jit(forced(fn))(x, *args), wide.astype(x.dtype))


@pytest.mark.parametrize("rope", SPELLINGS)
@pytest.mark.parametrize("heads_first", [False, True])
def test_rope_runs_in_the_epilogue(rope, heads_first):
    fn, args = projection(rope, heads_first=heads_first), arguments(37, 3, 64)
    assert flips(forced(fn), *args) == [True]
    assert_exact(fn, *args)


@pytest.mark.parametrize(
    ("width", "dtype", "tables"),
    [
        (16, "bfloat16", "float32"),
        on_hopper(96, "float16", "float32"),
        (128, "bfloat16", "bfloat16"),
        (32, "float32", "float32"),
    ],
)
def test_heads_of_other_widths_and_types(width, dtype, tables):
    fn, args = projection(split), arguments(70, 2, width, dtype, tables)
    assert flips(forced(fn), *args) == [True]
    assert_exact(fn, *args)


@pytest.mark.parametrize("width", [4, 12, 80, 512])
def test_pairs_that_no_thread_holds_stay_as_they_are(width):
    fn, args = projection(split), arguments(20, 4, width)
    assert flips(forced(fn), *args) == [False]
    assert_as_accurate(fn, *args)


@pytest.mark.parametrize("rope", SPELLINGS)
@pytest.mark.hopper
def test_it_gains_at_the_size_of_a_model(rope):
    table = like(1024, 32, dtype="float32")
    sizes = like(8, 1024, 2048), like(2048, 2048), like(2048), table, table

    def layer(x, w, *others):
        return projection(rope)(x, w, *others).reshape(x.shape) @ w

    assert flips(jc.accelerate(layer), *sizes) == [True, False]


@each([tile for tile in TILES if tile.m != 192 and (tile.n, is_ping_pong(tile)) != (192, True)])
@pytest.mark.parametrize("rope", [split, strided])
def test_each_tile_flips(two_sms, tile, rope):
    fn, args = projection(rope), arguments(tile.m + 9, tile.n // 32 + 1, 32)
    with only_plans(tensor_cores(tile)):
        assert flips(forced(fn), *args) == [True]
        assert_exact(fn, *args)


def test_equinoxs_rope_under_vmap():
    rope = eqx.nn.RotaryPositionalEmbedding(32, dtype=jnp.float32)

    def project(x, w):
        heads = jax.vmap(lambda token: w @ token)(x).reshape(len(x), -1, 32)
        return jax.vmap(rope, in_axes=1, out_axes=1)(heads)

    fn, args = jax.vmap(project, (0, None)), (narrow(2, 37, 24), narrow(96, 24))
    assert flips(forced(fn), *args) == [True]
    assert_as_accurate(fn, *args)


def test_queries_and_keys_from_one_product_with_their_gradients(monkeypatch):
    monkeypatch.setattr("jax_cutlass._src.program.gain._MARGIN", 9)  # Small parts then gain too.

    def attention(x, w, cos, sin):
        q, k, v = (part.reshape(2, 72, 2, 16) for part in jnp.split(x @ w, 3, -1))
        q, k = (split(y, cos[:, None], sin[:, None]) for y in (q, k))
        return jnp.einsum("bhst,bthd->bshd", jnp.einsum("bshd,bthd->bhst", q, k), v)

    def step(*args):
        result, pull_back = jax.vjp(attention, *args)
        return result, pull_back(jnp.cos(result))

    args = narrow(2, 72, 16), narrow(16, 96) / 4, narrow(72, 8), narrow(72, 8)
    with only_plans(tensor_cores()):
        assert sum(flips(forced(attention), *args)) == 2
        assert_as_accurate(step, *args)


def exchanged(x, w):
    first, second = jnp.split((x @ w).reshape(len(x), -1, 32), 2, -1)
    return jnp.concatenate([second, first], -1)


def joined_further_apart(x, w):
    return jnp.concatenate([(x @ w)[:, ::2], -(x @ w)[:, 1::2]], 1)


def rows_in_pairs(x, w):
    z = x @ w
    return jnp.stack([z[::2] + z[1::2], z[::2] - z[1::2]], 1)


def two_distances(x, w):
    z = x @ w
    near = jnp.stack([z[:, 1::2], z[:, ::2]], -1).reshape(z.shape)
    return near - 2 * jnp.concatenate([z[:, 32:], z[:, :32]], 1)


def two_products(x, w):
    return jnp.concatenate([(x @ w)[:, 32:], (x @ -w)[:, :32]], 1)


def same_member_twice(x, w):
    first = (x @ w)[:, :32]
    return jnp.concatenate([first, -first], 1)


def also_used_whole(x, w):
    z = x @ w
    return z.max(1), z, jnp.concatenate([z[:, 32:] * np.arange(32), z[:, :32]], 1)


def shifted_by_a_member(x, w):
    z = (x @ w).reshape(len(x), 2, 32)
    first, second = jnp.split(z + z[:, :1], 2, 1)
    return jnp.concatenate([second, -first], 1)


def scaled_by_a_table_that_wraps(x, w):
    table = jnp.arange(-32, 32, dtype="int8").astype("uint16").astype("float32")
    first, second = jnp.split(x @ w * table, 2, 1)
    return jnp.concatenate([second, -first], 1)


def flipped_by_hand(x, w):
    z = (x @ w).reshape(len(x), -1, 2)
    return z - 2 * jnp.flip(z, -1), jnp.flip(z, (0, 2)), jnp.flip(z + np.arange(2), -1)


@pytest.mark.parametrize(
    "fn",
    [
        exchanged,
        joined_further_apart,
        rows_in_pairs,
        two_distances,
        two_products,
        same_member_twice,
        also_used_whole,
        shifted_by_a_member,
        scaled_by_a_table_that_wraps,
        flipped_by_hand,
    ],
)
def test_other_slices_and_joins_keep_their_results(fn):
    x, w = integers(40, 8).astype("float32"), integers(8, 64).astype("float32")
    jax.tree.map(assert_same, jax.jit(forced(fn))(x, w), jax.jit(fn)(x, w))


def test_splits_and_pads_of_symbolic_sizes_stay_as_they_are():
    def program(y, x, w):
        first, _ = jnp.split(y, [2])
        padded = jax.lax.pad(y, 0.0, [(0, 8 - y.shape[0], 0), (0, 0, 0)])
        return jnp.concatenate([first, first]), padded, x @ w

    args = integers(5, 4), integers(40, 8), integers(8, 64)
    shape = jax.export.symbolic_shape("n, 4", constraints=["n >= 3"])
    export = jax.export.export(jax.jit(jc.accelerate(program)))
    exported = export(like(*shape, dtype="float32"), *args[1:])
    assert_same(exported.call(*args), program(*args))
