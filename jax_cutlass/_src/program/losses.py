"""Spares the pass over memory that turns a cross-entropy's logits into their gradient.

That gradient is `scale * exp(z - reference)` with a scale for each row, except at the row's label.
So the forward kernel stores the exponentials, a scatter corrects one entry in each row, and the
scale moves to the backward products' small arrays: one's result, and an operand of the other.

The scale is kept as two factors, because their product could leave float32's range. The boost
brings a row's greatest exponential to 1, and the size is the gradient there.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.ir.contraction import Contraction, Labels
from jax_cutlass._src.ir.gemm import Input
from jax_cutlass._src.program.exponentials import run_with_exponentials
from jax_cutlass._src.program.fusing import Fusion, splice
from jax_cutlass._src.program.reductions import Reduced
from jax_cutlass._src.program.rows import first_along, is_constant_along, one_hot_label
from jax_cutlass._src.program.uses import Uses, is_exact
from jax_cutlass._src.reference.elementwise import broadcast_input
from jax_cutlass._src.reference.reduction import shift_for

_MAX_STEPS = 32
# A size is raised until the label's entry is at most so many times the row's greatest other one.
_MAX_RATIO = 2.0**40


@dataclass
class Gradient:
    """The steps from a softmax's exponentials to the operand of the backward products."""

    softmax: Reduced
    pick: Reduced  # It has each row's logit at its label.
    exponentials: int
    result: int  # This is the gradient before the views,
    views: Sequence[Step]  # which only reshape, transpose and round it,
    operand: int  # and this after them.
    axis: int  # The operand has the words along this axis.
    steps: dict[Step, None] = field(default_factory=dict)  # These lead to the result, in order.
    hits: dict[int, None] = field(default_factory=dict)  # These are true at each row's label.
    constants: dict[int, None] = field(default_factory=dict)  # These are the same along a row.

    @property
    def replaced(self) -> list[Step]:
        return [*self.steps, *self.views]


def may_have_loss(uses: Uses) -> bool:
    """Returns whether some exponentials have the shape of a comparison, as of a one-hot array."""
    exp, eq = (
        {uses.graph.avals[x.outputs[0]].shape for x in uses.steps if x.name == name}
        for name in ("exp", "eq")
    )
    return not exp.isdisjoint(eq)


def find_gradient(reductions: Sequence[Reduced], uses: Uses) -> Gradient | None:
    """Returns the gradient of the region's one softmax, if it has that form.

    The program may repeat that softmax, as newer JAX does for the derivative of `logsumexp`.
    """
    softmaxes = [x for x in reductions if x.reduction.kind == "sum_exp"]
    picks = [x for x in reductions if x.reduction.kind == "pick"]
    if len(picks) != 1 or any(
        x.prefix or (x.source, x.axes) != (picks[0].source, picks[0].axes) for x in softmaxes
    ):
        return None
    return next(filter(None, (_gradient_of(x, picks[0], uses) for x in softmaxes)), None)


def _gradient_of(softmax: Reduced, pick: Reduced, uses: Uses) -> Gradient | None:
    graph = uses.graph
    is_wide = graph.avals[softmax.source].dtype.itemsize > 4
    if len(softmax.reduction.labels) != 1 or is_wide:
        return None
    (exponentials,) = (step.outputs[0] for step in softmax.path if step.name == "exp")
    chain, value = list[Step](), exponentials
    while not any(user.name == "dot_general" for user in uses.users[value]):
        users = {*uses.users[value]} - {*softmax.path, softmax.step}
        if len(users) != 1 or len(chain) > _MAX_STEPS or len((step := users.pop()).outputs) != 1:
            return None
        chain.append(step)
        (value,) = step.outputs
    count = next((i for i, x in enumerate(chain) if not is_elementwise(x, graph)), len(chain))
    result, axis = chain[count - 1].outputs[0] if count else exponentials, softmax.axes[0]
    for step in chain[count:]:
        if (axis := _axis_after(step, graph, axis)) < 0:
            return None
    gradient = Gradient(softmax, pick, exponentials, result, chain[count:], value, axis)
    products = (user for user in uses.users[value] if user.name == "dot_general")
    fits = all(_can_scale(step, value, graph) for step in products)
    return gradient if fits and _is_linear(gradient, result, uses) and gradient.hits else None


def _axis_after(step: Step, graph: Graph, axis: int) -> int:
    """Returns where a view puts an axis, or -1 if the step is no view that keeps it whole."""
    before, after = (graph.avals[x[0]] for x in (step.inputs, step.outputs))
    if step.name == "transpose":
        return int(step.params["permutation"].index(axis))
    if step.name == "reshape" and not step.params["dimensions"]:
        own = math.prod(before.shape[:axis]), before.shape[axis]
        places = [(math.prod(after.shape[:i]), size) for i, size in enumerate(after.shape)]
        return places.index(own) if own in places else -1
    return axis if _is_float_cast(step, graph) else -1


