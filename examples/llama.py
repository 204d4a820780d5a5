"""The models of generate.py, on quantised or plain weights: Llama, Qwen3 and Qwen3-MoE."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

import jax_cutlass as jc

# From a name in a checkpoint and a shape to a plain or quantised array in bfloat16. A name with
# "{}" stands for a stack of experts.
Tensors = Callable[..., Any]
Store = Callable[..., Any]  # From one (K, N) matrix, or a pair, to what `linear` takes.
Cache = list[jax.Array]  # For each layer, (key heads then value heads, positions, head size).


class InputError(Exception):
    """The model or the text cannot be used."""


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int = 8192
    epsilon: float = 1e-5
    rope_theta: float = 5e5
    rope_scaling: tuple[float, ...] = ()  # Llama 3.1's factor, low, high and original context.
    tied: bool = False
    stops: tuple[int, ...] = ()
    qk_norm: bool = False
    experts: int = 0  # Each has the width `hidden`.
    experts_per_token: int = 0
    normalize_routing: bool = True


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: Any
    out: Any
    mlp_norm: jax.Array
    gate_up: Any
    down: Any
    qk_norm: jax.Array | None  # A row for each query head and each key head.
    router: Any


class Weights(NamedTuple):
    embedding: Any
    layers: list[Layer]  # Not stacked: under scan, XLA would copy each layer's slice.
    norm: jax.Array
    head: Any


def plain(*matrices: jax.Array) -> jax.Array:
    return jnp.concatenate(matrices, -1)


def quantized(codes: str, group: int) -> Store:
    def store(*matrices: jax.Array) -> Any:
        arrays = tuple(jc.quantize(matrix, codes, (group, 1)) for matrix in matrices)
        return arrays if len(arrays) > 1 else arrays[0]

    return store


def is_quantized(w: Any) -> bool:
    return isinstance(w, jc.QuantizedArray)


def as_stored(*matrices: Any) -> Any:
    """Packed matrices cannot be joined, so they become a pair, or a list that runs one by one."""
    if not any(map(is_quantized, matrices)):
        return plain(*matrices)
    if len(matrices) == 1:
        return matrices[0]
    is_pair = len(matrices) == 2 and len(set(map(jax.tree.structure, matrices))) == 1
    return matrices if is_pair else list(matrices)


def linear(
    x: jax.Array, w: Any, epilogue: Callable[..., jax.Array] | None = None, parts: int = 1
) -> jax.Array:
    if isinstance(w, jc.QuantizedArray | tuple):
        return jc.matmul(x, w, epilogue=epilogue)
    y: jax.Array = plain(*(linear(x, part) for part in w)) if isinstance(w, list) else x @ w
    return epilogue(*jnp.split(y.astype("f4"), parts, 1)).astype(x.dtype) if epilogue else y


def normalize(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype("f4")
    inverse = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * inverse * scale).astype(x.dtype)


def rotation(config: Config, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cosines and signed sines as (head, position, half, pair). Value heads turn by zero."""
    rates = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if config.rope_scaling:
        factor, low, high, context = config.rope_scaling
        rates *= np.interp(rates * context / (2 * np.pi), [low, high], [1 / factor, 1])
    turns = np.repeat([1, 0], [config.heads + config.kv_heads, config.kv_heads])
    angles = positions[:, None, None] * (turns[:, None, None, None] * [-rates, rates]).astype("f4")
    return jnp.cos(angles), jnp.sin(angles)


def attend(q: jax.Array, cache: jax.Array, visible: jax.Array) -> jax.Array:
    """From queries as (head, position, feature) to (position, head and feature)."""
    _, count, size = q.shape
    k, v = jnp.split(cache.astype("f4")[:, None], 2)
    q = q.astype("f4").reshape(len(k), -1, count, size) * size**-0.5
    # For one token, sums: XLA fuses them with their neighbours and reads the cache in place.
    scores = (q * k).sum(-1)[:, :, None] if count == 1 else q @ k.mT
    shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = (shares.mT * v).sum(-2, keepdims=True) if count == 1 else shares @ v
    return mixed.transpose(2, 0, 1, 3).reshape(count, -1).astype(cache.dtype)


def mixture(config: Config, layer: Layer, x: jax.Array) -> jax.Array:
    shares = jax.nn.softmax(linear(x, layer.router).astype("f4"))
    shares, ids = jax.lax.top_k(shares, config.experts_per_token)
    if config.normalize_routing:
        shares /= shares.sum(1, keepdims=True)
    return jc.moe(x, ids, shares, layer.gate_up, layer.down)


