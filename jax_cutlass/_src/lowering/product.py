"""The static parameters of one product, and the plain JAX expression that defines its value."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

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

    def reference(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        numbers, permutation = self.contraction.dimension_numbers()
        result = lax.dot_general(lhs, rhs, numbers, self.precision, self.preferred_dtype)
        return lax.transpose(result, permutation).astype(self.dtype)
