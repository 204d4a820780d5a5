"""Splits an epilogue in three: what XLA runs before the kernel, the kernel's part, and the rest.

The kernel takes every elementwise step that follows from the accumulators. It reads what else those
need through broadcasts and transposes, so that nothing is expanded to the result's size.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.picking import picks_rows
from jax_cutlass._src.fusion.relaxation import relaxed
from jax_cutlass._src.fusion.translation import Builder, is_cheap, is_elementwise
from jax_cutlass._src.model.function import (
    ACCUMULATOR,
    CHEAP_OPERATIONS,
    FLOAT_TYPES,
    OPERAND,
    OPERATIONS,
    Function,
    identity,
)

# Their exact range reductions are long, and each adds up to a second to a kernel's compile time.
_LONG_OPERATIONS = ("sin", "cos", "tan", "pow", "rem")
# Of tile/element_map.h. An array takes about one for each of the result's axes, and one more.
_MAX_RUNS = 64
# Of the steps that lead to an operand, no more than this many in a row move into the kernel.
_MAX_DEPTH = 32
_KEEP_A_NUMBER = ("broadcast_in_dim", "convert_element_type", "pvary")

# For each axis of a value, the result's axis that it runs along, or None if its size is 1.
Axes = tuple[int | None, ...]


class Operand(NamedTuple):
    value: int | None  # None for the index along the one axis in `axes`.
    axes: Axes
    picks: int | None = None  # The value that picks one of its rows for each row of the result.


@dataclass(frozen=True)
class Partition:
    function: Function
    operands: tuple[Operand, ...]
    constants: tuple[Any, ...]
    results: tuple[int, ...]  # The values that the kernel writes.
    obstacle: str | None  # What keeps the rest out of the kernel.

    @property
    def arrays(self) -> list[int]:
        values = (value for operand in self.operands for value in (operand.value, operand.picks))
        return [value for value in values if value is not None]

    def with_indices_in_memory(self) -> Function:
        """The function, if each index comes as an array of int32."""
        nodes = (
            node._replace(dtype="int32")
            if node.operation == OPERAND and self.operands[node.arguments[0]].value is None
            else node
            for node in self.function.nodes
        )
        return Function(self.function.accumulators, tuple(nodes), self.function.results)


def partition(graph: Graph, accumulators: int, invariant: bool, gathers: bool) -> Partition:
    """The graph's first inputs are the accumulators.

    If `invariant`, an element's bits depend neither on the sizes nor on which results are wanted.
    If `gathers`, the kernel's rows are the result's, and it can read `table[index_of_row]`.
    """
    first = tuple(range(accumulators))
    fused, later, obstacle = set(first), set[int](), None
    steps, wanted = [], list(graph.outputs)
    for step in graph.steps_to(graph.outputs):
        if (fused | later).isdisjoint(step.inputs):
            continue
        if later.isdisjoint(step.inputs) and _keeps_elements_in_place(step, graph):
            fused.update(step.outputs)
            steps.append(step)
        else:
            later.update(step.outputs)
            wanted += step.inputs
            detail = " with accuracy=" if step.equation.params.get("accuracy") else ""
            if any(graph.avals[value].dtype.name.startswith("complex") for value in step.inputs):
                detail = " of complex values"
            obstacle = obstacle or f"{step.name}{detail}, which cannot be fused"

    results = tuple(dict.fromkeys(value for value in wanted if value in fused))
    kernel = _KernelPart(graph, accumulators, invariant, gathers)
    for step in steps:
        kernel.add_step(step)
    if excess := _excess(kernel, len(results)):
        stores = identity(accumulators, graph.avals[0].dtype.name)
        return Partition(stores, (), (), first, f"{excess}, which cannot be fused")
    builder = kernel.builder
    function = Function(accumulators, tuple(builder.nodes), tuple(map(kernel.node, results)))
    if not invariant:
        function = relaxed(function, builder.constants)
    return Partition(function, tuple(kernel.operands), tuple(builder.constants), results, obstacle)


def _excess(kernel: "_KernelPart", results: int) -> str | None:
    """The first of the limits in docs/limits.md that it passes."""
    names, rank = [node.operation for node in kernel.builder.nodes], len(kernel.shape)
    costly = [name for name in names if name in OPERATIONS and name not in CHEAP_OPERATIONS]
    long = [name for name in costly if name in _LONG_OPERATIONS]
    limits = (
        # These bound a kernel's compile time.
        (len(names), 256, "operations"),
        (len(costly), 48, "divisions, roots and transcendental functions"),
        (len(long), 8, f"calls of {', '.join(_LONG_OPERATIONS)}"),
        # These keep every kernel's parameters within 4096 bytes.
        (rank if kernel.operands else 0, 8, "axes"),
        (len(kernel.operands), min(12, _MAX_RUNS // (rank + 1)), "arrays"),
        (len(kernel.builder.constants), 64, "constants"),
        (results, 6, "results"),
    )
    passed = (f"more than {most} {what}" for count, most, what in limits if count > most)
    return next(passed, None)


def _whole(shape: tuple[int, ...]) -> Axes:
    return tuple(axis if size != 1 else None for axis, size in enumerate(shape))


def _keeps_elements_in_place(step: Step, graph: Graph) -> bool:
    shape = graph.avals[0].shape
    if len(step.outputs) != 1 or graph.avals[step.outputs[0]].shape != shape:
        return False
    return is_elementwise(step, graph) or _viewed_axes(step, graph, _whole(shape)) == _whole(shape)


def _viewed_axes(step: Step, graph: Graph, axes: Axes) -> Axes | None:
    """The axes of the step's input, if its output, which has `axes`, is a mere view of that."""
    if len(step.inputs) != 1:
        return None
    params, shape = step.equation.params, graph.avals[step.inputs[0]].shape
    if step.name == "broadcast_in_dim":
        places = zip(params["broadcast_dimensions"], shape, strict=True)
        return tuple(axes[place] if size != 1 else None for place, size in places)
    if step.name == "transpose":
        return tuple(axes[params["permutation"].index(axis)] for axis in range(len(shape)))
    if step.name == "squeeze" or (step.name == "reshape" and params["dimensions"] is None):
        sizes = [size for size in graph.avals[step.outputs[0]].shape if size != 1]
        if sizes == [size for size in shape if size != 1]:
            wide = (axis for axis in axes if axis is not None)
            return tuple(next(wide) if size != 1 else None for size in shape)
    return None


