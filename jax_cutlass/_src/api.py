"""`matmul` and `dot_general`.

Each first traces the JAX function that it stands in for. That checks the arguments with JAX's own
errors, and settles the precision and the result's type by JAX's own rules.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._src import compat
from jax_cutlass._src.handoff import Handoff, find_handoff, marked
from jax_cutlass._src.lowering.fallback import announce_fallback
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.model.contraction import Contraction, DimensionNumbers
from jax_cutlass._src.primitive import multiply

Implementation = Literal["cuda", "xla"] | None


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> jax.Array:
    """`jax.numpy.matmul` on jax_cutlass's kernels.

    Args:
        a, b, precision, preferred_element_type, out_sharding: As for `jax.numpy.matmul`.
        batch_invariant: Keep a row's bits independent of how many rows or batches come with it.
        implementation: None runs our kernel where that pays and XLA elsewhere, "xla" always runs
            JAX's own function, and "cuda" runs our kernel or raises ValueError with the reason.
        **jax_keywords: Keywords of newer JAX versions. Unless they are None, XLA runs the product.
    """
    keywords = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    call = _call(None, precision, batch_invariant, implementation, keywords | jax_keywords)
    return _product(a, b, call)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    **jax_keywords: Any,
) -> jax.Array:
    """`jax.lax.dot_general` on jax_cutlass's kernels. The other arguments are `matmul`'s.

    It fits the `dot_general=` of Flax layers and the `_dot_general=` of `jax.numpy.einsum`.
    """
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    numbers = _hashable(((lhs_summed, rhs_summed), (lhs_batch, rhs_batch)))
    keywords = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    call = _call(numbers, precision, batch_invariant, implementation, keywords | jax_keywords)
    return _product(lhs, rhs, call)


@dataclass(frozen=True)
class _Call:
    """All of a call but its arrays."""

    dimension_numbers: DimensionNumbers | None  # None for `matmul`.
    keywords: tuple[tuple[str, Any], ...]  # For JAX's function.
    batch_invariant: bool
    implementation: Implementation

    def in_jax(self) -> Callable[[Any, Any], jax.Array]:
        if self.dimension_numbers is None:
            return functools.partial(jnp.matmul, **dict(self.keywords))
        return functools.partial(
            lax.dot_general, dimension_numbers=self.dimension_numbers, **dict(self.keywords)
        )


def _call(
    numbers: DimensionNumbers | None,
    precision: lax.PrecisionLike,
    batch_invariant: bool,
    implementation: Implementation,
    keywords: dict[str, Any],
) -> _Call:
    if implementation not in (None, "cuda", "xla"):
        raise ValueError(f'implementation must be None, "cuda" or "xla", not {implementation!r}')
    if not isinstance(batch_invariant, bool | np.bool_):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    items = tuple((name, _hashable(value)) for name, value in keywords.items())
    return _Call(
        numbers,
        (("precision", _hashable(precision)), *items),
        bool(batch_invariant),
        implementation,
    )


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple, range) else value


def _product(lhs: Any, rhs: Any, call: _Call) -> jax.Array:
    result: jax.Array = _traced_product(lhs, rhs, call)
    return result


# jit's cache spares eager calls the tracing, and its key holds every setting of JAX's that matters
# here. Inlined, it hides no transpose from the lowering.
@functools.partial(jax.jit, static_argnums=2, inline=compat.INLINE_WHILE_TRACING)
def _traced_product(lhs: Any, rhs: Any, call: _Call) -> jax.Array:
    traced = jax.make_jaxpr(call.in_jax())(lhs, rhs)
    (dot,) = _dots(traced.jaxpr)
    (result,) = traced.out_avals
    precision = dot.params["precision"]
    if precision in (None, lax.DotAlgorithmPreset.DEFAULT):
        precision = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)

    handoff: Handoff | None = Handoff.ASKED
    if call.implementation != "xla":
        others = {
            n: v for n, v in call.keywords if n not in ("precision", "preferred_element_type")
        }
        handoff = find_handoff([*(var.aval for var in dot.invars), result], precision, others)
    required = call.implementation == "cuda"
    if handoff:
        announce_fallback(
            handoff.value, kernel_required=required, batch_invariant=call.batch_invariant
        )
        with marked(handoff):
            return call.in_jax()(lhs, rhs)

    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    if call.dimension_numbers is None:
        lhs, rhs, contraction = _matmul_contraction(lhs, rhs)
    else:
        numbers = dot.params["dimension_numbers"]
        contraction = Contraction.from_dimension_numbers(lhs.ndim, rhs.ndim, numbers)
    product = Product(
        contraction,
        precision,
        dot.params["preferred_element_type"],
        result.dtype,
        result.weak_type,
        call.batch_invariant,
        required,
    )
    return multiply(lhs, rhs, product)


def _dots(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is lax.dot_general_p:
            yield equation
        for inner in compat.inner_jaxprs(equation):
            yield from _dots(inner)


def _matmul_contraction(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array, Contraction]:
    """An axis that broadcasts is dropped, which leaves it a free axis of the other operand."""
    row, column, summed = -1, -2, -3

    # A batch axis is labelled by its distance from the matrices.
    a_batch, b_batch = (dict(enumerate(x.shape[-3::-1])) if x.ndim > 2 else {} for x in (a, b))

    def squeezed(
        x: jax.Array, own: dict[int, int], other: dict[int, int]
    ) -> tuple[jax.Array, list[int]]:
        dropped = [label for label, size in own.items() if size == 1 != other.get(label, 1)]
        kept = [label for label in reversed(own) if label not in dropped]
        return lax.squeeze(x, [x.ndim - 3 - label for label in dropped]), kept

    rows, columns = [row] * (a.ndim > 1), [column] * (b.ndim > 1)
    a, a_labels = squeezed(a, a_batch, b_batch)
    b, b_labels = squeezed(b, b_batch, a_batch)
    out = (*reversed(a_batch | b_batch), *rows, *columns)
    return a, b, Contraction((*a_labels, *rows, summed), (*b_labels, summed, *columns), out)
