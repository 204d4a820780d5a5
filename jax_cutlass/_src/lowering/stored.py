"""The order in which an operand lies in memory, given the transposes that it has come through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax_cutlass._src import compat
from jax_cutlass._src.model.contraction import stride


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # Major to minor.

    @classmethod
    def plain(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple(range(len(shape))))

    @property
    def is_plain(self) -> bool:
        wide = [axis for axis in self.axes if self.shape[axis] != 1]
        return wide == sorted(wide)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, and zero along an axis of size 1."""
        sizes = dict(enumerate(self.shape))
        return tuple(stride(self.axes, sizes, axis) * (size != 1) for axis, size in sizes.items())

    def transposed(self, permutation: Sequence[int]) -> "Stored":
        shape = tuple(self.shape[axis] for axis in permutation)
        return Stored(shape, tuple(map(list(permutation).index, self.axes)))

    def reshaped(self, shape: Sequence[int]) -> "Stored":
        """The order survives only if axes of size 1 are all that comes or goes."""
        old, new = ([i for i, size in enumerate(s) if size != 1] for s in (self.shape, shape))
        if [self.shape[axis] for axis in old] != [shape[axis] for axis in new]:
            return Stored.plain(shape)
        narrow = (axis for axis in range(len(shape)) if axis not in new)
        wide = (new[old.index(axis)] for axis in self.axes if axis in old)
        return Stored(tuple(shape), (*narrow, *wide))


def stored_value(value: Any) -> tuple[Stored, Any]:
    """The order of an MLIR value, and the earlier value that has those bytes in plain order."""
    views = []
    while view := compat.producing_view(value):
        views.append((value, view[1]))
        value = view[0]
    stored = Stored.plain(value.type.shape)
    for later, permutation in reversed(views):
        if permutation is not None:
            stored = stored.transposed(permutation)
        elif (stored := stored.reshaped(later.type.shape)).is_plain:
            value = later
    return stored, value
