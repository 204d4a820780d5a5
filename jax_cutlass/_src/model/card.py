"""What the planner knows about a GPU."""

from dataclasses import dataclass

WARP = 32
REGISTERS = 65536  # Of one SM.

_KIB = 1024
# The driver keeps this much of an SM's shared memory for each resident block.
_RESERVED_SHARED_BYTES = _KIB


@dataclass(frozen=True)
class Card:
    arch: str
    sms: int
    lanes: int  # float32 multiply-adds that one SM starts in a cycle.
    shared_bytes: int  # Of one SM.
    max_threads: int  # Resident on one SM.
    memory_bytes_per_cycle: int

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_async_copy(self) -> bool:
        return self.capability >= 80

    @property
    def has_warpgroup_mma(self) -> bool:
        return self.capability == 90

    @property
    def has_double_mma(self) -> bool:
        return self.capability in (80, 90, 100)

    @property
    def max_blocks(self) -> int:
        """Resident on one SM. Of the cards with fewer threads, some hold 24."""
        return 32 if self.max_threads == 2048 else 16

    def fits(self, shared_floats: int) -> bool:
        return 4 * shared_floats + _RESERVED_SHARED_BYTES <= self.shared_bytes

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one SM holds at once."""
        return min(
            self.max_blocks,
            self.max_threads // threads,
            REGISTERS // (threads * registers),
            self.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES),
        )


# A typical card of each architecture. A card that is present corrects the number of SMs.
CARDS = {
    card.capability: card
    for card in (
        Card("sm_75", 40, 64, 64 * _KIB, 1024, 200),
        Card("sm_80", 108, 64, 164 * _KIB, 2048, 1300),
        Card("sm_86", 82, 128, 100 * _KIB, 1536, 500),
        Card("sm_87", 16, 128, 164 * _KIB, 1536, 150),
        Card("sm_89", 128, 128, 100 * _KIB, 1536, 380),
        Card("sm_90a", 132, 128, 228 * _KIB, 2048, 1500),
        Card("sm_100", 148, 128, 228 * _KIB, 2048, 3600),
        Card("sm_103", 148, 128, 228 * _KIB, 2048, 3600),
        Card("sm_120", 170, 128, 100 * _KIB, 1536, 650),
    )
}


def card_named(arch: str) -> Card:
    for card in CARDS.values():
        if arch in (card.arch, f"sm_{card.capability}"):
            return card
    known = ", ".join(card.arch for card in CARDS.values())
    raise ValueError(
        f"jax_cutlass has no kernels for the architecture {arch!r}; name one of {known}"
    )
