"""Calls plain JAX around our products in a `jit` whose body is fused when it is lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.reuse import Comparable, comparable
from jax_cutlass._src.fusion.graph import Graph

# program/rewrite.py fuses the body of a `jit` with this name, once JAX has transformed it.
FUSED_CALL = "jax_cutlass_epilogue"


def call_fused(body: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `body(*arguments)`. Eager calls that compute the same share one executable."""
    with jax.disable_jit(False):  # The body fuses only when the call is compiled.
        # A staged call keeps its own equations, which have its source lines.
        if not compat.is_staging():
            closed, results = jax.make_jaxpr(body, return_shape=True)(*arguments)
            leaves = [*closed.consts, *jax.tree.leaves(arguments)]
            if program := comparable(_without_rules(closed, leaves)):
                made = _run_comparable(program, *leaves)
                return jax.tree.unflatten(jax.tree.structure(results), made)
        outer = functools.partial(_in_fused_call, body)
        return jax.jit(outer, inline=compat.INLINE_WHILE_TRACING)(*arguments)


def _without_rules(closed: Any, leaves: Sequence[Any]) -> Any:
    """Returns a jaxpr that takes its constants first.

    If nothing can differentiate it, it loses its custom rules and its policies, which are closures.
    """
    is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
    count = len(closed.consts)

    def run(*arrays: Any) -> list[Any]:
        if is_traced:
            return list(jax.core.eval_jaxpr(closed.jaxpr, arrays[:count], *arrays[count:]))
        graph = Graph(closed.jaxpr, arrays[:count], _needs_no_call)
        effects = [step for step in graph.steps if step.equation.effects]
        return graph.evaluate(dict(enumerate(arrays[count:])), graph.outputs, effects)

    return jax.make_jaxpr(run)(*leaves)


def _needs_no_call(equation: JaxprEqn) -> bool:
    is_free = equation.primitive.name != "jit" and not compat.is_annotated(equation)
    return is_free or compat.is_plain_jit(equation)


def _in_fused_call(body: Callable[..., Any], *arrays: Any) -> Any:
    """Calls it in the named `jit`, which JAX lowers by our rule only inside another `jit`."""

    def named(*own: Any) -> Any:
        return body(*own)

    named.__name__ = named.__qualname__ = FUSED_CALL
    return jax.jit(named)(*arrays)


@functools.partial(jax.jit, static_argnums=0, inline=compat.INLINE_WHILE_TRACING)
def _run_comparable(program: Comparable, *arrays: Any) -> Any:
    return _in_fused_call(functools.partial(jax.core.eval_jaxpr, program.jaxpr, ()), *arrays)
