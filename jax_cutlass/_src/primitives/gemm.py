"""The primitive, whose operands are a `Gemm`'s leaves and whose parameter is its template."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.kernel_part import Rules
from jax_cutlass._src.fusion.region import Region
from jax_cutlass._src.fusion.views import without_transposes
from jax_cutlass._src.ir.gemm import Definition, Gemm, Operand
from jax_cutlass._src.primitives.scaled_sum import is_scaled_sum
from jax_cutlass._src.sharding.rule import lower
from jax_cutlass._src.trees import filled, pruned, template_of

Finish = Callable[..., Sequence[Any]]  # It takes the accumulators, and returns the results.


class _GemmPrimitive(Primitive):
    multiple_results = True

    def bind(self, *leaves: Any, **params: Any) -> Any:
        """Binds after folding transposes and noting scaled sums, which no later rule can see.

        The cotangent of a scaled sum goes to that sum alone, which may therefore take over the
        backward product without its being computed twice.
        """

        def noted(operand: Operand) -> Operand:
            return replace(operand, is_scaled_sum=True) if is_scaled_sum(operand.data) else operand

        gemm = params["gemm"]
        if any(map(compat.producer, leaves)):
            own = without_transposes(filled(gemm, leaves)).with_operands(noted)
            leaves, gemm = tuple(jax.tree.leaves(own)), template_of(own)
        return super().bind(*leaves, gemm=gemm)


gemm_p = _GemmPrimitive("jax_cutlass_gemm")


def bind(gemm: Gemm) -> list[jax.Array]:
    return list(gemm_p.bind(*jax.tree.leaves(gemm), gemm=template_of(gemm)))


def multiply(gemm: Gemm) -> jax.Array:
    """Returns the result of a product without an epilogue."""
    return bind(_varying_together(gemm))[0]


class Fused(NamedTuple):
    """A product, and the region that becomes its epilogue."""

    gemm: Gemm
    region: Region

    def bind(self) -> list[Any]:
        remarks = tuple(dict.fromkeys((*self.gemm.remarks, *self.region.remarks())))
        return self.region.run(lambda x: bind(replace(self.gemm, epilogue=x, remarks=remarks)))


def fuse(gemm: Gemm, finish: Finish, *, stops_at_names: bool = False) -> Fused:
    """Traces `finish`, which takes the place of any epilogue that the product has."""
    gemm = _varying_together(replace(gemm, epilogue=None))
    avals = [_accumulator_aval(jax.tree.map(jax.typeof, gemm))] * len(gemm.rhs)
    rules = Rules(invariant=gemm.batch_invariant, gathers=gemm.groups is not None)
    return Fused(gemm, Region(finish, avals, gemm.out, rules, stops_at_names=stops_at_names))


def fuse_with_second_apart(gemm: Gemm, finish: Finish) -> Fused:
    """Fuses the first weights' product alone, if one kernel cannot read both side by side."""
    first, second = gemm.products()
    accumulator = multiply(replace(second, remarks=()))
    return fuse(first, lambda own: finish(own, accumulator))


def definition_of(gemm: Gemm) -> tuple[Callable[..., list[Any]], tuple[Any, ...]]:
    """Returns its epilogue as a JAX function of accumulators and arguments, and the arguments."""
    assert gemm.epilogue is not None
    assert gemm.epilogue.definition is not None
    jaxpr = gemm.epilogue.definition.jaxpr
    return lambda *xs: list(jax.core.eval_jaxpr(jaxpr, (), *xs)), gemm.epilogue.definition.arguments


def unfused(gemm: Gemm) -> list[Any]:
    epilogue, arguments = definition_of(gemm)
    return epilogue(*map(multiply, gemm.products()), *arguments)


def _varying_together(gemm: Gemm) -> Gemm:
    """Casts the arrays as `shard_map` needs. A semiring's function is traced for their types."""
    return gemm if gemm.semiring else filled(gemm, compat.vary_together(*jax.tree.leaves(gemm)))


def _accumulator_aval(gemm: Gemm) -> Any:
    options = (gemm.shape, gemm.dtype, gemm.weak_type, gemm.out_sharding)
    return compat.result_aval(gemm.lhs.data, *options)


@gemm_p.def_abstract_eval
def _avals(*avals: Any, gemm: Gemm) -> Sequence[Any]:
    return gemm.epilogue.out_avals if gemm.epilogue else [_accumulator_aval(filled(gemm, avals))]


_jitted = compat.jit_of_primitive(lambda gemm, *leaves: gemm_p.bind(*leaves, gemm=gemm), gemm_p)


@gemm_p.def_impl
def _run_eagerly(*leaves: Any, gemm: Gemm) -> Any:
    """Runs the product under `jit`, keyed without the jaxprs that each call traces anew."""
    template, kept = pruned(gemm, Gemm.without_definitions)
    leaves = tuple(leaves[i] for i in kept)
    with jax.disable_jit(False):
        if gemm.semiring and gemm.semiring.obstacle:  # No cache may keep what its jaxpr holds.
            return jax.jit(lambda *xs: gemm_p.bind(*xs, gemm=template))(*leaves)
        return _jitted(template, *leaves)


def _prune(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the unused results of an epilogue, and what only they need."""
    if all(used) or not any(used) or equation.params["gemm"].reductions:
        return [any(used)] * len(equation.invars), equation if any(used) else None

    def prune(gemm: Gemm) -> Gemm:
        assert gemm.epilogue is not None
        definition, count = gemm.epilogue.definition, len(gemm.rhs)
        if definition:
            keep = [i < count for i in range(len(definition.jaxpr.invars))]
            jaxpr, kept = partial_eval.dce_jaxpr(definition.jaxpr, used, keep)
            definition = Definition(
                jaxpr, (*itertools.compress(definition.arguments, kept[count:]),)
            )
        return replace(gemm, epilogue=replace(gemm.epilogue.pruned(used), definition=definition))

    gemm, kept = pruned(equation.params["gemm"], prune)
    flags = [i in kept for i in range(len(equation.invars))]
    return flags, equation.replace(
        invars=[equation.invars[i] for i in kept],
        outvars=list(itertools.compress(equation.outvars, used)),
        params={"gemm": gemm},
    )


compat.set_dce_rule(gemm_p, _prune)
compat.set_checkify_rule(
    gemm_p, lambda gemm: gemm.epilogue and (lambda *xs: unfused(filled(gemm, xs)))
)
# A cacheable rule is lowered as a function of its own, which hides the values that products share.
mlir.register_lowering(gemm_p, lower, cacheable=False)
