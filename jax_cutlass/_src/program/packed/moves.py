"""The rules for primitives that only move, cast or annotate a packed array."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.program.packed.values import Packed, is_packed
from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    leading_axes,
    parts_of,
    viewed,
    with_columns,
)
from jax_cutlass._src.quantized.form import VALUE_TYPES
from jax_cutlass._src.quantized.moves import (
    in_view,
    leaf_specs,
    on_leading_axes,
    reshaped,
    sliced,
    transposed,
    with_dtype,
)

# It takes an equation, its first operand and the others. Each result is a `QuantizedArray`, an
# array of values, or None if the packed layout cannot show it.
_Move = Callable[..., Sequence[Any]]


def moved(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any] | None:
    """Returns the equation's results without expanding a whole array, or None if it cannot."""
    name, (first, *others) = equation.primitive.name, inputs
    if name == "optimization_barrier":
        return list(lax.optimization_barrier(list(inputs)))
    if not is_packed(first) or any(map(is_packed, others)):
        return None
    if name == "convert_element_type":
        return _converted(equation, first)
    results: Sequence[Any] = (
        _MOVES[name](equation, first.array, *others) if name in _MOVES else [None]
    )
    if any(result is None for result in results):
        return None
    return [
        replace(first, array=x) if isinstance(x, QuantizedArray) else x.astype(first.dtype)
        for x in results
    ]


def _converted(equation: JaxprEqn, value: Packed) -> list[Any] | None:
    """A cast from 16 bits to another 16 bits skips the first rounding, as XLA may."""
    dtype = jnp.dtype(equation.params["new_dtype"])
    if dtype.name not in VALUE_TYPES or equation.params["weak_type"]:
        return None
    array = value.own_array if dtype == np.float32 else with_dtype(value.array, dtype)
    return [Packed(array, dtype)]


def _shape(equation: JaxprEqn) -> tuple[int, ...]:
    result: Any = equation.outvars[0].aval
    return tuple(result.shape)


