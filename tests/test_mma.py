"""The mma.sync kernel, in every form, whether or not the planner would choose it."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_cutlass._src.kernels.families.mma import SPLITTING_TILES as SPLITTING_MMA_TILES
from jax_cutlass._src.kernels.families.mma import TILES as MMA_TILES
from tests import emulator
from tests.strategies import sizes
from tests.support import (
    assert_product,
    assert_same,
    each,
    exact,
    integers,
    mma,
    narrow,
    normal,
    run_stored,
)

pytestmark = pytest.mark.tensor_cores


def check(wanted, m, n, k, layout="nn", batch=(), dtype="bfloat16"):
    a, b = narrow(*batch, m, k, dtype=dtype), narrow(*batch, k, n, dtype=dtype, seed=1)
    assert_product(run_stored(wanted, a, b, layout), a, b)


@each(MMA_TILES)
@pytest.mark.parametrize(("layout", "dtype"), [("nn", "bfloat16"), ("tt", "float16")])
def test_tiles_load_vectors_words_and_single_values(tile, layout, dtype):
    for odd in (8, 2, 1):
        sizes = tile.m + odd, tile.n + odd, 2 * tile.k + odd
        check(mma(tile), *sizes, layout, dtype=dtype)


@each(SPLITTING_MMA_TILES)
def test_tiles_split_k(tile):
    check(mma(tile, split=True), 11, 14, 3 * tile.k + 3, "nt", batch=(2,))


@pytest.mark.parametrize(("n", "k"), [(14, 200), (14, 9000), (13, 200)])
@pytest.mark.parametrize("wide", [False, True])
def test_splits_are_added_in_slices_or_in_vectors(monkeypatch, wide, n, k):
    monkeypatch.setattr(
        "jax_cutlass._src.kernels.tiled._WIDE_REDUCE_ELEMENTS", 1 if wide else 2**30
    )
    check(mma(MMA_TILES[2], split=True), 6, n, k)


@settings(max_examples=20)
@given(sizes, sizes, sizes, st.sampled_from(["nn", "nt", "tn", "tt"]))
def test_any_size_is_exact(m, n, k, layout):
    check(mma(), m, n, k, layout, batch=(2,))


@each([MMA_TILES[0], MMA_TILES[-1]])
@pytest.mark.parametrize("n", [36, 35])
def test_tiles_fuse(tile, n):
    a, b, bias, full = narrow(3, 21, 40), narrow(40, n, seed=1), integers(n), narrow(3, 21, n)

    def epilogue(acc):
        return jnp.maximum(acc + bias, 0) - full

    expected = epilogue(jnp.float32(exact(a) @ exact(b))).astype("bfloat16")
    assert_same(run_stored(mma(tile), a, b, "nn", epilogue=epilogue), expected)


def test_a_neighbours_nan_reaches_no_other_matrix():
    a, b = (narrow(3, 9, 9, seed=seed).at[1].set(jnp.nan) for seed in range(2))
    for layout in ("nn", "tt"):
        assert_product(run_stored(mma(), a, b, layout), a, b)


def test_each_element_is_within_the_rounding_bound():
    a, b = normal(20, 1000, dtype="bfloat16"), normal(1000, 24, dtype="bfloat16", seed=1)
    result = run_stored(mma(), a, b, "nn", preferred_element_type="float32")
    error = np.abs(exact(result) - exact(a) @ exact(b))
    assert (error <= 2.0**-19 * (np.abs(exact(a)) @ np.abs(exact(b)))).all()


@pytest.mark.emulator
def test_buffers_may_start_anywhere(instruments):
    instruments.misalignment = 4
    check(mma(), 16, 16, 128, batch=(4,))


@pytest.mark.emulator
@each(MMA_TILES)
def test_fragments_and_staged_sums_have_no_bank_conflict(instruments, tile):
    instruments.count_banks = 1
    check(mma(tile), tile.m, tile.n, tile.k, "nt")
    for file in ("mma_warp_op.h", "mma_epilogue.h"):
        accesses, conflicts = emulator.take_bank_use(file)
        assert accesses > 0 == conflicts
