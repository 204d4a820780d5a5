"""The lowering rule of both primitives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.epilogue import Epilogue, weight_count
from jax_cutlass._src.lowering.one_device import lower_on_one_device
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.routing import XlaRoute, route
from jax_cutlass._src.lowering.setting import Setting
from jax_cutlass._src.lowering.stored import stored_value
from jax_cutlass._src.lowering.xla import around_kernel, emit, fall_back
from jax_cutlass._src.sharding.automatic import run_automatically
from jax_cutlass._src.sharding.explicit import run_explicitly
from jax_cutlass._src.sharding.share import Run, Share, share_of


def lower(
    ctx: mlir.LoweringRuleContext, *values: Any, product: Product, epilogue: Epilogue | None = None
) -> Sequence[Any]:
    """`values` are the left operand, one right operand for each accumulator, and the captured."""
    setting = Setting.of(ctx)
    if not setting.partitioned:
        return lower_on_one_device(ctx, *values, product=product, epilogue=epilogue)
    orders = [stored_value(value)[0] for value in values]
    chosen = route(product, epilogue, ctx.avals_in, orders, setting)
    if isinstance(chosen, XlaRoute):
        return fall_back(ctx, values, product, epilogue, chosen)
    return lower_shares(ctx, values, product, epilogue, Share.run, repr(chosen.card))


def lower_shares(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    product: Product,
    epilogue: Epilogue | None,
    run: Run,
    target: str,
) -> list[Any]:
    """`target` names all that `run` depends on, beyond its arguments."""
    orders = [stored_value(value)[0] for value in values]
    epilogue = epilogue and dataclasses.replace(epilogue, gathers=False)
    share, inputs = share_of(product, epilogue, ctx.avals_in, orders)
    matrices, stored, history = zip(
        *(_stored(ctx, values[i], ctx.avals_in[i], orders[i].axes) for i in range(share.matrices)),
        strict=True,
    )
    others, extras = product.apart_from_extras(values, weight_count(epilogue))

    def kernel(arrays: Sequence[Any], avals: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        given = [*matrices, *arrays, *extras]
        types: list[Any] = [*stored, *avals, *ctx.avals_in[len(others) :]]
        work = (share, history, run, results)
        if product.is_explicit:
            return emit(ctx, lambda *xs: run_explicitly(*work, *inputs(*xs)), given, types)
        with jax.sharding.use_abstract_mesh(compat.NO_MESH):
            made = emit(
                compat.with_devices(ctx),
                lambda *xs: run_automatically(
                    target, compat.misread_axes(ctx), *work, *inputs(*xs)
                ),
                given,
                [ShapedArray(aval.shape, aval.dtype) for aval in types],
            )
        if product.out_sharding is None:
            return made
        # The mesh has explicit axes too, along which the results must lie as their types say.
        shardings = [aval.sharding for aval in results]
        return emit(ctx, lambda *xs: jax.sharding.reshard(list(xs), shardings), made, results)

    return around_kernel(ctx, others, epilogue, kernel)


def _stored(
    ctx: mlir.LoweringRuleContext, value: Any, aval: Any, axes: Sequence[int]
) -> tuple[Any, Any, dict[Any, Any]]:
    """The matrix with its axes in stored order, its aval, and its history.

    Products must share the one value, or XLA would gather it for each.
    """
    notes: dict[Any, tuple[Any, Any, dict[Any, Any]]] = compat.block_notes(ctx)
    if value not in notes:
        turn = functools.partial(jax.lax.transpose, permutation=axes)
        (turned,) = emit(ctx, lambda x: [turn(x)], [value], [aval])
        notes[value] = turned, jax.make_jaxpr(turn)(aval).out_avals[0], {}
    return notes[value]
