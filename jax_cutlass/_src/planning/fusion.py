"""Tells a kernel where each operand of a fused function has its element."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cutlass._src.model.contraction import Labels
from jax_cutlass._src.model.function import NARROW_TYPES, Access, AxisMap, Function, FusedOutput
from jax_cutlass._src.model.problem import Fusion, Run
from jax_cutlass._src.planning.layout import Arrangement


class Strides(NamedTuple):
    by_label: Mapping[int, int]  # An operand does not vary along the labels that are missing.
    in_memory: bool
    lines: int = 0  # If an array of indices picks one of them for each row.


def with_function(
    arrangement: Arrangement,
    sizes: Mapping[int, int],
    function: Function,
    operands: Sequence[Strides],
    constants: tuple[bytes, ...],
) -> Arrangement:
    def runs(labels: Labels, strides: Mapping[int, int]) -> tuple[Run, ...]:
        found: list[Run] = []
        for label in labels:
            stride = strides.get(label, 0)
            if found and stride == found[-1].stride * found[-1].extent:
                found[-1] = Run(found[-1].stride, found[-1].extent * sizes[label])
            else:
                found.append(Run(stride, sizes[label]))
        return tuple(found) if any(run.stride for run in found) else ()

    maps, accesses = [], []
    for strides, in_memory, lines in operands:
        found = [runs(labels, strides) for labels in arrangement.coordinates]
        forms = [AxisMap(len(axis), [run.stride for run in axis] == [1]) for axis in found]
        if lines:
            found[1], forms[1] = (Run(found[1][0].stride, lines),), AxisMap(1, False, indexed=True)
        maps.append(tuple(found))
        accesses.append(Access(in_memory, *forms))
    fusion = Fusion(FusedOutput(function, tuple(accesses)), tuple(maps), constants)
    out = arrangement.problem.out
    if {*function.result_dtypes} <= {*NARROW_TYPES}:
        out = dataclasses.replace(out, dtype=function.result_dtypes[0])
    problem = dataclasses.replace(arrangement.problem, out=out, fusion=fusion)
    return dataclasses.replace(arrangement, problem=problem)
