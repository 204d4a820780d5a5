"""The plans that the tiled kernel offers for a problem: each tile, with each useful split of K."""

import dataclasses
import itertools
from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.function import Output
from jax_cutlass._src.model.plan import TiledPlan, ceil_div, tile_count
from jax_cutlass._src.model.problem import MAX_EXTENT, Problem, sum_dtype
from jax_cutlass._src.model.spec import GemmSpec, MmaSpec, ReduceSpec, Tile
from jax_cutlass._src.planning.splits import partial_sums, split_depths
from jax_cutlass._src.planning.tiles import TILE_RATES, WIDE_TILE_RATES

# Half of a narrower row does not cover the banks of shared memory.
_MIN_PAIR_COLUMNS = 64
# A thread's copies of a semiring's function must fit the instruction cache, and its registers.
_MAX_STEP_INSTRUCTIONS = 1024


def tiled_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[TiledPlan]:
    """With one slice and one split, every tile adds a row's terms in the same order."""
    dtypes = (problem.a.dtype, problem.b.dtype)
    layouts = (problem.a.k_contiguous, problem.b.k_contiguous)
    pair = problem.accumulators == 2
    term = problem.terms.function if problem.terms else None
    if term and problem.swapped:
        term = term.exchanged()
    most_cells = max(16, _MAX_STEP_INSTRUCTIONS // (term.instructions + 1 if term else 1))
    for tile in WIDE_TILE_RATES.get(problem.words, TILE_RATES):
        if (
            tile.thread_rows * tile.thread_columns <= most_cells
            and not (batch_invariant and tile.slices > 1)
            and not (pair and tile.columns < _MIN_PAIR_COLUMNS)
        ):
            kernel = _kernel(tile, card, (*dtypes, problem.output), layouts)
            kernel = dataclasses.replace(
                kernel, ragged=problem.ragged, term=term, reduce=problem.reduce
            )
            may_split = not (batch_invariant or problem.groups)
            yield from plans_of(kernel, problem, card, may_split=may_split)


def plans_of(
    kernel: GemmSpec | MmaSpec, problem: Problem, card: Card, *, may_split: bool
) -> Iterator[TiledPlan]:
    whole = TiledPlan(kernel, problem.k, 1, None)
    if (tiles := tile_count(problem, whole)) > MAX_EXTENT or not card.fits(kernel.shared_floats):
        return
    yield whole
    # These give every SM a whole number of blocks, as nearly as may be.
    counts = (card.sms * blocks // tiles for blocks in (1, 2, 3, 4, 6, 8, 12) if may_split)
    if depths := split_depths(problem, counts, kernel.tile.depth):
        partial = dataclasses.replace(kernel, out=partial_sums(problem))
        for depth in depths:
            reduce = ReduceSpec(problem.output, problem.reduce)
            yield TiledPlan(partial, depth, ceil_div(problem.k, depth), reduce)


def tiled_kernels(dtype: str, card: Card) -> list[GemmSpec]:
    layouts = itertools.product((True, False), (True, False))
    return [_kernel(tile, card, (dtype,) * 3, layout) for layout in layouts for tile in TILE_RATES]


def _kernel(
    tile: Tile, card: Card, dtypes: tuple[str, str, Output], layouts: tuple[bool, bool]
) -> GemmSpec:
    async_copy = card.has_async_copy and all(sum_dtype(dtype) == dtype for dtype in dtypes[:2])
    return GemmSpec(tile, *dtypes, *layouts, async_copy, card.max_blocks)
