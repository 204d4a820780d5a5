"""Lays out a kernel's parameter struct as the C++ compiler does."""

import struct
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Offset:
    """A 64-bit integer. A plain int takes 32 bits."""

    value: int


@dataclass(frozen=True)
class Pointer:
    """The address of one of the call's buffers, which the handler fills in."""

    buffer: int


# A tuple is a struct or an array, and bytes are one number.
Field: TypeAlias = "int | bytes | Offset | Pointer | tuple[Field, ...]"


def divisor(value: int) -> tuple[int, int, int]:
    """tile/divisor.h's Divisor."""
    shift = (value - 1).bit_length()
    return value, 2 ** (32 + shift) // value + 1 - 2**32, shift


def pack(params: Field) -> tuple[bytes, list[tuple[int, int]]]:
    """The bytes, and for each pointer its offset in them and its buffer."""
    packed = bytearray()
    slots = []

    def add(field: Field) -> None:
        alignment = _alignment(field)
        packed.extend(bytes(-len(packed) % alignment))
        match field:
            case int():
                packed.extend(struct.pack("<I", field))
            case bytes():
                packed.extend(field)
            case Offset(value):
                packed.extend(struct.pack("<q", value))
            case Pointer(buffer):
                slots.append((len(packed), buffer))
                packed.extend(bytes(8))
            case tuple():
                for member in field:
                    add(member)
                packed.extend(bytes(-len(packed) % alignment))

    add(params)
    return bytes(packed), slots


def _alignment(field: Field) -> int:
    if isinstance(field, tuple):
        return max(map(_alignment, field))
    if isinstance(field, bytes):
        return len(field)
    return 4 if isinstance(field, int) else 8
