"""`load_checkpoint` on samples from each format's own library, and on folders written here."""

import json
import re
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import jax_cutlass as jc
from tests.pages import snippets
from tests.support import exact
from tests.test_checkpoints import scaled, words

SAMPLES = Path(__file__).parent / "samples/checkpoints"
LAYER = "model.layers.0.self_attn.k_proj"
EXPERTS = "model.layers.0.mlp.experts.down_proj"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
GROUP = "config_groups.group_0"
DTYPES = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu, "BF16": jnp.bfloat16}
DTYPES |= {"F16": "f2", "F32": "f4", "I8": "i1", "U8": "u1", "I32": "i4", "I64": "i8"}


def sample(name):
    """Returns a sample's tensors and its quantization_config."""
    stored = safetensors.deserialize((SAMPLES / name / "model.safetensors").read_bytes())
    tensors = {
        k: np.frombuffer(v["data"], DTYPES[v["dtype"]]).reshape(v["shape"]) for k, v in stored
    }
    return tensors, json.loads((SAMPLES / name / "config.json").read_text())["quantization_config"]


def write(folder, tensors, config=None, **model):
    save_file({k: v.copy(order="C") for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config, **model}))
    return folder


def values(array):
    return exact(array.dequantize() if isinstance(array, jc.QuantizedArray) else array)


def check(folder, name):
    """Asserts that the folder gives exactly what the sample's own library does."""
    expected = load_file(SAMPLES / name / "expected.safetensors")
    dtype = next(iter(expected.values())).dtype
    loaded = jc.load_checkpoint(folder, dtype=dtype)
    assert loaded.keys() == expected.keys()
    for key, array in loaded.items():
        assert isinstance(array, jc.QuantizedArray) != key.endswith("bias")
        assert array.dtype == dtype
        assert_array_equal(values(array), exact(expected[key]), strict=True)


def refused(folder, report, error=ValueError):
    with pytest.raises(error, match=re.escape(report)):
        jc.load_checkpoint(folder)


@pytest.fixture
def sharded(tmp_path):
    """A layer whose tensors lie in two shards."""
    tensors, config = sample("compressed_nvfp4")
    index = {name: (FIRST, SECOND)[i % 2] for i, name in enumerate(sorted(tensors))}
    for shard in (FIRST, SECOND):
        save_file({k: v for k, v in tensors.items() if index[k] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": index}))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    return tmp_path


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAMPLES.glob("*/config.json")))
def test_a_sample_has_the_values_that_its_writer_gives(name):
    check(SAMPLES / name, name)


@pytest.mark.parametrize(
    ("name", "codes", "scales", "group"),
    [
        ("compressed_w4a16", "int4", "bfloat16", 32),
        ("compressed_nvfp4", "float4_e2m1fn", "float8_e4m3fn", 16),
        ("compressed_mxfp4", "float4_e2m1fn", "float8_e8m0fnu", 32),
        ("nf4_double", "nf4", "float32", 32),
    ],
)
def test_codes_and_scales_keep_their_types(name, codes, scales, group):
    w = jc.load_checkpoint(SAMPLES / name)[f"{LAYER}.weight"]
    assert repr(w.mT) == f"QuantizedArray(bfloat16[96,16], {codes}, ({group}, 1))"
    assert f"scales_{scales}" in w.state_dict()


def test_a_layer_is_packed_as_from_gptq_packs_it():
    tensors, _ = sample("gptq_v2")
    stored = (tensors[f"{LAYER}.{x}"] for x in ("qweight", "scales", "qzeros", "g_idx"))
    wanted = jc.QuantizedArray.from_gptq(*stored, checkpoint_format="gptq_v2", dtype=jnp.bfloat16)
    w = jc.load_checkpoint(SAMPLES / "gptq_v2")[f"{LAYER}.weight"]
    np.testing.assert_equal(w.mT.state_dict(), wanted.state_dict())


def test_the_manuals_example(capsys):
    x = np.eye(4, 96, dtype=jnp.bfloat16)
    names = {"jc": jc, "folder": str(SAMPLES / "compressed_w4a16"), "x": x}
    exec(snippets("checkpoints")[0], names)
    expected = load_file(SAMPLES / "compressed_w4a16/expected.safetensors")[f"{LAYER}.weight"]
    assert_array_equal(exact(names["y"]), exact(expected).T[:4])
    assert "100%" in capsys.readouterr().err


