"""Lowers a product that one device runs whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.lowering.custom_call import emit, run_plan
from jax_cutlass._src.lowering.fallback import announce_fallback
from jax_cutlass._src.lowering.routing import EMPTY, Setting, route
from jax_cutlass._src.reference.product import dequantized, for_each_member, reference
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.trees import filled, template_of


def lower_on_one_device(ctx: mlir.LoweringRuleContext, *values: Any, gemm: Gemm) -> list[Any]:
    setting, typed = Setting.of(ctx), filled(gemm, ctx.avals_in)
    plan = route(typed, setting)
    if isinstance(plan, str):
        return fall_back(ctx, values, gemm, plan)

    def rewrite(fn: Callable[[Gemm], Sequence[Any]]) -> list[Any]:
        avals: Any = (ShapedArray(x.shape, x.dtype) for x in jax.tree.leaves(typed))
        return emit(ctx, lambda *leaves: fn(filled(gemm, leaves)), values, list(avals))

    if typed.dequantizes_first:
        return rewrite(lambda own: multiply_locally(own.with_operands(dequantized)))
    if gemm.groups and gemm.groups.mapped:
        return rewrite(lambda own: [for_each_member(_member, own, in_turn=True)])
    return run_plan(ctx, BACKENDS[setting.platform], plan, values)


def fall_back(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], gemm: Gemm, reason: str | None
) -> list[Any]:
    """Lowers the product to XLA's own operations. Without a reason, the caller hears nothing."""
    if reason and reason != EMPTY:
        flags = {"kernel_required": gemm.kernel_required, "batch_invariant": gemm.batch_invariant}
        announce_fallback(reason, **flags)
    setting = Setting.of(ctx)
    platform = f"{setting.platform} and cpu" if setting.on_host else setting.platform
    return emit(
        ctx, lambda *leaves: reference(filled(gemm, leaves), platform), values, ctx.avals_in
    )


# This is one device's product. It exists only while a program is lowered, so it has no other rules.
local_p = Primitive("jax_cutlass_local_gemm")
local_p.multiple_results = True
mlir.register_lowering(local_p, lower_on_one_device, cacheable=False)


@local_p.def_abstract_eval
def _local_avals(*avals: Any, gemm: Gemm) -> list[ShapedArray]:
    return [ShapedArray(x.shape, jnp.dtype(x.dtype)) for x in filled(gemm, avals).result_types()]


def multiply_locally(gemm: Gemm) -> list[jax.Array]:
    return list(local_p.bind(*jax.tree.leaves(gemm), gemm=template_of(gemm)))


def _member(gemm: Gemm) -> jax.Array:
    return multiply_locally(gemm)[0]
