"""The layer behind `moe`, on one device and on an explicit mesh.

It is plain JAX around `ragged_dot`, so JAX's own rules transform it. program/experts/ then turns it
into the same kernels as any such layer under `accelerate`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jax_cutlass._src import compat
from jax_cutlass._src.api.products import ragged_dot
from jax_cutlass._src.frontend.call import Implementation
from jax_cutlass._src.frontend.fused_call import call_fused
from jax_cutlass._src.frontend.interception import is_intercepted
from jax_cutlass._src.frontend.quantized import values_of
from jax_cutlass._src.quantized.array import QuantizedArray, is_quantized, viewed
from jax_cutlass._src.quantized.moves import in_view, leaf_specs

_PRE_ACTIVATION = "jax_cutlass_pre_activation"


class Tokens(NamedTuple):
    x: Any
    ids: Any
    weights: Any


class Experts(NamedTuple):
    up: Sequence[Any]
    down: Any
    up_bias: Sequence[Any]
    down_bias: Any


@dataclass(frozen=True)
class Layer:
    hidden: Callable[..., jax.Array]
    dtype: Any  # This is the products' type.
    result_dtype: Any
    precision: lax.PrecisionLike
    implementation: Implementation

    def __call__(self, tokens: Tokens, experts: Experts, offset: Any) -> jax.Array:
        # An eager call would be compiled while the library that takes its products is active, which
        # would then also take the products that JAX lowers those to.
        if is_intercepted("ragged_dot") and not compat.is_staging():
            return self._run(tokens, experts, offset)
        # The backward pass sorts again, which takes little time and lets the rewrite see the sort.
        policy = jax.checkpoint_policies.save_only_these_names(_PRE_ACTIVATION)
        saving = jax.checkpoint(lambda *xs: self._run(*xs), prevent_cse=False, policy=policy)  # noqa: PLW0108
        return call_fused(saving, tokens, experts, offset)  # type: ignore[no-any-return]

    def _run(self, tokens: Tokens, experts: Experts, offset: Any) -> jax.Array:
        (*batch, k), (count, _, out) = tokens.ids.shape, experts.down.shape
        if 0 in (tokens.ids.size, count):
            return jnp.zeros((*batch, out), self.result_dtype)
        ids = tokens.ids.reshape(-1, k)
        local = ids if offset is None else ids - offset
        is_own = (ids >= 0) & (local >= 0) & (local < count)
        # The other ids come last, where no group has their rows.
        keys = lax.clamp(np.int32(0), jnp.where(is_own, local, count), np.int32(count)).ravel()
        numbers = lax.iota(np.int32, keys.shape[0])
        owners, order = lax.sort((keys, numbers), num_keys=1)
        places, sizes = lax.sort((order, numbers), num_keys=1)[1], jnp.bincount(keys, length=count)

        def product(rows: jax.Array, weights: Any, bias: jax.Array | None) -> jax.Array:
            options: Any = {"precision": self.precision, "implementation": self.implementation}
            matrices = (
                weights if isinstance(weights, QuantizedArray) else weights.astype(self.dtype)
            )
            result: jax.Array = ragged_dot(rows, matrices, sizes, **options)
            if bias is not None:
                result = _biased(result, bias, owners, sizes, self.implementation)
            return result

        # Both gathers are permutations, so even XLA's gradients add in a fixed order.
        wide = _wide(self.dtype)
        x = tokens.x.reshape(ids.shape[0], tokens.x.shape[-1]).astype(self.dtype)
        rows = _permuted(jnp.repeat(x, k, 0), order)
        products = map(functools.partial(product, rows), experts.up, experts.up_bias)
        saved = (checkpoint_name(own, _PRE_ACTIVATION).astype(wide) for own in products)
        rows = product(self.hidden(*saved).astype(self.dtype), experts.down, experts.down_bias)
        terms = _permuted(rows, places).reshape(ids.shape[0], k, out).astype(wide)
        weights = lax.broadcast_to_rank(tokens.weights.astype(wide), tokens.ids.ndim)
        weights = jnp.broadcast_to(weights, tokens.ids.shape).reshape(-1, k, 1)
        total: jax.Array = jnp.where(is_own[..., None], terms * weights, 0).sum(1)
        return total.astype(self.result_dtype).reshape(*batch, out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _biased(rows: Any, bias: Any, owners: Any, sizes: Any, implementation: Implementation) -> Any:
    """Adds to each row its group's bias, if it has a group."""
    own, wide = _bias_by_row(bias, owners), _wide(rows.dtype)
    return (rows.astype(wide) + own.astype(wide)).astype(rows.dtype)


@_biased.defjvp
def _biased_tangent(implementation: Implementation, primals: Any, tangents: Any) -> Any:
    """As a ragged product, its transpose adds in float32 and in a fixed order, unlike a scatter."""
    (rows, _, owners, sizes), (rows_dot, bias_dot, _, _) = primals, tangents
    dtype = rows.dtype if bias_dot.dtype == rows.dtype else _wide(rows.dtype)
    if is_intercepted("ragged_dot"):  # The library would take the product for a layer.
        spread = _spread(bias_dot.astype(_wide(rows.dtype)), owners)
    else:
        ones, matrices = jnp.ones((rows.shape[0], 1), dtype), bias_dot[:, None].astype(dtype)
        spread = ragged_dot(ones, matrices, sizes, "highest", implementation=implementation)
    return _biased(*primals, implementation), rows_dot + spread.astype(rows.dtype)


def _bias_by_row(bias: jax.Array, owners: jax.Array) -> jax.Array:
    """Returns the bias of each row's group, or zeros for a row that has no group."""
    return jnp.pad(bias, [(0, 1), (0, 0)])[owners]


