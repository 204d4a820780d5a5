"""Which JAX primitives work element by element, and how a kernel's operations spell each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.model.function import (
    CHEAP_OPERATIONS,
    CONSTANT,
    FLOAT_TYPES,
    OPERATIONS,
    READ_ONLY_TYPES,
    VALUE_TYPES,
    Node,
)

_RENAMED = {
    "add_any": "add",
    "and": "bit_and",
    "bitcast_convert_type": "bitcast",
    "convert_element_type": "convert",
    "fmuladd": "multiply_add",
    "not": "bit_not",
    "or": "bit_or",
    "select_n": "select",
    "xor": "bit_xor",
}
_UNCHANGED = {"copy", "name", "pvary", "stop_gradient"}
_COMPOSED = {"clamp", "integer_pow", "one_minus_square", "polynomial", "round", "square"}
# These may have operands of other types than their result's.
_MIXED = {"bitcast", "convert", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "pow", "select"}
# Any other parameter, such as a required accuracy, must be None.
_UNDERSTOOD = {"name", "new_dtype", "weak_type", "rounding_method", "unroll", "y", "axes"}


def is_elementwise(step: Step, graph: Graph) -> bool:
    """Whether `Builder.translate` takes it."""
    name = _RENAMED.get(step.name, step.name)
    if name not in OPERATIONS | _UNCHANGED | _COMPOSED:
        return False
    if any(v is not None for key, v in step.equation.params.items() if key not in _UNDERSTOOD):
        return False
    dtypes = [graph.avals[value].dtype for value in step.inputs + step.outputs]
    read_only = name == "convert" and dtypes[0].name in READ_ONLY_TYPES
    if any(dtype.name not in VALUE_TYPES for dtype in dtypes[read_only:]):
        return False
    if name == "bitcast":  # 16-bit floats are held widened.
        narrow = any(dtype.name in FLOAT_TYPES[:2] for dtype in dtypes)
        return dtypes[0].itemsize == dtypes[1].itemsize and not narrow
    if name == "select":
        return dtypes[0] == np.bool_ and len(step.inputs) == 3
    return name in _MIXED or len(set(dtypes)) == 1


def is_cheap(step: Step) -> bool:
    return _RENAMED.get(step.name, step.name) in CHEAP_OPERATIONS | _UNCHANGED | _COMPOSED


class Builder:
    """Collects a function's nodes, each only once, and its constants' values."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: list[Any] = []
        self._numbers: dict[Node, int] = {}

    def add(self, operation: str, dtype: str, *arguments: int) -> int:
        node = Node(operation, dtype, arguments)
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def constant(self, value: Any, dtype: str) -> int:
        """Equal values are not merged, or the kernel would depend on them."""
        self.constants.append(np.asarray(value).astype(dtype))
        return self.add(CONSTANT, dtype, len(self.constants) - 1)

    def translate(self, step: Step, dtype: str, arguments: Sequence[int]) -> int:
        params, (x, *others) = step.equation.params, arguments

        def apply(operation: str, *arguments: int) -> int:
            return self.add(operation, dtype, *arguments)

        def converted(node: int) -> int:
            return node if self.nodes[node].dtype == dtype else apply("convert", node)

        match _RENAMED.get(step.name, step.name):
            case name if name in _UNCHANGED or name == "convert":
                return converted(x)
            case "clamp":
                return apply("min", apply("max", others[0], x), others[1])
            case "integer_pow":
                return self._power(x, params["y"])
            case "square":
                return self._power(x, 2)
            case "one_minus_square":
                one = self.constant(1, dtype)
                return apply("mul", apply("add", one, x), apply("sub", one, x))
            case "polynomial":
                total = others.pop()
                for coefficient in reversed(others):
                    total = apply("multiply_add", total, x, coefficient)
                return total
            case "pow":
                return apply("pow", x, converted(others[0]))
            case "round":
                to_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
                return apply("round_even" if to_even else "round_away", x)
            case name:
                return apply(name, *arguments)

    def _power(self, base: int, exponent: int) -> int:
        dtype = self.nodes[base].dtype
        if exponent == 0:
            return self.constant(1, dtype)
        if exponent < 0:
            return self.add("div", dtype, self.constant(1, dtype), self._power(base, -exponent))
        if exponent == 1:
            return base
        rest = self._power(self.add("mul", dtype, base, base), exponent // 2)
        return self.add("mul", dtype, base, rest) if exponent % 2 else rest