def _is_float_cast(step: Step, graph: Graph) -> bool:
    dtypes = {graph.avals[value].dtype.name for value in (*step.inputs, *step.outputs)}
    return step.name == "convert_element_type" and dtypes <= {"float32", "bfloat16"}


def _can_scale(product: Step, operand: int, graph: Graph) -> bool:
    dtypes = {graph.avals[value].dtype.name for value in product.inputs}
    is_plain = isinstance(product.params["precision"], tuple | None)
    is_plain &= not compat.is_annotated(product.equation)
    return is_plain and dtypes == {"bfloat16"} and product.inputs.count(operand) == 1


def _is_linear(gradient: Gradient, value: int, uses: Uses, *, at_label: bool = False) -> bool:
    """Returns whether the value is a row's constant times the exponentials, except at the label.

    With `at_label` it only has to be elementwise in the exponentials, the hits and the constants.
    """
    graph, axes = uses.graph, gradient.softmax.axes
    step = graph.producers.get(value)

    def is_constant(value: int) -> bool:
        if fits := is_constant_along(graph, value, axes):
            gradient.constants[value] = None
        return fits

    def is_hit(value: int) -> bool:
        label = one_hot_label(graph, value, *axes)
        is_own = label is not None and _has_same_labels(gradient.pick, label, graph)
        if fits := is_own and graph.avals[value].shape == graph.avals[gradient.result].shape:
            gradient.hits[value] = None
        return fits

    def is_linear(value: int) -> bool:
        return _is_linear(gradient, value, uses, at_label=at_label)

    if value == gradient.exponentials or is_hit(value):
        return True
    if (at_label or literal_of(graph, value)[0] == 0) and is_constant(value):
        return True
    if step is None or len(gradient.steps) > _MAX_STEPS or not is_elementwise(step, graph):
        return False
    first, *others = step.inputs
    if step.name == "select_n":
        fits = is_hit(first) and is_linear(others[0])
        fits = fits and _is_linear(gradient, others[1], uses, at_label=True)
    elif step.name == "mul" and not at_label:
        pairs = (first, others[0]), (others[0], first)
        fits = any(is_constant(x) and is_linear(y) for x, y in pairs)
    elif step.name == "div":
        fits = is_constant(others[0]) and is_linear(first)
    else:
        is_sum = step.name in ("add", "add_any", "sub", "neg", "mul") or _is_float_cast(step, graph)
        fits = is_sum and all(map(is_linear, step.inputs))
    if fits:
        gradient.steps[step] = None
    return fits


def _has_same_labels(pick: Reduced, label: int, graph: Graph) -> bool:
    """Returns whether this and the pick's labels show one array, with an entry for each row."""

    def source(value: int) -> int:
        while (step := graph.producers.get(value)) and (
            step.name in ("broadcast_in_dim", "squeeze")
            or (step.name == "reshape" and not step.params["dimensions"])
        ):
            value = step.inputs[0]
        return value

    aval = graph.avals[pick.source]
    is_whole = graph.avals[source(label)].size * aval.shape[pick.axes[0]] == aval.size
    return bool(is_whole and source(label) == source(pick.arguments[0]))


def splice_loss(fusion: Fusion, gradient: Gradient, splicer: Splicer, uses: Uses) -> None:
    """Splices in the forward kernel, which stores no logits, and the new backward products."""
    graph, softmax, pick = uses.graph, gradient.softmax, gradient.pick
    (axis,), shape = softmax.axes, graph.avals[softmax.source].shape

    def multiply(gemm: Any) -> list[jax.Array]:
        *results, stored, reference = run_with_exponentials(gemm)
        stored = fusion.as_value(stored, softmax.source, graph)
        return [*results, stored, fusion.as_rows(reference, softmax, graph)]

    made, extra = splice(fusion, splicer, uses, multiply)
    shift = next(step for step in softmax.path if not is_exact(step, graph))

    def corrected(stored: Any, reference: Any, most: Any, logit: Any, *others: Any) -> list[Any]:
        labels, by, *constants = others
        labels, by = pick.rows_of(labels, graph), first_along(by, [axis]).astype(np.float32)
        by = by if shift.name == "add" else -by
        given = [first_along(x, [axis]).astype(np.float32) for x in constants]
        most = shift_for(most)
        size = _evaluated(gradient, graph, given, jnp.exp(most + by), hit=False)
        entry = _evaluated(gradient, graph, given, jnp.exp(logit + by), hit=True)
        has_entry = (labels >= 0) & (labels < shape[axis]) & (entry != 0)
        least = jnp.maximum(abs(entry) / _MAX_RATIO, np.finfo(np.float32).tiny)
        size = jnp.where(has_entry & (abs(size) < least), least, size)
        entry = jnp.where(has_entry, entry / size, 0) * jnp.exp(most - reference)
        parts = [
            _with_entries(stored, labels, entry.astype(stored.dtype), axis),
            *(jnp.broadcast_to(factor, shape) for factor in (jnp.exp(reference - most), size)),
        ]
        for step in gradient.views:
            if step.name != "convert_element_type":
                parts = [step.bind(part)[0] for part in parts]
        return [parts[0], *(first_along(factor, [gradient.axis]) for factor in parts[1:])]

    inputs = [*extra, made[softmax][0], made[pick][0], pick.arguments[0], softmax.arguments[0]]
    _, parts = splicer.add(softmax.step, corrected, [*inputs, *gradient.constants])
    for user in uses.users[gradient.operand]:
        if user.name == "dot_general":
            side = user.inputs.index(gradient.operand)
            scaled = functools.partial(_scaled_product, user, side, gradient.axis)
            splicer.splice(user, scaled, [*parts, user.inputs[1 - side]], user.outputs)
    like = graph.producers[gradient.operand]
    splicer.splice(like, lambda *parts: [_whole(*parts)], parts, [gradient.operand])


