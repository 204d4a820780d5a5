"""The primitive for products with an epilogue, and its rules.

It takes the left operand, one or two right operands, the arrays that the epilogue captured, and the
product's extras. Its rules transform the epilogue's jaxpr with JAX's own transformations,
which honour custom rules.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.epilogue import Epilogue, trace_epilogue
from jax_cutlass._src.lowering.handoff import Handoff, marked
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.primitives.factors import find_factoring
from jax_cutlass._src.primitives.plain import (
    in_turn,
    mapped_first,
    multiply,
    product_aval,
    product_p,
    product_series,
    product_tangent,
)
from jax_cutlass._src.primitives.scaled_sum import (
    FACTOR_DTYPE,
    partners,
    scaled,
    scaled_sum_p,
    summed_to,
)
from jax_cutlass._src.sharding.rule import lower

fused_p = Primitive("jax_cutlass_fused_product")
fused_p.multiple_results = True

Finish = Callable[..., Sequence[Any]]  # From the accumulators to the results.


@dataclasses.dataclass(frozen=True)
class Fused:
    """A product and a traced epilogue, ready to be bound."""

    product: Product
    epilogue: Epilogue
    matrices: Sequence[jax.Array]  # With the product's extras last.
    captured: Sequence[Any]

    def bind(self) -> list[Any]:
        """Results that ignore the accumulators stay outside, and a repeated one is made once."""
        if self.epilogue.jaxpr.effects:
            with marked(Handoff.EFFECTS):
                return self.unfused()
        epilogue, outputs = self.epilogue, self.epilogue.jaxpr.outvars
        firsts = [next(i for i, var in enumerate(outputs) if var is out) for out in outputs]
        fused = [first == i and epilogue.depends(i) for i, first in enumerate(firsts)]
        plain = [first == i and not fused[i] for i, first in enumerate(firsts)]
        inner, needed = epilogue.pruned(fused)
        matrices, extras = self.product.apart_from_extras(self.matrices, epilogue.accumulators)
        operands = (*matrices, *itertools.compress(self.captured, needed), *extras)
        inside = iter(
            fused_p.bind(*operands, product=self.product, epilogue=inner) if any(fused) else ()
        )
        outside = iter(epilogue.without_accumulators(plain, self.captured))
        made = {i: next(inside if fused[i] else outside) for i in sorted(set(firsts))}
        return [made[first] for first in firsts]

    def unfused(self) -> list[Any]:
        accumulators = (multiply(self.product, *own) for own in self.product.members(self.matrices))
        return self.epilogue(*accumulators, *self.captured)


def trace_fused(finish: Finish, matrices: Sequence[jax.Array], product: Product) -> Fused:
    matrices = product.vary_together(matrices)
    avals = [product_aval(*map(jax.typeof, matrices), product=product)] * len(
        product.members(matrices)
    )
    epilogue, captured = trace_epilogue(
        finish, avals, product.batch_invariant, bool(product.ragged)
    )
    return Fused(product, epilogue, matrices, captured)


def trace_with_second_apart(
    finish: Finish, matrices: Sequence[jax.Array], product: Product
) -> Fused:
    """For weights that one kernel cannot read side by side. Neither is copied."""
    first, second = product.members(matrices)
    accumulator = multiply(product, *second)
    return trace_fused(lambda own: finish(own, accumulator), first, product)


def _split(operands: Sequence[Any], epilogue: Epilogue) -> tuple[Sequence[Any], Sequence[Any]]:
    """The matrices with any extras, and the captured arrays."""
    start, end = 1 + epilogue.accumulators, 1 + len(epilogue.jaxpr.invars)
    return [*operands[:start], *operands[end:]], operands[start:end]


@dataclasses.dataclass(frozen=True)
class _SameBody:
    """Each eager call traces its epilogue anew, but should not compile it anew."""

    fingerprint: Hashable
    epilogue: Epilogue = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _jitted(product: Product, body: _SameBody) -> Callable[..., Any]:
    bind = functools.partial(fused_p.bind, product=product, epilogue=body.epilogue)
    return compat.jit_of_primitive(bind, fused_p)


def _run_eagerly(*operands: Any, product: Product, epilogue: Epilogue) -> Any:
    with jax.disable_jit(False):
        return _jitted(product.by_value(), _SameBody(epilogue.graph.fingerprint(), epilogue))(
            *operands
        )


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, product: Product, epilogue: Epilogue
) -> tuple[list[Any], list[Any]]:
    matrices, captured = _split(primals, epilogue)
    matrix_dots, captured_dots = _split(tangents, epilogue)
    members = zip(product.members(matrices), product.members(matrix_dots), strict=True)
    dots = [*(product_tangent(product, *member) for member in members), *captured_dots]
    moving = [i for i, dot in enumerate(dots) if dot is not None and not _is_zero(dot)]

    def linearize(inputs: Sequence[Any]) -> tuple[list[Any], Any]:
        def of_moving(*values: Any) -> list[Any]:
            return epilogue(
                *(dict(enumerate(inputs)) | dict(zip(moving, values, strict=True))).values()
            )

        return jax.linearize(of_moving, *(inputs[i] for i in moving))

    outputs, linear = _forward(linearize, moving, matrices, captured, product, epilogue)
    output_dots = linear(*(dots[i] for i in moving))
    return outputs, [
        ad.Zero(jax.typeof(dot)) if dot.dtype == jax.dtypes.float0 else dot for dot in output_dots
    ]


def _forward(
    linearize: Callable[[Sequence[Any]], tuple[list[Any], Any]],
    moving: Sequence[int],
    matrices: Sequence[jax.Array],
    captured: Sequence[Any],
    product: Product,
    epilogue: Epilogue,
) -> tuple[list[Any], Callable[..., Any]]:
    """The results and the epilogue's derivative, from one kernel.

    That kernel also writes the smallest of three things: the residuals that plain JAX would save,
    such as ReLU's mask; the accumulators, from which the derivative recomputes them; or the partial
    derivatives, rounded to bfloat16.
    """
    count, trees = len(epilogue.jaxpr.outvars), []

    def with_residuals(*accumulators: jax.Array) -> list[Any]:
        outputs, linear = linearize([*accumulators, *captured])
        residuals, tree = jax.tree.flatten(linear)
        trees.append(tree)
        return [*outputs, *residuals]

    saving = trace_fused(with_residuals, matrices, product)
    residual_bytes = _saved_bytes(saving.epilogue, count)
    input_bytes = _bytes(epilogue.jaxpr.invars)
    dots = [epilogue.jaxpr.invars[i].aval.to_tangent_aval() for i in moving]
    if count == 1 and (found := _with_factors(saving, trees[0], dots)):
        factored, tangent = found
        if _bytes(factored.epilogue.jaxpr.outvars[1:]) < min(residual_bytes, input_bytes):
            result, *saved = factored.bind()
            return [result], functools.partial(tangent, saved)

    can_recompute = compat.can_transpose_checkpoints() and not saving.epilogue.jaxpr.effects
    if residual_bytes <= input_bytes or not can_recompute:
        results = saving.bind()
        return results[:count], jax.tree.unflatten(trees[0], results[count:])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def recomputing(inputs: Sequence[Any], *dots: Any) -> Any:
        return linearize(inputs)[1](*dots)

    def with_accumulators(*accumulators: jax.Array) -> list[Any]:
        """Under differentiation, a custom rule's own primal is the one that counts."""
        return [*linearize([*accumulators, *captured])[0], *accumulators]

    results = trace_fused(with_accumulators, matrices, product).bind()
    return results[:count], functools.partial(recomputing, [*results[count:], *captured])


