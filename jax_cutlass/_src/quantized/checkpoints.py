"""Reads the tensors of public checkpoints.

GPTQ packs `qweight` along K and `qzeros` along N, with the first value in a word's lowest bits. AWQ
packs both along N. In each, `scales` has a row for each group of K.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cutlass._src.ir.dtypes import BYTE_TYPES
from jax_cutlass._src.ir.packing import WHOLE, Packing, block_count
from jax_cutlass._src.quantized import gptq
from jax_cutlass._src.quantized.codes import Tensor, fields
from jax_cutlass._src.quantized.form import SCALE_TYPES, checked_block
from jax_cutlass._src.quantized.rounding import Unpacked

Shape = tuple[int, ...]

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Even columns fill a word's lower half.


def read_scaled(
    weight: ArrayLike,
    scales: ArrayLike,
    block_shape: tuple[int, int] | None,
    zero_points: ArrayLike | None,
    transpose: bool,
) -> Unpacked:
    codes, factors = _tensor(weight), _scales(scales)
    name = codes.dtype.name
    if name not in (known := ("int4", "uint4", "float4_e2m1fn", "uint8", *BYTE_TYPES)):
        raise TypeError(f"weight must be one of {', '.join(known)}, not {name}")
    if codes.ndim < 2:
        raise ValueError(f"weight must hold matrices, but has shape {codes.shape}")
    if name[0] == "u" and zero_points is None:
        raise ValueError(
            f"{name} codes need zero_points. If they are the bits of fp8 or signed codes, view "
            "them as that dtype; if they have no offset, pass zero_points that are all 0"
        )
    block = _block(codes.shape, factors.shape, block_shape)
    blocks = (*codes.shape[:-2], *map(block_count, codes.shape[-2:], block))
    offset = {"uint4": 8, "uint8": 128}.get(name, 0)

    def arranged(x: Tensor) -> Tensor:
        xp = jnp if isinstance(x, jax.Array) else np
        x = xp.broadcast_to(x, blocks) if x.size == 1 else x.reshape(blocks)
        return x.swapaxes(-1, -2) if transpose else x

    zeros = None
    if zero_points is not None:
        given = _checked_zeros(_tensor(zero_points), factors.shape, name)
        if not _holds(name, given.dtype):
            factors = _refusing(factors, *_out_of_range(given, name))
        zeros = _signed_zeros(arranged(given), offset)
    packing = Packing(name.lstrip("u"), block[::-1] if transpose else block)
    signed = _scaled_codes(codes, offset, bool(transpose))
    return Unpacked(packing, signed, jnp.asarray(arranged(factors)), zeros)


def with_tensor_scale(found: Unpacked, tensor_scale: ArrayLike) -> Unpacked:
    batch, scale = found.codes.shape[:-2], _scales(tensor_scale)
    if scale.size != 1 and scale.shape not in (batch, (*batch, 1), (*batch, 1, 1)):
        raise ValueError(
            f"tensor_scale must be one number for each matrix, in shape {batch}, not {scale.shape}"
        )
    each = jnp.broadcast_to(scale.reshape(() if scale.size == 1 else batch), batch)
    return found._replace(tensor_scale=each.astype(jnp.float32)[..., None, None])


def read_gptq(
    qweight: ArrayLike,
    scales: ArrayLike,
    qzeros: ArrayLike,
    g_idx: ArrayLike | None,
    bits: int,
    group_size: int | None,
    checkpoint_format: str | None,
) -> Unpacked:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ValueError(f"GPTQ weights can be read with 4 or 8 bits, not {bits!r}")
    if checkpoint_format not in ("gptq", "gptq_v2", None):
        raise ValueError(
            f'checkpoint_format must be "gptq" or "gptq_v2", not {checkpoint_format!r}'
        )
    bits, shifts = int(bits), tuple(range(0, 32, bits))
    words, factors, zero_words = _words(qweight, "qweight"), _scales(scales), _words(qzeros)
    k, columns = words.shape[-2] * len(shifts), words.shape[-1]
    _check_layer(f"{bits}-bit GPTQ", words, factors, zero_words, columns, len(shifts))
    size, order = _checked_group_size(group_size), None
    if g_idx is None:
        size = _group_size(k, factors.shape[-2], size)
    else:
        size, order = groups_of(g_idx, (*words.shape[:-2], k), factors.shape[-2], size)
    rows = None if order is None else jnp.asarray(order, jnp.int32)
    codes, group = _gptq_codes(words, rows, shifts), k if size == WHOLE else min(size, k)
    zeros, faults = gptq.zero_points(zero_words, codes, bits, group, checkpoint_format)
    for faulty, message in faults:
        factors = _refusing(factors, faulty, message)
    signed = _signed_zeros(zeros, 2 ** (bits - 1))
    packing = Packing(f"int{bits}", (_whole_if_spanning(size, k), 1))
    return Unpacked(packing, codes, jnp.asarray(factors), signed, rows)


def read_awq(
    qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike, group_size: int | None
) -> Unpacked:
    words, factors, zero_words = _words(qweight, "qweight"), _scales(scales), _words(qzeros)
    k, columns = words.shape[-2], words.shape[-1] * 8
    _check_layer('AWQ "gemm"', words, factors, zero_words, columns, 8)
    size = _group_size(k, factors.shape[-2], _checked_group_size(group_size))
    zeros = _signed_zeros(fields(zero_words, _AWQ_SHIFTS), 8)
    packing = Packing("int4", (_whole_if_spanning(size, k), 1))
    return Unpacked(packing, _awq_codes(words), jnp.asarray(factors), zeros)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _scaled_codes(weight: jax.Array, offset: int, transpose: bool) -> jax.Array:
    if weight.dtype.name == "float4_e2m1fn":
        weight = jax.lax.bitcast_convert_type(weight, jnp.int4)
    codes = weight if weight.dtype.name in BYTE_TYPES else _signed(weight, offset)
    return jnp.asarray(codes.mT if transpose else codes)


@functools.partial(jax.jit, static_argnums=2)
def _gptq_codes(words: jax.Array, order: jax.Array | None, shifts: Shape) -> jax.Array:
    *batch, k, columns = words.shape
    levels = 2 ** (32 // len(shifts))
    offsets = np.array(shifts, np.uint32, ndmin=words.ndim)[..., None]
    unsigned = (words.astype(jnp.uint32)[..., None, :] >> offsets) & (levels - 1)
    codes = jnp.reshape(_signed(unsigned, levels // 2), (*batch, k * len(shifts), columns))
    if order is None:
        return codes
    return jnp.take_along_axis(codes, order[..., None], -2, mode="promise_in_bounds")


@jax.jit
def _awq_codes(words: jax.Array) -> jax.Array:
    return jnp.asarray(_signed(fields(words, _AWQ_SHIFTS), 8))


def _signed(integers: Tensor, offset: int) -> Tensor:
    return (integers.astype(np.int32) - offset).astype(np.int8)


def _signed_zeros(zeros: Tensor, offset: int) -> jax.Array | None:
    """Returns the signed zero points, or None if they are known to change nothing."""
    signed = _signed(zeros, offset)
    return jnp.asarray(signed) if isinstance(signed, jax.core.Tracer) or signed.any() else None


def _refusing(scales: Tensor, faulty: Tensor, message: str) -> Tensor:
    """Returns the scales, or raises the error. A traced fault makes its scales NaN instead."""
    if isinstance(faulty, jax.core.Tracer):
        # A NaN constant would trip `jax.debug_nans` on sound tensors, and 0 / 0 does not.
        sound = (~faulty).astype(scales.dtype)
        return jnp.asarray(scales) * sound / sound
    with jax.ensure_compile_time_eval():
        if faulty.any():
            raise ValueError(message)
    return scales


def _tensor(x: ArrayLike) -> Tensor:
    """Keeps a 64-bit dtype, which JAX would narrow before it could be checked."""
    return x if isinstance(x, jax.Array) else np.asarray(x)


def _scales(scales: ArrayLike) -> Tensor:
    tensor = _tensor(scales)
    if type(scales) is int or (isinstance(tensor, np.ndarray) and tensor.dtype == np.float64):
        return tensor.astype(np.float32)
    if tensor.dtype.name not in SCALE_TYPES:
        raise TypeError(f"scales must be one of {', '.join(SCALE_TYPES)}, not {tensor.dtype}")
    return tensor


def _words(x: ArrayLike, name: str = "qzeros") -> Tensor:
    words = _tensor(x)
    if words.dtype not in (np.int32, np.uint32):
        raise TypeError(f"{name} must be int32 or uint32, not {words.dtype}")
    if words.ndim < 2 or words.size == 0:
        raise ValueError(f"{name} must hold matrices that are not empty, not shape {words.shape}")
    return words


def _checked_zeros(zeros: Tensor, shape: Shape, codes: str) -> Tensor:
    if "int" not in codes:
        raise TypeError(f"only integer codes have zero_points, but weight is {codes}")
    if not jnp.issubdtype(zeros.dtype, jnp.integer):
        raise TypeError(f"zero_points must be integers, not {zeros.dtype}")
    if zeros.shape != shape:
        raise ValueError(f"zero_points must have the scales' shape {shape}, not {zeros.shape}")
    return zeros


def _holds(codes: str, dtype: np.dtype[Any]) -> bool:
    """Returns whether the codes' range holds every integer of that dtype."""
    limits, others = jnp.iinfo(codes), jnp.iinfo(dtype)
    return bool(limits.min <= others.min and others.max <= limits.max)


