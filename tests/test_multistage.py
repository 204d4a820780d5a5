"""The kernel for tensor cores without wgmma, in every form. Its tests plan for an A100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.families.multistage.dequantizing import TILES as DEQUANTIZING_TILES
from jax_cutlass._src.kernels.families.multistage.operands import TILES
from tests import emulator
from tests.quantized import E4M3, E5M2, product, quantized
from tests.ragged import expected, ragged_dot, with_gradients
from tests.strategies import dot_cases, sizes
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    dot_general,
    each,
    exact,
    integers,
    matmul,
    multistage,
    narrow,
    normal,
    only_plans,
    run_stored,
    tile_name,
)
from tests.test_expert_kernels import PRODUCTS, check_gather
from tests.test_reductions import check_both_ways
from tests.tiles import takes

LAYOUTS = ["nn", "nt", "tn", "tt"]
each_type = pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])


def each_with(tiles, narrow_type):
    forms = [(x, dtype) for x in tiles for dtype in (narrow_type, "float32") if takes(x, dtype)]
    return pytest.mark.parametrize(("tile", "dtype"), forms, ids=tile_name)


@pytest.fixture(autouse=True)
def _on_an_a100(plan_for):
    plan_for("sm_80")


def run(wanted, a, b, layout="nn", **options):
    wide = "int32" if a.dtype == "int8" else "float32"
    options = {"preferred_element_type": wide, "precision": None} | options
    return run_stored(wanted, a, b, layout, **options)


@each_with(TILES, "float16")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_in_every_layout(tile, layout, dtype):
    k = (tile.k_bytes + 16) // jnp.dtype(dtype).itemsize
    a, b = integers(tile.m + 8, k, dtype=dtype), integers(k, tile.n + 24, dtype=dtype, seed=1)
    assert_product(run(multistage(tile), a, b, layout), a, b)


@each(TILES)
def test_int8_sums_are_exact_and_wrap_the_stages(tile):
    a, b = (integers(n, 7 * tile.k_bytes + 16, dtype="int8", limit=127, seed=n) for n in (20, 75))
    assert_product(run(multistage(tile), a, b.T, "nt"), a, b.T)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
@pytest.mark.parametrize("stages", range(1, 9))
def test_k_may_end_in_any_stage(plan_for, arch, stages):
    plan_for(arch)
    a, b = narrow(9, 64 * stages - 24), narrow(64 * stages - 24, 16, seed=1)
    assert_product(run(multistage(TILES[-1]), a, b), a, b)


@each_type
@settings(max_examples=15)
@given(sizes, sizes, sizes, st.sampled_from(LAYOUTS))
def test_any_size_is_exact(dtype, m, n, k, layout):
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
    assert_product(run(multistage(), a, b, layout), a, b)


@settings(max_examples=20)
@given(dot_cases())
def test_any_dimension_numbers(case):
    lhs, rhs = narrow(*case.lhs), narrow(*case.rhs, seed=1)
    with only_plans(multistage()):
        result = jax.jit(lambda a, b: dot_general(a, b, case.numbers))(lhs, rhs)
    wide = lax.dot_general(np.float32(lhs), np.float32(rhs), case.numbers, "highest")
    assert_same(result, wide.astype("bfloat16"))


@each_type
def test_a_batch_splits_k(dtype):
    a, b = integers(2, 24, 528, dtype=dtype), integers(528, 40, dtype=dtype, seed=1)
    assert_product(run(multistage(split=True), a, b), a, b)


@pytest.mark.parametrize("split", [False, True])
def test_packed_int8_weights_cross_their_runs(split):
    a, rows = quantized(2, 9, 700, codes="int8", block=(1, -1))
    b, columns = quantized(2, 700, 140, codes="int8", block=(-1, 1), seed=1)
    with only_plans(lambda plan: multistage(split=split)(plan) and plan.tile.k_bytes == 64):
        assert_product(jax.jit(lambda a, b: product(a, b))(a, b), rows, columns)


@each([tile for tile in TILES if tile.warp_n == 128])
@pytest.mark.parametrize(("layout", "dtype"), [("nn", "bfloat16"), ("nt", "float32")])
def test_tiles_fuse_a_pair(tile, layout, dtype):
    m, n = tile.m + 3, tile.n // 2 + 8
    a, pair = narrow(m, 72), (narrow(72, n, seed=1), narrow(72, n, seed=2))
    bias, full = narrow(n), integers(m, n, dtype=dtype)

    def epilogue(gate, up):
        return jnp.maximum(gate + bias, 0) * up - full

    wanted = epilogue(*(jnp.float32(exact(a) @ exact(b)) for b in pair)).astype(dtype)
    options = {"epilogue": epilogue, "preferred_element_type": dtype}
    assert_same(run(multistage(tile), a, pair, layout, **options), wanted)


@each(TILES)
def test_tiles_reduce_both_ways(tile):
    """The last tile's second warp has no columns."""
    with only_plans(multistage(tile)):
        check_both_ways("bfloat16", tile.m + 21, tile.n + 24)


