"""Builds the `Function` that a kernel runs for a region, and finds the arrays that it reads.

It reads them through broadcasts and transposes, so that nothing is expanded to the result's size.
"""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.picking import picks_rows
from jax_cutlass._src.fusion.translation import Builder, is_cheap, is_elementwise
from jax_cutlass._src.fusion.views import Axes, viewed_axes, wide_axes
from jax_cutlass._src.ir.dtypes import FLOAT_TYPES, accumulator_dtype
from jax_cutlass._src.ir.function import ACCUMULATOR, CHEAP_OPERATIONS, INPUT, OPERATIONS, Function
from jax_cutlass._src.ir.gemm import Input

# Their exact range reductions are long, and each adds up to a second to a kernel's compile time.
_LONG_OPERATIONS = ("sin", "cos", "tan", "pow", "rem")
# An input takes about one run of tile/element_map.h for each of the result's axes, and one more.
_MAX_RUNS = 64
# Of the steps that lead to an input, no more than this many in a row move into the kernel.
_MAX_DEPTH = 32
_KEEP_A_NUMBER = ("broadcast_in_dim", "convert_element_type", "pvary")


class Rules(NamedTuple):
    """What a kernel may do beyond running the steps of its region."""

    # An element's bits must depend neither on the sizes nor on which results are wanted.
    invariant: bool = False
    # The kernel's rows are the result's, so it can read `table[index_of_row]`.
    gathers: bool = False
    widens: bool = False  # It skips the roundings of 16-bit operations.
    rounds: Container[int] = ()  # It rounds these values to their types all the same.
    # It says which elementwise values the kernel computes itself. By default those do that pay.
    computes: Callable[[int], bool] | None = None


