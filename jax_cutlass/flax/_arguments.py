"""The arguments that the layers share."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import lecun_normal
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src.frontend.quantized import in_bfloat16
from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.quantized.array import QuantizedArray
from jax_cutlass._src.quantized.moves import with_dtype

Activation = Callable[[jax.Array], jax.Array]
Metadata = Mapping[str, Any] | None
Sharding = NamedSharding | PartitionSpec | None

KERNEL_INIT = lecun_normal()


def or_default(metadata: Metadata, default: Metadata) -> Metadata:
    return default if metadata is None else metadata


def checked_activation(activation: Activation) -> Activation:
    if not callable(activation):
        raise TypeError(f"activation must be a function such as jax.nn.gelu, not {activation!r}")
    return activation


def apply_layer(
    layer: Callable[..., jax.Array], inputs: jax.Array, sharding: Sharding
) -> jax.Array:
    """A layer that the user put in place of ours may not take `out_sharding`."""
    return layer(inputs) if sharding is None else layer(inputs, out_sharding=sharding)


def promoted(promote_dtype: Callable[..., Any], inputs: Any, layer: Any, dtype: Any) -> Any:
    """Returns the inputs, and the layer's kernel and bias, in one type. Quantised codes stay."""
    kernel, bias = layer.kernel[...], None if layer.bias is None else layer.bias[...]
    if not isinstance(kernel, QuantizedArray):
        return promote_dtype((inputs, kernel, bias), dtype=dtype)
    like = jnp.zeros((), in_bfloat16([inputs, kernel])[1].dtype)
    inputs, like, bias = promote_dtype((inputs, like, bias), dtype=dtype)
    return (
        inputs,
        with_dtype(kernel, like.dtype) if like.dtype.name in NARROW_TYPES else kernel,
        bias,
    )
