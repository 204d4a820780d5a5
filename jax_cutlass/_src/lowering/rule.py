"""The lowering rule of both primitives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.custom_call import Array, custom_call
from jax_cutlass._src.lowering.epilogue import Epilogue
from jax_cutlass._src.lowering.fallback import announce_fallback
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.routing import EMPTY, KernelRoute, XlaRoute, route
from jax_cutlass._src.lowering.stored import stored_value
from jax_cutlass._src.model.contraction import Labels
from jax_cutlass._src.model.problem import Repacking


def lower(
    ctx: mlir.LoweringRuleContext, *values: Any, product: Product, epilogue: Epilogue | None = None
) -> Sequence[Any]:
    """`values` are the left operand, one right operand for each accumulator, and the captured."""
    platform = " and ".join(ctx.platforms or ctx.module_context.platforms)
    orders, sources = zip(*map(stored_value, values), strict=True)
    partitioned = compat.is_partitioned(ctx)
    chosen = route(product, epilogue, ctx.avals_in, orders, platform, partitioned=partitioned)
    if isinstance(chosen, XlaRoute):
        if chosen is not EMPTY:
            announce_fallback(
                chosen.reason,
                kernel_required=product.kernel_required,
                batch_invariant=product.batch_invariant,
            )
        return _emit(ctx, functools.partial(_reference, product, epilogue, platform), values)

    avals: Sequence[Any] = ctx.avals_in
    given = [Array(source, aval.dtype) for source, aval in zip(sources, avals, strict=True)]
    matrices = _matrices(ctx, product, chosen, values, given)
    layout = _layout(product.contraction.out, chosen.arrangement.memory.out)
    call = functools.partial(custom_call, ctx, platform, chosen, layout)
    if epilogue is None:
        return call(matrices, ctx.avals_out)

    graph, part = epilogue.graph, epilogue.partition

    def in_xla(known: Mapping[int, Any], wanted: Sequence[int]) -> list[Any]:
        inner = ctx.replace(
            avals_in=[graph.avals[value] for value in known],
            avals_out=[graph.avals[value] for value in wanted],
        )

        def evaluate(*arrays: Any) -> list[Any]:
            return graph.evaluate(dict(zip(known, arrays, strict=True)), wanted)

        return _emit(inner, evaluate, list(known.values())) if wanted else []

    # The graph numbers its inputs as the operands are numbered, without the left one.
    captured = {value: values[value + 1] for value in range(epilogue.accumulators, len(values) - 1)}
    arrays = {value: given[value + 1] for value in captured}
    hoisted = [value for value in part.arrays if value not in captured]
    for value, computed in zip(hoisted, in_xla(captured, hoisted), strict=True):
        arrays[value] = Array(computed, graph.avals[value].dtype)
    inputs = [*matrices, *(arrays[value] for value in part.arrays)]
    results = call(inputs, [graph.avals[value] for value in part.results])
    return in_xla(captured | dict(zip(part.results, results, strict=True)), graph.outputs)


def _emit(
    ctx: mlir.LoweringRuleContext, fn: Callable[..., Any], values: Sequence[Any]
) -> list[Any]:
    return list(mlir.lower_fun(fn, multiple_results=True)(ctx, *values))


def _reference(
    product: Product, epilogue: Epilogue | None, platform: str, lhs: Any, *rest: Any
) -> list[Any]:
    count = epilogue.accumulators if epilogue else 1
    matrices = [lhs, *rest[:count]]
    if "cpu" in platform and product.preferred_dtype == np.float32:
        # There XLA has bfloat16 products with float32 sums only in some layouts.
        matrices = [matrix.astype(np.float32) for matrix in matrices]
    accumulators = [product.reference(matrices[0], rhs) for rhs in matrices[1:]]
    return epilogue(*accumulators, *rest[count:]) if epilogue else accumulators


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
    return matrices[::-1] if chosen.arrangement.swapped else matrices


def _repacked(
    ctx: mlir.LoweringRuleContext, value: Any, dtype: Any, layout: tuple[int, ...], how: Repacking
) -> Array:
    def repack(array: jax.Array) -> list[jax.Array]:
        stored = lax.transpose(array, layout[::-1]).reshape(-1, how.line, how.inner)
        padding = [(0, 0, 0), (0, how.pitch - how.line, 0)]
        return [lax.pad(stored.mT.reshape(-1, how.line), np.zeros((), dtype), padding)]

    aval = ShapedArray(tuple(value.type.shape), dtype)
    packed = ShapedArray((aval.size // how.line, how.pitch), dtype)
    return Array(_emit(ctx.replace(avals_in=[aval], avals_out=[packed]), repack, [value])[0], dtype)


def _layout(labels: Labels, memory: Labels) -> tuple[int, ...]:
    """Minor to major."""
    return tuple(labels.index(label) for label in reversed(memory))
