"""The primitive for dense products, and its rules."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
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


def multiply(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    result: jax.Array = product_p.bind(*compat.vary_together(lhs, rhs), product=product)
    return result


@functools.lru_cache(maxsize=1024)
def _jitted(product: Product) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return jax.jit(functools.partial(multiply, product=product))


def _run_eagerly(lhs: jax.Array, rhs: jax.Array, *, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(product)(lhs, rhs)


def product_aval(lhs: Any, rhs: Any, *, product: Product) -> Any:
    shape = product.contraction.result_shape(lhs.shape, rhs.shape)
    return compat.result_aval(lhs, shape, product.dtype, product.weak_type, product.out_sharding)


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *, product: Product) -> list[Any]:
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
        return multiply(left, right, dataclasses.replace(backward, contraction=contraction))

    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if product.cotangent_dtype is not None:
        cotangent = cotangent.astype(product.cotangent_dtype)
    if for_lhs:
        return [gradient(cotangent, rhs, Contraction(labels.out, labels.rhs, labels.lhs)), None]
    return [None, gradient(lhs, cotangent, Contraction(labels.lhs, labels.out, labels.rhs))]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int]:
    mapped = product.mapped(axes[0], axes[1], compat.mapped_mesh_axis(operands, axes))
    lhs, rhs = operands
    return multiply(lhs, rhs, mapped), 0


product_p.def_impl(_run_eagerly)
product_p.def_abstract_eval(product_aval)
ad.defjvp(
    product_p,
    lambda tangent, _, rhs, product: multiply(tangent, rhs, product),
    lambda tangent, lhs, _, product: multiply(lhs, tangent, product),
)
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
# A cacheable rule is lowered as a function, and cannot see where its operands come from.
mlir.register_lowering(product_p, lower, cacheable=False)
