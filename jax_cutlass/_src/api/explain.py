"""`explain`: what each product in a function would run, and why."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_cutlass._src import compat
from jax_cutlass._src.api.survey import Dealt, Survey
from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.lowering.backend import default_platform
from jax_cutlass._src.lowering.epilogue import Epilogue, weight_count
from jax_cutlass._src.lowering.expression import DERIVATIVE
from jax_cutlass._src.lowering.handoff import read_mark
from jax_cutlass._src.lowering.one_device import local_p
from jax_cutlass._src.lowering.routing import EMPTY, XlaRoute, route
from jax_cutlass._src.lowering.setting import Setting
from jax_cutlass._src.lowering.stored import Stored
from jax_cutlass._src.model.plan import HopperPlan, Plan, TinyPlan, turned_stages
from jax_cutlass._src.primitives.fused import fused_p
from jax_cutlass._src.primitives.plain import product_p
from jax_cutlass._src.sharding.moves import parts

# These lower to a reshape, or to nothing.
_VIEWS = (
    "copy",
    "name",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "stop_gradient",
)


class Report:
    """What `explain` found. `str(report)` has one line for each product."""

    def __init__(self, lines: tuple[str, ...]) -> None:
        self._lines = lines

    def __repr__(self) -> str:
        return "\n".join(self._lines) or "no products"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what each product in `jax.jit(fn)(*args, **kwargs)` would run, backward ones included.

    It traces `fn` and runs nothing. On an automatic mesh, it has XLA partition the program.
    `jax.ShapeDtypeStruct`s may stand for arrays. Other arguments are passed as they are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "ndim")}

    def of_arrays(traced: dict[int, Any]) -> Any:
        all_args, all_kwargs = jax.tree.unflatten(
            tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return fn(*all_args, **all_kwargs)

    traced = jax.jit(of_arrays).trace(arrays)
    closed = traced.jaxpr
    jaxpr, used = compat.without_dead_code(closed.jaxpr)
    inputs = (*itertools.compress(arrays.values(), used), *closed.consts)
    placed = [getattr(array, "sharding", None) for array in inputs]
    mesh = jax.sharding.get_abstract_mesh()
    partitioned = mesh.size > 1 or any(map(_spans_devices, placed)) or _names_devices(jaxpr)
    setting = Setting(default_platform(), partitioned)
    survey = functools.cache(lambda: Survey(traced, setting.platform))
    return Report(tuple(_lines(jaxpr, _Scope(setting, survey))))


def _spans_devices(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_spans_devices, value))
    if isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return value.size > 1
    return isinstance(value, jax.sharding.Sharding) and value.num_devices > 1


def _names_devices(jaxpr: Jaxpr) -> bool:
    return any(
        _spans_devices(tuple(equation.params.values()))
        or any(map(_names_devices, compat.inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


@dataclass(frozen=True)
class _Scope:
    setting: Setting
    survey: Callable[[], Survey]
    names: str = ""
    given: Sequence[Stored] = ()  # A call's arguments, as they really lie.


def _stored_orders(jaxpr: Jaxpr, given: Sequence[Stored] = ()) -> Callable[[Any], Stored]:
    """Follows transposes as `stored_value` will. That sees out of some calls, but into none."""
    known = dict(zip(jaxpr.invars, given, strict=False))

    def stored(var: Any) -> Stored:
        return (known.get(var) if isinstance(var, Var) else None) or Stored.plain(_shape(var))

    for equation in jaxpr.eqns:
        sources, results = list(map(stored, equation.invars)), equation.outvars
        if equation.primitive is lax.transpose_p:
            known[results[0]] = sources[0].transposed(equation.params["permutation"])
        elif equation.primitive.name in _VIEWS:
            known[results[0]] = sources[0].reshaped(_shape(results[0]))
        elif inner := compat.inlined_jaxpr(equation):
            inside = _stored_orders(inner, sources)
            known.update(zip(results, map(inside, inner.outvars), strict=True))
    return stored


def _lines(jaxpr: Jaxpr, outer: _Scope) -> Iterator[str]:
    seen, real = _stored_orders(jaxpr), _stored_orders(jaxpr, outer.given)
    for equation in jaxpr.eqns:
        scope = replace(outer, names=f"{outer.names}/{equation.source_info.name_stack}", given=())
        if equation.primitive.name in ("dot_general", "ragged_dot_general"):
            handoff = read_mark(scope.names)
            reason = handoff.value if handoff else "it does not go through jax_cutlass"
            yield f"{_heading(equation, scope)}: XLA, because {reason}"
        elif equation.params.get("name") == DERIVATIVE and "transpose(" in scope.names:
            yield "backward semiring product: XLA, because kernels have no such derivative"
        elif equation.primitive in (product_p, fused_p):
            yield f"{_heading(equation, scope)}: {_outcome(equation, scope, seen, real)}"
        if (automatic := compat.leaves_axes_automatic(equation)) is not None:
            scope = replace(
                scope, setting=Setting(scope.setting.platform, automatic, in_shard_map=True)
            )
        if equation.primitive.name == "jit":
            scope = replace(scope, given=list(map(real, equation.invars)))
        for inner in compat.inner_jaxprs(equation):
            yield from _lines(inner, scope)


def _outcome(
    equation: JaxprEqn, scope: _Scope, seen: Callable[[Any], Stored], real: Callable[[Any], Stored]
) -> str:
    product, operands = equation.params["product"], equation.invars
    avals: list[Any] = [var.aval for var in operands]
    orders = list(map(seen, operands))
    epilogue = equation.params.get("epilogue")
    chosen = route(product, epilogue, avals, orders, scope.setting)
    if isinstance(chosen, XlaRoute):
        raises = product.kernel_required and chosen is not EMPTY
        return f"{'an error' if raises else 'XLA'}, because {chosen.reason}"
    mark = read_mark(scope.names)
    obstacle = mark.value if mark else epilogue and epilogue.obstacle
    rest = f"; XLA finishes the epilogue, which uses {obstacle}" if obstacle else ""
    if scope.setting.partitioned and not scope.survey().is_on_one_device:
        shares = dict.fromkeys(
            _share(dealt, bool(epilogue), scope) for dealt in scope.survey().of(equation)
        )
        unknown = f"kernels for each device's share, unknown here ({scope.survey().failure})"
        return ("; or ".join(shares) or unknown) + rest
    if product.ragged and product.ragged.mapped:
        rest = ", for each member of the batch in turn" + rest
    copied = [
        name
        for name, var, copies in zip(("lhs", "rhs", "rhs"), operands, chosen.copies, strict=False)
        if copies or (seen(var).is_plain and not real(var).is_plain)
    ]
    names = " and ".join(dict.fromkeys([*copied, *chosen.arrangement.copied]))
    moves = [f"copies {names}"] * bool(names) + ["dequantises rhs first"] * product.expands(
        avals[0].dtype
    )
    if turned_stages(chosen.arrangement.problem, chosen.plan):
        moves.append(f"transposes {'lhs' if chosen.arrangement.problem.swapped else 'rhs'}")
    if chosen.arrangement.problem.three_pass and isinstance(chosen.plan, HopperPlan):
        left = chosen.plan.kernel.exchanged != chosen.arrangement.problem.swapped
        moves.append(f"splits {'lhs' if left else 'rhs'} into two parts")
    for name, how in zip(("lhs", "rhs"), chosen.repackings, strict=True):
        if how:
            moves.append(f"{'transposes' if how.inner > 1 else 'pads'} {name}")
    return ", ".join([_describe(chosen.plan), *_fusion(epilogue), *(moves or ["no copies"])]) + rest


def _share(dealt: Dealt, fused: bool, outer: _Scope) -> str:
    placement, jaxpr = dealt
    scope = _Scope(Setting(outer.setting.platform, partitioned=False), outer.survey)
    (local,) = (equation for equation in jaxpr.eqns if equation.primitive is local_p)
    stored = _stored_orders(jaxpr)
    text = f"on each device {_heading(local, scope)}, {_outcome(local, scope, stored, stored)}"
    if (devices := parts(placement.mesh, placement.summed)) > 1:
        text += f", then a sum over {devices} devices" + ", then the epilogue in XLA" * fused
    return text


def _fusion(epilogue: Epilogue | None) -> Iterator[str]:
    if epilogue:
        function = epilogue.partition.function
        operations = dict.fromkeys(function.operations())
        yield f"fuses {' '.join(operations) or 'nothing'}"
        if len(function.results) > 1:
            yield f"writes {len(function.results)} arrays"
        graph = epilogue.graph
        for value in epilogue.partition.arrays:
            if value in graph.producers and graph.avals[value].size == graph.avals[0].size > 1:
                yield f"reads a full array that XLA makes by {graph.producers[value].name}"


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _heading(equation: JaxprEqn, scope: _Scope) -> str:
    def named(dtype: str, shape: Sequence[int]) -> str:
        return f"{dtype.replace('float', 'f')}[{','.join(map(str, shape))}]"

    def short(var: Any) -> str:
        return named(var.aval.dtype.name, var.aval.shape)

    direction = "backward " if "transpose(" in scope.names else ""
    epilogue = equation.params.get("epilogue")
    lhs, *weights = map(short, equation.invars[: 1 + weight_count(epilogue)])
    product = equation.params.get("product")
    if product and product.quantization:
        shape = product.quantization.shape(_shape(equation.invars[1]))
        weights = [f"packed {named(product.quantization.packing.codes, shape)}"] * len(weights)
    rhs = f"({', '.join(weights)})" if len(weights) > 1 else weights[0]
    ragged = "ragged " * bool(product.ragged if product else "ragged" in equation.primitive.name)
    semiring = f"{product.semiring.reduce} semiring " if product and product.semiring else ""
    return f"{direction}{ragged}{semiring}{lhs} x {rhs} -> {short(equation.outvars[0])}"


def _describe(plan: Plan) -> str:
    name = kernel_source(plan.kernel).name
    if isinstance(plan, TinyPlan):
        return f"kernel {name}, matrices per block {plan.block_matrices}"
    if isinstance(plan, HopperPlan):
        size = plan.kernel.tile
        return (
            f"kernel {name}, tile {size.rows}x{size.columns}x{plan.kernel.depth}, "
            f"stages {plan.kernel.stages}, cluster {size.cluster}, splits {plan.splits}"
        )
    tile = plan.kernel.tile
    return (
        f"kernel {name}, tile {tile.rows}x{tile.columns}x{tile.depth}, "
        f"stages {plan.kernel.stages}, slices {tile.slices}, splits {plan.splits}"
    )
