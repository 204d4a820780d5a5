"""Lowers a product that one device runs whole."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cutlass._src.lowering.custom_call import Array, custom_call
from jax_cutlass._src.lowering.epilogue import Epilogue, weight_count
from jax_cutlass._src.lowering.mapped import for_each_member
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.routing import KernelRoute, XlaRoute, route
from jax_cutlass._src.lowering.setting import Setting
from jax_cutlass._src.lowering.stored import stored_value
from jax_cutlass._src.lowering.xla import around_kernel, emit, fall_back
from jax_cutlass._src.model.contraction import Labels
from jax_cutlass._src.model.packing import Quantization
from jax_cutlass._src.model.problem import TMA_BYTES, Repacking
from jax_cutlass._src.quantized.codes import spread


def lower_on_one_device(
    ctx: mlir.LoweringRuleContext, *values: Any, product: Product, epilogue: Epilogue | None
) -> Sequence[Any]:
    setting = Setting.of(ctx)
    orders, sources = zip(*map(stored_value, values), strict=True)
    chosen = route(product, epilogue, ctx.avals_in, orders, setting)
    if isinstance(chosen, XlaRoute):
        return fall_back(ctx, values, product, epilogue, chosen)

    types: Sequence[Any] = ctx.avals_in
    if product.expands(types[0].dtype):
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in types]
        return emit(ctx, functools.partial(_with_expanded, product, epilogue), values, plain)
    if product.ragged and product.ragged.mapped:
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in types]
        return emit(
            ctx, lambda *xs: [for_each_member(_member, product, xs, in_turn=True)], values, plain
        )
    arrays = list(map(Array, sources, (x.dtype for x in types)))
    given, extras = product.apart_from_extras(arrays, weight_count(epilogue))
    if product.quantization:
        columns, start = chosen.arrangement.problem.n, len(given)
        pairs = zip(values[start:], types[start:], strict=True)
        extras = [_scales(ctx, product.quantization, columns, *pair) for pair in pairs]
    if product.semiring:
        extras = [extras[number] for number in product.semiring.scalars]
    layout = _layout(product.contraction.out, chosen.arrangement.memory.out)

    def kernel(arrays: Sequence[Any], avals: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        inputs = _matrices(ctx, product, chosen, values, given)
        numbers = epilogue.partition.arrays if epilogue else []
        for number, array, aval in zip(numbers, arrays, avals, strict=True):
            # What was captured stays as it lies, and what XLA has computed lies plainly.
            inputs.append(
                given[number + 1] if number + 1 < len(given) else Array(array, aval.dtype)
            )
        return custom_call(ctx, setting.platform, chosen, layout, [*inputs, *extras], results)

    return around_kernel(ctx, values[: len(given)], epilogue, kernel)


# A device's product. It exists only while a program is lowered, and so has no other rules.
local_p = Primitive("jax_cutlass_local_product")
local_p.multiple_results = True
mlir.register_lowering(local_p, lower_on_one_device, cacheable=False)


@local_p.def_abstract_eval
def _local_avals(*operands: Any, product: Product, epilogue: Epilogue | None) -> Any:
    if epilogue:
        return [var.aval for var in epilogue.jaxpr.outvars]
    return [ShapedArray(product.result_shape([x.shape for x in operands]), product.dtype)]


def _member(product: Product, *operands: jax.Array) -> Any:
    return local_p.bind(*operands, product=product, epilogue=None)[0]


def _with_expanded(product: Product, epilogue: Epilogue | None, *operands: jax.Array) -> Any:
    (lhs, codes, *captured), extras = product.apart_from_extras(operands, 1)
    weights = product.expanded(1, codes, *extras)
    return local_p.bind(lhs, weights, *captured, product=product.dense, epilogue=epilogue)


def _matrices(
    ctx: mlir.LoweringRuleContext,
    product: Product,
    chosen: KernelRoute,
    values: Sequence[Any],
    given: Sequence[Array],
) -> list[Array]:
    """In the kernel's order. XLA copies those for which the call names another layout."""
    labels, memory = product.contraction, chosen.arrangement.memory
    layouts = _layout(labels.lhs, memory.lhs), _layout(labels.rhs, memory.rhs)

    def matrix(i: int) -> Array:
        layout = layouts[min(i, 1)]
        if repacking := chosen.repackings[min(i, 1)]:
            return _repacked(ctx, values[i], given[i].dtype, layout, repacking)
        return Array(values[i], given[i].dtype, layout) if chosen.copies[i] else given[i]

    matrices = list(map(matrix, range(len(chosen.copies))))
    return matrices[::-1] if chosen.arrangement.problem.swapped else matrices


def _repacked(
    ctx: mlir.LoweringRuleContext, value: Any, dtype: Any, layout: tuple[int, ...], how: Repacking
) -> Array:
    def repack(array: jax.Array) -> list[jax.Array]:
        stored = lax.transpose(array, layout[::-1]).reshape(-1, how.line, how.inner)
        padding = [(0, 0, 0), (0, how.pitch - how.line, 0)]
        return [lax.pad(stored.mT.reshape(-1, how.line), np.zeros((), dtype), padding)]

    aval = ShapedArray(tuple(value.type.shape), dtype)
    return Array(emit(ctx, repack, [value], [aval])[0], dtype)


def _scales(
    ctx: mlir.LoweringRuleContext, quantization: Quantization, columns: int, value: Any, aval: Any
) -> Array:
    """The dequantising kernel needs an entry for each column, in lines that suit TMA."""

    def widen(array: jax.Array) -> list[jax.Array]:
        each = spread(array, (1, quantization.packing.block[1]), (array.shape[-2], columns))
        padding = -columns % (TMA_BYTES // array.dtype.itemsize)
        return [jnp.pad(each, [(0, 0)] * (array.ndim - 1) + [(0, padding)])]

    if quantization.values:
        (value,) = emit(ctx, widen, [value], [ShapedArray(aval.shape, aval.dtype)])
    return Array(value, aval.dtype)


def _layout(labels: Labels, memory: Labels) -> tuple[int, ...]:
    """Minor to major."""
    return tuple(labels.index(label) for label in reversed(memory))
