"""All that fuses, as functions of two arrays, in groups that fit one kernel."""

import functools

import jax.numpy as jnp
from jax import lax

COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]


def unary(*functions):
    return [functools.wraps(fn)(lambda x, _, fn=fn: fn(x)) for fn in functions]


def casts(*dtypes):
    return unary(*(functools.partial(lax.convert_element_type, new_dtype=to) for to in dtypes))


FLOAT_GROUPS = [
    [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.rem, *COMPARISONS],
    unary(lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite),
    [lambda x, y: lax.clamp(-y, x, y), *unary(lax.square, jnp.trunc, jnp.nan_to_num)],
]
INEXACT_GROUPS = [
    [
        lax.div,
        lax.pow,
        lax.atan2,
        *unary(lambda x: x**3, lambda x: x**-2, lambda x: x**0, lambda x: x / 7),
    ],
    unary(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, jnp.log2, lax.logistic, lax.tanh),
    unary(lax.sqrt, lax.rsqrt, lax.cbrt, lax.erf, lax.erfc, lax.erf_inv, lax.sinh, lax.cosh),
    unary(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.asinh, lax.acosh, lax.atanh),
]
INTEGER_GROUPS = [
    [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.bitwise_and],
    [
        lax.shift_left,
        lax.shift_right_logical,
        lax.shift_right_arithmetic,
        lax.bitwise_or,
        lax.bitwise_xor,
        *casts("int16", "bool", "float32"),
    ],
    [jnp.floor_divide, jnp.mod, *unary(jnp.abs, lax.neg, lax.sign, lax.bitwise_not)],
]
