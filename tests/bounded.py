"""Arrays in float64, each element with a bound on how far a correct kernel may be from it."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# Errors of random signs pass this many times their root sum of squares once in 10¹³ sums.
_DEVIATIONS = 8


def unit(dtype):
    """The relative error of one rounding."""
    return float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.inexact) else 0.0


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray | float = 0.0

    def plus(self, other):
        return Bounded(self.value + other.value, self.error + other.error)

    def times(self, other):
        error = self.error * (abs(other.value) + other.error) + abs(self.value) * other.error
        return Bounded(self.value * other.value, error)

    def rounded(self, dtype, times=1):
        if not unit(dtype):
            return self
        error = unit(dtype) * abs(self.value) + float(jnp.finfo(dtype).smallest_subnormal)
        return Bounded(self.value, self.error + times * error)

    def through(self, function, dtype, relative=0.0):
        """`function` takes a few operations in `dtype`, and grows at most as its argument does."""
        value = function(self.value)
        below, above = (abs(function(self.value + s * self.error) - value) for s in (-1, 1))
        own = 32 * unit(dtype) * (1 + abs(self.value)) + relative * abs(value)
        return Bounded(value, np.maximum(below, above) + own)

    def contracted(self, contract, other, depth, dtype, relative=0.0):
        """`contract` adds `depth` terms of random signs in `dtype`. Tensor cores truncate sums."""
        root = math.sqrt(depth)
        relative += 2 * unit(dtype) * (16 + root) * max(1, root / _DEVIATIONS)
        squares = contract((self.error + relative * abs(self.value)) ** 2, other**2)
        return Bounded(contract(self.value, other), min(root, _DEVIATIONS) * np.sqrt(squares))

    def fault(self, actual):
        """What is wrong, unless each element is the rounding of a number within its bound."""
        if actual.shape != self.value.shape:
            return f"the shape is {actual.shape}, not {self.value.shape}"
        if np.any(self.error):
            low, high = (_cast(self.value + s * self.error, actual.dtype) for s in (-1, 1))
            right = (low <= actual) & (actual <= high)
        else:
            right = actual == _cast(self.value, actual.dtype)
        if right.all():
            return None
        first = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
        error = np.broadcast_to(self.error, right.shape)[first]
        return (
            f"{right.size - right.sum()} of {right.size} elements are wrong, and {first} is "
            f"{actual[first].item()}, not {self.value[first]} ± {error:.2g}"
        )


def _cast(value, dtype):
    """Integers wrap around."""
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(np.int64 if dtype.kind in "iu" else dtype).astype(dtype)
