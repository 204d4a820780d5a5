"""examples/generate.py on a tiny checkpoint, beside a Llama and a Qwen3-MoE in NumPy."""

import importlib
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import expit, log_softmax, softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import jax_cutlass as jc
from jax_cutlass._src.runtime.backend import BACKENDS
from tests.support import exact
from tests.test_checkpoints import words

WORDS = [f"w{i}" for i in range(64)]
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "max_position_embeddings": 32,
    "rms_norm_eps": 0.1,
    "rope_theta": 100,
}
LAYER = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    **{f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"},
    **{f"mlp.{x}_proj": (64, 64) for x in ("gate", "up", "down")},
}
SHAPES = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()}
SHAPES |= {"model.embed_tokens": (64, 64), "model.norm": (64,), "lm_head": (64, 64)}
RANDOM = np.random.default_rng(0)
TENSORS = {
    name: RANDOM.normal(*((1, 0.3) if len(shape) == 1 else (0, 0.2)), shape).astype(jnp.bfloat16)
    for name, shape in SHAPES.items()
}
TEXT = RANDOM.integers(64, size=20).tolist()
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "moe_intermediate_size": 64,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def rounded(name):
    """As the example's defaults quantise it."""
    if not name.endswith(("proj", "head")):
        return TENSORS[name]
    form = ("int8", (-1, 1)) if name == "lm_head" else ("uint4", (32, 1))
    return np.asarray(jc.quantize(TENSORS[name].T, *form).dequantize()).T


def oracle(tokens, tensor, is_mixture=False):
    """Log-probabilities of the token after each, in float64."""
    count = len(tokens)
    turn = np.exp(1j * np.outer(np.arange(count), 100 ** (-np.arange(8) / 8)))[:, None]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * exact(tensor(name))

    def dense(x, name):
        return x @ exact(tensor(name)).T

    def mlp(x, at):
        gate, up = dense(x, at + "gate_proj"), dense(x, at + "up_proj")
        return dense(gate * expit(gate) * up, at + "down_proj")

    def mixture(x, at):
        scores = dense(x, at + "gate")
        shares = softmax(np.where(scores > scores.min(1, keepdims=True), scores, -np.inf), 1)
        return sum(shares[:, [i]] * mlp(x, f"{at}experts.{i}.") for i in range(3))

    x = exact(tensor("model.embed_tokens"))[tokens]
    for at in ("model.layers.0.", "model.layers.1.")[: 1 if is_mixture else 2]:
        h = norm(x, at + "input_layernorm")
        q, k, v = (dense(h, f"{at}self_attn.{n}_proj").reshape(count, -1, 16) for n in "qkv")
        if is_mixture:
            q, k = norm(q, at + "self_attn.q_norm"), norm(k, at + "self_attn.k_norm")
        q, k = ((y[..., :8] + 1j * y[..., 8:]) * turn for y in (q, k))
        scores = np.einsum("thd,shd->hts", q, k.repeat(2, 1).conj()).real / 4
        shares = softmax(np.where(np.tri(count), scores, -np.inf), -1)
        h = np.einsum("hts,shd->thd", shares, v.repeat(2, 1)).reshape(count, -1)
        x = x + dense(h, at + "self_attn.o_proj")
        h = norm(x, at + "post_attention_layernorm")
        x = x + (mixture if is_mixture else mlp)(h, at + "mlp.")
    return log_softmax(dense(norm(x, "model.norm"), "lm_head"), 1)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.delitem(BACKENDS, "cpu", raising=False)  # As for a user: no emulator.
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    yield importlib.import_module("generate")
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a checkpoint in two shards and a text."""
    monkeypatch.chdir(tmp_path)
    configure()
    for i in range(2):
        shard = {f"{name}.weight": TENSORS[name] for name in list(TENSORS)[i::2]}
        save_file(shard, f"model-{i}.safetensors")
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("text").write_text(" ".join(WORDS[i] for i in TEXT))
    return tmp_path


def configure(**changes):
    Path("config.json").write_text(json.dumps(CONFIG | changes))


def save_quantized(tensors, is_quantized, **changes):
    """Saves the chosen weights as compressed-tensors' int4, and returns what all stand for."""
    stored, rounded = {}, dict(tensors)
    for name, tensor in tensors.items():
        if is_quantized(name):
            codes = np.clip(np.round(exact(tensor) * 16), -8, 7).astype(int)
            rounded[name] = codes / 16
            stored[f"{name}.weight_packed"] = words(codes + 8, 4)
            stored[f"{name}.weight_scale"] = np.full((len(tensor), 2), 1 / 16, jnp.bfloat16)
            stored[f"{name}.weight_shape"] = np.array(tensor.shape)
        else:
            stored[f"{name}.weight"] = tensor
    save_file(stored, "model.safetensors")
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    configure(quantization_config=config | {"config_groups": {"all": group}}, **changes)
    return rounded


def assert_losses_match(example, folder, tensors, is_mixture):
    llama = example.llama
    config, found = llama.read_config(folder / "config.json"), llama.tensors_of(llama.load(folder))
    weights = llama.assemble(config, found, llama.as_stored, llama.as_stored)
    wanted = -oracle(TEXT, tensors.get, is_mixture)[range(19), TEXT[1:]]
    np.testing.assert_allclose(llama.losses(config, weights, np.array(TEXT)), wanted, atol=0.1)


