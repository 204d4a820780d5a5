"""Adds the small arrays of an expert layer's rewrite to a graph, each only once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.program.experts.indices import Indices, Source
from jax_cutlass._src.program.uses import Uses


class Editor:
    """New steps stand where `step` does, and count only if a substitute needs them."""

    def __init__(self, uses: Uses) -> None:
        self.uses, self.graph, self.step = uses, uses.graph, uses.steps[0]
        self.splicer, self.indices = Splicer(uses.graph), Indices(uses.graph)
        self._made: dict[Hashable, list[int]] = {}
        self._vectors: dict[Hashable, int] = {}

    def make(self, fn: Callable[..., jax.Array], *values: int | None, **static: Any) -> int:
        """Returns the value of `fn(*arrays, **static)`, where a missing value gives None."""
        return self.make_all(fn, *values, **static)[0]

    def make_all(self, fn: Callable[..., Any], *values: int | None, **static: Any) -> list[int]:
        key = fn, values, tuple(static.items())
        if key not in self._made:
            inputs, tree = jax.tree.flatten(values)

            def traced(*arrays: jax.Array) -> Any:
                return fn(*jax.tree.unflatten(tree, arrays), **static)

            self._made[key] = self.splicer.add(self.step, traced, inputs)[1]
        return self._made[key]

    def may_replace(self, step: Step) -> bool:
        """Returns False if the program says where or how XLA must run the step."""
        avals = [
            x for x in map(self.graph.avals.__getitem__, step.inputs) if hasattr(x, "sharding")
        ]
        is_placed = compat.runs_on_host(step.equation.ctx, avals) or any(
            map(compat.explicit_sharding, avals)
        )
        return not (is_placed or compat.is_annotated(step.equation))

    def copy(self, step: Step, inputs: Sequence[int]) -> list[int]:
        """Returns the outputs of the same step on other inputs."""
        return self.splicer.add(step, step.unscoped().bind, inputs)[1]

    def replace(self, old: int, new: int) -> None:
        """Has `new` stand for `old`, whose shape and dtype it takes."""
        aval = self.graph.avals[old]
        (self.splicer.substitutes[old],) = self.splicer.add(
            self.step, lambda x: [lax.reshape(x, aval.shape).astype(aval.dtype)], [new]
        )[1]

    def vector(self, index: int) -> int:
        """Returns these indices as an int32 vector. Equal ones are the same value, if known."""
        value, known = self.make(flat_indices, index), self.indices.of(index)
        if known is None:
            return value
        key = known.source, known.lookup.astype(np.int64).tobytes()
        return self._vectors.setdefault(key, value)

    def permutation(self, source: Source) -> int:
        order = self.make(flat_indices, source.value)
        return self.make(argsort, order) if source.is_inverse else order

    def at(self, step: Step) -> "Editor":
        self.step = step
        return self


def flat_indices(indices: jax.Array) -> jax.Array:
    return indices.ravel().astype(np.int32)


def argsort(keys: jax.Array) -> jax.Array:
    return lax.sort((keys, lax.iota(np.int32, len(keys))), num_keys=1)[1]


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns these entries of the flattened array. The indices must lie in it."""
    return array.ravel().at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _wide(indices: jax.Array) -> jax.Array:
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def are_within(indices: jax.Array, *, limit: int) -> jax.Array:
    return (_wide(indices) >= 0) & (_wide(indices) < limit)


def clamped(indices: jax.Array, *, limit: int) -> jax.Array:
    wide = _wide(indices)
    return lax.clamp(wide.dtype.type(0), wide, wide.dtype.type(limit - 1)).astype(np.int32)


def masked(array: jax.Array, mask: jax.Array | None, *, fill: float = 0) -> jax.Array:
    return array if mask is None else jnp.where(mask, array, lax.full_like(array, fill))
