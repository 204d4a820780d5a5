"""Decides whether a kernel or XLA runs a product. Lowering and `explain` both ask here."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.kernels.buffers import Argument
from jax_cutlass._src.kernels.params import MAX_PARAM_BYTES
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.reference.product import member_of
from jax_cutlass._src.runtime.backend import BACKENDS, Backend
from jax_cutlass._src.trees import filled

# No kernel is missed here, so this reason satisfies implementation="cuda" too.
EMPTY = "there is nothing to multiply"


@dataclass(frozen=True)
class Setting:
    """Where in a program, and in what kind of program, a product stands."""

    platform: str
    partitioned: bool  # Several devices share the product.
    in_shard_map: bool = False
    exporting: bool = False
    on_host: bool = False  # XLA offloads it to the CPU.
    # A program's layers repeat, so each of its products is planned once.
    plans: dict[tuple[Gemm, Gpu], Plan | str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> Self:
        platform = " and ".join(ctx.platforms or ctx.module_context.platforms)
        return cls(
            platform,
            compat.is_partitioned(ctx),
            compat.is_in_shard_map(ctx),
            compat.is_exporting(ctx),
            compat.is_lowering_for_host(ctx),
            compat.module_notes(ctx, "plans"),
        )

    def inside(self, equation: JaxprEqn) -> Self:
        """Returns the setting of the jaxprs in the equation's parameters."""
        if (automatic := compat.leaves_axes_automatic(equation)) is not None:
            return replace(self, partitioned=automatic, in_shard_map=True)
        return replace(self, on_host=True) if compat.is_host_call(equation) else self

    def obstacle(self, gemm: Gemm) -> str | None:
        """Returns what keeps the devices from running kernels on their shards, if anything."""
        if self.on_host:
            return "it runs on the host, under compute_on or on operands in host memory"
        if not self.partitioned or is_explicit(gemm):
            return None
        if self.in_shard_map:
            return "it is in a shard_map that leaves mesh axes automatic (make those explicit)"
        if self.exporting:
            return "a partitioning rule cannot be exported (use an explicit mesh or shard_map)"
        if not jax.config.values.get("jax_use_shardy_partitioner", True):
            return "our partitioning rule needs jax_use_shardy_partitioner"
        return None


def is_explicit(gemm: Gemm) -> bool:
    """Returns whether types alone say how its arrays are sharded."""
    mesh = gemm.out_sharding.mesh if gemm.out_sharding else None
    return mesh is not None and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)


def route(gemm: Gemm, setting: Setting) -> Plan | str:
    """Returns the plan, or the reason to use XLA. The leaves of `gemm` are abstract values."""
    if (backend := BACKENDS.get(setting.platform)) is None:
        return f"the platform is {setting.platform}, and kernels need cuda alone"
    if isinstance(gpu := backend.gpu(), str):
        return gpu
    if any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(gemm) for size in x.shape):
        return "its shape is symbolic"
    if 0 in gemm.sizes.values():
        return EMPTY
    if obstacle := setting.obstacle(gemm):
        return obstacle
    if setting.partitioned and gemm.quantization and gemm.quantization.dtype:
        gpu = replace(gpu, is_timed=True)  # Each device's own shard says whether it has few rows.
    if (key := (with_arguments(gemm), gpu)) not in setting.plans:
        setting.plans[key] = _available_plan(*key, backend)
    return setting.plans[key]


def _available_plan(call: Gemm, gpu: Gpu, backend: Backend) -> Plan | str:
    """Where the best plan cannot run, as without NVRTC, another may."""

    def why_unavailable(plan: Plan) -> str | None:
        if any(len(launch.packed.data) > MAX_PARAM_BYTES for launch in plan.launches):
            return f"its kernel's parameters take more than {MAX_PARAM_BYTES} bytes"
        return backend.why_unavailable(plan.launches, gpu)

    plan = planner.choose(call, gpu)
    if isinstance(plan, str) or why_unavailable(plan) is None:
        return plan
    return planner.choose(call, replace(gpu, compiles_sizes=False), why_unavailable)


def with_arguments(gemm: Gemm) -> Gemm:
    """Returns the product that one custom call runs, whose leaves are that call's arguments."""
    if gemm.quantization and gemm.dequantizes_first:
        dtype = gemm.quantization.dtype
        gemm = replace(
            gemm, rhs=tuple(Operand(ShapedArray(x.shape, dtype), x.labels) for x in gemm.rhs)
        )
    while gemm.groups and gemm.groups.mapped:
        member, axes = member_of(gemm, gemm.groups.mapped[-1])
        leaves = enumerate(jax.tree.leaves(gemm))
        shapes = (
            ([n for a, n in enumerate(x.shape) if a != axes.get(i)], x.dtype) for i, x in leaves
        )
        gemm = filled(member, (ShapedArray(*aval) for aval in shapes))
    paths = enumerate(jax.tree.leaves_with_path(gemm))
    return filled(gemm, (Argument(i, _name(path), x.shape, x.dtype) for i, (path, x) in paths))


def _name(path: Any) -> str:
    if (owner := path[0].name) in ("lhs", "rhs"):
        field = path[-1].name.replace("_", " ")
        return owner if field == "data" else f"the {field} of {owner}"
    return "the group sizes" if owner == "groups" else f"an array of the {owner}"
