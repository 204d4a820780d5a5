"""Which JAX primitives work element by element, and how a kernel's operations spell each."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.ir.dtypes import FLOAT_TYPES, FP8_TYPES, NARROW_TYPES, VALUE_TYPES
from jax_cutlass._src.ir.function import CHEAP_OPERATIONS, CONSTANT, OPERATIONS, Node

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
# Where 16-bit values are computed in float32, these err less than the roundings that are skipped.
_RELAXED = {"float16": ("erfc", "exp", "logistic"), "bfloat16": ("erfc", "exp", "logistic", "tanh")}
_COMPOSED = {"clamp", "integer_pow", "one_minus_square", "polynomial", "round", "square"}
_KNOWN = OPERATIONS.keys() | _UNCHANGED | _COMPOSED
# These may have operands of other types than their result's.
_MIXED = {"bitcast", "convert", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "pow", "select"}
# Any other parameter, such as a required accuracy, must be None.
_UNDERSTOOD = {"name", "new_dtype", "weak_type", "rounding_method", "unroll", "y", "axes"}


def is_elementwise(step: Step, graph: Graph) -> bool:
    """Returns whether `Builder.translate` takes it."""
    if step not in graph.elementwise:
        graph.elementwise[step] = _is_elementwise(step, graph)
    return graph.elementwise[step]


def _is_elementwise(step: Step, graph: Graph) -> bool:
    name = _RENAMED.get(step.name, step.name)
    if name == "reduce_precision":  # JAX rounds a saved value to its own format with this.
        dtype, bits = graph.avals[step.inputs[0]].dtype, step.params
        own = (jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant) if dtype.name in FLOAT_TYPES else None
        return own == (bits["exponent_bits"], bits["mantissa_bits"])
    if name not in _KNOWN:
        return False
    others = {key: v for key, v in step.params.items() if key not in _UNDERSTOOD and v is not None}
    # The transpose of a cast names the sharding that its operand has anyway.
    if others and others != {"sharding": graph.avals[step.inputs[0]].sharding}:
        return False
    return _takes_types(name, *(graph.avals[value].dtype for value in step.inputs + step.outputs))


@functools.cache
def _takes_types(name: str, *dtypes: Any) -> bool:
    """Returns whether the operation takes these types, of which the last is its result's."""
    read_only = name == "convert" and dtypes[0].name in FP8_TYPES
    if any(dtype.name not in VALUE_TYPES for dtype in {*dtypes[read_only:]}):
        return False
    if name == "bitcast":  # 16-bit floats are held widened.
        narrow = any(dtype.name in NARROW_TYPES for dtype in dtypes)
        return dtypes[0].itemsize == dtypes[1].itemsize and not narrow
    if name == "select":
        return dtypes[0] == np.bool_ and len(dtypes) == 4
    return name in _MIXED or len(set(dtypes)) == 1


def is_cheap(step: Step) -> bool:
    return _RENAMED.get(step.name, step.name) in CHEAP_OPERATIONS | _UNCHANGED | _COMPOSED


class Builder:
    """Collects a function's nodes, each only once, and its constants' values.

    If it `widens`, it computes 16-bit values in float32, and rounds only where a step says so.
    """

    def __init__(self, *, widens: bool = False) -> None:
        self.widens = widens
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
        """Returns a new node. Merging equal values would make the kernel depend on them."""
        self.constants.append(np.asarray(value).astype(dtype).astype(self.held(dtype)))
        return self.add(CONSTANT, self.held(dtype), len(self.constants) - 1)

    def held(self, dtype: str) -> str:
        """Returns the type in which it computes values of `dtype`."""
        return "float32" if self.widens and dtype in NARROW_TYPES else dtype

    def converted(self, node: int, dtype: str) -> int:
        operation, own, (source, *_) = self.nodes[node]
        was_widened = (operation, own) == ("convert", "float32") and dtype in NARROW_TYPES
        if was_widened and self.nodes[source].dtype == dtype:
            return source
        return node if own == dtype else self.add("convert", dtype, node)

    def translate(self, step: Step, typed: str, arguments: Sequence[int]) -> int:
        """Returns the node for a step whose result has the dtype `typed`."""
        params, (x, *others), dtype = step.params, arguments, self.held(typed)

        def apply(operation: str, *arguments: int) -> int:
            return self.add(operation, dtype, *arguments)

        match _RENAMED.get(step.name, step.name):
            case name if name in _UNCHANGED:
                return x
            case "convert" | "reduce_precision":
                return self.converted(self.converted(x, typed), dtype)
            case name if dtype != typed and name in _RELAXED[typed]:
                return apply(f"relaxed_{name}", x)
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
                return apply("pow", x, self.converted(others[0], dtype))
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
