"""The plans that the mma.sync kernel offers for a problem."""

from collections.abc import Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.function import NARROW_TYPES
from jax_cutlass._src.model.plan import TiledPlan
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.model.spec import USUAL_LAYOUTS, MmaSpec, MmaTile
from jax_cutlass._src.planning.tiled import plans_of

# fmt: off
MMA_TILES = (
    #       rows columns depth warp  slices stages blocks
    MmaTile(16,  16,     32,   16, 16, 1,   2,     28),
    MmaTile(16,  32,     32,   16, 16, 1,   2,     16),
    MmaTile(16,  64,     64,   16, 16, 1,   2,     6),
    MmaTile(32,  32,     32,   16, 32, 1,   2,     12),
    MmaTile(32,  32,     64,   16, 16, 1,   3,     7),
    MmaTile(64,  16,     32,   32, 16, 1,   2,     10),
    MmaTile(128, 16,     32,   32, 16, 1,   2,     5),
    MmaTile(64,  32,     32,   32, 32, 1,   2,     8),
    MmaTile(64,  64,     64,   32, 32, 1,   2,     4),
    MmaTile(32,  32,     128,  32, 16, 4,   3,     3),
    MmaTile(16,  16,     256,  16, 16, 8,   4,     2),
)

# Each with its speed at multiplying, as the SIMT tiles have.
DOUBLE_TILE_RATES = {
    "float64": {
        MmaTile(128, 64, 16, 32, 32, 1, 3, 2): 1.2,
        MmaTile(64,  64, 16, 32, 32, 1, 3, 3): 1.4,
        MmaTile(32,  32, 32, 16, 16, 1, 3, 4): 1.3,
        MmaTile(16,  64, 32, 16, 16, 1, 3, 3): 1.3,
        MmaTile(16,  16, 16, 16, 16, 1, 2, 20): 1.3,
    },
    "complex128": {
        MmaTile(64,  64, 8,  32, 32, 1, 3, 2): 1.25,
        MmaTile(32,  32, 16, 16, 16, 1, 3, 4): 1.4,
        MmaTile(16,  16, 8,  16, 16, 1, 2, 16): 1.4,
    },
}
# fmt: on
# The others gain nothing from splitting K.
SPLITTING_MMA_TILES = tuple(tile for tile in MMA_TILES if tile.slices > 1 or tile.columns == 64)


def mma_plans(problem: Problem, card: Card) -> Iterator[TiledPlan]:
    a, b = problem.a, problem.b
    if a.dtype in NARROW_TYPES and problem.accumulators == 1:
        for tile in MMA_TILES:
            kernel = MmaSpec(tile, a.dtype, b.dtype, problem.output, a.k_contiguous, b.k_contiguous)
            yield from plans_of(kernel, problem, card, may_split=tile in SPLITTING_MMA_TILES)


def double_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[TiledPlan]:
    """Without splits, every tile adds a row's terms in the same order."""
    a, b = problem.a, problem.b
    for tile in DOUBLE_TILE_RATES[a.dtype]:
        kernel = MmaSpec(tile, a.dtype, b.dtype, problem.output, a.k_contiguous, b.k_contiguous)
        yield from plans_of(kernel, problem, card, may_split=not batch_invariant)


def mma_kernels(dtype: str) -> list[MmaSpec]:
    """All that plain products with at most one transposed operand can need."""
    outputs = [(tile, dtype) for tile in MMA_TILES] + [(t, "float32") for t in SPLITTING_MMA_TILES]
    return [
        MmaSpec(tile, dtype, dtype, out, *layout)
        for tile, out in outputs
        for layout in USUAL_LAYOUTS
    ]