class _KernelPart:
    def __init__(self, graph: Graph, accumulators: int, invariant: bool, gathers: bool) -> None:
        self.builder = Builder()
        self.operands: list[Operand] = []
        self.shape = graph.avals[0].shape
        self._graph = graph
        self._invariant = invariant
        self._gathers = gathers
        self._whole = _whole(self.shape)
        self._nodes = {
            (value, self._whole): self.builder.add(
                ACCUMULATOR, graph.avals[value].dtype.name, value
            )
            for value in range(accumulators)
        }

    def node(self, value: int) -> int:
        return self._nodes[value, self._whole]

    def add_step(self, step: Step) -> None:
        self._nodes[step.outputs[0], self._whole] = self._computed(step, self._whole, 0)

    def _computed(self, step: Step, axes: Axes, depth: int) -> int:
        graph = self._graph
        if (viewed := _viewed_axes(step, graph, axes)) is not None:
            return self._read(step.inputs[0], viewed, depth + 1)

        def read(value: int) -> int:
            sizes = zip(axes, graph.avals[value].shape, strict=False)
            return self._read(
                value, tuple(a if size != 1 else None for a, size in sizes), depth + 1
            )

        dtype = graph.avals[step.outputs[0]].dtype.name
        divisor = self._literal(step.inputs[-1]) if step.name == "div" else None
        if divisor is not None and dtype in ("float32", "float64"):
            # As XLA does.
            with np.errstate(all="ignore"):
                factor = self.builder.constant(np.ones_like(divisor) / divisor, dtype)
            return self.builder.add("mul", dtype, read(step.inputs[0]), factor)
        return self.builder.translate(step, dtype, list(map(read, step.inputs)))

    def _read(self, value: int, axes: Axes, depth: int) -> int:
        if (value, axes) not in self._nodes:
            self._nodes[value, axes] = self._independent(value, axes, depth)
        return self._nodes[value, axes]

    def _independent(self, value: int, axes: Axes, depth: int) -> int:
        """The node of a value that does not depend on the accumulators."""
        graph = self._graph
        dtype, step = graph.avals[value].dtype.name, graph.producers.get(value)
        if (literal := self._literal(value)) is not None:
            return self.builder.constant(literal, dtype)
        if step and step.name == "iota":
            index = self._operand(
                Operand(None, (axes[step.equation.params["dimension"]],)), "int64"
            )
            return self.builder.add("convert", dtype, index)
        if step and self._gathers and axes == (0, 1) and picks_rows(step.equation):
            table, index = step.inputs
            if graph.avals[table].shape[0] == 1:
                return self._read(table, (None, 1), depth + 1)
            return self._operand(Operand(table, axes, index), dtype)
        if step and depth < _MAX_DEPTH and self._belongs_in_kernel(step, axes):
            return self._computed(step, axes, depth)
        return self._operand(Operand(value, axes), dtype)

    def _belongs_in_kernel(self, step: Step, axes: Axes) -> bool:
        """There it runs once for every element of the result, so costly small work stays out."""
        if _viewed_axes(step, self._graph, axes) is not None:
            return True
        varying = len(set(axes) - {None})
        worthwhile = varying > 1 or axes == self._whole or (varying == 1 and is_cheap(step))
        return (worthwhile or self._invariant) and is_elementwise(step, self._graph)

    def _operand(self, operand: Operand, dtype: str) -> int:
        if operand not in self.operands:
            self.operands.append(operand)
        return self.builder.add(OPERAND, dtype, self.operands.index(operand))

    def _literal(self, value: int) -> Any:
        """The one number that fills the value, if it is written in the program. Else None."""
        graph, dtypes = self._graph, [self._graph.avals[value].dtype]
        while (step := graph.producers.get(value)) and step.name in _KEEP_A_NUMBER:
            value = step.inputs[0]
            dtypes.append(graph.avals[value].dtype)
        if value not in graph.constants or graph.avals[value].shape != ():
            return None
        # NumPy rounds to a float as XLA does, but does not saturate integers.
        if any(
            new != old and new.name not in FLOAT_TYPES for new, old in itertools.pairwise(dtypes)
        ):
            return None
        with np.errstate(over="ignore"):
            return functools.reduce(
                np.asarray, reversed(dtypes), np.asarray(graph.constants[value])
            )
