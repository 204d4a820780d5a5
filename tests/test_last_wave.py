"""A last wave that would leave SMs idle is split along K, and a second kernel finishes it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.kernels.families.hopper import TILES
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
)

pytestmark = pytest.mark.hopper

K = 64 * 9 + 8  # The last split is shorter than the others.


@pytest.fixture(autouse=True)
def six_sms(change_gpu):
    change_gpu(sms=6, compiles_sizes=True)


def split(tile=None):
    def wanted(plan):
        return getattr(plan, "last_wave", None) and tile in (None, plan.tile)

    return wanted


@each(TILES)
def test_whole_tiles_and_split_ones_make_the_product(tile):
    a, b = narrow(7, 9, K), narrow(7, K, 24, seed=1)
    assert_product(run_stored(split(tile), a, b, "nn", preferred_element_type="float32"), a, b)


@each(TILES[::3])
def test_the_second_kernel_runs_the_epilogue_on_every_warps_rows(tile):
    m, n = 7 * tile.m * tile.cluster - 5, min(72, tile.n - 8)
    a, b = narrow(m, K), narrow(K, n, seed=1)
    bias, residual = narrow(n, seed=2), narrow(m, n, seed=3)

    def epilogue(acc):
        return jnp.maximum(acc + bias, 0) - residual

    result = run_stored(split(tile), a, b, "nt", epilogue=epilogue)
    assert_same(result, epilogue(jnp.float32(exact(a) @ exact(b))).astype(a.dtype))


@pytest.mark.parametrize(("dtype", "out"), [("float32", "float32"), ("int8", "int32")])
def test_other_types_keep_their_accumulators(dtype, out):
    a, b = integers(7, 9, 2 * K, dtype=dtype), integers(7, 2 * K, 32, dtype=dtype, seed=1)
    result = run_stored(split(), a, b, "nn", precision=None, preferred_element_type=out)
    assert_same(result, (exact(a) @ exact(b)).astype(out))


def test_a_pair_of_weights_stays_paired():
    a, gate, up = narrow(7, 9, K), narrow(K, 24, seed=1), narrow(K, 24, seed=2)
    with only_plans(split()):
        product = jax.vmap(lambda a, *b: matmul(a, b, epilogue=lambda x, y: x - 2 * y))
        result = jax.jit(product)(a, jnp.stack([gate] * 7), jnp.stack([up] * 7))
    assert_same(result, (exact(a) @ (exact(gate) - 2 * exact(up))).astype(a.dtype))


def test_quantised_weights_keep_their_scales():
    a, codes = narrow(5, 2304), integers(2304, 7 * 128 - 8, dtype="int8", limit=7, seed=1)
    scales = jnp.asarray(2.0 ** (np.arange(18 * codes.shape[1]) % 3).reshape(18, -1), a.dtype)
    weights = jc.QuantizedArray.from_scaled(codes.astype(jnp.int4), scales, (128, 1))
    with only_plans(split()):
        result = jax.jit(lambda a, w: matmul(a, w, preferred_element_type="float32"))(a, weights)
    assert_product(result, a, exact(codes) * np.repeat(exact(scales), 128, 0))


def test_a_gpu_with_fewer_sms_than_planned_gives_the_same_bits():
    a, b = normal(7, 9, K, dtype="bfloat16"), normal(7, K, 24, dtype="bfloat16", seed=1)

    def result(clusters):
        candidates = planner.candidates

        def one(*args):
            plan = next(filter(split(TILES[4]), candidates(*args)[0]))
            return [dataclasses.replace(plan, clusters=clusters)], ""

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planner, "candidates", one)
            return jax.jit(lambda a, b: matmul(a, b, preferred_element_type="float32"))(a, b)

    assert_same(result(2), result(6))
