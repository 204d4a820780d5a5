"""The parameters of output operators, and which of the call's buffers is which."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_cutlass._src.launch.params import Field, Offset, Pointer, divisor
from jax_cutlass._src.model.function import OPERAND
from jax_cutlass._src.model.problem import BATCH_AXES, Matrices, Problem, Run


class Buffers(NamedTuple):
    """In the order in which the call has them."""

    a: Pointer
    b: tuple[Pointer, ...]
    captured: tuple[Pointer, ...]
    extras: tuple[Pointer, ...]  # The groups' sizes, scales and zero points, or a term's scalars.
    results: tuple[Pointer, ...]
    parts: tuple[Pointer, ...]  # Of split operands: the high ones, then the low ones.
    workspaces: tuple[Pointer, ...]


def call_buffers(problem: Problem) -> Buffers:
    pointers = map(Pointer, itertools.count())
    captured, results = 0, 1
    if fusion := problem.fusion:
        captured = sum(access.in_memory + access.rows.indexed for access in fusion.output.accesses)
        results = len(fusion.output.function.results)
    workspaces = 2 if problem.groups else problem.accumulators  # At most.
    quantization = problem.quantization
    extras = quantization.extras(problem.accumulators) if quantization else bool(problem.groups)
    if problem.terms:
        extras = len(problem.terms.function.dtypes(OPERAND))
    parts = 2 * problem.accumulators * problem.three_pass
    counts = (problem.accumulators, captured, extras, results, parts, workspaces)
    return Buffers(next(pointers), *(tuple(itertools.islice(pointers, n)) for n in counts))


def padded(values: tuple[int, ...], fill: int) -> tuple[int, ...]:
    return values + (fill,) * (BATCH_AXES - len(values))


def tensor_ref(data: Pointer, matrices: Matrices) -> Field:
    return data, Offset(matrices.stride), tuple(map(Offset, padded(matrices.batch_strides, 0)))


def output_params(problem: Problem) -> Field:
    """As kernels/output_op.py declares them. Without a function, that is one tensor."""
    buffers = call_buffers(problem)
    fields = [tensor_ref(result, problem.out) for result in buffers.results]
    if fusion := problem.fusion:
        captured = iter(buffers.captured)
        for access, element_map in zip(fusion.output.accesses, fusion.maps, strict=True):
            data = [next(captured)] if access.in_memory else []
            batch, rows, columns = map(_axis_map, element_map)
            if access.rows.indexed:
                ((stride, lines),) = element_map[1]
                rows = (next(captured), Offset(stride), lines - 1)
            fields.append((*data, (batch, rows, columns)))
        fields += fusion.constants
    return tuple(fields)


def _axis_map(runs: Sequence[Run]) -> Field:
    return tuple((Offset(run.stride), divisor(run.extent)) for run in runs or [Run(0, 1)])