def _with_factors(
    saving: Fused, tree: Any, dots: Sequence[Any]
) -> tuple[Fused, Callable[..., Any]] | None:
    """Turns a product that saves residuals into one that saves factors, and gives its tangent."""
    epilogue = saving.epilogue
    avals: list[Any] = [var.aval for var in epilogue.jaxpr.outvars]
    result, *residuals = avals
    if {saving.product.cotangent_dtype, result.dtype} != {FACTOR_DTYPE} or epilogue.jaxpr.effects:
        return None
    linear = jax.make_jaxpr(lambda saved, dots: jax.tree.unflatten(tree, saved)(*dots))
    from_accumulators = [epilogue.depends(1 + i) for i in range(len(residuals))]
    factoring = find_factoring(linear(residuals, dots), from_accumulators)
    if factoring is None:
        return None

    def finish(*accumulators: jax.Array) -> list[Any]:
        result, *residuals = epilogue(*accumulators, *saving.captured)
        return [result, *factoring.save(residuals)]

    return trace_fused(finish, saving.matrices, saving.product), factoring.tangent


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _saved_bytes(epilogue: Epilogue, first: int) -> int:
    """Of the outputs from `first` on that the kernel must write."""
    outputs = enumerate(epilogue.jaxpr.outvars[first:], first)
    return _bytes([var for i, var in outputs if epilogue.depends(i)])


def _bytes(variables: Sequence[Any]) -> int:
    """A symbolic size counts as 1, which is all that comparing them needs."""
    avals = {id(var): var.aval for var in variables}.values()
    return sum(
        aval.dtype.itemsize * math.prod(size for size in aval.shape if isinstance(size, int))
        for aval in avals
    )


def _transpose(
    cotangents: Sequence[Any], *operands: Any, product: Product, epilogue: Epilogue
) -> list[Any]:
    """Only a user's own linear code gets here, such as a `custom_jvp` rule with an epilogue."""
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(values: dict[int, Any]) -> list[Any]:
        filled = [values.get(i, operand) for i, operand in enumerate(operands)]
        return Fused(product, epilogue, *_split(filled, epilogue)).unfused()

    (found,) = jax.linear_transpose(of_linear, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(operands))]


