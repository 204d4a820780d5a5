"""The axes in which a quantised array shows each of its packed matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self


class View(NamedTuple):
    """It splits a matrix's rows and columns into further axes, and then permutes all of those.

    The sizes of the outermost parts are left out, since `shard_map` may show only some of a matrix.
    """

    rows: tuple[int, ...] = ()  # These are the sizes of the rows' inner parts.
    columns: tuple[int, ...] = ()
    permutation: tuple[int, ...] = (0, 1)

    @property
    def is_split(self) -> bool:
        return bool(self.rows or self.columns)

    @property
    def keeps_axes(self) -> bool:
        """Returns whether it shows the rows as they are, and then the columns in their order."""
        return not self.rows and self.permutation == tuple(sorted(self.permutation))

    @property
    def unit_axes(self) -> int:
        """Returns how many axes of size 1 each leaf ends in, so that the array's specs fit it."""
        return len(self.columns) if self.keeps_axes else 0

    def split(self, rows: int, columns: int) -> tuple[int, ...]:
        """Returns the sizes of that matrix's axes, before they are permuted."""
        down, across = math.prod(self.rows), math.prod(self.columns)
        if rows % down or columns % across:
            raise ValueError(
                f"a quantised {rows} x {columns} matrix cannot be split into inner axes of "
                f"{self.rows} and {self.columns}"
            )
        return rows // down, *self.rows, columns // across, *self.columns

    def shape(self, stored: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape in which it shows a stack of matrices."""
        *batch, rows, columns = stored
        return (*batch, *map(self.split(rows, columns).__getitem__, self.permutation))

    def header(self) -> list[int]:
        return [len(self.rows), len(self.columns), *self.rows, *self.columns, *self.permutation]

    @classmethod
    def from_header(cls, header: Sequence[int]) -> Self | None:
        """Returns None if the numbers describe no view."""
        if len(header) < 2:
            return None
        rows, columns, *rest = header
        sizes, permutation = rest[: rows + columns], tuple(rest[rows + columns :])
        is_permutation = sorted(permutation) == list(range(len(sizes) + 2))
        if min(rows, columns) < 0 or min(sizes, default=1) < 1 or not is_permutation:
            return None
        return cls(tuple(sizes[:rows]), tuple(sizes[rows:]), permutation)


PLAIN, TRANSPOSED = View(), View(permutation=(1, 0))
