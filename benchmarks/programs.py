"""Whole programs in ordinary JAX, which know nothing of jax_cutlass.

`PROGRAMS[id]()` gives `(function, init)`, and `jax.jit(function)(*init())` is one step.
`PROGRAMS[id](small=True)` is the same program at a size that the emulator can run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

bf16, f32 = jnp.bfloat16, jnp.float32
Program = tuple[Callable[..., Any], Callable[[], Any]]


def draw(shapes: Any, dtype: Any = f32) -> Any:
    """Returns random parameters of these shapes: matrices scaled by fan-in, vectors near one."""
    leaves, tree = jax.tree.flatten(shapes, is_leaf=lambda node: isinstance(node, tuple))
    keys = jax.random.split(jax.random.key(0), len(leaves))
    values = [jax.random.normal(key, shape) for key, shape in zip(keys, leaves, strict=True)]
    values = [v * v.shape[-2] ** -0.5 if v.ndim > 1 else 1 + 0.1 * v for v in values]
    return jax.tree.unflatten(tree, [v.astype(dtype) for v in values])


def normal(*shape: int, dtype: Any = bf16, seed: int = 2) -> Any:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def tokens(shape: tuple[int, ...], vocabulary: int) -> Any:
    return jax.random.randint(jax.random.key(1), shape, 0, vocabulary)


def training(loss: Any, shapes: Any, batch: Any) -> Program:
    """Returns a clipped AdamW step with float32 parameters and bfloat16 arithmetic."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))

    def step(params: Any, state: Any, data: Any) -> Any:

        def mixed(p: Any) -> Any:
            return loss(jax.tree.map(lambda w: w.astype(bf16), p), data)

        value, grads = jax.value_and_grad(mixed)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def init() -> Any:
        params = draw(shapes)
        return params, optimizer.init(params), batch()

    return step, init


def attend(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> Any:
    flash: Any = "cudnn" if jax.default_backend() == "gpu" and q.shape[-1] >= 64 else None
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=flash)


