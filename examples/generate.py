"""Generates text greedily with a Llama or Qwen3 checkpoint.

A quantised checkpoint runs as it is, and any other is quantised first. --perplexity measures what
quantising costs, and --time what it gains.
"""

import argparse
import collections
import functools
import os
import statistics
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from llama import Config, InputError, Store, Weights

import jax_cutlass as jc

CODES = ("int4", "uint4", "float4_e2m1fn", "nf4", "int8", "float8_e4m3fn")
LLAMA_3_8B = Config(32, 4096, 14336, heads=32, kv_heads=8, head_size=128, vocabulary=128256)
QWEN3_30B_A3B = Config(
    48, 2048, 768, 32, 4, 128, vocabulary=151936, qk_norm=True, experts=128, experts_per_token=8
)
TINY = Config(2, 128, 128, heads=2, kv_heads=1, head_size=64, vocabulary=128)
TIMED_PROMPT = 128
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "*quant*config.json")


def fetch(model: str, *patterns: str) -> Path:
    """The folder that has these files of the model."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download  # noqa: PLC0415

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors have no common base.
        raise InputError(f"{model} is not a folder, and cannot be downloaded: {error}") from None


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer  # noqa: PLC0415

    try:
        tokenizer = Tokenizer.from_file(str(path))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.
    except Exception as error:  # It raises nothing narrower.
        raise InputError(f"cannot read {path}: {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def size_of(weights: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(weights))


def size_read(config: Config, weights: Weights) -> float:
    """Returns the bytes that one token reads: no embedding table, and only its own experts."""
    unused = 1 - config.experts_per_token / config.experts if config.experts else 0
    experts = size_of([(layer.gate_up, layer.down) for layer in weights.layers])
    return size_of(weights) - size_of(weights.embedding) - unused * experts


def quantizers(options: argparse.Namespace) -> tuple[str, tuple[Store, Store]]:
    """Returns the format that the options choose, and the stores for the layers and the head."""
    # Small models need zero points and short groups to write well. Timing needs neither.
    codes = options.codes or ("int4" if options.time else "uint4")
    group = options.group or (128 if options.time else 32)
    store = llama.quantized(codes, group)
    name = codes + (f" in groups of {group}" if group > 0 else " by column")
    if options.head == "same":
        return name, (store, store)
    return f"{name}, with an int8 head", (store, llama.quantized("int8", -1))


def explain(config: Config, weights: Weights) -> None:
    def step(weights: Weights, token: jax.Array) -> jax.Array:
        x, _ = llama.forward(config, weights, token, llama.empty_cache(config, 1), 0)
        return llama.linear(x, weights.head)

    print("The products for one token:")
    report = jc.explain(step, weights, jnp.zeros(1, jnp.int32))
    for line, count in collections.Counter(str(report).splitlines()).items():
        print(f"{count:4} x {line}")


def generate(config: Config, weights: Weights, prompt: list[int], count: int) -> list[int]:
    """Up to `count` tokens that follow the prompt."""
    first, cache = llama.prefill(config, weights, np.array(prompt), len(prompt) + count - 1)
    rest, _ = llama.decode(config, weights, first, cache, len(prompt))
    tokens: list[int] = first.tolist() + rest.tolist()
    return tokens[: next((i for i, token in enumerate(tokens) if token in config.stops), count)]


def perplexity(config: Config, weights: Weights, tokens: list[int], window: int) -> float:
    """In windows that do not overlap. The first token of each is not predicted."""
    losses = []
    for start in range(0, len(tokens), window):
        part = tokens[start : start + window]
        padded = np.pad(part, (0, window - len(part)))
        losses += llama.losses(config, weights, padded).tolist()[: len(part) - 1]
    return float(np.exp(np.mean(losses)))


def run_checkpoint(options: argparse.Namespace) -> None:
    text = read_text(options.perplexity) if options.perplexity else options.prompt
    # A model is refused before its weights are downloaded.
    folder = fetch(options.model, "config.json", "tokenizer.json")
    config = llama.read_config(folder / "config.json")
    tokenizer = read_tokenizer(folder / "tokenizer.json")
    tokens = list(tokenizer.encode(text).ids)
    if options.perplexity:
        tokens = tokens[: options.tokens]
        least, length = 2, min(options.window, len(tokens))
    else:
        least, length = 1, len(tokens) + (options.tokens or 64)
    if len(tokens) < least:
        raise InputError(f"the text has {len(tokens)} tokens, and needs at least {least}")
    if length > config.context:
        remedy = "--window" if options.perplexity else "--tokens, or shorten the prompt"
        raise InputError(f"{length} tokens exceed the context of {config.context}; lower {remedy}")
    if max(tokens) >= config.vocabulary:
        raise InputError(f"the tokenizer gives token {max(tokens)}, which the model does not have")
    checkpoint = llama.load(fetch(options.model, *WEIGHT_FILES))
    tensors, (name, stores) = llama.tensors_of(checkpoint), quantizers(options)
    if is_quantized := any(map(llama.is_quantized, checkpoint.values())):
        if options.codes or options.group or options.head:
            raise InputError(
                "the model is quantised already; leave out --codes, --group and --head"
            )
        name, stores = "its own quantised format", (llama.as_stored, llama.as_stored)
    weights = llama.assemble(config, tensors, *stores)
    print(f"{options.model} in {name}: {size_of(weights) / 1e6:.0f} MB.")
    if options.perplexity:
        print(f"Perplexity of {len(tokens)} tokens, in windows of {length}:")
        print(f"{'quantised':>10} {perplexity(config, weights, tokens, length):8.2f}", flush=True)
        if not is_quantized:
            del weights
            weights = llama.assemble(config, tensors, llama.plain, llama.plain)
            print(f"{'bfloat16':>10} {perplexity(config, weights, tokens, length):8.2f}")
    else:
        explain(config, weights)
        print(tokenizer.decode(tokens + generate(config, weights, tokens, length - len(tokens))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed:
    """Weights that lie as (N, K), which XLA may read faster."""

    matrix: jax.Array

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self.matrix.T


def transposed(*matrices: jax.Array) -> Transposed:
    return Transposed(llama.plain(*matrices).T)


@functools.partial(jax.jit, static_argnums=1)
def uniform(seed: int, shape: tuple[int, ...]) -> jax.Array:
    limit = (3 / shape[-1]) ** 0.5  # Products keep the variance.
    key = jax.random.key(seed, impl="rbg")
    return jax.random.uniform(key, shape, "f4", -limit, limit).astype(jnp.bfloat16)


def random_tensor(name: str, *shape: int) -> jax.Array:
    if len(shape) == 1:
        return jnp.ones(shape, jnp.bfloat16)
    tensor: jax.Array = uniform(zlib.crc32(name.encode()) // 2, shape)
    return tensor


def seconds_per_token(config: Config, weights: Weights, count: int) -> float:
    """The median of five runs, after one that compiles. The prompt's part of the cache is zero."""
    token, cache = jnp.zeros(1, jnp.int32), llama.empty_cache(config, TIMED_PROMPT + count)
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        _, cache = jax.block_until_ready(llama.decode(config, weights, token, cache, TIMED_PROMPT))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:]) / count


