"""Finds the reductions of a region's values that its kernel can take over.

Most read such a value directly. Others come after steps that need an earlier reduction's result, as
a softmax's sum needs the maximum. These identities move them before such steps, where `c` is
constant along the reduced axes:

    sum(exp(z - c))         = exp(max(z) - c) * sum(exp(z - max(z)))
    f(z, c)[label]          = f(z[label], c)
    sum(one_hot * f(z, c))  = f(z[label], c)

A sum with other weights stays with XLA. Moving `c` out of it would cancel badly for large values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from jax_cutlass._src.ir.dtypes import FLOAT_TYPES, VALUE_TYPES
from jax_cutlass._src.ir.reduction import Kind, Reduction
from jax_cutlass._src.ir.sizes import MAX_EXTENT
from jax_cutlass._src.program.growth import Growth
from jax_cutlass._src.program.rows import first_along, is_constant_along, is_label, one_hot_label
from jax_cutlass._src.program.uses import Uses, is_exact

_KINDS: dict[str, Kind] = {
    "argmax": "argmax",
    "argmin": "argmin",
    "reduce_and": "min",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_sum": "sum",
    "top_k": "top_k",
}
_MAX_K = 32
_MAX_PATH = 8

Axes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Reduced:
    """A step whose outputs follow from a reduction in the kernel."""

    step: Step
    source: int  # This is the value of the region from which it follows,
    path: Sequence[Step]  # and these steps lead from there to it.
    axes: Axes
    reduction: Reduction
    # It takes the reduction's results, which keep the source's rank, and then the arguments.
    finish: Callable[..., Sequence[Any]]
    arguments: Sequence[int] = ()
    prefix: Sequence[Step] = ()  # The kernel runs these on the source, and reduces the last.
    places: int | None = None  # A pick has its labels here, clamped and in the form of `rows_of`.

    @property
    def is_optional(self) -> bool:
        """Returns whether XLA has it for little once the source is stored anyway."""
        return self.places is not None

    def rows_of(self, labels: jax.Array, graph: Graph) -> jax.Array:
        """Returns the labels with the source's shape, but for a size of 1 along the axis."""
        shape = enumerate(graph.avals[self.source].shape)
        rows = [1 if axis in self.axes else size for axis, size in shape]
        if self.step.name == "gather":
            return labels.reshape(rows)
        return jnp.broadcast_to(first_along(labels, self.axes), rows)

    @property
    def value(self) -> int:
        return self.prefix[-1].outputs[0] if self.prefix else self.source


def find_reductions(region: Growth, uses: Uses, splicer: Splicer) -> list[Reduced]:
    if region.gemm.batch_invariant or region.may_gather or region.flipped is not None:
        return []
    inside, found = set(region.steps), dict[Step, Reduced]()
    for source in region.axes:
        for *path, step in _paths([source], inside, uses):
            finder = _Finder(region, uses.graph, splicer, source, path, step)
            reduced = finder.find_earlier() or finder.find()
            if reduced and reduced.reduction.labels and not compat.is_annotated(step.equation):
                found.setdefault(step, reduced)
    return list(found.values())


def spared_steps(reductions: Sequence[Reduced], uses: Uses, also: Sequence[Step] = ()) -> set[Step]:
    """Returns the steps that no longer run if the kernel takes these reductions.

    The last of `also` is replaced too, and the others lead to it.
    """
    spared = {*(x.step for x in reductions), *also[-1:]}
    needed = {*uses.outputs, *(value for x in reductions for value in x.arguments)}
    for step in sorted(
        {*also, *(y for x in reductions for y in x.path)}, key=lambda x: -x.position
    ):
        (output,) = step.outputs
        if output not in needed and spared.issuperset(uses.users[output]):
            spared.add(step)
    return spared


def _paths(values: Sequence[int], inside: set[Step], uses: Uses) -> Iterator[list[Step]]:
    """Yields the runs of elementwise steps from the last value on, each with a step that ends it.

    The values are those of the run so far. Each step reads the last once, and none of the others.
    """
    graph, value = uses.graph, values[-1]
    for user in dict.fromkeys(uses.users[value]):
        if user.name in (*_KINDS, "gather") and user.inputs[0] == value:
            yield [user]
        elif (
            user not in inside
            and len(values) <= _MAX_PATH
            and is_elementwise(user, graph)
            and sum(x in values for x in user.inputs) == 1
            and graph.avals[user.outputs[0]].shape == graph.avals[value].shape
            and not compat.is_annotated(user.equation)
        ):
            yield from ([user, *x] for x in _paths([*values, *user.outputs], inside, uses))


