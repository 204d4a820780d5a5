"""The static parameters of one product, and the plain JAX expression that defines its value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src.lowering.groups import plain_ragged_dot
from jax_cutlass._src.model.contraction import Contraction, Labels, Ragged

T = TypeVar("T")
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
    ragged: Ragged | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether types alone say how its arrays are sharded."""
        mesh = self.out_sharding.mesh if self.out_sharding else None
        return mesh is not None and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)

    @property
    def allows_tf32(self) -> bool:
        return isinstance(self.precision, tuple) and lax.Precision.HIGHEST not in self.precision

    @property
    def takes_epilogue(self) -> bool:
        """Of ragged products, only a plain `ragged_dot` and its input's gradient do."""
        labels, ragged = self.contraction, self.ragged
        return ragged is None or (
            labels.lhs[0] == labels.out[0] == ragged.rows and not ragged.mapped
        )

    def apart_from_sizes(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """All but the groups' sizes, and a list that has those if the product is ragged."""
        end = len(operands) - bool(self.ragged)
        return operands[:end], operands[end:]

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
        """By label, from the shapes of all operands."""
        sizes = self.contraction.sizes(shapes[0], shapes[1])
        if ragged := self.ragged:
            *batch, entries = shapes[-1]
            sizes.update(zip(ragged.sizes, batch, strict=True))
            sizes[ragged.groups] = entries - ragged.has_lead
        return sizes

    def result_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        return tuple(map(self.sizes(shapes).__getitem__, self.contraction.out))

    def mapped(
        self, lhs_axis: int | None, rhs_axis: int | None, mesh_axis: Any, *, sizes: bool = False
    ) -> "Product":
        """Under `vmap`, whose axis comes first in the result, and in the sizes if it maps them."""
        sharding, ragged = self.out_sharding, self.ragged
        labels = self.contraction.mapped(lhs_axis, rhs_axis)
        if sharding:
            sharding = sharding.update(spec=PartitionSpec(mesh_axis, *sharding.spec))
        if ragged:
            new = labels.out[:1]
            ragged = ragged._replace(mapped=ragged.mapped + new, sizes=new * sizes + ragged.sizes)
        return replace(self, contraction=labels, out_sharding=sharding, ragged=ragged)

    def without(self, labels: Labels) -> "Product":
        """One member of a ragged product's batch."""
        assert self.ragged is not None
        mapped, sizes = (
            tuple(label for label in own if label not in labels)
            for own in (self.ragged.mapped, self.ragged.sizes)
        )
        ragged = self.ragged._replace(mapped=mapped, sizes=sizes)
        return replace(self, contraction=self.contraction.without(labels), ragged=ragged)

    def sum_dtype(self, lhs: np.dtype[Any], rhs: np.dtype[Any]) -> np.dtype[Any]:
        """In which devices add their partial sums, as they would for `reference`."""
        if isinstance(self.precision, lax.DotAlgorithmPreset) or lhs != rhs:
            return np.dtype(np.float32)
        return lhs if self.preferred_dtype is None else np.dtype(self.preferred_dtype)

    def reference(self, lhs: jax.Array, rhs: jax.Array, *sizes: jax.Array) -> jax.Array:
        """A ragged product must have no label from `vmap`."""
        if self.ragged:
            return self._ragged_reference(self.ragged, lhs, rhs, *sizes)
        numbers, permutation = self.contraction.dimension_numbers()
        sharding = self.out_sharding
        if sharding:
            entries = (sharding.spec[permutation.index(axis)] for axis in range(len(permutation)))
            sharding = sharding.update(spec=PartitionSpec(*entries))
        result = lax.dot_general(
            lhs, rhs, numbers, self.precision, self.preferred_dtype, out_sharding=sharding
        )
        return lax.transpose(result, permutation).astype(self.dtype)

    def _ragged_reference(self, ragged: Ragged, *operands: jax.Array) -> jax.Array:
        labels, (lhs, rhs, sizes) = self.contraction, operands
        if lhs.size == 0 or rhs.size == 0 or sizes.shape[0] == ragged.has_lead:
            return jnp.zeros(self.result_shape([x.shape for x in operands]), self.dtype)
        if labels.out[-2] in labels.rhs:
            lhs, rhs, labels = rhs, lhs, Contraction(labels.rhs, labels.lhs, labels.out)
        if labels.rhs[-1] != labels.out[-1]:
            rhs = rhs.mT
        options = {"precision": self.precision, "preferred_element_type": self.preferred_dtype}
        return plain_ragged_dot(lhs, rhs, sizes, ragged.has_lead, **options).astype(self.dtype)
