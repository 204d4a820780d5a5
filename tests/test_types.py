"""Products of integers, bools, complex numbers and float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_cutlass as jc
from jax_cutlass._src.ir.dtypes import GENERAL_TYPES
from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.kernels.families.mma import DOUBLE_TILES
from jax_cutlass._src.runtime.backend import BACKENDS
from tests import emulator
from tests.meshes import make_mesh, put
from tests.support import (
    ON_GPU,
    assert_equal,
    gpu,
    kernel_calls,
    matmul,
    mma,
    run_stored,
    tile_name,
    tiled,
    values,
)

pytestmark = pytest.mark.usefixtures("x64")
float64_mma = pytest.mark.skipif(not gpu().has_float64_mma, reason="needs float64 tensor cores")


def check(wanted, dtype, m, n, k, layout="nn", batch=()):
    a, b = values(dtype, *batch, m, k), values(dtype, *batch, k, n, seed=1)
    assert_equal(run_stored(wanted, a, b, layout), a @ b)


def check_edges(wanted, tile, dtype, layout):
    depth = tile.k * (tile.stages + 1)
    check(wanted, dtype, tile.m + 4, tile.n + 8, depth + 4, layout)
    check(wanted, dtype, tile.m + 3, tile.n + 1, depth - 1, layout)


@pytest.mark.parametrize("dtype", GENERAL_TYPES)
def test_each_type_gives_numpys_product(dtype):
    """Integers span their whole range, so nearly every sum wraps around."""
    a, b = values(dtype, 2, 37, 70), values(dtype, 70, 45, seed=1)
    assert_equal(matmul(a, b), a @ b)
    assert kernel_calls(matmul, a, b) == 1


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("tile", simt.TILES[2], ids=tile_name)
def test_tiles_for_values_of_eight_bytes(tile, layout):
    check_edges(tiled(tile), tile, "complex64" if layout == "nn" or ON_GPU else "int64", layout)


@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(dtype, tile) for dtype, tiles in DOUBLE_TILES.items() for tile in tiles],
    ids=tile_name,
)
@float64_mma
def test_tiles_on_float64_tensor_cores(dtype, tile, layout):
    check_edges(mma(tile), tile, dtype, layout)


@pytest.mark.parametrize("tile", list(simt.TILES[1])[:: 1 if ON_GPU else 6], ids=tile_name)
def test_tiles_multiply_integers(tile):
    check_edges(tiled(tile), tile, "int32", "nt")


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [
        ("bool", tiled),
        ("uint16", tiled),
        ("int64", tiled),
        pytest.param("complex128", mma, marks=float64_mma),
    ],
)
def test_split_k(dtype, kernel):
    check(kernel(split=True), dtype, 19, 22, 700, batch=(2,))


@settings(max_examples=20 if ON_GPU else 4)
@given(st.sampled_from(["int32", "complex64", "float64"]), st.tuples(*[st.integers(1, 90)] * 3))
def test_any_size_is_exact(dtype, sizes):
    m, n, k = sizes
    a, b = values(dtype, m, k), values(dtype, k, n, seed=1)
    assert_equal(matmul(a, b), a @ b)


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_gpu_without_float64_tensor_cores(monkeypatch, dtype):
    monkeypatch.setitem(BACKENDS, "cpu", emulator.backend("sm_75"))
    check(tiled(), dtype, 35, 67, 41)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("dtype", "kernel"), [("complex64", tiled), pytest.param("float64", mma, marks=float64_mma)]
)
def test_buffers_may_start_anywhere(instruments, dtype, kernel):
    instruments.misalignment = 8
    check(kernel(), dtype, 32, 32, 32)


@pytest.mark.emulator
@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("dtype", DOUBLE_TILES)
@float64_mma
def test_float64_fragments_have_no_bank_conflict(instruments, dtype, layout):
    instruments.count_banks = 1
    tile = next(iter(DOUBLE_TILES[dtype]))
    check(mma(tile), dtype, tile.m, tile.n, tile.k, layout)
    requests, conflicts = emulator.take_bank_use("double_warp_op.h")
    assert requests > 0
    assert conflicts == 0


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        ("uint8", "uint8", "int32"),
        ("int16", "int16", "int64"),
        ("int8", "uint8", None),
        ("bool", "int32", None),
        ("bool", "bool", "int32"),
        ("int32", "int32", "float64"),
        ("bfloat16", "float64", None),
        ("float32", "complex64", None),
        ("complex64", "complex64", "complex128"),
    ],
)
def test_operands_are_converted_as_jax_converts_them(lhs, rhs, preferred):
    a, b = values(lhs, 37, 70, limit=200), values(rhs, 70, 45, seed=1, limit=200)
    dtype = jnp.result_type(lhs, rhs) if preferred is None else preferred
    expected = a.astype(dtype) @ b.astype(dtype)
    assert_equal(matmul(a, b, preferred_element_type=preferred), expected)


def test_a_wider_result_has_every_bit():
    a = jnp.array([[1, 2], [3, 4]], jnp.float32)
    assert_equal(matmul(a, a.T, preferred_element_type="float64"), np.array([[5.0, 11], [11, 25]]))
    b = jnp.full((2, 2), 1 + 2**-20, jnp.float32)
    assert (matmul(b, b, preferred_element_type="float64") == 2 * (1 + 2**-20) ** 2).all()


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("int8", "bfloat16"), ("float64", "float32"), ("int32", "float32")]
)
def test_other_pairs_of_types_go_to_jax(dtype, preferred):
    a = values(dtype, 5, 5, limit=4)
    product = functools.partial(jc.matmul, preferred_element_type=preferred)
    assert "XLA, because kernels take" in str(jc.explain(product, a, a))


@pytest.mark.parametrize(("dtype", "bound"), [("float64", 2**-53), ("complex64", 2**-23)])
def test_each_element_is_within_the_rounding_bound(dtype, bound):
    rng, k = np.random.default_rng(0), 70
    a, b = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in [(37, k), (k, 45)])
    a, b = ((x if "complex" in dtype else x.real).astype(dtype) for x in (a, b))
    error = abs(np.asarray(matmul(a, b)) - a.astype(np.clongdouble) @ b)
    assert (error <= k**0.5 * bound * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [("bool", "bool"), ("uint8", "int32"), ("uint32", "uint32"), ("float64", "float64")],
)
def test_an_epilogue_takes_the_accumulator_of_its_type(dtype, accumulator):
    a, b, other = values(dtype, 37, 70), values(dtype, 70, 45, seed=1), values(accumulator, 45)

    def epilogue(acc):
        assert acc.dtype == accumulator
        return acc ^ other if dtype == "bool" else jnp.maximum(acc, other) // 1024

    expected = epilogue(jnp.asarray(a.astype(accumulator) @ b.astype(accumulator))).astype(dtype)
    assert_equal(matmul(a, b, epilogue=epilogue), expected)


def test_a_pair_of_float64_weights():
    a, g, u = (
        values("float64", 37, 70),
        values("float64", 70, 45),
        values("float64", 70, 45, seed=1),
    )
    assert_equal(matmul(a, (g, u), epilogue=lambda x, y: x - 2 * y), a @ g - 2 * a @ u)


def test_xla_finishes_a_complex_epilogue():
    a, b = values("complex64", 37, 70), values("complex64", 70, 45, seed=1)
    product = functools.partial(
        jc.matmul, precision="highest", epilogue=lambda acc: acc.conj() + 1j
    )
    assert_equal(product(a, b), (a @ b).conj() + np.complex64(1j))
    with pytest.raises(ValueError, match="epilogue uses conj of complex values"):
        product(a, b, implementation="cuda")


@pytest.mark.parametrize(
    ("lhs", "rhs"), [("complex64", "complex64"), ("float64", "complex128"), ("int32", "float64")]
)
@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_gradients_follow_jaxs_conventions(lhs, rhs):
    a, b = values(lhs, 9, 20, limit=4), values(rhs, 20, 11, seed=1)

    def derivatives(product):
        result, pull_back = jax.vjp(product, a, b)
        pushed = jax.jvp(lambda b: product(a, b), [b], [b[::-1]])[1]
        return pushed, pull_back(result)[lhs == "int32" :]

    theirs = derivatives(functools.partial(jnp.matmul, precision="highest"))
    jax.tree.map(assert_equal, derivatives(matmul), theirs)


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", ["bool", "int16", "complex64"])
def test_devices_add_their_parts_of_k(dtype):
    mesh, a, b = make_mesh((2,)), values(dtype, 36, 70), values(dtype, 70, 45, seed=1)
    rows = jax.NamedSharding(mesh, jax.P("x"))
    sharded = put(mesh, a, None, "x"), put(mesh, b, "x")
    assert_equal(jax.jit(matmul, out_shardings=rows)(*sharded), a @ b)


def test_a_rows_bits_do_not_depend_on_the_other_rows():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300 if ON_GPU else 70, 500)), rng.standard_normal((500, 40))
    assert_equal(matmul(a[:2], b, batch_invariant=True), matmul(a, b, batch_invariant=True)[:2])


def test_complex64_leaves_tf32_to_xla():
    a = jax.ShapeDtypeStruct((512, 512), "complex64")
    assert "XLA, because its precision allows TF32" in str(jc.explain(jc.matmul, a, a))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", GENERAL_TYPES)
def test_large_products(dtype):
    a, b = values(dtype, 2051, 517), values(dtype, 517, 2050, seed=1)
    assert_equal(matmul(a, b)[::50], a[::50] @ b)