def run_timing(model: str, count: int, name: str, stores: tuple[Store, Store]) -> None:
    config, sizes = LLAMA_3_8B, "Llama-3-8B's sizes"
    if model == "qwen3-30b-a3b":
        config, sizes = QWEN3_30B_A3B, "Qwen3-30B-A3B's sizes"
        if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
            # It takes 61 GB in bfloat16, and by default JAX uses only 75% of a GPU's memory.
            os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")
    if jax.default_backend() != "gpu":
        config = (
            replace(TINY, qk_norm=True, experts=4, experts_per_token=2) if config.experts else TINY
        )
        sizes = "tiny sizes, since JAX finds no GPU"
    print(f"Random weights at {sizes}, on {jax.devices()[0].device_kind}. Ours are in {name}.")
    print(f"Decoding {count} tokens at batch 1, with a cache of {TIMED_PROMPT + count} positions.")
    runs = {
        "jax_cutlass": stores,
        "stock JAX, bfloat16 (K, N)": (llama.plain, llama.plain),
        "stock JAX, bfloat16 (N, K)": (transposed, transposed),
    }
    baseline = "the faster stock run"
    if config.experts:
        print("In bfloat16 the experts also run on jc.moe, and the other products on stock JAX.")
        runs = {"jax_cutlass": stores, "bfloat16, with jc.moe": (llama.plain, llama.plain)}
        baseline = "the bfloat16 run"
    times = []
    for label, pair in runs.items():
        weights = llama.assemble(config, random_tensor, *pair)
        if pair is stores:
            explain(config, weights)
            print(f"{'':26} {'weights, MB':>12} {'read, MB':>9} {'ms/token':>9} {'tokens/s':>9}")
        times.append(seconds := seconds_per_token(config, weights, count))
        held, read = size_of(weights) / 1e6, size_read(config, weights) / 1e6
        print(f"{label:26} {held:12.1f} {read:9.1f}", end=" ")
        print(f"{seconds * 1e3:9.3f} {1 / seconds:9.1f}", flush=True)
        del weights
    print(f"jax_cutlass is {min(times[1:]) / times[0]:.2f} times as fast as {baseline}.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    default = "default: %(default)s"
    mode("--prompt", default="Once upon a time, there was", help=default)
    mode("--perplexity", type=Path, metavar="FILE", help="of this text, quantised and in bfloat16")
    sizes, timing = ("llama-3-8b", "qwen3-30b-a3b"), "decoding beside bfloat16, on random weights"
    mode("--time", nargs="?", choices=sizes, const=sizes[0], help=f"{timing}; default: {sizes[0]}")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help=f"a hub name or a folder; {default}")
    add("--codes", choices=CODES, help="default: uint4, which has zero points; int4 with --time")
    groups = "rows that share a scale, or -1 for a whole column; default: 32, or 128 with --time"
    add("--group", type=int, choices=(32, 64, 128, -1), help=groups)
    heads = "the output head: int8 by column (the default), or the same as the layers"
    add("--head", choices=("int8", "same"), help=heads)
    add("--tokens", type=int, help="to generate (default: 64), time (128) or score (all)")
    add("--window", type=int, default=1024, help=f"tokens that are scored together; {default}")
    options = parser.parse_args(arguments)
    if options.tokens is not None and options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.window < 2:
        parser.error("--window must be at least 2")
    if any("\ud800" <= character <= "\udfff" for character in options.prompt):
        parser.error("--prompt is not valid UTF-8")
    if options.time and options.model != parser.get_default("model"):
        parser.error("--time uses random weights, and takes no --model")

    try:
        if options.time:
            run_timing(options.time, options.tokens or 128, *quantizers(options))
        else:
            run_checkpoint(options)
    except InputError as error:
        parser.error(str(error))
    except ModuleNotFoundError as error:
        parser.error(f"{error.name} is missing; install jax-cutlass[examples]")


if __name__ == "__main__":
    main()
