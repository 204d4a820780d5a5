"""All that leans on parts of JAX that are undocumented or that differ between its versions."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# For `jax.jit`. From JAX 0.11 on, True leaves the call in the jaxpr.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

T = TypeVar("T")

NO_MESH = AbstractMesh((), ())

_VIEWS = ("stablehlo.transpose", "stablehlo.reshape", "sdy.sharding_constraint")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA's partitioner will split the operation that is being lowered."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return any(size > 1 for name, size in sizes.items() if name not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def is_in_shard_map(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


class _Unpickled(list[Any]):
    """An executable keeps its partitioning rules alive, but a serialised one needs none."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()


def with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` insists on a list of devices, of which we need only the length."""
    context: Any = ctx.module_context.axis_context
    count = context.mesh.size if hasattr(context, "mesh") else context.num_devices
    named = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    ctx.module_context.add_keepalive(callbacks := _Unpickled())
    module = ctx.module_context.replace(axis_context=named, keepalives=callbacks)
    return dataclasses.replace(ctx, module_context=module)


def block_notes(ctx: mlir.LoweringRuleContext) -> dict[Any, Any]:
    """A dictionary that lasts while one block of a program, such as a branch, is lowered."""
    key = __name__, mlir.ir.InsertionPoint.current.block
    notes: dict[Any, Any] = ctx.module_context.cached_primitive_lowerings.setdefault(key, {})
    return notes


def misread_axes(ctx: mlir.LoweringRuleContext) -> Callable[[], set[str]]:
    """Automatic axes that the program also calls unreduced, as the result of `auto_axes` may.

    Before JAX 0.12.2, XLA then takes a finished sum for a pending one, and adds it once for each
    device. Ask only once the whole program is lowered.
    """
    context = ctx.module_context
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]  # A constant has no mesh.
    automatic = {str(name) for aval in avals for name in aval.sharding.mesh.auto_axes}
    if jax.__version_info__ >= (0, 12, 2) or not automatic:
        return set
    module: Any = context.module

    @functools.cache
    def unreduced() -> set[str]:
        lists = re.findall(
            r"unreduced=[^{]*{(.*?)}", module.operation.get_asm(large_elements_limit=16)
        )
        return set(re.findall(r'"(.*?)"', "".join(lists)))

    shared = context.cached_primitive_lowerings.setdefault((__name__, "unreduced"), unreduced)
    return lambda: shared() & automatic


def tiling(array: Any) -> np.ndarray[Any, Any]:
    """For an array that a partitioning rule is given: the first device that holds each tile."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not sharding.is_tiled():
        return np.zeros((1,) * array.ndim, int)
    tiles = sharding.tile_assignment_dimensions()[: array.ndim]
    return np.reshape(sharding.tile_assignment_devices(), (*tiles, -1))[..., 0]


def lowered_with(
    traced: Any, rules: Mapping[core.Primitive, Callable[..., Any]], platform: str
) -> Any:
    """Lowers a traced program with other rules for these primitives."""
    pairs: Any = tuple(rules.items())
    parameters = mlir.LoweringParameters(override_lowering_rules=pairs)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def producing_view(value: Any) -> tuple[Any, list[int] | None] | None:
    """If this MLIR value is a view of another: that one, and a transpose's order."""
    operation = getattr(value.owner, "operation", None)
    if operation is None or operation.name not in _VIEWS:
        return None
    transposes = operation.name == "stablehlo.transpose"
    return operation.operands[0], list(operation.attributes["permutation"]) if transposes else None


def producer(value: Any, primitive: core.Primitive) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """If the jaxpr being traced makes this value with that primitive: its operands and params."""
    equation = value.parent if isinstance(value, partial_eval.DynamicJaxprTracer) else None
    if equation is None or equation.primitive is not primitive:
        return None
    return equation.in_tracers, equation.params


def tangent(value: Any) -> Any:
    """None unless the innermost transformation other than `vmap` differentiates it."""
    while hasattr(value, "batch_dim"):
        value = value.val
    return getattr(value, "tangent", None) if isinstance(value, jax.core.Tracer) else None


def result_aval(
    operand: Any,
    shape: tuple[int, ...],
    dtype: Any,
    weak_type: bool,
    sharding: NamedSharding | None,
) -> Any:
    """Like `operand` in its memory and its varying axes, and without `sharding` in its mesh."""
    sharding = sharding or operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=weak_type, sharding=sharding)


def scalar_aval(aval: Any) -> Any:
    """The type of one element."""
    return result_aval(aval, (), aval.dtype, aval.weak_type, None)


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """None unless the type can say how the array is sharded."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def with_automatic_axes(
    fn: Callable[..., jax.Array], out_sharding: NamedSharding | None
) -> Callable[..., jax.Array]:
    """For a function that cannot work out the types of an explicit mesh."""
    if out_sharding is None:
        return fn
    axes = out_sharding.mesh.explicit_axes
    wrapped: Callable[..., jax.Array] = jax.sharding.auto_axes(
        fn, axes=axes, out_sharding=out_sharding
    )
    return wrapped


def sharded_like_first(fn: Callable[..., T]) -> Callable[..., T]:
    """On an explicit mesh, the results are split as the first argument is, where they divide."""

    def wrapped(*arrays: Any) -> Any:
        sharding = explicit_sharding(jax.typeof(arrays[0]))
        if sharding is None:
            return fn(*arrays)

        def like(result: Any) -> NamedSharding:
            pairs = zip(result.shape, sharding.spec, strict=True)
            spec = (axes if size % _parts(sharding, axes) == 0 else None for size, axes in pairs)
            return sharding.update(spec=PartitionSpec(*spec))

        with jax.sharding.use_abstract_mesh(NO_MESH):
            plain = jax.tree.map(lambda x: jax.core.ShapedArray(x.shape, x.dtype), arrays)
            results = jax.eval_shape(fn, *plain)
        shardings, axes = jax.tree.map(like, results), sharding.mesh.explicit_axes
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.auto_axes(fn, axes=axes, out_sharding=shardings)(*arrays)

    return wrapped


def _parts(sharding: NamedSharding, axes: Any) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(axes))


def mapped_mesh_axis(operands: Sequence[Any], axes: Sequence[int | None]) -> Any:
    """In a batching rule, the explicit mesh axes along which the mapped axis is sharded."""
    pairs = zip(map(jax.typeof, operands), axes, strict=True)
    entries = (aval.sharding.spec[axis] for aval, axis in pairs if axis is not None)
    return next(filter(None, entries), None)


def is_reduced_or_unreduced(aval: Any) -> bool:
    """Whether its type says that a sum over devices is done or pending."""
    return any(
        kind.reduced or kind.unreduced for kind in (aval.manual_axis_type, aval.sharding.spec)
    )


def vary_together(*arrays: jax.Array, like: Any = None) -> list[jax.Array]:
    """Casts arrays to the union of their varying axes. The cast's transpose sums a gradient.

    Those of the aval `like` count too.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset(like.manual_axis_type.varying if like else ()).union(*varying)
    return [
        lax.pcast(array, tuple(sorted(union - own, key=str)), to="varying")
        if union - own
        else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def inner_jaxprs(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def called_jaxpr(equation: core.JaxprEqn) -> tuple[core.Jaxpr, Sequence[Any]] | None:
    """The body and its constants, if evaluating the equation is just evaluating that."""
    if equation.primitive.name not in _CALLS:
        return None
    body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def can_transpose_checkpoints() -> bool:
    """JAX's experimental `checkpoint` cannot stand in a JVP rule."""
    return not jax.config.values.get("jax_remat3")


def calls_only_jit(jaxpr: core.Jaxpr) -> bool:
    """Whether pasting in its calls loses no custom rule and no checkpoint."""
    return all(
        equation.primitive.name == "jit" and calls_only_jit(inner)
        for equation in jaxpr.eqns
        for inner in inner_jaxprs(equation)
    )


def bind_again(equation: core.JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive: Any = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def inlined_jaxpr(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """The body of a call that JAX pastes into its caller after lowering it, as for `swapaxes`."""
    pasted = getattr(equation.params.get("inline"), "name", None) == "JAX_LATE"
    return next(inner_jaxprs(equation)) if pasted else None


def without_dead_code(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Also says which inputs are left."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def set_dce_rule(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """JAX 0.12 passes one more argument before the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def jit_of_primitive(bind: Callable[..., T], primitive: core.Primitive) -> Callable[..., T]:
    """For an eager call. `debug_nans` would run a plain `jit` again eagerly, and so without end."""

    def run(*operands: Any) -> T:
        return bind(*operands)

    run.__name__ = run.__qualname__ = primitive.name
    vars(run)["_apply_primitive"] = True
    return jax.jit(run)


def set_jet_rule(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    jet.jet_rules[primitive] = rule


def taylor_series(
    fn: Callable[..., Any], primals: Sequence[Any], series: Sequence[Any]
) -> tuple[Any, Any]:
    """`jet` as its rules see it: on coefficients, not derivatives."""
    results, coefficients = jet.jet(fn, primals, series, factorial_scaled=False)
    return results, coefficients


def leaves_axes_automatic(equation: core.JaxprEqn) -> bool | None:
    """For a `shard_map`, whether XLA still partitions its body. None for other equations."""
    if equation.primitive.name != "shard_map":
        return None
    mesh, params = equation.params["mesh"], equation.params
    manual = {*mesh.manual_axes, *params.get("newly_manual_axes", params.get("manual_axes", ()))}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)
