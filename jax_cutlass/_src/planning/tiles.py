"""The tiles of the tiled kernel."""

from jax_cutlass._src.model.spec import Tile

# Each with its speed at multiplying, relative to the others, from benchmarks/calibrate.py.
# fmt: off
TILE_RATES = {
    #    rows columns depth thread  lanes slices stages blocks
    Tile(64,  128,    16,   8, 8,   4,    1,     2,     4): 0.957,
    Tile(64,  128,    32,   8, 16,  4,    4,     3,     1): 0.869,
    Tile(64,  64,     16,   8, 8,   4,    1,     2,     8): 1.06,
    Tile(64,  64,     32,   8, 8,   4,    4,     3,     2): 0.911,
    Tile(32,  128,    32,   8, 8,   4,    4,     3,     2): 0.956,
    Tile(32,  64,     64,   8, 8,   4,    8,     3,     1): 0.933,
    Tile(128, 32,     32,   8, 8,   8,    4,     3,     2): 0.884,
    Tile(32,  32,     32,   4, 4,   4,    1,     2,     12, k_major=True): 0.941,
    Tile(32,  16,     16,   4, 4,   8,    1,     2,     20, k_major=True): 1.16,
    Tile(128, 16,     16,   4, 4,   8,    1,     3,     6, k_major=True): 0.742,
    Tile(32,  16,     64,   4, 4,   8,    4,     4,     4, k_major=True): 0.749,
    Tile(16,  32,     64,   4, 4,   4,    4,     4,     4, k_major=True): 0.818,
    Tile(16,  128,    32,   4, 4,   4,    1,     3,     3, k_major=True): 0.823,
}
# fmt: on

# For values of 8 and of 16 bytes, by their size in floats. The rates are fitted to complex64.
# fmt: off
WIDE_TILE_RATES = {
    2: {
        Tile(32, 64,  16, 4, 4, 4, 1, 2, 4): 1.03,
        Tile(16, 128, 16, 4, 4, 4, 1, 3, 3): 1.08,
        Tile(32, 16,  16, 4, 4, 8, 1, 2, 12): 1.2,
    },
    4: {Tile(32, 64, 8, 4, 4, 4, 1, 2, 2): 1.0},
}
# fmt: on
