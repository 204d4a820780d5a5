"""What the planner knows about a GPU."""

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16  # A thread loads or stores at most this much at once.
SECTOR_BYTES = 32  # L2 and memory move data in units of this size.

_REGISTERS = 65536  # One SM has this many.
_KIB = 1024
# The driver keeps this much of an SM's shared memory for each resident block.
_RESERVED_SHARED_BYTES = _KIB


@dataclass(frozen=True)
class Gpu:
    """An architecture, with the resources of each SM."""

    arch: str
    sms: int
    fma_per_cycle: int  # In float32.
    shared_bytes: int
    max_threads: int
    memory_bytes_per_cycle: int  # This is the bandwidth of the whole device.
    # Whether it may get the kernels that suit only certain sizes, of which the wheel has none.
    compiles_sizes: bool = True

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_cp_async(self) -> bool:
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_float64_mma(self) -> bool:
        return self.capability in (80, 90, 100)

    @property
    def max_blocks(self) -> int:
        """Returns how many blocks an SM holds on every GPU with as many threads."""
        return 32 if self.max_threads == 2048 else 16

    def fits(self, shared_floats: int) -> bool:
        """Returns whether a block may have that much shared memory."""
        return 4 * shared_floats + _RESERVED_SHARED_BYTES <= self.shared_bytes

    def occupancy(self, threads: int, min_blocks: int, shared_floats: int) -> int:
        """Returns how many blocks of a kernel with these launch bounds one SM holds at once."""
        registers = min(255, _REGISTERS // (threads * min_blocks) // 8 * 8)
        return min(
            self.max_blocks,
            self.max_threads // threads,
            _REGISTERS // (threads * registers),
            self.shared_bytes // (4 * shared_floats + _RESERVED_SHARED_BYTES),
        )


# This is a typical GPU of each architecture. One that is present corrects the number of SMs.
GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu("sm_75", 40, 64, 64 * _KIB, 1024, 200),
        Gpu("sm_80", 108, 64, 164 * _KIB, 2048, 1300),
        Gpu("sm_86", 82, 128, 100 * _KIB, 1536, 500),
        Gpu("sm_87", 16, 128, 164 * _KIB, 1536, 150),
        Gpu("sm_89", 128, 128, 100 * _KIB, 1536, 380),
        Gpu("sm_90a", 132, 128, 228 * _KIB, 2048, 1500),
        Gpu("sm_100", 148, 128, 228 * _KIB, 2048, 3600),
        Gpu("sm_103", 148, 128, 228 * _KIB, 2048, 3600),
        Gpu("sm_120", 170, 128, 100 * _KIB, 1536, 650),
    )
}


def gpu_named(arch: str) -> Gpu:
    for gpu in GPUS.values():
        if arch in (gpu.arch, f"sm_{gpu.capability}"):
            return gpu
    known = ", ".join(gpu.arch for gpu in GPUS.values())
    raise ValueError(
        f"jax_cutlass has no kernels for the architecture {arch!r}; name one of {known}"
    )
