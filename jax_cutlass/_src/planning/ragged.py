"""Views a ragged contraction as a problem, and estimates its plans without knowing the sizes."""

import math
from collections.abc import Mapping
from dataclasses import replace

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.contraction import Contraction, Labels, Ragged, stride
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan, ceil_div, result_tile
from jax_cutlass._src.model.problem import Groups, Matrices, Operand, Problem
from jax_cutlass._src.planning.cost import CostModel
from jax_cutlass._src.planning.hopper import RAGGED_TILES
from jax_cutlass._src.planning.layout import ARRAY_NAMES, Arrangement


def ragged_arrangement(
    stored: Contraction,
    ragged: Ragged,
    sizes: Mapping[int, int],
    dtypes: tuple[str, str, str],
    accumulators: int,
    tensor_cores: bool,
) -> Arrangement:
    """A group may start at any row, so neither the rows nor the groups may be contiguous."""
    *_, m, n = stored.out
    (k,) = {*stored.lhs} & {*stored.rhs}

    def order(labels: Labels) -> Labels:
        outer = [label for label in labels if label in (ragged.rows, ragged.groups)]
        turned = labels[-1] in outer
        return (*outer, *(label for label in labels if label not in outer)) if turned else labels

    def operand(dtype: str, labels: Labels, outer: int) -> Operand:
        along_k, groups = labels[-1] == k, (stride(labels, sizes, ragged.groups),)
        return Operand(dtype, stride(labels, sizes, outer if along_k else k), groups, along_k)

    memory = Contraction(order(stored.lhs), order(stored.rhs), stored.out)
    sides = [(dtypes[0], memory.lhs), (dtypes[1], memory.rhs)]
    swapped = m in stored.rhs
    a, b = sides[::-1] if swapped else sides
    problem = Problem(
        sizes[m],
        sizes[n],
        sizes[k],
        (sizes[ragged.groups],),
        operand(*a, m),
        operand(*b, n),
        Matrices(dtypes[2], sizes[n], (stride(stored.out, sizes, ragged.groups),)),
        accumulators,
        tensor_cores=tensor_cores,
        groups=Groups("depth" if k == ragged.rows else "rows", ragged.has_lead),
        swapped=swapped,
    )
    pairs = zip(ARRAY_NAMES, (stored.lhs, stored.rhs), (memory.lhs, memory.rhs), strict=False)
    copied = tuple(name for name, old, new in pairs if old != new)
    return Arrangement(problem, memory, copied, ((), (m,), (n,)))


def ragged_cycles(
    model: CostModel, problem: Problem, plan: TiledPlan | HopperPlan, card: Card
) -> float:
    """Those of a dense problem with as many tiles and steps, for exponentially spread sizes."""
    groups, dense = problem.matrices, replace(problem, groups=None)
    if problem.ragged == "depth":
        depth = ceil_div(problem.k, groups)
        cycles = model.cycles(replace(dense, k=depth), replace(plan, split_depth=depth), card)
    else:
        rows = result_tile(plan)[0]
        tiles = min(groups / -math.expm1(-rows * groups / problem.m), problem.m)
        cycles = model.cycles(replace(dense, m=round(tiles) * rows, batch=(1,)), plan, card)
    if isinstance(plan, HopperPlan):
        cycles *= RAGGED_TILES[problem.ragged][plan.kernel.tile]
    return cycles + model.repacking_cycles(problem, plan, card)
