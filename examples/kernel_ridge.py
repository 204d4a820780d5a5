"""Kernel ridge regression, whose RBF matrix is one fused product.

|x - y|^2 is |x|^2 + |y|^2 - 2 x.y, so the matrix is an elementwise function of `x @ y.T`. The
length scale is learned through it, by the likelihood of the matching Gaussian process.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import cho_solve

import jax_cutlass as jc

NOISE = 0.1


def rbf(x: jax.Array, y: jax.Array, gamma: jax.Array, *, fused: bool = True) -> jax.Array:
    p, q = jnp.sum(x * x, axis=1)[:, None], jnp.sum(y * y, axis=1)

    def epilogue(dots: jax.Array) -> jax.Array:
        return jnp.exp(-gamma * (p + q - 2 * dots))

    return jc.matmul(x, y.T, epilogue=epilogue) if fused else epilogue(x @ y.T)


def solve(gram: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights, and the targets' negative log likelihood for each point, up to a constant."""
    factor = jnp.linalg.cholesky(gram + NOISE**2 * jnp.eye(len(gram)))
    weights = cho_solve((factor, True), targets)
    return weights, jnp.mean(targets * weights / 2 + jnp.log(jnp.diag(factor)))


def learn_gamma(loss: Callable[[jax.Array], jax.Array]) -> jax.Array:
    optimizer = optax.adam(0.2)
    log_gamma, gradient = jnp.zeros(()), jax.jit(jax.grad(lambda log: loss(jnp.exp(log))))
    state = optimizer.init(log_gamma)
    for _ in range(30):
        update, state = optimizer.update(gradient(log_gamma), state)
        log_gamma += update
    return jnp.exp(log_gamma)


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    count = 4096 if jax.default_backend() == "gpu" else 512
    points = jax.random.uniform(jax.random.key(0), (2 * count, 4), minval=-2, maxval=2)
    truth = jnp.sin(points[:, 0] * points[:, 1]) + jnp.cos(points[:, 2]) * points[:, 3] / 2
    x, unseen = points[:count], points[count:]
    targets = truth[:count] + NOISE * jax.random.normal(jax.random.key(1), (count,))

    gamma = learn_gamma(lambda gamma: solve(rbf(x, x, gamma), targets)[1])
    weights, _ = solve(rbf(x, x, gamma), targets)
    error = jnp.sqrt(jnp.mean((rbf(unseen, x, gamma) @ weights - truth[count:]) ** 2))
    print(jc.explain(rbf, unseen, x, gamma))
    print(f"gamma = {gamma:.3f}. On unseen points the error is {error:.3f}, of {truth.std():.3f}.")

    matrix = functools.partial(rbf, unseen, x, gamma)
    difference = jnp.abs(matrix() - matrix(fused=False)).max()
    print(f"The RBF matrix differs from plain JAX's by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