def _out_of_range(zeros: Tensor, codes: str) -> tuple[Tensor, str]:
    """Returns which zero points lie outside the codes' range, and the error for them."""
    limits = jnp.iinfo(codes)
    message = f"zero_points of {codes} codes must lie from {limits.min} to {limits.max}"
    with jax.ensure_compile_time_eval():
        wide = zeros.astype(np.float32)
        outside = (wide < limits.min) | (wide > limits.max)
        if zeros.size and not isinstance(wide, jax.core.Tracer):
            message += f", but they reach from {wide.min():.0f} to {wide.max():.0f}"
    return outside, message


def _whole_if_spanning(block: int, size: int) -> int:
    """A block of one row stays so, since that marks a left operand."""
    return WHOLE if block > 1 and block >= size > 0 else block


def _block(weight: Shape, scales: Shape, given: tuple[int, int] | None) -> tuple[int, int]:
    """Returns the block for which the scales have one entry each. They may lack axes of size 1."""
    batch, matrix = weight[:-2], weight[-2:]

    def counts(block: tuple[int, int]) -> Shape:
        return tuple(map(block_count, matrix, block))

    def fits(block: tuple[int, int]) -> bool:
        down, across = counts(block)
        shapes = [(*batch, down, across)]
        if 1 in (down, across):
            shapes.append((*batch, down * across))
        if down == across == 1:
            shapes += [batch, (), (1,)]
        return scales in shapes

    if given is not None:
        block = checked_block(given)
        if not fits(block):
            raise ValueError(
                f"weight of shape {weight} with blocks of {block} needs scales of shape "
                f"{(*batch, *counts(block))}, not {scales}"
            )
        return _whole_if_spanning(block[0], matrix[0]), _whole_if_spanning(block[1], matrix[1])
    found = [block for block in ((1, WHOLE), (WHOLE, 1), (WHOLE, WHOLE)) if fits(block)]
    if not found:
        raise ValueError(
            f"scales of shape {scales} are not one for each row, each column or each matrix of "
            f"weight of shape {weight}; pass block_shape"
        )
    if len(set(map(counts, found))) > 1:
        raise ValueError(
            f"scales of shape {scales} fit both the rows and the columns of weight of shape "
            f"{weight}; pass block_shape=(1, -1) for its rows, or (-1, 1) for its columns"
        )
    return found[0]


