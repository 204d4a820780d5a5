"""A reduction of one of an epilogue's values, which is then never stored."""

from typing import Literal, NamedTuple

from jax_cutlass._src.ir.contraction import Labels

Kind = Literal["sum", "max", "min", "argmax", "argmin", "sum_exp", "top_k", "pick"]


class Reduction(NamedTuple):
    """Its results have the product's other labels, in their order.

    A sum, a maximum and a minimum have one result. So has `pick`, which takes the entry at each
    row's index in `Elementwise.picks`, and is undefined if that is out of range. The others have
    two:

    - `argmax` and `argmin` give the extremum and its index.
    - `sum_exp` gives the maximum and the sum of `exp(value - shift)`, where the shift is the
      maximum if that is finite, and otherwise zero.
    - `top_k` gives the values and their indices, along a further last axis.
    """

    kind: Kind
    labels: Labels  # An index counts along these, from major to minor.
    k: int = 0

    @property
    def has_indices(self) -> bool:
        return self.kind in ("argmax", "argmin", "top_k")

    @property
    def result_count(self) -> int:
        return 1 + (self.has_indices or self.kind == "sum_exp")

    def result_dtypes(self, dtype: str) -> tuple[str, ...]:
        """Returns them for values of that type."""
        return (dtype, "int32") if self.has_indices else (dtype,) * self.result_count