def layer_norm(x: jax.Array, scale: jax.Array, shift: jax.Array) -> Any:
    return (jax.nn.standardize(x.astype(f32)) * scale + shift).astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array) -> Any:
    wide = x.astype(f32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * scale


def rope(x: jax.Array) -> Any:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second = jnp.split(x.astype(f32), 2, -1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


def next_token_loss(x: jax.Array, table: jax.Array, text: jax.Array) -> Any:
    logits = jnp.einsum("bsd,vd->bsv", x, table).astype(f32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def gelu_block_shapes(d: int) -> Any:
    sizes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    vectors = dict.fromkeys(("scale1", "shift1", "scale2", "shift2"), (d,))
    return sizes | vectors | {name + "_bias": shape[1:] for name, shape in sizes.items()}


def gelu_block(p: Any, x: jax.Array, heads: int, causal: bool, approximate: bool) -> Any:

    def dense(name: str, x: jax.Array) -> Any:
        return x @ p[name] + p[name + "_bias"]

    qkv = dense("qkv", layer_norm(x, p["scale1"], p["shift1"]))
    q, k, v = (t.reshape(*x.shape[:2], heads, -1) for t in jnp.split(qkv, 3, -1))
    x = x + dense("out", attend(q, k, v, causal).reshape(x.shape))
    hidden = dense("up", layer_norm(x, p["scale2"], p["shift2"]))
    return x + dense("down", jax.nn.gelu(hidden, approximate=approximate))


def rotary_shapes(d: int, heads: int, kv_heads: int) -> Any:
    h = d // heads
    return {
        "q": (d, d),
        "k": (d, kv_heads * h),
        "v": (d, kv_heads * h),
        "out": (d, d),
        "norm1": (d,),
        "norm2": (d,),
    }


def rotary_attention(p: Any, x: jax.Array, heads: int) -> Any:
    normed = rms_norm(x, p["norm1"])
    q, k, v = ((normed @ p[name]).reshape(*x.shape[:2], -1, x.shape[-1] // heads) for name in "qkv")
    return x + attend(rope(q), rope(k), v, True).reshape(x.shape) @ p["out"]


def llama_block(p: Any, x: jax.Array, heads: int) -> Any:
    x = rotary_attention(p, x, heads)
    normed = rms_norm(x, p["norm2"])
    return x + (jax.nn.silu(normed @ p["gate"]) * (normed @ p["up"])) @ p["down"]


def experts(p: Any, x: jax.Array, top: int, ragged_dot: Any = jax.lax.ragged_dot) -> Any:
    """Routed SwiGLU experts on rows `x`: sort by expert, three grouped products, sum back."""
    weights, chosen = jax.lax.top_k(jax.nn.softmax((x @ p["router"]).astype(f32)), top)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=p["router"].shape[1])
    rows = x[order // top]
    hidden = jax.nn.silu(ragged_dot(rows, p["gate"], sizes)) * ragged_dot(rows, p["up"], sizes)
    out = ragged_dot(hidden, p["down"], sizes)[jnp.argsort(order)].reshape(len(x), top, -1)
    return (out * weights[..., None]).sum(1).astype(x.dtype)


def gpt2(small: bool = False) -> Program:
    """GPT-2 124M, its vocabulary padded as careful users do."""
    layers, d, heads, words, batch, length = (
        (2, 32, 2, 96, 2, 16) if small else (12, 768, 12, 50304, 16, 1024)
    )

    def loss(p: Any, text: jax.Array) -> Any:
        x = p["table"][text[:, :-1]] + p["position"]
        for block in p["blocks"]:
            x = gelu_block(block, x, heads, causal=True, approximate=True)
        return next_token_loss(layer_norm(x, p["scale"], p["shift"]), p["table"], text)

    shapes: dict[str, Any] = {
        "table": (words, d),
        "position": (length, d),
        "scale": (d,),
        "shift": (d,),
    }
    shapes["blocks"] = [gelu_block_shapes(d)] * layers
    return training(loss, shapes, lambda: tokens((batch, length + 1), words))


def llama(small: bool = False, scanned: bool = False) -> Program:
    """Llama 3.2 1B. `scanned` runs the layers under `scan` and `checkpoint`."""
    layers, d, wide, heads, kv_heads, words, batch, length = (
        (2, 32, 64, 2, 1, 96, 2, 16) if small else (16, 2048, 8192, 32, 8, 128256, 4, 2048)
    )
    block = partial(llama_block, heads=heads)

    def loss(p: Any, text: jax.Array) -> Any:
        x = p["table"][text[:, :-1]]
        if scanned:
            saving = jax.checkpoint(
                block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            )
            stacked = jax.tree.map(lambda w: w[:, 0] if w.shape[1] == 1 else w, p["blocks"])
            x, _ = jax.lax.scan(lambda x, layer: (saving(layer, x), None), x, stacked)
        else:
            for layer in p["blocks"]:
                x = block(layer, x)
        return next_token_loss(rms_norm(x, p["norm"]), p["table"], text)

    one = rotary_shapes(d, heads, kv_heads) | {
        "gate": (d, wide),
        "up": (d, wide),
        "down": (wide, d),
    }
    stack = {
        name: (layers, *shape) if shape[1:] else (layers, 1, *shape) for name, shape in one.items()
    }
    shapes: dict[str, Any] = {
        "table": (words, d),
        "norm": (d,),
        "blocks": stack if scanned else [one] * layers,
    }
    return training(loss, shapes, lambda: tokens((batch, length + 1), words))


def vit(small: bool = False) -> Program:
    """ViT-B/16 on 256 patches."""
    layers, d, heads, classes, batch, patches = (
        (2, 32, 2, 10, 2, 16) if small else (12, 768, 12, 1000, 128, 256)
    )

    def loss(p: Any, data: Any) -> Any:
        x = data[0] @ p["patch"] + p["position"]
        for block in p["blocks"]:
            x = gelu_block(block, x, heads, causal=False, approximate=False)
        return optax.softmax_cross_entropy_with_integer_labels(
            (x.mean(1) @ p["head"]).astype(f32), data[1]
        ).mean()

    shapes = {
        "patch": (d, d),
        "position": (patches, d),
        "head": (d, classes),
        "blocks": [gelu_block_shapes(d)] * layers,
    }

    def images() -> Any:
        return normal(batch, patches, d)

    return training(loss, shapes, lambda: (images(), tokens((batch,), classes)))


def encoder(small: bool = False) -> Program:
    """A BERT-base-sized encoder, forward only."""
    layers, d, heads, batch, length = (2, 32, 2, 2, 16) if small else (12, 768, 12, 64, 512)

    def encode(blocks: Any, x: jax.Array) -> Any:
        for block in blocks:
            x = gelu_block(block, x, heads, causal=False, approximate=False)
        return x

    def inputs() -> Any:
        return normal(batch, length, d)

    return encode, lambda: (draw([gelu_block_shapes(d)] * layers, bf16), inputs())


def mixture(small: bool = False, ragged_dot: Any = jax.lax.ragged_dot) -> Program:
    """Two layers of OLMoE 1B-7B: 64 experts, 8 a token."""
    d, wide, count, top, heads, words, batch, length = (
        (32, 16, 4, 2, 2, 96, 2, 16) if small else (2048, 1024, 64, 8, 16, 50304, 4, 2048)
    )

    def loss(p: Any, text: jax.Array) -> Any:
        x = p["table"][text[:, :-1]]
        for layer in p["blocks"]:
            x = rotary_attention(layer, x, heads)
            x = x + experts(
                layer, rms_norm(x, layer["norm2"]).reshape(-1, d), top, ragged_dot
            ).reshape(x.shape)
        return next_token_loss(rms_norm(x, p["norm"]), p["table"], text)

    one = rotary_shapes(d, heads, heads) | {"router": (d, count), "down": (count, wide, d)}
    one |= {"gate": (count, d, wide), "up": (count, d, wide)}
    shapes: dict[str, Any] = {"table": (words, d), "norm": (d,), "blocks": [one] * 2}
    return training(loss, shapes, lambda: tokens((batch, length + 1), words))


def kmeans(small: bool = False) -> Program:
    """One step of Lloyd's algorithm in float32."""
    count, d, k = (200, 8, 10) if small else (1_000_000, 64, 1024)

    def step(points: jax.Array, centres: jax.Array) -> Any:
        distances = (centres**2).sum(1) - 2 * points @ centres.T
        nearest = jnp.argmin(distances, 1)
        members = jnp.maximum(jnp.bincount(nearest, length=k), 1)
        return jax.ops.segment_sum(points, nearest, k) / members[:, None]

    def points() -> Any:
        return jax.random.normal(jax.random.key(2), (count, d))

    return step, lambda: (points(), points()[:k])


PROGRAMS: dict[str, Callable[..., Program]] = {
    "program-gpt2": gpt2,
    "program-llama": llama,
    "program-llama-scan": partial(llama, scanned=True),
    "program-vit": vit,
    "program-encoder": encoder,
    "program-mixture": mixture,
    "program-kmeans": kmeans,
}
