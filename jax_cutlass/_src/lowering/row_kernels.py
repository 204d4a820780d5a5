"""The kernels around an expert layer's products, which choose experts, sort rows and sum them.

Their primitives exist only while a program on one device is lowered, so they have no other rules.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.ir.sizes import LISTED_TILE_ROWS, TILE_ENTRY_WORDS
from jax_cutlass._src.kernels import counting_sort, row_sum, short_top_k
from jax_cutlass._src.kernels.buffers import Argument, Result
from jax_cutlass._src.kernels.source import Launch
from jax_cutlass._src.lowering.custom_call import emit, run_launches
from jax_cutlass._src.lowering.routing import Setting
from jax_cutlass._src.runtime.backend import BACKENDS

top_k_p = Primitive("jax_cutlass_short_top_k")
sort_p = Primitive("jax_cutlass_counting_sort")
sum_p = Primitive("jax_cutlass_row_sum")
top_k_p.multiple_results = sort_p.multiple_results = sum_p.multiple_results = True


class Sorted(NamedTuple):
    """The outcome of a stable sort of a vector of keys."""

    order: Any
    tokens: Any  # This is `order // divisor`.
    places: Any  # This is the inverse of `order`.
    sizes: Any
    tiles: Any  # This is for `Groups.tiles`.


def top_k(scores: jax.Array, k: int) -> Sequence[jax.Array]:
    """Returns `lax.top_k`, within the limits in kernels/short_top_k.py."""
    return list(top_k_p.bind(scores, k=k))


def sort_by_group(keys: jax.Array, groups: int, divisor: int, table_groups: int) -> Sorted:
    """Sorts int32 keys from 0 to before `groups`, which is at most `counting_sort.MAX_KEYS`.

    Of at most `MAX_LISTED_ROWS` keys, it can list the tiles of the first `table_groups` groups.
    """
    return Sorted(*sort_p.bind(keys, groups=groups, divisor=divisor, table_groups=table_groups))


def sum_rows(
    table: jax.Array,
    terms: jax.Array,
    dtype: Any,
    weights: jax.Array | None = None,
    starts: jax.Array | None = None,
) -> jax.Array:
    """Returns `(table[terms] * weights[..., None]).sum(1)`, without the terms outside the table.

    With `starts`, the terms are a vector, of which row i has `starts[i]` to before `starts[i + 1]`.
    """
    leaves, tree = jax.tree.flatten((table, terms, weights, starts))
    (result,) = sum_p.bind(*leaves, tree=tree, dtype=np.dtype(dtype))
    return result  # type: ignore[no-any-return]


def count_below(ordered: jax.Array, limits: jax.Array) -> jax.Array:
    """Returns `jnp.searchsorted`, which newer JAX versions cannot trace during lowering."""
    counts = jnp.zeros(limits.shape, np.int32)
    for bit in reversed(range(len(ordered).bit_length())):
        more = jnp.minimum(counts, len(ordered) - 2**bit) + 2**bit
        counts = jnp.where(jnp.take(ordered, more - 1, mode="clip") < limits, more, counts)
    return counts


@top_k_p.def_abstract_eval
def _chosen_avals(scores: Any, *, k: int) -> Sequence[ShapedArray]:
    shape, dtypes = (*scores.shape[:-1], k), (scores.dtype, np.dtype(np.int32))
    return [compat.result_aval(scores, shape, dtype, False, None) for dtype in dtypes]


@sort_p.def_abstract_eval
def _sorted_avals(
    keys: Any, *, groups: int, divisor: int, table_groups: int
) -> Sequence[ShapedArray]:
    entries = keys.size if table_groups else 1
    sizes = (keys.size, keys.size, keys.size, groups, TILE_ENTRY_WORDS * entries)
    return [compat.result_aval(keys, (size,), keys.dtype, False, None) for size in sizes]


@sum_p.def_abstract_eval
def _summed_avals(*avals: Any, tree: Any, dtype: Any) -> Sequence[ShapedArray]:
    table, terms, _, starts = jax.tree.unflatten(tree, avals)
    rows = terms.shape[0] if starts is None else starts.size - 1
    return [compat.result_aval(table, (rows, table.shape[1]), dtype, False, None)]


def _sort_in_jax(keys: jax.Array, *, groups: int, divisor: int, table_groups: int) -> Sorted:
    rows = jax.lax.iota(np.int32, len(keys))
    owners, order = jax.lax.sort((keys, rows), num_keys=1)
    places, sizes = jnp.argsort(order), jnp.bincount(keys, length=groups)
    ends = jnp.cumsum(sizes)[owners]
    is_first = (rows - ends + sizes[owners]) % LISTED_TILE_ROWS == 0
    entries = (
        jnp.where(owners < table_groups, owners, -1),
        rows,
        jnp.minimum(rows + LISTED_TILE_ROWS, ends),
        jnp.full_like(rows, is_first.sum()),
    )
    (firsts,) = jnp.nonzero(is_first, size=len(keys) if table_groups else 1)
    results = (order, order // divisor, places, sizes, jnp.stack(entries, 1)[firsts].ravel())
    return Sorted(*(result.astype(np.int32) for result in results))


def _sum_in_jax(*leaves: jax.Array, tree: Any, dtype: Any) -> Sequence[jax.Array]:
    table, terms, weights, starts = jax.tree.unflatten(tree, leaves)
    rows = jnp.take(table, terms, 0, mode="clip").astype(np.float32)
    rows = rows if weights is None else rows * weights[..., None].astype(np.float32)
    rows = jnp.where(((terms >= 0) & (terms < len(table)))[..., None], rows, 0)
    if starts is None:
        return [rows.sum(1).astype(dtype)]
    owners = count_below(starts, jnp.arange(len(terms), dtype=np.int32) + 1) - 1
    return [jax.ops.segment_sum(rows, owners, len(starts) - 1).astype(dtype)]


def _sum_launches(*leaves: Argument, tree: Any, dtype: Any) -> list[Launch]:
    table, terms, weights, starts = jax.tree.unflatten(tree, leaves)
    return [row_sum.launch(table, terms, weights, starts, dtype.name)]


def _lower(
    launches_of: Callable[..., list[Launch]],
    in_jax: Callable[..., Sequence[jax.Array]],
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    **params: Any,
) -> list[Any]:
    avals: Sequence[Any] = ctx.avals_in
    arguments = [Argument(i, "an array", x.shape, x.dtype) for i, x in enumerate(avals)]
    launches, backend = launches_of(*arguments, **params), BACKENDS.get(Setting.of(ctx).platform)
    gpu = backend.gpu() if backend else ""
    if backend is None or isinstance(gpu, str) or backend.why_unavailable(launches, gpu):
        return emit(ctx, functools.partial(in_jax, **params), values, avals)
    operands = {argument: (value, None) for argument, value in zip(arguments, values, strict=True)}
    results = {Result(i): (aval, None) for i, aval in enumerate(ctx.avals_out)}
    return list(run_launches(ctx, backend, gpu, launches, operands, results).values())


def _register(primitive: Primitive, *rules: Any) -> None:
    mlir.register_lowering(primitive, functools.partial(_lower, *rules), cacheable=False)


_register(top_k_p, short_top_k.launches, jax.lax.top_k)
_register(sort_p, counting_sort.launches, _sort_in_jax)
_register(sum_p, _sum_launches, _sum_in_jax)
