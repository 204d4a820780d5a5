"""All that leans on parts of JAX that are undocumented or that differ between its versions."""

import contextlib
import dataclasses
import functools
import math
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jax._src import checkify, compute_on, pjit
from jax._src.core import unsafe_am_i_under_a_jit
from jax._src.export import _export
from jax._src.interpreters.mlir import _lowerings, custom_call
from jax.experimental import jet
from jax.extend import core, source_info_util
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# For `jax.jit`. From JAX 0.11 on, True leaves the call in the jaxpr.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

T = TypeVar("T")

NO_MESH = AbstractMesh((), ())

_HOST = "device_host"
_LAYOUT_CONSTRAINT = "LayoutConstraint"
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def copy_of(fn: Any) -> Callable[..., jax.Array]:
    """Returns a copy of one of JAX's functions, which stays as it is if its code is replaced."""
    copy = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Returns whether XLA's partitioner will split the operation that is being lowered."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return any(size > 1 for name, size in sizes.items() if name not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def is_in_shard_map(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def runs_on_host(context: Any, avals: Sequence[Any]) -> bool:
    """Returns whether an equation with that context and these operands is computed by the CPU."""
    in_host_memory = any(aval.memory_space == jax.memory.Space.Host for aval in avals)
    return in_host_memory or getattr(context, "compute_type", None) == _HOST


def is_host_call(equation: core.JaxprEqn) -> bool:
    """Returns whether the CPU computes the jaxprs inside the equation."""
    kinds = (equation.params.get("compute_type"), getattr(equation.ctx, "compute_type", None))
    return _HOST in kinds


def is_lowering_for_host(ctx: mlir.LoweringRuleContext) -> bool:
    in_host_call = _HOST in ctx.module_context.cached_primitive_lowerings
    return in_host_call or runs_on_host(ctx.jaxpr_eqn_ctx, ctx.avals_in)


def _lower_compute_on(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    """Lowers as JAX does, but lets a host computation's body tell where it runs.

    The body gets caches of its own, so it shares no lowered function with code for the GPU.
    """
    if params["compute_type"] == _HOST:
        caches = {"cached_primitive_lowerings": {_HOST: True}, "lowering_cache": {}}
        inner = ctx.replace(module_context=ctx.module_context.replace(**caches))
        results = compute_on._compute_on_lowering(inner, *values, **params)
        ctx.set_tokens_out(inner.tokens_out)
        return results
    return compute_on._compute_on_lowering(ctx, *values, **params)


mlir.register_lowering(compute_on.compute_on_p, _lower_compute_on)


JIT = pjit.jit_p
lower_jit: Callable[..., Any] = pjit._pjit_lowering


def lowering_rule(primitive: core.Primitive) -> Callable[..., Any]:
    """Returns JAX's own rule for all platforms."""
    return _lowerings[primitive].rule


def row_major(ctx: mlir.LoweringRuleContext, value: Any) -> Any:
    """Returns an MLIR value of a static shape with a layout constraint."""
    if is_exporting(ctx):  # A program that has our kernels is not guaranteed to be stable anyway.
        _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(_LAYOUT_CONSTRAINT)
    layouts = [tuple(reversed(range(value.type.rank)))]
    options: Any = {"operand_layouts": layouts, "result_layouts": layouts, "api_version": 1}
    return custom_call(
        _LAYOUT_CONSTRAINT, result_types=[value.type], operands=[value], **options
    ).result


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


class _Unpickled(list[Any]):
    """An executable keeps its partitioning rules alive, but a serialised one needs none."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()


def with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Returns a context with the list of devices that `custom_partitioning` insists on."""
    context: Any = ctx.module_context.axis_context
    count = context.mesh.size if hasattr(context, "mesh") else context.num_devices
    named = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    ctx.module_context.add_keepalive(callbacks := _Unpickled())
    module = ctx.module_context.replace(axis_context=named, keepalives=callbacks)
    return dataclasses.replace(ctx, module_context=module)


def module_notes(ctx: mlir.LoweringRuleContext, topic: Hashable) -> dict[Any, Any]:
    """Returns a dictionary that lasts while one program is lowered."""
    notes: dict[Any, Any] = ctx.module_context.cached_primitive_lowerings
    return cast(dict[Any, Any], notes.setdefault((__name__, topic), {}))


def block_notes(ctx: mlir.LoweringRuleContext) -> dict[Any, Any]:
    """Returns a dictionary that lasts while one block, such as a branch, is lowered."""
    return module_notes(ctx, mlir.ir.InsertionPoint.current.block)


def misread_axes(ctx: mlir.LoweringRuleContext) -> Callable[[], set[str]]:
    """Returns a query for the automatic axes that the program also calls unreduced.

    The result of `auto_axes` may do that. Before JAX 0.12.2, XLA then takes a finished sum for a
    pending one, and adds it once for each device. Ask only once the whole program is lowered.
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
    """Returns the first device that holds each tile of a partitioning rule's array."""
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


def is_staging() -> bool:
    """Returns whether primitives go into a jaxpr, as under `jit`, and do not run at once."""
    return unsafe_am_i_under_a_jit()


def producer(value: Any) -> tuple[str, Sequence[Any], dict[str, Any]] | None:
    """Returns the primitive's name, operands and parameters, if the jaxpr being traced has them."""
    equation = value.parent if isinstance(value, partial_eval.DynamicJaxprTracer) else None
    return (equation.primitive.name, equation.in_tracers, equation.params) if equation else None


def is_transpose(value: Any) -> bool:
    """Returns whether the jaxpr that is being traced transposes an array to make the value."""
    while isinstance(value, jax.core.Tracer) and hasattr(value, "primal"):
        value = value.primal
    made = producer(value)
    return made is not None and made[0] == "transpose"


def result_aval(
    operand: Any,
    shape: tuple[int, ...],
    dtype: Any,
    weak_type: bool,
    sharding: NamedSharding | None,
) -> Any:
    """Returns a type with the memory, the varying axes and by default the mesh of `operand`."""
    sharding = sharding or operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=weak_type, sharding=sharding)


