"""A call with a `QuantizedArray`: which operands stay codes, and where their scales go.

If both do, scales that span K become a part of the epilogue. The kernel applies the others.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import ASKED, OTHER_ALGORITHM, Call
from jax_cutlass._src.frontend.epilogue import read_epilogue, run_fused, weights_of, with_epilogue
from jax_cutlass._src.ir.contraction import Labels, without
from jax_cutlass._src.ir.dtypes import FP8_TYPES, GENERAL_TYPES, NARROW_TYPES, accumulator_dtype
from jax_cutlass._src.ir.gemm import Gemm, Operand, Quantization, allows_tf32
from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.quantized.array import QuantizedArray, dequantized, parts_of, unpacked_codes
from jax_cutlass._src.quantized.codes import spread

_STAGE = 128  # A kernel's stage has at least this much of K, and an fp8 kernel's tile of N.
_MAX_INTEGER_K = 2**17 - 1  # One more product of -128 and -128 would overflow int32.


@dataclass(frozen=True)
class _OfValues(Call):
    def as_traced(self, lhs: Any, rhs: Any) -> jax.Array:
        return self.in_jax(values_of(lhs), values_of(rhs))


def has_quantized(lhs: Any, rhs: Any) -> bool:
    weights = rhs if isinstance(rhs, tuple | list) else (rhs,)
    return any(isinstance(operand, QuantizedArray) for operand in (lhs, *weights))


def with_quantized(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> Any:
    weights = weights_of(rhs)
    if not has_quantized(None, weights):
        return with_epilogue(values_of(lhs), rhs, call, epilogue or _unchanged)
    call = _OfValues(**vars(call))
    finish, wide = read_epilogue(lhs, weights, call, epilogue or _unchanged)
    dtype = finish.dtype
    if len(weights) == 2 and not _are_stored_alike(*weights):
        second = with_quantized(lhs, weights[1], wide, _unchanged)
        first = replace(call, preferred_element_type=dtype)
        return with_quantized(lhs, weights[0], first, lambda own: finish(own, second))

    both = _multiplies_codes(lhs, weights[0], call)
    lhs, plain = lhs if both else values_of(lhs), epilogue is None and not both
    gemm = _resolve(lhs, weights, call if plain else wide)
    if isinstance(gemm, str):
        lhs, *others = (values_of(x, jnp.float32 if both else None) for x in (lhs, *weights))
        if both and isinstance(wide.read(lhs, others[0])[1], tuple):
            wide = replace(wide, precision=lax.Precision.HIGHEST)  # TF32 would round the values.
        results = (call if plain else wide).fall_back(gemm, lhs, others)
        return results[0] if plain else finish(*results)
    if both:
        return run_fused(*_of_codes(gemm, lhs, weights, finish), dtype)
    gemm = _weight_only(gemm, weights[0])
    return multiply(gemm) if plain else run_fused(gemm, finish, dtype)


def _unchanged(accumulator: jax.Array) -> jax.Array:
    return accumulator


def values_of(operand: Any, dtype: Any = None) -> Any:
    if isinstance(operand, QuantizedArray):
        return dequantized(operand, jnp.dtype(dtype or operand.dtype))
    return operand


def _are_stored_alike(first: Any, second: Any) -> bool:
    """Returns whether one kernel can read both. Activation orders are unknown while tracing."""
    if not isinstance(first, QuantizedArray) or not isinstance(second, QuantizedArray):
        return False
    (form, *leaves), (other_form, *others) = parts_of(first), parts_of(second)
    dtypes = [[getattr(leaf, "dtype", None) for leaf in own] for own in (leaves, others)]
    return form == other_form and str(dtypes[0]) == str(dtypes[1]) and parts_of(first).order is None


def _multiplies_codes(lhs: Any, rhs: Any, call: Call) -> bool:
    """Returns whether a kernel multiplies the codes. If not, the left operand is dequantised."""
    if not isinstance(lhs, QuantizedArray) or not isinstance(rhs, QuantizedArray):
        return False
    left, right = parts_of(lhs), parts_of(rhs)
    codes = left.form.packing.codes
    numbers = call.dimension_numbers
    is_k_last = numbers is None or np.ravel(numbers[0][0]).tolist() == [lhs.ndim - 1]
    if codes != right.form.packing.codes or not is_k_last:
        return False
    if any(x is not None for side in (left, right) for x in (side.zero_points, side.order)):
        return False
    (*_, left_blocks), (*_, down, across) = left.scales.shape, right.scales.shape
    if codes not in FP8_TYPES:
        return codes == "int8" and left_blocks == down == 1 and lhs.shape[-1] <= _MAX_INTEGER_K
    block_k, block_n = rhs.block_shape
    in_tiles = block_k % _STAGE == 0 and (across == 1 or block_n % _STAGE == 0)
    in_stages = (left_blocks == 1 or lhs.block_shape[1] % _STAGE == 0) and (down == 1 or in_tiles)
    return in_stages and allows_tf32(call.read(lhs, rhs)[1])


def _resolve(lhs: Any, weights: Sequence[Any], call: Call) -> Gemm | str:
    """Returns the product of the stored arrays, or why XLA must run it."""
    if call.implementation == "xla":
        return ASKED
    (form, _, scales, _, order, _), both = parts_of(weights[0]), isinstance(lhs, QuantizedArray)
    left = Operand(lhs, ())
    if both:
        left = Operand(unpacked_codes(lhs), (), _for_each(parts_of(lhs).scales, -2, lhs))
    quantization = Quantization(form.packing, -weights[0].shape[-2] % form.packing.run, form.dtype)
    right = (
        Operand(x.codes, (), x.scales, x.zero_points, x.tensor_scale, quantization)
        for x in map(parts_of, weights)
    )
    gemm = call.resolve(lhs, weights, jax.tree.map(jnp.asarray, [left, *right]))
    if isinstance(gemm, str):
        return gemm
    labels, block_k = gemm.contraction, form.packing.block[0]
    if gemm.dtype.name in GENERAL_TYPES:
        return "quantised products are made only in floats of 16 or 32 bits"
    is_layer = labels.contracting == labels.rhs[-2:-1] and labels.out[-1:] == labels.rhs[-1:]
    if not is_layer or labels.rhs[-1] in labels.lhs:
        return "kernels take quantised weights only on the right, contracted over their rows alone"
    if form.is_plain or not (block_k in (32, 64) or block_k % _STAGE == 0 or scales.shape[-2] == 1):
        return "a block of quantised weights must have 32, 64, a multiple of 128 or all rows"
    if not both and (form.dtype not in NARROW_TYPES or gemm.lhs.dtype != form.dtype):
        return "quantised weights must stand for the activations' dtype, bfloat16 or float16"
    if gemm.algorithm:
        return OTHER_ALGORITHM
    if order is not None and len(labels.rhs) > 2:
        return "stacked weights have an activation order (use vmap or scan over them)"
    return gemm


def _weight_only(gemm: Gemm, weights: QuantizedArray) -> Gemm:
    """Returns the product with K last in the activations, and in the order of the codes' rows."""
    labels, k = gemm.lhs.labels, gemm.rhs[0].labels[-2]
    lhs = jnp.moveaxis(gemm.lhs.data, labels.index(k), -1)
    if (order := parts_of(weights).order) is not None:
        lhs = compat.sharded_like_first(_reordered)(lhs, order)
    return replace(gemm, lhs=Operand(lhs, (*without(labels, (k,)), k)))


