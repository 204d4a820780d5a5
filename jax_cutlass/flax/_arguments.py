"""The arguments that the layers share."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.nn.initializers import lecun_normal
from jax.sharding import NamedSharding, PartitionSpec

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