def scalar_aval(aval: Any) -> Any:
    """Returns the type of one element."""
    return result_aval(aval, (), aval.dtype, aval.weak_type, None)


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """Returns the sharding in a type, or None if its mesh has no explicit axes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def with_automatic_axes(fn: Callable[..., T], out_sharding: Any) -> Callable[..., T]:
    """Returns `fn` for an explicit mesh whose types it cannot work out, given its results'."""
    shardings = jax.tree.leaves(out_sharding)
    if not shardings:
        return fn
    axes = shardings[0].mesh.explicit_axes
    wrapped: Callable[..., T] = jax.sharding.auto_axes(fn, axes=axes, out_sharding=out_sharding)
    return wrapped


def sharded_like_first(fn: Callable[..., T]) -> Callable[..., T]:
    """Returns `fn`, whose results on an explicit mesh are sharded like its first argument."""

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
    """Returns the explicit mesh axes along which a batching rule's mapped axis is sharded."""
    pairs = zip(map(jax.typeof, operands), axes, strict=True)
    entries = (aval.sharding.spec[axis] for aval, axis in pairs if axis is not None)
    return next(filter(None, entries), None)


def is_reduced_or_unreduced(aval: Any) -> bool:
    """Returns whether its type says that a sum over devices is done or pending."""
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


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields the jaxpr's equations, each followed by those of the jaxprs inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def called_jaxpr(name: str, params: Mapping[str, Any]) -> tuple[core.Jaxpr, Sequence[Any]] | None:
    """Returns the body and its constants, if evaluating that primitive is just evaluating them."""
    if name not in _CALLS:
        return None
    body = params.get("call_jaxpr") or params["jaxpr"]
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def is_plain_jit(equation: core.JaxprEqn) -> bool:
    """Returns whether it is a call that says nothing about shardings, layouts or devices."""
    params = equation.params
    if equation.primitive.name != "jit" or is_host_call(equation):
        return False
    shardings = (*params["in_shardings"], *params["out_shardings"])
    given = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not (given or any((*params["in_layouts"], *params["out_layouts"])))


def can_inline_when_lowering(equation: core.JaxprEqn, *, drops_barrier: bool = False) -> bool:
    """Returns whether the call may be inlined once JAX has no more transformations to apply.

    The backward pass of a `checkpoint` has a barrier against merging its work with the forward's.
    """
    name, params = equation.primitive.name, equation.params
    called = called_jaxpr(name, params)
    if called is None or called[0].constvars or equation.effects or is_annotated(equation):
        return False
    is_barrier = name == "remat2" and params["differentiated"] and params["prevent_cse"]
    return is_plain_jit(equation) if name == "jit" else drops_barrier or not is_barrier


def stacked(equation: core.JaxprEqn) -> int:
    """Returns how many of its body's outputs a scan stacks, or 0 for any other equation."""
    if equation.primitive.name != "scan":
        return 0
    pairs = zip(equation.outvars, next(inner_jaxprs(equation)).outvars, strict=True)
    return sum(
        len(getattr(x.aval, "shape", ())) > len(getattr(y.aval, "shape", ())) for x, y in pairs
    )


def is_annotated(equation: core.JaxprEqn) -> bool:
    """Returns whether the user has told XLA where or how to run it."""
    return bool(getattr(equation.ctx, "compute_type", None) or equation.ctx.xla_metadata)


