"""Makes an elementwise function give the same bits in every fusion, without storing its values.

XLA may skip a rounding to 16 bits, or join a product and a sum into an FMA, in one fusion and not
in another. So each value that is at risk is multiplied by a one that the compiler cannot see, and
an FMA can then take in only that exact product.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass._src import compat

# IEEE fixes their results from 32 bits on, and they are joined to nothing but a product.
_EXACT = frozenset(("abs", "add", "max", "min", "neg", "sub"))


def with_fixed_rounding(function: Callable[..., Any], copy: int) -> Callable[..., Any]:
    """Returns a function of one result like `function`, in which each operation rounds alone.

    XLA does not merge the work of two copies with different numbers, for which it would store it.
    """
    one = lax.optimization_barrier(np.array([1, copy], np.float32))[0]

    def fixed(*arguments: Any) -> Any:
        traced = jax.make_jaxpr(function)(*arguments)
        return _evaluate(traced.jaxpr, traced.consts, arguments, one)[0]

    return fixed


def _evaluate(
    jaxpr: core.Jaxpr, constants: Sequence[Any], arguments: Sequence[Any], one: jax.Array
) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read, equation.invars))
        names = equation.source_info.name_stack
        if body := compat.called_jaxpr(name, equation.params):
            results = _evaluate(*body, inputs, one)
        elif name in _EXACT and cast(Any, equation.outvars[0].aval).dtype.itemsize >= 4:
            results = compat.bind_again(equation, names, inputs)
        else:
            # Hidden inputs also keep the compiler from sharing work with the derivative's copy.
            hidden = [
                x if isinstance(atom, core.Literal) else _hidden(x, one)
                for atom, x in zip(equation.invars, inputs, strict=True)
            ]
            results = [_hidden(x, one) for x in compat.bind_again(equation, names, hidden)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _hidden(value: Any, one: jax.Array) -> Any:
    """Returns the same value, from an operation that the compiler cannot look through."""
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        return lax.complex(_hidden(value.real, one), _hidden(value.imag, one))
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    if value.dtype == jnp.bfloat16:  # Before Hopper, XLA multiplies these in float32.
        value = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
    return value * one.astype(value.dtype)
