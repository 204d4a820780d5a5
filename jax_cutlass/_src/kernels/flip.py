"""How a kernel exchanges the accumulators of pairs of columns (epilogue/register_epilogue.h)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_FRAGMENT_COLUMNS = 16  # epilogue/warp_tile.h
Runs = Sequence[tuple[int, int]]  # Each has a stride and an extent, with the innermost first.


class Flip(NamedTuple):
    """A visitor's pairs of columns, and its tables.

    Those are its inputs that vary by row and by column, which a thread holds in registers.
    """

    distance: int  # The columns of a pair lie so far apart.
    period: int  # The tables repeat after so many columns.
    repeats: bool  # Each of their odd columns equals the one before.
    tables: int

    @property
    def registers(self) -> int:
        """Returns how many registers hold the tables for one wgmma tile."""
        return self.tables * self.period // (4 if self.repeats else 2)

    def fits(self, tile_n: int) -> bool:
        """Returns whether one thread has both columns of a pair. It has two of every eight."""
        is_own = self.distance == 1 or self.distance % 8 == 0
        return is_own and tile_n % math.lcm(2 * self.distance, self.period) == 0


def flip_of(distance: int, tables: Sequence[Runs]) -> Flip:
    """Returns the flip whose tables have these runs along the columns."""
    varying = (runs if runs[-1][0] else runs[:-1] for runs in tables)
    period = math.lcm(_FRAGMENT_COLUMNS, *(math.prod(x for _, x in runs) for runs in varying))
    repeats = all(stride == 0 and extent % 2 == 0 for (stride, extent), *_ in tables)
    return Flip(distance, period, repeats, len(tables))
