"""The primitive for a semiring product's tangent, and for that tangent's transpose.

It carries two jaxprs of the same function. One has only products, which must all run on kernels,
since they compare their terms bit for bit. The other is plain JAX. It runs wherever one of those
products has no kernel, and it gives the higher derivatives.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_cutlass._src import compat
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.lowering.custom_call import emit
from jax_cutlass._src.lowering.routing import Setting, route
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.primitives.semiring_products import Products, SideEffectError
from jax_cutlass._src.reference.semiring import Expression
from jax_cutlass._src.trees import filled, template_of

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Derivative:
    """Its jaxprs take the primals, and then the arrays in which they are linear."""

    definition: ClosedJaxpr
    products: ClosedJaxpr
    # A tangent that is not mapped has its product's template, and the positions of what moves.
    gemm: Gemm | None = None
    moving: tuple[int, ...] = ()

    def why_not_kernels(self, setting: Setting) -> str | None:
        for equation in compat.all_equations(self.products.jaxpr):
            if equation.primitive is gemm_p:
                gemm = filled(equation.params["gemm"], (x.aval for x in equation.invars))
                if isinstance(plan := route(gemm.without_definitions(), setting), str):
                    return plan
        return None


derivative_p = Primitive("jax_cutlass_semiring_derivative")
derivative_p.multiple_results = True


def tangent(gemm: Gemm, primals: Sequence[Any], moving: Mapping[int, Any]) -> Any:
    """Returns the result's tangent, given those of the primals at some positions."""
    template, count = template_of(gemm), len(primals)

    def defined(*arrays: Any) -> list[Any]:
        dots = dict(zip(moving, arrays[count:], strict=True))
        return [Expression.of(template).tangent(arrays[:count], dots)]

    def products(*arrays: Any) -> list[Any]:
        dots = dict(zip(moving, arrays[count:], strict=True))
        return [Products(template, arrays[:count]).tangent(dots)]

    has_kernels = gemm.semiring and not gemm.semiring.obstacle
    operands = (*primals, *moving.values())
    return _bind(defined, products if has_kernels else None, operands, template, (*moving,))[0]


def _bind(
    defined: Function, products: Function | None, operands: Sequence[Any], *more: Any
) -> Sequence[Any]:
    definition = jax.make_jaxpr(defined)(*operands)
    if products and not definition.effects:
        with contextlib.suppress(SideEffectError):
            derivative = Derivative(definition, jax.make_jaxpr(products)(*operands), *more)
            return list(derivative_p.bind(*operands, derivative=derivative))
    return list(jaxpr_as_fun(definition)(*operands))


@derivative_p.def_abstract_eval
def _avals(*avals: Any, derivative: Derivative) -> Sequence[Any]:
    return list(derivative.definition.out_avals)


@derivative_p.def_impl
def _run_eagerly(*operands: Any, derivative: Derivative) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: derivative_p.bind(*xs, derivative=derivative))(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, derivative: Derivative) -> Any:
    moving = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}
    function = _of_some(derivative, primals)
    return jax.jvp(function, [{i: primals[i] for i in moving}], [moving])


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: Derivative) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(operands)) if i not in linear]

    def defined(*arrays: Any) -> list[Any]:
        given = dict(zip(known, arrays, strict=False))
        function = _of_some(derivative, list(map(given.get, range(len(operands)))))
        return jax.tree.leaves(jax.linear_transpose(function, linear)([*arrays[len(known) :]]))

    def products(*arrays: Any) -> list[Any]:
        assert derivative.gemm is not None
        count = len(operands) - len(derivative.moving)
        positions = [derivative.moving[i - count] for i in linear]
        return Products(derivative.gemm, arrays[:count]).cotangents(arrays[-1], positions)

    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    arrays = (*(operands[i] for i in known), *map(ad.instantiate_zeros, cotangents))
    results = _bind(defined, products if derivative.gemm else None, arrays)
    return list(map(dict(zip(linear, results, strict=True)).get, range(len(operands))))


def _of_some(derivative: Derivative, operands: Sequence[Any]) -> Function:
    """Returns its definition as a function of a dict, which replaces operands by their position."""
    defined = jaxpr_as_fun(derivative.definition)
    return lambda own: defined(*(own.get(i, x) for i, x in enumerate(operands)))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, derivative: Derivative) -> Any:
    jaxprs = derivative.definition, derivative.products
    defined, products = (jax.vmap(jaxpr_as_fun(x), tuple(axes)) for x in jaxprs)
    results = _bind(defined, products, operands)
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, derivative: Derivative) -> list[Any]:
    reason = derivative.why_not_kernels(Setting.of(ctx))
    jaxpr = derivative.definition if reason else derivative.products
    return emit(ctx, jaxpr_as_fun(jaxpr), values, ctx.avals_in)


ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
batching.primitive_batchers[derivative_p] = _batch
mlir.register_lowering(derivative_p, _lower, cacheable=False)
