"""Lays out a kernel's parameter struct as the C++ compiler does."""

import struct
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from jax_cutlass._src.model.spec import KernelSpec


@dataclass(frozen=True)
class Offset:
    """A 64-bit integer. A plain int takes 32 bits."""

    value: int


@dataclass(frozen=True)
class Pointer:
    """The address of one of the call's buffers, which the handler fills in."""

    buffer: int


@dataclass(frozen=True)
class TensorMap:
    """TMA's view of one of the call's buffers, which the handler has the driver encode."""

    buffer: int
    element_type: int  # A CUtensorMapDataType.
    swizzle: int  # A CUtensorMapSwizzle.
    box: tuple[int, ...]  # The extents of what one copy takes.
    extents: tuple[int, ...]  # Five, innermost first.
    strides: tuple[int, ...]  # In bytes, of all axes but the first.


class Packed(NamedTuple):
    """The handler fills in what the two lists name, each at its offset in `data`."""

    data: bytes
    slots: list[tuple[int, int]]  # With the buffer.
    tensor_maps: list[tuple[int, TensorMap]]


# A tuple is a struct or an array, bytes are one number, and None is a tensor map that stays empty.
Field: TypeAlias = "int | bytes | Offset | Pointer | TensorMap | tuple[Field, ...] | None"


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    grid: tuple[int, int, int]
    shared_floats: int
    params: Field


def divisor(value: int) -> tuple[int, int, int]:
    """tile/divisor.h's Divisor."""
    shift = (value - 1).bit_length()
    return value, 2 ** (32 + shift) // value + 1 - 2**32, shift


def pack(params: Field) -> Packed:
    packed = bytearray()
    slots, tensor_maps = [], []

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
            case TensorMap():
                tensor_maps.append((len(packed), field))
                packed.extend(bytes(128))
            case None:
                packed.extend(bytes(128))
            case tuple():
                for member in field:
                    add(member)
                packed.extend(bytes(-len(packed) % alignment))

    add(params)
    return Packed(bytes(packed), slots, tensor_maps)


def _alignment(field: Field) -> int:
    if isinstance(field, tuple):
        return max(map(_alignment, field))
    if isinstance(field, TensorMap | None):
        return 64
    if isinstance(field, bytes):
        return len(field)
    return 4 if isinstance(field, int) else 8
