"""`explain`: what each product in a function would run, and why."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_cutlass._src import compat
from jax_cutlass._src.handoff import read_mark
from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.lowering.backend import default_platform
from jax_cutlass._src.lowering.routing import Stored, XlaRoute, route
from jax_cutlass._src.model.plan import Plan, TinyPlan
from jax_cutlass._src.primitive import product_p


class Report:
    """What `explain` found. `str(report)` has one line for each product."""

    def __init__(self, lines: tuple[str, ...]) -> None:
        self._lines = lines

    def __repr__(self) -> str:
        return "\n".join(self._lines) or "no products"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what each product in `jax.jit(fn)(*args, **kwargs)` would run, backward ones included.

    It traces `fn`, and neither compiles nor runs anything. `jax.ShapeDtypeStruct`s may stand for
    arrays. Other arguments are passed as they are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "ndim")}

    def of_arrays(traced: dict[int, Any]) -> Any:
        all_args, all_kwargs = jax.tree.unflatten(
            tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return fn(*all_args, **all_kwargs)

    closed = jax.make_jaxpr(of_arrays)(arrays)
    jaxpr = compat.without_dead_code(closed.jaxpr)
    placed = [getattr(array, "sharding", None) for array in (*arrays.values(), *closed.consts)]
    mesh = jax.sharding.get_abstract_mesh()
    partitioned = mesh.size > 1 or any(map(_spans_devices, placed)) or _names_devices(jaxpr)
    return Report(tuple(_lines(jaxpr, default_platform(), partitioned)))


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


def _stored_orders(jaxpr: Jaxpr, given: Sequence[Stored] = ()) -> Callable[[Any], Stored]:
    """Follows transposes as far as the lowering can: not into a call, and only out of some."""
    known = dict(zip(jaxpr.invars, given, strict=False))

    def stored(var: Any) -> Stored:
        found = known.get(var) if isinstance(var, Var) else None
        return found or Stored(var.aval, tuple(range(var.aval.ndim)))

    for equation in jaxpr.eqns:
        if equation.primitive is lax.transpose_p:
            (result,), (source,) = equation.outvars, map(stored, equation.invars)
            aval: Any = result.aval
            known[result] = Stored(
                aval, tuple(map(equation.params["permutation"].index, source.axes))
            )
        elif inner := compat.inlined_jaxpr(equation):
            inside = _stored_orders(inner, list(map(stored, equation.invars)))
            known.update(zip(equation.outvars, map(inside, inner.outvars), strict=True))
    return stored


def _lines(jaxpr: Jaxpr, platform: str, partitioned: bool, outer_names: str = "") -> Iterator[str]:
    stored = _stored_orders(jaxpr)
    for equation in jaxpr.eqns:
        names = f"{outer_names}/{equation.source_info.name_stack}"
        if equation.primitive is lax.dot_general_p:
            handoff = read_mark(names)
            reason = handoff.value if handoff else "it does not go through jax_cutlass"
            yield f"{_heading(equation, names)}: XLA, because {reason}"
        elif equation.primitive is product_p:
            lhs, rhs = map(stored, equation.invars)
            chosen = route(equation.params["product"], lhs, rhs, platform, partitioned=partitioned)
            if isinstance(chosen, XlaRoute):
                yield f"{_heading(equation, names)}: XLA, because {chosen.reason}"
            else:
                copied = " and ".join(chosen.arrangement.copied)
                copies = f"copies {copied}" if copied else "no copies"
                yield f"{_heading(equation, names)}: {_describe(chosen.plan)}, {copies}"
        for inner in compat.inner_jaxprs(equation):
            automatic = compat.leaves_axes_automatic(equation)
            yield from _lines(
                inner, platform, partitioned if automatic is None else automatic, names
            )


def _heading(equation: JaxprEqn, names: str) -> str:
    def short(var: Any) -> str:
        dtype = var.aval.dtype.name.replace("float", "f")
        return f"{dtype}[{','.join(map(str, var.aval.shape))}]"

    direction = "backward " if "transpose(" in names else ""
    return f"{direction}{' x '.join(map(short, equation.invars))} -> {short(equation.outvars[0])}"


def _describe(plan: Plan) -> str:
    name = kernel_source(plan.kernel).name
    if isinstance(plan, TinyPlan):
        return f"kernel {name}, matrices per block {plan.block_matrices}"
    tile = plan.kernel.tile
    return (
        f"kernel {name}, tile {tile.rows}x{tile.columns}x{tile.depth}, "
        f"stages {plan.kernel.stages}, slices {tile.slices}, splits {plan.splits}"
    )
