"""The tensor cores' epilogue for 16-bit results, which works in registers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests import emulator
from tests.support import (
    assert_product,
    assert_same,
    each,
    exact,
    integers,
    matmul,
    narrow,
    normal,
    only_plans,
    run_stored,
    tensor_cores,
)
from tests.tiles import PAIR_TILES, TILES

pytestmark = pytest.mark.tensor_cores


def in_registers(tile=None):
    return lambda plan: tensor_cores(tile)(plan) and plan.warp_tiles > 0


def assert_fuses(tile, epilogue, a, *weights):
    expected = epilogue(*(jnp.float32(exact(a) @ exact(b)) for b in weights)).astype(a.dtype)
    assert_same(run_stored(in_registers(tile), a, weights, "nn", epilogue=epilogue), expected)


@each(TILES)
def test_tiles_store_whole_and_partial_chunks(two_sms, tile):
    for n in (tile.n + 72, tile.n + 33):
        a, b = narrow(2 * tile.m + 70, 8), narrow(8, n, seed=1)
        assert_product(run_stored(in_registers(tile), a, b, "nn"), a, b)


@each(TILES)
def test_tiles_read_every_kind_of_operand(two_sms, tile):
    m, n = tile.m + 21, tile.n + 8
    full, column, row, each_matrix = narrow(2, m, n), integers(n), narrow(m, 1), integers(2, 1, 1)

    def epilogue(acc):
        below = jnp.arange(m)[:, None] > jnp.arange(n) // 2
        return jnp.where(below, acc * row + column, each_matrix - acc) + full

    assert_fuses(tile, epilogue, narrow(2, m, 8), narrow(2, 8, n, seed=1))


@each(PAIR_TILES)
def test_tiles_fuse_a_pair_with_two_matrices(two_sms, tile):
    m, n = tile.m + 3, tile.n + 8
    first, second, *pair = (
        narrow(rows, n, dtype="float16", seed=seed) for seed, rows in enumerate([m, m, 8, 8])
    )
    a = narrow(m, 8, dtype="float16")
    assert_fuses(tile, lambda gate, up: gate * first - up * second, a, *pair)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int32", "float64"])
def test_rows_and_columns_may_have_any_type(dtype):
    with jax.enable_x64():
        column, row = integers(72, dtype=dtype), integers(20, 1, dtype=dtype)
        a, b = narrow(20, 8), narrow(8, 72, seed=1)
        assert_fuses(TILES[-1], lambda acc: acc * row + column, a, b)


@settings(max_examples=15)
@given(st.integers(1, 150), st.integers(2, 200))
def test_any_size_with_a_residual(m, n):
    full, bias = narrow(m + 1, n), narrow(n)
    a, b = narrow(m + 1, 8), narrow(8, n, seed=1)
    assert_fuses(TILES[0], lambda acc: full + (acc + bias), a, b)


def test_both_epilogues_give_the_same_bits():
    a, b = normal(40, 24, dtype="bfloat16"), normal(24, 72, dtype="bfloat16", seed=1)
    a, bias = a.at[0].set(-0.0), normal(72).at[0].set(-0.0)
    b = b.at[:, 0].set(1)
    options = {"epilogue": lambda acc: acc * 1.1 + bias}
    direct = run_stored(in_registers(), a, b, "nn", **options)
    staged = run_stored(tensor_cores(), a, b, "nn", preferred_element_type="float32", **options)
    assert np.asarray(direct).tobytes() == np.asarray(staged.astype("bfloat16")).tobytes()


@pytest.mark.emulator
@each([TILES[0], TILES[-1]])
def test_results_and_operands_may_start_anywhere(two_sms, instruments, tile):
    instruments.misalignment = 4
    full, bias = narrow(150, 200), narrow(200)
    assert_fuses(tile, lambda acc: full + (acc + bias), narrow(150, 8), narrow(8, 200, seed=1))


@pytest.mark.parametrize("start", [8, 3])
def test_a_result_may_land_inside_a_flat_buffer(start):
    """On a GPU, XLA may have the kernel write there itself."""
    a, b, flat = narrow(40, 8), narrow(8, 72, seed=1), narrow(6000)

    def updated(flat, start):
        full = lax.dynamic_slice_in_dim(flat, 3000 + start, 40 * 72).reshape(40, 72)
        result = matmul(a, b, epilogue=lambda acc: acc + full)
        return lax.dynamic_update_slice_in_dim(flat, result.ravel(), start, 0)

    expected = exact(flat)
    expected[start:][:2880] = (exact(a) @ exact(b)).ravel() + expected[3000 + start :][:2880]
    with only_plans(in_registers()):
        assert_same(jax.jit(updated)(flat, start), expected.astype("bfloat16"))


@pytest.mark.emulator
def test_a_warp_tile_has_no_bank_conflict(instruments):
    instruments.count_banks = 1
    tile, full = TILES[-1], narrow(64, 64)
    assert_fuses(tile, lambda acc: acc + full, narrow(64, 8), narrow(8, 64))
    requests, conflicts = emulator.take_bank_use("warp_tile.h")
    assert requests >= 3 * 64 * 64 // 64
    assert conflicts == 0
