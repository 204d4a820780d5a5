"""The primitive for products without an epilogue, and its rules."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.model.contraction import Contraction
from jax_cutlass._src.primitives.scaled_sum import is_scaled_sum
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
    """The operands are the two matrices, and then the product's extras."""
    result: jax.Array = product_p.bind(*product.vary_together(operands), product=product)
    return result


@functools.lru_cache(maxsize=1024)
def _jitted(product: Product) -> Callable[..., jax.Array]:
    return compat.jit_of_primitive(functools.partial(multiply, product), product_p)


def _run_eagerly(*operands: jax.Array, product: Product) -> jax.Array:
    with jax.disable_jit(False):
        return _jitted(product.by_value())(*operands)


def product_aval(*operands: Any, product: Product) -> Any:
    shape = product.result_shape([operand.shape for operand in operands])
    return compat.result_aval(
        operands[0], shape, product.dtype, product.weak_type, product.out_sharding
    )


def product_tangent(product: Product, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """None if no operand has a tangent."""
    if product.semiring:
        tangent = product.expression().tangent(primals, tangents)
        return None if tangent is None else tangent.astype(product.dtype)
    terms = (_quantized_terms if product.quantization else _terms)(product, primals, tangents)
    return functools.reduce(ad.add_jaxvals, terms) if terms else None


def _terms(product: Product, primals: Sequence[Any], tangents: Sequence[Any]) -> list[jax.Array]:
    (lhs, rhs, *extras), (lhs_dot, rhs_dot, *_) = primals, tangents
    pairs = [(lhs_dot, rhs), (lhs, rhs_dot)]
    moving = (pair for pair in pairs if not any(isinstance(x, ad.Zero) for x in pair))
    return [multiply(product, *pair, *extras) for pair in moving]


def _quantized_terms(
    product: Product, primals: Sequence[Any], tangents: Sequence[Any]
) -> list[jax.Array]:
    """The activations' term keeps the weights packed. Those of scales and codes expand them."""
    lhs_dot, *other_dots = tangents
    terms, still = [], ad.Zero(jax.typeof(primals[0]))
    if product.quantization and product.quantization.values:
        terms = _terms(product, primals, (lhs_dot, still))
        tangents = (still, *other_dots)
    if all(isinstance(tangent, ad.Zero) for tangent in tangents):
        return terms

    def expanded(side: int, arrays: list[Any], dots: list[Any]) -> tuple[Any, Any]:
        expand = functools.partial(product.expanded, side)
        if all(isinstance(dot, ad.Zero) for dot in dots):
            return expand(*arrays), still
        moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, ad.Zero)}
        return jax.jvp(
            lambda own: expand(*(own.get(i, array) for i, array in enumerate(arrays))),
            [{i: arrays[i] for i in moving}],
            [moving],
        )

    pairs = map(expanded, (0, 1), product.sides(primals), product.sides(tangents))
    return terms + _terms(product.dense, *zip(*pairs, strict=True))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    result = product_p.bind(*primals, product=product)
    tangent = product_tangent(product, primals, tangents)
    return result, ad.Zero(jax.typeof(result)) if tangent is None else tangent


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *extras: Any, product: Product) -> list[Any]:
    if product.semiring:
        raise NotImplementedError("a semiring product is not linear, so it has no transpose")
    labels = product.contraction
    for_lhs = ad.is_undefined_primal(lhs)
    target = (lhs if for_lhs else rhs).aval
    scaled = frozenset(["out"] if ("lhs" if for_lhs else "rhs") in product.scaled else [])
    backward = dataclasses.replace(
        product,
        preferred_dtype=product.cotangent_dtype or product.preferred_dtype,
        dtype=target.dtype,
        cotangent_dtype=None,
        scaled=scaled,
        out_sharding=product.out_sharding
        and product.out_sharding.update(spec=target.sharding.spec),
    )

    def gradient(left: jax.Array, right: jax.Array, contraction: Contraction) -> jax.Array:
        if product.ragged and left.dtype != right.dtype and product.allows_tf32:
            # XLA cannot take over as it does for dense operands of two types, and SIMT is slow.
            left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        # As in JAX, a strongly typed factor makes a gradient strong, unless that is then cast.
        is_cast = product.dtype != target.dtype
        weak = target.weak_type and (is_cast or all(jax.typeof(x).weak_type for x in (left, right)))
        own = dataclasses.replace(backward, contraction=contraction, weak_type=weak)
        return multiply(own, left, right, *extras)

    gradients: list[Any] = [None] * (2 + len(extras))
    if isinstance(cotangent, ad.Zero) or target.dtype == jax.dtypes.float0:
        return gradients
    if product.cotangent_dtype is not None:
        cotangent = cotangent.astype(product.cotangent_dtype)
    if for_lhs:
        gradients[0] = gradient(cotangent, rhs, Contraction(labels.out, labels.rhs, labels.lhs))
    else:
        gradients[1] = gradient(lhs, cotangent, Contraction(labels.lhs, labels.out, labels.rhs))
    return gradients


