"""How a quantised matrix is stored. docs/formats.md defines the format."""

from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import NIBBLE_TYPES

WHOLE = -1  # A block of this size spans its axis.
SCALE_GRAIN = 16  # Kernels take blocks that are multiples of one wgmma's K.

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# A code of these types indexes 16 values. NF4's are quantiles of a normal distribution, with the
# bits that bitsandbytes gives them.
# fmt: off
CODEBOOKS = {
    "float4_e2m1fn": (*_E2M1, *(-value for value in _E2M1)),
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}
# fmt: on


def block_count(size: int, block: int) -> int:
    return 1 if block == WHOLE else -(-size // block)


class Packing(NamedTuple):
    """The type of the codes of a (K, N) matrix, and the rows and columns that share a scale."""

    codes: str
    block: tuple[int, int]

    @property
    def bits(self) -> int:
        return 4 if self.codes in NIBBLE_TYPES else 8

    @property
    def run(self) -> int:
        """Returns how many consecutive values of a column are stored together."""
        return 32 if self.bits == 4 else 128

    @property
    def run_elements(self) -> int:
        """Returns how many stored elements hold a run: words for 4-bit codes, and else bytes."""
        return 4 if self.bits == 4 else 128
