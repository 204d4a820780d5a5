"""`moe`: a whole mixture-of-experts layer.

It is plain JAX around `ragged_dot`, so JAX's own rules transform it. program/experts/ then turns it
into the same kernels as any such layer under `accelerate`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_cutlass._src import compat
from jax_cutlass._src.api.products import ragged_dot
from jax_cutlass._src.frontend.call import Implementation, check_options
from jax_cutlass._src.frontend.fused_call import call_fused
from jax_cutlass._src.ir.sizes import MAX_EXTENT
from jax_cutlass._src.quantized.array import QuantizedArray

OneOrPair = ArrayLike | tuple[ArrayLike, ArrayLike]

_PRE_ACTIVATION = "jax_cutlass_pre_activation"


def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    up: OneOrPair,
    down: ArrayLike,
    *,
    activation: Callable[..., jax.Array] = jax.nn.silu,
    up_bias: OneOrPair | None = None,
    down_bias: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns for each token the weighted sum of its experts' `activation(x @ up) @ down`.

    The result has the promoted dtype of `x`, `up` and `down`. Its gradient saves only the arguments
    and the pre-activations.

    Args:
        x: The tokens, of shape (..., width).
        expert_ids: Each token's experts, of shape (..., k). An id that is negative or out of range
            contributes nothing, whatever its weight.
        expert_weights: The routing weights, which broadcast to that shape.
        up: The experts' first weights, of shape (experts, width, hidden), or a pair `(gate, up)`.
        down: Their second weights, of shape (experts, hidden, out).
        activation: An elementwise function, whose argument has at least 32 bits. With a pair, the
            hidden layer is `activation(gate) * up`, or `activation(gate, up)` if the function needs
            two arguments.
        up_bias: It has the shape (experts, hidden). With a pair of weights, it is a pair too.
        down_bias: It has the shape (experts, out).
        group_offset: The id of the first of these experts, if other devices have the others.
        precision, implementation: As for `ragged_dot`.
    """
    check_options(False, implementation)
    if not callable(activation):
        raise TypeError(f"activation must be a function such as jax.nn.silu, not {activation!r}")
    x, ids, experts = (
        _array(x),
        jnp.asarray(_unwrapped(expert_ids)),
        _experts(up, down, up_bias, down_bias),
    )
    _check_tokens(x, ids, weights := _array(expert_weights), experts)
    offset = None if group_offset is None else _checked_offset(group_offset)
    dtype = jnp.result_type(x, *experts.up, experts.down)
    layer = _Layer(
        _hidden_layer(activation, len(experts.up)), dtype, dtype, precision, implementation
    )
    tokens = _Tokens(x, _narrowed(ids), weights)
    shardings = map(compat.explicit_sharding, map(jax.typeof, jax.tree.leaves((tokens, experts))))
    if sharding := next(filter(None, shardings), None):
        return _on_explicit_mesh(sharding.mesh, layer, tokens, experts, offset)
    return layer(tokens, experts, offset)


class _Tokens(NamedTuple):
    x: Any
    ids: Any
    weights: Any


class _Experts(NamedTuple):
    up: Sequence[Any]
    down: Any
    up_bias: Sequence[Any]
    down_bias: Any


