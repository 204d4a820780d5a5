"""The primitive's rules for JVP, transposition and `jet`.

A derivative of a product is the same `Gemm` with other arrays or labels. An epilogue's definition
goes through JAX's own transformations, which honour custom rules, and is then fused anew.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_cutlass._src import compat
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.primitives.gemm import bind, definition_of, fuse, gemm_p, multiply, unfused
from jax_cutlass._src.primitives.residuals import linearized
from jax_cutlass._src.primitives.scaled_sum import (
    FACTOR_DTYPE,
    partners,
    producer_behind_reshapes,
    scaled,
    scaled_sum_p,
    summed_to,
)
from jax_cutlass._src.primitives.semiring import derivative as semiring_derivative
from jax_cutlass._src.reference.product import dequantized
from jax_cutlass._src.reference.semiring import isolated
from jax_cutlass._src.trees import filled


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, gemm: Gemm) -> tuple[Any, Any]:
    # A zero tangent becomes None, which no pytree counts as a leaf.
    dots = filled(gemm, (None if isinstance(dot, ad.Zero) else dot for dot in tangents))
    gemm = filled(gemm, primals)
    if gemm.semiring:
        # If XLA recomputed an operand for each reader, the copies could round differently.
        gemm = replace(
            gemm, lhs=isolated(gemm.lhs), rhs=isolated(gemm.rhs), semiring=isolated(gemm.semiring)
        )
    if gemm.epilogue is None:
        results, result_dots = bind(gemm), [_tangent(gemm, dots)]
    else:
        inputs = [*map(_tangent, gemm.products(), dots.products()), *definition_of(dots)[1]]
        moving = [i for i, dot in enumerate(inputs) if dot is not None]
        results, linear = linearized(gemm, moving)
        result_dots = linear(*(inputs[i] for i in moving))
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval())
        if dot is None or dot.dtype == jax.dtypes.float0
        else dot
        for result, dot in zip(results, result_dots, strict=True)
    ]


def _tangent(gemm: Gemm, dots: Gemm) -> Any:
    """Returns the tangent of a product without an epilogue, or None if no operand has one."""
    gemm, (rhs_dot,) = replace(gemm, remarks=()), dots.rhs
    if gemm.semiring:
        moving = {i: dot for i, dot in enumerate(_semiring_arrays(dots)) if dot is not None}
        if not moving or not jnp.issubdtype(gemm.dtype, jnp.inexact):
            return None
        tangent = semiring_derivative.tangent(gemm, _semiring_arrays(gemm), moving)
        return None if tangent is None else tangent.astype(gemm.dtype)

    def dequantized_tangent(operand: Operand, dot: Operand) -> Operand:
        moving = {path[0].name: x for path, x in jax.tree.leaves_with_path(dot)}
        primal = {name: getattr(operand, name) for name in moving}
        _, data = jax.jvp(lambda own: dequantized(replace(operand, **own)).data, [primal], [moving])
        return Operand(data, operand.labels)

    # The activations' term keeps the weights packed. Those of scales and codes expand them.
    terms, quantization = [], gemm.quantization
    if jax.tree.leaves(dots.lhs) and quantization and not quantization.dtype:
        lhs = dequantized_tangent(gemm.lhs, dots.lhs)
        terms.append(replace(gemm, lhs=lhs, rhs=(dequantized(gemm.rhs[0]),)))
    elif dots.lhs.data is not None:
        terms.append(replace(gemm, lhs=replace(gemm.lhs, data=dots.lhs.data)))
    if jax.tree.leaves(rhs_dot) and quantization:
        rhs = dequantized_tangent(gemm.rhs[0], rhs_dot)
        terms.append(replace(gemm, lhs=dequantized(gemm.lhs), rhs=(rhs,)))
    elif rhs_dot.data is not None:
        terms.append(replace(gemm, rhs=(replace(gemm.rhs[0], data=rhs_dot.data),)))
    return functools.reduce(ad.add_jaxvals, map(multiply, terms)) if terms else None


def _semiring_arrays(gemm: Gemm) -> list[Any]:
    semiring: Any = gemm.semiring
    return [gemm.lhs.data, gemm.rhs[0].data, *semiring.multiply.definition.arguments]


def _transpose(cotangents: Sequence[Any], *leaves: Any, gemm: Gemm) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(leaves) if ad.is_undefined_primal(x)}
    if gemm.semiring:
        raise NotImplementedError("a semiring product is not linear, so it has no transpose")
    if gemm.epilogue:  # Only a user's linear code gets here, such as a `custom_jvp` rule.

        def of_linear(values: dict[int, Any]) -> list[Any]:
            return unfused(filled(gemm, (values.get(i, x) for i, x in enumerate(leaves))))

        (found,) = jax.linear_transpose(of_linear, linear)([*map(ad.instantiate_zeros, cotangents)])
    else:
        position, target = next(iter(linear.items()))
        is_zero = isinstance(cotangents[0], ad.Zero) or target.dtype == jax.dtypes.float0
        found = (
            {} if is_zero else {position: _gradient(filled(gemm, leaves), cotangents[0], target)}
        )
    return [found.get(i) for i in range(len(leaves))]


def _gradient(gemm: Gemm, cotangent: jax.Array, target: Any) -> jax.Array:
    """Returns the cotangent of the operand that is undefined, whose type is `target`."""
    if gemm.cotangent_dtype is not None:
        cotangent = cotangent.astype(gemm.cotangent_dtype)
    given, for_lhs = Operand(cotangent, gemm.out), ad.is_undefined_primal(gemm.lhs.data)
    lhs, rhs, wanted = (given, *gemm.rhs, gemm.lhs) if for_lhs else (gemm.lhs, given, *gemm.rhs)
    # As in JAX, a strongly typed factor makes a gradient strong, unless that is then cast.
    is_weak = gemm.dtype != target.dtype or all(jax.typeof(x.data).weak_type for x in (lhs, rhs))
    backward = replace(
        gemm,
        lhs=replace(lhs, is_scaled_sum=False),
        rhs=(replace(rhs, is_scaled_sum=False),),
        out=wanted.labels,
        dtype=target.dtype,
        preferred_dtype=gemm.cotangent_dtype or gemm.preferred_dtype,
        weak_type=target.weak_type and is_weak,
        out_sharding=gemm.out_sharding and gemm.out_sharding.update(spec=target.sharding.spec),
        cotangent_dtype=None,
        feeds_scaled_sum=wanted.is_scaled_sum,
        remarks=(),
    )
    if gemm.groups and lhs.dtype != rhs.value_dtype and gemm.allows_tf32:
        # XLA cannot take over as it does for dense operands of two types, and SIMT is slow.
        backward = backward.with_operands(_in_float32)
    return multiply(backward)


def _in_float32(operand: Operand) -> Operand:
    if operand.quantization:
        return replace(operand, quantization=operand.quantization._replace(dtype="float32"))
    return replace(operand, data=operand.data.astype(jnp.float32))


def _transpose_scaled_sum(cotangent: Any, *operands: Any) -> list[Any]:
    """If a product makes the cotangent for this sum alone, the factors become its epilogue."""
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    factors = [partners(operands)[i] for i in linear]

    def finish(accumulator: jax.Array) -> list[jax.Array]:
        return [scaled(accumulator, factor).astype(FACTOR_DTYPE) for factor in factors]

    if gemm := _product_of(cotangent, factors):
        # That leaves the plain product dead, for JAX or XLA to remove.
        is_narrow = gemm.lhs.dtype == gemm.rhs[0].dtype == FACTOR_DTYPE.name
        narrow, wide = FACTOR_DTYPE if is_narrow else None, jnp.dtype(jnp.float32)
        gemm = replace(gemm, dtype=wide, cotangent_dtype=narrow, feeds_scaled_sum=False)
        if gemm.shape != cotangent.shape:
            factors = [factor.reshape(gemm.shape) for factor in factors]
        results = [result.reshape(cotangent.shape) for result in fuse(gemm, finish).bind()]
    else:
        results = finish(cotangent)
    found = dict(zip(linear, map(summed_to, results, linear.values()), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _product_of(cotangent: Any, factors: Sequence[Any]) -> Gemm | None:
    """Returns the product that makes a scaled sum's cotangent, if it can apply the factors."""
    name, leaves, params = producer_behind_reshapes(cotangent) or ("", (), {})
    if name != gemm_p.name or not params["gemm"].feeds_scaled_sum:
        return None
    gemm: Gemm = filled(params["gemm"], leaves)
    # Of ragged products, only a plain `ragged_dot` and its input's gradient take an epilogue.
    if gemm.groups and (gemm.groups.mapped or gemm.out[0] != gemm.groups.rows):
        return None
    may_reshape = not gemm.out_sharding and all(x.shape == cotangent.shape for x in factors)
    return gemm if gemm.shape == cotangent.shape or may_reshape else None


