"""Replaces the sorts and the counts that route tokens to their experts.

If the keys are known to be small, as those from `top_k` are, one counting sort gives the order, its
inverse, each row's token and the group sizes. For a few tokens that is a single block's work.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.kernels.counting_sort import MAX_KEYS
from jax_cutlass._src.lowering.row_kernels import Sorted, sort_by_group
from jax_cutlass._src.program.experts.editor import Editor, flat_indices, take
from jax_cutlass._src.program.experts.indices import Known, Source, indexes_first_axis


def replace_sorts(editor: Editor) -> None:
    steps = [step for step in editor.uses.steps if not compat.is_annotated(step.equation)]
    for step in (x for x in steps if x.name == "sort" and len(x.inputs) == 2):
        source, keys = editor.indices.permutation(step.outputs[1]), editor.indices.of(step.inputs[0])
        if source is None or keys is None or step.outputs[1] in editor.splicer.substitutes:
            continue
        if keys.permutation:
            inverse = editor.at(step).make(_inverse, step.inputs[0])
            editor.replace(step.outputs[1], inverse)
        elif keys.source and keys.lies_in(MAX_KEYS) and step.params["num_keys"] == 1:
            _sort_by_counting(editor.at(step), step, source, keys, steps)


def _sort_by_counting(
    editor: Editor, sort: Step, source: Source, keys: Known, steps: Sequence[Step]
) -> None:
    followers = list(_followers(editor, source, steps))
    numbers = np.arange(editor.graph.avals[sort.inputs[0]].size)
    # The kernel also divides the order, by the first divisor that the program has.
    divisors = ((x, int((x.table == 0).sum())) for _, x in followers if x.source == source)
    divisor = next((k for x, k in divisors if k > 1 and x.is_like(source, numbers // k)), 1)
    static = {"groups": int(keys.table.max()) + 1, "divisor": divisor}
    flat = editor.make(flat_indices, sort.inputs[0])
    made = Sorted(*editor.make_all(sort_by_group, flat, **static))
    forms = {
        made.order: (source, numbers),
        made.tokens: (source, numbers // divisor),
        made.places: (source.inverse, numbers),
    }
    for value, known in followers:
        if (new := next((x for x in forms if known.is_like(*forms[x])), None)) is not None:
            editor.replace(value, new)
    editor.replace(sort.outputs[0], editor.make(take, flat, made.order))
    for step in (step for step in steps if _counts(editor, step, keys)):
        length = editor.graph.avals[step.outputs[0]].size
        editor.replace(step.outputs[0], editor.make(_resized, made.sizes, length=length))


def _followers(editor: Editor, source: Source, steps: Sequence[Step]) -> Iterator[tuple[int, Known]]:
    """Yields the values that follow elementwise from a permutation or from its inverse."""
    reached = {source.value}
    for step in steps:
        if source.value in step.outputs or not reached.isdisjoint(step.inputs):
            for value in step.outputs:
                known = editor.indices.of(value)
                if known and known.source in (source, source.inverse):
                    reached.add(value)
                    yield value, known


def _counts(editor: Editor, step: Step, keys: Known) -> bool:
    """Returns whether the step counts how often each of these keys occurs."""
    if step.name != "scatter-add" or editor.graph.avals[step.outputs[0]].ndim != 1:
        return False
    zeros, places, ones = map(editor.indices.of, step.inputs)
    if not (zeros and places and ones and indexes_first_axis(step, editor.graph)):
        return False
    clips = step.params["mode"] == lax.GatherScatterMode.CLIP
    aval = editor.graph.avals[step.outputs[0]]
    is_count = (zeros.constant, ones.constant) == (0, 1) and aval.dtype != np.bool_
    return is_count and places.is_like(*keys) and not (clips and not keys.lies_in(aval.size))


def _resized(sizes: jax.Array, *, length: int) -> Any:
    return sizes[:length] if length <= len(sizes) else jnp.pad(sizes, (0, length - len(sizes)))


def _inverse(order: jax.Array) -> jax.Array:
    """A scatter takes a fraction of a sort's time."""
    numbers = lax.iota(np.int32, len(order))
    return jnp.zeros_like(numbers).at[order].set(numbers, unique_indices=True)
