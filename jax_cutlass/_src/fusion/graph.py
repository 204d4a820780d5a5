"""A jaxpr with its calls pasted in. Differentiation is over by now, so custom rules may go."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_cutlass._src import compat


@dataclass(frozen=True)
class Step:
    equation: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


class Graph:
    """Values are numbered, starting with the jaxpr's inputs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.avals: list[Any] = [var.aval for var in jaxpr.invars]
        self.constants: dict[int, Any] = {}
        self.producers: dict[int, Step] = {}
        self.outputs = self._paste(jaxpr, (), range(len(self.avals)))

    def steps_to(self, wanted: Sequence[int], known: Sequence[int] = ()) -> list[Step]:
        """Those that lead from the known values to the wanted ones, in order."""
        needed, steps = set(wanted) - set(known), {}
        for value in reversed(self.producers):
            if value in needed:
                step = self.producers[value]
                steps[step.outputs] = step
                needed.update(set(step.inputs) - set(known))
        return list(reversed(steps.values()))

    def evaluate(self, known: Mapping[int, Any], wanted: Sequence[int]) -> list[Any]:
        values = {**self.constants, **known}
        for step in self.steps_to(wanted, list(known)):
            results = compat.bind_again(step.equation, [values[value] for value in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
        return [values[value] for value in wanted]

    def fingerprint(self) -> Hashable:
        """Equal for two graphs only if they compute the same, as long as both are alive."""
        steps = [
            (step.equation.primitive, *step.equation.params.items(), step.inputs, step.outputs)
            for step in self.steps_to(self.outputs)
        ]
        constants = [
            (key, id(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes())
            for key, value in self.constants.items()
        ]
        return *self.avals, *steps, *constants, *self.outputs

    def _add(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _constant(self, aval: Any, constant: Any) -> int:
        value = self._add(aval)
        self.constants[value] = constant
        return value

    def _paste(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[int]) -> list[int]:
        values: dict[Any, int] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self._constant(var.aval, constant)

        def read(atom: Any) -> int:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            arguments = tuple(map(read, equation.invars))
            if called := compat.called_jaxpr(equation):
                results = self._paste(*called, arguments)
            else:
                results = [self._add(var.aval) for var in equation.outvars]
                self.producers |= dict.fromkeys(results, Step(equation, arguments, tuple(results)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))
