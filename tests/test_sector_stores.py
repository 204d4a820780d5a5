"""Hopper's epilogue writes whole sectors of a large result, wherever its rows start."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.warp_specialized import HopperTile
from tests.support import (
    assert_product,
    assert_same,
    each,
    exact,
    hopper,
    matmul,
    narrow,
    only_plans,
)

pytestmark = pytest.mark.hopper

WIDE = HopperTile(64, 256, ping_pong=True)
TALL = HopperTile(128, 128, ping_pong=True)


@pytest.fixture(autouse=True)
def every_result_is_large(monkeypatch, change_gpu):
    change_gpu(sms=2, compiles_sizes=True)
    monkeypatch.setattr("jax_cutlass._src.kernels.problem._L2_BYTES", 0)
    monkeypatch.setattr("jax_cutlass._src.kernels.warp_specialized._LONG_ROW", 0)


def run(tile, fn, *args):
    with only_plans(lambda plan: hopper(tile)(plan) and plan.stores_sectors):
        return jax.jit(lambda *args: fn(*args))(*args)


@pytest.mark.every_case
@pytest.mark.parametrize("alignment", [1, 2, 4, 8])
@settings(max_examples=10)
@given(st.integers(2, 70), st.integers(0, 40), st.integers(0, 7))
def test_rows_may_start_anywhere_in_a_sector(alignment, m, sectors, odd):
    n = 16 * sectors + 128 + (2 * odd + 1) * alignment % 16
    a, b = narrow(2, m, 8), narrow(2, 8, n, seed=1)
    assert_product(run(WIDE, matmul, a, b), a, b)


@each([HopperTile(128, 256, cluster=2), HopperTile(128, 192), TALL, WIDE])
def test_a_tile_may_end_in_the_sector_in_which_it_starts(tile):
    n = tile.n + 3
    a, b, bias = narrow(2 * tile.m + 21, 8), narrow(8, n, seed=1), narrow(n, seed=2)
    result = run(tile, lambda a, b: matmul(a, b, epilogue=lambda acc: acc + bias), a, b)
    assert_same(result, (exact(a) @ exact(b) + exact(bias)).astype(a.dtype))


def test_a_pair_of_weights_may_have_two_results():
    a, gate, up = narrow(70, 8), narrow(8, 195, seed=1), narrow(8, 195, seed=2)

    def pair(a, *weights):
        return matmul(a, weights, epilogue=lambda x, y: (x + y, x - y))

    x, y = exact(a) @ exact(gate), exact(a) @ exact(up)
    assert_same(run(WIDE, pair, a, gate, up), ((x + y).astype(a.dtype), (x - y).astype(a.dtype)))


def test_a_group_leaves_the_rows_of_the_next_alone():
    sizes = np.array([3, 0, 70, 17], "int32")
    a, b = narrow(sizes.sum(), 8), narrow(len(sizes), 8, 139, seed=1)
    result = run(TALL, jc.ragged_dot, a, b, sizes)
    expected = np.einsum("mk,mkn->mn", exact(a), np.repeat(exact(b), sizes, 0))
    assert_same(result, expected.astype(a.dtype))


@pytest.mark.parametrize("start", [16, 8, 3])
def test_the_rest_of_a_flat_buffer_keeps_its_values(start):
    """On a GPU, XLA may have the kernel write there itself."""
    a, b, flat = narrow(40, 8), narrow(8, 136, seed=1), narrow(6000)

    def updated(flat, start):
        return lax.dynamic_update_slice_in_dim(flat, matmul(a, b).ravel(), start, 0)

    expected = exact(flat)
    expected[start:][: 40 * 136] = (exact(a) @ exact(b)).ravel()
    assert_same(run(WIDE, updated, flat, start), expected.astype(a.dtype))


@pytest.mark.emulator
def test_the_result_itself_may_start_inside_a_sector(instruments):
    instruments.misalignment = 4
    a, b = narrow(40, 8), narrow(8, 136, seed=1)
    assert_product(run(WIDE, matmul, a, b), a, b)


@pytest.mark.gpu
def test_a_result_that_really_exceeds_l2():
    a, b = narrow(1030, 72), narrow(72, 30523, seed=1)
    assert_product(run(None, matmul, a, b), a, b)
