"""Swaps in cheaper functions where a 16-bit result cannot show the difference.

Each relaxed function is within 2^-14 of the true value. Only products pass a relative error on
unchanged, so a node qualifies if it reaches the results through nothing else, and at most four
times. That keeps the error under half a unit in the last place of a float16.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace

from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.function import CONSTANT, OPERATIONS, Function, Node

_MAX_FACTORS = 4
_NEVER = _MAX_FACTORS + 1


def relaxed(function: Function, constants: Sequence[bytes]) -> Function:
    nodes = list(function.nodes)
    factors = _factor_counts(function)

    def is_one(index: int) -> bool:
        node = nodes[index]
        return node.operation == CONSTANT and constants[node.arguments[0]] == struct.pack("f", 1)

    def cheaper(node: Node) -> Node | None:
        if node.operation in ("erfc", "logistic"):
            return node._replace(operation=f"relaxed_{node.operation}")
        if node.operation == "add":
            for one, other in (node.arguments, node.arguments[::-1]):
                if is_one(one) and nodes[other].operation == "tanh":
                    return Node("relaxed_one_plus_tanh", node.dtype, nodes[other].arguments)
        return None

    budget = _MAX_FACTORS
    for index, node in enumerate(function.nodes):
        if node.dtype == "float32" and factors[index] <= budget and (swapped := cheaper(node)):
            nodes[index] = swapped
            budget -= factors[index]
    return replace(function, nodes=tuple(nodes))


def _factor_counts(function: Function) -> list[int]:
    """Returns how often each node is a factor of a 16-bit result. Other uses count as too many."""
    counts = [_NEVER * (index in function.reduced) for index in range(len(function.nodes))]
    for result, dtype in zip(function.results, function.result_dtypes, strict=True):
        counts[result] += 1 if dtype in NARROW_TYPES else _NEVER
    for index, node in reversed(list(enumerate(function.nodes))):
        if node.operation in OPERATIONS:
            rounds_result = node.operation == "convert" and index in function.results
            passes = rounds_result or node.operation in ("mul", "neg", "select")
            for argument in node.arguments:
                counts[argument] += counts[index] if passes else _NEVER
    return counts
