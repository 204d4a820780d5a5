"""The primitive for a semiring product's tangent, and for that tangent's transpose.

It carries two jaxprs of the same function. One has only products, which must all run on kernels,
since they compare their terms bit for bit. The other is plain JAX. It runs wherever one of those
products has no kernel, and it gives the higher derivatives.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_cutlass._src import compat
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.lowering.custom_call import emit
from jax_cutlass._src.lowering.routing import Setting, route
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.primitives.semiring.products import NoProductError, Products
from jax_cutlass._src.primitives.semiring.separation import SeparatedTerm
from jax_cutlass._src.reference.semiring import Expression
from jax_cutlass._src.trees import filled, template_of

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Derivative:
    """Its jaxprs take the primals, and then the arrays in which they are linear."""

    definition: ClosedJaxpr
    products: ClosedJaxpr
    # Only an unbatched tangent has this. Given the positions of some linear operands, it returns
    # the products for their cotangents. Without it, the transpose runs in XLA.
    transposed: Callable[[Sequence[int]], Function] | None = None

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
    """Returns the result's tangent, or None, given those of the primals at some positions."""
    semiring: Any = gemm.semiring
    template, term = template_of(gemm), SeparatedTerm(semiring.multiply.definition.jaxpr)
    expression = replace(Expression.of(template), multiply=term.joint)
    parts, dots = _jvp_without_zeros(_partial(term.parts, primals), primals, moving)
    leaves, tree = jax.tree.leaves(parts), jax.tree.map(lambda _: ..., parts)
    count, positions = len(leaves), list(dots)

    def split(arrays: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        return filled(tree, arrays[:count]), dict(zip(positions, arrays[count:], strict=True))

    def defined(*arrays: Any) -> list[Any]:
        return [expression.tangent(*split(arrays))]

    def products(*arrays: Any) -> list[Any]:
        own, own_dots = split(arrays)
        return [Products(template, expression, own).tangent(own_dots)]

    def transposed(linear: Sequence[int]) -> Function:
        def cotangents(*arrays: Any) -> list[Any]:
            own = Products(template, expression, filled(tree, arrays[:count]))
            return own.cotangents(arrays[-1], [positions[i - count] for i in linear])

        return cotangents

    if not dots:
        return None
    operands = (*leaves, *dots.values())
    return _bind(defined, None if semiring.obstacle else products, operands, transposed)[0]


def _jvp_without_zeros(
    function: Function, primals: Sequence[Any], moving: Mapping[int, Any]
) -> tuple[Any, dict[int, Any]]:
    """Returns the results, and by their leaves' positions the tangents that depend on `moving`."""
    at = {i: primals[i] for i in moving}
    traced, (results, _) = jax.make_jaxpr(
        lambda dots: jax.jvp(function, [at], [dots]), return_shape=True
    )(moving)
    values, count = jaxpr_as_fun(traced)(*jax.tree.leaves(moving)), len(traced.out_avals) // 2

    def depends(position: int) -> bool:
        wanted = [i == count + position for i in range(2 * count)]
        is_float = values[count + position].dtype != jax.dtypes.float0
        return is_float and any(partial_eval.dce_jaxpr(traced.jaxpr, wanted)[1])

    dots = {i: dot for i, dot in enumerate(values[count:]) if depends(i)}
    return filled(results, values[:count]), dots


def _bind(
    defined: Function,
    products: Function | None,
    operands: Sequence[Any],
    transposed: Callable[[Sequence[int]], Function] | None = None,
) -> Sequence[Any]:
    """Binds the primitive, or else evaluates the definition. A custom rule may call for that."""
    definition = jax.make_jaxpr(defined)(*operands)
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in definition.consts)
    if products and not (definition.effects or has_tracers):
        with contextlib.suppress(NoProductError):
            derivative = Derivative(definition, jax.make_jaxpr(products)(*operands), transposed)
            return list(derivative_p.bind(*operands, derivative=derivative))
    return list(jaxpr_as_fun(definition)(*operands))


def _partial(function: Function, arguments: Sequence[Any]) -> Function:
    """Returns it as a function of a dict, which replaces some arguments by their positions."""
    return lambda own: function(*(own.get(i, x) for i, x in enumerate(arguments)))


@derivative_p.def_abstract_eval
def _avals(*avals: Any, derivative: Derivative) -> Sequence[Any]:
    return list(derivative.definition.out_avals)


@derivative_p.def_impl
def _run_eagerly(*operands: Any, derivative: Derivative) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: derivative_p.bind(*xs, derivative=derivative))(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, derivative: Derivative) -> Any:
    moving = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}
    function = _partial(jaxpr_as_fun(derivative.definition), primals)
    return jax.jvp(function, [{i: primals[i] for i in moving}], [moving])


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: Derivative) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(operands)) if i not in linear]

    def defined(*arrays: Any) -> list[Any]:
        given = dict(zip(known, arrays, strict=False))
        function = _partial(
            jaxpr_as_fun(derivative.definition), [*map(given.get, range(len(operands)))]
        )
        return jax.tree.leaves(jax.linear_transpose(function, linear)([*arrays[len(known) :]]))

    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    arrays = (*(operands[i] for i in known), *map(ad.instantiate_zeros, cotangents))
    products = derivative.transposed([*linear]) if derivative.transposed else None
    results = _bind(defined, products, arrays)
    return list(map(dict(zip(linear, results, strict=True)).get, range(len(operands))))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, derivative: Derivative) -> Any:
    jaxprs = derivative.definition, derivative.products
    defined, products = (jax.vmap(jaxpr_as_fun(x), tuple(axes)) for x in jaxprs)
    results = _bind(defined, products, operands)
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, derivative: Derivative) -> list[Any]:
    reason = derivative.why_not_kernels(Setting.of(ctx))
    closed = derivative.definition if reason else derivative.products
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), True)
    return emit(ctx, jaxpr_as_fun(ClosedJaxpr(live, closed.consts)), values, ctx.avals_in)


ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
batching.primitive_batchers[derivative_p] = _batch
compat.set_checkify_rule(derivative_p, lambda derivative: jaxpr_as_fun(derivative.definition))
mlir.register_lowering(derivative_p, _lower, cacheable=False)