def product_series(
    primals: Sequence[Any], series: Sequence[Sequence[Any]], *, product: Product
) -> tuple[jax.Array, list[jax.Array]]:
    """The result and its Taylor coefficients, for `jet`."""
    if product.semiring or product.quantization:
        raise NotImplementedError(
            "jet has no rule for a semiring or a quantised product; use nested jax.jvp instead"
        )
    lhs, rhs = ([primals[side], *series[side]] for side in (0, 1))

    def coefficient(order: int) -> jax.Array:
        terms = (multiply(product, lhs[i], rhs[order - i], *primals[2:]) for i in range(order + 1))
        return functools.reduce(jnp.add, terms)

    result, *coefficients = map(coefficient, range(len(lhs)))
    return result, coefficients


def mapped_first(
    product: Product, matrices: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[list[jax.Array], list[int | None]]:
    """For a quantised product. If `vmap` maps any array of one side, all have that axis first."""
    size = next((x.shape[i] for x, i in zip(matrices, axes, strict=True) if i is not None), 0)
    lhs, _ = product.sides(product.members(range(len(matrices)))[0])
    mapped = {i in lhs for i, axis in enumerate(axes) if axis is not None}

    def moved(i: int, axis: int | None) -> tuple[jax.Array, int | None]:
        if axis is not None:
            return jnp.moveaxis(matrices[i], axis, 0), 0
        return (
            (lax.broadcast(matrices[i], [size]), 0) if (i in lhs) in mapped else (matrices[i], None)
        )

    arrays, firsts = zip(*map(moved, range(len(axes)), axes), strict=True)
    return list(arrays), list(firsts)


def in_turn(fn: Callable[..., Any], operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """`vmap` as a loop, for a semiring whose function changes along the mapped axis."""
    mesh_axis = compat.mapped_mesh_axis(operands, axes)

    def split_first(array: jax.Array, over: Any) -> Any:
        sharding = jax.typeof(array).sharding
        spec = jax.P(over, *sharding.spec[1:])
        return jax.sharding.reshard(array, sharding.update(spec=spec)) if mesh_axis else array

    mapped = {
        i: split_first(jnp.moveaxis(operands[i], a, 0), None)
        for i, a in enumerate(axes)
        if a is not None
    }
    results = lax.map(lambda own: fn(*(own.get(i, x) for i, x in enumerate(operands))), mapped)
    return jax.tree.map(lambda result: split_first(result, mesh_axis), results)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int]:
    if product.semiring and any(axis is not None for axis in axes[2:]):
        return in_turn(functools.partial(multiply, product), operands, axes), 0
    mesh_axis = compat.mapped_mesh_axis(operands, axes)
    if product.quantization:
        operands, axes = mapped_first(product, operands, axes)
    lhs, rhs, *extras = operands
    if maps_sizes := bool(product.ragged) and axes[2] is not None:
        extras = [jnp.moveaxis(extras[0], axes[2] or 0, 0)]
    mapped = product.mapped(axes[0], axes[1], mesh_axis, sizes=maps_sizes)
    return multiply(mapped, lhs, rhs, *extras), 0


product_p.def_impl(_run_eagerly)
product_p.def_abstract_eval(product_aval)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
compat.set_jet_rule(product_p, product_series)
# A cacheable rule is lowered as a function, and cannot see where its operands come from.
mlir.register_lowering(product_p, lower, cacheable=False)