def _like(array: jax.Array, other: jax.Array) -> jax.Array:
    """Returns it with the other's shape and explicit sharding, as a selection needs it."""
    sharding = compat.explicit_sharding(jax.typeof(other))
    return jnp.broadcast_to(array, other.shape, out_sharding=sharding)


@dataclass(frozen=True)
class _Finder:
    region: Growth
    graph: Graph
    splicer: Splicer
    source: int
    path: Sequence[Step]
    step: Step

    def find_earlier(self) -> Reduced | None:
        """Returns a pick, if the step sums a one-hot times another value of the region."""
        last = self.graph.producers[self.source]
        if self.path or self.step.name != "reduce_sum" or last.name not in ("mul", "select_n"):
            return None
        inner = [value for value in last.inputs if value in self.region.axes]
        return replace(self, source=inner[0], path=[last]).find() if len(inner) == 1 else None

    def find(self) -> Reduced | None:
        step, aval = self.step, self.graph.avals[self.source]
        if aval.dtype.name not in VALUE_TYPES:
            return None
        if step.name == "gather":
            return self._picked()
        if step.name == "top_k":
            axes = (step.params.get("axis", -1) % aval.ndim,)
        else:
            axes = tuple(sorted(step.params["axes"]))
        if not self.path:
            return self._direct(axes)
        return self._shifted_sum(axes) if step.name == "reduce_sum" else None

    def _reduced(self, kind: Kind, axes: Axes, finish: Any, k: int = 0, **more: Any) -> Reduced:
        own = self.region.axes[self.source]
        reduction = Reduction(kind, self.region.frame.finest([own[axis] for axis in axes]), k)
        return Reduced(self.step, self.source, self.path, axes, reduction, finish, **more)

    def _as_output(self, result: jax.Array, place: int = 0) -> jax.Array:
        aval = self.graph.avals[self.step.outputs[place]]
        return lax.reshape(result, aval.shape).astype(aval.dtype)

    def _direct(self, axes: Axes) -> Reduced | None:
        step, aval, kind = self.step, self.graph.avals[self.source], _KINDS[self.step.name]
        k, length = step.params.get("k", 0), math.prod(aval.shape[axis] for axis in axes)
        is_bitwise = step.name in ("reduce_and", "reduce_or") and aval.dtype != np.bool_
        if is_bitwise or (kind == "top_k" and not 0 < k <= _MAX_K):
            return None

        def finish(*results: jax.Array) -> list[jax.Array]:
            kept = results[1:] if kind in ("argmax", "argmin") else results
            return [self._as_output(x, i) for i, x in enumerate(kept[: len(step.outputs)])]

        reduced = self._reduced(kind, axes, finish, k)
        return None if reduced.reduction.has_indices and length > MAX_EXTENT else reduced

    def _others(self, steps: Sequence[Step]) -> list[int]:
        """Returns what these steps read beside the path."""
        own = {self.source, *(step.outputs[0] for step in self.path)}
        return list(dict.fromkeys(x for step in steps for x in step.inputs if x not in own))

    def _prefix(self, fn: Callable[..., jax.Array], others: Sequence[int]) -> list[Step]:
        """Returns the steps of `fn` that follow from its first argument, which is the source."""
        steps, _ = self.splicer.add(self.step, lambda *xs: [fn(*xs)], [self.source, *others])
        reached, kept = {self.source}, []
        for step in steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
                kept.append(step)
        return kept

    def _is_shift(self, step: Step, axes: Axes) -> bool:
        """Returns whether it passes its values on, or adds something constant along the axes."""
        others = self._others([step])
        adds = step.name == "add" or (step.name == "sub" and others == [step.inputs[1]])
        return is_exact(step, self.graph) or (
            adds and is_constant_along(self.graph, others[0], axes)
        )

    def _is_mask(self, step: Step) -> bool:
        """Returns whether it puts zeros in places that do not depend on the product."""
        if step.name != "select_n" or len(others := self._others([step])) != 2:
            return False
        is_early = others[0] == step.inputs[0] and self.region.precedes(others[0])
        return is_early and literal_of(self.graph, others[1])[0] == 0

    def _shifted_sum(self, axes: Axes) -> Reduced | None:
        path, graph = self.path, self.graph
        if any(
            graph.avals[x].dtype.name not in FLOAT_TYPES for x in (self.source, *self.step.inputs)
        ):
            return None
        count = next((i for i, x in enumerate(path) if not self._is_shift(x, axes)), len(path))
        shifts, rest = path[:count], path[count:]
        if rest and rest[0].name == "exp":
            masks = [step for step in rest[1:] if not is_exact(step, graph)]
            is_one_shift = sum(not is_exact(step, graph) for step in shifts) == 1
            fits = is_one_shift and len(masks) <= 1 and all(map(self._is_mask, masks))
            return self._sum_exp(axes, shifts, *masks) if fits else None
        scales = [x for x in rest if not (is_exact(x, graph) or self._is_mask(x))]
        if len(axes) != 1 or [x.name for x in scales] not in (["mul"], []):
            return None
        # A selection keeps its last operand where its predicate holds.
        selections = (x for x in rest if self._is_mask(x) and x.inputs[1] in self._others([x]))
        for weights in (self._others([step])[0] for step in scales or selections):
            is_whole = graph.avals[weights].shape == graph.avals[self.source].shape
            if is_whole and (label := one_hot_label(graph, weights, axes[0])) is not None:
                # Under `jit`, a zero of the encoding also stops an infinity or a NaN.
                return self._entry(axes[0], label, outside=0)
        return None

    def _sum_exp(self, axes: Axes, shifts: Sequence[Step], mask: Step | None = None) -> Reduced:
        (shift,) = (step for step in shifts if not is_exact(step, self.graph))
        arguments = [*self._others([shift]), *(mask.inputs[:1] if mask else ())]
        shape = self.graph.avals[self.source].shape

        def counted(predicate: jax.Array) -> jax.Array:
            keeps_true = mask is not None and mask.inputs[1] in self._others([mask])
            return predicate if keeps_true else ~predicate

        def masked(values: jax.Array, predicate: jax.Array) -> jax.Array:
            return lax.select(counted(predicate), values, lax.full_like(values, -np.inf))

        def finish(most: jax.Array, total: jax.Array, by: jax.Array, *predicate: Any) -> Any:
            by = first_along(by, axes).astype(most.dtype)
            total *= lax.exp(most + by if shift.name == "add" else most - by)
            if predicate:
                kept = jnp.broadcast_to(counted(*predicate), shape).any(axes, keepdims=True)
                total = jnp.where(kept, total, 0)
            return [self._as_output(total)]

        prefix = self._prefix(masked, mask.inputs[:1]) if mask else ()
        return self._reduced("sum_exp", axes, finish, arguments=arguments, prefix=prefix)

    def _picked(self) -> Reduced | None:
        """Returns `take_along_axis` of one entry from each row."""
        step, shape = self.step, self.graph.avals[self.source].shape
        numbers, label = step.params["dimension_numbers"], step.inputs[1]
        if len(numbers.start_index_map) != 1 or set(step.params["slice_sizes"]) != {1}:
            return None
        (axis,) = numbers.start_index_map
        batch = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        rows = math.prod(shape[x] for x in batch[0]), math.prod(shape) // shape[axis]
        is_ordered = all(list(own) == sorted(own) for own in batch)
        if {*rows} != {self.graph.avals[label].size} or not (
            is_ordered and is_label(self.graph, label)
        ):
            return None
        fills = step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        return self._entry(axis, label, outside=step.params["fill_value"] if fills else None)

    def _entry(self, axis: int, label: int, outside: Any) -> Reduced | None:
        """Returns the path's value at each row's label.

        A label out of range gives `outside`, or is clamped if that is None.
        """
        aval, others = self.graph.avals[self.source], self._others(self.path)
        if not all(
            self.region.precedes(x) or is_constant_along(self.graph, x, (axis,)) for x in others
        ):
            return None
        if not self.region.precedes(label):
            return None
        last = aval.shape[axis] - 1

        def finish(entry: jax.Array, labels: jax.Array, *arrays: Any) -> list[jax.Array]:
            labels = reduced.rows_of(labels, self.graph)
            places = jnp.clip(labels, 0, last)
            given = {
                value: first_along(x, (axis,))
                if is_constant_along(self.graph, value, (axis,))
                else jnp.take_along_axis(jnp.broadcast_to(x, aval.shape), places, axis, "clip")
                for value, x in zip(others, arrays, strict=True)
            }
            entry = entry.astype(aval.dtype)
            for step in self.path:
                (entry,) = step.bind(*(_like(given.get(x, entry), entry) for x in step.inputs))
            if outside is not None:
                entry = lax.select(
                    _like(places == labels, entry), entry, lax.full_like(entry, outside)
                )
            return [self._as_output(entry)]

        def clipped(labels: jax.Array) -> list[jax.Array]:
            return [jnp.clip(reduced.rows_of(labels, self.graph), 0, last).astype(np.int32)]

        reduced = self._reduced("pick", (axis,), finish, arguments=[label, *others])
        return replace(reduced, places=self.splicer.add(self.step, clipped, [label])[1][0])
