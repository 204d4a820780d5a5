"""`quantize`, the packing, and storing a QuantizedArray."""

import io
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_cutlass as jc
from tests.quantized import E2M1, E4M3, E5M2, E8M0, in_activation_order, nvfp4, quantized
from tests.support import assert_product, assert_same, exact, narrow, normal

SAMPLE = Path(__file__).parent / "samples" / "quantized_v1.npz"
blocks = st.sampled_from([-1, 1, 3, 32, 128])


def sample_arrays():
    """What the stored sample holds, with the values."""
    return {
        "nibbles": quantized(2, 70, 5, codes="uint4", block=(32, 2), dtype="float16"),
        "bytes": quantized(130, 3, codes="int8", block=(-1, 1), scales="float32"),
        "rows": quantized(3, 130, codes=E4M3, block=(1, 128)),
    }


@settings(max_examples=12)
@given(
    st.sampled_from(["int4", "uint4", "int8", "uint8", E4M3, E5M2, E2M1, "nf4"]),
    blocks,
    blocks,
    st.integers(1, 140),
)
def test_each_value_is_within_half_a_step_of_its_code(codes, down, across, rows):
    x = normal(2, rows, 7) * 2.0 ** np.arange(-9, 12, 3) + 1
    array = jc.quantize(x, codes, (down, across))
    assert (array.shape, array.dtype, array.block_shape) == (x.shape, x.dtype, (down, across))
    error, down, across = np.abs(exact(array.dequantize()) - exact(x)), down % 999, across % 999
    shares = {"int4": 1 / 15, "uint4": 1 / 15, E4M3: 1 / 28, E5M2: 1 / 14, E2M1: 1 / 6}
    share = (shares | {"nf4": 0.152}).get(codes, 1 / 254)
    for i, j in np.ndindex(-(-rows // down), -(-7 // across)):
        block = np.s_[:, i * down : (i + 1) * down, j * across : (j + 1) * across]
        assert (
            error[block].max((1, 2)) <= 1.001 * share * np.abs(exact(x)[block]).max((1, 2))
        ).all()


def test_int4_gives_the_larger_extreme_the_longer_side():
    x = jnp.array([[8, -8, 4], [-7, 7, 1], [1, -3, 0]], "bfloat16") / 4
    assert_same(jc.quantize(x, "int4", (-1, 1)).dequantize(), x)


@pytest.mark.parametrize("codes", ["int4", "uint4", "int8", "uint8", E4M3, E2M1, "nf4"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_scale_that_would_underflow_still_holds_the_extremes(codes, dtype):
    limits = jnp.finfo(dtype)
    least = float(limits.smallest_subnormal if dtype == "float16" else limits.tiny)
    x = (least * np.array([[1], [0], [-1]]) * np.arange(1, 200)).astype(limits.dtype)
    error = abs(exact(jc.quantize(x, codes, (-1, 1)).dequantize()) - exact(x))
    assert (error <= np.maximum(exact(x)[0] / 5, least)).all()
    assert (error[0] < exact(x)[0]).all()


@pytest.mark.parametrize("codes", ["int4", "uint4", "int8", E4M3, E2M1, "nf4"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_extreme_blocks(codes, dtype):
    most = float(jnp.finfo(dtype).max)
    x = jnp.array([[0, most, -most, 1, 1], [0, 1, most, jnp.nan, -jnp.inf]], dtype)
    values = exact(jc.quantize(x, codes, (-1, 1)).dequantize())
    assert (values[:, 0] == 0).all()
    np.testing.assert_allclose(values[:, 1:3], exact(x)[:, 1:3], atol=most / 6)
    assert np.isnan(values[:, 3:]).all()


def test_codes_lie_as_the_docs_say():
    numbers = np.arange(64 * 2).reshape(64, 2) * 7 % 15 - 7
    array = jc.QuantizedArray.from_scaled(numbers.astype(jnp.int4), np.float32(1))
    words = array.state_dict()["codes"]
    for k, n in np.ndindex(64, 2):
        word = words[k // 32, 4 * n + k % 8 // 2]
        assert word >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15 == numbers[k, n] & 15
    array = jc.QuantizedArray.from_scaled(np.tile(numbers, (3, 1)).astype(np.int8), np.float32(1))
    packed = array.state_dict()["codes"].view(np.int8)
    for k, n in np.ndindex(256, 2):
        assert packed[k // 128, 128 * n + k % 128] == (numbers[k % 64, n] if k < 192 else 0)


@pytest.mark.parametrize("name", ["nibbles", "bytes", "rows"])
def test_the_stored_sample_still_opens(name):
    with np.load(SAMPLE) as file:
        state = {key.split(".")[1]: file[key] for key in file if key.startswith(name)}
        pickled = pickle.loads(file["pickle"].tobytes())[name]
    expected, values = sample_arrays()[name]
    for array in (jc.QuantizedArray.from_state_dict(state), pickled):
        assert_same(array, expected)
        np.testing.assert_array_equal(exact(array.dequantize()), values)


def later_sample_arrays():
    """What the stored sample of version 2 holds, with the values."""
    (fp4, fp4_values), (heads, values) = nvfp4(2, 40, 3), quantized(32, 6, codes=E4M3, scales=E8M0)
    in_heads = jc.accelerate(lambda w: w.reshape(32, 2, 3).transpose(1, 0, 2))(heads)
    column = np.array([[-1], [0], [0.7229568362236023], [1]], np.float32)
    return {
        "fp4": (fp4.mT, fp4_values.mT),
        "heads": (in_heads, values.reshape(32, 2, 3).transpose(1, 0, 2)),
        "split": (jc.accelerate(lambda w: w.reshape(32, 2, 3))(heads), values.reshape(32, 2, 3)),
        "nf4": (jc.quantize(column, "nf4", (64, 1)), column),
    }


@pytest.mark.parametrize("name", ["fp4", "heads", "split", "nf4"])
def test_the_stored_sample_of_version_2_still_opens(name):
    with np.load(SAMPLE.with_stem("quantized_v2")) as file:
        state = {key.split(".")[1]: file[key] for key in file if key.startswith(name)}
        pickled = pickle.loads(file["pickle"].tobytes())[name]
    for array in (jc.QuantizedArray.from_state_dict(state), pickled):
        np.testing.assert_array_equal(exact(array.dequantize()), later_sample_arrays()[name][1])


def test_an_array_that_needs_no_later_version_is_written_as_version_1():
    assert sample_arrays()["nibbles"][0].state_dict()["header"].tolist() == [
        1,
        0,
        6,
        32,
        2,
        70,
        5,
        1,
        0,
    ]


@pytest.mark.parametrize("name", ["nibbles", "fp4", "heads"])
def test_it_survives_files_pickles_and_export(name):
    array, file = (sample_arrays() | later_sample_arrays())[name][0], io.BytesIO()
    np.savez(file, **array.state_dict())
    file.seek(0)
    assert_same(jc.QuantizedArray.from_state_dict(np.load(file)), array)
    assert_same(pickle.loads(pickle.dumps(array)), array)
    exported = jax.export.export(jax.jit(lambda array: array))(array).serialize()
    assert_same(jax.export.deserialize(exported).call(array), array)


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"header": None}, "needs a header"),
        ({"header": np.array([3, 0])}, "format version 3.*upgrade jax_cutlass"),
        ({"header": np.array([1, 9, 5, 32, 2, 70, 5, 1, 0])}, "not the header"),
        ({"header": np.array([1, 0, 5, 16, 2, 70, 5, 1, 0])}, r"needs scales of shape \(2, 5, 3\)"),
        ({"header": np.array([2, 0, 6, 32, 2, 70, 5, 0, 0, 0, 1, 1, 1, 0])}, "not the header"),
        (
            {"header": np.array([2, 0, 6, 32, 2, 70, 5, 0, 0, 1, 2, 1, 0, 2, 1, 0])},
            "cannot be split",
        ),
        (
            {"header": np.array([2, 0, 6, 32, 2, 70, 5, 1, 0, 0, 0, 1, 1, 0])},
            "lacks its tensor_scale",
        ),
        ({"codes": None}, "lacks its codes"),
        ({"zero_points": None}, "lacks its zero_points"),
        ({"codes": np.zeros((2, 3, 20), np.int8)}, "codes must be uint32"),
        ({"codes": np.zeros((2, 2, 20), np.uint32)}, "cannot be cut"),
        ({"header": np.array([1, 0, 5, 32, 2, 70, 5, 0, 0])}, "more entries.*'zero_points'"),
        ({"header": np.array([1, 0, 5, 32, 2, 70, 5, 2, 0])}, "not the header"),
        ({"order": np.zeros((2, 70), np.uint32)}, "more entries.*'order'"),
        ({"scales_bfloat16": np.zeros((2, 3, 3), np.uint16)}, "more entries.*'scales_"),
        (
            {"header": np.array([1, 0, 6, 32, 2, 70, 5, 1, 1]), "order": np.zeros((2, 70), "u4")},
            "must name each row once",
        ),
        ({"bias": np.zeros(3)}, "no entry 'bias'"),
    ],
)
def test_a_damaged_state_is_refused(change, report):
    state = sample_arrays()["nibbles"][0].state_dict() | change
    with pytest.raises(ValueError, match=report):
        jc.QuantizedArray.from_state_dict({k: v for k, v in state.items() if v is not None})


@pytest.mark.parametrize(
    ("arguments", "error", "report"),
    [
        ((np.ones(4, "f"), "int4", (1, 1)), ValueError, "takes matrices"),
        ((np.ones((4, 4), "i"), "int4", (1, 1)), TypeError, "not int32"),
        ((np.ones((4, 4), "f"), "int16", (1, 1)), TypeError, "codes must be"),
        ((np.ones((4, 4), "f"), "int4", 128), TypeError, "two integers"),
        ((np.ones((4, 4), "f"), "int4", (0, 1)), ValueError, "must be positive"),
    ],
)
def test_quantize_names_what_is_wrong(arguments, error, report):
    with pytest.raises(error, match=report):
        jc.quantize(*arguments)


def test_it_is_not_taken_for_an_array():
    array = sample_arrays()["bytes"][0]
    assert repr(array) == "QuantizedArray(bfloat16[130,3], int8, (-1, 1))"
    with pytest.raises(TypeError, match=r"call dequantize\(\)"):
        np.asarray(array)


@pytest.mark.parametrize(
    ("index", "name", "dtype"),
    [(0, "codes", "bfloat16"), (1, "scales", "int8"), (2, "zero_points", "bfloat16")],
)
def test_a_leaf_that_was_cast_is_refused(index, name, dtype):
    leaves, tree = jax.tree.flatten(quantized(64, 8, codes="uint4")[0])
    leaves[index] = leaves[index].astype(dtype)
    with pytest.raises(TypeError, match=f"{name} must be .*, not {dtype}"):
        jc.matmul(jnp.ones((1, 64), "bfloat16"), tree.unflatten(leaves))


def test_codes_that_were_cast_are_not_stored():
    array = sample_arrays()["rows"][0]
    cast = jax.tree.map(lambda leaf: leaf.astype("int8") if leaf.dtype == E4M3 else leaf, array)
    with pytest.raises(TypeError, match=f"codes must be {E4M3}, not int8"):
        cast.state_dict()


def test_vmap_over_a_packed_axis_is_refused():
    stack = jax.vmap(lambda x: jc.quantize(x, "int4", (32, 1)), out_axes=1)(jnp.ones((3, 128, 8)))
    with pytest.raises(ValueError, match="only leading axes"):
        stack.dequantize()


@pytest.mark.parametrize(
    "index", [1, -1, np.s_[1:], np.s_[0, 2], np.s_[:, None, [2, 0]], np.s_[1, ..., :], ...], ids=str
)
def test_indexing_leading_axes_keeps_the_codes(index):
    array, values = quantized(2, 3, 40, 5, codes="uint4", block=(32, 2))
    np.testing.assert_array_equal(exact(array[index].dequantize()), values[index])
    assert [part.shape for part in array] == [(3, 40, 5)] * 2


@pytest.mark.parametrize("index", [np.s_[..., 1::2], np.s_[:, :, -2:]], ids=str)
def test_a_slice_of_its_columns_keeps_the_codes(index):
    array, values = quantized(2, 40, 5, codes="uint4", block=(32, 1))
    np.testing.assert_array_equal(exact(array[index].dequantize()), values[index])


@pytest.mark.parametrize(
    "index", [np.s_[..., 0], np.s_[0, 1], np.s_[:, :8], np.s_[..., :8, :]], ids=str
)
def test_indexing_into_a_stack_of_matrices_is_refused(index):
    with pytest.raises(IndexError, match="only the leading axes"):
        quantized(2, 40, 5)[0][index]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["nibbles", "bytes", "rows", "tensor scale", "order"])
def test_the_rows_of_one_matrix_are_its_values(name, transposed):
    others = {"tensor scale": nvfp4(40, 3), "order": [in_activation_order(0)]}
    array = (sample_arrays() | others)[name][0]
    array = array[1] if array.ndim > 2 else array
    array, ids = array.T if transposed else array, np.array([[2, 0], [-1, -2]])
    assert_same((array[ids], array[1]), (array.dequantize()[ids], array.dequantize()[1]))


def test_it_multiplies_from_either_side():
    (w, values), x = quantized(64, 40), narrow(3, 64)
    assert_product(x @ w, x, values)
    assert_product(np.asarray(x) @ w, x, values)
    assert_product(w.T @ x.T, values.T, x.T)
    assert_product(w.T @ x[0], values.T, x[0])
    assert (w.nbytes, w.size) == (64 * 40 // 2 + 2 * 40, 64 * 40)


@pytest.mark.parametrize("leaf", [None, True, "text", jax.P("x"), np.float32(1), np.ones((3, 5))])
def test_it_prints_with_any_leaves(leaf):
    assert repr(jax.tree.map(lambda _: leaf, quantized(64, 8)[0])).startswith("QuantizedArray(int4")