def _reordered(activations: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take(activations, order.ravel(), -1, unique_indices=True)


def _of_codes(
    gemm: Gemm, lhs: QuantizedArray, weights: Sequence[QuantizedArray], finish: Callable[..., Any]
) -> tuple[Gemm, Callable[..., Any]]:
    """Returns the product of two operands' codes, and an epilogue with the scales that span K."""
    assert gemm.quantization is not None
    (packing, padding, _), labels = gemm.quantization, gemm.contraction
    of_lhs, *of_weights = (x.scales.astype(jnp.float32) for x in (gemm.lhs, *gemm.rhs))
    *batch, down, across = of_weights[0].shape
    late_lhs = down == of_lhs.shape[-1] == 1
    late_weights = late_lhs or (across > 1 and packing.block[1] % _STAGE != 0)

    def scaled(accumulator: jax.Array, weight: QuantizedArray, scales: jax.Array) -> jax.Array:
        value = accumulator.astype(jnp.float32)
        if late_lhs:
            value *= _along(of_lhs, labels.lhs, labels.out)
        if late_weights:
            each = scales if across == 1 else _for_each(scales, -1, weight)
            value *= _along(each, labels.rhs, labels.out)
        return value

    left, early = Operand(gemm.lhs.data, labels.lhs), list[Any](of_weights)
    if not late_lhs:
        block = (1, WHOLE if of_lhs.shape[-1] == 1 else lhs.block_shape[1])
        left = replace(
            left, scales=of_lhs, quantization=Quantization(packing._replace(block=block), None)
        )
    if late_weights:
        packing = packing._replace(block=(WHOLE, WHOLE))
        early = [None if late_lhs else jnp.ones((*batch, 1, 1), jnp.float32)] * len(weights)
    pairs, quantization = zip(gemm.rhs, early, strict=True), Quantization(packing, padding)
    right = tuple(replace(x, scales=scales, quantization=quantization) for x, scales in pairs)
    dtype = jnp.dtype(accumulator_dtype(packing.codes))
    gemm = replace(gemm, lhs=left, rhs=right, dtype=dtype, preferred_dtype=dtype)
    return gemm, lambda *accumulators: finish(*map(scaled, accumulators, weights, of_weights))


def _for_each(scales: jax.Array, axis: int, array: QuantizedArray) -> jax.Array:
    """Returns scales with an entry for each of the array's rows (-2) or columns (-1)."""
    block, shape = [1, 1], list(scales.shape)
    block[axis], shape[axis] = array.block_shape[axis], array.shape[axis]
    spreading = functools.partial(spread, block=(block[0], block[1]), shape=tuple(shape))
    return scales if block[axis] == 1 else compat.sharded_like_first(spreading)(scales)


def _along(scales: jax.Array, own: Labels, out: Labels) -> jax.Array:
    """Returns scales that span K, ready to broadcast against the result."""
    kept = [label for label in own if label in out]
    flat = lax.squeeze(scales, [axis for axis, label in enumerate(own) if label not in out])
    ordered = lax.transpose(flat, [kept.index(label) for label in out if label in kept])
    return lax.expand_dims(ordered, [axis for axis, label in enumerate(out) if label not in kept])
