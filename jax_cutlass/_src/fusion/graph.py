"""A jaxpr as a graph of numbered values, with its plain `jit` calls inlined."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_cutlass._src import compat


class Scope(NamedTuple):
    """Where an equation stood before the calls around it were inlined."""

    name_stack: Any
    calls: tuple[JaxprEqn, ...] = ()  # The outermost comes first.

    def inside(self, call: JaxprEqn) -> "Scope":
        name = call.params.get("name") if call.primitive.name == "jit" else None
        return Scope(self.name_stack.extend(name) if name else self.name_stack, (*self.calls, call))


@dataclass(frozen=True, eq=False)
class Step:
    """An equation.

    A call with a custom derivative or a checkpoint stays one step, so that no region cuts through
    it. Its `body` has the steps inside, which a kernel may run once differentiation is over.
    """

    position: int
    equation: JaxprEqn
    scope: Scope
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    body: Sequence["Step"] | None

    @functools.cached_property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def innermost(self) -> Iterator["Step"]:
        """Yields the steps without a body that it consists of."""
        if self.body is None:
            yield self
        for step in self.body or ():
            yield from step.innermost()

    def unscoped(self) -> "Step":
        """Returns it without the named scopes that splicing adds again."""
        return replace(
            self, scope=self.scope._replace(name_stack=source_info_util.new_name_stack())
        )

    def bind(self, *inputs: Any) -> list[Any]:
        return compat.bind_again(self.equation, self.scope.name_stack, inputs)


class Graph:
    """Its first values are the jaxpr's inputs.

    It inlines the calls for which `inlines` holds. If it `opens` calls, the others get a body.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[Any] | None = None,
        inlines: Callable[[JaxprEqn], bool] = compat.is_plain_jit,
        *,
        opens: bool = True,
    ) -> None:
        self.jaxpr, self.avals = jaxpr, list[Any](var.aval for var in jaxpr.invars)
        self.literals: dict[int, Any] = {}  # These values are written in the program.
        self.consts: dict[int, Any] = {}  # The jaxpr closes over these.
        self.producers: dict[int, Step] = {}
        self.steps: list[Step] = []
        self.elementwise: dict[Step, bool] = {}  # `is_elementwise` keeps its answers here.
        self._sources: dict[int, int] = {}
        self._count, self._inlines, self._opens = 0, inlines, opens
        consts = [None] * len(jaxpr.constvars) if consts is None else consts
        scope = Scope(source_info_util.new_name_stack())
        self.outputs = self.add(jaxpr, consts, range(len(self.avals)), scope, self.steps)

    def source(self, value: int) -> int:
        """Returns the value in a body that a step's output stands for, or else the value itself."""
        return self._sources.get(value, value)

    def steps_to(
        self, wanted: Iterable[int], known: Container[int] = (), also: Iterable[Step] = ()
    ) -> list[Step]:
        """Returns the steps from the known values to the wanted ones and to `also`, in order."""
        steps = set(also)
        pending = [*wanted, *(value for step in steps for value in step.inputs)]
        while pending:
            value = pending.pop()
            if value not in known and (step := self.producers.get(value)) and step not in steps:
                steps.add(step)
                pending += step.inputs
        return sorted(steps, key=lambda step: step.position)

    def evaluate(
        self, values: dict[int, Any], wanted: Sequence[int], also: Iterable[Step] = ()
    ) -> list[Any]:
        """Returns the wanted values, and adds all that it computes to `values`."""
        for step in self.steps_to(wanted, values, also):
            values.update(
                zip(step.outputs, step.bind(*self.read(values, step.inputs)), strict=True)
            )
        return self.read(values, wanted)

    def read(self, values: dict[int, Any], wanted: Iterable[int]) -> list[Any]:
        tables = (values, self.literals, self.consts)
        return [next(table[value] for table in tables if value in table) for value in wanted]

    def _add_value(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def add(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[Any],
        inputs: Sequence[int],
        scope: Scope,
        steps: list[Step],
    ) -> list[int]:
        """Appends the jaxpr's equations to `steps`, and returns its outputs."""
        values: dict[Any, int] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self._add_value(var.aval)
            self.consts[values[var]] = const

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return values[atom]
            self.literals[value := self._add_value(atom.aval)] = atom.val
            return value

        for equation in _with_ordered_broadcasts(jaxpr.eqns):
            arguments = tuple(map(read, equation.invars))
            own = Scope(scope.name_stack + equation.source_info.name_stack, scope.calls)
            called = compat.called_jaxpr(equation.primitive.name, equation.params)
            if called and self._inlines(equation):
                outputs = self.add(*called, arguments, own.inside(equation), steps)
            else:
                body: list[Step] | None = None
                inner: list[int] = []
                if called and self._opens and not equation.effects:
                    inner = self.add(*called, arguments, own.inside(equation), body := [])
                outputs = [self._add_value(var.aval) for var in equation.outvars]
                self._sources.update(zip(outputs, map(self.source, inner), strict=False))
                self._count += 1
                steps.append(Step(self._count, equation, own, arguments, tuple(outputs), body))
                self.producers.update(dict.fromkeys(outputs, steps[-1]))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))


def _with_ordered_broadcasts(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields the equations, with a transpose before each broadcast that also reorders axes.

    Every pass may then assume that a broadcast keeps the order of its operand's axes.
    """
    for equation in equations:
        is_broadcast = equation.primitive is lax.broadcast_in_dim_p
        places = tuple(equation.params["broadcast_dimensions"]) if is_broadcast else ()
        if places == (ordered := tuple(sorted(places))):
            yield equation
            continue
        params = {"permutation": tuple(map(places.index, ordered))}
        with equation.ctx.manager:
            aval, _ = lax.transpose_p.abstract_eval(equation.invars[0].aval, **params)
        transposed = Var(aval)
        yield equation.replace(primitive=lax.transpose_p, params=params, outvars=[transposed])
        yield equation.replace(
            invars=[transposed], params=equation.params | {"broadcast_dimensions": ordered}
        )


def reachable(first: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    """Returns these values, and all that a chain of neighbours leads to from one of them."""
    pending = list(found := set(first))
    while pending:
        pending += (fresh := {*neighbours(pending.pop())} - found)
        found |= fresh
    return found
