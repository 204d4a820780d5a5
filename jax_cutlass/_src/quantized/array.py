"""`QuantizedArray`, and the access to its parts."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.quantized import checkpoints, orbax, stored
from jax_cutlass._src.quantized.codes import pack, unpack, values
from jax_cutlass._src.quantized.form import SCALE_TYPES, VALUE_TYPES, Form
from jax_cutlass._src.quantized.lookup import rows_of
from jax_cutlass._src.quantized.rounding import Unpacked
from jax_cutlass._src.quantized.view import PLAIN, View


class QuantizedArray:
    """Matrices as small codes with a scale for each block. It stands for `dequantize()`.

    `quantize`, `quantize_tree`, `load_checkpoint` and the `from_` methods make one. It is a pytree,
    whose leaves keep its leading axes. It has `@`, and under `accelerate` it acts as any array.
    """

    __module__ = "jax_cutlass"  # Pickles name it so.
    __array_ufunc__ = None

    _matmul: ClassVar[Callable[[Any, Any], jax.Array]]  # api/products.py supplies it.

    _form: Form
    _leaves: tuple[Any, ...]  # They are those of `Parts`.

    def __init__(self) -> None:
        raise TypeError("make a QuantizedArray with jax_cutlass.quantize, or a from_ method")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.view.shape(self._packed_shape)

    @property
    def _packed_shape(self) -> tuple[int, ...]:
        """The shape of its packed matrices, or an error if the leaves do not fit each other."""
        names = self._form.leaves
        allowed = ([self._form.storage_dtype], SCALE_TYPES, ["int8"], ["int32"], ["float32"])
        for name, leaf, dtypes in zip(names, self._leaves, allowed, strict=False):
            if leaf is not None and leaf.dtype.name not in dtypes:
                raise TypeError(
                    f"a quantised array's {name} must be {' or '.join(dtypes)}, not {leaf.dtype}; "
                    "leave it out when you cast a tree's leaves, and restore a checkpoint into "
                    "an array that is quantised as the saved one was"
                )
        ones = (1,) * self._form.view.unit_axes
        shape = self._form.shape_of(self._codes.shape[: len(self._codes.shape) - len(ones)])
        if self._leaves[names.index("order")] is not None and shape[-2] != self._form.shape[0]:
            raise ValueError("weights with an activation order cannot be cut along their rows")
        blocks = self._form.scales_shape(shape)
        needed = (blocks, blocks, shape[:-1], (*shape[:-2], 1, 1))
        for name, leaf, wanted in zip(names[1:], self._leaves[1:], needed, strict=False):
            if leaf is not None and leaf.shape != wanted + ones:
                raise ValueError(
                    f"a quantised array of shape {shape} with blocks of {self.block_shape} needs "
                    f"{name} of shape {wanted + ones}, not {leaf.shape}"
                )
        return shape

    @property
    def ndim(self) -> int:
        return leading_axes(self) + len(self._form.view.permutation)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its codes and scales take."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values that it stands for."""
        return jnp.dtype(self._form.dtype)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and the columns that share a scale."""
        (down, across), view = self._form.packing.block, self._form.view
        return (down, across) if view.permutation[0] <= len(view.rows) else (across, down)

    def dequantize(self) -> jax.Array:
        """Returns `(codes - zero_points) * scales`, computed in float32 and rounded to `dtype`."""
        result: jax.Array = dequantized(self, self.dtype)
        return result

    @classmethod
    def from_scaled(
        cls,
        weight: ArrayLike,
        scales: ArrayLike,
        block_shape: tuple[int, int] | None = None,
        *,
        zero_points: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        transpose: bool = False,
    ) -> Self:
        """Reads codes and the scales that multiply them, such as `weight` and `weight_scale_inv`.

        Args:
            weight: The codes, in int4, uint4, int8, uint8, fp4 or fp8.
            scales: One for each block, in a float type of 16 or 32 bits, float8_e4m3fn or
                float8_e8m0fnu. The last block along an axis may be partial.
            block_shape: Along the last two axes of `weight`. It may be left out if there is one
                scale for each row, for each column or in all, and the shapes say which.
            zero_points: Integers of the scales' shape, which are subtracted from integer codes.
                Unsigned codes need them.
            tensor_scale: A factor on all scales of a matrix, as NVFP4 has.
            dtype: Of the values that it stands for.
            transpose: Whether to exchange the last two axes. PyTorch stores a layer as (N, K).
        """
        found = checkpoints.read_scaled(weight, scales, block_shape, zero_points, transpose)
        if tensor_scale is not None:
            found = checkpoints.with_tensor_scale(found, tensor_scale)
        return cls._packed(found, dtype)

    @classmethod
    def from_gptq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        checkpoint_format: Literal["gptq", "gptq_v2"] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Reads the (K, N) weights of a GPTQ layer, from its tensors of these names.

        `bits`, `group_size` and `checkpoint_format` are those of its `quantization_config`.
        Without `checkpoint_format`, symmetric weights show theirs, and others are read as "gptq".
        Without `g_idx`, `group_size` is needed if the last group may be partial. `g_idx` must not
        be traced. `dtype` is that of the values that it stands for, and by default the scales'.
        """
        tensors = (qweight, scales, qzeros, g_idx)
        found = checkpoints.read_gptq(*tensors, bits, group_size, checkpoint_format)
        return cls._packed(found, found.scales.dtype if dtype is None else dtype)

    @classmethod
    def from_awq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike,
        *,
        group_size: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Reads the (K, N) weights of a 4-bit AWQ layer in the "gemm" version. See `from_gptq`."""
        found = checkpoints.read_awq(qweight, scales, qzeros, group_size)
        return cls._packed(found, found.scales.dtype if dtype is None else dtype)

    @property
    def mT(self) -> "QuantizedArray":
        """It with its last two axes exchanged. The leaves stay as they are."""
        *firsts, rows, columns = self._form.view.permutation
        return viewed(self, self._form.view._replace(permutation=(*firsts, columns, rows)))

    @property
    def T(self) -> "QuantizedArray":
        """Its transpose, if it is one matrix."""
        if self.ndim != 2:
            raise ValueError(f"T needs one quantised matrix, not the shape {self.shape}; use mT")
        return self.mT

    def __matmul__(self, other: Any) -> jax.Array:
        return QuantizedArray._matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return QuantizedArray._matmul(other, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Returns a QuantizedArray for leading axes or a slice of columns, and values for rows."""
        entries = list(given := index if isinstance(index, tuple) else (index,))
        while entries and _is_whole(entries[-1]):
            entries.pop()
        if not entries:
            return self
        masks = (x for x in entries if getattr(x, "dtype", None) == np.bool_)
        count = sum(x is not None for x in entries) + sum(x.ndim - 1 for x in masks)
        if count <= leading_axes(self) and all(x is not Ellipsis for x in entries):
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[tuple(entries)], self)
        if self.ndim == 2 and count == len(entries) == 1:
            return rows_of(self._form, self._leaves, entries[0], len(self))
        *firsts, last = given
        is_last = len(firsts) == self.ndim - 1 or any(x is Ellipsis for x in firsts)
        slices_columns = is_last and isinstance(last, slice) and all(map(_is_whole, firsts))
        if slices_columns and (part := with_columns(self, last)) is not None:
            return part
        raise IndexError(
            f"only the leading axes of {self}, a slice of its columns or the rows of one matrix "
            "can be indexed; call dequantize() first, or use it under jax_cutlass.accelerate"
        )

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Returns all of it as NumPy arrays of integers, which any file format can hold."""
        _ = self.shape  # That checks the leaves, whose dtypes the state does not keep.
        return stored.write(self._form, dict(zip(self._form.leaves, self._leaves, strict=True)))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, ArrayLike]) -> Self:
        """Reads what `state_dict` gave in this release or any earlier one."""
        form, leaves = stored.read(state)
        array = cls._unflatten(form, [leaves.get(name) for name in form.leaves])
        _ = array.shape  # That checks the leaves.
        return array

    def __repr__(self) -> str:
        form = self._form
        try:
            sizes = ",".join(map(str, self.shape))
        except (AttributeError, TypeError, ValueError):  # JAX puts anything into pytrees.
            return f"QuantizedArray({form.packing.codes}, leaves={self._leaves})"
        return f"QuantizedArray({form.dtype}[{sizes}], {form.packing.codes}, {self.block_shape})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "JAX and NumPy take no QuantizedArray; pass it as an argument to a function under "
            "jax_cutlass.accelerate, or call dequantize() for its values"
        )

    def __getstate__(self) -> tuple[list[int], tuple[Any, ...]]:
        return self._form.header(), self._leaves

    def __setstate__(self, state: tuple[list[int], tuple[Any, ...]]) -> None:
        vars(self).update(vars(self._unflatten(Form.from_header(state[0]), state[1])))

    def _flatten(self) -> tuple[tuple[Any, ...], Form]:
        """Every call of a jitted function runs this for each of its weights."""
        return orbax.guarded(self._form, self._leaves), self._form

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Form]:
        keys = map(jax.tree_util.GetAttrKey, self._form.leaves)
        return list(zip(keys, self._flatten()[0], strict=True)), self._form

    @classmethod
    def _unflatten(cls, form: Form, leaves: Any) -> Self:
        array = object.__new__(cls)
        array._form, array._leaves = form, tuple(leaves)
        return array

    @property
    def _codes(self) -> Any:
        return self._leaves[0]

    @classmethod
    def _packed(cls, found: Unpacked, dtype: DTypeLike) -> Self:
        if (name := jnp.dtype(dtype).name) not in VALUE_TYPES:
            raise TypeError(f"dtype must be float32, bfloat16 or float16, not {name}")
        *_, rows, columns = found.codes.shape
        form = Form(found.packing, name, (rows, columns), PLAIN, found.tensor_scale is not None)
        shifted = found.zero_points is not None
        codes = found.codes if form.is_plain else _pack(found.codes, found.packing, shifted)
        return cls._unflatten(form, (codes, *found[2:])[: len(form.leaves)])


class Parts(NamedTuple):
    form: Form
    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None
    order: jax.Array | None  # It has the row of the matrix that each row of the codes stands for.
    tensor_scale: jax.Array | None = None

    def array(self) -> QuantizedArray:
        leaves = self[1 : 1 + len(self.form.leaves)]
        if ones := (1,) * self.form.view.unit_axes:
            leaves = jax.tree.map(lambda leaf: leaf.reshape(leaf.shape + ones), leaves)
        return QuantizedArray._unflatten(self.form, leaves)


def parts_of(array: QuantizedArray) -> Parts:
    """Returns its form, and its leaves with the axes of the packed matrices."""
    leaves = array._leaves
    if count := array._form.view.unit_axes:
        leaves = jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[:-count]), leaves)
    return Parts(array._form, *leaves)


def has_all_leaves(array: QuantizedArray) -> bool:
    """Returns whether it has its codes and its scales, which a part of a pytree may not."""
    return all(hasattr(leaf, "shape") for leaf in array._leaves[:2])


def form_of(array: QuantizedArray) -> Form:
    return array._form


def packed_shape(array: QuantizedArray) -> tuple[int, ...]:
    """Returns the shape of its stack of packed matrices."""
    return array._packed_shape


def is_quantized(node: Any) -> bool:
    return isinstance(node, QuantizedArray)


def leading_axes(array: QuantizedArray) -> int:
    """Returns how many axes its stack of packed matrices has."""
    return len(array._codes.shape) - 2 - array._form.view.unit_axes


def _is_whole(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def with_columns(array: QuantizedArray, columns: slice) -> QuantizedArray | None:
    """Returns `array[..., columns]`, or None unless each column has its own run and scale."""
    parts, (*_, rows, count) = parts_of(array), array._packed_shape
    if parts.form.view != PLAIN or parts.form.packing.block[1] != 1:
        return None
    *outer, _ = parts.codes.shape
    codes = parts.codes.reshape(*outer, count, parts.form.packing.run_elements)[..., columns, :]
    scales, zero_points = jax.tree.map(lambda x: x[..., columns], (parts.scales, parts.zero_points))
    return parts._replace(
        form=parts.form._replace(shape=(rows, codes.shape[-2])),
        codes=codes.reshape(*outer, math.prod(codes.shape[-2:])),
        scales=scales,
        zero_points=zero_points,
    ).array()


def viewed(array: QuantizedArray, view: View = PLAIN) -> QuantizedArray:
    """Returns the same packed matrices in another view."""
    *_, rows, columns = array._packed_shape
    form = array._form._replace(view=view, shape=(rows, columns))
    return parts_of(array)._replace(form=form).array()


def unpacked_codes(array: QuantizedArray) -> jax.Array:
    """Returns codes in the shape of the packed matrices, with their rows in stored order."""
    codes = jnp.asarray(parts_of(array).codes)
    if array._form.is_plain:
        return codes
    rows = array._packed_shape[-2]
    unpacking = functools.partial(unpack, packing=array._form.packing, k=rows)
    return compat.sharded_like_first(unpacking)(codes)


@functools.partial(jax.jit, static_argnums=1)
def dequantized(array: QuantizedArray, dtype: np.dtype[Any]) -> jax.Array:
    form, _, scales, zero_points, order, tensor_scale = parts_of(array)

    def matrices(codes: jax.Array, order: Any, *scaling: Any) -> jax.Array:
        rows = values(codes, form.packing, dtype, *scaling)
        if order is None:
            return rows
        return jnp.take_along_axis(rows, jnp.argsort(order)[..., None], -2)

    (*batch, rows, columns), scaling = array._packed_shape, (scales, zero_points, tensor_scale)
    packed = compat.sharded_like_first(matrices)(unpacked_codes(array), order, *scaling)
    axes = (*range(len(batch)), *(len(batch) + axis for axis in form.view.permutation))
    return packed.reshape(*batch, *form.view.split(rows, columns)).transpose(axes)


_pack = jax.jit(pack, static_argnums=(1, 2))

jax.tree_util.register_pytree_with_keys(
    QuantizedArray,
    QuantizedArray._flatten_with_keys,
    QuantizedArray._unflatten,
    QuantizedArray._flatten,
)
jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_cutlass.QuantizedArray",
    serialize_auxdata=lambda form: json.dumps(form.header()).encode(),
    deserialize_auxdata=lambda text: Form.from_header(json.loads(text)),
)
