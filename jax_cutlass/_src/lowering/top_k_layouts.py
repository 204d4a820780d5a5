"""Keeps `lax.top_k` right in a program that has our kernels.

XLA's GPU kernel for it assumes row-major arrays, but does not ask for them. A custom call's layouts
spread through transposes, so `lax.top_k(jc.matmul(x, w).T, k)` would read a column-major array as a
row-major one. So in a module with one of our products, each `top_k` constrains its operand.
"""

import functools
from typing import Any

from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jax_cutlass._src import compat

_TOPIC = "top_k"
_DONE = "jax_cutlass.row_major"


def note_product(ctx: mlir.LoweringRuleContext) -> None:
    """Call it for each product that a kernel runs."""
    notes = compat.module_notes(ctx, _TOPIC)
    if "product" not in notes and "top_k" in notes:
        _constrain(ctx, ctx.module_context.module)
        ctx.module_context.lowering_cache.clear()  # It holds copies that are outside the module.
    notes["product"] = True


def _lower(rule: Any, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    results, notes = rule(ctx, *values, **params), compat.module_notes(ctx, _TOPIC)
    notes["top_k"] = True
    if "product" in notes:
        _constrain(ctx, ir.InsertionPoint.current.block.owner)
    return results


def _constrain(ctx: mlir.LoweringRuleContext, root: Any) -> None:
    found = []

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        name = attributes["call_target_name"].value if "call_target_name" in attributes else None
        if (name or operation.name) in ("chlo.top_k", "ApproxTopK") and _DONE not in attributes:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    for operation in (x for x in found if x.operands[0].type.has_static_shape):
        operation.attributes[_DONE] = ir.UnitAttr.get()
        with ir.InsertionPoint(operation):
            operation.operands[0] = compat.row_major(ctx, operation.operands[0])


for _primitive in (lax.top_k_p, lax.approx_top_k_p):
    _rule = functools.partial(_lower, compat.lowering_rule(_primitive))
    mlir.register_lowering(_primitive, _rule, platform="cuda")