@dataclass(frozen=True)
class _Layer:
    hidden: Callable[..., jax.Array]
    dtype: Any  # The products have this type, and the result has the next.
    result_dtype: Any
    precision: lax.PrecisionLike
    implementation: Implementation

    def __call__(self, tokens: _Tokens, experts: _Experts, offset: Any) -> jax.Array:
        # The routing is repeated too. It takes little time, and the rewrite must see its sort.
        policy = jax.checkpoint_policies.save_only_these_names(_PRE_ACTIVATION)
        saving = jax.checkpoint(lambda *xs: self._run(*xs), prevent_cse=False, policy=policy)  # noqa: PLW0108
        return call_fused(saving, tokens, experts, offset)  # type: ignore[no-any-return]

    def _run(self, tokens: _Tokens, experts: _Experts, offset: Any) -> jax.Array:
        (*batch, k), (count, _, out) = tokens.ids.shape, experts.down.shape
        if 0 in (tokens.ids.size, count):
            return jnp.zeros((*batch, out), self.result_dtype)
        ids = tokens.ids.reshape(-1, k)
        local = ids if offset is None else ids - offset
        is_own = (ids >= 0) & (local >= 0) & (local < count)
        # The other ids come last, where no group has their rows.
        keys = lax.clamp(np.int32(0), jnp.where(is_own, local, count), np.int32(count)).ravel()
        numbers = lax.iota(np.int32, len(keys))
        owners, order = lax.sort((keys, numbers), num_keys=1)
        places, sizes = lax.sort((order, numbers), num_keys=1)[1], jnp.bincount(keys, length=count)

        def product(rows: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
            options: Any = {"precision": self.precision, "implementation": self.implementation}
            result = ragged_dot(rows, weights.astype(self.dtype), sizes, **options)
            return (
                result
                if bias is None
                else _biased(result, bias, owners, sizes, self.implementation)
            )

        # Both gathers are permutations, so even XLA's gradients add in a fixed order.
        wide = _wide(self.dtype)
        x = tokens.x.reshape(len(ids), tokens.x.shape[-1]).astype(self.dtype)
        rows = _permuted(jnp.repeat(x, k, 0), order)
        products = map(functools.partial(product, rows), experts.up, experts.up_bias)
        saved = (checkpoint_name(own, _PRE_ACTIVATION).astype(wide) for own in products)
        rows = product(self.hidden(*saved).astype(self.dtype), experts.down, experts.down_bias)
        terms = _permuted(rows, places).reshape(len(ids), k, out).astype(wide)
        weights = lax.broadcast_to_rank(tokens.weights.astype(wide), tokens.ids.ndim)
        weights = jnp.broadcast_to(weights, tokens.ids.shape).reshape(-1, k, 1)
        total = jnp.where(is_own[..., None], terms * weights, 0).sum(1)
        return lax.reshape(total.astype(self.result_dtype), (*batch, out))


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _biased(rows: Any, bias: Any, owners: Any, sizes: Any, implementation: Implementation) -> Any:
    """Adds to each row its group's bias, if it has a group."""
    own, wide = jnp.pad(bias, [(0, 1), (0, 0)])[owners], _wide(rows.dtype)
    return (rows.astype(wide) + own.astype(wide)).astype(rows.dtype)


@_biased.defjvp
def _biased_tangent(implementation: Implementation, primals: Any, tangents: Any) -> Any:
    """As a ragged product, its transpose adds in float32 and in a fixed order, unlike a scatter."""
    (rows, _, _, sizes), (rows_dot, bias_dot, _, _) = primals, tangents
    ones, matrices = jnp.ones((len(rows), 1), rows.dtype), bias_dot[:, None].astype(rows.dtype)
    spread = ragged_dot(ones, matrices, sizes, "highest", implementation=implementation)
    return _biased(*primals, implementation), rows_dot + spread


def _wide(dtype: Any) -> Any:
    return np.float64 if dtype == np.float64 else np.float32


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _on_explicit_mesh(
    mesh: Any, layer: _Layer, tokens: _Tokens, experts: _Experts, offset: Any
) -> jax.Array:
    """Has each device route its own tokens to its own part of its own experts, and then add up."""

    def axes(*entries: tuple[Any, int]) -> tuple[Any, ...]:
        """Returns the first mesh axes that split any of these axes of arrays."""
        found = (tuple(jax.tree.leaves(jax.typeof(x).sharding.spec[i])) for x, i in entries)
        return next(filter(None, found), ())

    by_expert = axes(*((x, 0) for x in (*experts.up, experts.down)))
    by_hidden = axes(*((x, 2) for x in experts.up), (experts.down, 1))
    by_hidden = tuple(axis for axis in by_hidden if axis not in by_expert)
    summed, given = by_expert + by_hidden, jax.typeof(tokens.x).sharding.spec[:-1]
    wanted = jax.NamedSharding(mesh, jax.P(*given, None))
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return compat.with_automatic_axes(layer.__call__, wanted)(tokens, experts, offset)

    def on_device(tokens: _Tokens, experts: _Experts, offset: Any) -> jax.Array:
        first = lax.axis_index(by_expert) * np.int32(len(experts.down)) if by_expert else None
        first = first if offset is None else offset if first is None else offset + first
        if by_hidden and (bias := experts.down_bias) is not None:
            experts = experts._replace(down_bias=jnp.where(lax.axis_index(by_hidden) == 0, bias, 0))
        if not summed:
            return layer(tokens, experts, first)
        wide = replace(layer, result_dtype=_wide(layer.dtype))
        return lax.psum(wide(tokens, experts, first), summed).astype(layer.dtype)  # type: ignore[no-any-return]

    by_token = jax.P(*(tuple(x for x in jax.tree.leaves(own) if x not in summed) for own in given))
    shapes = _Experts(
        [jax.P(by_expert, None, by_hidden)] * len(experts.up),
        jax.P(by_expert, by_hidden),
        [None if x is None else jax.P(by_expert, by_hidden) for x in experts.up_bias],
        None if experts.down_bias is None else jax.P(by_expert),
    )
    specs = (_Tokens(by_token, by_token, by_token), shapes, None if offset is None else jax.P())
    with jax.sharding.use_abstract_mesh(mesh):
        weights = lax.broadcast_to_rank(tokens.weights, tokens.ids.ndim)
        if weights.shape != tokens.ids.shape:
            weights = jnp.broadcast_to(weights, tokens.ids.shape, out_sharding=by_token)
        blocks = jax.sharding.reshard((tokens._replace(weights=weights), experts, offset), specs)
        names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
        run = jax.shard_map(on_device, in_specs=specs, out_specs=by_token, axis_names=names)
        return jax.sharding.reshard(run(*blocks), wanted)  # type: ignore[no-any-return]


def _hidden_layer(activation: Callable[..., Any], count: int) -> Callable[..., jax.Array]:
    """Returns the function from the pre-activations to the hidden layer."""
    takes_both = count == 2 and _needs_two_arguments(activation)

    def hidden(*given: jax.Array) -> jax.Array:
        result = activation(*given) if takes_both else activation(given[0])
        if jnp.shape(result) != given[0].shape:
            raise ValueError(
                f"activation must keep the shape {given[0].shape} of its argument, but returns "
                f"{jnp.shape(result)}; pass a gate and its partner as up=(gate, up)"
            )
        result = jnp.asarray(result).astype(given[0].dtype)
        return result * given[1] if count == 2 and not takes_both else result

    return hidden


def _needs_two_arguments(fn: Callable[..., Any]) -> bool:
    if isinstance(fn, jnp.ufunc):
        return bool(fn.nin == 2)
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return True
    return False


def _array(value: Any) -> jax.Array:
    if isinstance(value, QuantizedArray):
        raise TypeError("moe takes no QuantizedArray; pass its dequantize()")
    return jnp.asarray(value)


def _unwrapped(ids: Any) -> Any:
    """Clips NumPy's wide integers, which JAX would wrap around."""
    is_wide = isinstance(ids, np.ndarray | np.generic) and ids.dtype.kind in "iu"
    return _narrowed(ids) if is_wide else ids


def _narrowed(ids: Any) -> Any:
    """Returns them as int32. One that does not fit stays out of any range."""
    if not np.can_cast(ids.dtype, np.int32):
        ids = ids.clip(max(-1, np.iinfo(ids.dtype).min), np.iinfo(np.int32).max)
    return ids.astype(np.int32)


def _checked_offset(offset: Any) -> jax.Array:
    offset = jnp.asarray(_unwrapped(offset))
    if offset.shape not in ((), (1,)) or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"group_offset must be one integer, not {jax.typeof(offset).str_short()}")
    return _narrowed(offset).reshape(())  # type: ignore[no-any-return]


