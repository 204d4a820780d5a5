"""`explain`: what each product in a function would run, and why."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.api.accelerate import is_array
from jax_cutlass._src.api.report import Report, Row
from jax_cutlass._src.api.survey import Placed, Survey
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.views import why_copied
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.kernels import layout
from jax_cutlass._src.kernels.buffers import Argument, Workspace
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.lowering.fallback import read_mark
from jax_cutlass._src.lowering.one_device import local_p
from jax_cutlass._src.lowering.routing import EMPTY, Setting, route, with_arguments
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.primitives.semiring.derivative import derivative_p
from jax_cutlass._src.program.packed.values import EXPANDED
from jax_cutlass._src.program.products import PRODUCTS, flops
from jax_cutlass._src.program.rewrite import Rewriter, options_of
from jax_cutlass._src.program.sources import layer_path, source_line, traceback_of
from jax_cutlass._src.reference.ragged import FOR_NAN
from jax_cutlass._src.reference.semiring import DERIVATIVE
from jax_cutlass._src.runtime.backend import default_platform
from jax_cutlass._src.sharding.moves import parts
from jax_cutlass._src.trees import filled


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what each product in `jax.jit(fn)(*args, **kwargs)` would run, backward ones included.

    It traces `fn` and runs nothing. On an automatic mesh, it has XLA partition the program.
    `jax.ShapeDtypeStruct`s may stand for arrays. Other arguments are passed as they are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}

    def of_arrays(traced: dict[int, Any]) -> Any:
        all_args, all_kwargs = jax.tree.unflatten(
            tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [x for x in jax.tree.leaves(fn(*all_args, **all_kwargs)) if is_array(x)]

    traced = jax.jit(of_arrays).trace(arrays)
    closed = traced.jaxpr
    jaxpr, used = compat.without_dead_code(closed.jaxpr)
    inputs = (*itertools.compress(arrays.values(), used), *closed.consts)
    placed = [getattr(array, "sharding", None) for array in inputs]
    mesh = jax.sharding.get_abstract_mesh()
    partitioned = mesh.size > 1 or any(map(_spans_devices, placed)) or _names_devices(jaxpr)
    setting = Setting(default_platform(), partitioned)
    survey = functools.cache(lambda: Survey(traced, setting.platform))
    return Report(_rows(jaxpr, _Scope(setting, survey)))


def _spans_devices(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_spans_devices, value))
    if isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return value.size > 1
    return isinstance(value, jax.sharding.Sharding) and value.num_devices > 1


def _names_devices(jaxpr: Jaxpr) -> bool:
    return any(_spans_devices(tuple(x.params.values())) for x in compat.all_equations(jaxpr))


@dataclass(frozen=True)
class _Scope:
    setting: Setting
    survey: Callable[[], Survey]
    names: str = ""
    runs: int | None = 1  # It is None in a loop whose length is not known.
    is_accelerated: bool = False
    source: str | None = None  # This is the user's line that makes the call around it.

    @property
    def direction(self) -> str:
        return "backward " if "transpose(" in self.names else ""


def _inlines(equation: JaxprEqn) -> bool:
    is_plain = compat.is_plain_jit(equation) and not options_of(equation.params)
    return is_plain and equation.params["name"] != DERIVATIVE


def _rows(jaxpr: Jaxpr, outer: _Scope) -> Iterator[Row]:
    graph = Graph(jaxpr, inlines=_inlines)
    return _rows_of(graph.steps, graph, outer)


def _rows_of(steps: Sequence[Step], graph: Graph, outer: _Scope) -> Iterator[Row]:
    for step in steps:
        equation, scope = (
            step.equation,
            replace(outer, names=f"{outer.names}/{step.scope.name_stack}"),
        )
        if FOR_NAN in scope.names:
            continue
        avals = [graph.avals[value] for value in step.inputs]
        if equation.primitive is gemm_p:
            on_host = scope.setting.on_host or compat.runs_on_host(equation.ctx, avals)
            yield _our_row(
                step, graph, replace(scope, setting=replace(scope.setting, on_host=on_host))
            )
        elif step.name in PRODUCTS:
            lhs, rhs, out = map(_short, (*avals[:2], graph.avals[step.outputs[0]]))
            product = f"{'ragged ' * ('ragged' in step.name)}{lhs} x {rhs} -> {out}"
            reason = read_mark(scope.names) or "it does not go through jax_cutlass"
            yield _row(
                step, scope, product, flops(step, graph), f"XLA, because {reason}", reason=reason
            )
        elif step.name == "name" and step.params["name"].startswith(EXPANDED):
            reason = step.params["name"].removeprefix(EXPANDED)
            outcome = f"expanded in memory, because {reason}"
            yield _row(step, scope, f"dequantise {_short(avals[0])}", 0, outcome, reason=reason)
        elif equation.primitive is derivative_p:
            derivative = step.params["derivative"]
            if why := derivative.why_not_kernels(scope.setting):
                yield _row(step, scope, "semiring product", 0, f"XLA, because {why}", reason=why)
            else:
                yield from _rows(derivative.products.jaxpr, scope)
        elif step.params.get("name") == DERIVATIVE and scope.direction:
            reason = "kernels have no such derivative"
            yield _row(step, scope, "semiring product", 0, f"XLA, because {reason}", reason=reason)
        scope = replace(scope, setting=scope.setting.inside(equation), runs=_runs(step, scope.runs))
        if options := options_of(step.params):
            rewriter = Rewriter(options, scope.setting, explains=True)
            body = rewriter(next(compat.inner_jaxprs(equation)))
            scope = replace(scope, source=source_line(traceback_of(step)) or scope.source)
            yield from _rows(
                body, replace(scope, is_accelerated=not options.is_epilogue or scope.is_accelerated)
            )
        elif step.body is not None:
            yield from _rows_of(step.body, graph, replace(scope, names=outer.names))
        else:
            for inner in compat.inner_jaxprs(equation):
                yield from _rows(inner, scope)


def _runs(step: Step, outer: int | None) -> int | None:
    """Returns how often the jaxprs inside a step run. Each branch of a `cond` counts as taken."""
    length = step.params["length"] if step.name == "scan" else None if step.name == "while" else 1
    return outer * length if isinstance(outer, int) and isinstance(length, int) else None


def _row(step: Step, scope: _Scope, product: str, work: Any, outcome: str, **more: Any) -> Row:
    return Row(
        product=scope.direction + product,
        source=source_line(traceback_of(step)) or scope.source,
        layer=layer_path(scope.names),
        runs=scope.runs,
        flops=work if isinstance(work, int) else 0,
        outcome=outcome,
        is_accelerated=scope.is_accelerated,
        **more,
    )


def _our_row(step: Step, graph: Graph, scope: _Scope) -> Row:
    values = filled(step.params["gemm"], step.inputs).without_definitions()
    gemm = jax.tree.map(graph.avals.__getitem__, values)
    weights = [f"packed {_short(x)}" if x.quantization else _short(x) for x in gemm.rhs]
    rhs = f"({', '.join(weights)})" if len(weights) > 1 else weights[0]
    kind = (
        "ragged " if gemm.groups else f"{gemm.semiring.reduce} semiring " if gemm.semiring else ""
    )
    is_stored = gemm.epilogue is None or gemm.epilogue.function.results
    result = graph.avals[step.outputs[0]] if is_stored else gemm
    product = f"{kind}{_short(gemm.lhs)} x {rhs} -> {_short(result)}"
    terms = gemm.size([x for x in gemm.sizes if not (gemm.groups and x == gemm.groups.groups)])
    if gemm.epilogue and gemm.epilogue.rerun and gemm.epilogue.rerun.previous is not None:
        return _row(step, scope, product, 0, "kernel that runs again only if a value is extreme")
    row = functools.partial(_row, step, scope, product, 2 * len(weights) * terms)

    plan = route(gemm, scope.setting)
    if isinstance(plan, str):
        raises = gemm.kernel_required and plan != EMPTY
        expands = "; dequantises rhs first" if gemm.quantization and not raises else ""
        return row(f"{'an error' if raises else 'XLA'}, because {plan}{expands}", reason=plan)
    function = plan.problem.visitor.function
    operations = (*function.operations(), *(f"reduce_{x.kind}" for x in gemm.reductions))
    operations = ("rev", *operations) if plan.problem.visitor.flip else operations
    fused = tuple(dict.fromkeys(operations)) if gemm.epilogue else ()
    remarks = gemm.remarks if step.equation.primitive is gemm_p else ()
    if scope.setting.partitioned and not scope.survey().is_on_one_device:
        placed = scope.survey().of(step.equation, gemm)
        shards = dict(_shard(x, bool(gemm.epilogue), scope) for x in placed)
        unknown = f"kernels for each device's shard, unknown here ({scope.survey().failure})"
        outcome = "; ".join(["; or ".join(shards) or unknown, *remarks])
        return row(outcome, kernel=next(iter(shards.values()), None), fused=fused)
    facts = [f"kernel {plan.name}" if scope.is_accelerated else plan.describe()]
    facts += ["gathers its rows"] if plan.problem.row_index.table_rows else []
    if gemm.epilogue:
        facts.append(f"fuses {' '.join(fused) or 'nothing'}")
        facts += [f"writes {len(function.results)} arrays"] if len(function.results) > 1 else []
        facts += [] if is_stored else ["never stores the product"]
    facts += dict.fromkeys(_copies(gemm, plan, graph, jax.tree.leaves(values))) or ["no copies"]
    facts += ["for each member of the batch in turn"] if gemm.groups and gemm.groups.mapped else []
    return row("; ".join([", ".join(facts), *remarks]), kernel=plan.name, fused=fused)


def _copies(gemm: Gemm, plan: Plan, graph: Graph, values: Sequence[int]) -> Iterator[str]:
    """Yields each pass over memory that the product takes before or after its main kernel."""
    names = [argument.name for argument in jax.tree.leaves(with_arguments(gemm))]
    for name, value in zip(names, values, strict=False):
        if graph.avals[value].ndim > 1 and (cause := why_copied(graph, value)):
            yield f"copies {name} for {cause}"
    if gemm.dequantizes_first:
        yield "dequantises rhs first"
    for buffer in sorted(plan.buffers(), key=lambda x: getattr(x, "index", len(values))):
        if isinstance(buffer, Workspace) and buffer.remark:
            yield buffer.remark
        elif isinstance(buffer, Argument) and buffer.repacking:
            transposes = buffer.repacking.inner > 1 or buffer.order
            yield f"{'transposes' if transposes else 'pads'} {buffer.name}"
        elif isinstance(buffer, Argument) and (buffer.order or buffer.is_rewritten):
            yield f"copies {buffer.name}"
    if layout.copies_result(plan.problem):
        yield "copies the result"


def _shard(placed: Placed, is_fused: bool, outer: _Scope) -> tuple[str, str | None]:
    """Returns what each device does, and the name of its kernel."""
    placement, graph = placed.placement, Graph(placed.jaxpr)
    setting = Setting(outer.setting.platform, partitioned=False)
    (local,) = (step for step in graph.steps if step.equation.primitive is local_p)
    row = _our_row(local, graph, replace(outer, setting=setting, names=""))
    text = f"on each device {row.product}, {row.outcome}"
    if (devices := parts(placement.mesh, placement.summed)) > 1:
        text += f", then a sum over {devices} devices"
    text += ", then a move to other devices" if placement.transfer.steps else ""
    if is_fused and (devices > 1 or placement.transfer.steps):
        text += ", then the epilogue in XLA"
    return text, row.kernel


def _short(array: Any) -> str:
    return f"{str(array.dtype).replace('float', 'f')}[{','.join(map(str, array.shape))}]"
