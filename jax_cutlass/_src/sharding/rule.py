"""The primitive's lowering rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.ir.function import INPUT
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.lowering.custom_call import emit
from jax_cutlass._src.lowering.one_device import fall_back, lower_on_one_device
from jax_cutlass._src.lowering.routing import Setting, is_explicit, route
from jax_cutlass._src.lowering.top_k_layouts import note_product
from jax_cutlass._src.reference.elementwise import index_array
from jax_cutlass._src.sharding.automatic import run_automatically
from jax_cutlass._src.sharding.explicit import run_explicitly
from jax_cutlass._src.sharding.shard import Run, Shard
from jax_cutlass._src.trees import filled, pruned


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, gemm: Gemm) -> list[Any]:
    ctx, values, gemm = without_definitions(ctx, operands, gemm)
    setting = Setting.of(ctx)
    if not setting.partitioned:
        return lower_on_one_device(ctx, *values, gemm=gemm)
    plan = route(filled(gemm, ctx.avals_in), setting)
    if isinstance(plan, str):
        return fall_back(ctx, values, gemm, plan)
    note_product(ctx)  # On an automatic mesh, its kernel is lowered into another module.
    return lower_shards(ctx, values, gemm, Shard.run, repr(plan.gpu))


def without_definitions(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], gemm: Gemm
) -> tuple[mlir.LoweringRuleContext, list[Any], Gemm]:
    gemm, kept = pruned(gemm, Gemm.without_definitions)
    return ctx.replace(avals_in=[ctx.avals_in[i] for i in kept]), [values[i] for i in kept], gemm


def lower_shards(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], gemm: Gemm, run: Run, target: str
) -> list[Any]:
    """`target` names all that `run` depends on, beyond its arguments."""
    results: Sequence[Any] = ctx.avals_out
    history = [compat.block_notes(ctx).setdefault(value, {}) for value in values]

    def sharded(*leaves: jax.Array) -> list[jax.Array]:
        whole = _with_index_arrays(filled(gemm, leaves))
        work: Any = (Shard.of(whole), history, run, results, *jax.tree.leaves(whole))
        if is_explicit(gemm):
            return run_explicitly(*work)
        return run_automatically(target, compat.misread_axes(ctx), *work)

    if is_explicit(gemm):
        return emit(ctx, sharded, values, ctx.avals_in)
    with jax.sharding.use_abstract_mesh(compat.NO_MESH):
        avals = [ShapedArray(x.shape, x.dtype) for x in list[Any](ctx.avals_in)]
        made = emit(compat.with_devices(ctx), sharded, values, avals)
    if gemm.out_sharding is None:
        return made
    # The mesh has explicit axes too, along which the results must be sharded as their types say.
    shardings = [aval.sharding for aval in results]
    return emit(ctx, lambda *xs: jax.sharding.reshard(list(xs), shardings), made, results)


def _with_index_arrays(gemm: Gemm) -> Gemm:
    """Makes each `iota` a sharded input, so that each device sees global indices."""
    if (epilogue := gemm.epilogue) is None:
        return gemm
    reads = enumerate[Any](epilogue.inputs)
    sizes: Any = {i: [*map(gemm.sizes.get, x.labels)] for i, x in reads if x.data is None}
    inputs = (
        replace(x, data=index_array(sizes[i])) if i in sizes else x
        for i, x in enumerate(epilogue.inputs)
    )
    nodes = (
        x._replace(dtype="int32") if x.operation == INPUT and x.arguments[0] in sizes else x
        for x in epilogue.function.nodes
    )
    function = replace(epilogue.function, nodes=tuple(nodes))
    return replace(gemm, epilogue=replace(epilogue, function=function, inputs=tuple(inputs)))
