"""The tiles of the tensor-core kernels that this run's GPU has."""

from jax_cutlass._src.kernels.families import dequantizing, hopper, multistage
from tests.support import gpu

if gpu().has_wgmma:
    TILES, RAGGED_TILES, DEQUANTIZING_TILES = hopper.TILES, hopper.RAGGED_TILES, dequantizing.TILES
    PAIR_TILES = [tile for tile in TILES if tile.n % 128 == 0]
else:
    # A GPU with little shared memory has no room for the largest stages.
    TILES = [x for x in multistage.operands.TILES if gpu().fits(3 * (x.m + x.n) * x.k_bytes // 4)]
    RAGGED_TILES, DEQUANTIZING_TILES = dict.fromkeys("mk", TILES), multistage.dequantizing.TILES
    PAIR_TILES = [tile for tile in TILES if tile.warp_n == 128]


def is_ping_pong(tile):
    return getattr(tile, "ping_pong", False)


def takes(tile, dtype):
    """The widest warps of the multistage kernel have too few registers for TF32."""
    return dtype != "float32" or getattr(tile, "warp_m", 0) != 32 or tile.warp_n != 128