@functools.partial(jax.jit, static_argnums=0)  # So that all layers share one trace.
def block(
    config: Config, layer: Layer, x: jax.Array, cache: jax.Array, start: Any, shared: Any
) -> tuple[jax.Array, jax.Array]:
    cos, sin, visible = shared
    qkv = linear(normalize(x, layer.attention_norm, config.epsilon), layer.qkv)
    if layer.qk_norm is not None:
        qk, v = jnp.split(qkv.reshape(len(x), -1, config.head_size), [len(layer.qk_norm)], 1)
        qkv = jnp.concatenate([normalize(qk, layer.qk_norm, config.epsilon), v], 1)
    # One rotation and one update serve queries, keys and values, to save kernels.
    qkv = qkv.reshape(len(x), -1, 2, config.head_size // 2).swapaxes(0, 1)
    qkv = (qkv * cos + jnp.flip(qkv, 2) * sin).astype(x.dtype).reshape(-1, len(x), config.head_size)
    cache = jax.lax.dynamic_update_slice_in_dim(
        cache, qkv[config.heads :], start, 1, allow_negative_indices=False
    )
    # Or XLA transposes the cache for each token, and repeats the update in each reader.
    cache = jax.lax.optimization_barrier(with_layout_constraint(cache, Layout((0, 1, 2))))
    y = linear(attend(qkv[: config.heads], cache, visible), layer.out, lambda acc: x + acc)
    normed = normalize(y, layer.mlp_norm, config.epsilon)
    if config.experts:
        return y + mixture(config, layer, normed), cache
    hidden = linear(normed, layer.gate_up, lambda g, u: jax.nn.silu(g) * u, parts=2)
    return linear(hidden, layer.down, lambda acc: y + acc), cache


def forward(
    config: Config, weights: Weights, tokens: jax.Array, cache: Cache, start: Any
) -> tuple[jax.Array, Cache]:
    """What the head takes for `tokens`, which follow the first `start` positions of the cache."""
    positions = start + jnp.arange(len(tokens))
    shared = (*rotation(config, positions), jnp.arange(cache[0].shape[1]) <= positions[:, None])
    shared = jax.lax.optimization_barrier(shared)  # Or each layer would compute them again.
    x, cache = weights.embedding[tokens], list(cache)
    for i, layer in enumerate(weights.layers):
        x, cache[i] = block(config, layer, x, cache[i], start, shared)
    return normalize(x, weights.norm, config.epsilon), cache


def empty_cache(config: Config, length: int) -> Cache:
    shape = (2 * config.kv_heads, length, config.head_size)
    return [jnp.zeros(shape, jnp.bfloat16) for _ in range(config.layers)]


@functools.partial(jax.jit, static_argnums=(0, 3))
def prefill(
    config: Config, weights: Weights, prompt: jax.Array, length: int
) -> tuple[jax.Array, Cache]:
    """The likeliest next token, and a cache of `length` positions that starts with the prompt."""
    x, cache = forward(config, weights, prompt, empty_cache(config, length), 0)
    return linear(x[-1:], weights.head).argmax(1), cache


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=3)
def decode(
    config: Config, weights: Weights, token: jax.Array, cache: Cache, start: int
) -> tuple[jax.Array, Cache]:
    """The likeliest tokens after `token`, which is at `start`, until the cache is full."""

    def step(state: tuple[jax.Array, Cache], position: jax.Array) -> Any:
        x, cache = forward(config, weights, *state, position)
        token = linear(x, weights.head).argmax(1)
        return (token, cache), token[0]

    (_, cache), tokens = jax.lax.scan(step, (token, cache), jnp.arange(start, cache[0].shape[1]))
    return tokens, cache


@functools.partial(jax.jit, static_argnums=0)
def losses(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    """The negative log-likelihood of each token but the first."""
    x, _ = forward(config, weights, tokens, empty_cache(config, len(tokens)), 0)
    logits = linear(x, weights.head)[:-1].astype("f4")
    return jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(logits)), tokens[1:]]


def assemble(config: Config, tensor: Tensors, store: Store, store_head: Store) -> Weights:
    """Layer by layer, so that the unquantised model need not fit in the device's memory."""
    width, hidden = config.width, config.hidden
    heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}

    def layer(i: int) -> Layer:
        def get(name: str, *shape: int) -> Any:
            found = tensor(f"model.layers.{i}.{name}.weight", *shape)
            return found.mT if len(shape) > 1 else found  # PyTorch has (N, K).

        def experts(name: str, *shape: int) -> Any:
            return store(get(f"mlp.experts.{{}}.{name}_proj", config.experts, *shape))

        qkv = [get(f"self_attn.{x}_proj", n * config.head_size, width) for x, n in heads.items()]
        qk_norm = router = None
        if config.qk_norm:
            norms = {x: get(f"self_attn.{x}_norm", config.head_size) for x in "qk"}
            qk_norm = jnp.concatenate([jnp.tile(norms[x], (heads[x], 1)) for x in "qk"])
        if config.experts:
            router = get("mlp.gate", config.experts, width)
            gate_up = experts("gate", hidden, width), experts("up", hidden, width)
            down = experts("down", width, hidden)
        else:
            gate_up = store(get("mlp.gate_proj", hidden, width), get("mlp.up_proj", hidden, width))
            down = store(get("mlp.down_proj", width, hidden))
        return Layer(
            get("input_layernorm", width),
            store(*qkv) if store is as_stored else store(plain(*qkv)),
            store(get("self_attn.o_proj", width, config.heads * config.head_size)),
            get("post_attention_layernorm", width),
            gate_up,
            down,
            qk_norm,
            router,
        )

    embedding = tensor("model.embed_tokens.weight", config.vocabulary, width)
    head = store_head((embedding if config.tied else tensor("lm_head.weight", *embedding.shape)).mT)
    layers = [layer(i) for i in range(config.layers)]
    return Weights(embedding, layers, tensor("model.norm.weight", width), head)


