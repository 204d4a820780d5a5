"""How a quantised matrix lies in memory. docs/quantized.md defines the format."""

import math
from collections.abc import Sequence
from typing import NamedTuple

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
BYTE_TYPES = ("int8", *FP8_TYPES)

WHOLE = -1  # A block that spans its axis.


def block_count(size: int, block: int) -> int:
    return 1 if block == WHOLE else -(-size // block)


class Packing(NamedTuple):
    """Of a matrix of weights, whose rows run along K."""

    codes: str
    block: tuple[int, int]

    @property
    def run(self) -> int:
        """The values of a column that lie together."""
        return 32 if self.codes == "int4" else 128

    @property
    def run_elements(self) -> int:
        """The elements of the array of codes that hold a run: words for int4, else bytes."""
        return 4 if self.codes == "int4" else 128


class Quantization(NamedTuple):
    """A product's weights are packed. Its last operands are the scales that it applies.

    Those of the left operand come first, and then each weight's with any zero points. Each has the
    axes of its matrix, with one entry for each block.
    """

    packing: Packing
    padding: int  # The rows that fill up the last run.
    # If only the weights are quantised, the dtype that their values are rounded to.
    values: str = ""
    scales: str = ""  # The dtype of the weights', if it has any.
    zero_points: bool = False
    # If the left operand is codes too, and has scales, the depth of a block in one of its rows.
    lhs_block: int = 0

    @property
    def lhs_extras(self) -> int:
        return int(self.lhs_block != 0)

    @property
    def weight_extras(self) -> int:
        return bool(self.scales) + self.zero_points

    def shape(self, codes: Sequence[int]) -> tuple[int, ...]:
        """Of the weights whose array of codes has that shape."""
        *batch, runs, width = codes
        return (*batch, runs * self.packing.run - self.padding, width // self.packing.run_elements)

    def units(self, depth: int, columns: int) -> tuple[int, int]:
        """The most equal parts that K and N may be cut into, without cutting a run or a block."""
        down, across = map(abs, self.packing.block)
        grain = math.lcm(self.packing.run, down, self.lhs_block or 1)
        return 1 if depth % grain else depth // grain, 1 if columns % across else columns // across

    def extras(self, weights: int) -> int:
        return self.lhs_extras + weights * self.weight_extras
