"""Chooses the plan that the cost model likes best. No timing and no cache has a say."""

from collections.abc import Iterable

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.packing import BYTE_TYPES
from jax_cutlass._src.model.plan import Plan, TiledPlan, TinyPlan
from jax_cutlass._src.model.problem import DOUBLE_TYPES, MAX_EXTENT, Problem
from jax_cutlass._src.model.spec import KernelSpec, ReduceSpec
from jax_cutlass._src.planning.cost import CostModel
from jax_cutlass._src.planning.dequantizing import dequantizing_plans
from jax_cutlass._src.planning.hopper import hopper_kernels, hopper_plans
from jax_cutlass._src.planning.layout import ARRAY_NAMES, Arrangement
from jax_cutlass._src.planning.mma import double_plans, mma_kernels, mma_plans
from jax_cutlass._src.planning.ragged import ragged_cycles
from jax_cutlass._src.planning.tiled import tiled_kernels, tiled_plans
from jax_cutlass._src.planning.tiny import tiny_kernels, tiny_plans

_MODEL = CostModel()

# A copy also takes memory, and XLA's may be slow, so it must promise a clear gain.
_COPY_MARGIN = 2.0


def candidates(problem: Problem, card: Card, batch_invariant: bool = False) -> list[Plan]:
    """The plans that can run the problem on the card."""
    if max(problem.m, problem.n, problem.k) > MAX_EXTENT:
        return []
    if problem.quantization and problem.quantization.values:
        return list(dequantizing_plans(problem, card, batch_invariant))
    if problem.tensor_cores and problem.a.dtype in DOUBLE_TYPES:
        return list(double_plans(problem, card, batch_invariant))
    on_hopper = problem.tensor_cores and card.has_warpgroup_mma
    if on_hopper and (problem.a.dtype in BYTE_TYPES or problem.three_pass):
        return list(hopper_plans(problem, card, batch_invariant))
    plans: list[Plan] = []
    if problem.groups or problem.is_general:
        if on_hopper:
            plans += hopper_plans(problem, card, batch_invariant)
        return plans or list(tiled_plans(problem, card, batch_invariant))
    if problem.a.dtype == problem.b.dtype and on_hopper:
        plans += hopper_plans(problem, card, batch_invariant)
        if batch_invariant:
            return plans  # The other kernels round differently.
        plans += mma_plans(problem, card)
    if not any(isinstance(plan, TiledPlan) for plan in plans):  # mma.sync beats the SIMT tiles.
        plans += tiled_plans(problem, card, batch_invariant)
    return [*plans, *(plan for plan in tiny_plans(problem, card) if card.fits(plan.shared_floats))]


def choose(
    arrangements: Iterable[Arrangement], card: Card, batch_invariant: bool
) -> tuple[Arrangement, Plan] | None:
    """None if the product is too large for every kernel."""
    best: tuple[float, Arrangement, Plan] | None = None
    for arrangement in arrangements:
        problem = arrangement.problem
        a, b, out = problem.array_bytes
        sizes = dict(zip(ARRAY_NAMES, (b, a, out) if problem.swapped else (a, b, out), strict=True))
        copying = sum(_MODEL.copy_cycles(sizes[name], card) for name in arrangement.copied)
        margin = _COPY_MARGIN if copying else 1.0
        if best and best[0] <= margin * (copying + _MODEL.least_cycles(problem, card)):
            continue
        for plan in candidates(problem, card, batch_invariant):
            cycles = margin * (copying + _cycles(problem, plan, card))
            if best is None or cycles < best[0]:
                best = cycles, arrangement, plan
    return best[1:] if best else None


def _cycles(problem: Problem, plan: Plan, card: Card) -> float:
    if problem.groups and not isinstance(plan, TinyPlan):
        return ragged_cycles(_MODEL, problem, plan, card)
    return _MODEL.total_cycles(problem, plan, card)


def usual_kernels(card: Card) -> list[KernelSpec]:
    """The wheel has these. They serve plain products in float32, and on Hopper in bfloat16 too."""
    tiled = [spec for spec in tiled_kernels("float32", card) if card.fits(spec.shared_floats)]
    kernels: list[KernelSpec] = [*tiled, *tiny_kernels("float32", card), ReduceSpec("float32")]
    if card.has_warpgroup_mma:
        kernels += [
            *hopper_kernels("float32"),
            *hopper_kernels("bfloat16"),
            *mma_kernels("bfloat16"),
        ]
        kernels += [*tiny_kernels("bfloat16", card), ReduceSpec("bfloat16")]
    return kernels
