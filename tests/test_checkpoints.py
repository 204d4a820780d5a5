"""Public checkpoints. The writers and the oracles here are loops over each format's definition."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jax_cutlass as jc
from tests.pages import snippets

from_awq, from_gptq = jc.QuantizedArray.from_awq, jc.QuantizedArray.from_gptq
from_scaled = jc.QuantizedArray.from_scaled

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
_, GPTQ_SNIPPET, AWQ_SNIPPET, SCALED_SNIPPET = snippets("checkpoints")


def run(snippet, layer, **config):
    names = {"jc": jc, "layer": layer, "config": config}
    exec(snippet, names)
    return names["w"]


def words(rows, bits, columns=None):
    """Packs along each row."""
    count = 32 // bits
    packed = np.zeros((len(rows), -(-len(rows[0]) // count)), np.uint32)
    for i, j in np.ndindex(rows.shape):
        place = columns.index(j % count) if columns else j % count
        packed[i, j // count] |= int(rows[i, j]) << (bits * place)
    return packed.view(np.int32)


class Layer:
    """Its scales have so few bits that all its weights are exact in float16."""

    def __init__(self, bits=4, size=16, shuffled=False, seed=0, depth=40, columns=16, least=1):
        random, size = np.random.default_rng(seed), depth if size == -1 else size
        groups = (-(-depth // size), columns)
        self.bits, self.g_idx = bits, np.arange(depth, dtype=np.int32) // size
        self.codes = random.integers(0, 2**bits, (depth, columns))
        self.zeros = random.integers(least, 2**bits, groups)
        self.scales = (random.integers(1, 8, groups) / 8).astype(np.float16)
        if shuffled:
            random.shuffle(self.g_idx)

    def gptq(self, version="gptq"):
        """As GPTQModel writes it."""
        qweight, qzeros = words(self.codes.T, self.bits).T, words(self.zeros, self.bits)
        if version == "gptq":
            qzeros -= {4: 0x11111111, 8: 0x01010101}[self.bits]
        return {"qweight": qweight, "scales": self.scales, "qzeros": qzeros, "g_idx": self.g_idx}

    def awq(self):
        qweight, qzeros = (words(x, 4, AWQ_COLUMNS) for x in (self.codes, self.zeros))
        return {"qweight": qweight, "scales": self.scales, "qzeros": qzeros}

    def weights(self):
        result = np.zeros(self.codes.shape)
        for k, n in np.ndindex(result.shape):
            group = self.g_idx[k]
            result[k, n] = (self.codes[k, n] - self.zeros[group, n]) * float(self.scales[group, n])
        return result


def rounded(bits=4, seed=0, depth=256, columns=16, mean=0.0):
    """Returns a layer of normal weights, rounded asymmetrically in groups of 128."""
    layer, most = Layer(bits, 128, seed=seed, depth=depth, columns=columns), 2**bits - 1
    groups = np.random.default_rng(seed).normal(mean, 1, (depth // 128, 128, columns))
    low, steps = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / most
    zeros = np.round(-low / steps)
    layer.codes = np.clip(np.round(groups / steps) + zeros, 0, most).reshape(depth, -1).astype(int)
    layer.zeros = zeros[:, 0].astype(int)
    return layer


def symmetric(bits=4, **options):
    layer = Layer(bits, **options)
    layer.zeros[:] = 2 ** (bits - 1)
    return layer


def traced_gptq(tensors, **options):
    return jax.jit(lambda t: from_gptq(**t, **options))(tensors | {"g_idx": None})


def scaled(codes, scales, block, zeros=None):
    result = np.zeros(codes.shape)
    for *batch, i, j in np.ndindex(codes.shape):
        at = (*batch, *(0 if b == -1 else x // b for x, b in zip((i, j), block, strict=True)))
        zero = 0 if zeros is None else int(zeros[at])
        result[*batch, i, j] = (float(codes[*batch, i, j]) - zero) * float(scales[at])
    return result


def check(array, wanted):
    assert_array_equal(np.asarray(array.dequantize()).astype(float), wanted)


def stacked(tensors):
    return jax.tree.map(lambda *layers: np.stack(layers), *tensors)


def leaves(array):
    return set(array.state_dict()) - {"header", "codes"}


@settings(max_examples=6)
@example(bits=4, size=16, shuffled=True, version="gptq_v2", seed=0)
@example(bits=8, size=-1, shuffled=False, version="gptq", seed=0)
@given(
    bits=st.sampled_from([4, 8]),
    size=st.sampled_from([16, 8, -1, 64]),
    shuffled=st.booleans(),
    version=st.sampled_from(["gptq", "gptq_v2"]),
    seed=st.integers(0, 99),
)
def test_gptq_gives_back_what_was_written(bits, size, shuffled, version, seed):
    layer = Layer(bits, size, shuffled, seed, least=int(version == "gptq"))
    config = {"bits": bits, "group_size": size, "checkpoint_format": version}
    w = run(GPTQ_SNIPPET, layer.gptq(version), **config)
    assert (w.dtype, w.block_shape) == (jnp.float16, (size if 0 < size < 40 else -1, 1))
    check(w, layer.weights())


def test_stacked_layers_each_have_their_activation_order():
    layers = [Layer(8, shuffled=seed > 0, seed=seed, columns=6) for seed in range(2)]
    w = from_gptq(**stacked([layer.gptq() for layer in layers]), bits=8)
    check(w, [layer.weights() for layer in layers])


def test_gptq_takes_unsigned_words_and_jax_arrays():
    layer = Layer(shuffled=True)
    tensors = layer.gptq()
    tensors |= {name: tensors[name].view(np.uint32) for name in ("qweight", "qzeros")}
    check(from_gptq(**jax.device_put(tensors)), layer.weights())


def test_symmetric_gptq_in_order_keeps_only_scales():
    layer = Layer()
    layer.zeros[:] = 8
    assert (layer.gptq()["qzeros"] == 0x77777777).all()
    assert leaves(from_gptq(**layer.gptq())) == {"scales_float16"}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("written", "other"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_weights_show_their_format(bits, written, other):
    layer = symmetric(bits, size=8, columns=10)
    tensors = layer.gptq(written)
    check(run(GPTQ_SNIPPET, tensors, bits=bits, group_size=8), layer.weights())
    for place in (jax.device_get, jax.device_put):
        with pytest.raises(ValueError, match=f'pass checkpoint_format="{written}"'):
            from_gptq(**place(tensors), bits=bits, checkpoint_format=other)
    for named in (None, other):
        check(traced_gptq(tensors, bits=bits, checkpoint_format=named), layer.weights())


def test_each_layer_of_a_stack_shows_its_format():
    plain, shifted = symmetric(), Layer(seed=1)
    mixed = stacked([plain.gptq(), plain.gptq("gptq_v2")])
    check(from_gptq(**mixed), [plain.weights()] * 2)
    with pytest.raises(ValueError, match="qzeros are all 0x88888888"):
        from_gptq(**mixed, checkpoint_format="gptq")
    with pytest.raises(ValueError, match='look like "gptq_v2"'):
        from_gptq(**stacked([plain.gptq("gptq_v2"), shifted.gptq("gptq_v2")]))


def test_a_few_equal_zero_points_show_nothing():
    layer = Layer(size=-1, columns=2)
    layer.zeros[:] = 7
    check(from_gptq(**layer.gptq("gptq_v2"), checkpoint_format="gptq_v2"), layer.weights())


@pytest.mark.parametrize(("bits", "columns"), [(4, 16), (8, 512)])
@settings(max_examples=3)
@given(seed=st.integers(0, 99))
def test_asymmetric_v2_is_not_taken_for_v1(bits, columns, seed):
    layer = rounded(bits, seed, columns=columns)
    with pytest.raises(ValueError, match=r'look like "gptq_v2".*pass the checkpoint_format'):
        from_gptq(**layer.gptq("gptq_v2"), bits=bits)
    check(from_gptq(**layer.gptq(), bits=bits), layer.weights())


def test_uniformly_random_codes_show_no_format():
    layer = Layer(size=128, depth=256)
    layer.zeros[:] = [[8], [9]]  # The weights average -1.
    check(from_gptq(**layer.gptq()), layer.weights())


@settings(max_examples=8)
@given(
    mean=st.floats(-0.15, 0.15),
    version=st.sampled_from(["gptq", "gptq_v2"]),
    seed=st.integers(0, 99),
)
def test_the_right_format_reads_weights_whose_mean_is_under_half_a_step(mean, version, seed):
    layer = rounded(seed=seed, mean=mean)
    check(from_gptq(**layer.gptq(version), checkpoint_format=version), layer.weights())


@pytest.mark.parametrize(("written", "named"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_asymmetric_weights_are_refused_in_the_wrong_named_format(written, named):
    with pytest.raises(ValueError, match=f'the weights look like "{written}"'):
        from_gptq(**rounded(seed=0).gptq(written), checkpoint_format=named)


@pytest.mark.parametrize(
    ("bits", "word", "row"),
    [(4, 0x77776F77, [0, 0, 8, 0, 0, 0, 0, 0]), (8, 0x7F7EFF7F, [0, 128, 0, 0])],
)
def test_a_zero_point_of_zero_borrows_from_the_next(bits, word, row):
    codes = words(np.full((len(row), 8), 2 ** (bits - 1)), bits).T
    tensors = {"qweight": codes, "scales": ones(1, len(row)), "qzeros": np.int32([[word]])}
    check(from_gptq(**tensors, bits=bits), [row] * 8)
    check(traced_gptq(tensors, bits=bits), [row] * 8)


@settings(max_examples=30)
@example(bits=4, zeros=[8, 8, 0, 8, 8, 8, 8, 8])
@example(bits=4, zeros=[8, 8, 8, 8, 8, 8, 8, 0])
@example(bits=4, zeros=[8, 8, 8, 8, 8, 8, 0, 1])
@example(bits=8, zeros=[8, 8, 0, 8, 8, 8, 8, 8])
@given(
    bits=st.sampled_from([4, 8]),
    zeros=st.lists(st.sampled_from([0, 1, 2, 8, 15]), min_size=8, max_size=8),
)
def test_each_writers_zero_points_are_read_or_refused(bits, zeros):
    layer, count = Layer(bits, size=-1, depth=8, columns=16), 32 // bits
    layer.zeros[0, :8] = zeros
    auto_gptq = np.zeros((1, 16 // count), np.uint32)
    for n, zero in enumerate(layer.zeros[0].tolist()):
        auto_gptq[0, n // count] |= ((zero - 1) << bits * (n % count)) % 2**32
    tensors, options = layer.gptq(), {"bits": bits, "checkpoint_format": "gptq"}
    if any(zero == 0 and n % count < count - 1 for n, zero in enumerate(zeros)):
        with pytest.raises(ValueError, match=r"AutoGPTQ writes that .* pass qzeros \+ 0x[01]{8} "):
            from_gptq(**tensors | {"qzeros": auto_gptq}, **options)
    else:
        check(from_gptq(**tensors | {"qzeros": auto_gptq}, **options), layer.weights())
    if (tensors["qzeros"] >> 32 - 2 * bits != -1).all():  # AutoGPTQ may have written the others.
        check(from_gptq(**tensors, **options), layer.weights())
    tensors["qzeros"] += {4: 0x11111111, 8: 0x01010101}[bits]
    check(from_gptq(**tensors, bits=bits, checkpoint_format="gptq_v2"), layer.weights())


def test_traced_faults_spoil_only_their_layers():
    layer = rounded()
    lost = layer.gptq()
    lost["qzeros"][0, 0] = np.uint32(0xFFFFFF77).view(np.int32)
    w = traced_gptq(stacked([layer.gptq(), lost, layer.gptq("gptq_v2")]))
    check(w, [layer.weights(), *np.full((2, 256, 16), np.nan)])


def test_a_traced_zero_point_out_of_range_spoils_its_block():
    load = jax.jit(lambda zeros: from_scaled(ones(1, 2, dtype="u1"), ones(1, 2), zero_points=zeros))
    check(load(np.int32([[3, 256]])), [[-2, np.nan]])


def test_loading_passes_under_strict_flags():
    layer = rounded()
    tensors = stacked([layer.gptq()] * 2) | {"g_idx": None}
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.debug_nans(), jax.disable_jit(), strict[0], strict[1]:
        w = jax.vmap(lambda tensors: from_gptq(**tensors))(tensors)
    check(w, [layer.weights()] * 2)


def test_awq_with_a_partial_group():
    layer = Layer(least=0)
    check(run(AWQ_SNIPPET, layer.awq(), group_size=16), layer.weights())


def test_the_order_of_nibbles():
    """Against words written out, in case the writer above shares a mistake with the reader."""
    awq = np.full((40, 2), 0x75316420, np.int32)
    gptq = np.full((5, 16), 0x76543210, np.int32)
    rest = {"scales": np.ones((3, 16), np.float16), "qzeros": np.zeros((3, 2), np.int32)}
    rows, columns = np.indices((40, 16)) % 8
    check(from_awq(awq, **rest, group_size=16), columns)
    check(from_gptq(gptq, **rest, group_size=16), rows - 1)


def test_packed_formats_load_under_jit():
    layers = [Layer(size=8, seed=seed) for seed in range(2)]
    awq, gptq = stacked([x.awq() for x in layers]), stacked([x.gptq() for x in layers])
    for w in jax.jit(lambda a, g: (from_awq(**a), from_gptq(**g)))(awq, gptq | {"g_idx": None}):
        check(w, [layer.weights() for layer in layers])


def test_deepseek_blocks_that_end_early():
    random = np.random.default_rng(0)
    weight = random.normal(size=(130, 260)).astype(jnp.float8_e4m3fn)
    scales = np.float32([[1, 2, 4], [8, 16, 32]])
    layer = {"weight": weight, "weight_scale_inv": scales}
    w = run(SCALED_SNIPPET, layer, weight_block_size=[128, 128])
    check(w, scaled(weight, scales, (128, 128)).T)


def test_int4_keeps_its_sign():
    column = np.arange(-8, 8)[:, None]
    check(from_scaled(column.astype(jnp.int4), 1), column)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
def test_zero_points_under_jit(dtype):
    random, limits = np.random.default_rng(0), jnp.iinfo(dtype)
    codes, zeros = (
        random.integers(limits.min, limits.max + 1, shape).astype(dtype)
        for shape in ((2, 5, 12), (2, 3, 2))
    )
    scales = random.integers(1, 8, zeros.shape).astype(jnp.bfloat16)

    def load(codes, scales, zeros):
        w = from_scaled(codes, scales, (2, 8), zero_points=zeros, dtype="float32", transpose=True)
        return w.dequantize()

    assert_array_equal(jax.jit(load)(codes, scales, zeros), scaled(codes, scales, (2, 8), zeros).mT)


@pytest.mark.parametrize(("dtype", "middle"), [("uint4", 8), ("uint8", 128)])
def test_unsigned_codes_need_zero_points(dtype, middle):
    numbers = np.array([[0, middle, 2 * middle - 1]])
    codes = numbers.astype(jnp.dtype(dtype))
    for load in (from_scaled, jax.jit(from_scaled)):
        with pytest.raises(ValueError, match=f"{dtype} codes need zero_points"):
            load(codes, 1.0)
    check(from_scaled(codes, 1.0, zero_points=0), numbers)
    assert leaves(from_scaled(codes, 1.0, zero_points=middle)) == {"scales_float32"}


@pytest.mark.parametrize(
    ("weight", "scales", "given", "block"),
    [
        ((4, 6), (), None, (-1, -1)),
        ((4, 6), (1,), None, (-1, -1)),
        ((4, 6), (4,), None, (1, -1)),
        ((4, 6), (4, 1), None, (1, -1)),
        ((4, 6), (6,), None, (-1, 1)),
        ((4, 6), (1, 6), None, (-1, 1)),
        ((4, 6), (4,), (1, 128), (1, -1)),
        ((1, 6), (1, 2), (1, 4), (1, 4)),
        ((2, 4, 4), (), None, (-1, -1)),
        ((2, 4, 4), (2,), None, (-1, -1)),
        ((2, 4, 4), (2, 4), (1, -1), (1, -1)),
    ],
)
def test_the_shapes_of_scales(weight, scales, given, block):
    factors = 1 + np.arange(np.prod(scales)).reshape(scales).astype(np.float64)
    w = from_scaled(np.ones(weight, np.int8), factors, given)
    assert (w.shape, w.block_shape) == (weight, block)
    kept = w.state_dict()["scales_float32"].view(np.float32)
    assert_array_equal(kept.ravel(), factors.ravel() if factors.size > 1 else 1)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def group_sizes(*sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, ValueError, "4 or 8 bits, not 3"),
        ({"bits": 8}, ValueError, "8-bit GPTQ scales of shape (3, 16) need qzeros of shape (3, 4)"),
        ({"checkpoint_format": "marlin"}, ValueError, "\"gptq_v2\", not 'marlin'"),
        ({"qweight": ones(5, 16, dtype="i8")}, TypeError, "qweight must be int32 or uint32, not"),
        ({"qzeros": ones(6, dtype="i4")}, ValueError, "qzeros must hold matrices"),
        ({"scales": ones(16, 3)}, ValueError, "needs scales of shape (groups, 16), not (16, 3)"),
        ({"scales": ones(3, 16, dtype="i4")}, TypeError, "float8_e8m0fnu, not int32"),
        ({"group_size": 8}, ValueError, "group_size=8 needs 5 rows of scales, not 3"),
        ({"group_size": 0}, ValueError, "group_size must be positive"),
        ({"group_size": 16.0}, TypeError, "group_size must be an integer"),
        ({"group_size": 15}, ValueError, "16 rows in group 0, but groups of 15 need 15"),
        ({"g_idx": None}, ValueError, "3 rows of scales do not divide; pass group_size"),
        ({"g_idx": ones(40)}, TypeError, "g_idx must be integers"),
        ({"g_idx": group_sizes(16, 16)}, ValueError, "must have shape (40,), not (32,)"),
        ({"g_idx": group_sizes(16, 16, 8) - 1}, ValueError, "g_idx reaches from -1 to 1"),
        ({"g_idx": group_sizes(10, 10, 10, 10)}, ValueError, "g_idx reaches from 0 to 3"),
        ({"g_idx": group_sizes(20, 20)}, ValueError, "g_idx lacks group 2"),
        ({"g_idx": group_sizes(16, 8, 16)}, ValueError, "8 rows in group 1"),
        ({"g_idx": group_sizes(8, 8, 24)}, ValueError, "24 rows in group 2"),
    ],
)
def test_gptq_names_the_mismatch(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        from_gptq(**Layer().gptq() | change)


def test_a_traced_g_idx_is_refused():
    with pytest.raises(TypeError, match="g_idx must be concrete"):
        jax.eval_shape(from_gptq, **Layer().gptq())


def test_awq_names_the_mismatch():
    with pytest.raises(ValueError, match=r"\(5, 16\) needs scales of shape \(groups, 128\)"):
        from_awq(*list(Layer().gptq().values())[:3])
    with pytest.raises(ValueError, match="24 rows, or 32 with a partial one; pass group_size"):
        from_awq(**Layer(size=32, depth=48).awq())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": ones(4, 4)}, TypeError, "float8_e5m2, not float32"),
        ({"weight": ones(4, dtype="i1")}, ValueError, "weight must hold matrices"),
        ({"scales": ones(4)}, ValueError, "fit both the rows and the columns"),
        ({"scales": ones(2, 2)}, ValueError, "of shape (4, 4); pass block_shape"),
        ({"block_shape": (3, 2)}, ValueError, "needs scales of shape (2, 2), not (4, 1)"),
        ({"zero_points": ones(4, 1)}, TypeError, "zero_points must be integers"),
        ({"zero_points": ones(4, dtype="i1")}, ValueError, "scales' shape (4, 1), not (4,)"),
        ({"zero_points": np.full((4, 1), 128)}, ValueError, "must lie from -128 to 127"),
        (
            {"weight": ones(4, 4, dtype=jnp.float8_e5m2), "zero_points": ones(4, 1, dtype="i1")},
            TypeError,
            "only integer codes have zero_points",
        ),
    ],
)
def test_from_scaled_names_the_mismatch(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        from_scaled(**{"weight": ones(4, 4, dtype="i1"), "scales": ones(4, 1)} | change)
