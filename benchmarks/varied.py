"""Programs of other kinds and sizes, on which `accelerate` must not lose.

They have the form of those in programs.py. Many are so small, thin or memory-bound that the cost
model should leave most of their products to XLA.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.programs import (
    Program,
    bf16,
    draw,
    f32,
    gelu_block,
    gelu_block_shapes,
    layer_norm,
    normal,
    rms_norm,
    rope,
    tokens,
    training,
)


def energy(x: jax.Array) -> Any:
    return jnp.mean(x.astype(f32) ** 2)


def dense_shapes(*widths: int) -> Any:
    return [{"w": shape, "b": shape[1:]} for shape in itertools.pairwise(widths)]


def perceptron(layers: Any, x: jax.Array, activation: Any = jax.nn.relu) -> Any:
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def mlp(rows: int, width: int, depth: int, activation: Any = jax.nn.relu) -> Program:
    def loss(layers: Any, x: jax.Array) -> Any:
        return energy(perceptron(layers, x, activation))

    return training(loss, dense_shapes(*[width] * (depth + 1)), lambda: normal(rows, width))


def autoencoder() -> Program:
    """The gradients of a float32 autoencoder at the default precision."""
    gradient = jax.grad(lambda p, x: energy(perceptron(p, x, jax.nn.silu) - x))
    shapes = dense_shapes(784, 1024, 512, 32, 512, 1024, 784)
    return gradient, lambda: (draw(shapes), normal(8192, 784, dtype=f32))


def physics() -> Program:
    """The gradients of a physics-informed network's loss, which has a Laplacian in it."""

    def residual(p: Any, point: jax.Array) -> Any:
        field = jax.hessian(lambda x: perceptron(p, x, jnp.tanh)[0])
        return jnp.trace(field(point)) - jnp.sin(point).prod()

    gradient = jax.grad(lambda p, points: energy(jax.vmap(partial(residual, p))(points)))
    return gradient, lambda: (draw(dense_shapes(2, 128, 128, 128, 1)), normal(16384, 2, dtype=f32))


def lstm() -> Program:
    """An LSTM of width 512 over 64 steps of 128 sequences."""

    def loss(p: Any, xs: jax.Array) -> Any:
        def cell(carry: Any, x: jax.Array) -> Any:
            i, f, g, o = jnp.split(x @ p["input"] + carry[0] @ p["hidden"] + p["bias"], 4, -1)
            c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return energy(jax.lax.scan(cell, (xs[0], xs[0]), xs)[1])

    shapes = {"input": (512, 2048), "hidden": (512, 2048), "bias": (2048,)}
    return training(loss, shapes, lambda: normal(64, 128, 512))


def decoding(rows: int, width: int, gated: bool) -> Program:
    """Eight feed-forward layers on a few rows."""

    def layers(blocks: Any, x: jax.Array) -> Any:
        for p in blocks:
            normed = rms_norm(x, p["norm"])
            up = normed @ p["up"]
            hidden = jax.nn.silu(normed @ p["gate"]) * up if gated else jax.nn.gelu(up + p["bias"])
            x = x + hidden @ p["down"]
        return x

    wide = 4 * width
    one: Any = {"norm": (width,), "up": (width, wide), "down": (wide, width)}
    one |= {"gate": (width, wide)} if gated else {"bias": (wide,)}
    return layers, lambda: (draw([one] * 8, bf16), normal(rows, width))


def small_transformer() -> Program:
    """Four layers of width 128, whose attention is einsums."""

    def loss(blocks: Any, x: jax.Array) -> Any:
        for block in blocks:
            x = gelu_block(block, x, 4, causal=True, approximate=True)
        return energy(x)

    return training(loss, [gelu_block_shapes(128)] * 4, lambda: normal(32, 128, 128))


def mixer() -> Program:
    """Four layers of MLP-Mixer S/16, which multiplies along both axes."""

    def loss(blocks: Any, x: jax.Array) -> Any:
        for p in blocks:
            normed = layer_norm(x, p["scale"], p["shift"])
            x = x + perceptron(p["patches"], normed.mT, jax.nn.gelu).mT
            x = x + perceptron(p["channels"], layer_norm(x, p["scale"], p["shift"]), jax.nn.gelu)
        return energy(x)

    one = {"patches": dense_shapes(196, 256, 196), "channels": dense_shapes(512, 2048, 512)}
    shapes = [one | {"scale": (512,), "shift": (512,)}] * 4
    return training(loss, shapes, lambda: normal(64, 196, 512))


