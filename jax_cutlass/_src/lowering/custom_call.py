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
from jax_cutlass._src.kernels.layout import copies_result
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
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
    # Layouts go from minor to major. XLA copies an array whose own differs.
    layout = tuple(map(gemm.out.index, reversed(plan.problem.out_order)))
    overwritten = _overwritten(plan.problem)

    def prepared(argument: Argument) -> tuple[Any, Sequence[int]]:
        if argument not in overwritten:
            return _prepared(ctx, argument, values[argument.index])
        aval = ShapedArray(argument.shape, argument.dtype)
        return emit(ctx, lambda x: [x.reshape(gemm.shape)], [values[argument.index]], [aval])[
            0
        ], layout

    operands, layouts = zip(*map(prepared, arguments), strict=True)
    inputs: dict[Buffer, Any] = {
        argument: ShapedArray(tuple(value.type.shape), argument.dtype)
        for argument, value in zip(arguments, operands, strict=True)
    }
    results = {Result(i): aval for i, aval in enumerate(ctx.avals_out)}
    scratch = {x: ShapedArray((x.floats,), np.float32) for x in buffers if isinstance(x, Workspace)}
    sizes = {x: aval.size * aval.dtype.itemsize for x, aval in (inputs | results | scratch).items()}
    record = launch_record(sizes, plan.launches, plan.gpu.arch, backend.compile)
    call = jax.ffi.ffi_lowering(
        TARGET,
        operand_layouts=layouts,
        result_layouts=[layout] * len(results) + [(0,)] * len(scratch),
        operand_output_aliases={arguments.index(x): i for x, i in overwritten.items()},
    )
    inner = ctx.replace(avals_in=[*inputs.values()], avals_out=[*ctx.avals_out, *scratch.values()])
    outputs: Any = call(inner, *operands, record=record)
    return list(outputs[: len(results)])


def _overwritten(problem: Problem) -> dict[Argument, int]:
    """Returns the donated inputs that lie in memory as a result does, each with its own result.

    Every epilogue reads an input's element before it writes the same element of a result.
    """
    gemm, found = problem.gemm, dict[Argument, int]()
    if gemm.epilogue and not copies_result(problem):
        free = dict(enumerate(gemm.epilogue.function.result_dtypes))
        wide = [label for label in gemm.out if gemm.sizes[label] > 1]
        for read in (x for x in gemm.epilogue.inputs if x.is_donated and not x.row_index):
            own = [x for x, size in zip(read.labels, read.data.shape, strict=True) if size > 1]
            result = next((i for i, dtype in free.items() if dtype == read.data.dtype.name), None)
            if own == wide and result is not None:
                found[read.data] = result
                del free[result]
    return found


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
