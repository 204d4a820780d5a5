"""Tensor maps for TMA, and the repacking of operands that TMA cannot address."""

from dataclasses import replace

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels.buffers import Argument, Repacking
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct, TensorMap, padded

ALIGNMENT = 16  # Strides must be multiples of so many bytes.
LINE_BYTES = 128  # A swizzled tile has lines of this length. A stage has one line of K.

_MAX_STRIDE_BYTES = 2**40
# These are the driver's numbers for types that move as bits, by their size.
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_TF32 = 11  # TMA rounds float32 to this type, which wgmma would truncate.
_SWIZZLE_128 = 3
_UNSWIZZLED_ELEMENT_BYTES = 8  # TmaBytes::kElementBytes


def can_address(matrices: Matrices, line: int = 0) -> bool:
    """Returns whether TMA can step between lines of that length."""
    size, widest = (
        ELEMENT_BYTES[matrices.dtype],
        max(line, matrices.stride, *matrices.batch_strides),
    )
    return size * matrices.alignment(line) % ALIGNMENT == 0 and size * widest < _MAX_STRIDE_BYTES


def addressable(operand: Matrices, outer: int, k: int, *, k_major: bool = False) -> Matrices:
    """Returns the operand, repacked by XLA if TMA cannot address it or it must become K-major."""
    size, transposes = ELEMENT_BYTES[operand.dtype], k_major and not operand.k_major
    line = k if operand.k_major or transposes else outer
    if not transposes and can_address(operand, line):
        return operand
    # Long lines start where L2's do.
    pitch = round_up(line, (LINE_BYTES if line * size > 4 * LINE_BYTES else ALIGNMENT) // size)
    inner = max(1, operand.stride) if transposes else 1
    stride, *batch_strides = (
        (step if step < inner else step // line) * pitch
        for step in (operand.stride, *operand.batch_strides)
    )
    arguments = (x for x in operand.buffers if isinstance(x, Argument))
    return Matrices(
        tuple(replace(x, repacking=Repacking(line, inner, pitch)) for x in arguments),
        operand.dtype,
        pitch if transposes else stride,
        tuple(batch_strides),
        operand.k_major or transposes,
        operand.row_index,
    )


def tensor_maps(
    matrices: Matrices, batch: tuple[int, ...], extent: tuple[int, int], lines: int
) -> list[TensorMap]:
    """Returns each buffer's map for swizzled boxes of so many lines.

    `extent` has a matrix's contiguous axis first. An axis that shares one matrix has extent 1.
    """
    size, steps = ELEMENT_BYTES[matrices.dtype], padded(matrices.batch_strides, 0)[:-1]
    extents = (x if step else 1 for x, step in zip(padded(batch, 1), steps, strict=False))
    recipe = TensorMap(
        element_type=_TF32 if matrices.dtype == "float32" else _DATA_TYPES[size],
        swizzle=_SWIZZLE_128,
        box=(LINE_BYTES // size, lines, 1, 1, 1),
        extents=(*extent, *extents),
        strides=tuple(size * step or ALIGNMENT for step in (matrices.stride, *steps)),
    )
    return [replace(recipe, buffer=buffer) for buffer in matrices.buffers]


def operands(
    matrices: Matrices,
    batch: tuple[int, ...],
    extent: tuple[int, int],
    lines: int,
    stage_lines: int = 0,
) -> list[Struct]:
    """Returns mainloop/tma_operand.h's `TmaOperand` for each buffer."""
    pairs = zip(tensor_maps(matrices, batch, extent, lines), matrices.tensor_refs(), strict=True)
    return [
        {"map": recipe, "matrices": ref, "extent": _extent(*extent), "stage_lines": stage_lines}
        for recipe, ref in pairs
    ]


def unswizzled(
    matrices: Matrices, batch: tuple[int, ...], lines: int, box: tuple[int, int]
) -> list[Struct]:
    """Returns mainloop/tma_bytes.h's `TmaBytes` for each buffer. Its sizes count bytes."""
    size = _UNSWIZZLED_ELEMENT_BYTES
    recipes = (
        replace(x, element_type=_DATA_TYPES[size], swizzle=0, box=(box[0] // size, *x.box[1:]))
        for x in tensor_maps(matrices, batch, (matrices.stride // size, lines), box[1])
    )
    return [
        {"map": recipe, "matrices": ref, "extent": _extent(matrices.stride, lines)}
        for recipe, ref in zip(recipes, matrices.tensor_refs(), strict=True)
    ]


def _extent(contiguous: int, strided: int) -> Struct:
    return {"contiguous": contiguous, "strided": strided}
