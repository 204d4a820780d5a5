"""Packs and unpacks codes, and spreads blocks' scales over their values, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src.ir.packing import CODEBOOKS, WHOLE, Packing

# Small tensors that come from NumPy are worked on there, which compiles nothing.
Tensor = jax.Array | np.ndarray[Any, Any]


def pack(codes: jax.Array, packing: Packing, zero_points: bool) -> jax.Array:
    """Returns the codes in runs along K. 4-bit codes come as int8.

    Kernels multiply the filling by zero, so it must be finite. With zero points, code 0 may not be.
    """
    *batch, k, columns = codes.shape
    runs = -(-k // packing.run)
    padding = [*[(0, 0)] * len(batch), (0, runs * packing.run - k), (0, 0)]
    padded = jnp.pad(codes, padding, "edge" if zero_points and k else "constant")
    if packing.bits == 4:
        # A run's value 8 j + 2 w + i is nibble 4 i + j of word w.
        nibbles = padded.reshape(*batch, runs, 4, 4, 2, columns).astype(jnp.uint32) & 15
        j, i = (lax.broadcasted_iota(jnp.uint32, nibbles.shape, len(batch) + a) for a in (1, 3))
        padded = (nibbles << (16 * i + 4 * j)).sum((-4, -2), dtype=jnp.uint32)
    elements = padded.reshape(*batch, runs, packing.run_elements, columns)
    return elements.mT.reshape(*batch, runs, columns * packing.run_elements)


def unpack(packed: jax.Array, packing: Packing, k: int) -> jax.Array:
    *batch, runs, width = packed.shape
    columns = width // packing.run_elements
    codes = packed.reshape(*batch, runs, columns, packing.run_elements).mT
    if packing.bits == 4:
        shape = (*batch, runs, 4, 4, 2, columns)
        words = jnp.broadcast_to(codes[..., None, :, None, :], shape)
        j, i = (lax.broadcasted_iota(jnp.uint32, shape, len(batch) + a) for a in (1, 3))
        highest = lax.bitcast_convert_type(words << (28 - 16 * i - 4 * j), jnp.int32)
        codes = (highest >> 28).astype(jnp.int8)
    return lax.slice_in_dim(codes.reshape(*batch, runs * packing.run, columns), 0, k, axis=-2)


def codes_in_rows(packed: jax.Array, packing: Packing, rows: jax.Array) -> jax.Array:
    """Returns these rows of what `unpack` gives for one matrix."""
    runs = packed.reshape(len(packed), -1, packing.run_elements)
    if packing.bits == 8:
        return runs[rows // packing.run, :, rows % packing.run]
    words = runs[rows // packing.run, :, rows % 8 // 2]
    shifts = (28 - 16 * (rows % 2) - 4 * (rows % packing.run // 8)).astype(jnp.uint32)
    return (lax.bitcast_convert_type(words << shifts[:, None], jnp.int32) >> 28).astype(jnp.int8)


def fields(words: Tensor, shifts: tuple[int, ...]) -> Tensor:
    """Returns the equal bit fields at those shifts of 32-bit words, along the last axis."""
    mask = 2 ** (32 // len(shifts)) - 1
    offsets = np.array(shifts, np.uint32, ndmin=words.ndim + 1)
    unpacked: Tensor = (words.astype(np.uint32)[..., None] >> offsets) & mask
    return unpacked.reshape(*words.shape[:-1], words.shape[-1] * len(shifts))


def spread(array: jax.Array, block: tuple[int, int], shape: tuple[int, ...]) -> jax.Array:
    """Returns an entry for each value of matrices of that shape, given one for each block."""
    for axis, size, extent in zip((array.ndim - 2, array.ndim - 1), block, shape[-2:], strict=True):
        copies = extent if size == WHOLE else min(size, extent)
        array = lax.slice_in_dim(jnp.repeat(array, copies, axis), 0, extent, axis=axis)
    return array


def values(
    codes: jax.Array,
    packing: Packing,
    dtype: Any,
    scales: jax.Array,
    zero_points: jax.Array | None = None,
    tensor_scale: jax.Array | None = None,
) -> jax.Array:
    """Returns what unpacked codes stand for, computed in float32 and rounded to `dtype`."""
    wide, factors = numbers(codes, packing.codes), scales.astype(jnp.float32)
    if zero_points is not None:
        wide -= spread(zero_points.astype(jnp.float32), packing.block, codes.shape)
    if tensor_scale is not None:
        factors *= tensor_scale
    return (wide * spread(factors, packing.block, codes.shape)).astype(dtype)


def numbers(codes: jax.Array, name: str) -> jax.Array:
    """Returns the numbers that unpacked codes of that type stand for, in float32."""
    if name not in CODEBOOKS:
        return codes.astype(jnp.float32)
    return jnp.asarray(CODEBOOKS[name], jnp.float32).at[codes & 15].get(mode="promise_in_bounds")
