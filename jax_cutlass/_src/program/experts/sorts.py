"""Replaces the sorts and the counts that route tokens to their experts.

If the keys are known to be small, as those from `top_k` are, one counting sort gives the order, its
inverse, each row's token and the group sizes. For a few tokens that is a single block's work.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.ir.dtypes import PLAIN_TYPES
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.ir.sizes import MAX_EXTENT, MAX_LISTED_ROWS
from jax_cutlass._src.kernels import short_top_k
from jax_cutlass._src.kernels.counting_sort import MAX_KEYS
from jax_cutlass._src.lowering.row_kernels import Sorted, sort_by_group, top_k
from jax_cutlass._src.program.experts.editor import Editor, flat_indices, take
from jax_cutlass._src.program.experts.indices import Known, Source, indexes_first_axis
from jax_cutlass._src.program.experts.operands import multiply, view_of


def replace_top_k(editor: Editor, linked: Collection[int]) -> None:
    """XLA sorts each row whole, if it is as short as a router's.

    `linked` has the values that follow from a ragged product, whose epilogue may take their top_k.
    """
    for step in (step for step in editor.uses.steps if step.name == "top_k"):
        scores, k = editor.graph.avals[step.inputs[0]], step.params["k"]
        is_last = step.params.get("axis", -1) % scores.ndim == scores.ndim - 1
        is_short = 0 < k <= short_top_k.MAX_K and scores.shape[-1] <= short_top_k.MAX_COLUMNS
        is_plain = scores.dtype.name in PLAIN_TYPES and 0 < scores.size <= MAX_EXTENT
        if (
            is_last
            and is_short
            and is_plain
            and step.inputs[0] not in linked
            and editor.may_replace(step)
        ):
            made = editor.at(step).make_all(top_k, *step.inputs, k=k)
            for old, new in zip(step.outputs, made, strict=True):
                editor.replace(old, new)


def replace_sorts(editor: Editor, gemms: Mapping[Step, Gemm]) -> None:
    """`gemms` has the ragged products."""
    steps = [step for step in editor.uses.steps if editor.may_replace(step)]
    for step in (x for x in steps if x.name == "sort" and len(x.inputs) == 2):
        source, keys = (
            editor.indices.permutation(step.outputs[1]),
            editor.indices.of(step.inputs[0]),
        )
        if source is None or keys is None or step.outputs[1] in editor.splicer.substitutes:
            continue
        if keys.permutation:
            inverse = editor.at(step).make(_inverse, step.inputs[0])
            editor.replace(step.outputs[1], inverse)
        elif keys.source and keys.lies_in(MAX_KEYS) and step.params["num_keys"] == 1:
            _sort_by_counting(editor.at(step), step, source, keys, steps, gemms)


def _sort_by_counting(
    editor: Editor,
    sort: Step,
    source: Source,
    keys: Known,
    steps: Sequence[Step],
    gemms: Mapping[Step, Gemm],
) -> None:
    followers = list(_followers(editor, source, steps))
    numbers = np.arange(editor.graph.avals[sort.inputs[0]].size)
    # The kernel also divides the order, by the first divisor that the program has.
    divisors = ((x, int((x.lookup == 0).sum())) for _, x in followers if x.source == source)
    divisor = next((k for x, k in divisors if k > 1 and x.equals(source, numbers // k)), 1)
    counts = [step.outputs[0] for step in steps if _counts(editor, step, keys)]
    tiled = _products_by_rows(gemms, counts[:1]) if numbers.size <= MAX_LISTED_ROWS else {}
    tiled = {x: gemm for x, gemm in tiled.items() if gemm.lhs.shape[0] == numbers.size}
    table_groups = editor.graph.avals[counts[0]].size if tiled else 0
    static = {
        "groups": int(keys.lookup.max()) + 1,
        "divisor": divisor,
        "table_groups": table_groups,
    }
    flat = editor.make(flat_indices, sort.inputs[0])
    made = Sorted(*editor.make_all(sort_by_group, flat, **static))
    forms = {
        made.order: (source, numbers),
        made.tokens: (source, numbers // divisor),
        made.places: (source.inverse, numbers),
    }
    for value, known in followers:
        if (new := next((x for x in forms if known.equals(*forms[x])), None)) is not None:
            editor.replace(value, new)
    editor.replace(sort.outputs[0], editor.make(take, flat, made.order))
    for sizes in counts:
        length = editor.graph.avals[sizes].size
        editor.replace(sizes, editor.make(_resized, made.sizes, length=length))
    for step, gemm in tiled.items():
        groups = gemm.groups and replace(gemm.groups, tiles=view_of(editor, made.tiles))
        results = multiply(editor.at(step), replace(gemm, groups=groups))
        for old, new in zip(step.outputs, results, strict=True):
            editor.replace(old, new)


def _products_by_rows(gemms: Mapping[Step, Gemm], sizes: Sequence[int]) -> dict[Step, Gemm]:
    """Returns the products that keep their rows, and have one of these as their sizes."""
    return {
        step: gemm
        for step, gemm in gemms.items()
        if (groups := gemm.groups) and groups.sizes.value in sizes and not groups.has_row_offset
        if groups.rows in gemm.out and groups.rows == gemm.lhs.labels[0]
    }


def _followers(
    editor: Editor, source: Source, steps: Sequence[Step]
) -> Iterator[tuple[int, Known]]:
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
    return (
        is_count
        and _unsorted(editor, places).equals(*keys)
        and not (clips and not keys.lies_in(aval.size))
    )


def _unsorted(editor: Editor, keys: Known) -> Known:
    """Returns the keys as they were before a sort or a permutation, which changes no count."""
    step = editor.graph.producers.get(keys.source.value) if keys.source else None
    if step is None or step.name not in ("gather", "sort") or not keys.is_iota:
        return keys
    if step.name == "gather":
        (operand, places), avals = step.inputs, editor.graph.avals
        is_whole = editor.indices.permutation(places) and avals[places].size == avals[operand].size
        return (editor.indices.of(operand) if is_whole else None) or keys
    assert keys.source is not None
    return editor.indices.of(step.inputs[step.outputs.index(keys.source.value)]) or keys


def _resized(sizes: jax.Array, *, length: int) -> Any:
    return sizes[:length] if length <= len(sizes) else jnp.pad(sizes, (0, length - len(sizes)))


def _inverse(order: jax.Array) -> jax.Array:
    """A scatter takes a fraction of a sort's time."""
    numbers = lax.iota(np.int32, len(order))
    return jnp.zeros_like(numbers).at[order].set(numbers, unique_indices=True)
