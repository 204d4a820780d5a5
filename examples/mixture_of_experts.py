"""Trains a top-k mixture-of-experts layer on jax_cutlass and on stock JAX, and compares the two.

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
    "small": Size(tokens=8192, width=1024, hidden=512, experts=64, top=4, steps=100),
}


def stock_ragged_dot(
    lhs: jax.Array, rhs: Any, sizes: jax.Array, epilogue: Callable[..., jax.Array]
) -> jax.Array:
    products = (jax.lax.ragged_dot(lhs, weights, sizes) for weights in jax.tree.leaves(rhs))
    return epilogue(*products).astype(lhs.dtype)


class Experts(nn.Module):
    size: Size
    ragged_dot: Callable[..., jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = self.size

        def weights(name: str, *shape: int) -> jax.Array:
            init = nn.initializers.lecun_normal(batch_axis=0)
            return self.param(name, init, (size.experts, *shape)).astype(x.dtype)

        gate, up = (weights(name, size.width, size.hidden) for name in ("gate", "up"))
        down = weights("down", size.hidden, size.width)
        bias = self.param("bias", nn.initializers.zeros, (size.experts, size.width)).astype(x.dtype)

        # Each token makes one row for each expert that it chooses, and rows are sorted by expert.
        scores, chosen = jax.lax.top_k(nn.Dense(size.experts, name="router")(x), size.top)
        order = jnp.argsort(chosen.ravel())
        expert, share = chosen.ravel()[order], nn.softmax(scores).reshape(-1, 1)[order]
        sizes = jnp.bincount(expert, length=size.experts)

        rows = x[order // size.top]
        hidden = self.ragged_dot(rows, (gate, up), sizes, epilogue=lambda g, u: nn.silu(g) * u)
        rows = self.ragged_dot(hidden, down, sizes, epilogue=lambda y: share * (y + bias[expert]))
        by_token = rows.at[jnp.argsort(order)].get(unique_indices=True)
        return by_token.reshape(size.tokens, size.top, size.width).sum(1)


def train(size: Size, ragged_dot: Callable[..., jax.Array]) -> tuple[list[float], float, float]:
    """The loss at each step, a step's seconds, and its peak bytes as XLA plans them."""
    model, optimizer = Experts(size, ragged_dot), optax.adam(0.3 / size.width)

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

    params, state, batch = start()
    if ragged_dot is jc.ragged_dot:
        print(jc.explain(step, params, state, batch))
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch).compile()
    params, state, loss = jax.block_until_ready(compiled(params, state, batch))
    losses, began = [loss], time.perf_counter()
    for _ in range(size.steps - 1):
        params, state, loss = compiled(params, state, batch)
        losses.append(loss)
    jax.block_until_ready(params)
    seconds = (time.perf_counter() - began) / (size.steps - 1)
    memory: Any = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return list(map(float, losses)), seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="default: small on a GPU, else tiny")
    size = SIZES[
        parser.parse_args().size or ("small" if jax.default_backend() == "gpu" else "tiny")
    ]
    print(f"Training {size}.")
    runs: list[Any] = [train(size, jc.ragged_dot), train(size, stock_ragged_dot)]
    losses, seconds, peaks = zip(*runs, strict=True)
    print(f"{'step':>8} {'jax_cutlass':>12} {'stock JAX':>12}")
    for i in np.linspace(0, size.steps - 1, 6, dtype=int):
        print(f"{i + 1:8} {losses[0][i]:12.5f} {losses[1][i]:12.5f}")
    print(f"{'ms/step':>8} {seconds[0] * 1e3:12.2f} {seconds[1] * 1e3:12.2f}")
    print(f"{'peak MB':>8} {peaks[0] / 1e6:12.0f} {peaks[1] / 1e6:12.0f}")
    print(f"The losses differ by at most {np.abs(np.subtract(*losses)).max():.1e}.")


if __name__ == "__main__":
    main()
