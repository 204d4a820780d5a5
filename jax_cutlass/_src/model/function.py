"""An epilogue as kernels see it: a function from one element's accumulators to its results.

A semiring's multiplication is such a function too, whose two accumulators are the operands' values.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

# The types that a function may read, compute in and write, by their NumPy names.
NARROW_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*NARROW_TYPES, "float32", "float64")
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
VALUE_TYPES = ("bool", *INTEGER_TYPES, *FLOAT_TYPES)
READ_ONLY_TYPES = ("float8_e4m3fn", "float8_e5m2")  # It may read and convert these.

# Each operation is the function of that name in epilogue/elementwise.h, and follows the JAX
# primitive of that name.
_CHEAP = """abs add bit_and bit_not bit_or bit_xor bitcast ceil convert eq floor ge gt is_finite le
lt max min mul multiply_add ne neg round_away round_even select shift_left shift_right_arithmetic
shift_right_logical sign sub"""
_COSTLY = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh div erf erf_inv erfc exp exp2
expm1 log log1p log2 logistic pow rem rsqrt sin sinh sqrt tan tanh"""
_RELAXED = "relaxed_erfc relaxed_logistic relaxed_one_plus_tanh"  # See fusion/relaxation.py.
CHEAP_OPERATIONS = frozenset(_CHEAP.split())
RELAXED_OPERATIONS = frozenset(_RELAXED.split())
OPERATIONS = CHEAP_OPERATIONS | RELAXED_OPERATIONS | frozenset(_COSTLY.split())

# What is not an operation. Its one argument counts things of its kind.
ACCUMULATOR, OPERAND, CONSTANT = "accumulator", "operand", "constant"


class Node(NamedTuple):
    operation: str
    dtype: str
    arguments: tuple[int, ...]  # Earlier nodes.


@dataclass(frozen=True)
class Function:
    """Constants' values are run-time arguments, so they are not here."""

    accumulators: int
    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def dtypes(self, operation: str) -> list[str]:
        return [node.dtype for node in self.nodes if node.operation == operation]

    @property
    def result_dtypes(self) -> list[str]:
        return [self.nodes[result].dtype for result in self.results]

    def operations(self) -> list[str]:
        """Those that a result depends on, in order."""
        needed, found = set(self.results), []
        for index, node in reversed(list(enumerate(self.nodes))):
            if index in needed and node.operation in OPERATIONS:
                needed.update(node.arguments)
                found.append(node.operation)
        return found[::-1]

    @functools.cached_property
    def instructions(self) -> int:
        """Roughly."""
        return sum(
            1 if name in CHEAP_OPERATIONS else 8 if name in RELAXED_OPERATIONS else 20
            for name in self.operations()
        )

    def exchanged(self) -> "Function":
        """The function that takes its two accumulators the other way round."""
        nodes = (
            node._replace(arguments=(1 - node.arguments[0],))
            if node.operation == ACCUMULATOR
            else node
            for node in self.nodes
        )
        return Function(self.accumulators, tuple(nodes), self.results)

    def stores_only(self) -> str:
        """The dtype, if it does no more than round one accumulator. Else the empty string."""
        rounds = all(node.dtype in (*NARROW_TYPES, "float32") for node in self.nodes)
        plain = [node.operation for node in self.nodes[1:]] in ([], ["convert"] * rounds)
        return self.nodes[-1].dtype if plain and self.results == (len(self.nodes) - 1,) else ""


def identity(accumulators: int, dtype: str = "float32") -> Function:
    nodes = tuple(Node(ACCUMULATOR, dtype, (i,)) for i in range(accumulators))
    return Function(accumulators, nodes, tuple(range(accumulators)))


class AxisMap(NamedTuple):
    """tile/element_map.h."""

    runs: int
    contiguous: bool
    indexed: bool = False  # Its one run is taken in the order that an array of indices gives.


class Access(NamedTuple):
    """How a kernel finds an operand's element."""

    in_memory: bool  # If not, the operand's value is its offset: an index along one axis.
    batch: AxisMap
    rows: AxisMap
    columns: AxisMap


@dataclass(frozen=True)
class FusedOutput:
    """The output operator that applies a function."""

    function: Function
    accesses: tuple[Access, ...]

    @functools.cached_property
    def instructions(self) -> int:
        """Roughly, for one element."""
        return self.function.instructions + len(self.accesses)

    @functools.cached_property
    def matrix_operands(self) -> list[tuple[str, Access]]:
        """Those that vary by row and by column, with their types."""
        pairs = zip(self.function.dtypes(OPERAND), self.accesses, strict=True)
        return [
            (dtype, access) for dtype, access in pairs if access.rows.runs and access.columns.runs
        ]


Output = FusedOutput | str  # A dtype stands for the operator that just stores the sums.
