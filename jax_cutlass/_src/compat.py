"""All that leans on parts of JAX that are undocumented or that differ between its versions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir, partial_eval
from jax.sharding import PartitionSpec

# For `jax.jit`. From JAX 0.11 on, True leaves the call in the jaxpr.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA's partitioner will split the operation that is being lowered."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return any(size > 1 for name, size in sizes.items() if name not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def producing_view(value: Any) -> tuple[Any, list[int] | None] | None:
    """If a transpose or a reshape makes this MLIR value: its operand, and a transpose's order."""
    operation = getattr(value.owner, "operation", None)
    if operation is None or operation.name not in ("stablehlo.transpose", "stablehlo.reshape"):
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


def result_aval(operand: Any, shape: tuple[int, ...], dtype: Any, weak_type: bool) -> Any:
    """Unsharded, and like `operand` in its mesh, its memory and its varying axes."""
    sharding = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=weak_type, sharding=sharding)


def has_sharded_type(aval: Any) -> bool:
    """Whether its type says how it is sharded, or that a sum over devices is done or pending."""
    manual = aval.manual_axis_type
    return bool(aval.sharding.mesh.explicit_axes or manual.reduced or manual.unreduced)


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """Casts arrays to the union of their varying axes. The cast's transpose sums a gradient."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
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


def leaves_axes_automatic(equation: core.JaxprEqn) -> bool | None:
    """For a `shard_map`, whether XLA still partitions its body. None for other equations."""
    if equation.primitive.name != "shard_map":
        return None
    mesh, params = equation.params["mesh"], equation.params
    manual = {*mesh.manual_axes, *params.get("newly_manual_axes", params.get("manual_axes", ()))}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)
