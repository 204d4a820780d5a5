"""Splits the last wave of a persistent kernel along K, if its tiles would leave most SMs idle.

All tiles of that wave are split alike, so blocks that share an operand still read it together.
Stream-K would balance the SMs exactly, but its blocks work at different places of K, and so lose
that sharing in L2. A second kernel adds the splits, so no block waits for another.
"""

from dataclasses import replace
from typing import NamedTuple

from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.buffers import Workspace
from jax_cutlass._src.kernels.source import Launch
from jax_cutlass._src.kernels.tiled import MAX_WORKSPACE_FLOATS

_MIN_STEPS, _MAX_SPLITS = 4, 16


class LastWave(NamedTuple):
    whole_tiles: int  # So many come before it,
    tiles: int  # and it has so many.
    splits: int
    split_k: int
    partials: Workspace

    def reduce_launch(self, main: Launch, name: str, warps: int, shared_floats: int) -> Launch:
        """Returns the launch of kernel/last_wave_reduce.h, if so many warps share a tile."""
        return replace(
            main,
            name=f"jc_last_wave_reduce_{name}",
            template=f"LastWaveReduce<jc::{main.template}>",
            headers=[*main.headers, "kernel/last_wave_reduce.h"],
            params={
                "partials": self.partials,
                "whole_tiles": self.whole_tiles,
                "tiles": self.tiles,
                "splits": self.splits,
                **{x: main.params[x] for x in ("schedule", "visitor", "epilogue")},
            },
            grid=(self.tiles * warps, 1, 1),
            threads=WARP,
            shared_floats=shared_floats,
            persistent_cluster=0,
        )


def split_last_wave(
    tiles: int, wave: int, k: int, tile_k: int, tile_floats: int
) -> LastWave | None:
    """Returns the splits that fill one wave of that many tiles, or else two, if there are any."""
    rest = tiles % wave
    for waves in (1, 2) if 0 < rest < tiles else ():
        count = min(waves * wave // rest, _MAX_SPLITS)
        split_k = max(ceil_div(k, count * tile_k), _MIN_STEPS) * tile_k
        splits = ceil_div(k, split_k)
        partials = Workspace("partials", splits * rest * tile_floats)
        if splits > waves and partials.floats <= MAX_WORKSPACE_FLOATS:
            return LastWave(tiles - rest, rest, splits, split_k, partials)
    return None