def _experts(up: Any, down: Any, up_bias: Any, down_bias: Any) -> _Experts:
    is_pair = isinstance(up, tuple | list)
    if is_pair and len(up) != 2:
        raise ValueError(f"up must be one array or a pair (gate, up), not {len(up)} arrays")
    ups, down = [*map(_array, up if is_pair else [up])], _array(down)
    if (
        up_bias is not None
        and is_pair
        and not (isinstance(up_bias, tuple | list) and len(up_bias) == 2)
    ):
        raise ValueError("with a pair (gate, up), up_bias must be a pair too")
    given = [None] * len(ups) if up_bias is None else up_bias if is_pair else [up_bias]
    *biases, down_bias = (None if x is None else _array(x) for x in (*given, down_bias))
    first = ups[0].shape
    if len(first) != 3 or ups[-1].shape != first or down.shape[:-1] != first[::2]:
        raise ValueError(
            "up and down need the shapes (experts, width, hidden) and (experts, hidden, out), not "
            f"{', '.join(str(x.shape) for x in ups)} and {down.shape}"
        )
    wanted = [
        *(("up_bias", x, first[::2]) for x in biases),
        ("down_bias", down_bias, down.shape[::2]),
    ]
    for name, bias, shape in wanted:
        if bias is not None and bias.shape != shape:
            raise ValueError(f"{name} needs the shape {shape}, not {bias.shape}")
    return _Experts(ups, down, biases, down_bias)


def _check_tokens(x: jax.Array, ids: jax.Array, weights: jax.Array, experts: _Experts) -> None:
    for name, arrays in {"x": x, **experts._asdict()}.items():
        for array in jax.tree.leaves(arrays):
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"{name} must have a floating-point dtype, not {array.dtype}")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"expert_ids must be integers, not {ids.dtype}")
    if jnp.issubdtype(weights.dtype, jnp.complexfloating):
        raise TypeError(f"expert_weights must be real, not {weights.dtype}")
    if x.shape[-1:] != (width := experts.up[0].shape[1:2]):
        raise ValueError(f"x needs the shape (..., {width[0]}) of up's rows, not {x.shape}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_ids need the tokens' shape {x.shape[:-1]} and one more axis, not {ids.shape}"
        )
    sizes = zip(weights.shape[::-1], ids.shape[::-1], strict=False)
    if weights.ndim > ids.ndim or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"expert_weights must broadcast to the shape {ids.shape}, unlike {weights.shape}"
        )
    if isinstance(ids.size, int) and ids.size > MAX_EXTENT:
        raise ValueError(f"moe takes at most {MAX_EXTENT} expert ids, not {ids.size}")
