"""The plain expression of a semiring product, and operands that tie often."""

import functools

import jax
import jax.numpy as jnp

from tests.support import (
    assert_same,
    integers,
    semiring,
)


def plain(a, b, multiply, reduce, epilogue=lambda acc: acc):
    return epilogue(getattr(jnp, reduce)(multiply(a[..., None], b[..., None, :, :]), axis=-2))


def lopsided(x, y):
    return x - 2 * y


def check(program, *args, same=assert_same):
    """`program` takes a semiring product and then the arrays."""
    same(*(jax.jit(functools.partial(program, f))(*args) for f in (semiring, plain)))


A, B = integers(9, 100), integers(100, 11, seed=1)
