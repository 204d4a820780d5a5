"""A Flax layer written with `jax_cutlass.matmul`, and its gradients."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_cutlass as jc


class Linear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return jc.matmul(x, kernel, precision="highest") + bias


def main() -> None:
    x = jax.random.normal(jax.random.key(0), (8, 128, 256))
    layer = Linear(512)
    params = layer.init(jax.random.key(1), x)

    def gradients(module: nn.Module) -> jax.Array:
        def loss(params: Any) -> jax.Array:
            return jnp.mean(jnp.square(jnp.asarray(module.apply(params, x))))

        print(jc.explain(jax.grad(loss), params))
        return jnp.asarray(jax.jit(jax.grad(loss))(params)["params"]["kernel"])

    difference = gradients(layer) - gradients(nn.Dense(512, precision="highest"))
    print(f"The gradient differs from nn.Dense's by at most {jnp.abs(difference).max():.1e}.")


if __name__ == "__main__":
    main()
