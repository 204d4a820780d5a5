"""A semiring, as a product carries it."""

import dataclasses
import functools
from collections.abc import Hashable

from jax_cutlass._src.lowering.epilogue import Epilogue
from jax_cutlass._src.model.function import NARROW_TYPES, OPERATIONS, VALUE_TYPES
from jax_cutlass._src.model.problem import Terms


@dataclasses.dataclass(frozen=True)
class Semiring:
    """`multiply` takes two scalars, and then the arrays that it captured: the product's extras."""

    multiply: Epilogue = dataclasses.field(compare=False)
    reduce: str
    identity: Hashable = dataclasses.field(default_factory=object)

    def __repr__(self) -> str:
        return repr((self.multiply, self.reduce) if self.obstacle else (self.terms, self.scalars))

    def by_value(self) -> "Semiring":
        """Equal to all that compute the same, whatever their custom derivatives."""
        return dataclasses.replace(self, identity=self.multiply.graph.fingerprint())

    @property
    def captured(self) -> int:
        return len(self.multiply.jaxpr.invars) - 2

    @property
    def scalars(self) -> list[int]:
        """Which of the captured arrays a kernel reads."""
        return [value - 2 for value in self.multiply.partition.arrays]

    @property
    def terms(self) -> Terms:
        part = self.multiply.partition
        return Terms(part.function, self.reduce, tuple(x.tobytes() for x in part.constants))

    @property
    def rounds_once(self) -> bool:
        """Whether it is at most one operation, and XLA holds no value of it in a wider type."""
        nodes = self.multiply.partition.function.nodes
        narrow = any(node.dtype in NARROW_TYPES for node in nodes)
        return not (self.obstacle or narrow) and sum(x.operation in OPERATIONS for x in nodes) <= 1

    @functools.cached_property
    def obstacle(self) -> str | None:
        """What keeps it out of the kernels."""
        graph = self.multiply.graph
        for value in (0, 1, *graph.outputs):
            if (name := graph.avals[value].dtype.name) not in VALUE_TYPES:
                return f"semiring kernels do not compute in {name}"
        if self.multiply.obstacle:
            return f"multiply uses {self.multiply.obstacle}"
        if not self.multiply.partition.results:
            return "multiply ignores both of its arguments"
        for operand in self.multiply.partition.operands:
            if operand.axes or operand.value not in range(2, 2 + self.captured):
                return "multiply takes a scalar from a larger array (do that outside it)"
        return None
