"""The primitive's rule for `vmap`, which gives the product one more label."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jax_cutlass._src import compat
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.primitives.gemm import (
    bind,
    definition_of,
    fuse,
    fuse_with_second_apart,
    gemm_p,
    multiply,
    unfused,
)
from jax_cutlass._src.trees import filled


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, gemm: Gemm) -> Any:
    results = _mapped(filled(gemm, leaves), filled(gemm, axes), leaves, axes)
    return results, [0] * len(results)


def _mapped(gemm: Gemm, dims: Gemm, leaves: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """Returns the results with the mapped axis first. `dims` has each leaf's axis, or None."""

    def vmap(fn: Callable[[Gemm], Any]) -> Any:
        return jax.vmap(lambda *own: fn(filled(gemm, own)), tuple(axes))(*leaves)

    def apart(reason: str) -> Any:
        remarks = (*gemm.remarks, f"XLA finishes the epilogue, which uses a vmap over {reason}")
        return vmap(lambda own: unfused(replace(own, remarks=remarks)))

    def is_mapped(tree: Any) -> bool:
        return bool(jax.tree.leaves(tree))

    if dims.semiring and is_mapped(dims.semiring.multiply):
        return _in_turn(lambda *own: bind(filled(gemm, own)), leaves, axes)
    if gemm.epilogue and gemm.groups:
        return apart("a ragged product")
    is_shared = not is_mapped((dims.lhs, dims.rhs, dims.groups))
    if is_shared and not (gemm.batch_invariant or is_mapped(dims.semiring)):
        return apart("captured arrays alone, so that the product runs only once")
    if not gemm.quantization and len({x.data for x in dims.rhs}) > 1:
        return vmap(_with_second_apart)

    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    label = max((*gemm.lhs.labels, *gemm.rhs[0].labels, *gemm.out), default=0) + 1

    def labelled(operand: Any, own: Any, needs_axis: bool = False) -> Any:
        axis = own.data
        if needs_axis and (operand.quantization or gemm.quantization or axis is None):
            arrays = zip(*((x.data, *x.scaling) for x in (operand, own)), strict=True)
            operand, axis = (
                filled(operand, [_first(x, i, size) for x, i in arrays if x is not None]),
                0,
            )
        if axis is None:
            return operand
        return replace(operand, labels=(*operand.labels[:axis], label, *operand.labels[axis:]))

    # XLA's functions round differently, so a batch-invariant kernel runs for each member.
    lhs = labelled(gemm.lhs, dims.lhs, is_shared or is_mapped(dims.lhs))
    rhs = tuple(labelled(*x, is_mapped(dims.rhs)) for x in zip(gemm.rhs, dims.rhs, strict=True))
    sharding, groups = gemm.out_sharding, gemm.groups
    if sharding:
        sharding = sharding.update(
            spec=jax.P(compat.mapped_mesh_axis(leaves, axes), *sharding.spec)
        )
    if groups and dims.groups:
        groups = replace(groups, mapped=(*groups.mapped, label))
        if (axis := dims.groups.sizes) is not None:
            groups = replace(
                groups, sizes=_first(groups.sizes, axis, size), batch=(label, *groups.batch)
            )
    mapped = replace(
        gemm, lhs=lhs, rhs=rhs, out=(label, *gemm.out), out_sharding=sharding, groups=groups
    )
    if gemm.semiring and dims.semiring:
        operands = tuple(map(labelled, gemm.semiring.operands, dims.semiring.operands))
        mapped = replace(mapped, semiring=replace(gemm.semiring, operands=operands))
    if gemm.epilogue is None:
        return [multiply(mapped)]
    epilogue, arguments = definition_of(gemm)
    finish = jax.vmap(epilogue, (*[0] * len(rhs), *definition_of(dims)[1]))
    return fuse(mapped, lambda *accumulators: finish(*accumulators, *arguments)).bind()


def _first(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    return lax.broadcast(array, [size]) if axis is None else jnp.moveaxis(array, axis, 0)


def _with_second_apart(gemm: Gemm) -> list[Any]:
    epilogue, arguments = definition_of(gemm)
    return fuse_with_second_apart(gemm, lambda *own: epilogue(*own, *arguments)).bind()


def _in_turn(fn: Callable[..., Any], operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """Returns `vmap`'s results from a loop, for a semiring whose function is mapped too."""
    mesh_axis = compat.mapped_mesh_axis(operands, axes)

    def split_first(array: jax.Array, over: Any) -> Any:
        sharding = jax.typeof(array).sharding
        spec = jax.P(over, *sharding.spec[1:])
        return jax.sharding.reshard(array, sharding.update(spec=spec)) if mesh_axis else array

    mapped = {
        i: split_first(jnp.moveaxis(operands[i], axis, 0), None)
        for i, axis in enumerate(axes)
        if axis is not None
    }
    results = lax.map(lambda own: fn(*(own.get(i, x) for i, x in enumerate(operands))), mapped)
    return [split_first(result, mesh_axis) for result in results]


batching.primitive_batchers[gemm_p] = _batch
