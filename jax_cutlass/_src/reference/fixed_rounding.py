"""Makes an elementwise function give the same bits in every fusion, without storing its values.

XLA may skip a rounding to 16 bits, or join a product and a sum into an FMA, in one fusion and not
in another. It can do neither across an operation on a value's bits. So each value that is at risk
is combined with a zero that the compiler cannot see.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass._src import compat

# IEEE fixes their results from 32 bits on, and they are joined to nothing but a product.
_EXACT = frozenset(("abs", "add", "max", "min", "neg", "sub"))


def with_fixed_rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of one result like `function`, in which each operation rounds alone."""
    zero = lax.optimization_barrier(np.uint32(0))

    def fixed(*arguments: Any) -> Any:
        traced = jax.make_jaxpr(function)(*arguments)
        return _evaluate(traced.jaxpr, traced.consts, arguments, zero)[0]

    return fixed


def _evaluate(
    jaxpr: core.Jaxpr, constants: Sequence[Any], arguments: Sequence[Any], zero: jax.Array
) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read, equation.invars))
        names = equation.source_info.name_stack
        if body := compat.called_jaxpr(name, equation.params):
            results = _evaluate(*body, inputs, zero)
        elif name in _EXACT and equation.outvars[0].aval.dtype.itemsize >= 4:
            results = compat.bind_again(equation, names, inputs)
        else:
            # Hidden inputs also keep the compiler from sharing work with the derivative's copy.
            hidden = [
                x if isinstance(atom, core.Literal) else _hidden(x, zero)
                for atom, x in zip(equation.invars, inputs, strict=True)
            ]
            results = [_hidden(x, zero) for x in compat.bind_again(equation, names, hidden)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _hidden(value: Any, zero: jax.Array) -> Any:
    """Returns the same value, from an operation that the compiler cannot look through."""
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        return lax.complex(_hidden(value.real, zero), _hidden(value.imag, zero))
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    bits = lax.bitcast_convert_type(value, jnp.dtype(f"uint{jnp.finfo(value.dtype).bits}"))
    return lax.bitcast_convert_type(bits | zero.astype(bits.dtype), value.dtype)
