"""The plans that Hopper's tensor-core kernel offers for a problem."""

import dataclasses
from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.plan import HopperPlan, ceil_div, round_up
from jax_cutlass._src.model.problem import (
    BATCH_AXES,
    ELEMENT_BYTES,
    MAX_EXTENT,
    TMA_BYTES,
    Operand,
    Problem,
    Repacking,
)
from jax_cutlass._src.model.spec import LINE_BYTES, HopperSpec, HopperTile, ReduceSpec
from jax_cutlass._src.planning.splits import partial_sums, split_depths

HOPPER_TILES = (
    HopperTile(128, 256, ping_pong=False, cluster=2),
    HopperTile(128, 256, ping_pong=False, cluster=1),
    HopperTile(128, 192, ping_pong=False, cluster=2),
    HopperTile(128, 128, ping_pong=False, cluster=1),
    HopperTile(128, 64, ping_pong=False, cluster=1),
    HopperTile(128, 192, ping_pong=True, cluster=2),
    HopperTile(128, 192, ping_pong=True, cluster=1),
    HopperTile(128, 128, ping_pong=True, cluster=2),
    HopperTile(128, 128, ping_pong=True, cluster=1),
    HopperTile(64, 256, ping_pong=True, cluster=2),
    HopperTile(64, 128, ping_pong=True, cluster=1),
    HopperTile(64, 64, ping_pong=True, cluster=1),
)

_MIN_PART_COLUMNS = 64  # One chunk of a swizzled tile.
_MAX_RUNS = 80  # Of captured arrays. More do not fit into the parameters beside the tensor maps.


def hopper_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[HopperPlan]:
    """Without splits, every tile adds a row's terms in the same order."""
    a, b = _mappable(problem.a, problem.m, problem.k), _mappable(problem.b, problem.n, problem.k)
    runs = sum(max(1, len(axis)) for maps in problem.fusion.maps for axis in maps) if problem.fusion else 0
    # A tensor map has one batch axis fewer than a problem may.
    if len(problem.batch) >= BATCH_AXES or runs > _MAX_RUNS or not (a.suits_tma(0) and b.suits_tma(0)):
        return
    for tile in HOPPER_TILES:
        rows, columns = tile.count(problem.m, problem.n * problem.accumulators)
        items = rows * columns * problem.matrices
        if items > MAX_EXTENT or tile.columns % (_MIN_PART_COLUMNS * problem.accumulators):
            continue
        kernel = HopperSpec(tile, a.dtype, b.dtype, problem.output, a.k_contiguous, b.k_contiguous)
        clusters = card.sms // tile.cluster
        yield HopperPlan(kernel, problem.k, 1, None, a, b, min(clusters, items))
        if not batch_invariant:
            partial = dataclasses.replace(kernel, out=partial_sums(problem))
            counts = (clusters // items, 2 * clusters // items)
            for depth in split_depths(problem, counts, kernel.depth):
                splits = ceil_div(problem.k, depth)
                yield HopperPlan(
                    partial,
                    depth,
                    splits,
                    ReduceSpec(problem.output),
                    a,
                    b,
                    min(clusters, items * splits),
                )


def _mappable(operand: Operand, outer: int, depth: int) -> Operand:
    """Repacked if TMA cannot step between its lines, or if wgmma cannot transpose its type."""
    size = ELEMENT_BYTES[operand.dtype]
    turned = size != 2 and not operand.k_contiguous
    line = depth if operand.k_contiguous or turned else outer
    strides = (operand.stride, *operand.batch_strides)
    if not turned and operand.suits_tma(line):
        return operand
    # Long lines start where L2's do.
    pitch = round_up(line, (LINE_BYTES if line * size > 4 * LINE_BYTES else TMA_BYTES) // size)
    inner = max(1, operand.stride) if turned else 1
    stride, *batch_strides = ((step if step < inner else step // line) * pitch for step in strides)
    return Operand(
        operand.dtype,
        pitch if turned else stride,
        tuple(batch_strides),
        operand.k_contiguous or turned,
        Repacking(line, inner, pitch),
    )
