from jax_cutlass._src.model.spec import Tile
TILES = (Tile(128,128,16,16,8,4,1,3,2), Tile(64,64,32,8,8,4,2,3,3), Tile(32,32,16,4,4,4,1,2,16), Tile(16,32,128,4,4,4,8,4,1))
