"""The oracle for ragged products: a loop over the groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc


def ragged_dot(*args, precision="highest", **options):
    """On our kernels, or an error."""
    return jc.ragged_dot(*args, precision=precision, implementation="cuda", **options)


def ranges(sizes, rows, offset=0, count=None):
    """The rows of each of `count` groups from `offset` on."""
    found, start = {}, 0
    for group, size in enumerate(np.asarray(sizes).tolist()):
        found[group] = slice(start, min(rows, start + max(size, 0)))
        start = found[group].stop
    return [found.get(offset + i, slice(0, 0)) for i in range(count or len(found))]


def looped(sizes, offset=0):
    """A function of JAX arrays, for these sizes alone."""

    def one(lhs, rhs):
        result = jnp.zeros((lhs.shape[0], rhs.shape[2]), jnp.float32)
        for group, rows in enumerate(ranges(sizes, lhs.shape[0], offset, rhs.shape[0])):
            if rows.stop > rows.start:
                blocks = (x.astype(jnp.float32) for x in (lhs[rows], rhs[group]))
                result = result.at[rows].set(jnp.matmul(*blocks, precision="highest"))
        return result

    def product(lhs, rhs, epilogue=lambda acc: acc):
        sums = map(functools.partial(one, lhs), rhs if isinstance(rhs, tuple) else [rhs])
        return epilogue(*sums).astype(lhs.dtype)

    return product


def with_gradients(product):
    def step(lhs, rhs, cotangent, *others):
        result, pull_back = jax.vjp(lambda lhs, rhs: product(lhs, rhs, *others), lhs, rhs)
        return result, *pull_back(cotangent)

    return step


def expected(lhs, rhs, cotangent, sizes, offset=0):
    """What `with_gradients` gives, from float64."""
    x, w, dy = (np.asarray(array).astype(np.float64) for array in (lhs, rhs, cotangent))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for group, rows in enumerate(ranges(sizes, len(x), offset, len(w))):
        y[rows], dx[rows], dw[group] = (
            x[rows] @ w[group],
            dy[rows] @ w[group].T,
            x[rows].T @ dy[rows],
        )
    return y.astype(cotangent.dtype), dx.astype(lhs.dtype), dw.astype(rhs.dtype)
