"""`quantize_tree`, and the choice of a model's matrices."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    checked_codes,
    is_quantized,
    quantize,
    viewed,
)
from jax_cutlass._src.quantized.form import VALUE_TYPES, checked_block
from jax_cutlass._src.quantized.view import View

Tree = TypeVar("Tree")
KeyPath = tuple[Any, ...]

# Biases and the scales of normalisations have two axes where layers are stacked, or heads split.
_NO_MATRIX = re.compile(
    r"(^|[._])(b|bias|scale|gamma|beta|lora_?[ab])$|(norm|(^|[._])ln)[_\d]*f?(\.weight)?$", re.I
)
_MIN_ROWS = 32
# An axis before the last two is the matrix's rows if it is so many times as long as the next one.
_ROWS_PER_HEAD = 4


def quantize_tree(
    params: Tree,
    dtype: DTypeLike,
    block_shape: tuple[int, int],
    *,
    where: Callable[[KeyPath, Any], bool] | None = None,
) -> Tree:
    """Returns the pytree with each of its matrices made a `QuantizedArray` of the same shape.

    A matrix is an array of floats with at least 32 rows in all, whose name is not that of a bias, a
    normalisation's scale or a LoRA factor. An attention layer's (width, heads, head size) kernel
    becomes one matrix, and any other array a stack of those along its last two axes.

    Args:
        params: Any pytree, such as Flax's parameters, or an NNX or Equinox module.
        dtype, block_shape: As for `quantize`.
        where: It gets each matrix's key path and the matrix, and says whether to quantise it.
    """
    codes, block = checked_codes(dtype), checked_block(block_shape)
    if not (where is None or callable(where)):
        raise TypeError(f"where must be a function of a key path and an array, not {where!r}")

    def quantized(path: KeyPath, leaf: Any) -> Any:
        is_chosen = _is_matrix(path, leaf) and (where is None or where(path, leaf))
        return _quantized(leaf, codes, block) if is_chosen else leaf

    result: Tree = jax.tree.map_with_path(quantized, params, is_leaf=is_quantized)
    return result


def _is_matrix(path: KeyPath, leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | jax.core.Tracer | np.ndarray):
        return False
    # An NNX variable adds the key "value".
    name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
    has_rows = leaf.ndim > 1 and math.prod(leaf.shape[:-1]) >= _MIN_ROWS
    return has_rows and jnp.result_type(leaf).name in VALUE_TYPES and not _NO_MATRIX.search(name)


def _quantized(leaf: Any, codes: str, block: tuple[int, int]) -> QuantizedArray:
    shape = leaf.shape
    rows = max(range(leaf.ndim - 1), key=lambda axis: (shape[axis], axis))
    if shape[rows] < _ROWS_PER_HEAD * shape[-2] or 0 in shape:
        return quantize(leaf, codes, block)
    matrices = quantize(leaf.reshape(*shape[: rows + 1], -1), codes, block)
    return viewed(matrices, View((), shape[rows + 2 :], tuple(range(leaf.ndim - rows))))
