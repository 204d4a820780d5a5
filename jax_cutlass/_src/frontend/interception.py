"""Hands a product to a library that has replaced JAX's own function, as Qwix does while it traces.

Such a library may quantise the operands or add parameters, so it must see each call exactly once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_cutlass._src.frontend.call import Call
from jax_cutlass._src.frontend.epilogue import (
    CheckedEpilogue,
    check_epilogue,
    epilogue_dtype,
    weights_of,
)
from jax_cutlass._src.frontend.quantized import has_quantized, values_of
from jax_cutlass._src.lowering.fallback import announce_fallback


def _identity(name: str) -> tuple[Any, Any]:
    """A library may replace the function, or only its code."""
    fn = getattr(lax, name)
    return fn, getattr(fn, "__code__", None)


_OWN = {name: _identity(name) for name in ("dot_general", "ragged_dot")}


def is_intercepted(name: str | None) -> bool:
    """Returns whether a library has replaced the function of `lax` that has this name."""
    return name is not None and _identity(name) != _OWN[name]


def handed_over(call: Call) -> Call:
    """Returns the call as one that runs in the library, unless it insists on a kernel."""
    reason = f"another library has replaced {call.stands_for}"
    required = call.implementation == "cuda"
    announce_fallback(reason, kernel_required=required, batch_invariant=call.batch_invariant)
    keywords = tuple(x for x in call.keywords if x[1] is not None)
    return replace(call, keywords=keywords, implementation="xla")


def intercepted_dot(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> Any:
    """Returns a dense product. Tracing it would call the library, so the types come from rules."""
    weights = weights_of(rhs)
    if epilogue is not None:
        check_epilogue(weights, epilogue)
    dtypes = [jnp.result_type(x) for x in (lhs, *weights)]
    is_exact = not any(jnp.issubdtype(x, jnp.inexact) for x in dtypes)
    is_exact |= has_quantized(lhs, None) and has_quantized(None, weights)
    if epilogue is None and not is_exact:
        return call.as_traced(values_of(lhs), values_of(weights[0]))

    preferred = call.preferred_element_type
    dtype = jnp.result_type(*((lhs, *weights) if preferred is None else (preferred,)))
    wide = epilogue_dtype(dtypes, dtype)
    if is_exact:  # XLA could double the sums of bytes, and TF32 would round integers and codes.
        lhs, *others = (jnp.asarray(values_of(x, wide), wide) for x in (lhs, *weights))
        call = replace(call, precision=lax.Precision.HIGHEST)
    else:
        lhs, *others = map(values_of, (lhs, *weights))
    call = replace(call, preferred_element_type=wide)
    accumulators = [call.as_traced(lhs, x).astype(wide) for x in others]
    return CheckedEpilogue(epilogue or (lambda x: x), accumulators[0].shape, dtype, wide)(
        *accumulators
    )
