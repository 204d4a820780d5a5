"""Has a softmax's product store `exp(z - reference)` in bfloat16, in place of `z`.

A row's maximum is not known until all its tiles are done, so the reference comes from a sample of
its columns. bfloat16 has the range to absorb the difference. If a row's maximum lies too far above
its sample's, or the table's entries need that range themselves, the kernel runs again with the true
maxima. Otherwise that launch returns at once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.ir.contraction import without
from jax_cutlass._src.ir.function import INPUT, Node
from jax_cutlass._src.ir.gemm import Gemm, Input, Rerun
from jax_cutlass._src.primitives.gemm import bind
from jax_cutlass._src.program.products import View
from jax_cutlass._src.reference.reduction import shift_for

_SAMPLE = 128
# A row's greatest stored value lies between exp(-40) and exp(40). That leaves as much of the range
# for the smaller values, and for what they are multiplied by.
_RANGE = 40
# The backward product stays in range if the table's greatest magnitude is within this factor of 1.
_TABLE_RANGE = 2.0**20


def run_with_exponentials(gemm: Gemm) -> list[jax.Array]:
    """Returns the product's results, and then the exponentials and their rows' references.

    The product stores nothing, and has one sum_exp, along one label.
    """
    index, first = _softmax(gemm)
    (sampled,) = bind(_sampled(gemm, lax.slice_in_dim))
    reference = shift_for(sampled) + _RANGE
    stored, *results = bind(_storing(gemm, reference, Rerun(jnp.array(True))))
    most, total = results[first : first + 2]
    shift = shift_for(most)
    gap = shift - reference
    # A maximum lies below its sample's only by rounding, unless all of the sample is masked.
    needed = jnp.any((gap > _RANGE) | (gap < -_RANGE - 1))
    for table in (gemm.lhs, *gemm.rhs):
        if gemm.reductions[index].labels[0] in table.labels:
            greatest = abs(table.data).max()
            needed |= (greatest > _TABLE_RANGE) | (greatest < 1 / _TABLE_RANGE)
    reference = jnp.where(needed, shift, reference)
    stored, *again = bind(_storing(gemm, reference, Rerun(needed, stored)))
    results[first + 1] = jnp.where(needed, again[first + 1], total) * jnp.exp(reference - shift)
    return [*results, stored, reference]


def planned_runs(gemm: Gemm) -> tuple[Gemm, Gemm]:
    """Returns the sample's product and the main one, for a product whose leaves are `View`s."""

    def cut(view: View, start: int, stop: int, axis: int) -> View:
        return replace(view, shape=(*view.shape[:axis], stop - start, *view.shape[axis + 1 :]))

    kept = without(gemm.out, gemm.reductions[_softmax(gemm)[0]].labels)
    reference = View(0, tuple(map(gemm.sizes.__getitem__, kept)), np.dtype(np.float32))
    return _sampled(gemm, cut), _storing(gemm, reference, Rerun(View(0, (), np.dtype(bool))))


def _softmax(gemm: Gemm) -> tuple[int, int]:
    """Returns the place of its sum_exp among the reductions, and that of its first result."""
    index = [reduction.kind for reduction in gemm.reductions].index("sum_exp")
    return index, sum(reduction.result_count for reduction in gemm.reductions[:index])


def _storing(gemm: Gemm, reference: Any, rerun: Rerun) -> Gemm:
    """Returns it with the exponentials as a result, and their sum in the place of the sum_exp's."""
    assert gemm.epilogue is not None
    index, _ = _softmax(gemm)
    epilogue, function, own = gemm.epilogue, gemm.epilogue.function, gemm.reductions[index]
    logit, new = function.reduced[index], len(function.nodes)
    nodes = (
        Node(INPUT, "float32", (len(epilogue.inputs),)),
        Node("sub", "float32", (logit, new)),
        Node("relaxed_exp", "float32", (new + 1,)),
        Node("convert", "bfloat16", (new + 2,)),
    )
    reduced = (*function.reduced[: index + 1], new + 2, *function.reduced[index + 1 :])
    pair = (own._replace(kind="max"), own._replace(kind="sum"))
    stored = compat.result_aval(
        epilogue.out_avals[0], gemm.shape, jnp.dtype("bfloat16"), False, None
    )
    epilogue = replace(
        epilogue,
        function=replace(
            function, nodes=function.nodes + nodes, results=(new + 3,), reduced=reduced
        ),
        inputs=(*epilogue.inputs, Input(reference, without(gemm.out, own.labels))),
        reductions=(*gemm.reductions[:index], *pair, *gemm.reductions[index + 1 :]),
        out_avals=(stored, *epilogue.out_avals),
        rerun=rerun,
    )
    return replace(gemm, epilogue=epilogue)


def _sampled(gemm: Gemm, slice_in_dim: Callable[..., Any]) -> Gemm:
    """Returns the product that has only the maxima over the first columns."""
    assert gemm.epilogue is not None
    epilogue, (index, first) = gemm.epilogue, _softmax(gemm)
    reduction = gemm.reductions[index]
    (label,) = reduction.labels
    epilogue = replace(
        epilogue,
        function=replace(epilogue.function, reduced=(epilogue.function.reduced[index],)),
        reductions=(reduction._replace(kind="max"),),
        picks=(),
        out_avals=epilogue.out_avals[first : first + 1],
    ).pruned([])

    def cut(part: Any) -> Any:
        if part.data is None or label not in part.labels:
            return part
        count, axis = min(_SAMPLE, gemm.sizes[label]), part.labels.index(label)
        return replace(part, data=slice_in_dim(part.data, 0, count, axis=axis))

    inputs = tuple(map(cut, epilogue.inputs))
    return replace(gemm.with_operands(cut), epilogue=replace(epilogue, inputs=inputs))
