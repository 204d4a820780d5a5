"""Reads the products in a graph as `Gemm`s."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import (
    JAX_KEYWORD,
    Implementation,
    canonical_precision,
    why_no_kernel,
)
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.ir.contraction import Contraction, without
from jax_cutlass._src.ir.dtypes import FP8_TYPES, PLAIN_TYPES, accumulator_dtype
from jax_cutlass._src.ir.gemm import Gemm, Groups, Operand
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.trees import filled

PRODUCTS = ("dot_general", "ragged_dot_general")  # These are JAX's own.
ALL_PRODUCTS = (*PRODUCTS, gemm_p.name)
_PARAMETERS = ("precision", "preferred_element_type", "out_sharding")


class Options(NamedTuple):
    """What the caller of `accelerate` asked for."""

    batch_invariant: bool = False
    implementation: Implementation = None
    # The function is our own, such as an epilogue that reduces, so JAX's products stay.
    is_epilogue: bool = False

    @property
    def needs_kernels(self) -> bool:
        """Returns whether our kernels must take the products even where they gain nothing."""
        return self.batch_invariant or self.implementation == "cuda"


@dataclass(frozen=True)
class View:
    """A leaf of a `Gemm`: a value of the graph, reshaped and converted to this type."""

    value: int
    shape: tuple[int, ...]
    dtype: Any


def is_ragged(equation: JaxprEqn) -> bool:
    if equation.primitive is gemm_p:
        return equation.params["gemm"].groups is not None
    return equation.primitive.name == "ragged_dot_general"


def own_product(step: Step, graph: Graph) -> Gemm | None:
    """Returns a call of ours with `View`s as its leaves, unless it must stay as it is."""
    views = (View(x, graph.avals[x].shape, graph.avals[x].dtype) for x in step.inputs)
    gemm: Gemm = filled(step.params["gemm"], views).without_definitions()
    avals = [graph.avals[value] for value in step.inputs]
    is_placed = compat.is_annotated(step.equation) or compat.runs_on_host(step.equation.ctx, avals)
    return None if is_placed or (gemm.groups and gemm.groups.mapped) else gemm


def product_of(step: Step, graph: Graph, options: Options) -> Gemm | str:
    """Returns the step as a `Gemm` whose leaves are `View`s, or why no kernel can take it."""
    views = [View(x, graph.avals[x].shape, graph.avals[x].dtype) for x in step.inputs]
    return read_product(step.equation, views, options)


def read_product(equation: JaxprEqn, views: Sequence[View], options: Options) -> Gemm | str:
    """Returns one of JAX's products with these as its operands, or why no kernel can take it."""
    params, (lhs, rhs, *sizes) = equation.params, views
    *avals, result = (cast(Any, atom.aval) for atom in (*equation.invars, *equation.outvars))
    precision = canonical_precision(params["precision"])
    if reason := why_no_kernel([*avals[:2], result], precision):
        return reason
    names = {lhs.dtype.name, rhs.dtype.name, result.dtype.name}
    is_wide = lhs.dtype == rhs.dtype and accumulator_dtype(lhs.dtype.name) == result.dtype.name
    if not (is_wide or names <= {*PLAIN_TYPES, *FP8_TYPES}) or result.dtype.name in FP8_TYPES:
        return f"it would need conversions to make {result.dtype.name}"
    if compat.is_annotated(equation) or compat.runs_on_host(equation.ctx, avals):
        return "the program says where or how XLA must run it"
    if any(
        x is not None for name, x in params.items() if not name.endswith(("numbers", *_PARAMETERS))
    ):
        return JAX_KEYWORD

    ragged = params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    labels = Contraction.from_dimension_numbers(len(lhs.shape), len(rhs.shape), numbers)
    out, groups = labels.out, None
    if ragged:
        ranks = (
            len(lhs.shape),
            len(rhs.shape) - len(ragged.rhs_group_dimensions),
            len(sizes[0].shape),
        )
        if ranks != (2, 2, 1) or len(labels.contracting) != 1 or labels.batch:
            return "kernels take a ragged product only of matrices"
        if not (
            names <= {*PLAIN_TYPES} and isinstance(precision, tuple) and sizes[0].dtype == np.int32
        ):
            return "ragged kernels take floats of 16 or 32 bits, int32 sizes and no dot algorithm"
        group = next((labels.rhs[axis] for axis in ragged.rhs_group_dimensions), -1)
        out = without(out, (group,)) if ragged.rhs_group_dimensions else (group, *out)
        groups = Groups(sizes[0], labels.lhs[ragged.lhs_ragged_dimensions[0]], group)
    return Gemm(
        Operand(lhs, labels.lhs),
        (Operand(rhs, labels.rhs),),
        out,
        result.dtype,
        groups,
        precision=precision,
        preferred_dtype=params["preferred_element_type"],
        out_sharding=compat.explicit_sharding(result),
        batch_invariant=options.batch_invariant,
        kernel_required=options.implementation == "cuda",
        from_accelerate=True,
    )


def flops(step: Step, graph: Graph) -> Any:
    """Returns the multiplications and additions of one of JAX's products."""
    lhs, result = graph.avals[step.inputs[0]], graph.avals[step.outputs[0]]
    ragged = step.params.get("ragged_dot_dimension_numbers")
    (contracting, _), _ = (
        ragged.dot_dimension_numbers if ragged else step.params["dimension_numbers"]
    )
    is_ragged_k = ragged and ragged.lhs_ragged_dimensions[0] in contracting
    results = math.prod(result.shape[1:] if is_ragged_k else result.shape)
    return 2 * results * math.prod(lhs.shape[axis] for axis in contracting)
