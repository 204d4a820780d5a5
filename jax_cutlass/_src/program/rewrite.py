"""Rewrites the jaxpr of an accelerated function, just before JAX lowers it.

`accelerate` only wraps a function in a `jit` with a known name, which JAX's transformations keep.
So derivatives, custom rules and checkpoint policies all see the user's own program. By the time it
is lowered they have done their work, the backward pass is there to fuse, and the platform is known.
"""

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import ASKED
from jax_cutlass._src.frontend.fused_call import FUSED_CALL
from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.planner import UnlessReduced
from jax_cutlass._src.lowering.fallback import announce_fallback, mark
from jax_cutlass._src.lowering.routing import EMPTY, Setting, route
from jax_cutlass._src.program.budget import Budget, Trial, within_budget
from jax_cutlass._src.program.choice import best_way, gains_from_flip, try_loss
from jax_cutlass._src.program.donation import add_barriers, donate_inputs
from jax_cutlass._src.program.experts.layers import rewrite_experts
from jax_cutlass._src.program.fusing import splice
from jax_cutlass._src.program.growth import grow
from jax_cutlass._src.program.losses import may_have_loss
from jax_cutlass._src.program.pairs import find_joins
from jax_cutlass._src.program.products import (
    ALL_PRODUCTS,
    PRODUCTS,
    Options,
    is_ragged,
    own_product,
    product_of,
)
from jax_cutlass._src.program.required import check_reductions_are_fused
from jax_cutlass._src.program.scatters import replace_scatters
from jax_cutlass._src.program.slicing import slice_products
from jax_cutlass._src.program.sources import traceback_of
from jax_cutlass._src.program.thresholds import compare_maxima, find_thresholds
from jax_cutlass._src.program.uses import VIEWS, Uses
from jax_cutlass._src.runtime.backend import BACKENDS

_NAMES = {
    "_".join(["jax_cutlass_accelerate", *filter(None, ["invariant" * invariant, chosen])]): options
    for invariant in (False, True)
    for chosen in (None, "cuda", "xla")
    for options in [Options(invariant, chosen)]
} | {FUSED_CALL: Options(is_epilogue=True)}
# The pass enters the jaxprs of these primitives, and leaves those of all others alone.
_CONTAINERS = """closed_call compute_on cond custom_jvp_call custom_linear_solve custom_vjp_call
custom_vmap_call jit linear_call remat2 scan shard_map while""".split()  # noqa: SIM905
_NO_GAIN = "the cost model sees no gain"
_NO_MEMORY = "a kernel would raise the peak memory"


def call_name(options: Options) -> str:
    """Returns the name of the `jit` that asks for a rewrite with these options."""
    return next(name for name, own in _NAMES.items() if own == options)


def options_of(params: Mapping[str, Any]) -> Options | None:
    """Returns the options of a `jit` with these parameters, if it comes from `accelerate`."""
    return _NAMES.get(params.get("name", ""))


