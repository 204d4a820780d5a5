"""The plans that Hopper's tensor-core kernel offers for a problem."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.function import NARROW_TYPES
from jax_cutlass._src.model.packing import BYTE_TYPES, FP8_TYPES
from jax_cutlass._src.model.plan import HopperPlan, ceil_div, round_up, tile_count
from jax_cutlass._src.model.problem import (
    BATCH_AXES,
    ELEMENT_BYTES,
    MAX_EXTENT,
    TMA_BYTES,
    Operand,
    Problem,
    Repacking,
)
from jax_cutlass._src.model.spec import (
    LINE_BYTES,
    USUAL_LAYOUTS,
    HopperSpec,
    HopperTile,
    ReduceSpec,
    TransposeSpec,
)
from jax_cutlass._src.planning.splits import partial_sums, split_depths

HOPPER_TILES = (
    HopperTile(128, 256, ping_pong=False, cluster=2),
    HopperTile(128, 256, ping_pong=False, cluster=1),
    HopperTile(128, 192, ping_pong=False, cluster=1),
    HopperTile(192, 192, ping_pong=False, cluster=1),
    HopperTile(128, 128, ping_pong=False, cluster=1),
    HopperTile(128, 64, ping_pong=False, cluster=1),
    HopperTile(128, 192, ping_pong=True, cluster=2),
    HopperTile(128, 192, ping_pong=True, cluster=1),
    HopperTile(128, 128, ping_pong=True, cluster=1),
    HopperTile(64, 256, ping_pong=True, cluster=1),
    HopperTile(64, 192, ping_pong=True, cluster=1),
    HopperTile(64, 128, ping_pong=True, cluster=1),
    HopperTile(64, 64, ping_pong=True, cluster=1),
)
# The others gain nothing from splitting K.
SPLITTING_TILES = (
    HopperTile(128, 192, ping_pong=False, cluster=1),
    HopperTile(128, 128, ping_pong=False, cluster=1),
    HopperTile(128, 64, ping_pong=False, cluster=1),
    HopperTile(64, 128, ping_pong=True, cluster=1),
    HopperTile(64, 64, ping_pong=True, cluster=1),
)

# fp8 needs registers for two sets of sums, and a tile must lie in one block of scales.
FP8_TILES = (
    HopperTile(256, 128, ping_pong=False, cluster=2),
    HopperTile(256, 128, ping_pong=False, cluster=1),
    HopperTile(128, 128, ping_pong=False, cluster=1),
    HopperTile(128, 64, ping_pong=False, cluster=1),
    HopperTile(64, 128, ping_pong=True, cluster=1),
    HopperTile(64, 64, ping_pong=True, cluster=1),
)

# Three passes need registers for several sets of sums. The narrow tile's error measures below that
# of XLA's own kernels. The wide one's is a tenth of cuBLAS's, which XLA calls if no side is short.
COMPENSATED_TILE = HopperTile(128, 64, ping_pong=False, cluster=1)
WIDE_THREE_PASS_TILES = (
    HopperTile(128, 128, ping_pong=False, cluster=2),
    HopperTile(128, 128, ping_pong=False, cluster=1),
)
_LONG_SIDE = 2048

# For ragged products, each with a factor on its estimate, set by hand so that the planner ranks
# them as an H100 did. The others never gained 3%. Clusters lose whichever operand they share, and
# large tiles share out groups of uneven depth badly.
RAGGED_TILES = {
    "rows": {
        HopperTile(128, 256, ping_pong=False, cluster=1): 1.02,
        HopperTile(128, 128, ping_pong=False, cluster=1): 1.1,
        HopperTile(128, 192, ping_pong=True, cluster=1): 1.0,
        HopperTile(128, 128, ping_pong=True, cluster=1): 1.05,
        HopperTile(64, 256, ping_pong=True, cluster=1): 1.05,
        HopperTile(64, 128, ping_pong=True, cluster=1): 1.1,
        HopperTile(64, 64, ping_pong=True, cluster=1): 1.1,
    },
    "depth": {
        HopperTile(128, 256, ping_pong=False, cluster=1): 1.2,
        HopperTile(128, 128, ping_pong=False, cluster=1): 1.1,
        HopperTile(128, 192, ping_pong=True, cluster=1): 0.95,
        HopperTile(128, 128, ping_pong=True, cluster=1): 1.0,
        HopperTile(64, 64, ping_pong=True, cluster=1): 1.1,
    },
}

_MIN_PART_COLUMNS = 64  # One chunk of a swizzled tile.
MIN_STAGES = 3


def hopper_obstacle(problem: Problem) -> str | None:
    if problem.quantization:
        if max(16, ceil_div(problem.k, LINE_BYTES)) * problem.n > MAX_EXTENT:
            return "quantised matrices so large"
    elif problem.a.dtype != problem.b.dtype:
        return "operands of two types"
    if len(problem.batch) >= BATCH_AXES:  # A tensor map has one fewer than a problem may.
        return "four batch axes that do not merge"
    return None


def hopper_plans(problem: Problem, card: Card, batch_invariant: bool) -> Iterator[HopperPlan]:
    """Without splits, every tile adds a row's terms in the same order."""
    if hopper_obstacle(problem):
        return
    tiles = _tiles(problem, batch_invariant)
    # The left operand's low part comes first, so that no layout changes the bits.
    low_first = ("b" if problem.swapped else "a") * problem.three_pass
    scaled = bool(problem.quantization and problem.quantization.lhs_block)
    for a, b, exchanged in _operand_forms(problem):
        if not (a.suits_tma(0) and b.suits_tma(0)):
            continue
        layouts = (a.k_contiguous, b.k_contiguous)
        for tile in tiles:
            kernel = HopperSpec(
                tile,
                a.dtype,
                b.dtype,
                problem.output,
                *layouts,
                exchanged,
                problem.ragged,
                scaled,
                low_first,
            )
            if _exists(kernel, problem.accumulators):
                whole = HopperPlan(kernel, problem.k, 1, None, a, b, card.sms // tile.cluster)
                yield from dealt_out(
                    whole, problem, tile in SPLITTING_TILES and not batch_invariant
                )


def hopper_kernels(dtype: str) -> list[HopperSpec]:
    """All that plain products with at most one transposed operand can need."""
    forms = [(*layout, False) for layout in USUAL_LAYOUTS]
    if dtype not in NARROW_TYPES:
        forms = [(True, True, False), (False, True, False), (True, False, True)]
    outputs = [(tile, dtype) for tile in HOPPER_TILES] + [(t, "float32") for t in SPLITTING_TILES]
    kernels = (
        HopperSpec(tile, dtype, dtype, out, *form) for tile, out in outputs for form in forms
    )
    return [kernel for kernel in dict.fromkeys(kernels) if _exists(kernel, 1)]


def _tiles(problem: Problem, batch_invariant: bool) -> Iterable[HopperTile]:
    if problem.three_pass:
        large = min(problem.m, problem.n, problem.k) >= _LONG_SIDE and not batch_invariant
        return WIDE_THREE_PASS_TILES if large else [COMPENSATED_TILE]
    dense = FP8_TILES if problem.a.dtype in FP8_TYPES else HOPPER_TILES
    return RAGGED_TILES.get(problem.ragged, dense)


def _operand_forms(problem: Problem) -> Iterator[tuple[Operand, Operand, bool]]:
    """A and B as a kernel may take them, and whether it exchanges them.

    Of float32 operands, only the kernel's first may run across K, through registers. Of
    bytes, neither may.
    """

    def form(turn_a: bool, turn_b: bool, exchanged: bool) -> tuple[Operand, Operand, bool]:
        a = mappable(problem.a, problem.m, problem.k, turn_a and not problem.a.k_contiguous)
        b = mappable(problem.b, problem.n, problem.k, turn_b and not problem.b.k_contiguous)
        return a, b, exchanged

    if problem.three_pass:
        a, b, _ = form(False, False, False)
        yield a, _split(problem, problem.b, problem.n), False
        if problem.accumulators == 1:
            yield _split(problem, problem.a, problem.m), b, True
        return
    if problem.a.dtype in BYTE_TYPES:
        a, b, _ = form(True, True, False)
        yield a, problem.b if problem.quantization else b, False
        return
    wide = problem.a.dtype not in NARROW_TYPES
    if wide and problem.ragged == "depth":  # B as kernel/group_transpose.h leaves it.
        depth = TransposeSpec.depth
        turned = Operand(problem.b.dtype, depth, (depth * problem.n,), k_contiguous=True)
        yield form(False, False, False)[0], turned, False
        return
    yield form(False, wide, False)
    if wide and not problem.b.k_contiguous and problem.accumulators == 1:
        yield form(True, False, True)


def _split(problem: Problem, operand: Operand, lines: int) -> Operand:
    """Either part, as kernel/operand_split.h leaves it."""
    pitch, batch = round_up(problem.k, LINE_BYTES // 4), problem.own_batch(operand)
    strides = (pitch * lines * math.prod(batch[:i]) * (size > 1) for i, size in enumerate(batch))
    return Operand(operand.dtype, pitch, tuple(strides), k_contiguous=True)


def _exists(kernel: HopperSpec, accumulators: int) -> bool:
    tile = kernel.tile
    if kernel.through_registers and tile.ping_pong:
        return False
    if kernel.a == "int8" and tile.ping_pong and tile.cluster > 1:
        return False  # It spills registers, and loses to the same tile without a cluster.
    if kernel.group == 1 and kernel.warp_tiles > 1:
        return False  # Too few registers are left for so many arrays.
    whole_chunks = tile.columns % (_MIN_PART_COLUMNS * accumulators) == 0
    return kernel.stages >= MIN_STAGES and (whole_chunks or kernel.compensated)


def dealt_out(whole: HopperPlan, problem: Problem, may_split: bool) -> Iterator[HopperPlan]:
    """`whole` has all of the card's clusters, and no split."""
    items = tile_count(problem, whole)
    if items > MAX_EXTENT:
        return
    yield dataclasses.replace(whole, clusters=min(whole.clusters, items))
    if problem.groups or not may_split:
        return
    counts = (whole.clusters // items, 2 * whole.clusters // items)
    for depth in split_depths(problem, counts, whole.kernel.depth):
        splits = ceil_div(problem.k, depth)
        partial = dataclasses.replace(whole.kernel, out=partial_sums(problem))
        clusters = min(whole.clusters, items * splits)
        reduce = ReduceSpec(problem.output, in_float64=problem.three_pass)
        yield HopperPlan(partial, depth, splits, reduce, whole.a, whole.b, clusters)


def mappable(operand: Operand, outer: int, depth: int, turned: bool) -> Operand:
    """Repacked if it is to be turned along K, or if TMA cannot step between its lines."""
    size = ELEMENT_BYTES[operand.dtype]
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
