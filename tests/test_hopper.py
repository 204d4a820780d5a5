"""The tensor-core kernel, in every form, whether or not the planner would choose it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.families.hopper import SPLITTING_TILES
from jax_cutlass._src.kernels.families.hopper import TILES as HOPPER_TILES
from tests import emulator
from tests.strategies import dot_cases, sizes
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    copies,
    dot_general,
    each,
    exact,
    hopper,
    integers,
    matmul,
    narrow,
    normal,
    only_plans,
    run_stored,
)

pytestmark = pytest.mark.hopper


both_widths = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])


def in_place(tile=None, split=False):
    return lambda plan: hopper(tile, split)(plan) and plan.copy_cycles() == 0


def run(wanted, a, b, layout="nn", **options):
    options = {"preferred_element_type": "float32", "precision": None} | options
    return run_stored(wanted, a, b, layout, **options)


@each(HOPPER_TILES)
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_tiles_in_every_layout(two_sms, tile, layout):
    dtype = "float16" if layout in ("nt", "tn") else "bfloat16"
    a = narrow(2 * tile.m + 8, 136, dtype=dtype)
    b = narrow(136, tile.n + 24, dtype=dtype, seed=1)
    assert_product(run(hopper(tile), a, b, layout), a, b)


@each(HOPPER_TILES)
def test_tiles_in_tf32(two_sms, tile):
    a, b = integers(2 * tile.m + 8, 68), integers(68, tile.n + 24, seed=1)
    assert_product(run(hopper(tile), a, b, "nt"), a, b)


@each([tile for tile in HOPPER_TILES if not tile.ping_pong])
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_one_tf32_operand_may_run_across_k(two_sms, tile, layout):
    """It goes through registers. If it is B, the kernel exchanges its operands."""
    m, n = (2 * tile.m + 8, tile.n + 24)[:: -1 if layout == "nn" else 1]
    a, b, bias = integers(m, 68), integers(68, n, seed=1), integers(n)
    result = run(in_place(tile), a, b, layout, epilogue=lambda acc: acc + bias)
    assert_same(result, np.float32(exact(a) @ exact(b) + bias))


def test_swapped_operands_split_k_in_a_batch():
    a, b = integers(2, 5, 32 * 5 + 4), integers(2, 32 * 5 + 4, 44, seed=1)
    assert_product(run(in_place(split=True), a, b), a, b)


def test_every_tf32_layout_gives_the_same_bits():
    a, b = normal(12, 300), normal(300, 16, seed=1)
    layouts = ["nn", "nt", "tn", "tt"]
    assert len({np.asarray(run(hopper(), a, b, layout)).tobytes() for layout in layouts}) == 1


@pytest.mark.parametrize("start", [4, 1])
def test_float32_is_rounded_to_tf32_and_not_truncated(request, start):
    """The second start is one that TMA cannot take."""
    if start % 4 and not ON_GPU:
        request.getfixturevalue("instruments").misalignment = 4
    unit = 2.0**-10
    values = [1 + unit * part for part in (0.25, 0.5, 0.75, 1.5, 1023.75)] + [np.inf, np.nan]
    rounded = np.float32([1, 1, 1 + unit, 1 + 2 * unit, 2, np.inf, np.nan, np.nan, 2.0**-126])
    a = np.zeros((len(rounded), 4), np.float32)
    a[:, 0] = *values, np.uint32(0x7F800001).view(np.float32), 2.0**-126

    def product(flat):
        a = flat[start:][: 4 * len(rounded)].reshape(-1, 4)
        return matmul(a, -jnp.ones((4, 4)).T, precision=None)

    with only_plans(hopper(HOPPER_TILES[-1])):
        result = jax.jit(product)(np.pad(a.ravel(), start))
    np.testing.assert_array_equal(result[:, 0], -rounded)


@each(HOPPER_TILES)
def test_the_ring_of_stages_wraps_within_and_between_tiles(two_sms, tile):
    a, b = narrow(5, 9, 64 * 7), narrow(5, 64 * 7, 16, seed=1)
    assert_product(run(hopper(tile), a, b), a, b)


@each(SPLITTING_TILES)
def test_tiles_split_k(tile):
    a, b = narrow(2, 24, 64 * 4 + 8), narrow(64 * 4 + 8, 40, seed=1)
    assert_product(run(hopper(tile, split=True), a, b, preferred_element_type=None), a, b)


@each([tile for tile in HOPPER_TILES if tile.n % 128 == 0])
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_tiles_fuse_a_pair(tile, layout):
    m, n = tile.m + 3, tile.n // 2 + 8
    a, pair = narrow(m, 72), (narrow(72, n, seed=1), narrow(72, n, seed=2))
    bias, full = narrow(n), integers(m, n)

    def epilogue(gate, up):
        return jnp.maximum(gate + bias, 0) * up - full

    expected = epilogue(*(jnp.float32(exact(a) @ exact(b)) for b in pair))
    for split in {False, tile in SPLITTING_TILES}:
        assert_same(run(hopper(tile, split), a, pair, layout, epilogue=epilogue), expected)


@both_widths
@settings(max_examples=15)
@given(sizes, sizes, sizes, st.sampled_from(["nn", "nt", "tn", "tt"]))
def test_any_size_is_exact(dtype, m, n, k, layout):
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
    assert_product(run(hopper(), a, b, layout, preferred_element_type=None), a, b)


@both_widths
@settings(max_examples=20)
@given(dot_cases())
def test_any_dimension_numbers(dtype, case):
    lhs, rhs = integers(*case.lhs, dtype=dtype), integers(*case.rhs, dtype=dtype, seed=1)
    with only_plans(hopper()):
        result = jax.jit(lambda a, b: dot_general(a, b, case.numbers))(lhs, rhs)
    expected = lax.dot_general(np.float32(lhs), np.float32(rhs), case.numbers, "highest")
    assert_same(result, expected.astype(dtype))


def test_batches_share_operands_along_any_of_three_axes():
    a, b = narrow(2, 1, 3, 16, 8), narrow(2, 2, 1, 8, 24, seed=1)
    assert_product(run(hopper(), a, b), a, b)


def test_aligned_operands_are_not_copied_and_odd_ones_are_padded():
    def explained(k):
        a, b = narrow(256, k), narrow(256, k, seed=1)
        with only_plans(hopper()):
            return str(jc.explain(lambda: matmul(a, b.T))), copies(
                lambda a, b: matmul(a, b.T), a, b
            )

    line, moved = explained(72)
    assert line.endswith("no copies")
    assert moved == []
    assert explained(71)[0].endswith("pads lhs, pads rhs")


def test_tf32_transposes_only_the_smaller_of_two_operands_that_run_across_k():
    a, b = (jax.ShapeDtypeStruct((4096, size), "float32") for size in (4096, 1024))
    for layout, moves in [
        (lambda a, b: (a, a.T), "no copies"),
        (lambda a, b: (a, b), "no copies"),
        (lambda a, b: (b.T, a.T), "no copies"),
        (lambda a, b: (a.T, b), "1, transposes rhs"),
        (lambda a, b: (b.T, a), "1, transposes lhs"),
    ]:
        line = str(jc.explain(lambda a, b, turn: matmul(*turn(a, b), precision=None), a, b, layout))
        assert re.search(f"jc_hopper_f32_.*{moves}$", line)


def test_tf32_takes_a_batch_axis_inside_k_and_a_pair():
    a, pair = integers(9, 3, 5), (integers(2, 9, 3, 6, seed=1), integers(2, 9, 3, 6, seed=2))
    numbers = ((0,), (1,)), ((1,), (2,))
    with only_plans(hopper()):
        result = jax.jit(lambda a, b: dot_general(a, b, numbers, epilogue=jnp.subtract))(a, pair)
    assert_same(result, lax.dot_general(a, pair[0] - pair[1], numbers, "highest"))


@pytest.mark.gpu  # On the CPU, XLA copies slices for any custom call.
def test_scan_copies_no_layer_of_stacked_weights():
    def layers(x, weights):
        return lax.scan(lambda x, w: (matmul(x, w, batch_invariant=True), None), x, weights)[0]

    x, weights = (
        narrow(8, 1024),
        jnp.stack([jnp.eye(1024, k=k, dtype="bfloat16") for k in (1, 2, 4)]),
    )
    program = jax.jit(layers).lower(x, weights).compile()
    assert_same(program(x, weights), jnp.pad(x[:, :-7], [(0, 0), (7, 0)]))
    assert program.memory_analysis().temp_size_in_bytes < weights[0].nbytes


@each([HOPPER_TILES[0], HOPPER_TILES[-1]])
@pytest.mark.parametrize("start", [8, 3])
def test_slices_of_a_flat_buffer(two_sms, tile, start):
    """On a GPU, XLA passes these without a copy, even where TMA cannot start."""

    def slices(flat, dynamic):
        a = flat[start:][: 264 * 328].reshape(264, 328)
        return a, lax.dynamic_slice_in_dim(flat, dynamic, 328 * 72).reshape(328, 72)

    flat = narrow(90000)
    with only_plans(hopper(tile)):
        result = jax.jit(lambda *args: matmul(*slices(*args)))(flat, start)
    assert_product(result, *slices(flat, start))


@pytest.mark.emulator
@each([HOPPER_TILES[0], HOPPER_TILES[-1]])
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_operands_may_start_anywhere(two_sms, instruments, tile, layout):
    instruments.misalignment = 4
    a, b = narrow(3, 72, 136), narrow(136, 88, seed=1)
    assert_product(run(hopper(tile), a, b, layout), a, b)


def test_each_element_is_within_the_rounding_bound():
    a, b = normal(40, 1000, dtype="bfloat16"), normal(1000, 48, dtype="bfloat16", seed=1)
    error = np.abs(exact(run(hopper(), a, b)) - exact(a) @ exact(b))
    assert (error <= 2.0**-19 * (np.abs(exact(a)) @ np.abs(exact(b)))).all()


def test_every_tile_gives_the_same_bits():
    """Which is what batch_invariant=True rests on."""
    a, b = normal(9, 300, dtype="bfloat16"), normal(300, 16, dtype="bfloat16", seed=1)
    assert len({np.asarray(run(hopper(tile), a, b)).tobytes() for tile in HOPPER_TILES}) == 1


def test_a_dot_algorithm_in_float32_stays_off_the_tensor_cores():
    a = jax.ShapeDtypeStruct((2048, 2048), "bfloat16")
    assert "jc_hopper" in str(jc.explain(lambda a: matmul(a, a), a))
    assert "jc_simt" in str(jc.explain(lambda a: matmul(a, a, precision="F32_F32_F32"), a))


def test_highest_precision_keeps_float32_off_the_tensor_cores():
    a = jax.ShapeDtypeStruct((2048, 2048), "float32")
    for precision in ("highest", ("default", "highest")):
        assert "jc_simt" in str(jc.explain(matmul, a, a, precision=precision))


@pytest.mark.emulator
@each(HOPPER_TILES[:3])
def test_the_epilogue_has_no_bank_conflict(instruments, tile):
    instruments.count_banks = 1
    run(hopper(tile), narrow(tile.m, 8), narrow(8, tile.n)).block_until_ready()
    for file in ("warp_epilogue.h", "skewed_tile_reader.h"):
        assert emulator.take_bank_use(file) == (tile.m * tile.n // 32, 0)


@pytest.mark.emulator
def test_swapped_operands_have_no_bank_conflict(instruments):
    instruments.count_banks, tile = 1, HOPPER_TILES[1]
    run(in_place(tile), integers(tile.n, 32), integers(32, tile.m)).block_until_ready()
    assert emulator.take_bank_use("warpgroup_mainloop.h") == (tile.m, 0)
    assert emulator.take_bank_use("warp_epilogue.h") == (tile.m * tile.n // 32, 0)
