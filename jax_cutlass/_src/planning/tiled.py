"""The plans that the tiled kernel offers for a problem: each tile, with each useful split of K."""

import itertools
from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.plan import TiledPlan, ceil_div, round_up
from jax_cutlass._src.model.problem import MAX_EXTENT, Problem
from jax_cutlass._src.model.spec import GemmSpec, ReduceSpec, Tile
from jax_cutlass._src.planning.tiles import TILE_RATES

# Partial sums should stay in L2 until they are added, and should not surprise anyone's memory.
_MAX_WORKSPACE_FLOATS = 2**23


def tiled_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[TiledPlan]:
    """With one slice and one split, every tile adds a row's terms in the same order."""
    a, b, out = problem.a, problem.b, problem.out
    for tile in TILE_RATES:
        tiles = (
            ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns) * problem.matrices
        )
        if tiles > MAX_EXTENT or (batch_invariant and tile.slices > 1):
            continue
        layouts = (a.k_contiguous, b.k_contiguous)
        whole = _kernel(tile, card, (a.dtype, b.dtype, out.dtype), layouts)
        yield TiledPlan(whole, problem.k, 1, None)
        if not batch_invariant:
            partial = _kernel(tile, card, (a.dtype, b.dtype, "float32"), layouts)
            for depth in _split_depths(problem, card, tile, tiles):
                yield TiledPlan(partial, depth, ceil_div(problem.k, depth), ReduceSpec(out.dtype))


def tiled_kernels(dtype: str, card: Card) -> list[GemmSpec]:
    layouts = itertools.product((True, False), (True, False))
    return [_kernel(tile, card, (dtype,) * 3, layout) for layout in layouts for tile in TILE_RATES]


def _kernel(
    tile: Tile, card: Card, dtypes: tuple[str, str, str], layouts: tuple[bool, bool]
) -> GemmSpec:
    async_copy = card.has_async_copy and dtypes[:2] == ("float32", "float32")
    return GemmSpec(tile, *dtypes, *layouts, async_copy, card.max_blocks)


def _split_depths(problem: Problem, card: Card, tile: Tile, tiles: int) -> list[int]:
    """Those that give every SM a whole number of blocks, as nearly as may be."""
    most = _MAX_WORKSPACE_FLOATS // (problem.matrices * problem.m * problem.n)
    counts = {min(most, card.sms * blocks // tiles) for blocks in (1, 2, 3, 4, 6, 8, 12)}
    depths = {round_up(ceil_div(problem.k, count), tile.depth) for count in counts if count > 1}
    return sorted((depth for depth in depths if depth < problem.k), reverse=True)
