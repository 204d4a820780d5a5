"""Lays out a tile in shared memory (tile/shared_tile.h), with few bank conflicts."""

import math
from collections import Counter
from typing import NamedTuple

from jax_cutlass._src.ir.gpu import VECTOR_BYTES, WARP
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels.families.thin.caching import cached_while_planning
from jax_cutlass._src.kernels.source import Config

_PADDINGS = 8  # So many vectors cover all banks.
_SHORT_RUN_VECTORS = 2  # A run that is shorter wastes too much on its partial vectors.

_Pitches = tuple[int, int]  # These are between matrices, and between lines.


class Extent(NamedTuple):
    """Counts or steps along an array's three axes, of which the last is contiguous."""

    matrices: int
    lines: int
    line: int


class Access(NamedTuple):
    """Where in a tile each lane of a warp reads or writes, and how many elements at most."""

    lanes: frozenset[tuple[int, int, int]]
    width: int


class SharedTile(NamedTuple):
    element_bytes: int
    tile: Extent
    strides: Extent  # These are the array's,
    pitches: Extent  # and these the shared tile's.
    run_axes: int
    origin_alignment: int
    whole_vectors: bool
    whole_sectors: bool
    wavefronts: int  # Shared memory serves the warp's access in so many cycles.

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.element_bytes

    @property
    def alignment(self) -> int:
        """Returns the most elements that divide the start of each line."""
        return math.gcd(self.origin_alignment, *self.pitches[:2])

    @property
    def runs(self) -> int:
        return math.prod(self.tile[: 3 - self.run_axes])

    @property
    def size(self) -> int:
        last = sum(
            (count - 1) * pitch for count, pitch in zip(self.tile, self.pitches, strict=True)
        )
        return round_up(self.vector - self.origin_alignment + last + 1, self.vector)

    @property
    def floats(self) -> int:
        return self.size * self.element_bytes // 4

    def config(self) -> Config:
        return {
            **dict(zip(("kMatrices", "kLines", "kLine"), self.tile, strict=True)),
            "kMatrixStride": self.strides.matrices,
            "kLineStride": self.strides.lines,
            "kMatrixPitch": self.pitches.matrices,
            "kLinePitch": self.pitches.lines,
            "kRunAxes": self.run_axes,
            "kOriginAlignment": self.origin_alignment,
            "kWholeVectors": self.whole_vectors,
            "kWholeSectors": self.whole_sectors,
            "kSize": self.size,
        }


@cached_while_planning
def shared_tile(
    element_bytes: int, array: Extent, strides: Extent, tile: Extent, step: int, access: Access
) -> SharedTile:
    """Returns the layout of an array's tile. Tiles may also start at any multiple of `step`."""
    vector = VECTOR_BYTES // element_bytes
    steps = (x * stride for x, size, stride in zip(tile, array, strides, strict=True) if x < size)
    sector_origin = math.gcd(2 * vector, step, *steps)
    origin = math.gcd(vector, sector_origin)
    tile = tile if strides.matrices else tile._replace(matrices=1)
    own = [stride * (count > 1) for count, stride in zip(tile[:2], strides, strict=False)]
    start = math.gcd(origin, *own)

    def wavefronts(matrix_pitch: int, line_pitch: int) -> int:
        width = min(access.width, start)
        return _wavefronts(access.lanes, element_bytes, width, matrix_pitch, line_pitch)

    def padded(stride: int, length: int) -> range:
        """Returns the pitches with which no two runs share a vector."""
        least = length + vector - start
        least += (stride - least) % vector
        return range(least, least + _PADDINGS * vector, vector)

    def best(pitches: list[_Pitches], joined: _Pitches | None, length: int) -> _Pitches:
        """Returns the best of the pitches, or else those that join runs of that length."""
        if joined and (length < _SHORT_RUN_VECTORS * vector or wavefronts(*joined) <= 2):
            return joined
        found = next((x for x in pitches if wavefronts(*x) == 1), None)
        found = found or min(pitches, key=lambda x: wavefronts(*x))
        return joined if joined and wavefronts(*joined) <= wavefronts(*found) else found

    line_pitch, axes = 0, 2
    if tile.lines > 1:
        joined = (0, tile.line) if strides.lines == tile.line == array.line else None
        chosen = best([(0, x) for x in padded(strides.lines, tile.line)], joined, tile.line)
        line_pitch, axes = chosen[1], 1 + (chosen is joined)
    matrix_pitch, length = 0, (tile.lines - 1) * line_pitch + tile.line
    if tile.matrices > 1:
        joins = axes == 2 and tile[1:] == array[1:] and strides.matrices == length
        joined = (length, line_pitch) if joins else None
        chosen = best([(x, line_pitch) for x in padded(strides.matrices, length)], joined, length)
        matrix_pitch, axes = chosen[0], axes + (chosen is joined)

    # The outermost axis of a run is as long as a tile, or as what the last tile has left.
    inner, outer = math.prod(tile[4 - axes :]), 3 - axes
    lengths = (inner * tile[outer], inner * array[outer], *own[:outer])
    if axes == 2 and tile.lines == 1:
        lengths += (array.line,)
    unit = math.gcd(sector_origin, *lengths)
    whole = unit >= vector, unit > vector
    pitches = Extent(matrix_pitch, line_pitch, 1)
    conflicts = wavefronts(matrix_pitch, line_pitch)
    return SharedTile(element_bytes, tile, strides, pitches, axes, origin, *whole, conflicts)


@cached_while_planning
def _wavefronts(
    lanes: frozenset[tuple[int, int, int]],
    size: int,
    width: int,
    matrix_pitch: int,
    line_pitch: int,
) -> int:
    """Returns the most words that an access of `width` elements of that size asks of one bank."""
    firsts = {(x * matrix_pitch + y * line_pitch + z) * size // 4 for x, y, z in lanes}
    words = {first + i for first in firsts for i in range(max(1, width * size // 4))}
    return max(Counter(word % WARP for word in words).values())
