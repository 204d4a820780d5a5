"""A whole `Gemm` in plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass._src import compat
from jax_cutlass._src.ir.contraction import without
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.quantized.codes import unpack, values
from jax_cutlass._src.reference import int8
from jax_cutlass._src.reference.elementwise import evaluate
from jax_cutlass._src.reference.ragged import plain_ragged_dot
from jax_cutlass._src.reference.semiring import Expression
from jax_cutlass._src.trees import filled


def reference(gemm: Gemm, platform: str) -> list[jax.Array]:
    """Returns its results, in a form that XLA computes rightly on that platform."""
    accumulators = [_product(product, platform) for product in gemm.products()]
    if (epilogue := gemm.epilogue) is None:
        return accumulators
    shardings = list(map(compat.explicit_sharding, epilogue.out_avals))
    finish = compat.with_automatic_axes(functools.partial(evaluate, labels=gemm.out), shardings)
    return finish(epilogue, accumulators)


def dequantized(operand: Operand) -> Operand:
    """Returns the values of a quantised operand, or its plain codes if it has no scales."""
    if operand.quantization is None:
        return operand
    packing, padding, dtype = operand.quantization

    def expand(codes: jax.Array, scales: jax.Array | None, *others: Any) -> jax.Array:
        codes = codes if padding is None else unpack(codes, packing, operand.shape[-2])
        if scales is None:
            return codes
        return values(codes, packing, dtype or "float32", scales, *others)

    data = compat.sharded_like_first(expand)(operand.data, *operand.scaling)
    return Operand(data, operand.labels)


def member_of(gemm: Gemm, label: int) -> tuple[Gemm, dict[int, int]]:
    """Returns a ragged product without a mapped label, and the axis that each leaf must lose."""
    assert gemm.groups is not None
    groups, operands = gemm.groups, (gemm.lhs, *gemm.rhs)
    owns = [*(x.labels for x in operands for _ in jax.tree.leaves(x)), groups.batch]
    mapped, batch, out = (without(x, (label,)) for x in (groups.mapped, groups.batch, gemm.out))
    member = gemm.with_operands(lambda x: replace(x, labels=without(x.labels, (label,))))
    member = replace(member, out=out, groups=replace(groups, mapped=mapped, batch=batch))
    return member, {i: own.index(label) for i, own in enumerate(owns) if label in own}


def for_each_member(multiply: Callable[[Gemm], Any], gemm: Gemm, *, in_turn: bool) -> Any:
    """Returns a mapped ragged product, from a loop over its members or else from a `vmap`."""
    if gemm.groups is None or not gemm.groups.mapped:
        return multiply(gemm)
    label, leaves = gemm.groups.mapped[-1], jax.tree.leaves(gemm)
    (inner, axes), is_summed = member_of(gemm, label), label not in gemm.out
    inner = replace(inner, dtype=np.dtype(np.float32)) if is_summed else inner
    stacks = {i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in axes.items()}

    def member(slices: dict[int, jax.Array]) -> Any:
        own = filled(inner, (slices.get(i, leaf) for i, leaf in enumerate(leaves)))
        return for_each_member(multiply, own, in_turn=True)  # JAX can map only once.

    if in_turn and is_summed:
        zeros = jnp.zeros(gemm.shape, inner.dtype)
        return lax.scan(lambda s, x: (s + member(x), None), zeros, stacks)[0].astype(gemm.dtype)
    if in_turn:
        results = lax.map(member, stacks)
    else:  # JAX maps a ragged product only over all its operands.
        shared = {i: lax.broadcast(leaf, [gemm.sizes[label]]) for i, leaf in enumerate(leaves)}
        results = jax.vmap(member)(shared | stacks)
    if is_summed:
        return results.sum(0).astype(gemm.dtype)
    return jnp.moveaxis(results, 0, gemm.out.index(label))


def _gathered(operand: Operand) -> Operand:
    if operand.row_index is None:
        return operand
    rows = operand.data.at[operand.row_index]
    return Operand(rows.get(mode="fill", fill_value=0, wrap_negative_indices=False), operand.labels)


def _product(gemm: Gemm, platform: str) -> Any:
    if gemm.lhs.scales is not None:
        # TF32 would round scaled codes, which kernels multiply exactly.
        gemm = replace(gemm, precision=lax.Precision.HIGHEST)
    gemm = gemm.with_operands(dequantized).with_operands(_gathered)
    if "cpu" in platform and gemm.preferred_dtype == np.float32:
        # There XLA has bfloat16 products with float32 accumulators only in some layouts.
        gemm = gemm.with_operands(lambda x: replace(x, data=x.data.astype(np.float32)))
    lhs, rhs, sharding = gemm.lhs.data, gemm.rhs[0].data, gemm.out_sharding
    if gemm.groups:
        members = functools.partial(for_each_member, _ragged, in_turn=False)
        return compat.with_automatic_axes(members, sharding)(gemm)
    if gemm.semiring:
        multiply = gemm.semiring.multiply
        captured = jax.tree.leaves(multiply.definition or multiply)
        return Expression.of(gemm).sliced(lhs, rhs, *captured).astype(gemm.dtype)
    if "cuda" in platform and int8.is_at_risk((lhs, rhs), gemm.dtype):
        if int8.fits_tf32(gemm.contraction, lhs, rhs, gemm.dtype):
            dot = functools.partial(int8.dot_in_tf32, gemm.contraction)
            return compat.with_automatic_axes(dot, sharding)(lhs, rhs)
        lhs, rhs = lhs.astype(gemm.dtype), rhs.astype(gemm.dtype)
    numbers, permutation = gemm.contraction.dimension_numbers()
    if sharding:
        entries = (sharding.spec[permutation.index(axis)] for axis in range(len(permutation)))
        sharding = sharding.update(spec=PartitionSpec(*entries))
    options = (numbers, gemm.precision, gemm.preferred_dtype)
    result = lax.dot_general(lhs, rhs, *options, out_sharding=sharding)
    return lax.transpose(result, permutation).astype(gemm.dtype)


def _ragged(gemm: Gemm) -> jax.Array:
    assert gemm.groups is not None
    if 0 in gemm.sizes.values():
        return jnp.zeros(gemm.shape, gemm.dtype)
    groups, outer = gemm.groups, (gemm.groups.groups, gemm.groups.rows)
    *_, m, n = out = groups.outer_first(gemm.out)
    lhs, rhs = (gemm.lhs, *gemm.rhs) if m in gemm.lhs.labels else (*gemm.rhs, gemm.lhs)

    def arranged(operand: Operand) -> jax.Array:
        """JAX wants the groups or the rows first, and the result's columns last."""
        order = sorted(operand.labels, key=lambda label: (label not in outer, label == n))
        return lax.transpose(operand.data, list(map(operand.labels.index, order)))

    result = plain_ragged_dot(
        arranged(lhs),
        arranged(rhs),
        groups.sizes,
        groups.has_row_offset,
        gemm.precision,
        ragged_k=groups.groups in out,
        preferred_element_type=gemm.preferred_dtype,
    )
    return lax.transpose(result, list(map(out.index, gemm.out))).astype(gemm.dtype)