def read_config(path: Path) -> Config:
    try:
        return _config(json.loads(path.read_bytes()))
    except KeyError as error:
        raise InputError(f"{path} lacks {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _config(found: dict[str, Any]) -> Config:
    rope = found.get("rope_scaling") or found.get("rope_parameters") or {}
    found = {"model_type": None, "rope_type": rope.get("type", "default")} | found | rope
    implemented: dict[str, list[Any]] = {
        "model_type": ["llama", "qwen3", "qwen3_moe"],
        "hidden_act": ["silu"],
        "attention_bias": [False],
        "mlp_bias": [False],
        "use_sliding_window": [False],
        "decoder_sparse_step": [1],
        "mlp_only_layers": [[], None],
        "rope_type": ["default", "llama3"],
        "rope_interleaved": [False],
        "partial_rotary_factor": [1],
    }
    for key, values in implemented.items():
        if found.get(key, values[0]) not in values:
            choices = " or ".join(map(json.dumps, values))
            raise InputError(f"the model's {key} is {json.dumps(found[key])}; it must be {choices}")
    scaling = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    width, heads = int(found["hidden_size"]), int(found["num_attention_heads"])
    is_mixture = found["model_type"] == "qwen3_moe"
    config = Config(
        layers=int(found["num_hidden_layers"]),
        width=width,
        hidden=int(found["moe_intermediate_size" if is_mixture else "intermediate_size"]),
        heads=heads,
        kv_heads=int(found.get("num_key_value_heads") or heads),
        head_size=int(found.get("head_dim") or width // heads),
        vocabulary=int(found["vocab_size"]),
        context=int(found.get("max_position_embeddings", 2048)),
        epsilon=float(found.get("rms_norm_eps", 1e-6)),
        rope_theta=float(found.get("rope_theta", 1e4)),
        rope_scaling=tuple(float(found[key]) for key in scaling if found["rope_type"] == "llama3"),
        tied=bool(found.get("tie_word_embeddings")),
        stops=tuple(np.ravel(found.get("eos_token_id", [])).tolist()),
        qk_norm=found["model_type"] != "llama",
        experts=int(found.get("num_local_experts") or found["num_experts"]) if is_mixture else 0,
        experts_per_token=int(found["num_experts_per_tok"]) if is_mixture else 0,
        normalize_routing=bool(found.get("norm_topk_prob")),
    )
    if config.layers < 1 or config.heads % config.kv_heads or config.head_size % 2:
        raise ValueError("it needs layers, whole groups of heads and an even head size")
    if is_mixture and not 1 <= config.experts_per_token <= config.experts:
        raise ValueError("num_experts_per_tok must lie between 1 and the number of experts")
    return config


def load(folder: Path) -> dict[str, Any]:
    """Returns the checkpoint in the host's memory, from where `tensors_of` takes each layer."""
    try:
        with jax.default_device("cpu"):
            return jc.load_checkpoint(folder)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None


def tensors_of(checkpoint: dict[str, Any]) -> Tensors:
    def checked(name: str, shape: tuple[int, ...]) -> Any:
        if name not in checkpoint:
            raise InputError(f"no file of the checkpoint has {name}")
        found = checkpoint[name]
        if found.shape != shape or found.dtype != jnp.bfloat16:
            raise InputError(
                f"{name} is {found.dtype} {found.shape}; config.json implies floats {shape}"
            )
        return found

    def tensor(name: str, *shape: int) -> Any:
        if "{}" not in name:
            return jax.device_put(checked(name, shape), jax.devices()[0])
        experts = [checked(name.format(i), shape[1:]) for i in range(shape[0])]
        if len(set(map(jax.tree.structure, experts))) > 1:
            raise InputError(f"{name.format('*')} must all be quantised in the same way")
        return jax.device_put(jax.tree.map(lambda *xs: np.stack(xs), *experts), jax.devices()[0])

    return tensor
