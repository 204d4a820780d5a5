"""The static parameters of one product, and the plain JAX expression that defines its value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.expression import Expression
from jax_cutlass._src.lowering.groups import plain_ragged_dot
from jax_cutlass._src.lowering.semiring import Semiring
from jax_cutlass._src.model.contraction import Contraction, Labels, Ragged
from jax_cutlass._src.model.packing import Quantization
from jax_cutlass._src.model.problem import ELEMENT_BYTES, sum_dtype
from jax_cutlass._src.quantized.codes import unpack, values

T = TypeVar("T")
Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset


def allows_tf32(precision: Precision) -> bool:
    return isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision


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
    # With it, one of the right operand's last two axes is the left one's last, and the other is the
    # result's last.
    quantization: Quantization | None = None
    semiring: Semiring | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether types alone say how its arrays are sharded."""
        mesh = self.out_sharding.mesh if self.out_sharding else None
        return mesh is not None and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)

    @property
    def allows_tf32(self) -> bool:
        return allows_tf32(self.precision)

    @property
    def takes_epilogue(self) -> bool:
        """Of ragged products, only a plain `ragged_dot` and its input's gradient do."""
        labels, ragged = self.contraction, self.ragged
        return ragged is None or (
            labels.lhs[0] == labels.out[0] == ragged.rows and not ragged.mapped
        )

    def expands(self, lhs: np.dtype[Any]) -> bool:
        """Whether each device dequantises its weights for a dense kernel, as derivatives need.

        They sum along the weights' rows, and their left operand may be wider than the weights.
        """
        values = self.quantization.values if self.quantization else ""
        return bool(values) and (self.contraction.rhs[-2] in self.contraction.out or lhs != values)

    @property
    def dense(self) -> "Product":
        return replace(self, quantization=None)

    def extras(self, weights: int) -> int:
        """How many operands come last: groups' sizes, scales, or what a semiring captured."""
        if self.semiring:
            return self.semiring.captured
        return self.quantization.extras(weights) if self.quantization else int(bool(self.ragged))

    def apart_from_extras(
        self, operands: Sequence[T], weights: int
    ) -> tuple[Sequence[T], Sequence[T]]:
        end = len(operands) - self.extras(weights)
        return operands[:end], operands[end:]

    def members(self, matrices: Sequence[T]) -> list[list[T]]:
        """From the matrices and the extras, the operands of the product with each weight."""
        count = 1 if len(matrices) == 2 + self.extras(1) else 2
        (lhs, *weights), extras = self.apart_from_extras(matrices, count)
        shared, own = self.extras(0), self.extras(1) - self.extras(0)
        return [
            [lhs, rhs, *extras[:shared], *extras[shared + i * own :][:own]]
            for i, rhs in enumerate(weights)
        ]

    def sides(self, member: Sequence[T]) -> tuple[list[T], list[T]]:
        """Each matrix of a quantised product, with its extras."""
        lhs, rhs, *extras = member
        return [lhs, *extras[: self.extras(0)]], [rhs, *extras[self.extras(0) :]]

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
        """By label, from the shapes of all operands."""
        lhs, rhs, *_ = shapes
        sizes = self.contraction.sizes(
            lhs, self.quantization.shape(rhs) if self.quantization else rhs
        )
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
        ragged = self.ragged.without(labels)
        return replace(self, contraction=self.contraction.without(labels), ragged=ragged)

    def sum_dtype(self, lhs: np.dtype[Any], rhs: np.dtype[Any]) -> np.dtype[Any]:
        """In which devices add their partial sums, as they would for `reference`."""
        if (self.semiring or self.dtype == np.bool_) and self.dtype.name in ELEMENT_BYTES:
            return np.dtype(sum_dtype(self.dtype.name))
        mixed = lhs != rhs and self.quantization is None
        if isinstance(self.precision, lax.DotAlgorithmPreset) or mixed:
            return np.dtype(np.float32)
        return lhs if self.preferred_dtype is None else np.dtype(self.preferred_dtype)

    def expression(self) -> Expression:
        """Of a product over a semiring."""
        assert self.semiring is not None
        multiply, reduce = self.semiring.multiply, self.semiring.reduce
        narrow = jnp.issubdtype(self.dtype, jnp.floating) and self.dtype.itemsize < 4
        return Expression(
            lambda *scalars: multiply(*scalars)[0],
            reduce,
            self.contraction,
            np.dtype(np.float32) if narrow else self.dtype,
            self.out_sharding,
            self.semiring.rounds_once,
        )

    def vary_together(self, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """A semiring's function is traced for the operands' types as they are."""
        return operands if self.semiring else compat.vary_together(*operands)

    def by_value(self) -> "Product":
        """For a cache of compiled programs."""
        return replace(self, semiring=self.semiring.by_value()) if self.semiring else self

    def expanded(self, side: int, *arrays: jax.Array) -> jax.Array:
        """A quantised product's left (0) or right (1) operand, from its codes and their extras."""
        quantization = self.quantization
        assert quantization is not None
        block = quantization.packing.block if side else (1, quantization.lhs_block)

        def expand(codes: jax.Array, *extras: jax.Array) -> jax.Array:
            if side:
                codes = unpack(codes, quantization.packing, quantization.shape(codes.shape)[-2])
            return (
                values(codes, block, quantization.values or "float32", *extras) if extras else codes
            )

        return compat.sharded_like_first(expand)(*arrays)

    def reference(self, lhs: jax.Array, rhs: jax.Array, *extras: jax.Array) -> jax.Array:
        """A ragged product must have no label from `vmap`, and a quantised one be expanded."""
        if self.ragged:
            return self._ragged_reference(self.ragged, lhs, rhs, *extras)
        if self.semiring:
            return self.expression().sliced(lhs, rhs, *extras).astype(self.dtype)
        numbers, permutation = self.contraction.dimension_numbers()
        sharding = self.out_sharding
        if sharding:
            entries = (sharding.spec[permutation.index(axis)] for axis in range(len(permutation)))
            sharding = sharding.update(spec=PartitionSpec(*entries))
        # TF32 would round scaled codes, which the kernels multiply exactly.
        of_codes = self.quantization is not None and self.quantization.lhs_block != 0
        precision = lax.Precision.HIGHEST if of_codes else self.precision
        result = lax.dot_general(
            lhs, rhs, numbers, precision, self.preferred_dtype, out_sharding=sharding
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
