"""Emits the custom call that runs a plan, and the copies that its arguments need."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.buffers import Argument, Buffer, Partials, Workspace
from jax_cutlass._src.kernels.layout import copies_result
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import Launch
from jax_cutlass._src.lowering.partials import merged
from jax_cutlass._src.lowering.top_k_layouts import note_product
from jax_cutlass._src.runtime.backend import Backend
from jax_cutlass._src.runtime.handler import TARGET
from jax_cutlass._src.runtime.record import launch_record

# A value or a type, and its layout from minor to major, which by default is row-major.
_Placed = tuple[Any, Sequence[int] | None]


def emit(
    ctx: mlir.LoweringRuleContext,
    fn: Callable[..., Any],
    values: Sequence[Any],
    avals: Sequence[Any],
) -> list[Any]:
    """Lowers a JAX function of MLIR values that have those types, and returns its results."""
    return list(mlir.lower_fun(fn, multiple_results=True)(ctx.replace(avals_in=avals), *values))


def run_plan(
    ctx: mlir.LoweringRuleContext, backend: Backend, plan: Plan, values: Sequence[Any]
) -> list[Any]:
    """Returns the product's results. `values` are the primitive's operands."""
    note_product(ctx)
    made, problem = _custom_call(ctx, backend, plan, values), plan.problem
    results = [made[x] for x in problem.out.buffers]
    for reducer, slots in zip(problem.visitor.reducers, plan.slots, strict=True):
        parts, merge = reducer.results(slots), functools.partial(merged, problem, reducer)
        avals = [ShapedArray(x.shape, np.dtype(x.dtype)) for x in parts]
        own = ctx.replace(avals_out=ctx.avals_out[len(results) : len(results) + len(parts)])
        with jax.enable_x64():  # Every type is explicit, and the caller's setting may have ended.
            results += emit(own, merge, [made[x] for x in parts], avals)
    return results


def _custom_call(
    ctx: mlir.LoweringRuleContext, backend: Backend, plan: Plan, values: Sequence[Any]
) -> dict[Buffer, Any]:
    """Returns what the plan's kernels write, other than scratch memory."""
    buffers, gemm = plan.buffers(), plan.problem.gemm
    overwritten = overwritten_inputs(plan.problem)
    arguments = [x for x in dict.fromkeys([*buffers, *overwritten]) if isinstance(x, Argument)]
    # XLA copies an array whose own layout differs.
    layout = tuple(map(gemm.out.index, reversed(plan.problem.out_order)))

    def prepared(argument: Argument) -> tuple[Any, Sequence[int]]:
        if argument not in overwritten:
            return _prepared(ctx, argument, values[argument.index])
        aval = ShapedArray(argument.shape, argument.dtype)
        (value,) = emit(ctx, lambda x: [x.reshape(gemm.shape)], [values[argument.index]], [aval])
        return value, layout

    stored = zip(plan.problem.out.buffers, ctx.avals_out, strict=False)
    results: dict[Buffer, _Placed] = {x: (aval, layout) for x, aval in stored}
    for partials in (x for x in buffers if isinstance(x, Partials)):
        results[partials] = ShapedArray(partials.shape, np.dtype(partials.dtype)), None
    aliases = {arguments.index(x): i for x, i in overwritten.items()}
    operands = {argument: prepared(argument) for argument in arguments}
    return run_launches(ctx, backend, plan.gpu, plan.launches, operands, results, aliases)


def run_launches(
    ctx: mlir.LoweringRuleContext,
    backend: Backend,
    gpu: Gpu,
    launches: Sequence[Launch],
    operands: Mapping[Argument, _Placed],
    results: Mapping[Any, _Placed],
    aliases: Mapping[int, int] | None = None,
) -> dict[Buffer, Any]:
    """Emits one custom call of these MLIR values, and returns its results, given their types."""
    inputs: dict[Buffer, Any] = {
        argument: ShapedArray(tuple(value.type.shape), argument.dtype)
        for argument, (value, _) in operands.items()
    }
    outputs = dict(results) | {
        x: (ShapedArray((x.floats,), np.float32), None)
        for launch in launches
        for x in launch.buffers
        if isinstance(x, Workspace)
    }
    avals = inputs | {x: aval for x, (aval, _) in outputs.items()}
    sizes = {x: aval.size * aval.dtype.itemsize for x, aval in avals.items()}
    record = launch_record(sizes, launches, gpu.target, backend.compile)
    call = jax.ffi.ffi_lowering(
        TARGET,
        operand_layouts=[layout for _, layout in operands.values()],
        result_layouts=[layout for _, layout in outputs.values()],
        operand_output_aliases=aliases or {},
    )
    inner = ctx.replace(avals_in=[*inputs.values()], avals_out=[avals[x] for x in outputs])
    made: Any = call(inner, *(value for value, _ in operands.values()), record=record)
    return dict(zip(results, made, strict=False))


def overwritten_inputs(problem: Problem) -> dict[Argument, int]:
    """Returns the donated inputs that lie in memory as a result does, each with its own result.

    Every epilogue reads an input's element before it writes the same element of a result. But
    top_k's second run reads the inputs again.
    """
    gemm, found = problem.gemm, dict[Argument, int]()
    if gemm.epilogue and gemm.epilogue.rerun and gemm.epilogue.rerun.previous:
        return {gemm.epilogue.rerun.previous: 0}
    runs_twice = problem.visitor.runs_twice
    if gemm.epilogue and problem.out.buffers and not (runs_twice or copies_result(problem)):
        free = dict(enumerate(gemm.epilogue.function.result_dtypes))
        for read in (x for x in gemm.epilogue.inputs if x.is_donated and not x.row_index):
            own = [x for x, size in zip(read.labels, read.data.shape, strict=True) if size > 1]
            result = next((i for i, dtype in free.items() if dtype == read.data.dtype.name), None)
            if tuple(own) == gemm.wide(gemm.out) and result is not None:
                found[read.data] = result
                del free[result]
    return found


def _prepared(
    ctx: mlir.LoweringRuleContext, argument: Argument, value: Any
) -> tuple[Any, Sequence[int]]:
    """Returns the value that the call takes for an argument, and its layout."""
    order = argument.order or tuple(range(len(argument.shape)))

    def rewritten(array: jax.Array) -> list[jax.Array]:
        if argument.rounds_to_tf32:
            array = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10)
        if argument.repacking is None:
            return [array]
        line, inner, pitch = argument.repacking
        array = lax.transpose(array, order).reshape(-1, line, inner).mT.reshape(-1, line)
        # float8_e8m0fnu has no zero, and would be filled up with NaN.
        filling = int(array.dtype == jnp.float8_e8m0fnu)
        return [jnp.pad(array, [(0, 0), (0, pitch - line)], constant_values=filling)]

    if not argument.is_rewritten:
        return value, order[::-1]
    (value,) = emit(ctx, rewritten, [value], [ShapedArray(argument.shape, argument.dtype)])
    return value, tuple(reversed(range(value.type.rank)))
