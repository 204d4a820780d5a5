"""`matmul`, `dot_general`, `ragged_dot` and `semiring_matmul`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, cast

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import Call, Implementation
from jax_cutlass._src.frontend.epilogue import with_epilogue
from jax_cutlass._src.frontend.interception import handed_over, intercepted_dot, is_intercepted
from jax_cutlass._src.frontend.quantized import has_quantized, with_quantized
from jax_cutlass._src.frontend.ragged import RaggedCall
from jax_cutlass._src.frontend.semiring import SemiringCall
from jax_cutlass._src.ir.contraction import DimensionNumbers
from jax_cutlass._src.ir.dtypes import BYTE_TYPES, PLAIN_TYPES, accumulator_dtype
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.quantized.array import QuantizedArray

Operand = ArrayLike | QuantizedArray
Weights = Operand | tuple[Operand, Operand]
if TYPE_CHECKING:  # Python has defaults for type variables only from 3.13 on.
    from typing_extensions import TypeVar

    Result = TypeVar("Result", default=jax.Array)  # It is whatever an epilogue returns.
else:
    Result = Any


def matmul(
    a: Operand,
    b: Weights,
    *,
    epilogue: Callable[..., Result] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> Result:
    """Returns `jax.numpy.matmul`, computed by jax_cutlass's kernels.

    Args:
        a, b, precision, preferred_element_type, out_sharding: As for `jax.numpy.matmul`. `a` and
            `b` may be `QuantizedArray`s.
        epilogue: A JAX function of the accumulator, which has the result's shape and at least 32
            bits. Its elementwise work and its reductions run in the kernel. It returns a pytree, in
            which arrays like the accumulator are cast once to the result's dtype. If `b` is a pair
            of arrays, it takes an accumulator for each.
        batch_invariant: Keep a row's bits independent of how many rows or batches come with it.
        implementation: None runs our kernel where that pays and XLA elsewhere, "xla" always runs
            JAX's own function, and "cuda" runs our kernel or raises ValueError with the reason.
        **jax_keywords: Keywords of newer JAX versions. Unless they are None, XLA runs the product.
    """
    options = (precision, preferred_element_type, batch_invariant, implementation)
    call = Call.checked(None, *options, out_sharding=out_sharding, **jax_keywords)
    return cast(Result, _product(a, b, call, epilogue))


def dot_general(
    lhs: Operand,
    rhs: Weights,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    epilogue: Callable[..., Result] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> Result:
    """Returns `jax.lax.dot_general`, computed by jax_cutlass's kernels.

    Other arguments are as in `matmul`.
    It fits the `dot_general=` of Flax layers and the `_dot_general=` of `jax.numpy.einsum`.
    """
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    numbers = ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))
    options = (precision, preferred_element_type, batch_invariant, implementation)
    call = Call.checked(numbers, *options, out_sharding=out_sharding, **jax_keywords)
    return cast(Result, _product(lhs, rhs, call, epilogue))


def ragged_dot(
    lhs: Operand,
    rhs: Weights,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    epilogue: Callable[..., Result] | None = None,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> Result:
    """Returns `jax.lax.ragged_dot`, computed by our kernels. Other arguments are as in `matmul`.

    Args:
        lhs: The rows, of shape (m, k), sorted by group.
        rhs: Each group's weights, of shape (groups, k, n). They may be a `QuantizedArray`.
        group_sizes: How many rows each group has. A negative size counts as zero, and groups stop
            at the last row. The product is zero in rows that no group has.
        group_offset: With it, `rhs` holds only the groups of `group_sizes` from this one on, and
            the product is zero in the rows of all others.
    """
    options = (precision, preferred_element_type, False, implementation)
    call = RaggedCall.checked(None, *options, out_sharding=out_sharding, **jax_keywords)
    call = dataclasses.replace(call, group_sizes=group_sizes, group_offset=group_offset)
    return cast(Result, _product(lhs, rhs, call, epilogue))


def semiring_matmul(
    a: ArrayLike,
    b: ArrayLike | tuple[ArrayLike, ArrayLike],
    *,
    multiply: Callable[[jax.Array, jax.Array], ArrayLike],
    reduce: Literal["sum", "min", "max"],
    epilogue: Callable[..., Result] | None = None,
    implementation: Implementation = None,
) -> Result:
    """Returns the sum, minimum or maximum over k of `multiply(a[..., i, k], b[..., k, j])`.

    Args:
        a, b: As for `matmul`. Their dtypes reach `multiply` unchanged.
        multiply: An elementwise JAX function of two scalars. It may close over further scalars.
        reduce: The result has the dtype that `jax.numpy`'s function of this name gives.
        epilogue, implementation: As for `matmul`. XLA takes a derivative that has no kernel.
    """
    if has_quantized(a, b):
        raise TypeError("semiring_matmul takes no QuantizedArray; pass its dequantize()")
    call = SemiringCall.checked(None, None, None, False, implementation)
    return cast(Result, _product(a, b, call.with_semiring(multiply, reduce), epilogue))


def _product(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> Any:
    if epilogue is None and isinstance(rhs, tuple) and all(hasattr(x, "ndim") for x in rhs):
        raise TypeError("a pair of weights needs an epilogue that combines the two accumulators")
    if is_intercepted(call.stands_for):
        call = handed_over(call)
        if not isinstance(call, RaggedCall):  # Its fallback calls the replacement just once.
            return intercepted_dot(lhs, rhs, call, epilogue)
    if epilogue is not None:
        fused = with_quantized if has_quantized(lhs, rhs) else with_epilogue
        return fused(lhs, rhs, call, epilogue)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((lhs, rhs)))
    plain = _plain if is_traced or isinstance(call, RaggedCall | SemiringCall) else _jitted_plain
    return plain(lhs, rhs, call)


def _plain(lhs: Any, rhs: Any, call: Call) -> jax.Array:
    if has_quantized(lhs, rhs):
        return cast(jax.Array, with_quantized(lhs, rhs, call, None))
    gemm = call.resolve(lhs, [rhs])
    if isinstance(gemm, str):
        return call.fall_back(gemm, lhs, [rhs])[0]
    # The kernels for bytes store only these types.
    is_stored = gemm.dtype.name in (*PLAIN_TYPES, "int32")
    if gemm.lhs.dtype in BYTE_TYPES and not (gemm.semiring or is_stored):
        wide = np.dtype(accumulator_dtype(gemm.lhs.dtype))
        return multiply(dataclasses.replace(gemm, preferred_dtype=wide, dtype=wide)).astype(
            gemm.dtype
        )
    return multiply(gemm)


# jit's cache spares eager calls the tracing, and its key holds every setting of JAX's that matters
# here. Traced calls avoid it, since it would hide where their operands come from.
_jitted_plain = jax.jit(_plain, static_argnums=2, inline=compat.INLINE_WHILE_TRACING)

QuantizedArray._matmul = matmul
