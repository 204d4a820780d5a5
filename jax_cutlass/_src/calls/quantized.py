"""A call with a `QuantizedArray`: which operands stay codes, and where their scales go.

If both do, scales that span K become a part of the epilogue. The kernel applies the others.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.calls.call import Call
from jax_cutlass._src.calls.epilogue import fuse, read_epilogue, weights_of, with_epilogue
from jax_cutlass._src.lowering.handoff import Handoff, marked
from jax_cutlass._src.lowering.product import Product, allows_tf32
from jax_cutlass._src.model.contraction import Labels
from jax_cutlass._src.model.function import NARROW_TYPES
from jax_cutlass._src.model.packing import FP8_TYPES, WHOLE, Quantization
from jax_cutlass._src.model.problem import GENERAL_TYPES, sum_dtype
from jax_cutlass._src.primitives.fused import Finish
from jax_cutlass._src.primitives.plain import multiply
from jax_cutlass._src.quantized.array import QuantizedArray, dequantized, parts_of, unpacked_codes
from jax_cutlass._src.quantized.codes import spread

_STAGE = 128  # The least depth of a kernel's stage, and the width of an fp8 kernel's tile.
_MAX_INTEGER_DEPTH = 2**17 - 1  # One more product of -128 and -128 would overflow int32.


@dataclasses.dataclass(frozen=True)
class _OfValues(Call):
    def as_traced(self) -> Callable[[Any, Any], jax.Array]:
        return lambda lhs, rhs: self.in_jax()(_values(lhs), _values(rhs))


def has_quantized(lhs: Any, rhs: Any) -> bool:
    weights = rhs if isinstance(rhs, tuple | list) else (rhs,)
    return any(isinstance(operand, QuantizedArray) for operand in (lhs, *weights))


def with_quantized(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any] | None) -> Any:
    weights = weights_of(rhs)
    if not has_quantized(None, weights):
        return with_epilogue(_values(lhs), rhs, call, epilogue or _unchanged)
    call = _OfValues(**vars(call))
    finish, wide, dtype = read_epilogue(lhs, weights, call, epilogue or _unchanged)
    if len(weights) == 2 and not _lie_alike(*weights):
        second = with_quantized(lhs, weights[1], wide, _unchanged)
        first = dataclasses.replace(call, preferred_element_type=dtype)
        return with_quantized(lhs, weights[0], first, lambda own: finish(own, second)[0])

    both = _multiplies_codes(lhs, weights[0], call)
    lhs, plain = lhs if both else _values(lhs), epilogue is None and not both
    resolved = _resolve(lhs, weights, call if plain else wide)
    if isinstance(resolved, Handoff):
        call.announce(resolved)
        lhs, *others = (_values(x, jnp.float32 if both else None) for x in (lhs, *weights))
        if both and isinstance(wide.read(lhs, others[0])[1], tuple):
            wide = dataclasses.replace(wide, precision=lax.Precision.HIGHEST)  # Not TF32.
        with marked(resolved):
            results = [(call if plain else wide).in_jax()(lhs, weight) for weight in others]
        return results[0] if plain else finish(*results)[0]

    if both:
        matrices, product, finish = _of_codes(lhs, weights, *resolved, finish)
    else:
        matrices, product = _weight_only(weights, *resolved)
    if plain:
        return multiply(product, *matrices)
    return fuse(finish, matrices, product, [matrices[0].dtype] * 2, dtype)


def _unchanged(accumulator: jax.Array) -> jax.Array:
    return accumulator


def _values(operand: Any, dtype: Any = None) -> Any:
    if isinstance(operand, QuantizedArray):
        return dequantized(operand, jnp.dtype(dtype or operand.dtype))
    return operand


def _lie_alike(first: Any, second: Any) -> bool:
    """Whether one kernel can read both. Activation orders may differ, and only the device knows."""
    if not isinstance(first, QuantizedArray) or not isinstance(second, QuantizedArray):
        return False
    (form, *leaves), (other_form, *others) = parts_of(first), parts_of(second)
    dtypes = [[getattr(leaf, "dtype", None) for leaf in own] for own in (leaves, others)]
    return form == other_form and str(dtypes[0]) == str(dtypes[1]) and leaves[-1] is None


def _multiplies_codes(lhs: Any, rhs: Any, call: Call) -> bool:
    """If not, a quantised left operand is dequantised first."""
    if not isinstance(lhs, QuantizedArray) or not isinstance(rhs, QuantizedArray):
        return False
    left, right = parts_of(lhs), parts_of(rhs)
    codes = left.form.packing.codes
    sums_rows = call.dimension_numbers is None or np.ravel(
        call.dimension_numbers[0][0]
    ).tolist() == [lhs.ndim - 1]
    if codes != right.form.packing.codes or not sums_rows:
        return False
    if any(x is not None for side in (left, right) for x in (side.zero_points, side.order)):
        return False
    (*_, left_blocks), (*_, down, across) = left.scales.shape, right.scales.shape
    if codes not in FP8_TYPES:
        return codes == "int8" and left_blocks == down == 1 and lhs.shape[-1] <= _MAX_INTEGER_DEPTH
    depth, width = rhs.block_shape
    in_tiles = depth % _STAGE == 0 and (across == 1 or width % _STAGE == 0)
    in_stages = (left_blocks == 1 or lhs.block_shape[1] % _STAGE == 0) and (down == 1 or in_tiles)
    return in_stages and allows_tf32(call.read(lhs, rhs)[1])


def _resolve(
    lhs: Any, weights: Sequence[Any], call: Call
) -> Handoff | tuple[list[jax.Array], Product]:
    """The arrays are the left operand or its codes, the weights' codes, and the weights' extras."""
    if call.implementation == "xla":
        return Handoff.ASKED
    every = list(map(parts_of, weights))
    extras = [x for own in every for x in (own.scales, own.zero_points) if x is not None]
    both = isinstance(lhs, QuantizedArray)
    stored = [unpacked_codes(lhs) if both else lhs, *(own.codes for own in every), *extras]
    resolved = call.resolve(lhs, weights, stored)
    if isinstance(resolved, Handoff):
        return resolved
    matrices, product = resolved
    labels, form = product.contraction, every[0].form
    if product.dtype.name in GENERAL_TYPES:
        return Handoff.QUANTIZED_RESULT
    if (
        labels.summed != labels.rhs[-2:-1]
        or labels.out[-1:] != labels.rhs[-1:]
        or labels.rhs[-1] in labels.lhs
    ):
        return Handoff.QUANTIZED_AXES
    depth = form.packing.block[0]
    if form.is_plain or not (depth in (32, 64) or depth % _STAGE == 0 or extras[0].shape[-2] == 1):
        return Handoff.QUANTIZED_BLOCK
    if not both and (form.dtype not in NARROW_TYPES or matrices[0].dtype != form.dtype):
        return Handoff.QUANTIZED_DTYPE
    if not isinstance(product.precision, tuple):
        return Handoff.ALGORITHM
    if every[0].order is not None and len(labels.rhs) > 2:
        return Handoff.QUANTIZED_ORDER
    return resolved


def _weight_only(
    weights: Sequence[QuantizedArray], matrices: list[jax.Array], product: Product
) -> tuple[list[jax.Array], Product]:
    form, _, scales, zero_points, order = parts_of(weights[0])
    labels, k = product.contraction, product.contraction.rhs[-2]
    lhs = jnp.moveaxis(matrices[0], labels.lhs.index(k), -1)
    if order is not None:
        lhs = compat.sharded_like_first(_reordered)(lhs, order)
    labels = dataclasses.replace(labels, lhs=(*(x for x in labels.lhs if x != k), k))
    quantization = Quantization(
        form.packing,
        -lhs.shape[-1] % form.packing.run,
        form.dtype,
        scales.dtype.name,
        zero_points is not None,
    )
    return [lhs, *matrices[1:]], dataclasses.replace(
        product, contraction=labels, quantization=quantization
    )


def _reordered(activations: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take(activations, order.ravel(), -1, unique_indices=True)


def _of_codes(
    lhs: QuantizedArray,
    weights: Sequence[QuantizedArray],
    matrices: list[jax.Array],
    product: Product,
    finish: Finish,
) -> tuple[list[jax.Array], Product, Finish]:
    count, labels, packing = len(weights), product.contraction, parts_of(weights[0]).form.packing
    codes = matrices[: 1 + count]
    of_weights = [scales.astype(jnp.float32) for scales in matrices[1 + count :]]
    of_lhs = _for_each(parts_of(lhs).scales.astype(jnp.float32), -2, lhs)
    of_lhs = of_lhs.reshape(*codes[0].shape[:-1], of_lhs.shape[-1])
    *batch, down, across = of_weights[0].shape

    late_lhs = down == of_lhs.shape[-1] == 1
    late_weights = late_lhs or (across > 1 and packing.block[1] % _STAGE != 0)
    quantization = Quantization(
        packing._replace(block=(WHOLE, WHOLE)) if late_weights else packing,
        -lhs.shape[-1] % packing.run,
    )
    extras = []
    if not late_lhs:
        depth = WHOLE if of_lhs.shape[-1] == 1 else lhs.block_shape[1]
        quantization = quantization._replace(scales="float32", lhs_block=depth)
        ones = jnp.ones((*batch, 1, 1), jnp.float32)
        extras = [of_lhs, *([ones] * count if late_weights else of_weights)]

    def scaled(sums: jax.Array, weight: QuantizedArray, scales: jax.Array) -> jax.Array:
        sums = sums.astype(jnp.float32)
        if late_lhs:
            sums *= _along(of_lhs, labels.lhs, labels.out)
        if late_weights:
            each = scales if across == 1 else _for_each(scales, -1, weight)
            sums *= _along(each, labels.rhs, labels.out)
        return sums

    dtype = jnp.dtype(sum_dtype(packing.codes))
    product = dataclasses.replace(
        product, preferred_dtype=dtype, dtype=dtype, quantization=quantization
    )
    return [*codes, *extras], product, lambda *sums: finish(*map(scaled, sums, weights, of_weights))


def _for_each(scales: jax.Array, axis: int, array: QuantizedArray) -> jax.Array:
    """With an entry for each of the array's rows (-2) or columns (-1)."""
    block, shape = [1, 1], list(scales.shape)
    block[axis], shape[axis] = array.block_shape[axis], array.shape[axis]
    spreading = functools.partial(spread, block=(block[0], block[1]), shape=tuple(shape))
    return scales if block[axis] == 1 else compat.sharded_like_first(spreading)(scales)


def _along(scales: jax.Array, own: Labels, out: Labels) -> jax.Array:
    """Scales that span K, ready to broadcast against the result."""
    kept = [label for label in own if label in out]
    flat = lax.squeeze(scales, [axis for axis, label in enumerate(own) if label not in out])
    ordered = lax.transpose(flat, [kept.index(label) for label in out if label in kept])
    return lax.expand_dims(ordered, [axis for axis, label in enumerate(out) if label not in kept])
