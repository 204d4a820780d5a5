"""All of a quantised array that is not an array, and the checks that its arrays fit that."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_cutlass._src.ir.packing import WHOLE, Packing, block_count
from jax_cutlass._src.quantized.view import PLAIN, View

FORMAT_VERSION = 2
LEAVES = ("codes", "scales", "zero_points", "order", "tensor_scale")
VALUE_TYPES = ("float32", "bfloat16", "float16")
SCALE_TYPES = (*VALUE_TYPES, "float8_e4m3fn", "float8_e8m0fnu")
# A header names a type by its number here, so entries may only be added.
_CODES = {0: "int4", 1: "int8", 2: "float8_e4m3fn", 3: "float8_e5m2", 7: "float4_e2m1fn", 8: "nf4"}
_VALUES = {4: "float32", 5: "bfloat16", 6: "float16"}
_NUMBERS = {name: number for number, name in (_CODES | _VALUES).items()}


def checked_block(block_shape: Any) -> tuple[int, int]:
    sizes = tuple(block_shape) if isinstance(block_shape, Sequence) else ()
    whole_numbers = all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in sizes)
    if len(sizes) != 2 or not whole_numbers:
        raise TypeError(f"block_shape must be two integers, not {block_shape!r}")
    if not all(size == WHOLE or 0 < size < 2**31 for size in sizes):
        raise ValueError(f"block_shape must be positive, or -1 for a whole axis, not {sizes}")
    return int(sizes[0]), int(sizes[1])


class Form(NamedTuple):
    packing: Packing
    dtype: str
    shape: tuple[int, int]  # Of the matrices that were packed. `shard_map` may show only a part.
    view: View = PLAIN
    has_tensor_scale: bool = False

    @property
    def leaves(self) -> tuple[str, ...]:
        """Returns the names of the pytree's children. Exported programs expect no further one."""
        return LEAVES if self.has_tensor_scale else LEAVES[:-1]

    @property
    def is_plain(self) -> bool:
        """Returns whether it is bytes in blocks of one row, which a left operand keeps unpacked."""
        down, across = self.packing.block
        return self.packing.bits == 8 and down == 1 != across

    def __str__(self) -> str:
        codes, block = self.packing
        text = f"{self.dtype}{list(self.shape)} in {codes} codes with blocks of {block}"
        text += " and a tensor scale" * self.has_tensor_scale
        text += f", split into {self.view.split(*self.shape)}" * self.view.is_split
        order = self.view.permutation
        return text + f", transposed by {order}" * (order != tuple(sorted(order)))

    def reads_like(self, other: "Form") -> bool:
        """Returns whether both forms give the same values to any leaves that fit both."""
        own, others = (
            (x.packing.codes, x.dtype, x.is_plain, x.view, x.has_tensor_scale)
            for x in (self, other)
        )
        return own == others and all(self._axis_reads_like(other, axis) for axis in (0, 1))

    def _axis_reads_like(self, other: "Form", axis: int) -> bool:
        sizes = self.shape[axis], other.shape[axis]
        blocks = self.packing.block[axis], other.packing.block[axis]
        if sizes[0] == sizes[1]:
            return blocks[0] == blocks[1] or all(block_count(sizes[0], x) == 1 for x in blocks)
        # An array that was quantised under `shard_map` has the shape of one shard in its form.
        run = 1 if axis or self.is_plain else self.packing.run
        return blocks[0] == blocks[1] and not any(x % run or x % blocks[0] for x in sizes)

    def header(self) -> list[int]:
        """Returns the header of the first version that can describe it."""
        codes, dtype = map(_NUMBERS.__getitem__, (self.packing.codes, self.dtype))
        fields = [codes, dtype, *self.packing.block, *self.shape]
        if codes < min(_VALUES) and self.view == PLAIN and not self.has_tensor_scale:
            return [1, *fields]
        return [2, *fields, int(self.has_tensor_scale), *self.view.header()]

    @classmethod
    def from_header(cls, header: Sequence[int]) -> Self:
        if len(header) and header[0] > FORMAT_VERSION:
            raise ValueError(
                f"the quantised array has format version {header[0]}, and this release reads up to "
                f"version {FORMAT_VERSION}; upgrade jax_cutlass"
            )
        fields = list(map(int, header))
        if fields[:1] == [1]:
            fields = [2, *fields[1:], 0, *PLAIN.header()] if len(fields) == 7 else []
        view = View.from_header(fields[8:])
        is_known = view and fields[0] == 2 and fields[1] in _CODES and fields[7] in (0, 1)
        if view is None or not is_known or min(fields[5:7]) < 0:
            raise ValueError(f"{list(header)} is not the header of a quantised array")
        codes, dtype, down, across, rows, columns, has_tensor_scale = fields[1:8]
        if dtype not in _VALUES:
            raise ValueError(f"the quantised array's header names the unknown dtype {dtype}")
        packing = Packing(_CODES[codes], checked_block((down, across)))
        return cls(packing, _VALUES[dtype], (rows, columns), view, bool(has_tensor_scale))

    @property
    def storage_dtype(self) -> str:
        """Returns the dtype of the array of codes."""
        return "uint32" if self.packing.bits == 4 else self.packing.codes

    def shape_of(self, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the packed matrices, if the array of codes has that shape."""
        packing, (rows, columns) = self.packing, self.shape
        run, elements = (1, 1) if self.is_plain else (packing.run, packing.run_elements)
        if len(codes_shape) < 2 or codes_shape[-1] % elements:
            raise ValueError(f"codes of shape {codes_shape} hold no whole columns of a matrix")
        *batch, runs, width = codes_shape
        found = (rows if runs == -(-rows // run) else runs * run, width // elements)
        if found != self.shape and not self.view.keeps_axes:
            raise ValueError(
                "a transposed quantised array cannot be cut from outside, since its leaves have "
                "the axes of its transpose; give shard_map its .mT, or call it under accelerate"
            )
        for size, whole, block, grain in zip(
            found, self.shape, packing.block, (run, 1), strict=True
        ):
            # Quantising under `shard_map` makes a multiple of the shape.
            uneven = 0 in (size, whole) or max(size, whole) % min(size, whole)
            if size != whole and (uneven or size % block or whole % block or whole % grain):
                raise ValueError(
                    f"a quantised {rows} x {columns} matrix cannot be cut to {found[0]} x "
                    f"{found[1]}: parts must be equal, and whole blocks of {packing.block} and "
                    f"runs of {run} rows; vmap and scan may take only leading axes"
                )
        return (*batch, *found)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *map(block_count, shape[-2:], self.packing.block))
