"""Reads the arguments of `ragged_dot`, by tracing JAX's as `call.py` does."""

import dataclasses
import functools
from collections.abc import Sequence, Set
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import PARAMETERS, Call, with_labels
from jax_cutlass._src.ir.contraction import Contraction
from jax_cutlass._src.ir.dtypes import PLAIN_TYPES
from jax_cutlass._src.ir.gemm import Gemm, Groups, Operand
from jax_cutlass._src.ir.sizes import MAX_EXTENT
from jax_cutlass._src.reference.ragged import (
    group_bounds,
    needs_float32,
    plain_ragged_dot,
    row_indices,
    sizes_with_offset,
)

_M, _K, _N, _GROUPS = range(4)
_LABELS = Contraction((_M, _K), (_GROUPS, _K, _N), (_M, _N))
# Reading a call is no product, so a library that replaces JAX's function must not see it.
_RAGGED_DOT = compat.copy_of(lax.ragged_dot)


@dataclasses.dataclass(frozen=True)
class RaggedCall(Call):
    group_sizes: Any = None
    group_offset: Any = None

    dot: ClassVar[str] = "ragged_dot_general"
    stands_for: ClassVar[str | None] = "ragged_dot"

    @staticmethod
    def parameters(dimension_numbers: Any) -> Set[str]:
        return PARAMETERS["ragged_dot"]

    def as_traced(self, lhs: Any, rhs: Any) -> jax.Array:
        sizes = self.group_sizes
        if self.group_offset is not None and np.ndim(rhs):
            _check_offset(self.group_offset, sizes, np.shape(rhs)[0])
            sizes = jnp.zeros(np.shape(rhs)[:1], sizes.dtype)
        return _RAGGED_DOT(lhs, rhs, sizes, **self.options())

    def in_jax(self, lhs: Any, rhs: Any) -> jax.Array:
        _, precision, result = self.read(lhs, rhs)
        options, sharding = self.options(), compat.explicit_sharding(result)
        options.pop("out_sharding", None)
        options |= {"precision": precision, "isolates_groups": self.implementation != "xla"}
        dot = functools.partial(
            plain_ragged_dot, has_row_offset=self.group_offset is not None, **options
        )
        matrices = [jnp.asarray(lhs), jnp.asarray(rhs)]
        with row_indices(np.shape(lhs)[0]):
            return compat.with_automatic_axes(dot, sharding)(*matrices, self._sizes(lhs, rhs))

    def read(self, lhs: Any, rhs: Any) -> tuple[Any, Any, Any]:
        """An algorithm of several passes runs in float32, which is at least as precise."""
        dot, precision, result = super().read(lhs, rhs)
        float32 = lax.DotAlgorithmPreset.F32_F32_F32
        return dot, float32 if needs_float32(precision) else precision, result

    def labelled(
        self, operands: Sequence[Operand], params: dict[str, Any]
    ) -> tuple[list[Operand], Contraction]:
        return with_labels(operands, _LABELS), _LABELS

    def resolve(
        self, lhs: Any, weights: Sequence[Any], stored: Sequence[Operand] = ()
    ) -> Gemm | str:
        if isinstance(gemm := super().resolve(lhs, weights, stored), str):
            return gemm
        sizes = self._sizes(lhs, weights[0])
        if (np.ndim(lhs), np.ndim(weights[0]), sizes.ndim) != (2, 3, 1):
            return "kernels take a ragged product only of a matrix and a stack of matrices"
        if not {gemm.lhs.data.dtype.name, gemm.dtype.name} <= {*PLAIN_TYPES}:
            return "ragged kernels take only float32, float16 and bfloat16 operands and results"
        if isinstance(rows := gemm.lhs.shape[0], int) and rows > MAX_EXTENT:
            return f"it has more than {MAX_EXTENT} rows"
        groups = Groups(sizes, _M, _GROUPS, has_row_offset=self.group_offset is not None)
        return dataclasses.replace(gemm, groups=groups)

    def _sizes(self, lhs: Any, rhs: Any) -> jax.Array:
        with row_indices(np.shape(lhs)[0]) as dtype:
            sizes = _as_indices(self.group_sizes, dtype)
            if self.group_offset is None:
                return sizes
            bounds = group_bounds(sizes, np.shape(lhs)[0], has_row_offset=False)
            first = _as_indices(self.group_offset, dtype).reshape(())
            return sizes_with_offset(bounds, first, np.shape(rhs)[0])


def _as_indices(values: Any, dtype: np.dtype[Any]) -> jax.Array:
    """Returns the values in that type, replicated on every device and without wrapping around."""
    array: Any = values if isinstance(values, np.ndarray | np.generic) else jnp.asarray(values)
    if not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        array = array.clip(max(limits.min, np.iinfo(array.dtype).min), limits.max)
    narrow = jnp.asarray(array, dtype)
    sharding = compat.explicit_sharding(jax.typeof(narrow))
    return jax.sharding.reshard(narrow, sharding.update(spec=jax.P())) if sharding else narrow


def checked_group_offset(offset: Any) -> jax.Array:
    array = jnp.asarray(offset)
    if array.shape not in ((), (1,)) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"group_offset must be one integer, not {jax.typeof(array).str_short()}")
    return array


def _check_offset(offset: Any, sizes: Any, groups: int) -> None:
    checked_group_offset(offset)
    if len(shape := jax.typeof(sizes).shape) != 1 or shape[0] < groups:
        raise TypeError(
            f"with group_offset, group_sizes must list all groups, and so at least the {groups} of "
            f"rhs, but its shape is {shape}"
        )