def rotary(rows: int, width: int, head: int) -> Program:
    """Four projections of sequences of 2048 tokens, each followed by RoPE."""

    def layers(weights: Any, x: jax.Array) -> Any:
        for w in weights:
            x = rope((x @ w).reshape(*x.shape[:2], -1, head)).reshape(x.shape)
        return x

    return layers, lambda: (draw([(width, width)] * 4, bf16), normal(rows // 2048, 2048, width))


def lora() -> Program:
    """Adapters of rank 16 beside four frozen layers of width 2048."""

    def loss(adapters: Any, data: Any) -> Any:
        frozen, x = data
        for w, p in zip(frozen, adapters, strict=True):
            x = x + jax.nn.gelu(x @ w + 0.1 * (x @ p["a"]) @ p["b"])
        return energy(x)

    shapes = [{"a": (2048, 16), "b": (16, 2048)}] * 4
    return training(loss, shapes, lambda: (draw([(2048, 2048)] * 4, bf16), normal(4096, 2048)))


def graph_network() -> Program:
    """Three rounds of messages along 200,000 edges between 20,000 nodes."""
    nodes = 20_000

    def loss(rounds: Any, data: Any) -> Any:
        x, (senders, receivers) = data
        for layers in rounds:
            messages = perceptron(layers, jnp.concatenate([x[senders], x[receivers]], 1))
            x = x + (jax.ops.segment_sum(messages.astype(f32), receivers, nodes) / 10).astype(bf16)
        return energy(x)

    shapes = [dense_shapes(256, 128, 128)] * 3
    return training(loss, shapes, lambda: (normal(nodes, 128), tokens((2, 200_000), nodes)))


def newton_schulz() -> Program:
    """The orthogonalisation of the Muon optimiser, on a batch of gradients."""

    def orthogonalize(x: jax.Array) -> Any:
        x = x / jnp.linalg.norm(x.astype(f32), axis=(1, 2), keepdims=True).astype(bf16)
        for _ in range(5):
            gram = x @ x.mT
            x = 1.875 * x + (0.375 * gram @ gram - 1.25 * gram) @ x
        return x

    return orthogonalize, lambda: (normal(8, 1024, 4096),)


def factorization() -> Program:
    """Twenty multiplicative updates of a non-negative factorisation of rank 64, in float32."""

    def factorize(v: jax.Array, factors: Any) -> Any:
        def update(_: Any, factors: Any) -> Any:
            w, h = factors
            h = h * (w.T @ v) / (w.T @ w @ h + 1e-9)
            return w * (v @ h.T) / (w @ (h @ h.T) + 1e-9), h

        return jax.lax.fori_loop(0, 20, update, tuple(factors))

    def init() -> Any:
        return jax.tree.map(jnp.abs, draw([(8192, 4096), [(8192, 64), (64, 4096)]]))

    return factorize, init


VARIED: dict[str, Callable[[], Program]] = {
    "varied-mlp-small": partial(mlp, 256, 256, 4),
    "varied-mlp-narrow": partial(mlp, 131072, 64, 4),
    "varied-mlp-wide": partial(mlp, 4096, 2048, 4),
    "varied-mlp-sine": partial(mlp, 65536, 256, 5, jnp.sin),
    "varied-autoencoder": autoencoder,
    "varied-physics": physics,
    "varied-lstm": lstm,
    "varied-decoding-gelu": partial(decoding, 16, 1024, gated=False),
    "varied-decoding-gated": partial(decoding, 32, 4096, gated=True),
    "varied-transformer": small_transformer,
    "varied-mixer": mixer,
    "varied-rotary": partial(rotary, 8192, 2048, 64),
    "varied-lora": lora,
    "varied-graph": graph_network,
    "varied-newton-schulz": newton_schulz,
    "varied-factorization": factorization,
}
