"""An elementwise function as kernels see it: from one element's accumulators to its results.

A semiring's multiplication is such a function too, whose accumulators are the operands' values.
"""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import PLAIN_TYPES

# Each operation is the function of that name in epilogue/elementwise.h, and follows the JAX
# primitive of that name. The relaxed ones stand in where a 16-bit result hides their error.
_CHEAP = """abs add bit_and bit_not bit_or bit_xor bitcast ceil convert eq floor ge gt is_finite le
lt max min mul multiply_add ne neg round_away round_even select shift_left shift_right_arithmetic
shift_right_logical sign sub"""
_COSTLY = """acos acosh asin asinh atan atanh cbrt cosh div erf erf_inv erfc exp exp2 expm1 log
log1p log2 logistic rsqrt sinh sqrt tanh"""
# These branch, so a thread cannot overlap its elements, and an epilogue has few warps to switch to.
_BRANCHING = {"rem": 40, "pow": 120} | dict.fromkeys(("atan2", "cos", "sin", "tan"), 80)
_RELAXED = dict.fromkeys(("relaxed_erfc", "relaxed_logistic", "relaxed_one_plus_tanh"), 8)
_RELAXED |= dict.fromkeys(("relaxed_exp", "relaxed_tanh"), 3)
CHEAP_OPERATIONS = frozenset(_CHEAP.split())
# In an epilogue on Hopper, each operation takes about as long as so many multiply-adds.
OPERATIONS = dict.fromkeys(CHEAP_OPERATIONS, 1) | dict.fromkeys(_COSTLY.split(), 20)
OPERATIONS |= _RELAXED | _BRANCHING

# These nodes read a value. Their one argument says which accumulator, input or constant.
ACCUMULATOR, INPUT, CONSTANT = "accumulator", "input", "constant"


class Node(NamedTuple):
    operation: str
    dtype: str
    arguments: tuple[int, ...]  # An operation's arguments are earlier nodes.


@dataclass(frozen=True)
class Function:
    """It identifies a kernel, so it leaves out the values of constants, which are parameters."""

    accumulators: int
    nodes: tuple[Node, ...]  # The accumulators come first.
    results: tuple[int, ...]
    reduced: tuple[int, ...] = ()  # These nodes go into reductions, and are not stored.

    def dtypes(self, operation: str) -> list[str]:
        return [node.dtype for node in self.nodes if node.operation == operation]

    @property
    def result_dtypes(self) -> list[str]:
        return [self.nodes[result].dtype for result in self.results]

    @property
    def reduced_dtypes(self) -> list[str]:
        return [self.nodes[node].dtype for node in self.reduced]

    def _live(self) -> list[int]:
        """Returns the accumulators, and the nodes that the results depend on, in order."""
        live = {*range(self.accumulators), *self.results, *self.reduced}
        for index in reversed(range(len(self.nodes))):
            if index in live and self.nodes[index].operation in OPERATIONS:
                live.update(self.nodes[index].arguments)
        return sorted(live)

    def operations(self) -> list[str]:
        """Returns the operations that a result depends on, in order."""
        names = (self.nodes[index].operation for index in self._live())
        return [name for name in names if name in OPERATIONS]

    @functools.cached_property
    def instructions(self) -> int:
        """Returns an estimate of the GPU instructions that one element takes."""
        return sum(map(OPERATIONS.__getitem__, self.operations()))

    def pruned(self) -> tuple["Function", dict[str, list[int]]]:
        """Returns the part that its results need, and the inputs and constants that this reads."""
        numbers = {old: new for new, old in enumerate(self._live())}
        read: dict[str, list[int]] = {ACCUMULATOR: [], INPUT: [], CONSTANT: []}
        nodes = []
        for operation, dtype, arguments in map(self.nodes.__getitem__, numbers):
            if operation in read:
                nodes.append(Node(operation, dtype, (len(read[operation]),)))
                read[operation] += arguments
            else:
                nodes.append(Node(operation, dtype, tuple(map(numbers.__getitem__, arguments))))
        results, reduced = (
            tuple(map(numbers.__getitem__, x)) for x in (self.results, self.reduced)
        )
        return Function(self.accumulators, tuple(nodes), results, reduced), read

    def contracted(self) -> "Function":
        """Returns it with each float32 product that only one sum uses in a fused multiply-add."""
        nodes, live = list(self.nodes), self._live()
        reads = (self.nodes[i].arguments for i in live if self.nodes[i].operation in OPERATIONS)
        uses = Counter(itertools.chain(self.results, self.reduced, *reads))
        for index in live:
            if nodes[index][:2] == ("add", "float32"):
                for product, other in itertools.permutations(nodes[index].arguments):
                    if nodes[product].operation == "mul" and uses[product] == 1:
                        nodes[index] = Node(
                            "multiply_add", "float32", (*nodes[product].arguments, other)
                        )
        return replace(self, nodes=tuple(nodes))

    def swapped(self) -> "Function":
        """Returns the function that takes its first two accumulators the other way round."""
        nodes = (
            node._replace(arguments=(1 - node.arguments[0],))
            if node.operation == ACCUMULATOR and node.arguments[0] < 2
            else node
            for node in self.nodes
        )
        return replace(self, nodes=tuple(nodes))

    def stored_dtype(self) -> str | None:
        """Returns the result's dtype if it does no more than round one accumulator, else None."""
        rounds = all(node.dtype in PLAIN_TYPES for node in self.nodes)
        plain = [node.operation for node in self.nodes[1:]] in ([], ["convert"] * rounds)
        is_last = self.results == (len(self.nodes) - 1,) and not self.reduced
        return self.nodes[-1].dtype if plain and is_last else None


def identity(accumulators: int, dtype: str) -> Function:
    """Returns the function whose results are its accumulators."""
    nodes = tuple(Node(ACCUMULATOR, dtype, (i,)) for i in range(accumulators))
    return Function(accumulators, nodes, tuple(range(accumulators)))
