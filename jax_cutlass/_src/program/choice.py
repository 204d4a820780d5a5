"""Chooses how a region runs: which results its kernel stores, and which reductions it takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.lowering.routing import Setting, route
from jax_cutlass._src.program.exponentials import planned_runs
from jax_cutlass._src.program.fusing import Fusion, cheapest_results, fusion_of
from jax_cutlass._src.program.gain import gain, loss_gain, shared_pass
from jax_cutlass._src.program.growth import Growth
from jax_cutlass._src.program.losses import find_gradient, splice_loss
from jax_cutlass._src.program.products import Options
from jax_cutlass._src.program.reductions import Reduced, find_reductions, spared_steps
from jax_cutlass._src.program.uses import Uses


class Way(NamedTuple):
    gain: float  # So many cycles are saved.
    fusion: Fusion
    plan: Plan
    is_withheld: bool = False  # It would gain, but raise the program's peak memory.

    @property
    def has_routing_gradient(self) -> bool:
        """Returns whether its epilogue also makes the gradient of experts' routing weights.

        That takes about as long as XLA's pass, but stores no cotangent of the hidden layer.
        """
        gathers = self.fusion.gemm.lhs.row_index is not None
        return gathers and bool(self.fusion.reductions) and self.gain > -math.inf


def best_way(
    region: Growth,
    uses: Uses,
    splicer: Splicer,
    setting: Setting,
    *,
    is_epilogue: bool,
    is_loop: bool,
    is_part: bool,
    allows: Callable[[Fusion], bool] = lambda _: True,
) -> Way | None:
    """Returns the way to run the region that gains most, if a kernel can take any.

    `is_epilogue` says that the region is a user's `epilogue=`. `gain` explains the other two.
    """

    def stored_beside(reductions: Sequence[Reduced]) -> tuple[int, ...]:
        return tuple(cheapest_results(region, uses, spared_steps(reductions, uses)))

    candidates: list[tuple[tuple[int, ...], tuple[Reduced, ...]]]
    candidates = [(stored_beside(()), ()), (region.accumulators, ())]
    if reductions := tuple(find_reductions(region, uses, splicer)):
        stored = stored_beside(reductions)
        takes_all = is_epilogue and region.gemm.kernel_required
        if stored and not takes_all and any(x.is_optional for x in reductions):
            reductions = tuple(x for x in reductions if not x.is_optional)
            stored = stored_beside(reductions)
        candidates.append((stored, reductions))
    ways = []
    for results, reduced in dict.fromkeys(candidates):
        fusion = fusion_of(region, results, reduced, uses, setting.partitioned)
        plan = fusion if isinstance(fusion, str) else route(fusion.gemm, setting)
        if isinstance(fusion, Fusion) and isinstance(plan, Plan):
            cycles = gain(fusion, plan, uses, setting, is_loop=is_loop, is_part=is_part)
            ways.append(Way(cycles, fusion, plan))

    def rank(way: Way) -> tuple[bool, bool, float]:
        is_asked = (is_epilogue and way.fusion.reductions) or way.plan.problem.visitor.flip
        is_required = way.fusion.gemm.kernel_required and bool(is_asked)
        spared = shared_pass(way.fusion, uses, way.plan.gpu)
        return is_required or way.has_routing_gradient, way.gain > 0, way.gain + spared

    best = max(ways, key=rank, default=None)
    if best is None or allows(best.fusion):
        return best
    withheld = best._replace(gain=-math.inf, is_withheld=best.gain > 0)
    return max((x for x in ways if x.gain > 0 and allows(x.fusion)), key=rank, default=withheld)


def gains_from_flip(
    region: Growth, uses: Uses, setting: Setting, options: Options, *, is_loop: bool
) -> bool:
    """Returns whether the region would run in a kernel that flips its accumulator."""
    if region.flipped is None:
        return False
    flags: Any = {"is_epilogue": options.is_epilogue, "is_loop": is_loop, "is_part": False}
    best = best_way(region, uses, Splicer(uses.graph), setting, **flags)
    flips = best is not None and best.plan.problem.visitor.flip is not None
    return bool(best and flips and (best.gain > 0 or options.needs_kernels))


def try_loss(
    region: Growth, uses: Uses, splicer: Splicer, setting: Setting, taken: set[Step]
) -> list[Plan]:
    """Rewrites the gradient of the region's cross-entropy, if it has one and that gains.

    Returns the plans that it chose. `taken` collects the products that such rewrites replace.
    """
    reductions = find_reductions(region, uses, splicer)
    gradient = find_gradient(reductions, uses)
    if gradient is None or not taken.isdisjoint(region.products):
        return []
    if cheapest_results(region, uses, spared_steps(reductions, uses, gradient.replaced)):
        return []
    fusion = fusion_of(region, (), reductions, uses, partitioned=False)
    if isinstance(fusion, str) or fusion.gemm.groups or fusion.gemm.quantization:
        return []
    sample, plan = (route(gemm, setting) for gemm in planned_runs(fusion.gemm))
    if isinstance(sample, str) or isinstance(plan, str) or fusion.gemm.out_sharding:
        return []
    if loss_gain(fusion, plan, uses, setting) <= 0:
        return []
    splice_loss(fusion, gradient, splicer, uses)
    taken.update(region.products, uses.users[gradient.operand])
    return [sample, plan]