def _whole(stored: jax.Array, boost: jax.Array, size: jax.Array) -> jax.Array:
    return (stored * boost * size).astype(stored.dtype)


def _evaluated(
    gradient: Gradient, graph: Graph, constants: Sequence[Any], exponentials: Any, *, hit: bool
) -> Any:
    """Returns the gradient in float32, for one entry of each row."""
    values = dict(zip(gradient.constants, constants, strict=True))
    values[gradient.exponentials] = exponentials
    for value in gradient.hits:
        is_bool = graph.avals[value].dtype == np.bool_
        values[value] = jnp.full(exponentials.shape, hit, bool if is_bool else np.float32)
    for step in gradient.steps:
        inputs = [jnp.broadcast_to(values[x], exponentials.shape) for x in step.inputs]
        is_cast = step.name == "convert_element_type"
        (values[step.outputs[0]],) = inputs if is_cast else step.bind(*inputs)
    return values[gradient.result]


def _with_entries(array: jax.Array, labels: jax.Array, entries: jax.Array, axis: int) -> jax.Array:
    """Returns it with one new entry in each row whose label is in range."""
    rows = tuple(i for i in range(array.ndim) if i != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), rows, tuple(range(len(rows))))
    labels, entries = lax.squeeze(labels, [axis])[..., None], lax.squeeze(entries, [axis])
    return lax.scatter(array, labels, entries, numbers, unique_indices=True, mode="drop")


def _scaled_product(product: Step, side: int, axis: int, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the product of the gradient and another operand, without making the gradient whole.

    The arrays are the exponentials, the two factors that are constant along `axis`, and the other.
    """
    stored, boost, size, other = arrays
    operands, params = [stored, other][:: 1 - 2 * side], product.params
    numbers = params["dimension_numbers"]
    labels = Contraction.from_dimension_numbers(operands[0].ndim, operands[1].ndim, numbers)
    rows, own = [label for i, label in enumerate(labels[side]) if i != axis], labels[1 - side]
    boost, size = lax.squeeze(boost, [axis]), lax.squeeze(size, [axis])
    result: Any = product.equation.outvars[0].aval

    def multiplied(dtype: Any) -> jax.Array:
        lhs, rhs = operands
        return lax.dot_general(lhs, rhs, numbers, params["precision"], dtype)

    if set(rows) <= set(labels.out):
        boosted = _times(multiplied(np.float32), labels.out, boost, rows)
        return [_times(boosted, labels.out, size, rows).astype(result.dtype)]
    if not set(rows) <= set(own):
        operands[side] = _whole(*arrays[:3])
        return [multiplied(result.dtype)]
    # Each sum's greatest term is brought to 1, so that the boost cannot take it out of range.
    terms = _times(other.astype(np.float32), own, size, rows)
    summed = [i for i, label in enumerate(own) if label not in labels.out]
    unit = abs(terms).max(summed, keepdims=True, initial=0)
    unit = jnp.where(jnp.isfinite(unit) & (unit > 0), unit, 1)
    operands[1 - side] = _times(terms / unit, own, boost, rows).astype(other.dtype)
    kept, unit = [label for label in own if label in labels.out], lax.squeeze(unit, summed)
    return [_times(multiplied(np.float32), labels.out, unit, kept).astype(result.dtype)]


def _times(array: jax.Array, labels: Labels, factor: jax.Array, own: Sequence[int]) -> jax.Array:
    """Returns the array times a factor whose labels, `own`, are among the array's."""
    return array * broadcast_input(Input(factor, tuple(own)), labels, array.shape)
