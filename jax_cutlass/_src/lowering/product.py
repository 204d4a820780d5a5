"""The static parameters of one product, and the plain JAX expression that defines its value."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src.model.contraction import Contraction

Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset


@dataclass(frozen=True)
class Product:
    contraction: Contraction
    precision: Precision
    preferred_dtype: np.dtype[Any] | None  # As `lax.dot_general` is given it.
    dtype: np.dtype[Any]  # Of the result. A gradient takes its operand's.
    weak_type: bool
    batch_invariant: bool
    kernel_required: bool
    # An epilogue's accumulator is wide. Its cotangent must not make the backward products wide too.
    cotangent_dtype: np.dtype[Any] | None = None
    # Has "lhs" or "rhs" if that is a scaled sum, and "out" if the result is the cotangent of one.
    scaled: frozenset[str] = frozenset()
    out_sharding: NamedSharding | None = None  # The result's, if its mesh has explicit axes.

    @property
    def is_explicit(self) -> bool:
        """Whether types alone say how its arrays are sharded."""
        mesh = self.out_sharding.mesh if self.out_sharding else None
        return mesh is not None and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)

    def mapped(self, lhs_axis: int | None, rhs_axis: int | None, mesh_axis: Any) -> "Product":
        """Under `vmap`, whose axis comes first in the result and is sharded along `mesh_axis`."""
        sharding = self.out_sharding
        if sharding:
            sharding = sharding.update(spec=PartitionSpec(mesh_axis, *sharding.spec))
        return replace(
            self, contraction=self.contraction.mapped(lhs_axis, rhs_axis), out_sharding=sharding
        )

    def sum_dtype(self, lhs: np.dtype[Any], rhs: np.dtype[Any]) -> np.dtype[Any]:
        """In which devices add their partial sums, as they would for `reference`."""
        if isinstance(self.precision, lax.DotAlgorithmPreset) or lhs != rhs:
            return np.dtype(np.float32)
        return lhs if self.preferred_dtype is None else np.dtype(self.preferred_dtype)

    def reference(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        numbers, permutation = self.contraction.dimension_numbers()
        sharding = self.out_sharding
        if sharding:
            entries = (sharding.spec[permutation.index(axis)] for axis in range(len(permutation)))
            sharding = sharding.update(spec=PartitionSpec(*entries))
        result = lax.dot_general(
            lhs, rhs, numbers, self.precision, self.preferred_dtype, out_sharding=sharding
        )
        return lax.transpose(result, permutation).astype(self.dtype)
