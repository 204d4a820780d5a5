"""The buffers of a custom call. Launches name them, and lowering then supplies each one."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES


class Repacking(NamedTuple):
    """XLA views an array as (-1, line, inner), moves `line` last, and pads it to `pitch`."""

    line: int
    inner: int
    pitch: int


@dataclass(frozen=True)
class Argument:
    """One of the primitive's operands. Each of the optional fields costs XLA a copy of it."""

    index: int
    name: str  # `explain` calls it so.
    shape: tuple[int, ...]
    dtype: Any
    order: tuple[int, ...] | None = None  # The kernel needs its axes so, from major to minor.
    repacking: Repacking | None = None
    rounds_to_tf32: bool = False

    @property
    def is_rewritten(self) -> bool:
        """Returns whether XLA makes another array of it, which a change of order may not."""
        return bool(self.repacking or self.rounds_to_tf32)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Result:
    index: int


@dataclass(frozen=True)
class Workspace:
    """Scratch memory, which XLA allocates as a further result of the call."""

    name: str
    floats: int
    remark: str | None = None  # If it holds a copy of an operand, `explain` prints this.

    @property
    def nbytes(self) -> int:
        return 4 * self.floats


@dataclass(frozen=True)
class Partials:
    """A further result of the call, with one member of a reducer's states."""

    reducer: int
    member: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


Buffer = Argument | Result | Workspace | Partials