def _transpose_scaled_sum(cotangent: Any, *operands: Any) -> list[Any]:
    """If a product makes the cotangent for this sum alone, the factors become its epilogue."""
    if _is_zero(cotangent):
        return [None] * len(operands)
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    factors = [partners(operands)[i] for i in linear]

    def finish(accumulator: jax.Array) -> list[jax.Array]:
        return [scaled(accumulator, factor).astype(FACTOR_DTYPE) for factor in factors]

    matrices, params = compat.producer(cotangent, product_p) or ((), {})
    if matrices and "out" in params["product"].scaled and params["product"].takes_epilogue:
        # That leaves the plain product dead, for JAX or XLA to remove.
        narrow = all(matrix.dtype == FACTOR_DTYPE for matrix in matrices[:2])
        product = dataclasses.replace(
            params["product"],
            dtype=jnp.dtype(jnp.float32),
            cotangent_dtype=FACTOR_DTYPE if narrow else None,
            scaled=frozenset(),
        )
        results = trace_fused(finish, matrices, product).bind()
    else:
        results = finish(cotangent)
    found = dict(zip(linear, map(summed_to, results, linear.values()), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _series(
    primals: Sequence[Any], series: Sequence[Any], *, product: Product, epilogue: Epilogue
) -> tuple[list[Any], list[Any]]:
    matrices, captured = _split(primals, epilogue)
    matrix_series, captured_series = _split(series, epilogue)
    members = zip(product.members(matrices), product.members(matrix_series), strict=True)
    inputs = [
        *(product_series(*member, product=product) for member in members),
        *zip(captured, captured_series, strict=True),
    ]
    return compat.taylor_series(epilogue, *zip(*inputs, strict=True))


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, product: Product, epilogue: Epilogue
) -> tuple[list[Any], list[int]]:
    if product.ragged:
        with marked(Handoff.MAPPED_RAGGED):
            unfused = jax.vmap(
                lambda *xs: Fused(product, epilogue, *_split(xs, epilogue)).unfused(), tuple(axes)
            )
            return unfused(*operands), [0] * len(epilogue.jaxpr.outvars)
    mesh_axis = compat.mapped_mesh_axis(operands, axes)
    matrices, captured = _split(operands, epilogue)
    matrix_axes, captured_axes = _split(axes, epilogue)
    if product.semiring and any(
        axis is not None for axis in matrix_axes[1 + epilogue.accumulators :]
    ):
        bind = functools.partial(fused_p.bind, product=product, epilogue=epilogue)
        return in_turn(bind, operands, axes), [0] * len(epilogue.jaxpr.outvars)
    if product.batch_invariant and {*matrix_axes} == {None}:
        # XLA's functions round differently, so the kernel must run for each member of the batch.
        size = next(x.shape[i] for x, i in zip(operands, axes, strict=True) if i is not None)
        matrices = [lax.broadcast(matrices[0], [size]), *matrices[1:]]
        matrix_axes = [0, *matrix_axes[1:]]
    if product.quantization:
        matrices, matrix_axes = mapped_first(product, matrices, matrix_axes)
    lhs_axis, *weight_axes = matrix_axes[: 1 + epilogue.accumulators]

    def apart(matrices: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        if len(set(weight_axes)) == 1:  # The product is the same throughout, so it runs once.
            with marked(Handoff.MAPPED):
                return Fused(product, epilogue, matrices, captured).unfused()
        return trace_with_second_apart(
            lambda *own: epilogue(*own, *captured), matrices, product
        ).bind()

    if len(set(weight_axes)) > 1 or (lhs_axis, weight_axes[0]) == (None, None):
        results = jax.vmap(apart, ([*matrix_axes], [*captured_axes]))([*matrices], [*captured])
    else:
        finish = jax.vmap(epilogue, (*[0] * epilogue.accumulators, *captured_axes))
        mapped = product.mapped(lhs_axis, weight_axes[0], mesh_axis)
        results = trace_fused(lambda *own: finish(*own, *captured), matrices, mapped).bind()
    return results, [0] * len(results)


def _prune(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(equation.invars), None
    epilogue, captured = equation.params["epilogue"].pruned(used)
    kept = [True] * (1 + epilogue.accumulators) + captured
    kept += [True] * (len(equation.invars) - len(kept))
    return kept, equation.replace(
        invars=list(itertools.compress(equation.invars, kept)),
        outvars=list(itertools.compress(equation.outvars, used)),
        params=equation.params | {"epilogue": epilogue},
    )


fused_p.def_impl(_run_eagerly)
fused_p.def_abstract_eval(lambda *_, product, epilogue: [v.aval for v in epilogue.jaxpr.outvars])
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
ad.primitive_transposes[scaled_sum_p] = _transpose_scaled_sum
batching.primitive_batchers[fused_p] = _batch
compat.set_jet_rule(fused_p, _series)
compat.set_dce_rule(fused_p, _prune)
mlir.register_lowering(fused_p, lower, cacheable=False)
