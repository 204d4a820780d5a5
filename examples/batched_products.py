"""Propagates many small covariance matrices through one shared transition, with `vmap`."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc


def propagate(transition: jax.Array, covariance: jax.Array) -> jax.Array:
    return jc.matmul(jc.matmul(transition, covariance), transition.T)


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    transition = jax.random.normal(jax.random.key(0), (8, 8)) / 3
    covariances = jax.random.uniform(jax.random.key(1), (65536, 8, 1)) * jnp.eye(8)

    # Neither the shared matrix nor its transpose is copied.
    batched = jax.vmap(propagate, in_axes=(None, 0))
    print(jc.explain(batched, transition, covariances))

    result = jax.jit(batched)(transition, covariances)
    difference = result - transition @ covariances @ transition.T
    print(f"{result.shape} differs from plain JAX's by at most {jnp.abs(difference).max():.1e}.")


if __name__ == "__main__":
    main()
