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
from jax_cutlass._src.lowering.routing import EMPTY, KernelRoute, Stored, XlaRoute, route
from jax_cutlass._src.model.contraction import Labels


def lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, product: Product
) -> Sequence[Any]:
    """`platform` is None in the rule for all platforms that have none of their own."""
    platform = platform or ", ".join(ctx.platforms or ctx.module_context.platforms)
    lhs, rhs = map(_stored, ctx.avals_in, values)
    chosen = route(product, lhs, rhs, platform, partitioned=compat.is_partitioned(ctx))
    if isinstance(chosen, XlaRoute):
        if chosen is not EMPTY:
            announce_fallback(
                chosen.reason,
                kernel_required=product.kernel_required,
                batch_invariant=product.batch_invariant,
            )
        return list(mlir.lower_fun(product.reference, multiple_results=False)(ctx, *values))
    return _custom_call(platform, ctx, values, product, chosen)


def _stored(aval: Any, value: Any) -> Stored:
    """The result of a transpose lies in its source's order, as long as nothing asks otherwise."""
    axes = tuple(range(aval.ndim))
    while transpose := compat.producing_transpose(value):
        value, permutation = transpose
        axes = tuple(axes[permutation.index(axis)] for axis in range(aval.ndim))
    return Stored(aval, axes)


def _layout(labels: Labels, memory: Labels) -> tuple[int, ...]:
    """Minor to major."""
    return tuple(labels.index(label) for label in reversed(memory))


def _custom_call(
    platform: str,
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    product: Product,
    chosen: KernelRoute,
) -> Sequence[Any]:
    labels, memory = product.contraction, chosen.arrangement.memory
    step = -1 if chosen.arrangement.swapped else 1
    operands = list(ctx.avals_in)[::step]
    operand_layouts = [_layout(labels.lhs, memory.lhs), _layout(labels.rhs, memory.rhs)][::step]
    results = list(ctx.avals_out)
    result_layouts = [_layout(labels.out, memory.out)]
    if floats := workspace_floats(chosen.arrangement.problem, chosen.plan):
        results.append(ShapedArray((floats,), np.float32))
        result_layouts.append((0,))

    avals: list[Any] = operands + results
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
        ctx.replace(avals_in=operands, avals_out=results), *values[::step], record=record
    )
    return [outputs[0]]
