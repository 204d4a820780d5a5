"""Turns a graph back into a jaxpr, with some of its values made in another way.

Every equation that stays keeps its parameters, its types and its place in the order.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cutlass._src.fusion.graph import Graph, Scope, Step


class Splicer:
    """Collects changes to a graph, whose own steps stay as they are meanwhile."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.atoms: dict[int, Any] = {}  # `jaxpr` notes each value's variable or literal here.
        self.substitutes: dict[int, int] = {}  # Each new value stands for an old one.
        self.equations: dict[Step, JaxprEqn] = {}  # Each new equation has the old one's operands.
        self.renames: dict[Step, str] = {}  # Each of these steps gets one more named scope.

    def splice(
        self, like: Step, fn: Callable[..., Any], inputs: Sequence[int], outputs: Sequence[int]
    ) -> list[Step]:
        """Has `fn` make these outputs, and returns its steps, which stand where `like` does."""
        steps, made = self.add(like, fn, inputs)
        self.substitutes.update(zip(outputs, made, strict=True))
        return steps

    def add(
        self, like: Step, fn: Callable[..., Any], inputs: Sequence[int]
    ) -> tuple[list[Step], list[int]]:
        """Returns the steps and the outputs of `fn`, which count only if something reads them."""
        graph, steps = self.graph, list[Step]()
        with (
            source_info_util.user_context(like.equation.source_info.traceback),
            like.equation.ctx.manager,
            jax.numpy_dtype_promotion("standard"),
        ):
            closed = jax.make_jaxpr(fn)(*(graph.avals[value] for value in inputs))
        scope = Scope(like.scope.name_stack, (*like.scope.calls, like.equation))
        return steps, graph.add(closed.jaxpr, closed.consts, inputs, scope, steps)

    def jaxpr(self, traceback: Callable[[Step], Any]) -> Jaxpr:
        """Returns the changed jaxpr without dead code. `traceback` gives each step's."""
        graph, original = self.graph, self.graph.jaxpr
        if not (self.substitutes or self.equations or self.renames):
            return original
        atoms = self.atoms = dict(enumerate((*original.invars, *original.constvars)))
        atoms |= {value: Literal(x, graph.avals[value]) for value, x in graph.literals.items()}
        # A substitute takes the type that its users expect, and effects may name their variables.
        avals = {new: graph.avals[old] for old, new in self.substitutes.items()}
        equations, named = [], set[Var]()

        def variable(value: int, own: Any) -> Any:
            is_free = type(own) is Var and own not in named and value not in avals
            atoms[value] = own if is_free else Var(avals.get(value, graph.avals[value]))
            named.add(own)
            return atoms[value]

        for step in self._live_steps():
            equation = self.equations.get(step, step.equation)
            names = step.scope.name_stack
            names = names.extend(self.renames[step]) if step in self.renames else names
            source = equation.source_info.replace(traceback=traceback(step), name_stack=names)
            invars = [atoms[value] for value in self._resolved(step.inputs)]
            outvars = list(map(variable, step.outputs, equation.outvars))
            equations.append(equation.replace(invars=invars, outvars=outvars, source_info=source))
        outputs = [atoms[value] for value in self._resolved(graph.outputs)]
        return cast(Jaxpr, original.replace(eqns=equations, outvars=outputs))

    def _resolved(self, values: Sequence[int]) -> list[int]:
        return [self.substitutes.get(value, value) for value in values]

    def _producers(self, values: Sequence[int]) -> list[Step]:
        return [*filter(None, map(self.graph.producers.get, self._resolved(values)))]

    def _live_steps(self) -> list[Step]:
        """Returns them in their old order, except that a spliced step may need some sooner."""
        pending = [x for x in self.graph.steps if x.equation.effects] + self._producers(
            self.graph.outputs
        )
        live, ordered = set[Step](), dict[Step, None]()
        while pending:
            if (step := pending.pop()) not in live:
                live.add(step)
                pending += self._producers(step.inputs)
        pending = sorted(live, key=lambda step: -step.position)
        while pending:
            if missing := [x for x in self._producers(pending[-1].inputs) if x not in ordered]:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
        return list(ordered)
