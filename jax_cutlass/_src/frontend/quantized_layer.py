"""Brings any product with quantised weights into the one form that kernels take.

In that form the weights are on the right, and are contracted over the rows or the columns of their
packed matrices. That axis is the last of the activations, and the other is the last of the result.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import OTHER_ALGORITHM
from jax_cutlass._src.ir.contraction import Labels, without
from jax_cutlass._src.ir.dtypes import GENERAL_TYPES, NARROW_TYPES
from jax_cutlass._src.ir.gemm import Gemm, Operand, Quantization
from jax_cutlass._src.ir.packing import SCALE_GRAIN
from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    form_of,
    leading_axes,
    packed_shape,
    parts_of,
)
from jax_cutlass._src.quantized.moves import with_rows_stacked

GENERAL_RESULT = "quantised products are made only in floats of 16 or 32 bits"
_OTHER_AXES = "kernels contract quantised weights over all their rows or all their columns alone"


class Layer(NamedTuple):
    gemm: Gemm
    # It gives an accumulator the axes that were asked for.
    restore: Callable[[jax.Array], jax.Array]


def packed_operand(array: QuantizedArray, labels: Labels) -> Operand:
    """Returns the array's leaves, given the labels of its stack of packed matrices."""
    form, codes, scales, zero_points, _, tensor_scale = parts_of(jax.tree.map(jnp.asarray, array))
    padding = None if form.is_plain else -packed_shape(array)[-2] % form.packing.run
    quantization = Quantization(form.packing, padding, form.dtype)
    return Operand(codes, labels, scales, zero_points, tensor_scale, quantization)


def as_layer(gemm: Gemm) -> Layer | str:
    """Returns the product in that form, or why no kernel takes it.

    The data of its right operands are `QuantizedArray`s that are stored alike.
    """
    weights, sizes = [x.data for x in gemm.rhs], gemm.sizes
    form, order = form_of(weights[0]), parts_of(weights[0]).order
    if gemm.dtype.name in GENERAL_TYPES:
        return GENERAL_RESULT
    if form.dtype not in NARROW_TYPES or gemm.lhs.dtype != form.dtype:
        return "quantised weights must stand for the activations' dtype, bfloat16 or float16"
    if gemm.algorithm:
        return OTHER_ALGORITHM
    if not all(isinstance(size, int) for size in weights[0].shape):
        return "its shape is symbolic"
    if (axes := _Axes.of(gemm)) is None:
        return _OTHER_AXES
    if order is not None and (axes.leading or axes.stacked or axes.is_transposed):
        return "an activation order needs one matrix (use vmap or scan) and a sum over its rows"
    if axes.stacked:
        weights = [with_rows_stacked(x, len(axes.stacked)) for x in weights]
        if weights[0] is None:
            return "the matrices of a stack must have whole blocks to be summed over together"

    k, n, kept = axes.k[0], axes.n[0], without(gemm.lhs.labels, (*axes.stacked, *axes.k))
    labels = (*axes.leading, *((n, k) if axes.is_transposed else (k, n)))
    rhs = tuple(packed_operand(x, labels) for x in weights)
    lhs = lax.transpose(
        gemm.lhs.data, [*map(gemm.lhs.labels.index, (*kept, *axes.stacked, *axes.k))]
    )
    lhs = _merged(lhs, len(axes.k))
    if axes.stacked:
        height = rhs[0].shape[-2] // math.prod(sizes[label] for label in axes.stacked)
        if height != lhs.shape[-1]:
            lhs = jnp.pad(lhs, [*[(0, 0)] * (lhs.ndim - 1), (0, height - lhs.shape[-1])])
        lhs = _merged(lhs, len(axes.stacked) + 1)
    if order is not None:
        lhs = compat.sharded_like_first(_reordered)(lhs, order)

    outer = without(gemm.out, axes.n)
    sharding = _out_sharding(gemm, (*outer, n))
    if sharding is not None and any(_out_sharding(gemm, axes.n[1:]).spec):
        return "the result is sharded along an inner part of the weights' outputs"
    layer = replace(
        gemm, lhs=Operand(lhs, (*kept, k)), rhs=rhs, out=(*outer, n), out_sharding=sharding
    )
    if not layer.has_kernel_blocks:
        return (
            f"a block of quantised weights must span K, or have a multiple of {SCALE_GRAIN} of it"
        )
    return Layer(layer, functools.partial(_restored, gemm, (*outer, *axes.n)))


class _Axes(NamedTuple):
    """The labels of the weights' axes, in the order in which they are stored."""

    leading: Labels
    stacked: Labels  # These leading axes are contracted together with the rows.
    k: Labels
    n: Labels
    is_transposed: bool  # K runs along the columns.

    @classmethod
    def of(cls, gemm: Gemm) -> "_Axes | None":
        (weights, *_), lhs = gemm.rhs, gemm.lhs.labels
        lead, view = leading_axes(weights.data), form_of(weights.data).view
        leading, shown = weights.labels[:lead], weights.labels[lead:]
        stored = tuple(label for _, label in sorted(zip(view.permutation, shown, strict=True)))
        rows, columns = stored[: len(view.rows) + 1], stored[len(view.rows) + 1 :]
        summed = set(without(lhs, gemm.out))
        kept = without(leading, tuple(summed))
        if summed == set(columns):
            axes = cls(leading, (), columns, rows, True)
        elif summed == {*leading[len(kept) :], *rows}:
            axes = cls(kept, leading[len(kept) :], rows, columns, False)
        else:
            return None
        is_free = all(label in gemm.out and label not in lhs for label in axes.n)
        if gemm.groups and (view.is_split or gemm.groups.groups not in axes.leading):
            return None
        return axes if is_free else None


def _merged(array: jax.Array, count: int) -> jax.Array:
    """Returns the array with its last `count` axes as one."""
    return array if count == 1 else lax.collapse(array, array.ndim - count)


def _reordered(activations: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take(activations, order.ravel(), -1, unique_indices=True)


def _out_sharding(gemm: Gemm, labels: Labels) -> Any:
    """Returns the sharding of an array with these of the result's axes, on an explicit mesh."""
    if (sharding := gemm.out_sharding) is None:
        return None
    splits = dict(zip(gemm.out, sharding.spec, strict=True))
    return sharding.update(spec=jax.P(*map(splits.__getitem__, labels)))


def _restored(gemm: Gemm, labels: Labels, accumulator: jax.Array) -> jax.Array:
    if len(labels) > accumulator.ndim:
        shape = [gemm.sizes[label] for label in labels]
        accumulator = lax.reshape(accumulator, shape, out_sharding=_out_sharding(gemm, labels))
    return lax.transpose(accumulator, [*map(labels.index, gemm.out)])


def swapped(gemm: Gemm) -> Gemm:
    """Returns the same product with its operands exchanged."""
    precision = gemm.precision[::-1] if isinstance(gemm.precision, tuple) else gemm.precision
    return replace(gemm, lhs=gemm.rhs[0], rhs=(gemm.lhs,), precision=precision)
