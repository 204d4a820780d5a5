"""Lays out a kernel's `Params` struct as the C++ compiler does.

A struct is a dict with the names of its members, and an array is a list. The kernel's source
asserts each member's offset and size, so a struct that differs from its header does not compile.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from jax_cutlass._src.kernels.buffers import Argument, Buffer, Partials, Result, Workspace

BATCH_AXES = 4  # kBatchAxes in tile/tensor_ref.h
MAX_PARAM_BYTES = 4096  # kMaxParamBytes in runtime/launch_record.h


class Int64(NamedTuple):
    """A 64-bit integer. A plain int takes 32 bits."""

    value: int


NULL = Int64(0)  # It stands for the address of a buffer that a kernel does not use.


@dataclass(frozen=True)
class TensorMap:
    """TMA's view of a buffer, which the driver encodes. Without a buffer it stays zero."""

    buffer: Buffer | None = None
    element_type: int = 0  # A CUtensorMapDataType.
    swizzle: int = 0  # A CUtensorMapSwizzle.
    box: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()  # There are five, with the innermost first.
    strides: tuple[int, ...] = ()  # These are in bytes, and leave out the innermost axis.


# A buffer stands for its address, and bytes for one number of their length.
Member: TypeAlias = "int | bytes | Int64 | Buffer | TensorMap | list[Member] | dict[str, Member]"
Struct: TypeAlias = "dict[str, Member]"


@dataclass
class Packed:
    """A struct's bytes, and the offsets in them at which the handler fills something in."""

    data: bytearray = field(default_factory=bytearray)
    pointers: list[tuple[int, Buffer]] = field(default_factory=list)
    tensor_maps: list[tuple[int, TensorMap]] = field(default_factory=list)
    members: dict[str, tuple[int, int]] = field(default_factory=dict)  # Offsets and sizes by path.

    def _add(self, path: str, member: Member) -> None:
        alignment = _alignment(member)
        self.data += bytes(-len(self.data) % alignment)
        offset = len(self.data)
        match member:
            case dict() if member:
                for name, inner in member.items():
                    self._add(f"{path}.{name}".lstrip("."), inner)
            case list():
                for index, inner in enumerate(member):
                    self._add(f"{path}[{index}]", inner)
            case _:
                self.data += self._encode(offset, member)
                self.members[path] = offset, len(self.data) - offset
        self.data += bytes(-len(self.data) % alignment)

    def _encode(self, offset: int, member: Member) -> bytes:
        match member:
            case int():
                return struct.pack("<I", member)
            case Int64(value):
                return struct.pack("<q", value)
            case Argument() | Result() | Workspace() | Partials():
                self.pointers.append((offset, member))
                return bytes(8)
            case TensorMap():
                self.tensor_maps += [(offset, member)] if member.buffer else []
                return bytes(128)
        return member if isinstance(member, bytes) else bytes(1)  # An empty struct takes a byte.


def pack(params: Struct) -> Packed:
    packed = Packed()
    packed._add("", params)
    return packed


def _alignment(member: Member) -> int:
    match member:
        case dict():
            return max(map(_alignment, member.values()), default=1)
        case list():
            return _alignment(member[0])
        case bytes():
            return len(member)
    return 64 if isinstance(member, TensorMap) else 4 if isinstance(member, int) else 8


def divisor(value: int) -> Struct:
    """Returns tile/divisor.h's `Divisor`."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": 2 ** (32 + shift) // value + 1 - 2**32, "shift": shift}


def padded(batch: tuple[int, ...], fill: int) -> tuple[int, ...]:
    """Returns an entry for each of a kernel's batch axes."""
    return batch + (fill,) * (BATCH_AXES - len(batch))


def batch_shape(batch: tuple[int, ...]) -> Struct:
    """Returns tile/tensor_ref.h's `BatchShape`."""
    return {"extents": [divisor(extent) for extent in padded(batch, 1)[:-1]]}
