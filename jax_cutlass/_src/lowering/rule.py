"""The lowering rule: emits the custom call for a product's route."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.launch.handler import TARGET
from jax_cutlass._src.launch.launches import launches, workspace_floats
from jax_cutlass._src.launch.record import launch_record
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.lowering.fallback import announce_fallback
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.routing import EMPTY, KernelRoute, XlaRoute, route
from jax_cutlass._src.lowering.stored import stored_value
from jax_cutlass._src.model.contraction import Labels


def lower(ctx: mlir.LoweringRuleContext, *values: Any, product: Product) -> Sequence[Any]:
    platform = " and ".join(ctx.platforms or ctx.module_context.platforms)
    orders, sources = zip(*map(stored_value, values), strict=True)
    chosen = route(product, ctx.avals_in, orders, platform, partitioned=compat.is_partitioned(ctx))
    if isinstance(chosen, XlaRoute):
        if chosen is not EMPTY:
            announce_fallback(
                chosen.reason,
                kernel_required=product.kernel_required,
                batch_invariant=product.batch_invariant,
            )
        return list(mlir.lower_fun(product.reference, multiple_results=False)(ctx, *values))
    return _custom_call(platform, ctx, values, sources, product, chosen)


def _layout(labels: Labels, memory: Labels) -> tuple[int, ...]:
    """Minor to major."""
    return tuple(labels.index(label) for label in reversed(memory))


def _custom_call(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    sources: Sequence[Any],
    product: Product,
    chosen: KernelRoute,
) -> Sequence[Any]:
    labels, memory = product.contraction, chosen.arrangement.memory
    operands = [
        (value, _layout(own, needed))
        if name in chosen.arrangement.copied
        else (source, tuple(reversed(range(source.type.rank))))
        for name, value, source, own, needed in (
            ("lhs", values[0], sources[0], labels.lhs, memory.lhs),
            ("rhs", values[1], sources[1], labels.rhs, memory.rhs),
        )
    ]
    step = -1 if chosen.arrangement.swapped else 1
    inputs, operand_layouts = zip(*operands[::step], strict=True)
    pairs = zip(inputs, list[Any](ctx.avals_in)[::step], strict=True)
    input_avals = [ShapedArray(tuple(value.type.shape), aval.dtype) for value, aval in pairs]
    results = list(ctx.avals_out)
    result_layouts = [_layout(labels.out, memory.out)]
    if floats := workspace_floats(chosen.arrangement.problem, chosen.plan):
        results.append(ShapedArray((floats,), np.float32))
        result_layouts.append((0,))

    avals: list[Any] = input_avals + results
    record = launch_record(
        [aval.size * aval.dtype.itemsize for aval in avals],
        launches(chosen.arrangement.problem, chosen.plan),
        chosen.card.arch,
        BACKENDS[platform].compile,
    )
    call = jax.ffi.ffi_lowering(
        TARGET, operand_layouts=operand_layouts, result_layouts=result_layouts
    )
    outputs: Any = call(
        ctx.replace(avals_in=input_avals, avals_out=results), *inputs, record=record
    )
    return [outputs[0]]
