"""The launches of kernel/counting_sort.h, which sorts rows by their groups."""

from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.ir.sizes import LISTED_TILE_ROWS, ceil_div, round_up
from jax_cutlass._src.kernels import params
from jax_cutlass._src.kernels.buffers import Argument, Result, Workspace
from jax_cutlass._src.kernels.source import Launch

_WARPS = 8
_WORDS_PER_GROUP = _WARPS + 2
# Their counters fit into the 48 KB of shared memory that every GPU gives a block.
MAX_KEYS = 12 * 1024 // _WORDS_PER_GROUP
# Each block adds up the counts of all others, so more of them would take longer.
_MAX_BLOCKS = 128
_MIN_WARP_ROWS = 4 * WARP  # One block sorts so many rows for each warp sooner than two launches do.


def launches(keys: Argument, groups: int, divisor: int, table_groups: int) -> list[Launch]:
    """Returns kernels whose results are the order, its tokens, its inverse, the sizes and a table.

    The table has the tiles of so many groups. It is left out if that is 0.
    """
    warp_rows = round_up(ceil_div(keys.size, _WARPS * _MAX_BLOCKS), WARP)
    warp_rows = max(warp_rows, min(_MIN_WARP_ROWS, round_up(ceil_div(keys.size, _WARPS), WARP)))
    blocks = ceil_div(keys.size, _WARPS * warp_rows)
    tile_rows = LISTED_TILE_ROWS if table_groups else 0
    members: params.Struct = {
        "keys": keys,
        "block_counts": Workspace("counts", blocks * groups),
        **{
            name: Result(i)
            for i, name in enumerate(("order", "tokens", "places", "sizes", "table"))
        },
        "table_groups": table_groups,
        "rows": keys.size,
        "groups": groups,
        "warp_rows": warp_rows,
        "blocks": blocks,
        "token_keys": params.divisor(divisor),
    }
    return [
        Launch(
            name="jc_count_keys" if only_counts else "jc_counting_sort",
            template="CountingSort<Config>",
            headers=["kernel/counting_sort.h"],
            config={"kThreads": _WARPS * WARP, "kOnlyCounts": only_counts, "kTileRows": tile_rows},
            params=members,
            grid=(blocks, 1, 1),
            threads=_WARPS * WARP,
            shared_floats=_WORDS_PER_GROUP * groups,
            dynamic_shared=True,
        )
        for only_counts in ([True, False] if blocks > 1 else [False])
    ]
