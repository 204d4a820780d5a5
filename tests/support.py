"""Inputs, oracles and probes that the tests share."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from jax_cutlass._src.launch.handler import TARGET
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.planning import planner

ON_GPU = jax.default_backend() == "gpu"


def matmul(a, b, **options):
    """On our kernels, or an error."""
    return jc.matmul(a, b, implementation="cuda", **options)


def dot_general(*args, **options):
    return jc.dot_general(*args, implementation="cuda", **options)


def integers(*shape, dtype=jnp.float32, seed=0, limit=4):
    """Small whole numbers, whose products are exact in any order and so compare bit for bit."""
    values = np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape)
    return jnp.asarray(np.asarray(values, np.float32).astype(dtype))


def normal(*shape, dtype=jnp.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return jnp.asarray(np.asarray(values).astype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


def assert_same(actual, expected):
    """Two pytrees of arrays have the same shapes, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(exact(ours), exact(theirs))


def assert_product(actual, a, b):
    """For operands from `integers`: float64's product, rounded once."""
    assert_same(actual, np.asarray(exact(a) @ exact(b)).astype(actual.dtype))


def kernel_calls(fn, *args):
    """The calls of our kernels in `fn`, which must leave no product to XLA."""
    text = jax.jit(fn).lower(*args).as_text()
    assert "stablehlo.dot_general" not in text
    return text.count(f"@{TARGET}")


def copies(fn, *args):
    """The instructions of the compiled program that rewrite an array without computing."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    names = (" copy(", " transpose(", " broadcast(", " concatenate(", " pad(")
    return [line for line in text.splitlines() if any(name in line for name in names)]


def card():
    return BACKENDS["cuda" if ON_GPU else "cpu"].card()


@contextlib.contextmanager
def only_plans(wanted):
    """Narrows the planner's choice. Call the product through a new `jax.jit(lambda ...)`."""
    candidates = planner.candidates

    def narrowed(*args):
        return [plan for plan in candidates(*args) if wanted(plan)]

    with mock.patch.object(planner, "candidates", narrowed):
        yield
