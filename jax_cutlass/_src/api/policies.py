"""`jax.checkpoint` policies that know our products as well as JAX's."""

from typing import Any

from jax import checkpoint_policies
from jax.extend.core import Primitive

from jax_cutlass._src.primitives.fused import fused_p
from jax_cutlass._src.primitives.plain import product_p

_PRODUCTS = (product_p, fused_p)


def dots_saveable(primitive: Primitive, /, *avals: Any, **params: Any) -> bool:
    """Saves our products, and all that `jax.checkpoint_policies.dots_saveable` saves.

    Of a product with an epilogue it saves what the kernel writes and the backward pass reads.
    """
    return primitive in _PRODUCTS or checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: Primitive, /, *avals: Any, **params: Any) -> bool:
    """As `dots_saveable`, but only for products in which no axis pairs the two operands.

    So it saves a layer's `x @ w` whatever the rank of `x`, and recomputes attention's scores.
    """
    if primitive in _PRODUCTS:
        return not params["product"].contraction.batch
    return bool(checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params))
