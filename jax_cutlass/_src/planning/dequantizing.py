"""The plans for quantised weights and 16-bit activations."""

from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.packing import WHOLE
from jax_cutlass._src.model.plan import HopperPlan
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.model.spec import DequantizingSpec, HopperTile
from jax_cutlass._src.planning.hopper import MIN_STAGES, dealt_out, hopper_obstacle, mappable

# Exchanged: a tile's rows are the weights' columns. Others, such as 256 x 128, gained nothing.
DEQUANTIZING_TILES = tuple(
    HopperTile(128, rows, ping_pong=False, cluster=2 if rows > 128 else 1)
    for rows in (16, 32, 64, 128, 192, 256)
)


def dequantizing_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[HopperPlan]:
    """Without splits, every tile adds a row's terms in the same order."""
    quantization = problem.quantization
    assert quantization is not None
    codes, (block, _) = quantization.packing
    a = mappable(problem.a, problem.m, problem.k, turned=False)
    if hopper_obstacle(problem) or not a.suits_tma(0):
        return
    for tile in DEQUANTIZING_TILES:
        # A narrow tile's stage has too little work, unless it has 16 KB of codes.
        depth = 256 if codes == "int4" and tile.columns <= 32 else 128
        whole = block == WHOLE or block >= problem.k or block % depth == 0
        kernel = DequantizingSpec(
            tile,
            a.dtype,
            codes,
            problem.output,
            a_k_contiguous=True,
            b_k_contiguous=True,
            exchanged=True,
            stage_depth=depth,
            block_depth=depth if whole else block,
            scales=quantization.scales,
            zero_points=quantization.zero_points,
            parts=problem.accumulators,
        )
        if depth % kernel.block_depth == 0 and kernel.stages >= MIN_STAGES:
            plan = HopperPlan(kernel, problem.k, 1, None, a, problem.b, card.sms // tile.cluster)
            yield from dealt_out(plan, problem, tile.cluster == 1 and not batch_invariant)
