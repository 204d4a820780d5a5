"""`matmul`, `dot_general`, `ragged_dot` and `semiring_matmul`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.calls.call import Call, Implementation
from jax_cutlass._src.calls.epilogue import with_epilogue
from jax_cutlass._src.calls.quantized import has_quantized, with_quantized
from jax_cutlass._src.calls.ragged import RaggedCall
from jax_cutlass._src.calls.semiring import SemiringCall
from jax_cutlass._src.lowering.handoff import Handoff, marked
from jax_cutlass._src.model.contraction import DimensionNumbers
from jax_cutlass._src.model.packing import BYTE_TYPES
from jax_cutlass._src.model.problem import PLAIN_TYPES, sum_dtype
from jax_cutlass._src.primitives.plain import multiply
from jax_cutlass._src.primitives.scaled_sum import is_scaled_sum
from jax_cutlass._src.quantized.array import QuantizedArray

Operand = ArrayLike | QuantizedArray
Weights = Operand | tuple[Operand, Operand]


def matmul(
    a: Operand,
    b: Weights,
    *,
    epilogue: Callable[..., ArrayLike] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> jax.Array:
    """`jax.numpy.matmul` on jax_cutlass's kernels.

    Args:
        a, b, precision, preferred_element_type, out_sharding: As for `jax.numpy.matmul`. `a` and
            `b` may be `QuantizedArray`s.
        epilogue: A JAX function of the accumulator, which has the result's shape and at least 32
            bits. Its elementwise part runs in the kernel, and its result is cast once to the
            result's dtype. If `b` is a pair of arrays, it takes an accumulator for each.
        batch_invariant: Keep a row's bits independent of how many rows or batches come with it.
        implementation: None runs our kernel where that pays and XLA elsewhere, "xla" always runs
            JAX's own function, and "cuda" runs our kernel or raises ValueError with the reason.
        **jax_keywords: Keywords of newer JAX versions. Unless they are None, XLA runs the product.
    """
    options = (precision, preferred_element_type, batch_invariant, implementation)
    call = Call.checked(None, *options, out_sharding=out_sharding, **jax_keywords)
    return _product(a, b, call, epilogue)


def dot_general(
    lhs: Operand,
    rhs: Weights,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    epilogue: Callable[..., ArrayLike] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> jax.Array:
    """`jax.lax.dot_general` on jax_cutlass's kernels. The other arguments are `matmul`'s.

    It fits the `dot_general=` of Flax layers and the `_dot_general=` of `jax.numpy.einsum`.
    """
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    numbers = ((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))
    options = (precision, preferred_element_type, batch_invariant, implementation)
    call = Call.checked(numbers, *options, out_sharding=out_sharding, **jax_keywords)
    return _product(lhs, rhs, call, epilogue)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | tuple[ArrayLike, ArrayLike],
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    epilogue: Callable[..., ArrayLike] | None = None,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> jax.Array:
    """`jax.lax.ragged_dot` on jax_cutlass's kernels. The other arguments are `matmul`'s.

    Args:
        lhs: The rows, of shape (m, k), sorted by group.
        rhs: Each group's weights, of shape (groups, k, n).
        group_sizes: How many rows each group has. A negative size counts as zero, and groups stop
            at the last row. The product is zero in rows that no group has.
        group_offset: With it, `rhs` holds only the groups of `group_sizes` from this one on, and
            the product is zero in the rows of all others.
    """
    if has_quantized(lhs, rhs):
        raise TypeError("ragged_dot takes no QuantizedArray; pass its dequantize()")
    options = (precision, preferred_element_type, False, implementation)
    call = RaggedCall.checked(None, *options, out_sharding=out_sharding, **jax_keywords)
    call = dataclasses.replace(call, group_sizes=group_sizes, group_offset=group_offset)
    return _product(lhs, rhs, call, epilogue)


def semiring_matmul(
    a: ArrayLike,
    b: ArrayLike | tuple[ArrayLike, ArrayLike],
    *,
    multiply: Callable[[jax.Array, jax.Array], ArrayLike],
    reduce: Literal["sum", "min", "max"],
    epilogue: Callable[..., ArrayLike] | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The sum, minimum or maximum over k of `multiply(a[..., i, k], b[..., k, j])`.

    Args:
        a, b: As for `matmul`. Their dtypes reach `multiply` unchanged.
        multiply: An elementwise JAX function of two scalars. It may close over further scalars.
        reduce: The result has the dtype that `jax.numpy`'s function of this name gives.
        epilogue, implementation: As for `matmul`. Derivatives always run in XLA.
    """
    if has_quantized(a, b):
        raise TypeError("semiring_matmul takes no QuantizedArray; pass its dequantize()")
    call = SemiringCall.checked(None, None, None, False, implementation)
    return _product(a, b, call.with_semiring(multiply, reduce), epilogue)


def _product(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> jax.Array:
    if epilogue is None and isinstance(rhs, tuple) and all(hasattr(x, "ndim") for x in rhs):
        raise TypeError("a pair of weights needs an epilogue that combines the two accumulators")
    # JAX differentiates even an inlined jit apart, which would hide a scaled sum from the product.
    hides = any(is_scaled_sum(compat.tangent(x)) for x in (lhs, rhs))
    plain = _plain if hides or isinstance(call, RaggedCall | SemiringCall) else _jitted_plain
    fused = with_quantized if has_quantized(lhs, rhs) else with_epilogue
    result: jax.Array = (
        plain(lhs, rhs, call) if epilogue is None else fused(lhs, rhs, call, epilogue)
    )
    return result


def _plain(lhs: Any, rhs: Any, call: Call) -> jax.Array:
    if has_quantized(lhs, rhs):
        return cast(jax.Array, with_quantized(lhs, rhs, call, None))
    resolved = call.resolve(lhs, [rhs])
    if isinstance(resolved, Handoff):
        call.announce(resolved)
        with marked(resolved):
            return call.in_jax()(lhs, rhs)
    operands, product = resolved
    of_bytes = operands[0].dtype.name in BYTE_TYPES and not product.semiring
    is_stored = product.dtype.name in (*PLAIN_TYPES, "int32")  # By the kernels for bytes.
    if of_bytes and not is_stored:
        wide = np.dtype(sum_dtype(operands[0].dtype.name))
        sums = dataclasses.replace(product, preferred_dtype=wide, dtype=wide)
        return multiply(sums, *operands).astype(product.dtype)
    return multiply(product, *operands)


# jit's cache spares eager calls the tracing, and its key holds every setting of JAX's that matters
# here. Inlined, it hides no transpose from the lowering.
_jitted_plain = jax.jit(_plain, static_argnums=2, inline=compat.INLINE_WHILE_TRACING)
