"""Prints a function's nodes as C++.

Every name in the text is made up here, so nothing that a user wrote becomes code.
"""

from jax_cutlass._src.model.function import (
    ACCUMULATOR,
    CONSTANT,
    INTEGER_TYPES,
    NARROW_TYPES,
    OPERAND,
    OPERATIONS,
    Function,
    Node,
)

CXX_TYPES = {
    "bool": "bool",
    "int4": "jc::Int4",
    "float8_e4m3fn": "jc::Float8<4>",
    "float8_e5m2": "jc::Float8<5>",
    "float16": "jc::Float16",
    "bfloat16": "jc::BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "jc::Complex<float>",
    "complex128": "jc::Complex<double>",
    **{name: f"jc::{name.capitalize()}" for name in INTEGER_TYPES},
}


def statements(function: Function, accumulator: str, operand: str) -> list[str]:
    """They define v0, v1 and so on. The two strings spell an input, given its number."""

    def expression(node: Node) -> str:
        first, dtype = node.arguments[0], CXX_TYPES[node.dtype]
        if node.operation == ACCUMULATOR:
            held = "float" if node.dtype in NARROW_TYPES else dtype
            return f"static_cast<{held}>({accumulator.format(first)})"
        if node.operation == OPERAND:
            return f"jc::op::widen({operand.format(first)})"
        if node.operation == CONSTANT:
            return f"jc::op::widen(params.constant{first})"
        if node.operation not in OPERATIONS:
            raise ValueError(f"kernels have no operation {node.operation!r}")
        arguments = ", ".join(f"v{argument}" for argument in node.arguments)
        if node.operation in ("bitcast", "convert"):
            return f"jc::op::{node.operation}<{dtype}>({arguments})"
        return f"jc::op::rounded<{dtype}>(jc::op::{node.operation}({arguments}))"

    return [
        f"[[maybe_unused]] const auto v{i} = {expression(node)};"
        for i, node in enumerate(function.nodes)
    ]