def _check_layer(
    kind: str, qweight: Tensor, scales: Tensor, qzeros: Tensor, columns: int, per_word: int
) -> None:
    batch = qweight.shape[:-2]
    if scales.ndim != qweight.ndim or (*scales.shape[:-2], scales.shape[-1]) != (*batch, columns):
        wanted = ", ".join(map(str, (*batch, "groups", columns)))
        raise ValueError(
            f"{kind} qweight of shape {qweight.shape} needs scales of shape ({wanted}), not "
            f"{scales.shape}"
        )
    if qzeros.shape != (needed := (*scales.shape[:-1], -(-columns // per_word))):
        raise ValueError(
            f"{kind} scales of shape {scales.shape} need qzeros of shape {needed}, not "
            f"{qzeros.shape}"
        )


def _checked_group_size(group_size: Any) -> int | None:
    if group_size is None:
        return None
    if not isinstance(group_size, int | np.integer) or isinstance(group_size, bool):
        raise TypeError(f"group_size must be an integer, not {group_size!r}")
    if group_size != WHOLE and group_size <= 0:
        raise ValueError(f"group_size must be positive, or -1 for one group, not {group_size}")
    return int(group_size)


def _group_size(k: int, groups: int, given: int | None) -> int:
    if given is not None:
        if (needed := block_count(k, given)) != groups:
            raise ValueError(
                f"qweight holds {k} rows, so group_size={given} needs {needed} rows of scales, "
                f"not {groups}"
            )
        return given
    size = k // groups
    if k % groups:
        raise ValueError(
            f"qweight holds {k} rows, which {groups} rows of scales do not divide; pass group_size"
        )
    usual = 1 << (size - 1).bit_length()
    if groups > 1 and usual != size and block_count(k, usual) == groups:
        raise ValueError(
            f"qweight holds {k} rows, so its {groups} groups may have {size} rows, or {usual} "
            "with a partial one; pass group_size"
        )
    return size


def groups_of(
    g_idx: ArrayLike, shape: Shape, groups: int, given: int | None
) -> tuple[int, np.ndarray[Any, Any] | None]:
    """Returns the size of a group, and any order of rows that makes each group contiguous."""
    if isinstance(g_idx, jax.core.Tracer):
        raise TypeError("g_idx must be concrete, so that it can be checked; load it outside jit")
    indices = np.asarray(g_idx)
    if not np.issubdtype(indices.dtype, np.integer):
        raise TypeError(f"g_idx must be integers, not {indices.dtype}")
    if indices.shape != shape:
        raise ValueError(
            f"qweight holds {shape[-1]} rows, so g_idx must have shape {shape}, not {indices.shape}"
        )
    if indices.min() < 0 or indices.max() >= groups:
        raise ValueError(
            f"scales has {groups} groups, but g_idx reaches from {indices.min()} to {indices.max()}"
        )
    k, layers = shape[-1], indices.reshape(-1, shape[-1]).astype(np.int32)
    found = np.array([np.bincount(layer, minlength=groups) for layer in layers])
    if not found.all():
        raise ValueError(
            f"scales has {groups} groups, but g_idx lacks group {found.min(0).argmin()}"
        )
    size = int(found[0, 0]) if given is None else _group_size(k, groups, given)
    size = k if size == WHOLE else min(size, k)
    needed = np.clip(k - size * np.arange(groups), 0, size)
    if (found != needed).any():
        layer, group = np.argwhere(found != needed)[0]
        raise ValueError(
            f"g_idx puts {found[layer, group]} rows in group {group}, but groups of {size} need "
            f"{needed[group]} there; only the last may be smaller"
        )
    in_order = (np.diff(layers) >= 0).all()
    return size, None if in_order else np.argsort(indices, kind="stable")
