"""Trains a top-k mixture of experts twice, with jax_cutlass and without, and compares the runs.

The model and its training step are ordinary Flax and Optax. The runs differ only in `accelerate`.
The layer learns a random function of random tokens, in bfloat16 with float32 parameters.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cutlass as jc


@dataclass(frozen=True)
class Size:
    tokens: int
    width: int
    hidden: int
    experts: int
    top: int
    steps: int


SIZES = {
    "tiny": Size(tokens=128, width=16, hidden=32, experts=4, top=2, steps=100),
    "small": Size(tokens=8192, width=1024, hidden=512, experts=64, top=4, steps=30),
}


class Experts(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = self.size

        def kernel(name: str, *shape: int) -> jax.Array:
            init = nn.initializers.lecun_normal(batch_axis=0)
            return self.param(name, init, (size.experts, *shape)).astype(x.dtype)

        gate, up = (kernel(name, size.width, size.hidden) for name in ("gate", "up"))
        down = kernel("down", size.hidden, size.width)
        scores, chosen = jax.lax.top_k(nn.Dense(size.experts, name="router")(x), size.top)

        # Each token makes one row for each expert that it chooses, and rows are sorted by expert.
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=size.experts)
        rows = x[order // size.top]
        hidden = nn.silu(jax.lax.ragged_dot(rows, gate, sizes)) * jax.lax.ragged_dot(
            rows, up, sizes
        )
        rows = jax.lax.ragged_dot(hidden, down, sizes)
        by_token = rows[jnp.argsort(order)].reshape(size.tokens, size.top, size.width)
        return (by_token * nn.softmax(scores)[..., None]).sum(1).astype(x.dtype)


def make_training(size: Size) -> tuple[Callable[[], Any], Callable[..., Any]]:
    """Returns a function that makes the first step's arguments, and the step."""
    model, optimizer = Experts(size), optax.adam(0.3 / size.width)

    @jax.jit
    def start() -> tuple[Any, Any, tuple[jax.Array, jax.Array]]:
        keys = jax.random.split(jax.random.key(0), 3)
        x = jax.random.normal(keys[0], (size.tokens, size.width), jnp.bfloat16)
        teacher = jax.random.normal(keys[1], (size.width, size.width)) * size.width**-0.5
        params = model.init(keys[2], x)
        return params, optimizer.init(params), (x, jnp.tanh(x @ teacher))

    def step(params: Any, state: Any, batch: tuple[jax.Array, jax.Array]) -> Any:
        def loss_of(params: Any) -> Any:
            return jnp.square(jnp.asarray(model.apply(params, batch[0])) - batch[1]).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    return start, step


def train(
    start: Callable[[], Any], step: Callable[..., Any], steps: int
) -> tuple[list[float], float, float]:
    """Returns the loss at each step, a step's seconds, and its peak bytes as XLA plans them."""
    params, state, batch = start()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch).compile()
    params, state, loss = jax.block_until_ready(compiled(params, state, batch))
    losses, began = [loss], time.perf_counter()
    for _ in range(steps - 1):
        params, state, loss = compiled(params, state, batch)
        losses.append(loss)
    jax.block_until_ready(params)
    seconds = (time.perf_counter() - began) / (steps - 1)
    memory: Any = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return list(map(float, losses)), seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="default: small on a GPU, else tiny")
    on_gpu = jax.default_backend() == "gpu"
    size = SIZES[parser.parse_args().size or ("small" if on_gpu else "tiny")]
    if not on_gpu:
        print("JAX finds no GPU, so XLA runs every product and the two runs are the same.")
    print(f"Training {size}.")

    start, step = make_training(size)
    accelerated = jc.accelerate(step)
    print("The products of one step:", jc.explain(accelerated, *jax.eval_shape(start)), sep="\n")
    runs: list[Any] = [train(start, fn, size.steps) for fn in (accelerated, step)]
    losses, seconds, peaks = zip(*runs, strict=True)
    print(f"{'step':>8} {'jax_cutlass':>12} {'stock JAX':>12}")
    for i in np.linspace(0, size.steps - 1, 6, dtype=int):
        print(f"{i + 1:8} {losses[0][i]:12.5f} {losses[1][i]:12.5f}")
    print(f"{'ms/step':>8} {seconds[0] * 1e3:12.2f} {seconds[1] * 1e3:12.2f}")
    print(f"{'peak MB':>8} {peaks[0] / 1e6:12.0f} {peaks[1] / 1e6:12.0f}")
    print(f"The losses differ by at most {np.abs(np.subtract(*losses)).max():.1e}.")


if __name__ == "__main__":
    main()