class KernelPart:
    """A function under construction, and its `inputs`, whose arrays are values of the graph."""

    def __init__(
        self,
        graph: Graph,
        accumulators: Sequence[int],
        axes: Axes,
        rules: Rules,
        factor: Any = None,
    ) -> None:
        """The accumulators are first multiplied by `factor`, if there is one."""
        self.builder = builder = Builder(widens=rules.widens)
        self.inputs: list[Input] = []
        # The kernel makes these values itself, although they do not follow from the accumulators.
        self.computed: set[int] = set()
        self._graph, self._axes, self._rules = graph, axes, rules
        self._accumulators, self._factor = len(accumulators), factor
        self._nodes: dict[tuple[int, Axes], int] = {}
        nodes = [
            builder.add(ACCUMULATOR, builder.held(graph.avals[value].dtype.name), number)
            for number, value in enumerate(accumulators)
        ]
        self._fused = dict(zip(accumulators, map(self._scaled, accumulators, nodes), strict=True))

    def add(self, step: Step, axes: Axes) -> None:
        """Adds a step that follows from the accumulators, and whose result has those axes."""
        if is_elementwise(step, self._graph):
            node = self._translate(step, axes, 0)
            self._fused[step.outputs[0]] = self._rounded(step.outputs[0], node)
        elif step.name == "rev":  # It flips the accumulator. See `Elementwise.flipped`.
            node = self.builder.add(ACCUMULATOR, self.builder.nodes[0].dtype, 1)
            self._fused[step.outputs[0]] = self._scaled(step.outputs[0], node)
        else:  # It is a view.
            self._fused[step.outputs[0]] = self._fused[self._graph.source(step.inputs[0])]

    def widened(self, value: int) -> int:
        """Returns the node of a value in a type that a reduction can work in."""
        dtype = accumulator_dtype(self._graph.avals[value].dtype.name)
        return self.builder.converted(self._fused[self._graph.source(value)], dtype)

    def function(self, results: Sequence[int], reduced: Sequence[int] = ()) -> Function:
        """Returns the function that stores these values, and reduces those nodes."""
        graph = self._graph
        nodes = tuple(
            self.builder.converted(self._fused[graph.source(value)], graph.avals[value].dtype.name)
            for value in results
        )
        return Function(self._accumulators, tuple(self.builder.nodes), nodes, tuple(reduced))

    @property
    def constants(self) -> tuple[bytes, ...]:
        return tuple(constant.tobytes() for constant in self.builder.constants)

    def excess(self, results: int, rank: int) -> str | None:
        """Returns the first of the limits in docs/limits.md that it passes, if any."""
        names = [node.operation for node in self.builder.nodes]
        costly = [name for name in names if name in OPERATIONS and name not in CHEAP_OPERATIONS]
        long = [name for name in costly if name in _LONG_OPERATIONS]
        limits = (
            # These bound a kernel's compile time.
            (len(names), 256, "operations"),
            (len(costly), 48, "divisions, roots and transcendental functions"),
            (len(long), 8, f"calls of {', '.join(_LONG_OPERATIONS)}"),
            # These leave room for the operands in a kernel's 4096 bytes of parameters.
            (rank if self.inputs else 0, 8, "axes"),
            (len(self.inputs), min(12, _MAX_RUNS // (rank + 1)), "arrays"),
            (len(self.builder.constants), 64, "constants"),
            (results, 6, "results"),
        )
        return next((f"more than {most} {what}" for n, most, what in limits if n > most), None)

    def _scaled(self, value: int, accumulator: int) -> int:
        builder, held = self.builder, self.builder.nodes[0].dtype
        if self._factor is not None:
            accumulator = builder.add(
                "mul", held, accumulator, builder.constant(self._factor, held)
            )
        return self._rounded(value, accumulator)

    def _rounded(self, value: int, node: int) -> int:
        if value not in self._rules.rounds:
            return node
        builder, dtype = self.builder, self._graph.avals[value].dtype.name
        return builder.converted(builder.converted(node, dtype), builder.held(dtype))

    def _translate(self, step: Step, axes: Axes, depth: int) -> int:
        graph, builder = self._graph, self.builder
        if (viewed := viewed_axes(step, graph, axes)) is not None:
            return self._read(step.inputs[0], viewed, depth + 1)

        def read(value: int) -> int:
            return self._read(value, wide_axes(axes, graph.avals[value].shape), depth + 1)

        dtype = graph.avals[step.outputs[0]].dtype.name
        for mask, other in itertools.permutations(step.inputs) if step.name == "mul" else ():
            if (predicate := self._predicate(mask, step)) is not None:  # XLA selects here too.
                zero = builder.constant(0, dtype)
                return builder.add(
                    "select", builder.held(dtype), read(predicate), zero, read(other)
                )
        divisor = self._literal(step.inputs[-1]) if step.name == "div" else None
        if divisor is not None and (held := builder.held(dtype)) in ("float32", "float64"):
            with np.errstate(all="ignore"):  # XLA multiplies by the reciprocal too.
                factor = builder.constant(np.ones((), held) / divisor.astype(held), held)
            return builder.add("mul", held, read(step.inputs[0]), factor)
        return builder.translate(step, dtype, list(map(read, step.inputs)))

    def _predicate(self, value: int, step: Step) -> int | None:
        """Returns the bools that were cast to this operand, unless the step broadcasts it."""
        graph, cast = self._graph, self._graph.producers.get(self._graph.source(value))
        if cast is None or cast.name != "convert_element_type":
            return None
        is_whole = graph.avals[value].shape == graph.avals[step.outputs[0]].shape
        return (
            cast.inputs[0] if is_whole and graph.avals[cast.inputs[0]].dtype == np.bool_ else None
        )

    def _read(self, value: int, axes: Axes, depth: int) -> int:
        key = self._graph.source(value), axes
        if key[0] in self._fused:
            return self._fused[key[0]]
        if key not in self._nodes:
            node = self._compute(*key, depth)
            if node is None:
                node = self._input(Input(value, axes), self._graph.avals[value].dtype.name)
            else:
                self.computed.add(value)
            self._nodes[key] = node
        return self._nodes[key]

    def _compute(self, value: int, axes: Axes, depth: int) -> int | None:
        """Returns the node of a value that needs no accumulator, or None to leave it to XLA."""
        graph = self._graph
        dtype, step = graph.avals[value].dtype.name, graph.producers.get(value)
        if (literal := self._literal(value)) is not None:
            return self.builder.constant(literal, dtype)
        if step is None:
            return None
        if step.name == "iota":
            if (label := axes[step.params["dimension"]]) is None:
                return self.builder.constant(0, dtype)
            index = self.builder.converted(self._input(Input(None, (label,)), "int64"), dtype)
            return self.builder.converted(index, self.builder.held(dtype))
        if self._rules.gathers and axes == self._axes and None not in axes and picks_rows(step):
            (table, index), (rows, columns) = step.inputs, axes
            if graph.avals[table].shape[0] == 1:
                return self._read(table, (None, columns), depth + 1)
            return self._input(Input(table, (None, columns), Input(index, (rows, None))), dtype)
        # In the kernel it runs once for each element of the result, so costly small work stays out.
        varying = len(set(axes) - {None})
        pays = varying > 1 or axes == self._axes or (varying == 1 and is_cheap(step))
        pays = self._rules.computes(value) if self._rules.computes else pays
        fuses = (pays or self._rules.invariant) and is_elementwise(step, graph)
        if depth < _MAX_DEPTH and (fuses or viewed_axes(step, graph, axes) is not None):
            return self._translate(step, axes, depth)
        return None

    def _input(self, read: Input, dtype: str) -> int:
        if read not in self.inputs:
            self.inputs.append(read)
        node = self.builder.add(INPUT, dtype, self.inputs.index(read))
        return self.builder.converted(node, self.builder.held(dtype))

    def _literal(self, value: int) -> Any:
        number, chain = literal_of(self._graph, value)
        self.computed.update(chain)
        return number


def literal_of(graph: Graph, value: int) -> tuple[Any, list[int]]:
    """Returns the number in the program that fills the value, and the values that lead to it.

    If there is no such number, it returns None and no values.
    """
    chain = [value]
    while (step := graph.producers.get(graph.source(chain[-1]))) and step.name in _KEEP_A_NUMBER:
        chain.append(step.inputs[0])
    literal, dtypes = graph.source(chain[-1]), [graph.avals[x].dtype for x in chain]
    if literal not in graph.literals or graph.avals[literal].shape != ():
        return None, []
    # NumPy rounds to a float as XLA does, but does not saturate integers.
    if any(new != old and new.name not in FLOAT_TYPES for new, old in itertools.pairwise(dtypes)):
        return None, []
    with np.errstate(over="ignore"):
        number = functools.reduce(np.asarray, dtypes[::-1], np.asarray(graph.literals[literal]))
    return number, chain
