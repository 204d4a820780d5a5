"""Emits the custom call that runs a plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src.launch.handler import TARGET
from jax_cutlass._src.launch.launches import launches, workspace_floats
from jax_cutlass._src.launch.record import launch_record
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.lowering.routing import KernelRoute


class Array(NamedTuple):
    value: Any  # MLIR's.
    dtype: Any
    layout: tuple[int, ...] | None = None  # Minor to major. None is row-major.


def custom_call(
    ctx: mlir.LoweringRuleContext,
    platform: str,
    chosen: KernelRoute,
    result_layout: tuple[int, ...],
    inputs: Sequence[Array],
    results: Sequence[Any],
) -> list[Any]:
    """Returns the values of `results`, which are avals."""
    problem, plan = chosen.arrangement.problem, chosen.plan
    operands = [ShapedArray(tuple(array.value.type.shape), array.dtype) for array in inputs]
    workspaces = [ShapedArray((floats,), np.float32) for floats in workspace_floats(problem, plan)]
    record = launch_record(
        [aval.size * aval.dtype.itemsize for aval in (*operands, *results, *workspaces)],
        launches(problem, plan),
        chosen.card.arch,
        BACKENDS[platform].compile,
    )
    call = jax.ffi.ffi_lowering(
        TARGET,
        operand_layouts=[
            array.layout or tuple(reversed(range(array.value.type.rank))) for array in inputs
        ],
        result_layouts=[result_layout] * len(results) + [(0,)] * len(workspaces),
    )
    inner = ctx.replace(avals_in=operands, avals_out=[*results, *workspaces])
    outputs: Any = call(inner, *(array.value for array in inputs), record=record)
    return list(outputs[: len(results)])
