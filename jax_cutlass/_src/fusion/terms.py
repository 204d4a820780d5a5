"""Turns a JAX function of scalars into the term of a semiring."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.kernel_part import Rules
from jax_cutlass._src.fusion.region import Region
from jax_cutlass._src.ir.dtypes import VALUE_TYPES
from jax_cutlass._src.ir.gemm import Semiring


def semiring_of(
    term: Callable[..., Any], arrays: Sequence[jax.Array], reduce: str
) -> Semiring | None:
    """Returns the semiring whose term takes a value of each array, or None if that has an effect.

    Each operation rounds alone, so a term has the same bits in every kernel that computes it.
    """
    scalars = [compat.scalar_aval(jax.typeof(x)) for x in arrays]
    region = Region(lambda *values: [term(*values)], scalars, (), Rules(invariant=True))
    if region.has_effects:
        return None
    return Semiring(region.elementwise(region.graph.outputs, {}), reduce, _obstacle(region))


def _obstacle(region: Region) -> str | None:
    """Returns what keeps a semiring's multiplication out of the kernels, if anything."""
    for value in (*region.accumulators, *region.graph.outputs):
        if (name := region.graph.avals[value].dtype.name) not in VALUE_TYPES:
            return f"semiring kernels do not compute in {name}"
    if region.obstacle:
        return f"multiply uses {region.obstacle}"
    return None if region.results else "its terms depend on neither operand"
