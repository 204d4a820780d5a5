"""`quantize_tree`, and the choice of a model's matrices."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.api.stateful import is_nnx_object, with_nnx_params
from jax_cutlass._src.quantized.array import (
    QuantizedArray,
    is_quantized,
    viewed,
)
from jax_cutlass._src.quantized.form import VALUE_TYPES, checked_block
from jax_cutlass._src.quantized.quantize import checked_codes, quantize
from jax_cutlass._src.quantized.view import View

Tree = TypeVar("Tree")
KeyPath = tuple[Any, ...]

# These name arrays that are no weights, or must stay trainable. Biases and the scales of norms have
# two axes where layers are stacked, or heads split.
_NO_MATRIX = re.compile(
    r"""(^|[._])(
        (b[qkvo]?\d*|bias|scale|gamma|beta)$
        | (\w*norm|ln)[_\d]*[a-z]?(\.(weight|[wg]))?$
        | (lora_?[ab]?|cache|cached|batch_stats|rope|rotary|freqs|sin|cos)([._]|$)
    )""",
    re.IGNORECASE | re.VERBOSE,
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
    norm's scale, a LoRA factor, a cache or RoPE's tables. In NNX it must be an `nnx.Param`. An
    attention layer's (width, heads, head size) kernel becomes one matrix, and any other array a
    stack of those along its last two axes.

    Args:
        params: Any pytree, such as Flax's parameters, or an NNX or Equinox module.
        dtype, block_shape: As for `quantize`.
        where: It gets each matrix's key path and the matrix, and says whether to quantise it.
    """
    codes, block = checked_codes(dtype), checked_block(block_shape)
    if not (where is None or callable(where)):
        raise TypeError(f"where must be a function of a key path and an array, not {where!r}")

    made: dict[int, QuantizedArray] = {}  # Tied weights stay tied.

    def quantized(path: KeyPath, leaf: Any) -> Any:
        if is_nnx_object(leaf):
            return with_nnx_params(leaf, lambda inner, own: quantized((*path, *inner), own))
        if not _is_matrix(path, leaf) or not (where is None or where(path, leaf)):
            return leaf
        if id(leaf) not in made:
            made[id(leaf)] = _quantized(leaf, codes, block)
        return made[id(leaf)]

    def is_leaf(node: Any) -> bool:
        return is_quantized(node) or is_nnx_object(node)

    result: Tree = jax.tree.map_with_path(quantized, params, is_leaf=is_leaf)
    return result


def _is_matrix(path: KeyPath, leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | jax.core.Tracer | np.ndarray):
        return False
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    has_rows = leaf.ndim > 1 and math.prod(leaf.shape[:-1]) >= _MIN_ROWS
    return has_rows and jnp.result_type(leaf).name in VALUE_TYPES and not _NO_MATRIX.search(name)


def _quantized(leaf: Any, codes: str, block: tuple[int, int]) -> QuantizedArray:
    shape = leaf.shape
    rows = max(range(leaf.ndim - 1), key=lambda axis: (shape[axis], axis))
    if shape[rows] < _ROWS_PER_HEAD * shape[-2] or 0 in shape:
        return quantize(leaf, codes, block)
    if (sharding := compat.explicit_sharding(jax.typeof(leaf))) and any(sharding.spec[rows + 2 :]):
        return quantize(leaf, codes, block)  # One axis of columns could not be sharded so.
    matrices = quantize(leaf.reshape(*shape[: rows + 1], -1), codes, block)
    return viewed(matrices, View((), shape[rows + 2 :], tuple(range(leaf.ndim - rows))))