def _series(primals: Sequence[Any], series: Sequence[Any], *, gemm: Gemm) -> tuple[Any, Any]:
    """Returns the results and their Taylor coefficients."""
    if gemm.semiring or gemm.quantization:
        raise NotImplementedError(
            "jet has no rule for a semiring or a quantised product; use nested jax.jvp instead"
        )
    gemm, terms = filled(gemm, primals), filled(gemm, series)

    def expansion(product: Gemm, own: Gemm) -> tuple[jax.Array, list[jax.Array]]:
        sides = zip((product.lhs, *product.rhs), (own.lhs, *own.rhs), strict=True)
        lhs, rhs = ([x, *(replace(x, data=term) for term in more.data)] for x, more in sides)

        def coefficient(order: int) -> jax.Array:
            pairs = (replace(product, lhs=lhs[i], rhs=(rhs[order - i],)) for i in range(order + 1))
            return functools.reduce(jnp.add, map(multiply, pairs))

        return coefficient(0), list(map(coefficient, range(1, len(lhs))))

    inputs = list(map(expansion, gemm.products(), terms.products()))
    if gemm.epilogue is None:
        return [inputs[0][0]], [inputs[0][1]]
    epilogue, arguments = definition_of(gemm)
    inputs += zip(arguments, definition_of(terms)[1], strict=True)
    return compat.taylor_series(epilogue, *zip(*inputs, strict=True))


ad.primitive_jvps[gemm_p] = _jvp
ad.primitive_transposes[gemm_p] = _transpose
ad.primitive_transposes[scaled_sum_p] = _transpose_scaled_sum
compat.set_jet_rule(gemm_p, _series)
