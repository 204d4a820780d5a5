"""A call with a `QuantizedArray`: which operands stay codes, and where their scales go.

If both do, scales that span K become a part of the epilogue. The kernel applies the others.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import ASKED, OTHER_ALGORITHM, Call
from jax_cutlass._src.frontend.epilogue import read_epilogue, run_fused, weights_of, with_epilogue
from jax_cutlass._src.frontend.quantized_layer import (
    GENERAL_RESULT,
    Layer,
    as_layer,
    packed_operand,
    swapped,
)
from jax_cutlass._src.frontend.ragged import RaggedCall
from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.dtypes import FP8_TYPES, GENERAL_TYPES, accumulator_dtype
from jax_cutlass._src.ir.gemm import Gemm, Operand, Quantization, allows_tf32
from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.primitives.gemm import multiply
from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    dequantized,
    form_of,
    parts_of,
    unpacked_codes,
)
from jax_cutlass._src.quantized.codes import spread
from jax_cutlass._src.quantized.moves import with_dtype
from jax_cutlass._src.quantized.view import PLAIN

_STAGE = 128  # A kernel's stage has at least this much of K, and an fp8 kernel's tile of N.
_MAX_INTEGER_K = 2**17 - 1  # One more product of -128 and -128 would overflow int32.


def has_quantized(lhs: Any, rhs: Any) -> bool:
    weights = rhs if isinstance(rhs, tuple | list) else (rhs,)
    return any(isinstance(operand, QuantizedArray) for operand in (lhs, *weights))


def with_quantized(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> Any:
    lhs, *weights = in_bfloat16([lhs, *weights_of(rhs)])
    if not has_quantized(None, weights):
        if epilogue is None and (layer := _with_weights_on_left(lhs, weights[0], call)):
            return layer.restore(multiply(layer.gemm))
        return with_epilogue(values_of(lhs), rhs, call, epilogue or _unchanged)
    finish, wide = read_epilogue(_like(lhs), [*map(_like, weights)], call, epilogue or _unchanged)
    dtype = finish.dtype
    if len(weights) == 2 and not _are_stored_alike(*weights):
        second = with_quantized(lhs, weights[1], wide, _unchanged)
        first = replace(call, preferred_element_type=dtype)
        return with_quantized(lhs, weights[0], first, lambda own: finish(own, second))

    both = _multiplies_codes(lhs, weights[0], call)
    lhs, plain = lhs if both else values_of(lhs), epilogue is None and not both
    gemm = _resolve(lhs, weights, call if plain else wide)
    found = gemm if isinstance(gemm, str) else _of_codes(gemm, finish) if both else as_layer(gemm)
    if isinstance(found, str):
        lhs, *others = (values_of(x, jnp.float32 if both else None) for x in (lhs, *weights))
        if both and isinstance(wide.read(lhs, others[0])[1], tuple):
            wide = replace(wide, precision=lax.Precision.HIGHEST)  # TF32 would round the values.
        results = (call if plain else wide).fall_back(found, lhs, others)
        return results[0] if plain else finish(*results)
    gemm, after = found
    if plain:
        return after(multiply(gemm))
    return run_fused(gemm, after if both else lambda *xs: finish(*map(after, xs)), dtype)


def in_bfloat16(operands: Sequence[Any]) -> list[Any]:
    """Returns them with quantised float16 standing for bfloat16, if that is what it meets.

    Checkpoints have float16 scales whatever the model's type, and promotion would give float32.
    """
    if not any(getattr(x, "dtype", None) == jnp.bfloat16 for x in operands):
        return list(operands)
    return [
        with_dtype(x, jnp.bfloat16)
        if isinstance(x, QuantizedArray) and x.dtype == jnp.float16
        else x
        for x in operands
    ]


def _like(operand: Any) -> Any:
    """Returns the type of the values, from which JAX's own functions work out a product's."""
    if not isinstance(operand, QuantizedArray):
        return operand
    return jax.eval_shape(values_of, operand)


def _with_weights_on_left(lhs: QuantizedArray, rhs: Any, call: Call) -> Layer | None:
    """Returns the layer, unless `lhs` is the smaller operand, and so cheaper to dequantise."""
    if not isinstance(size := np.size(rhs), int) or lhs.size <= size:
        return None
    gemm = _resolve(lhs, [rhs], call)
    layer = gemm if isinstance(gemm, str) else as_layer(swapped(gemm))
    return None if isinstance(layer, str) else layer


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
    if codes != right.form.packing.codes or not is_k_last or isinstance(call, RaggedCall):
        return False
    if any(x is not None for side in (left, right) for x in side[3:]):
        return False
    if left.form.view != PLAIN or right.form.view != PLAIN:
        return False
    (*_, left_blocks), (*_, down, across) = left.scales.shape, right.scales.shape
    if codes not in FP8_TYPES:
        return codes == "int8" and left_blocks == down == 1 and lhs.shape[-1] <= _MAX_INTEGER_K
    block_k, block_n = rhs.block_shape
    in_tiles = block_k % _STAGE == 0 and (across == 1 or block_n % _STAGE == 0)
    in_stages = (left_blocks == 1 or lhs.block_shape[1] % _STAGE == 0) and (down == 1 or in_tiles)
    return in_stages and allows_tf32(call.read(_like(lhs), _like(rhs))[1])


def _resolve(lhs: Any, weights: Sequence[Any], call: Call) -> Gemm | str:
    """Returns the product with a `QuantizedArray` as an operand's data, or why XLA must run it."""
    if call.implementation == "xla":
        return ASKED
    given = [x if isinstance(x, QuantizedArray) else jnp.asarray(x) for x in (lhs, *weights)]
    views = (form_of(x).view for x in given if isinstance(x, QuantizedArray))
    if call.dimension_numbers is None and any(view.is_split for view in views):
        return "the last two axes of a quantised operand are not those of its packed matrices"
    return call.resolve(_like(lhs), [*map(_like, weights)], [Operand(x, ()) for x in given])


def _of_codes(gemm: Gemm, finish: Callable[..., Any]) -> tuple[Gemm, Callable[..., Any]] | str:
    """Returns the product of two operands' codes, and an epilogue with the scales that span K."""
    lhs, weights, labels = gemm.lhs.data, [x.data for x in gemm.rhs], gemm.contraction
    if gemm.dtype.name in GENERAL_TYPES:
        return GENERAL_RESULT
    is_layer = labels.contracting == labels.rhs[-2:-1] and labels.out[-1:] == labels.rhs[-1:]
    if not is_layer or labels.rhs[-1] in labels.lhs or form_of(weights[0]).is_plain:
        return "kernels multiply two operands' codes only over whole blocks of the weights' rows"
    if gemm.algorithm:
        return OTHER_ALGORITHM
    gemm = replace(
        gemm,
        lhs=Operand(unpacked_codes(lhs), labels.lhs, _for_each(parts_of(lhs).scales, -2, lhs)),
        rhs=tuple(packed_operand(x, labels.rhs) for x in weights),
    )
    assert gemm.quantization is not None
    packing, padding, _ = gemm.quantization
    of_lhs, *of_weights = (jnp.asarray(x.scales, jnp.float32) for x in (gemm.lhs, *gemm.rhs))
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
