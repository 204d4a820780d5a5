"""A semiring's term, as mainloop/semiring_warp_op.h takes it."""

from typing import NamedTuple

from jax_cutlass._src.ir.function import Function
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.printing import term_source
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.source import CXX_TYPES
from jax_cutlass._src.kernels.visitor import VisitorInput, axis_maps


class Term(NamedTuple):
    function: Function  # It takes the kernel's A first.
    source: str
    params: Struct


def term_of(problem: Problem) -> Term:
    gemm = problem.gemm
    assert gemm.semiring is not None
    multiply, types = gemm.semiring.multiply, []
    function = multiply.function.swapped() if problem.swapped else multiply.function
    params: Struct = {f"in{i}": scalar.data for i, scalar in enumerate(multiply.inputs)}
    params |= {f"constant{i}": value for i, value in enumerate(multiply.constants)}
    indices = (*problem.coordinates, problem.contracting)
    for i, operand in enumerate(gemm.semiring.operands, 2):
        batch, rows, columns, along_k = axis_maps(operand, gemm.sizes, indices)
        array = VisitorInput(operand.data, operand.data.dtype.name, batch, rows, columns)
        element = CXX_TYPES[array.dtype]
        types.append(f"jc::TermOperand<Tile, {element}, {array.map_cxx}, {along_k.cxx}>")
        params[f"operand{i}"] = array.params() | {"along_k": along_k.params()}
    return Term(function, term_source(function, types), params)
