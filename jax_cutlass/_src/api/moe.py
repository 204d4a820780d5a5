"""`moe`: a whole mixture-of-experts layer, and the checks of its arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutlass._src import compat
from jax_cutlass._src.api.expert_layer import Experts, Layer, Tokens, on_explicit_mesh
from jax_cutlass._src.api.products import Operand, Weights
from jax_cutlass._src.frontend.call import Implementation, check_options
from jax_cutlass._src.frontend.quantized import in_bfloat16, values_of
from jax_cutlass._src.frontend.ragged import checked_group_offset
from jax_cutlass._src.ir.sizes import MAX_EXTENT
from jax_cutlass._src.quantized.array import QuantizedArray, is_quantized

OneOrPair = ArrayLike | tuple[ArrayLike, ArrayLike]


def moe(
    x: ArrayLike,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    up: Weights,
    down: Operand,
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
        down: Their second weights, of shape (experts, hidden, out). All may be `QuantizedArray`s.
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
    _, down, *ups = in_bfloat16([x, experts.down, *experts.up])
    experts = experts._replace(up=ups, down=down)
    dtype = jnp.result_type(
        x, *(w.dtype if isinstance(w, QuantizedArray) else w for w in (*ups, down))
    )
    layer = Layer(
        _hidden_layer(activation, len(experts.up)), dtype, dtype, precision, implementation
    )
    tokens = Tokens(x, _narrowed(ids), weights)
    shardings = map(compat.explicit_sharding, map(jax.typeof, jax.tree.leaves((tokens, experts))))
    if sharding := next(filter(None, shardings), None):
        return on_explicit_mesh(sharding.mesh, layer, tokens, experts, offset)
    return layer(tokens, experts, offset)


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
    return jnp.asarray(values_of(value))


def _weights(value: Any) -> Any:
    return value if isinstance(value, QuantizedArray) else jnp.asarray(value)


def _unwrapped(ids: Any) -> Any:
    """Narrows NumPy's wide integers, which JAX would wrap around."""
    is_wide = isinstance(ids, np.ndarray | np.generic) and ids.dtype.kind in "iu"
    return _narrowed(ids) if is_wide else ids


def _narrowed(ids: Any) -> Any:
    """Returns them as int32. One that does not fit becomes the least, which selects no expert."""
    if not np.can_cast(ids.dtype, np.int32):
        limits, own = np.iinfo(np.int32), np.iinfo(ids.dtype)
        fits = ids.clip(max(limits.min, own.min), limits.max) == ids
        return ids.__array_namespace__().where(fits, ids.astype(np.int32), np.int32(limits.min))
    return ids.astype(np.int32)


def _checked_offset(offset: Any) -> jax.Array:
    offset = checked_group_offset(_unwrapped(offset))
    return _narrowed(offset).reshape(())  # type: ignore[no-any-return]


def _experts(up: Any, down: Any, up_bias: Any, down_bias: Any) -> Experts:
    is_pair = isinstance(up, tuple | list)
    if is_pair and len(up) != 2:
        raise ValueError(f"up must be one array or a pair (gate, up), not {len(up)} arrays")
    ups, down = [*map(_weights, up if is_pair else [up])], _weights(down)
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
    return Experts(ups, down, biases, down_bias)


def _check_tokens(x: jax.Array, ids: jax.Array, weights: jax.Array, experts: Experts) -> None:
    for name, arrays in {"x": x, **experts._asdict()}.items():
        for array in jax.tree.leaves(arrays, is_quantized):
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
