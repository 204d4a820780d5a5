"""The kernels for 4-bit and 8-bit operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_cutlass as jc
from jax_cutlass._src.kernels.families.fp8 import TILES as FP8_TILES
from tests import emulator
from tests.quantized import E2M1, E4M3, E5M2, E8M0, nvfp4, product, quantized, rounding
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    each,
    exact,
    gpu,
    integers,
    narrow,
    normal,
    on_hopper,
    only_plans,
    tensor_cores,
)
from tests.tiles import DEQUANTIZING_TILES, TILES, is_ping_pong

pytestmark = pytest.mark.tensor_cores


def run(wanted, a, b, **options):
    with only_plans(wanted):
        return jax.jit(lambda a, b: product(a, b, **options))(a, b)


def assert_all(array, value):
    assert bool(jnp.all(array == value))


@each(DEQUANTIZING_TILES)
def test_each_weight_only_tile_wraps_its_ring_and_stops_at_the_edges(two_sms, tile):
    x, (w, values) = narrow(2, tile.n // 8 + 1, 600), quantized(2, 600, 136)
    x = narrow(2, tile.n + 3, 600) if ON_GPU or tile.n < 64 else x
    assert_product(run(tensor_cores(tile), x, w), x, values)


FORMATS = [
    ("int4", (32, 1), "float16", "float16"),
    ("int4", (-1, -1), "bfloat16", "float32"),
    ("uint4", (64, 1), "bfloat16", "bfloat16"),
    ("uint4", (128, 3), "bfloat16", "float16"),
    ("uint4", (384, 1), "float16", "float16"),
    ("int8", (-1, 1), "bfloat16", "float32"),
    ("uint8", (32, 1), "float16", "float16"),
    (E4M3, (128, 128), "bfloat16", "float32"),
    (E5M2, (64, 1), "float16", "bfloat16"),
]


@pytest.mark.parametrize(("codes", "block", "dtype", "scales"), FORMATS)
def test_the_kernel_dequantises_to_the_same_bits_as_jax(codes, block, dtype, scales):
    w, values = quantized(395, 21, codes=codes, block=block, dtype=dtype, scales=scales)
    np.testing.assert_array_equal(exact(w.dequantize()), values)
    # Now every product of a code and a scale must be rounded.
    leaves, tree = jax.tree.flatten(w)
    w = tree.unflatten([leaves[0], normal(*leaves[1].shape, dtype=scales), *leaves[2:]])
    rows = np.arange(395) if ON_GPU else np.arange(0, 395, 9)
    assert_same(run(tensor_cores(), jnp.eye(395, dtype=dtype)[rows], w), w.dequantize()[rows])


def assert_gives_its_values(w):
    k, pick = len(w), slice(None, None, 1 if ON_GPU else 9)
    assert_same(run(tensor_cores(), jnp.eye(k, dtype=w.dtype)[pick], w), w.dequantize()[pick])


@pytest.mark.parametrize(
    ("codes", "block", "dtype", "scales"),
    [
        (E2M1, (32, 1), "bfloat16", E8M0),
        (E2M1, (32, 1), "float16", E8M0),
        (E2M1, (16, 1), "float16", E4M3),
        (E2M1, (96, 1), "bfloat16", "bfloat16"),
        ("nf4", (64, 1), "bfloat16", "float32"),
        (E4M3, (32, 1), "bfloat16", E8M0),
    ],
)
def test_each_published_format_gives_the_same_bits_as_jax(codes, block, dtype, scales):
    assert_gives_its_values(rounding(295, 32, codes=codes, block=block, dtype=dtype, scales=scales))


@pytest.mark.parametrize(
    ("codes", "block", "scales"),
    [
        ("uint4", (32, 1), "bfloat16"),
        ("int4", (1, 64), "float16"),
        ("nf4", (48, 1), "float32"),
        (E2M1, (32, 1), E8M0),
        ("uint8", (-1, 1), "float32"),
        ("uint8", (1, 32), "float32"),
        (E4M3, (128, 128), "float32"),
    ],
)
def test_a_transposed_matrix_gives_the_same_bits_as_jax(codes, block, scales):
    assert_gives_its_values(rounding(141, 275, codes=codes, block=block, scales=scales).T)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_matrix_of_a_pair_has_its_own_tensor_scale(transposed):
    (gate, gates), (up, ups) = (nvfp4(2, 80, 80, seed=seed) for seed in (1, 2))
    gate, gates, up, ups = (w.mT if transposed else w for w in (gate, gates, up, ups))
    x = narrow(2, 3, 80)
    assert_product(product(x, (gate, up), epilogue=jnp.subtract), x, gates - ups)


def test_the_extreme_scales_of_e8m0():
    scales = np.array([[0, 1, 254, 255]], np.uint8).view(jnp.dtype(E8M0))
    w = jc.QuantizedArray.from_scaled(np.array([[4, 1, 0.5, 1]]).astype(jnp.dtype(E2M1)), scales)
    result = exact(product(jnp.ones((1, 1), "bfloat16"), w))
    np.testing.assert_array_equal(result, [[2.0**-125, 2.0**-126, 2.0**126, np.nan]])


@pytest.mark.parametrize(
    ("tile", "codes", "block", "split"),
    [(0, "uint4", (32, 1), True), (2, "int8", (1, -1), False), (3, E4M3, (16, 1), False)],
)
def test_a_gated_pair_of_transposed_matrices(tile, codes, block, split):
    (gate, gates), (up, ups) = (
        quantized(139, 520, codes=codes, block=block, seed=s) for s in (1, 2)
    )
    x, wanted = narrow(19, 520), tensor_cores(DEQUANTIZING_TILES[tile], split)
    assert_product(run(wanted, x, (gate.T, up.T), epilogue=jnp.subtract), x, (gates - ups).T)


def test_a_transposed_product_reads_no_code_past_its_columns():
    """The codes of the next 128 rows follow them in memory."""
    codes = jnp.ones((130, 40), E4M3).at[128:].set(jnp.nan)
    w = jc.QuantizedArray.from_scaled(codes, np.ones((1, 40), "f"))
    assert_all(product(jnp.ones((1, 40), "bfloat16"), w.T)[0, :128], 40)


@settings(max_examples=40 if ON_GPU else 8)
@given(st.integers(1, 40), st.integers(1, 140), st.integers(1, 300), st.sampled_from(FORMATS[::5]))
def test_any_size_is_exact(m, n, k, form):
    codes, block, dtype, scales = form
    w, values = quantized(k, n, codes=codes, block=block, dtype=dtype, scales=scales)
    x, y = narrow(m, k, dtype=dtype), narrow(m, n, dtype=dtype)
    assert_product(product(x, w), x, values)
    assert_product(product(y, w.T), y, values.T)


@pytest.mark.parametrize(
    ("tile", "codes", "split"),
    [(0, "uint4", False), (0, "int4", True), (2, "int8", False), (-2, "int4", False)],
)
def test_a_gated_pair_with_captured_arrays(tile, codes, split):
    (gate, gates), (up, ups) = (
        quantized(520, 80 - tile, codes=codes, seed=seed) for seed in (1, 2)
    )
    x, bias, full = narrow(19, 520), narrow(80 - tile), integers(19, 80 - tile)

    def epilogue(gate, up):
        return jnp.where(gate + bias > 0, up, full)

    expected = epilogue(*(jnp.float32(exact(x) @ w) for w in (gates, ups))).astype(x.dtype)
    wanted = tensor_cores(DEQUANTIZING_TILES[tile], split)
    assert_same(run(wanted, x, (gate, up), epilogue=epilogue), expected)


def test_every_weight_only_tile_gives_the_same_bits():
    x = normal(3, 300, dtype="bfloat16")
    w = jc.quantize(normal(300, 16, dtype="bfloat16"), "int4", (128, 1))
    assert len({np.asarray(run(tensor_cores(t), x, w)).tobytes() for t in DEQUANTIZING_TILES}) == 1


def test_padding_and_unused_rows_leak_nothing():
    """The largest float16 weights, with a NaN in one row and one column."""
    w = jc.quantize(jnp.full((40, 9), 65504, "float16").at[0, 4].set(jnp.nan), "int4", (-1, 1))
    x = jnp.eye(3, 40, 1, dtype="float16").at[2, 0].set(jnp.nan)
    finite = np.ones((3, 9), bool)
    finite[2], finite[:, 4] = False, False
    np.testing.assert_array_equal(np.isfinite(product(x, w)), finite)


@pytest.mark.hopper
@each(FP8_TILES)
def test_each_fp8_tile_applies_the_scales_of_its_blocks(two_sms, tile):
    a, rows = quantized(tile.m // 2 + 9, 700, codes=E4M3, block=(1, 128), scales="float32")
    b, columns = quantized(700, 136, codes=E4M3, block=(256, 128), scales="float32", seed=1)
    assert_product(run(tensor_cores(tile), a, b), rows, columns)


@pytest.mark.parametrize(
    ("codes", "left", "right", "split"),
    [
        on_hopper(E4M3, (-1, -1), (-1, -1), False),
        on_hopper(E5M2, (1, -1), (-1, 1), True),
        on_hopper(E4M3, (1, 256), (-1, 1), False),
        on_hopper(E4M3, (4, -1), (128, -1), False),
        on_hopper(E4M3, (128, 128), (128, 128), True),
        ("int8", (1, -1), (-1, 1), False),
        ("int8", (-1, -1), (-1, 8), True),
    ],
)
def test_both_operands_stay_codes(codes, left, right, split):
    a, rows = quantized(2, 9, 300, codes=codes, block=left)
    b, columns = quantized(2, 300, 140, codes=codes, block=right, seed=1)
    assert str(jc.explain(product, a, b)).startswith(codes.replace("float", "f"))
    assert_product(run(tensor_cores(split=split), a, b), rows, columns)


@pytest.mark.parametrize(
    ("codes", "left", "right"), [on_hopper(E4M3, 128, (128, 128)), ("int8", -1, (-1, 1))]
)
def test_a_gated_pair_of_codes(codes, left, right):
    a, rows = quantized(9, 300, codes=codes, block=(1, left))
    pair, values = zip(
        *(quantized(300, 140, codes=codes, block=right, seed=s) for s in (1, 2)), strict=True
    )
    expected = np.maximum(*(rows @ w for w in values)).astype(a.dtype)
    assert_same(product(a, pair, epilogue=jnp.maximum), expected)


INT8_TILES = [tile for tile in TILES if not is_ping_pong(tile) or tile.cluster == 1]


@each(INT8_TILES if ON_GPU else INT8_TILES[::6])
def test_int8_sums_are_exact(two_sms, tile):
    a, b = (integers(n, 700, dtype="int8", limit=127, seed=n) for n in (70, 75))
    with only_plans(tensor_cores(tile)):
        result = jax.jit(lambda a, b: product(a, b.T, preferred_element_type="int32"))(a, b)
    assert_product(result, a, b.T)


@pytest.mark.parametrize("split", [False, True])
def test_integer_sums_do_not_pass_through_floats(split):
    a = jnp.full((1, 4609), 127, "int8")
    signs = jnp.array([1, -1, 0], "int8") * a.T  # Some negative sums have the bits of a NaN.
    result = run(
        tensor_cores(split=split),
        jnp.vstack([a, a.at[0, 1:].set(0)]),
        signs,
        preferred_element_type="int32",
    )
    assert result.tolist() == [[74338561, -74338561, 0], [16129, -16129, 0]]


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("int8", None), on_hopper(E4M3, None), on_hopper(E5M2, "float32")]
)
def test_plain_bytes_give_what_jax_gives(dtype, preferred):
    a, b = integers(2, 50, 21, dtype=dtype), integers(50, 30, dtype=dtype, seed=1)
    ours, theirs = (
        functools.partial(multiply, preferred_element_type=preferred)
        for multiply in (product, jnp.matmul)
    )
    on_cpu = jax.device_put((a.mT, b), jax.devices("cpu")[0])
    assert_same(jax.jit(lambda a, b: ours(a.mT, b))(a, b), theirs(*on_cpu))


def test_an_integer_accumulator_reaches_the_epilogue():
    a, b = integers(9, 64, dtype="int8", limit=127), integers(64, 20, dtype="int8", limit=127)
    sums = (exact(a) @ exact(b)).astype(np.int32)
    assert_same(product(a, b, epilogue=lambda acc: acc >> 11), (sums >> 11).astype(np.int8))


@pytest.mark.hopper
def test_fp8_sums_are_kept_in_float32():
    """Tensor cores alone would drop each later term, which is 2^-16 of the first."""
    a = jnp.ones((1, 4096), E4M3).at[0, :128].set(0).at[0, 0].set(256)
    assert run(tensor_cores(), a, a.T, preferred_element_type="float32").tolist() == [
        [65536 + 3968]
    ]


def test_sign_extension():
    column = jnp.arange(-8, 8, dtype="bfloat16")[:, None]
    assert_same(
        product(jnp.eye(16, dtype="bfloat16"), jc.quantize(column, "int4", (-1, 1))), column
    )


@pytest.mark.hopper
def test_a_partial_block_of_scales():
    m, n, k = (1088, 2048, 2048) if ON_GPU else (136, 8, 256)

    def ones(rows, columns, last):
        scales = np.ones((-(-rows // 128), -(-columns // 128)), np.float32)
        scales[-1] = last
        return jc.QuantizedArray.from_scaled(jnp.ones((rows, columns), E4M3), scales, (128, 128))

    result = product(ones(m, k, 2), ones(k, n, 1))
    assert_all(result[: m // 128 * 128], k)
    assert_all(result[m // 128 * 128 :], 2 * k)


@pytest.mark.hopper
def test_a_block_of_zeros_gives_zero():
    a, b = (
        jc.quantize(jnp.zeros((1, 128)), E4M3, (1, 128)),
        jc.quantize(jnp.ones((128, 128)), E4M3, (128, 128)),
    )
    assert_all(product(a, b), 0)


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_no_shape_hangs_the_scheduler():
    w = jc.quantize(jnp.ones((8192, 2560), "float16"), "int4", (128, 1))
    assert_all(product(jnp.ones((16, 8192), "float16"), w), 8192)


@pytest.mark.parametrize("codes", ["uint4", "int8"])
def test_leaves_that_are_slices_of_flat_buffers(two_sms, codes):
    """On a GPU, XLA passes these without a copy, even where TMA cannot start."""
    x, (w, values) = narrow(5, 520), quantized(520, 144, codes=codes)
    flat = jax.tree.map(lambda leaf: jnp.pad(leaf.ravel(), 1), w)

    def sliced(flat):
        return product(x, jax.tree.map(lambda a, b: a[1:-1].reshape(b.shape), flat, w))

    assert_product(jax.jit(sliced)(flat), x, values)


@pytest.mark.emulator
def test_operands_may_start_anywhere(two_sms, instruments):
    instruments.misalignment = 4
    x, (w, values) = narrow(5, 600), quantized(600, 144, codes="uint4", block=(64, 1))
    assert_product(run(tensor_cores(), x, w), x, values)
    assert_product(run(tensor_cores(), x[:, :144], w.T), x[:, :144], values.T)
    codes, block = (E4M3, 128) if gpu().has_wgmma else ("int8", -1)
    a, rows = quantized(9, 300, codes=codes, block=(1, block))
    b, columns = quantized(300, 140, codes=codes, block=(block, 128))
    assert_product(run(tensor_cores(), a, b), rows, columns)
    w, values = quantized(600, 137, codes="int8", block=(-1, 1), scales="float32")
    assert_product(run(tensor_cores(), x, w), x, values)


@pytest.mark.emulator
@pytest.mark.parametrize("codes", ["int4", "int8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_reading_codes_has_no_bank_conflict(instruments, codes, transposed):
    instruments.count_banks, (w, _) = 1, quantized(128, 128, codes=codes)
    run(tensor_cores(), narrow(5, 128), w.T if transposed else w).block_until_ready()
    requests, conflicts = emulator.take_bank_use("code_readers.h")
    assert requests > 0 == conflicts