def with_jaxprs(params: Mapping[str, Any], change: Callable[[core.Jaxpr], core.Jaxpr]) -> Any:
    """Returns an equation's parameters with each jaxpr changed, or themselves if none changes."""

    def changed(param: Any) -> Any:
        if isinstance(param, tuple):
            parts = tuple(map(changed, param))
            is_same = all(map(operator.is_, parts, param))
            return param if is_same else getattr(param, "_make", tuple)(parts)
        if isinstance(param, core.Jaxpr):
            return change(param)
        if (
            isinstance(param, core.ClosedJaxpr)
            and (inner := change(param.jaxpr)) is not param.jaxpr
        ):
            return param.replace(jaxpr=inner)
        return param

    new = {name: changed(param) for name, param in params.items()}
    return params if all(new[name] is param for name, param in params.items()) else new


def bind_again(equation: core.JaxprEqn, name_stack: Any, inputs: Sequence[Any]) -> list[Any]:
    """Returns the equation's results for these inputs. It keeps its source line and its names."""
    with context_of(equation, name_stack):
        return bind_here(equation, inputs)


@contextlib.contextmanager
def context_of(equation: core.JaxprEqn, name_stack: Any) -> Iterator[None]:
    """Gives all that is traced in it the equation's source line and settings, and these names."""
    traceback, names = equation.source_info.traceback, source_info_util.current_name_stack()
    with (
        source_info_util.user_context(traceback, name_stack=names + name_stack),
        equation.ctx.manager,
    ):
        yield


def bind_here(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Returns the equation's results for these inputs, in the current context."""
    primitive: Any = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def checkpoint_like(equation: core.JaxprEqn, fn: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Returns `fn(*inputs)` in a checkpoint like the equation's, which may be a backward pass."""
    params = equation.params
    prevents = bool(np.any(params["prevent_cse"]))
    call = jax.checkpoint(lambda *xs: fn(*xs), prevent_cse=prevents, policy=params["policy"])  # noqa: PLW0108
    traced, shapes = jax.make_jaxpr(call, return_shape=True)(*inputs)
    flag = {"differentiated": params["differentiated"]}
    equations = [
        x.replace(params=x.params | flag) if x.primitive is equation.primitive else x
        for x in traced.jaxpr.eqns
    ]
    jaxpr = traced.jaxpr.replace(eqns=equations)
    results = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def shard_map_like(equation: core.JaxprEqn, fn: Callable[..., Any], in_specs: Any) -> Any:
    """Returns `fn` in a `shard_map` like the equation's, but with these specs for its arguments."""
    params = equation.params
    axes = params.get("newly_manual_axes", params.get("manual_axes"))
    options = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
    return jax.shard_map(fn, in_specs=in_specs, out_specs=list(params["out_specs"]), **options)


def can_transpose_checkpoints() -> bool:
    """Returns False under JAX's experimental `checkpoint`, which cannot stand in a JVP rule."""
    return not jax.config.values.get("jax_remat3")


def without_dead_code(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Returns the live part of the jaxpr, and which of the inputs it keeps."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def set_dce_rule(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """Registers the rule. JAX 0.12 passes one more argument before the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *others: rule(used, others[-1])


def jit_of_primitive(bind: Callable[..., T], primitive: core.Primitive) -> Callable[..., T]:
    """Returns `bind` under `jit`, with its first argument static, for a primitive's eager calls.

    `debug_nans` would run a plain `jit` again eagerly, and so without end.
    """

    def run(static: Any, *operands: Any) -> T:
        return bind(static, *operands)

    run.__name__ = run.__qualname__ = primitive.name
    vars(run)["_apply_primitive"] = True
    return jax.jit(run, static_argnums=0)


def set_checkify_rule(primitive: core.Primitive, unfused: Callable[..., Any]) -> None:
    """Has automatic checks look into the primitive, and test its results as a `dot_general`'s.

    `unfused` takes its parameters, and returns a function of its operands that stands for it, or
    None. JAX 0.12 passes rules one more argument before the error.
    """

    def rule(*args: Any, **params: Any) -> tuple[Any, Any]:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
        context, (error, enabled, *operands) = args[:at], args[at:]
        if enabled & checkify.automatic_checks and (fn := unfused(**params)):
            jaxpr = jax.make_jaxpr(fn)(*operands)
            return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)
        results, check_nans = primitive.bind(*operands, **params), cast(Any, checkify.check_nans)
        return check_nans(lax.dot_general_p, *context, error, enabled, results[0]), results

    checkify.error_checks[primitive] = rule


def set_jet_rule(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    jet.jet_rules[primitive] = rule


def taylor_series(
    fn: Callable[..., Any], primals: Sequence[Any], series: Sequence[Any]
) -> tuple[Any, Any]:
    """Returns what `jet` does, but for Taylor coefficients, as its rules see them."""
    results, coefficients = jet.jet(fn, primals, series, factorial_scaled=False)
    return results, coefficients


def leaves_axes_automatic(equation: core.JaxprEqn) -> bool | None:
    """Returns whether XLA still partitions a `shard_map`'s body, or None for other equations."""
    if equation.primitive.name != "shard_map":
        return None
    mesh, params = equation.params["mesh"], equation.params
    manual = {*mesh.manual_axes, *params.get("newly_manual_axes", params.get("manual_axes", ()))}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)