@dataclass(frozen=True)
class Rewriter:
    options: Options
    setting: Setting
    on_chosen: Callable[[Plan], None] = lambda _: None
    explains: bool = False  # It then raises nothing, and marks each product that it leaves to XLA.
    stacked: int = 0  # The jaxpr is the body of a `scan`, which stacks so many of its outputs.
    is_loop: bool = False  # The jaxpr is the body of a loop.
    room: float = 0  # The program around the jaxpr has so many bytes of memory to spare.

    def __call__(self, jaxpr: Jaxpr) -> Jaxpr:
        """Returns an equivalent jaxpr, which is the same object if nothing gains."""
        if not any(x.primitive.name in ALL_PRODUCTS for x in compat.all_equations(jaxpr)):
            return jaxpr
        read = functools.partial(_uses, drops_barrier=self.is_loop and _is_one_checkpoint(jaxpr))
        attempt = functools.partial(self._attempt, read, jaxpr, self._with_experts(read, jaxpr))
        if self.options.needs_kernels or self.options.is_epilogue:
            return self._finish(attempt(Budget()))
        return self._finish(
            within_budget(attempt, self.setting, is_loop=self.is_loop, room=self.room)
        )

    def _with_experts(self, read: Callable[..., Uses], jaxpr: Jaxpr) -> Jaxpr:
        """Returns the jaxpr with the gathers and the sums around its ragged products rewritten."""
        is_off = self.options.batch_invariant or self.options.implementation == "xla"
        is_off |= self.setting.platform not in BACKENDS
        if (
            is_off
            or self.setting.partitioned
            or not any(map(is_ragged, compat.all_equations(jaxpr)))
        ):
            return jaxpr

        def ragged(uses: Uses) -> dict[Step, Gemm]:
            gemms = self._gemms(uses, with_epilogues=True)[0].items()
            return {step: gemm for step, gemm in gemms if gemm.groups and not gemm.out_sharding}

        return rewrite_experts(jaxpr, read, ragged)

    def _attempt(
        self, read: Callable[..., Uses], original: Jaxpr, jaxpr: Jaxpr, budget: Budget
    ) -> Trial:
        """`jaxpr` is the original with its expert layers rewritten."""
        uses = read(jaxpr)
        gemms = self._gemms(uses)[0]
        # A comparison reads a maximum on trial, and stays as it was unless a kernel writes that.
        maxima = find_thresholds(uses) if gemms else {}
        while True:
            splicer = Splicer(uses.graph)
            compare_maxima(maxima, splicer)
            if gemms and not self.setting.partitioned:
                replace_scatters(uses, splicer)
            # A product is sliced on trial, and stays whole unless its parts gain in sum.
            may_slice = not (self.setting.partitioned or self.options.batch_invariant)
            paired = {join.product for join in find_joins(uses, gemms)}
            whole = {
                step: gemm
                for step, gemm in gemms.items()
                if may_slice and step.name in PRODUCTS and not (gemm.out_sharding or step in paired)
            }
            sliced = slice_products(uses, whole, splicer)
            is_same = not (splicer.substitutes or self.stacked)
            inner = uses if is_same else read(splicer.jaxpr(traceback_of), self.stacked)
            may_flip = may_slice and (paired or sliced) and not budget.is_closed
            inner = self._with_pairs(inner) if may_flip else inner
            inner, losses = self._with_losses(inner) if budget.allows_losses else (inner, set())
            parts = {splicer.atoms.get(x.outputs[0]): step for step in sliced for x in sliced[step]}
            fused = Splicer(inner.graph)
            reasons, gains = self._fuse(inner, fused, parts, budget)
            winners = {parts.get(step.equation.outvars[0]) for step in losses}
            losers = [step for step in sliced if gains.get(step, 0) <= 0 and step not in winners]
            written = {inner.graph.producers[x].equation.outvars[0] for x in inner.written}
            kept = {step: x for step, x in maxima.items() if splicer.atoms.get(x) in written}
            if not losers and kept == maxima:
                final = _uses(fused.jaxpr(traceback_of)) if fused.substitutes else inner
                first = uses if jaxpr is original else read(original)
                return Trial(budget, first, inner, fused, reasons, final, bool(losses))
            gemms = {step: gemm for step, gemm in gemms.items() if step not in losers}
            maxima = kept

    def _gemms(
        self, uses: Uses, *, with_epilogues: bool = False
    ) -> tuple[dict[Step, Gemm], dict[Step, str]]:
        """Returns the products that a kernel may take, and why XLA runs each unless it fuses."""
        gemms, reasons = {}, {}
        asked = self.options.implementation == "xla"
        for step in (step for step in uses.steps if step.name in ALL_PRODUCTS):
            if step.name not in PRODUCTS:
                own = None if asked else own_product(step, uses.graph)
                own = own and replace(own, from_accelerate=True)
                is_wanted = own and (with_epilogues or own.epilogue is None)
                if own and is_wanted and not _is_final(route(own, self.setting)):
                    gemms[step] = own
                continue
            if self.options.is_epilogue:
                continue
            gemm = ASKED if asked else product_of(step, uses.graph, self.options)
            found = gemm if isinstance(gemm, str) else route(gemm, self.setting)
            if isinstance(found, str):
                reasons[step] = found
            if isinstance(gemm, Gemm) and not _is_final(found):
                gemms[step] = gemm
        return gemms, reasons

    def _with_pairs(self, uses: Uses) -> Uses:
        """Returns the graph with its work on pairs of columns made elementwise, if that gains."""
        products = {step for step in uses.steps if step.name in ALL_PRODUCTS}
        joins = find_joins(uses, products)
        while joins:
            splicer = Splicer(uses.graph)
            for join in joins:
                join.splice(splicer)
            inner = _uses(splicer.jaxpr(traceback_of))
            regions = grow(inner, self._gemms(inner)[0], partitioned=False)
            taken = {
                region.products[0].equation.outvars[0]
                for region in regions
                if gains_from_flip(region, inner, self.setting, self.options, is_loop=self.is_loop)
            }
            kept = [join for join in joins if splicer.atoms.get(join.product.outputs[0]) in taken]
            if kept == joins:
                return inner
            joins = kept
        return uses

    def _with_losses(self, uses: Uses) -> tuple[Uses, set[Step]]:
        """Returns the graph with its cross-entropies' gradients rewritten, where that gains.

        The second result has the products that this replaces.
        """
        if self.setting.partitioned or not may_have_loss(uses):
            return uses, set()
        splicer, taken = Splicer(uses.graph), set[Step]()
        for region in grow(uses, self._gemms(uses)[0], partitioned=False):
            for plan in try_loss(region, uses, splicer, self.setting, taken):
                self.on_chosen(plan)
        return _uses(splicer.jaxpr(traceback_of)) if taken else uses, taken

    def _fuse(
        self, uses: Uses, splicer: Splicer, parts: Mapping[Any, Step], budget: Budget
    ) -> tuple[dict[Step, str], dict[Step, float]]:
        """Returns why each product stays with XLA, and what each sliced one's parts gain in sum."""
        gemms, reasons = self._gemms(uses)
        gains = dict[Step, float]()
        for region in budget.start(grow(uses, gemms, partitioned=self.setting.partitioned), uses):
            whole = parts.get(region.products[0].equation.outvars[0])
            best = best_way(
                region,
                uses,
                splicer,
                self.setting,
                is_epilogue=self.options.is_epilogue,
                is_loop=self.is_loop,
                is_part=bool(whole),
                allows=budget.allows,
            )
            if whole:
                gains[whole] = gains.get(whole, 0) + (best.gain if best else -float("inf"))
            is_ours = region.products[0].name not in PRODUCTS
            insists = self.options.is_epilogue if is_ours else whole or self.options.needs_kernels
            if best and (best.gain > 0 or insists or best.has_routing_gradient):
                first = len(uses.graph.avals)
                splice(best.fusion, splicer, uses)
                for step in region.products:
                    reasons.pop(step, None)
                budget.note(best.fusion, range(first, len(uses.graph.avals)))
                self.on_chosen(best.plan)
            elif is_ours:
                plans = (route(gemms[step], self.setting) for step in region.products)
                for plan in (plan for plan in plans if isinstance(plan, Plan)):
                    self.on_chosen(plan)
            else:
                reason = _NO_MEMORY if best and best.is_withheld else _NO_GAIN
                # If no kernel can take the region, a plain product's own reason says more.
                reasons |= {x: reason for x in region.products if best or x not in reasons}
        return reasons, gains

    def _finish(self, trial: Trial) -> Jaxpr:
        """Returns the jaxpr of the accepted trial, with its inner jaxprs rewritten too."""
        uses, splicer = trial.uses, trial.splicer
        for step, reason in trial.reasons.items():
            self._leave(step, reason, splicer)
        for step in uses.steps:
            if step.name in _CONTAINERS and not options_of(step.params):
                setting, stacked = self.setting.inside(step.equation), compat.stacked(step.equation)
                is_loop = step.name in ("scan", "while")
                inner = replace(
                    self, setting=setting, stacked=stacked, is_loop=is_loop, room=trial.room
                )
                if (params := compat.with_jaxprs(step.params, inner)) is not step.params:
                    splicer.equations[step] = step.equation.replace(params=params)
        if not splicer.substitutes:
            return splicer.jaxpr(traceback_of)
        is_changed = splicer.equations or splicer.renames
        final = _uses(splicer.jaxpr(traceback_of)) if is_changed else trial.final
        waits = donate_inputs(final, splicer := Splicer(final.graph), waits=trial.budget.waits)
        add_barriers(waits, splicer)
        return splicer.jaxpr(traceback_of)

    def _leave(self, step: Step, reason: str, splicer: Splicer) -> None:
        if self.explains:
            splicer.renames[step] = mark(reason)
        elif reason not in (EMPTY, ASKED):
            invariant, chosen, _ = self.options
            announce_fallback(reason, kernel_required=chosen == "cuda", batch_invariant=invariant)