@settings(max_examples=4)
@example(bits=4, rows=5, columns=43, size=16, shuffled=True)
@given(
    bits=st.sampled_from([4, 8]),
    rows=st.integers(1, 11),
    columns=st.integers(17, 70),
    size=st.sampled_from([8, 16]),
    shuffled=st.booleans(),
)
def test_packed_integers_of_any_shape(bits, rows, columns, size, shuffled):
    random, groups = np.random.default_rng(rows), -(-columns // size)
    codes, zeros = (random.integers(2**bits, size=(rows, n)) for n in (columns, groups))
    scales = random.integers(1, 99, (rows, groups)).astype(np.float16)
    g_idx = (random.permutation(columns) if shuffled else np.arange(columns)) // size
    tensors = {
        "a.weight_packed": words(codes, bits),
        "a.weight_scale": scales,
        "a.weight_zero_point": words(zeros.T, bits).T,
        "a.weight_shape": np.array(codes.shape),
        "a.weight_g_idx": g_idx,
    }
    _, config = sample("compressed_w4a16_asym")
    config["config_groups"]["group_0"]["weights"] |= {"num_bits": bits, "group_size": size}
    with tempfile.TemporaryDirectory() as folder:
        loaded = jc.load_checkpoint(write(Path(folder), tensors, config), dtype=jnp.float32)
    assert_array_equal(values(loaded["a.weight"]), (codes - zeros[:, g_idx]) * scales[:, g_idx])


@settings(max_examples=3)
@example(rows=5, columns=27, size=32)
@given(rows=st.integers(2, 9), columns=st.integers(2, 200), size=st.sampled_from([32, 64]))
def test_nf4_blocks_run_over_the_flattened_matrix(rows, columns, size):
    tensors, config = sample("nf4")
    random, count, table = (
        np.random.default_rng(rows),
        rows * columns,
        tensors[f"{LAYER}.weight.quant_map"],
    )
    codes = random.integers(16, size=count + count % 2, dtype=np.uint8)
    absmax = random.random(-(-count // size), np.float32)
    state = json.dumps({"shape": [rows, columns], "blocksize": size}).encode()
    tensors = {
        "a.weight": (16 * codes[::2] + codes[1::2])[:, None],
        "a.weight.absmax": absmax,
        "a.weight.quant_map": table,
        "a.weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
    }
    with tempfile.TemporaryDirectory() as folder:
        loaded = jc.load_checkpoint(write(Path(folder), tensors, config), dtype=jnp.float32)
    wanted = [table[codes[i]] * absmax[i // size] for i in range(count)]
    assert_array_equal(values(loaded["a.weight"]), np.reshape(wanted, (rows, columns)))


@pytest.mark.parametrize(
    ("name", "suffix", "shape", "block", "blocks"),
    [
        ("experts.down_proj", "_scale_inv", (2, 20, 40), [16, 32], (2, 2, 2)),
        ("a.weight", "_scale", (20, 40), None, (1, 1)),
    ],
)
def test_fp8_with_stacked_experts_or_one_scale(tmp_path, name, suffix, shape, block, blocks):
    random = np.random.default_rng(0)
    codes = random.normal(0, 50, shape).astype(jnp.float8_e4m3fn)
    scales = random.integers(1, 99, blocks).astype(np.float32)
    tensors = {name: codes, name + suffix: scales if block else scales.reshape(())}
    write(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": block})
    loaded = jc.load_checkpoint(tmp_path, dtype=jnp.float32)
    assert list(loaded) == [name]
    assert_array_equal(values(loaded[name]), scaled(codes, scales, block or (-1, -1)))


def test_gpt2s_conv1d_layers_keep_their_own_shape(tmp_path):
    tensors, config = sample("nf4")
    renamed = {k.replace(LAYER, "h.0.attn.c_proj"): v for k, v in tensors.items()}
    loaded = jc.load_checkpoint(write(tmp_path, renamed, config, model_type="gpt2"), dtype="f4")
    expected = load_file(SAMPLES / "nf4/expected.safetensors")[f"{LAYER}.weight"]
    assert_array_equal(values(loaded["h.0.attn.c_proj.weight"]), expected.T)


def test_an_ignored_layer_is_plain_and_the_caches_scales_are_left_out(tmp_path):
    tensors, config = sample("compressed_w4a16")
    tensors |= {"lm_head.weight": np.eye(3), f"{LAYER}.bias": np.ones(16), "a.k_scale": np.ones(1)}
    loaded = jc.load_checkpoint(
        write(tmp_path, tensors, config | {"kv_cache_scheme": {"num_bits": 8}})
    )
    assert list(loaded) == ["lm_head.weight", f"{LAYER}.bias", f"{LAYER}.weight"]
    assert_array_equal(exact(loaded["lm_head.weight"]), np.eye(3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_only_floats_are_cast(tmp_path, dtype):
    x = np.array([[1.001, -2.5, 300.7]], np.float32)
    floats = {name: x.astype(name) for name in ("float64", "float16", "bfloat16", "float8_e5m2")}
    floats |= {"scalar": x[0, :1].reshape(()), "empty": x[:0]}
    kept = {"a.weight": x.astype(np.int16), "mask": x > 0, "gate.e_score_correction_bias": x}
    loaded = jc.load_checkpoint(write(tmp_path, floats | kept), dtype=dtype)
    for name, wanted in ({k: v.astype(dtype) for k, v in floats.items()} | kept).items():
        assert isinstance(loaded[name], jax.Array)
        assert_array_equal(np.asarray(loaded[name]), wanted, strict=True)


def test_values_that_would_overflow_are_refused(tmp_path):
    refused(write(tmp_path, {"ids": np.array([2**40])}), "do not fit int32")
    with pytest.raises(ValueError, match=r"big.*overflow float16"):
        jc.load_checkpoint(write(tmp_path, {"big": np.float32([1e5])}), dtype=jnp.float16)
    with pytest.raises(TypeError, match="not int8"):
        jc.load_checkpoint(tmp_path, dtype=jnp.int8)


def test_a_shard_is_never_whole_in_the_hosts_memory(tmp_path, monkeypatch):
    write(tmp_path, {f"w{i}": np.zeros(2**18, np.float32) for i in range(16)})
    jc.load_checkpoint(tmp_path)
    monkeypatch.setattr(jnp, "asarray", lambda x: x.size)  # A CPU device would keep each tensor.
    tracemalloc.start()
    jc.load_checkpoint(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**20 < peak < 4 * 2**20


def test_a_layer_may_span_shards_with_or_without_an_index(sharded):
    shutil.copy(sharded / FIRST, sharded / "consolidated.safetensors")
    check(sharded, "compressed_nvfp4")
    (sharded / INDEX).unlink()
    check(sharded, "compressed_nvfp4")


def test_files_may_be_links_as_in_the_hubs_cache(sharded, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("snapshot")
    for path in sharded.iterdir():
        (snapshot / path.name).symlink_to(path)
    check(snapshot, "compressed_nvfp4")


def test_the_config_may_lie_in_older_places(tmp_path):
    tensors, config = sample("fp8_block")
    check(write(tmp_path, tensors, text_config={"quantization_config": config}), "fp8_block")
    write(tmp_path, sample("gptq_v2")[0])
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    check(tmp_path, "gptq_v2")
    write(tmp_path, sample("modelopt_nvfp4")[0])
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    check(tmp_path, "modelopt_nvfp4")


def test_missing_files_are_named(sharded):
    refused(sharded / "elsewhere", "elsewhere is not a folder", FileNotFoundError)
    for name, report in [(SECOND, SECOND), (INDEX, SECOND), (FIRST, "no .safetensors file")]:
        (sharded / name).unlink()
        refused(sharded, report, FileNotFoundError)


@pytest.mark.parametrize("name", [SECOND, INDEX, "config.json"])
@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_truncated_file_is_named(sharded, name, length):
    (sharded / name).write_bytes((sharded / name).read_bytes()[:length])
    refused(sharded, f"cannot read {sharded / name}")


def test_shards_that_do_not_belong_together_are_refused(sharded):
    shutil.copy(sharded / FIRST, sharded / SECOND)
    refused(sharded, f"{SECOND} lacks {LAYER}")
    (sharded / INDEX).unlink()
    refused(sharded, f"{SECOND} hold {LAYER}")


def test_an_index_cannot_lead_out_of_its_folder(sharded):
    (inner := sharded / "inner").mkdir()
    for shard in (f"../{FIRST}", str(sharded / FIRST)):
        (inner / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
        refused(inner, f"names {shard}, but shards must lie inside")


@pytest.mark.parametrize(
    ("name", "setting", "value", "report"),
    [
        ("awq", "quant_method", "aqlm", 'quant_method is "aqlm"'),
        ("awq", "version", "GEMV", 'version is "gemv"'),
        ("awq", "backend", "llm-awq", '"llm-awq" is not supported'),
        ("awq", "quant_method", "mxfp4", '"mxfp4" does not account for it'),
        ("gptq", "bits", 3, "bits is 3"),
        ("gptq", "checkpoint_format", "marlin", 'checkpoint_format is "marlin"'),
        ("gptq", "rotation", "hadamard", "rotation is not supported"),
        ("gptq", "dynamic", {}, "v_proj.weight"),
        ("nf4", "bnb_4bit_quant_type", "fp4", 'bnb_4bit_quant_type is "fp4"'),
        ("nf4", "load_in_8bit", True, "load_in_8bit is not supported"),
        ("fp8_block", "weight_block_size", [128, 128], "needs scales of shape (1, 1)"),
        ("fp8_block", "expert_dtype", "fp4", 'expert_dtype is "fp4"'),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ", 'quant_algo is "NVFP4_AWQ"'),
        ("modelopt_nvfp4", "quant_algo", "FP8", "weight_scale_2"),
        ("compressed_w4a16", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        ("compressed_w4a16", "transform_config", {"config_groups": {}}, "transform_config is"),
        ("compressed_w4a16", f"{GROUP}.format", "marlin-24", 'group_0 is "marlin-24"'),
        ("compressed_w4a16", f"{GROUP}.weights.num_bits", 3, "num_bits of group_0 is 3"),
        ("compressed_w4a16", f"{GROUP}.weights.num_bits", 8, "values of 8 bits"),
        ("compressed_w4a16", f"{GROUP}.weights.type", "codebook", '"codebook"'),
        ("compressed_w4a16", f"{GROUP}.weights.group_size", 16, "needs scales of shape (16, 6)"),
        ("compressed_w8a8", f"{GROUP}.weights.num_bits", 4, "beyond 4 bits"),
        ("compressed_mixed", f"{GROUP}.targets", ["other"], f"{LAYER} is quantised, but no"),
    ],
)
def test_a_setting_that_is_unsupported_or_wrong_is_named(tmp_path, name, setting, value, report):
    tensors, config = sample(name)
    *path, last = setting.split(".")
    part = config
    for key in path:
        part = part[key]
    part[last] = value
    refused(write(tmp_path, tensors, config), report)


@pytest.mark.parametrize(
    "name",
    [
        *("gptq", "awq", "nf4_double", "mxfp4", "fp8_e8m0", "modelopt_nvfp4", "compressed_w8a8"),
        *("compressed_w4a16_asym", "compressed_actorder", "compressed_nvfp4"),
    ],
)
def test_a_layer_that_lacks_a_tensor_or_its_config_is_refused(tmp_path, name):
    tensors, config = sample(name)
    refused(write(tmp_path, tensors), "there is no quantization_config")
    for lost in tensors:
        if not re.search("input_|bias", lost):
            write(tmp_path, {k: v for k, v in tensors.items() if k != lost}, config)
            refused(tmp_path, "model.layers.0.")


@pytest.mark.parametrize(
    ("name", "changed", "tensor", "report"),
    [
        ("modelopt_nvfp4", f"{LAYER}.pre_quant_scale", np.ones(96), "pre_quant_scale in"),
        ("awq", "mlp.act.scales", np.ones(96), "mlp.act.scales in"),
        ("nf4", f"{LAYER}.weight.quant_map", np.ones(16, "f4"), "16 values of NF4"),
        ("nf4", f"{LAYER}.weight.absmax", np.ones(25, "f4"), "do not fit the shape (16, 96)"),
        ("nf4_double", f"{LAYER}.weight.nested_absmax", np.ones(2, "f4"), "do not fit 24 codes"),
        ("fp8_block", f"{LAYER}.weight", np.ones((16, 96), "i1"), "but is int8[16, 96]"),
        ("compressed_w8a8", f"{LAYER}.weight", np.ones((16, 96), "f2"), "but is float16"),
        ("compressed_mxfp4", f"{LAYER}.weight_zero_point", np.ones((16, 3)), "with zero points"),
        ("mxfp4", f"{EXPERTS}_blocks", np.ones((2, 64, 2, 8), "u1"), "need blocks of shape"),
    ],
)
def test_a_tensor_that_does_not_fit_its_scheme_is_refused(tmp_path, name, changed, tensor, report):
    tensors, config = sample(name)
    refused(write(tmp_path, tensors | {changed: tensor}, config), report)
