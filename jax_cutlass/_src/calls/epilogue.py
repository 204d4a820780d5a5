"""A call with an epilogue: what it means, and how it reaches the fused primitive."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.calls.call import Call
from jax_cutlass._src.lowering.fallback import warn_once
from jax_cutlass._src.lowering.handoff import Handoff, marked
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.primitives.fused import Finish, trace_fused, trace_with_second_apart


def with_epilogue(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any]) -> Any:
    weights = weights_of(rhs)
    finish, call, dtype = read_epilogue(lhs, weights, call, epilogue)
    resolved = call.resolve(lhs, weights)
    if isinstance(resolved, Handoff):
        call.announce(resolved)
        with marked(resolved):
            accumulators = [call.in_jax()(lhs, weight) for weight in weights]
        return finish(*accumulators)[0]
    matrices, product = resolved
    return fuse(finish, matrices, product, [x.dtype for x in matrices[: 1 + len(weights)]], dtype)


def read_epilogue(
    lhs: Any, weights: Sequence[Any], call: Call, epilogue: Callable[..., Any]
) -> tuple[Finish, Call, np.dtype[Any]]:
    """The epilogue with its checks and its cast, the accumulators' call, and the result's dtype."""
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the accumulator, not {epilogue!r}")
    plain = [jax.eval_shape(call.as_traced(), lhs, weight) for weight in weights]
    if len(shapes := dict.fromkeys(map(np.shape, weights))) > 1:
        raise ValueError(f"a pair of weights needs one shape, not {' and '.join(map(str, shapes))}")
    shape, dtype = plain[0].shape, jnp.result_type(*(result.dtype for result in plain))

    def finish(*accumulators: jax.Array) -> list[jax.Array]:
        return [_checked_result(epilogue(*accumulators), shape).astype(dtype)]

    wide = _accumulator_dtype(call.multiplied_dtypes([lhs, *weights], dtype), dtype)
    return finish, dataclasses.replace(call, preferred_element_type=wide), dtype


def fuse(
    finish: Finish,
    matrices: Sequence[jax.Array],
    product: Product,
    dtypes: Sequence[np.dtype[Any]],
    result: np.dtype[Any],
) -> Any:
    """`dtypes` are those of the left operand and the weights."""
    # No narrower than an operand, whose gradient it makes, or than the result's own cotangent.
    narrow = result if {*dtypes} == {result} and not product.semiring else None
    product = dataclasses.replace(product, weak_type=False, cotangent_dtype=narrow)
    trace = trace_fused if dtypes[1] == dtypes[-1] else trace_with_second_apart
    fused = trace(finish, matrices, product)
    if (product.kernel_required or product.batch_invariant) and fused.epilogue.obstacle:
        reason = f"epilogue uses {fused.epilogue.obstacle}"
        if product.kernel_required:
            raise ValueError(
                f"{reason}; apply that to the result instead, or leave implementation out to let "
                "XLA run it"
            )
        warn_once(f"a part of this product: its {reason}")
    return fused.bind()[0]


def weights_of(rhs: Any) -> tuple[Any, ...]:
    if not isinstance(rhs, tuple | list):
        return (rhs,)
    if len(rhs) not in (1, 2):
        raise ValueError(f"an epilogue takes one array of weights or a pair, not {len(rhs)} arrays")
    return tuple(rhs)


def _accumulator_dtype(operands: Sequence[np.dtype[Any]], result: np.dtype[Any]) -> np.dtype[Any]:
    """At least 32 bits wide, and as wide as the operands and the result."""

    def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
        for kind, wide in ((jnp.floating, np.float32), (jnp.integer, np.int32)):
            if jnp.issubdtype(dtype, kind) and dtype.itemsize < 4:
                return np.dtype(wide)
        return dtype

    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*map(widened, operands))
        same_kind = jnp.issubdtype(dtype, jnp.inexact) == jnp.issubdtype(result, jnp.inexact)
        return np.dtype(jnp.result_type(dtype, widened(result)) if same_kind else dtype)


def _checked_result(result: Any, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"epilogue must return one array, not {type(result).__name__}")
    if jnp.shape(result) != shape:
        raise ValueError(
            f"epilogue must keep the product's shape {shape}, but returns {jnp.shape(result)}; "
            "check how its arrays broadcast, and reduce or reshape the result instead"
        )
    return jnp.asarray(result)
