"""Emits the custom call that runs a plan, and the copies that its arguments need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src.kernels.buffers import Argument, Buffer, Result, Workspace
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.quantized.codes import spread
from jax_cutlass._src.runtime.backend import Backend
from jax_cutlass._src.runtime.handler import TARGET
from jax_cutlass._src.runtime.record import launch_record


def emit(
    ctx: mlir.LoweringRuleContext,
    fn: Callable[..., Any],
    values: Sequence[Any],
    avals: Sequence[Any],
) -> list[Any]:
    """Lowers a JAX function of MLIR values that have those types, and returns its results."""
    return list(mlir.lower_fun(fn, multiple_results=True)(ctx.replace(avals_in=avals), *values))


def custom_call(
    ctx: mlir.LoweringRuleContext, backend: Backend, plan: Plan, values: Sequence[Any]
) -> list[Any]:
    """Returns the results of the plan's kernels. `values` are the primitive's operands."""
    buffers, gemm = plan.buffers(), plan.problem.gemm
    arguments = [x for x in buffers if isinstance(x, Argument)]
    operands, layouts = zip(*(_prepared(ctx, x, values[x.index]) for x in arguments), strict=True)
    inputs: dict[Buffer, Any] = {
        argument: ShapedArray(tuple(value.type.shape), argument.dtype)
        for argument, value in zip(arguments, operands, strict=True)
    }
    results = {Result(i): aval for i, aval in enumerate(ctx.avals_out)}
    scratch = {x: ShapedArray((x.floats,), np.float32) for x in buffers if isinstance(x, Workspace)}
    sizes = {x: aval.size * aval.dtype.itemsize for x, aval in (inputs | results | scratch).items()}
    record = launch_record(sizes, plan.launches, plan.gpu.arch, backend.compile)
    # Layouts go from minor to major. XLA copies an array whose own differs.
    layout = tuple(map(gemm.out.index, reversed(plan.problem.out_order)))
    call = jax.ffi.ffi_lowering(
        TARGET,
        operand_layouts=layouts,
        result_layouts=[layout] * len(results) + [(0,)] * len(scratch),
    )
    inner = ctx.replace(avals_in=[*inputs.values()], avals_out=[*ctx.avals_out, *scratch.values()])
    outputs: Any = call(inner, *operands, record=record)
    return list(outputs[: len(results)])


def _prepared(
    ctx: mlir.LoweringRuleContext, argument: Argument, value: Any
) -> tuple[Any, Sequence[int]]:
    """Returns the value that the call takes for an argument, and its layout."""
    order = argument.order or tuple(range(len(argument.shape)))

    def rewritten(array: jax.Array) -> list[jax.Array]:
        if argument.spreading:
            block, line, pitch = argument.spreading
            array = spread(array, (1, block), (array.shape[-2], line))
        elif argument.repacking:
            line, inner, pitch = argument.repacking
            array = lax.transpose(array, order).reshape(-1, line, inner).mT.reshape(-1, line)
        return [jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, pitch - line)])]

    if not (argument.repacking or argument.spreading):
        return value, order[::-1]
    (value,) = emit(ctx, rewritten, [value], [ShapedArray(argument.shape, argument.dtype)])
    return value, tuple(reversed(range(value.type.rank)))
