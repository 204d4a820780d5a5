"""Dequantises some rows of a matrix and no others, as an embedding lookup needs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.quantized.codes import codes_in_rows, unpack, values
from jax_cutlass._src.quantized.form import Form
from jax_cutlass._src.quantized.view import TRANSPOSED


def rows_of(form: Form, leaves: tuple[Any, ...], index: Any, rows: int) -> jax.Array:
    """Returns `dequantize()[index]` of one matrix, whose view has two axes and so many rows."""
    numbers = jnp.arange(rows)
    sharding = compat.explicit_sharding(jax.typeof(leaves[0]))
    if isinstance(index, jax.Array) and (own := compat.explicit_sharding(jax.typeof(index))):
        indices = numbers.at[index].get(out_sharding=own)
    else:
        indices = numbers[index]
    if sharding is not None:
        by_row = jax.typeof(indices).sharding.spec
        by_column = None if any(by_row) else sharding.spec[form.view != TRANSPOSED]
        sharding = sharding.update(spec=jax.P(*by_row, by_column))
    look_up = functools.partial(_looked_up, form)
    return compat.with_automatic_axes(look_up, sharding)(leaves, indices)


def _looked_up(form: Form, leaves: tuple[Any, ...], indices: jax.Array) -> jax.Array:
    (codes, scales, zero_points, order, *tensor_scale), packing = leaves, form.packing
    axis, flat = int(form.view == TRANSPOSED), indices.ravel().astype(jnp.int32)
    places = None if order is None else jnp.argsort(order)
    if axis == 0 and places is not None:
        flat = places[flat]

    def taken(array: Any, block: int = 1) -> Any:
        own = jnp.zeros_like(flat) if block == WHOLE else lax.div(flat, jnp.int32(block))
        return jnp.take(array, own, axis, mode="clip")

    if form.is_plain:
        picked = taken(codes)
    elif axis == 0:
        picked = codes_in_rows(jnp.asarray(codes), packing, flat)
    else:
        runs = taken(codes.reshape(len(codes), -1, packing.run_elements))
        rows = form.shape_of(codes.shape)[0]
        picked = unpack(runs.reshape(len(codes), flat.size * packing.run_elements), packing, rows)
    block = (packing.block[0], 1) if axis else (1, packing.block[1])
    scaling = jax.tree.map(lambda x: taken(x, packing.block[axis]), (scales, zero_points))
    found = values(picked, packing._replace(block=block), form.dtype, *scaling, *tensor_scale)
    if axis:
        found = found.T if places is None else found[places].T
    return found.reshape(*indices.shape, found.shape[1])
