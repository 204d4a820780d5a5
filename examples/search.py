"""Embeds paragraphs with a small pretrained sentence model, and finds those nearest to a question.

The encoder is plain JAX under `accelerate`. The search is one product whose epilogue is `top_k`.
"""

import argparse
import json
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from generate import fetch, read_text, read_tokenizer
from llama import InputError
from safetensors.numpy import load_file
from tqdm import tqdm

import jax_cutlass as jc

QUESTIONS = ("How do I leave a loop early?", "What happens when nothing refers to an object?")
BATCH, LENGTH, MIN_WORDS = 64, 64, 12


def encode(params: Any, heads: int, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns a unit vector for each row: BERT's outputs, averaged over the row's tokens."""

    def dense(name: str, x: jax.Array) -> Any:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> Any:
        scale, shift = (params[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return jax.nn.standardize(x, epsilon=1e-12) * scale + shift

    words, places, kinds = (
        params[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + places[:LENGTH] + kinds[0])
    for index in range(sum(name.endswith("query.weight") for name in params)):
        layer = f"encoder.layer.{index}"
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(*tokens.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).reshape(x.shape)
        x = norm(
            f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended)
        )
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    total: jax.Array = x.sum(1, where=mask[..., None])
    return total / jnp.sqrt((total**2).sum(1, keepdims=True))


def embed(folder: Path, texts: Sequence[str]) -> jax.Array:
    """Returns a vector for the start of each text."""
    tokenizer = read_tokenizer(folder / "tokenizer.json")
    heads = json.loads(read_text(folder / "config.json"))["num_attention_heads"]
    params = jax.device_put(load_file(folder / "model.safetensors"))
    tokens = np.zeros((math.ceil(len(texts) / BATCH) * BATCH, LENGTH), np.int32)
    for row, text in zip(tokens, texts, strict=False):
        *ids, last = (token for token in tokenizer.encode(text).ids if token)  # Padding is 0.
        row[: min(len(ids) + 1, LENGTH)] = [*ids[: LENGTH - 1], last]
    step = jax.jit(jc.accelerate(encode), static_argnums=1)
    batches = tqdm(tokens.reshape(-1, BATCH, LENGTH), "Embedding", disable=None)
    return jnp.concatenate([step(params, heads, x, x != 0) for x in batches])[: len(texts)]


def nearest(questions: jax.Array, passages: jax.Array, count: int) -> Any:
    return jc.matmul(questions, passages.T, epilogue=lambda scores: jax.lax.top_k(scores, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    try:
        text = read_text(args.text) if args.text else "\n\n".join(topics.values())
        paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
        passages = [x for x in paragraphs if len(x.split()) >= MIN_WORDS]
        if not passages:
            raise InputError(f"{args.text} has no paragraph of {MIN_WORDS} words or more")
        folder = fetch(args.model, "config.json", "tokenizer.json", "model.safetensors")
        vectors = jnp.split(embed(folder, [*args.questions, *passages]), [len(args.questions)])
    except (InputError, OSError) as error:
        parser.error(str(error))

    count = min(3, len(passages))
    print(jc.explain(nearest, *vectors, count))
    for question, scores, indices in zip(
        args.questions, *nearest(vectors[0], vectors[1], count), strict=True
    ):
        print(f"\n{question}")
        for score, index in zip(scores, indices, strict=True):
            print(f"  {score:.2f}  {textwrap.shorten(passages[index], 200)}")


if __name__ == "__main__":
    main()