@jax.jit
def _spread(bias: jax.Array, owners: jax.Array) -> jax.Array:
    """Returns each row's bias, which a segmented scan copies from the first row of its group.

    The transpose then adds a group's rows in a fixed order, and scatters only one nonzero sum.
    """
    if jax.export.is_symbolic_dim(owners.shape[0]):  # A scan needs to know its length.
        is_own = jax.nn.one_hot(owners, len(bias), dtype=bool)
        return jnp.where(is_own[..., None], bias[None], 0).sum(1)

    def first(earlier: Any, later: Any) -> Any:
        return later[0], jnp.where(earlier[0] == later[0], earlier[1], later[1])

    own = _bias_by_row(bias, owners)
    spread: jax.Array = lax.associative_scan(first, (owners[:, None], own))[1]
    return spread


def _wide(dtype: Any) -> Any:
    return np.float64 if dtype == np.float64 else np.float32


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


def on_explicit_mesh(
    mesh: Any, layer: Layer, tokens: Tokens, experts: Experts, offset: Any
) -> jax.Array:
    """Has each device route its own tokens to its own part of its own experts, and then add up."""

    def like(weights: Any) -> Any:
        return jax.make_jaxpr(values_of)(weights).out_avals[0]

    def axes(*entries: tuple[Any, int]) -> tuple[Any, ...]:
        """Returns the first mesh axes that split any of these axes of arrays."""
        found = (tuple(jax.tree.leaves(like(x).sharding.spec[i])) for x, i in entries)
        return next(filter(None, found), ())

    by_expert = axes(*((x, 0) for x in (*experts.up, experts.down)))
    by_hidden = axes(*((x, 2) for x in experts.up), (experts.down, 1))
    by_hidden = tuple(axis for axis in by_hidden if axis not in by_expert)
    summed, given = by_expert + by_hidden, jax.typeof(tokens.x).sharding.spec[:-1]
    wanted = jax.NamedSharding(mesh, jax.P(*given, None))
    if has_parameters := _closes_over_arrays(layer, experts):  # Their types have explicit axes.
        by_row = [axis for axis in jax.tree.leaves(given) if axis not in by_hidden]
        options: Any = {"axes": mesh.explicit_axes, "in_sharding": jax.P(tuple(by_row), by_hidden)}
        layer = replace(layer, hidden=jax.sharding.explicit_axes(layer.hidden, **options))

    def spec_of(weights: Any, *entries: Any) -> Any:
        is_packed = isinstance(weights, QuantizedArray)
        return leaf_specs(weights, jax.P(*entries), mesh.shape) if is_packed else jax.P(*entries)

    shapes = Experts(
        [spec_of(x, by_expert, None, by_hidden) for x in experts.up],
        spec_of(experts.down, by_expert, by_hidden),
        [None if x is None else jax.P(by_expert, by_hidden) for x in experts.up_bias],
        None if experts.down_bias is None else jax.P(by_expert),
    )
    cuts_blocks = any(x is None for x in (*shapes.up, shapes.down))
    if has_parameters or cuts_blocks or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        with jax.sharding.use_abstract_mesh(mesh):
            return compat.with_automatic_axes(layer.__call__, wanted)(tokens, experts, offset)

    def with_weights(change: Callable[[Any, Any], Any], own: Experts) -> Experts:
        """Returns them with each `QuantizedArray` changed, given it and the caller's own."""
        pairs = zip((own.down, *own.up), (experts.down, *experts.up), strict=True)
        down, *up = (change(x, given) if is_quantized(x) else x for x, given in pairs)
        return own._replace(up=up, down=down)

    def on_device(tokens: Tokens, parts: Experts, offset: Any) -> jax.Array:
        experts = with_weights(in_view, parts)
        first = lax.axis_index(by_expert) * np.int32(len(experts.down)) if by_expert else None
        first = first if offset is None else offset if first is None else offset + first
        if by_hidden and (bias := experts.down_bias) is not None:
            experts = experts._replace(down_bias=jnp.where(lax.axis_index(by_hidden) == 0, bias, 0))
        if not summed:
            return layer(tokens, experts, first)
        wide = replace(layer, result_dtype=_wide(layer.dtype))
        return lax.psum(wide(tokens, experts, first), summed).astype(layer.dtype)  # type: ignore[no-any-return]

    by_token = jax.P(*(tuple(x for x in jax.tree.leaves(own) if x not in summed) for own in given))
    specs = (Tokens(by_token, by_token, by_token), shapes, None if offset is None else jax.P())
    with jax.sharding.use_abstract_mesh(mesh):
        weights = lax.broadcast_to_rank(tokens.weights, tokens.ids.ndim)
        if weights.shape != tokens.ids.shape:
            weights = jnp.broadcast_to(weights, tokens.ids.shape, out_sharding=by_token)
        packed = with_weights(lambda x, _: viewed(x), experts)
        blocks = jax.sharding.reshard((tokens._replace(weights=weights), packed, offset), specs)
        names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
        run = jax.shard_map(on_device, in_specs=specs, out_specs=by_token, axis_names=names)
        return jax.sharding.reshard(run(*blocks), wanted)  # type: ignore[no-any-return]


def _closes_over_arrays(layer: Layer, experts: Experts) -> bool:
    """`shard_map` could not give each device its part of an activation's parameters."""
    rows = jax.ShapeDtypeStruct((1, experts.down.shape[1]), _wide(layer.dtype))
    traced = jax.make_jaxpr(layer.hidden)(*[rows] * len(experts.up))
    operands = (x for equation in traced.jaxpr.eqns for x in equation.invars)
    return bool(traced.consts) or any(isinstance(x, Literal) and np.ndim(x.val) for x in operands)
