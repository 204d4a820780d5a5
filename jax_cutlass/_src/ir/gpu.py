"""What the planner knows about a GPU."""

from dataclasses import dataclass

from jax_cutlass._src.ir.sizes import round_up

WARP = 32
VECTOR_BYTES = 16  # A thread loads or stores at most this much at once.
SECTOR_BYTES = 32  # L2 and memory move data in units of this size.

_REGISTERS = 65536  # One SM has this many.
_THREAD_REGISTERS = 256  # A thread takes at most this many.
_KIB = 1024
# The driver keeps this much of an SM's shared memory for each resident block.
_RESERVED_SHARED_BYTES = _KIB
_ON = " on "


@dataclass(frozen=True)
class Gpu:
    """An architecture, with the resources of each SM."""

    arch: str
    sms: int
    fma_per_cycle: int  # In float32.
    shared_bytes: int
    max_threads: int
    memory_bytes_per_cycle: int  # This is the bandwidth of the whole device.
    # An SM's tensor cores multiply this many bytes of one operand's values in a cycle. GeForce
    # cards reach half of it with float32 accumulators.
    tensor_core_bytes: int
    is_timed: bool = False  # Whether the cost models are fitted to timings on this architecture.
    # Whether it may get the kernels that suit only certain sizes, of which the wheel has none.
    compiles_sizes: bool = True
    # With this, its kernels are compiled for the architecture that stands in for it.
    stand_in: str | None = None

    @property
    def target(self) -> str:
        """Returns what its kernels are compiled for. `architectures` reads it."""
        return f"{self.arch}{_ON}{self.stand_in}" if self.stand_in else self.arch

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
        return shared_floats <= self.shared_floats(1)

    def shared_floats(self, blocks: int) -> int:
        """Returns the shared memory that each of so many blocks on one SM may have."""
        return (self.shared_bytes // blocks - _RESERVED_SHARED_BYTES) // 4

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
        Gpu("sm_75", 40, 64, 64 * _KIB, 1024, 200, 512),
        Gpu("sm_80", 108, 64, 164 * _KIB, 2048, 1300, 2048),
        Gpu("sm_86", 82, 128, 100 * _KIB, 1536, 500, 1024),
        Gpu("sm_87", 16, 128, 164 * _KIB, 1536, 150, 2048),
        Gpu("sm_89", 128, 128, 100 * _KIB, 1536, 380, 1024),
        Gpu("sm_90a", 132, 128, 228 * _KIB, 2048, 1500, 4096, is_timed=True),
        Gpu("sm_100", 148, 128, 228 * _KIB, 2048, 3600, 8192),
        Gpu("sm_103", 148, 128, 228 * _KIB, 2048, 3600, 8192),
        Gpu("sm_120", 170, 128, 100 * _KIB, 1536, 650, 1024),
        Gpu("sm_121", 48, 128, 100 * _KIB, 1536, 110, 1024),
    )
}


def blocks_with_registers(threads: int, registers: int) -> int:
    """Returns how many blocks fit an SM's registers, which a thread gets in units of 8."""
    return _REGISTERS // (round_up(registers, 8) * threads)


def blocks_with_all_registers(threads: int) -> int:
    """Returns how many blocks an SM holds if each thread has all the registers that it may."""
    return blocks_with_registers(threads, _THREAD_REGISTERS)


def gpu_named(arch: str) -> Gpu:
    for gpu in GPUS.values():
        if arch in (gpu.arch, f"sm_{gpu.capability}"):
            return gpu
    known = ", ".join(gpu.arch for gpu in GPUS.values())
    raise ValueError(
        f"jax_cutlass has no kernels for the architecture {arch!r}; name one of {known}"
    )


def architectures(target: str) -> tuple[str, str]:
    """Returns the architecture whose code a target has, and the one whose GPUs run it."""
    planned, _, stand_in = target.partition(_ON)
    return planned, stand_in or planned