@each_with(TILES, "bfloat16")
def test_tiles_take_ragged_products_and_both_gradients(tile, dtype):
    groups = np.int32([0, 3, 130, 0, 17])
    shapes = [(160, 72), (len(groups), 72, 40), (160, 40)]
    arrays = [integers(*shape, dtype=dtype, limit=2) for shape in shapes]
    step = with_gradients(lambda *args: ragged_dot(*args, precision=None))
    with only_plans(multistage(tile)):
        assert_same(jax.jit(step)(*arrays, groups), expected(*arrays, groups))


@each(TILES)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_tiles_gather(tile, kind):
    with only_plans(multistage(tile)):
        check_gather(kind, "bfloat16", 72, 40)


@each(DEQUANTIZING_TILES)
@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_expand_a_pair_of_weights(tile, transposed):
    shape = (139, 1300) if transposed else (1300, 139)
    (gate, gates), (up, ups) = (quantized(*shape, codes="uint4", seed=s) for s in (1, 2))
    gate, gates, up, ups = (w.T if transposed else w for w in (gate, gates, up, ups))
    x = narrow(tile.n + 3 if ON_GPU else 3, 1300)
    with only_plans(multistage(tile)):
        result = jax.jit(lambda *args: product(*args, epilogue=jnp.subtract))(x, (gate, up))
    assert_product(result, x, gates - ups)


@pytest.mark.every_case
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("codes", [E4M3, E5M2])
def test_every_fp8_code_keeps_its_value(codes, dtype):
    """sm_80 has no instruction that converts them."""
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(codes))[None]
    w = jc.QuantizedArray.from_scaled(values, np.ones((1, 256), "f"), dtype=dtype)
    result = jax.jit(lambda w: product(jnp.ones((1, 1), dtype), w))(w)
    np.testing.assert_array_equal(exact(result), exact(values))


def test_float32_is_rounded_to_tf32_and_not_truncated():
    unit = 2.0**-10
    values = [1 + unit * part for part in (0.25, 0.5, 0.75, 1.25, 1023.75)] + [np.inf, np.nan]
    rounded = np.float32([1, *[1 + unit] * 3, 2, np.inf, np.nan, np.nan, 2.0**-126])
    a = np.zeros((len(rounded), 4), np.float32)
    a[:, 0] = *values, np.uint32(0x7F800001).view(np.float32), 2.0**-126
    ones = jnp.ones((4, 4))
    np.testing.assert_array_equal(run(multistage(), jnp.asarray(-a), ones)[:, 0], -rounded)
    np.testing.assert_array_equal(run(multistage(), ones, jnp.asarray(a.T))[0], rounded)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_tile_and_layout_gives_the_same_bits(dtype):
    """Which is what batch_invariant=True rests on."""
    a, b = normal(16, 200, dtype=dtype), normal(200, 16, dtype=dtype, seed=1)
    results = (
        run(multistage(x), a, b, LAYOUTS[i % 4]) for i, x in enumerate(TILES) if takes(x, dtype)
    )
    assert len({np.asarray(result).tobytes() for result in results}) == 1


@pytest.mark.parametrize("is_quantized", [False, True])
def test_segments_of_k_give_the_same_bits_in_one_block_as_in_splits(is_quantized):
    a, b = normal(3, 2100, dtype="bfloat16"), normal(2100, 16, dtype="bfloat16", seed=1)
    b = jc.quantize(b, "int4", (128, 1)) if is_quantized else b
    whole, split = (run(multistage(split=x), a, b, batch_invariant=True) for x in (False, True))
    assert np.asarray(whole).tobytes() == np.asarray(split).tobytes()


@pytest.mark.parametrize("start", [8, 3])
def test_slices_of_a_flat_buffer(start):
    """On a GPU, XLA passes these without a copy, even where cp.async cannot start."""

    def slices(flat, dynamic):
        a = flat[start:][: 72 * 328].reshape(72, 328)
        return a, lax.dynamic_slice_in_dim(flat, dynamic, 328 * 72).reshape(328, 72)

    flat = narrow(30000)
    with only_plans(multistage()):
        result = jax.jit(lambda *args: matmul(*slices(*args)))(flat, start)
    assert_product(result, *slices(flat, start))


@pytest.mark.emulator
def test_operands_may_start_anywhere(instruments):
    instruments.misalignment = 4
    a, b = narrow(2, 24, 392), narrow(392, 88, seed=1)
    for layout in ("nt", "tn"):
        assert_product(run(multistage(), a, b, layout, preferred_element_type=None), a, b)
    for kind in PRODUCTS:
        check_gather(kind, "bfloat16", 72, 40)
    w, values = quantized(392, 144, codes="uint4", block=(64, 1))
    assert_product(jax.jit(lambda a, w: product(a, w))(a, w), a, values)


@pytest.mark.emulator
@each([TILES[1], TILES[-1]])
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_copies_and_fragments_have_no_bank_conflict(instruments, tile, layout, dtype):
    instruments.count_banks = 1
    a, b = integers(tile.m, 32, dtype=dtype), integers(32, tile.n, dtype=dtype)
    run(multistage(tile), a, b, layout).block_until_ready()
    for file in ("mma_warp_op.h", "vector_tile_loader.h"):
        requests, conflicts = emulator.take_bank_use(file)
        assert requests > 0
        assert conflicts == 0
