"""Trains a small byte-level transformer twice, on jax_cutlass and on stock JAX, and compares them.

The only difference between the two models is the `dot_general=` of their layers.
"""

import argparse
import collections
import statistics
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from tqdm import tqdm

import jax_cutlass as jc

DotGeneral = Callable[..., jax.Array]


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    steps: int


SIZES = {
    "tiny": Size(layers=2, width=64, heads=2, context=64, batch=8, steps=100),
    "small": Size(layers=4, width=512, heads=8, context=256, batch=32, steps=300),
}


class Block(nn.Module):
    heads: int
    dot_general: DotGeneral

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def dense(features: int) -> nn.Dense:
            return nn.Dense(features, dot_general=self.dot_general)

        width = x.shape[-1]
        heads = dense(3 * width)(nn.LayerNorm()(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(*(heads[:, :, i] for i in range(3)), is_causal=True)
        x = x + dense(width)(mixed.reshape(x.shape))
        return x + dense(width)(nn.gelu(dense(4 * width)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    size: Size
    dot_general: DotGeneral

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size = self.size
        places = self.param("places", nn.initializers.normal(0.02), (size.context, size.width))
        x = nn.Embed(256, size.width)(tokens) + places
        for _ in range(size.layers):
            x = Block(size.heads, self.dot_general)(x)
        return nn.Dense(256, dot_general=self.dot_general)(nn.LayerNorm()(x))


def read_text(path: Path | None) -> bytes:
    if path:
        return path.read_bytes()
    return b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))


def draw_batches(text: bytes, size: Size) -> np.ndarray:
    """For each step, random windows of one byte more than the context."""
    starts = np.random.default_rng(0).integers(
        len(text) - size.context, size=(size.steps, size.batch, 1)
    )
    windows = np.frombuffer(text, np.uint8)[starts + np.arange(size.context + 1)]
    return np.asarray(windows, np.int32)


def make_step(model: Transformer, optimizer: Any) -> Callable[..., Any]:
    def loss_of(params: Any, batch: jax.Array) -> Any:
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def train(
    name: str, step: Callable[..., Any], params: Any, state: Any, batches: np.ndarray
) -> tuple[list[float], float]:
    """The loss at each step, and the median step's time in seconds."""
    step = jax.jit(step)
    losses, times = [], []
    for batch in (progress := tqdm(batches, desc=name, mininterval=1)):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - start)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, statistics.median(times)


def parse_arguments() -> tuple[bytes, Size]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the sources of Python's own library")
    parser.add_argument("--size", choices=SIZES, help="default: small on a GPU, else tiny")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()

    size = SIZES[args.size or ("small" if jax.default_backend() == "gpu" else "tiny")]
    if args.steps is not None:
        if args.steps < 1:
            parser.error("--steps must be at least 1")
        size = Size(**vars(size) | {"steps": args.steps})
    try:
        text = read_text(args.text)
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(text) <= size.context:
        parser.error(f"the text has {len(text)} bytes, and the model needs over {size.context}")
    return text, size


def main() -> None:
    text, size = parse_arguments()
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() != "gpu":
        print("JAX finds no GPU, so XLA runs every product and the two runs are the same.")
    print(f"Training {size} on {len(text):,} bytes, in float32.")

    batches = draw_batches(text, size)
    ours, stock = Transformer(size, jc.dot_general), Transformer(size, jax.lax.dot_general)
    params = jax.jit(ours.init)(jax.random.key(0), batches[0, :, :-1])
    schedule = optax.linear_schedule(0, 5e-4, size.steps // 10 + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    start = (params, jax.jit(optimizer.init)(params))

    print("The products of one step:")
    report = jc.explain(make_step(ours, optimizer), *start, batches[0])
    for line, count in collections.Counter(str(report).splitlines()).items():
        print(f"{count:4} x {line}")

    our_losses, our_time = train("jax_cutlass", make_step(ours, optimizer), *start, batches)
    losses, stock_time = train("stock JAX", make_step(stock, optimizer), *start, batches)
    print(f"{'step':>8} {'jax_cutlass':>12} {'stock JAX':>12}")
    for i in np.unique(np.linspace(0, size.steps - 1, 11, dtype=int)):
        print(f"{i + 1:8} {our_losses[i]:12.5f} {losses[i]:12.5f}")
    print(f"{'ms/step':>8} {our_time * 1e3:12.2f} {stock_time * 1e3:12.2f}")
    print(f"The losses differ by at most {np.abs(np.subtract(our_losses, losses)).max():.1e}.")


if __name__ == "__main__":
    main()
