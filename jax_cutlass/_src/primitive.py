"""The primitive for products without an epilogue, and its rules."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.model.contraction import Contraction
from jax_cutlass._src.scaled_sum import is_scaled_sum
from jax_cutlass._src.sharding.rule import lower


class _ProductPrimitive(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        """Notes which operands are scaled sums, since no later rule can see where they came from.

        The cotangent of such an operand goes to that sum alone, which may therefore take over the
        backward product without its being computed twice.
        """
        product = params["product"]
        sides = itertools.compress(("lhs", "rhs"), map(is_scaled_sum, operands))
        if (scaled := product.scaled.union(sides)) != product.scaled:
            product = dataclasses.replace(product, scaled=scaled)
        return super().bind(*operands, product=product)


product_p = _ProductPrimitive("jax_cutlass_product")


def multiply(product: Product, *operands: jax.Array) -> jax.Array:
    """The operands are the two matrices, and then a ragged product's sizes."""
    result: jax.Array = product_p.bind(*compat.vary_together(*operands), product=product)
    return result


@functools.lru_cache(maxsize=1024)
def _jitted(product: Product) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(multiply, product))


def _run_eagerly(*operands: jax.Array, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(product)(*operands)


def product_aval(*operands: Any, product: Product) -> Any:
    shape = product.result_shape([operand.shape for operand in operands])
    return compat.result_aval(
        operands[0], shape, product.dtype, product.weak_type, product.out_sharding
    )


def product_tangent(product: Product, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """None if neither matrix has a tangent."""
    (lhs, rhs, *sizes), (lhs_dot, rhs_dot, *_) = primals, tangents
    pairs = [(lhs_dot, rhs), (lhs, rhs_dot)]
    moving = (pair for pair in pairs if not any(isinstance(x, ad.Zero) for x in pair))
    terms = [multiply(product, *pair, *sizes) for pair in moving]
    return functools.reduce(ad.add_jaxvals, terms) if terms else None


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    result = product_p.bind(*primals, product=product)
    tangent = product_tangent(product, primals, tangents)
    return result, ad.Zero(jax.typeof(result)) if tangent is None else tangent


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *sizes: Any, product: Product) -> list[Any]:
    labels = product.contraction
    for_lhs = ad.is_undefined_primal(lhs)
    target = (lhs if for_lhs else rhs).aval
    scaled = frozenset(["out"] if ("lhs" if for_lhs else "rhs") in product.scaled else [])
    backward = dataclasses.replace(
        product,
        preferred_dtype=product.cotangent_dtype or product.preferred_dtype,
        dtype=target.dtype,
        weak_type=target.weak_type,
        cotangent_dtype=None,
        scaled=scaled,
        out_sharding=product.out_sharding
        and product.out_sharding.update(spec=target.sharding.spec),
    )

    def gradient(left: jax.Array, right: jax.Array, contraction: Contraction) -> jax.Array:
        if product.ragged and left.dtype != right.dtype and product.allows_tf32:
            # XLA cannot take over as it does for dense operands of two types, and SIMT is slow.
            left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        return multiply(dataclasses.replace(backward, contraction=contraction), left, right, *sizes)

    gradients: list[Any] = [None] * (2 + len(sizes))
    if isinstance(cotangent, ad.Zero):
        return gradients
    if product.cotangent_dtype is not None:
        cotangent = cotangent.astype(product.cotangent_dtype)
    if for_lhs:
        gradients[0] = gradient(cotangent, rhs, Contraction(labels.out, labels.rhs, labels.lhs))
    else:
        gradients[1] = gradient(lhs, cotangent, Contraction(labels.lhs, labels.out, labels.rhs))
    return gradients


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int]:
    mesh_axis = compat.mapped_mesh_axis(operands, axes)
    lhs, rhs, *sizes = operands
    if maps_sizes := bool(sizes) and axes[2] is not None:
        sizes = [jnp.moveaxis(sizes[0], axes[2] or 0, 0)]
    mapped = product.mapped(axes[0], axes[1], mesh_axis, sizes=maps_sizes)
    return multiply(mapped, lhs, rhs, *sizes), 0


product_p.def_impl(_run_eagerly)
product_p.def_abstract_eval(product_aval)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
# A cacheable rule is lowered as a function, and cannot see where its operands come from.
mlir.register_lowering(product_p, lower, cacheable=False)