def _reshape(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    permutes = equation.primitive.name == "reshape" and equation.params["dimensions"] is not None
    is_same_size = np.prod(_shape(equation)) == array.size
    return [reshaped(array, _shape(equation)) if is_same_size and not permutes else None]


def _slice(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    params = equation.params
    ends = list(zip(params["start_indices"], params["limit_indices"], strict=True))
    *strides, last_stride = params["strides"] or [1]
    if {*strides} - {1} or last_stride > 1:
        is_columns = _shape(equation)[:-1] == array.shape[:-1]
        return [with_columns(array, slice(*ends[-1], last_stride)) if is_columns else None]
    part: QuantizedArray | None = array
    for axis, (start, limit) in enumerate(ends):
        part = None if part is None else sliced(part, axis, start, limit)
    if part is None and _is_rows(array, _shape(equation)):
        return [_rows(equation, array, np.arange(*ends[0]))]
    return [part]


def _split(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    bounds = itertools.accumulate(map(int, equation.params["sizes"]), initial=0)
    return [sliced(array, equation.params["axis"], *ends) for ends in itertools.pairwise(bounds)]


def _unstack(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    axis = equation.params["axis"]
    parts = (sliced(array, axis, i, i + 1) for i in range(array.shape[axis]))
    return [None if part is None else reshaped(part, _shape(equation)) for part in parts]


def _dynamic_slice(equation: JaxprEqn, array: QuantizedArray, *starts: Any) -> Sequence[Any]:
    sizes, lead = _shape(equation), leading_axes(array)

    def part(leaf: jax.Array) -> jax.Array:
        for axis in range(lead):
            leaf = lax.dynamic_slice_in_dim(
                leaf, starts[axis], sizes[axis], axis, allow_negative_indices=False
            )
        return leaf

    if sizes[lead:] == array.shape[lead:]:
        return [on_leading_axes(array, part)]
    if not _is_rows(array, sizes):
        return [None]
    rows = lax.dynamic_slice(
        lax.iota(np.int32, len(array)), starts[:1], sizes[:1], allow_negative_indices=False
    )
    return [_rows(equation, array, rows)]


def _gather(equation: JaxprEqn, array: QuantizedArray, indices: jax.Array) -> Sequence[Any]:
    """It takes whole entries along the first axis, or else the array is expanded."""
    params, shape, index_axes = equation.params, _shape(equation), indices.ndim - 1
    given, sizes, mode = params["dimension_numbers"], params["slice_sizes"], params["mode"]
    fill = params["fill_value"] if mode == lax.GatherScatterMode.FILL_OR_DROP else None
    # An index picks one entry, whose axis collapses, or else a window of entries.
    windows = (index_axes,) if len(shape) == index_axes + array.ndim else ()
    of_entries = lax.GatherDimensionNumbers(windows, () if windows else (0,), (0,))
    wanted = of_entries._replace(offset_dims=tuple(range(index_axes, len(shape))))
    if fill is None:  # A start along a whole axis is then clamped to zero.
        given = given._replace(start_index_map=given.start_index_map[:1])
    if given != wanted or sizes[1:] != array.shape[1:]:
        return [None]

    def taken(array: QuantizedArray, indices: jax.Array) -> Any:
        numbers = lax.iota(np.int32, len(array))
        entries = lax.gather(
            numbers, indices[..., :1], of_entries, sizes[:1], mode=mode, fill_value=-1
        )

        def filled(x: jax.Array) -> jax.Array:
            is_outside = lax.expand_dims(entries < 0, range(entries.ndim, x.ndim))
            return x if fill is None else jnp.where(is_outside, np.array(fill, x.dtype), x)

        if not isinstance(found := array[entries], QuantizedArray):
            return filled(found)
        return parts_of(found)._replace(scales=filled(parts_of(found).scales)).array()

    if leading_axes(array):  # Scales of NaN make a matrix NaN throughout.
        return [taken(array, indices) if fill is None or np.isnan(fill) else None]
    look_up = compat.with_automatic_axes(taken, _sharding(equation))
    return [look_up(array, indices) if array.ndim == 2 else None]


def _is_rows(array: QuantizedArray, shape: Sequence[int]) -> bool:
    return array.ndim == 2 and shape[1] == array.shape[1]


def _sharding(equation: JaxprEqn) -> Any:
    return compat.explicit_sharding(equation.outvars[0].aval)


def _rows(equation: JaxprEqn, array: QuantizedArray, rows: Any) -> Any:
    return compat.with_automatic_axes(lambda x, y: x[y], _sharding(equation))(array, rows)


def _on_each_leaf(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    return [on_leading_axes(array, lambda leaf: equation.primitive.bind(leaf, **equation.params))]


def _reduce_precision(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
    limits, params = jnp.finfo(array.dtype), equation.params
    keeps = params["exponent_bits"] >= limits.nexp and params["mantissa_bits"] >= limits.nmant
    return [array if keeps else None]


def _placed(place: Callable[..., Any], parameter: str) -> _Move:
    def move(equation: JaxprEqn, array: QuantizedArray) -> Sequence[Any]:
        sharding = equation.params[parameter]
        if not isinstance(sharding, jax.NamedSharding):
            return [None]
        if (specs := leaf_specs(array, sharding.spec, sharding.mesh.shape)) is None:
            return [None]
        shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
        return [in_view(place(viewed(array), shardings), array)]

    return move


_MOVES: dict[str, _Move] = {
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    **dict.fromkeys(("stop_gradient", "pvary"), _on_each_leaf),
    **dict.fromkeys(("copy", "name"), lambda _, array: [array]),
    "transpose": lambda equation, array: [transposed(array, equation.params["permutation"])],
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reduce_precision": _reduce_precision,
    "sharding_constraint": _placed(lax.with_sharding_constraint, "sharding"),
    "reshard": _placed(jax.sharding.reshard, "dst_sharding"),
}
