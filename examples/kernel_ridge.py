"""Kernel ridge regression on so many points that their RBF matrix would not fit in memory.

|x - y|^2 is |x|^2 + |y|^2 - 2 x.y, so the matrix is an elementwise function of `x @ y.T`. Conjugate
gradients need only its products with vectors, which an epilogue sums without storing the matrix.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

import jax_cutlass as jc

GAMMA, NOISE, RIDGE = 0.5, 0.1, 0.1
RANK, STEPS = 512, 30


def rbf(x: jax.Array, y: jax.Array, then: Callable[[jax.Array], Any] = lambda k: k) -> Any:
    """Returns `then` of the RBF matrix, from one kernel."""
    p, q = jnp.sum(x * x, axis=1)[:, None], jnp.sum(y * y, axis=1)
    return jc.matmul(x, y.T, epilogue=lambda dots: then(jnp.exp(-GAMMA * (p + q - 2 * dots))))


@jax.jit
def predict(x: jax.Array, y: jax.Array, weights: jax.Array) -> Any:
    return rbf(x, y, lambda k: (k * weights).sum(1))


def preconditioner(x: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that undoes the largest eigenvalues of a Nyström approximation."""
    values, vectors = jnp.linalg.eigh(rbf(x[:RANK], x[:RANK]))
    basis, triangle = jnp.linalg.qr(rbf(x, x[:RANK]) @ (vectors / jnp.sqrt(abs(values) + 1e-3)))
    values, vectors = jnp.linalg.eigh(triangle @ triangle.T)
    basis, factors = basis @ vectors, (values[0] + RIDGE) / (values + RIDGE) - 1
    return lambda v: v + basis @ (factors * (v @ basis))


@jax.jit
def fit(x: jax.Array, targets: jax.Array) -> Any:
    def regularized(weights: jax.Array) -> Any:
        return predict(x, x, weights) + RIDGE * weights

    return cg(regularized, targets, tol=1e-4, maxiter=STEPS, M=preconditioner(x))[0]


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    count = 250_000 if jax.default_backend() == "gpu" else 2000
    points = jax.random.uniform(jax.random.key(0), (count + 1000, 4), minval=-2, maxval=2)
    truth = jnp.sin(points[:, 0] * points[:, 1]) + jnp.cos(points[:, 2]) * points[:, 3] / 2
    x, unseen = points[:count], points[count:]
    targets = truth[:count] + NOISE * jax.random.normal(jax.random.key(1), (count,))

    print(f"The RBF matrix of {count} points would take {4 * count**2 / 1e9:.3g} GB.")
    print(jc.explain(functools.partial(predict, x, x), targets))
    weights = fit(x, targets)
    error = jnp.sqrt(jnp.mean((predict(unseen, x, weights) - truth[count:]) ** 2))
    print(f"On unseen points the error is {error:.3f}, of {truth.std():.3f}.")

    matrix = jnp.exp(-GAMMA * ((unseen[:64, None] - x) ** 2).sum(-1))
    ours, theirs = predict(unseen[:64], x, targets), matrix @ targets
    difference = jnp.abs(ours - theirs).max() / jnp.abs(theirs).max()
    print(f"Relative to the largest, the sums differ from plain JAX's by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
