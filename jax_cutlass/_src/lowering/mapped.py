"""A ragged product under `vmap`, as one product of matrices for each member of the batch."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src.lowering.product import Product

Multiply = Callable[..., jax.Array]  # Takes a `Product` and its operands.


def for_each_member(
    multiply: Multiply, product: Product, operands: Sequence[jax.Array], *, in_turn: bool
) -> jax.Array:
    """In a loop, or else all at once by `vmap`."""
    ragged, labels = product.ragged, product.contraction
    if ragged is None or not ragged.mapped:
        return multiply(product, *operands)
    label = ragged.mapped[-1]
    summed, inner = label not in labels.out, product.without((label,))
    if summed:
        inner = dataclasses.replace(inner, dtype=jnp.dtype(jnp.float32))
    owns = enumerate((labels.lhs, labels.rhs, ragged.sizes))
    stacks = {i: jnp.moveaxis(operands[i], own.index(label), 0) for i, own in owns if label in own}

    def member(slices: dict[int, jax.Array]) -> jax.Array:
        given = [slices.get(i, operand) for i, operand in enumerate(operands)]
        return for_each_member(multiply, inner, given, in_turn=True)  # JAX can map only once.

    count = product.sizes([operand.shape for operand in operands])[label]
    if in_turn and summed:
        shape = product.result_shape([operand.shape for operand in operands])
        total, _ = lax.scan(
            lambda s, x: (s + member(x), None), jnp.zeros(shape, inner.dtype), stacks
        )
        return jnp.astype(total, product.dtype)
    if in_turn:
        results: jax.Array = lax.map(member, stacks)
    else:  # JAX maps a ragged product only over all its operands.
        shared = {i: lax.broadcast(operand, [count]) for i, operand in enumerate(operands)}
        results = jax.vmap(member)(shared | stacks)
    if summed:
        return results.sum(0).astype(product.dtype)
    return jnp.moveaxis(results, 0, labels.out.index(label))
