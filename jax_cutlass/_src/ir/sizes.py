"""Arithmetic on sizes, and the largest that kernels take."""

# Kernels count rows, columns, K and blocks in 32 bits, and step a few tiles past an end.
MAX_EXTENT = 2**31 - 2**16
# kernel/group_table.h must hold them in any GPU's shared memory.
MAX_GROUPS = 4096
# For up to MAX_LISTED_ROWS rows, kernel/counting_sort.h also lists a ragged product's tiles, in
# place of kernel/group_table.h. Each of those tiles has at most LISTED_TILE_ROWS rows.
MAX_LISTED_ROWS, LISTED_TILE_ROWS = 256, 64
TILE_ENTRY_WORDS = 4  # GroupRows in tile/schedule.h has this many.


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