def _is_final(found: Plan | str) -> bool:
    """Returns whether it is a reason to use XLA that no fusion can overturn."""
    return isinstance(found, str) and not isinstance(found, UnlessReduced)


def _is_one_checkpoint(body: Jaxpr) -> bool:
    """Returns whether a loop's body does nothing but the backward pass of one `checkpoint`.

    Its forward pass then lies outside the loop, so XLA cannot merge the two even without the
    barrier. The barrier would have XLA copy each layer's saved arrays out of their stacks.
    """
    names = [equation.primitive.name for equation in compat.all_equations(body)]
    outside = [x.primitive.name for x in body.eqns if x.primitive.name not in (*VIEWS, "add_any")]
    return outside == ["remat2"] and names.count("remat2") == 1 and "device_put" not in names


def _uses(jaxpr: Jaxpr, stacked: int = 0, *, drops_barrier: bool = False) -> Uses:
    def inlines(equation: JaxprEqn) -> bool:
        is_free = compat.can_inline_when_lowering(equation, drops_barrier=drops_barrier)
        return is_free and not options_of(equation.params)

    return Uses(Graph(jaxpr, inlines=inlines, opens=False), stacked)


def lower_jit(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    """Lowers as JAX does, but first rewrites the body of a call that `accelerate` made."""
    if not (options := options_of(params)):
        return compat.lower_jit(ctx, *values, **params)
    setting, started = Setting.of(ctx), set[int]()

    def start_compiling(plan: Plan) -> None:
        """Fills the kernel cache. The lowering of a product waits for it, and reports a failure.

        On a mesh this is the whole product's kernel, which most often suits its shards too.
        """
        if id(plan) not in started:
            started.add(id(plan))
            for launch in plan.launches:
                pool.submit(BACKENDS[setting.platform].compile, launch.source, plan.gpu.target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        params = compat.with_jaxprs(params, Rewriter(options, setting, start_compiling))
        if options.is_epilogue:
            check_reductions_are_fused(_uses(params["jaxpr"].jaxpr).graph)
        return compat.lower_jit(ctx, *values, **params)


mlir.register_lowering(compat.JIT, lower_jit, cacheable=False)
