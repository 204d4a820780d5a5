"""Merges the partial results that a kernel's reducers write for each tile."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jax_cutlass._src.ir.contraction import stride, without
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.reducer import Reducer
from jax_cutlass._src.reference.reduction import merge


def merged(problem: Problem, reducer: Reducer, *given: jax.Array) -> list[jax.Array]:
    """Returns a reducer's results, given the arrays that the custom call has for it."""
    gemm, reduction, (batch, *matrix) = problem.gemm, reducer.reduction, problem.coordinates
    lines, inside = matrix if reducer.keeps_rows else matrix[::-1]
    kept = (*batch[::-1], *lines[::-1])
    if reducer.is_final:
        shape = [*map(gemm.sizes.__getitem__, kept), *given[0].shape[2:]]
        return _in_order(problem, reducer, [x.reshape(shape) for x in given], kept)
    labels = (*batch[::-1], None, *lines[::-1])  # The slots have no label.
    shape = [given[0].shape[1] if label is None else gemm.sizes[label] for label in labels]
    parts = [part.reshape(shape) for part in given]
    outside = [label for label in reduction.labels if label in labels]
    if reduction.has_indices:
        steps = {x: np.int32(stride(reduction.labels, gemm.sizes, x)) for x in reduction.labels}
        offsets = (
            lax.broadcasted_iota(np.int32, shape, labels.index(x)) * steps[x] for x in outside
        )
        parts = [parts[0], sum(offsets, parts[1] * steps[inside[0]])]
    results = merge(reduction, parts, sorted(map(labels.index, (None, *outside))))
    return _in_order(problem, reducer, results, without(kept, reduction.labels))


def _in_order(
    problem: Problem, reducer: Reducer, results: Sequence[jax.Array], labels: Sequence[int]
) -> list[jax.Array]:
    """Returns arrays with these labels as the product's results have them."""
    kept = without(problem.gemm.out, reducer.reduction.labels)
    order = [labels.index(label) for label in kept if label in labels]
    shape = [problem.gemm.sizes[label] for label in kept]
    return [
        lax.reshape(x, (*shape, *x.shape[len(order) :]), (*order, *range(len(order), x.ndim)))
        for x in results
    ]
