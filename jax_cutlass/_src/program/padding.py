"""Has the products that read an array padded with zeros skip the padding.

Such an array is the gradient of a slice, as of a language model's `logits[:, :-1]`.
"""

import functools
from collections.abc import Container
from typing import Any

import jax
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.ir.contraction import Contraction
from jax_cutlass._src.program.uses import Uses


def skip_padding(uses: Uses, shapes: Container[tuple[int, ...]], splicer: Splicer) -> None:
    """Moves each pad of an array with one of these shapes behind the products that read it."""
    graph = uses.graph
    for pad in (step for step in uses.steps if step.name == "pad"):
        edges = pad.params["padding_config"]
        if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(edges))):
            continue
        is_plain = all(low >= 0 and high >= 0 and not inside for low, high, inside in edges)
        is_zero = literal_of(graph, pad.inputs[1])[0] == 0
        if is_plain and is_zero and graph.avals[pad.inputs[0]].shape in shapes:
            _move(pad.outputs[0], pad.inputs[0], edges, uses, splicer)


def _move(padded: int, inner: int, edges: Any, uses: Uses, splicer: Splicer) -> None:
    """Has the users of a padded value read the value inside the padding, where they can."""
    for user in dict.fromkeys(uses.users[padded]):
        if compat.is_annotated(user.equation) or splicer.substitutes.keys() & user.outputs:
            continue
        if user.name in ("convert_element_type", "transpose"):
            order = user.params.get("permutation", range(len(edges)))
            (moved,) = splicer.add(user, user.bind, [inner])[1]
            _move(user.outputs[0], moved, [edges[axis] for axis in order], uses, splicer)
        elif user.name == "reduce_sum":
            kept = [own for axis, own in enumerate(edges) if axis not in user.params["axes"]]
            splicer.splice(user, functools.partial(_padded, user, kept), [inner], user.outputs)
        elif user.name == "dot_general" and user.inputs.count(padded) == 1:
            side = user.inputs.index(padded)
            product = functools.partial(_product, user, side, edges)
            splicer.splice(user, product, [inner, user.inputs[1 - side]], user.outputs)


def _product(step: Step, side: int, edges: Any, inner: jax.Array, other: jax.Array) -> list[Any]:
    lhs, rhs = [inner.ndim, other.ndim][:: 1 - 2 * side]
    labels = Contraction.from_dimension_numbers(lhs, rhs, step.params["dimension_numbers"])
    by_label = dict(zip(labels[side], edges, strict=True))

    def edges_of(own: Any) -> list[Any]:
        return [by_label.get(label, (0, 0, 0)) for label in own]

    cuts = edges_of(labels[1 - side])
    ends = [size - high for size, (_, high, _) in zip(other.shape, cuts, strict=True)]
    operands = [inner, lax.slice(other, [low for low, _, _ in cuts], ends)][:: 1 - 2 * side]
    return _padded(step, edges_of(labels.out), *operands)


def _padded(step: Step, edges: Any, *operands: jax.Array) -> list[Any]:
    (result,) = step.bind(*operands)
    is_needed = any(low or high for low, high, _ in edges)
    return [lax.pad(result, result.dtype.type(0), edges) if is_needed else result]
