"""The tiles of the tiled kernel."""

from jax_cutlass._src.model.spec import Tile

# Each with the share of the peak rate at which it multiplies, from benchmarks/calibrate.py.
# fmt: off
TILE_RATES = {
    #    rows columns depth thread  lanes slices stages blocks
    Tile(128, 256,    16,   8, 16,  4,    1,     3,     1): 0.827,
    Tile(128, 128,    16,   8, 8,   4,    1,     3,     2): 0.869,
    Tile(64,  128,    16,   8, 8,   4,    1,     2,     4): 0.984,
    Tile(64,  128,    32,   8, 16,  4,    4,     3,     1): 0.881,
    Tile(64,  64,     16,   8, 8,   4,    1,     2,     8): 1.13,
    Tile(64,  64,     32,   8, 8,   4,    4,     3,     2): 0.947,
    Tile(32,  128,    32,   8, 8,   4,    4,     3,     2): 1.01,
    Tile(32,  64,     64,   8, 8,   4,    8,     3,     1): 0.979,
    Tile(128, 32,     32,   8, 8,   8,    4,     3,     2): 0.933,
    Tile(32,  32,     32,   4, 4,   4,    1,     2,     12, k_major=True): 1.05,
    Tile(32,  16,     16,   4, 4,   8,    1,     2,     20, k_major=True): 1.55,
    Tile(128, 16,     16,   4, 4,   8,    1,     3,     6, k_major=True): 1.0,
    Tile(32,  16,     64,   4, 4,   8,    4,     4,     4, k_major=True): 0.852,
    Tile(16,  32,     64,   4, 4,   4,    4,     4,     4, k_major=True): 0.974,
    Tile(16,  128,    32,   4, 4,   4,    1,     3,     3, k_major=True): 0.974,
}
# fmt: on