def refusal(example, capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        example.main(["--model=.", *arguments])
    return capsys.readouterr().err


def test_cached_decoding_takes_the_likeliest_tokens(example, folder, capsys):
    example.main(["--model=.", "--prompt=w3 w1 w4", "--tokens=16"])
    tokens = [WORDS.index(word) for word in capsys.readouterr().out.splitlines()[-1].split()]
    assert (tokens[:3], len(tokens)) == ([3, 1, 4], 19)
    assert len(set(tokens)) > 8
    scores = oracle(tokens, rounded)[2:-1]
    # bfloat16 may decide a near tie either way.
    np.testing.assert_allclose(scores[range(16), tokens[3:]], scores.max(1), atol=0.05)


def test_perplexity_before_and_after(example, folder, capsys):
    example.main(["--model=.", "--perplexity=text", "--tokens=19", "--window=12"])
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    for label, tensor in [("quantised", rounded), ("bfloat16", TENSORS.get)]:
        parts = TEXT[:12], TEXT[12:19]
        scores = np.concatenate([oracle(x, tensor)[range(len(x) - 1), x[1:]] for x in parts])
        assert float(printed[label]) == pytest.approx(np.exp(-scores.mean()), rel=0.015)


def test_a_quantised_checkpoint_runs_as_it_is(example, folder, capsys):
    left_plain = ("1.self_attn.k_proj", "1.mlp.up_proj")
    tensors = save_quantized(TENSORS, lambda x: x.endswith("proj") and not x.endswith(left_plain))
    example.main(["--model=.", "--perplexity=text"])
    label, printed = capsys.readouterr().out.splitlines()[-1].split()
    scores = oracle(TEXT, tensors.get)[range(19), TEXT[1:]]
    assert (label, float(printed)) == (
        "quantised",
        pytest.approx(np.exp(-scores.mean()), rel=0.015),
    )
    assert_losses_match(example, folder, tensors, is_mixture=False)
    assert "quantised already" in refusal(example, capsys, "--tokens=1", "--codes=int8")


def test_a_quantised_mixture_of_experts(example, folder, capsys):
    random, at = np.random.default_rng(1), "model.layers.0."
    added = {f"{at}self_attn.{x}_norm": random.normal(1, 0.3, 16) for x in "qk"}
    added[f"{at}mlp.gate"] = random.normal(0, 0.2, (3, 64))
    for name in (f"{at}mlp.experts.{i}.{x}_proj" for i in range(3) for x in ("gate", "up", "down")):
        added[name] = random.normal(0, 0.2, (64, 64))
    plain = TENSORS | {name: x.astype(jnp.bfloat16) for name, x in added.items()}
    tensors = save_quantized(plain, lambda name: "experts" in name, **MIXTURE)
    assert_losses_match(example, folder, tensors, is_mixture=True)
    save_quantized(plain, lambda name: "experts.1" in name, **MIXTURE)
    assert "quantised in the same way" in refusal(example, capsys, "--tokens=1")


def test_a_tied_head_is_the_embedding(example, folder):
    configure(tie_word_embeddings=True)
    llama = example.llama
    config, tensors = (
        llama.read_config(folder / "config.json"),
        llama.tensors_of(llama.load(folder)),
    )
    head = llama.assemble(config, tensors, llama.plain, llama.plain).head
    np.testing.assert_array_equal(exact(head), exact(TENSORS["model.embed_tokens"]).T)


@pytest.mark.parametrize("option", ["--time", "--time=qwen3-30b-a3b"])
def test_timing_needs_no_checkpoint(example, monkeypatch, capsys, option):
    for name in ("safetensors", "tokenizers"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # The mixture sets JAX's share of memory.
    tiny = example.Config(1, 64, 64, 4, 2, 16, 64)
    for name in ("TINY", "LLAMA_3_8B"):
        monkeypatch.setattr(example, name, tiny)
    monkeypatch.setattr(example, "QWEN3_30B_A3B", replace(tiny, experts=4, experts_per_token=2))
    example.main([option, "--tokens=2"])
    text = capsys.readouterr().out
    assert text.startswith("Random weights")
    assert re.search(r"is \d+\.\d+ times as fast", text)
    assert ("ragged" in text) == ("with jc.moe" in text) == ("qwen3" in option)


@pytest.mark.parametrize(
    ("changes", "report"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2"; it must be "llama"'),
        ({"quantization_config": {"quant_method": "hqq"}}, 'quant_method is "hqq"'),
        (MIXTURE | {"num_experts": 1}, "num_experts_per_tok must lie"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"rope_scaling": {"type": "yarn"}}, 'rope_type is "yarn"'),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ({"num_key_value_heads": 3}, "whole groups of heads"),
        ({"vocab_size": 65}, "config.json implies floats (65, 64)"),
        ({"vocab_size": 9}, "gives token 9"),
        ({"num_hidden_layers": 3}, "has model.layers.2."),
    ],
)
def test_a_model_that_is_not_implemented_is_refused(example, folder, capsys, changes, report):
    configure(**changes)
    assert report in refusal(example, capsys, "--prompt=w9", "--tokens=1")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-1.safetensors"])
def test_a_damaged_file_is_named(example, folder, capsys, name):
    shutil.copy("text", name)
    assert f"cannot read {name}" in refusal(example, capsys, "--tokens=1")


@pytest.mark.parametrize(
    ("option", "report"),
    [
        ("--prompt=", "has 0 tokens"),
        ("--prompt=\udcff", "not valid UTF-8"),
        ("--tokens=0", "at least 1"),
        ("--tokens=32", "exceed the context of 32"),
        ("--perplexity=missing", "cannot read missing"),
        ("--model=elsewhere", "huggingface_hub is missing"),
        ("--time", "takes no --model"),
    ],
)
def test_options_that_cannot_work_are_refused(example, folder, capsys, option, report):
    assert report in refusal(example, capsys, option)
