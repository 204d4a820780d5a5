"""The platforms that run our kernels, and the GPU that they are planned for."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import jax

from jax_cutlass._src.ir.gpu import GPUS, Gpu, gpu_named
from jax_cutlass._src.kernels.source import Launch, Source
from jax_cutlass._src.runtime import cache, handler
from jax_cutlass._src.runtime.binary import Binary

_ARCH_VARIABLE = "JAX_CUTLASS_ARCH"
PLAN_VARIABLE = "JAX_CUTLASS_PLAN_FOR"


@dataclasses.dataclass(frozen=True)
class Backend:
    gpu: Callable[[], Gpu | str]  # It returns the GPU, or why there is none to plan for.
    compile: Callable[[Source, str], Binary]
    # It returns why these kernels cannot be had, or None if they can.
    why_unavailable: Callable[[Sequence[Launch], Gpu], str | None] = lambda *_: None


def _cuda_devices() -> list[jax.Device]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def _capability(device: jax.Device) -> int:
    return int(device.compute_capability.replace(".", ""))


def _with_real_sms(gpu: Gpu, devices: list[jax.Device]) -> Gpu:
    """Returns `gpu` with the fewest SMs among any devices of its architecture."""
    counts = (device.core_count for device in devices if _capability(device) == gpu.capability)
    return dataclasses.replace(gpu, sms=min(counts, default=gpu.sms))


def _named_by(variable: str) -> Gpu | None:
    try:
        return gpu_named(arch) if (arch := os.environ.get(variable)) else None
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


def _as_planned(real: Gpu) -> Gpu:
    """Returns the GPU to plan for, if kernels are to run on `real`."""
    planned = _named_by(PLAN_VARIABLE)
    if planned is None or planned.arch == real.arch:
        return real
    # No kernel uses an instruction that came after sm_90.
    lacks_instructions = planned.has_wgmma or real.capability < min(planned.capability, 90)
    if lacks_instructions or real.shared_bytes < planned.shared_bytes:
        raise ValueError(
            f"{PLAN_VARIABLE}: {real.arch} lacks the instructions or the shared memory of "
            f"{planned.arch}; name another architecture, or unset the variable"
        )
    return dataclasses.replace(planned, sms=real.sms, stand_in=real.arch)


def _cuda_gpu() -> Gpu | str:
    devices = _cuda_devices()
    if named := _named_by(_ARCH_VARIABLE):
        return _with_real_sms(named, devices)
    # A lowering is not told which device it is for.
    capabilities = set(map(_capability, devices))
    if len(capabilities) != 1:
        found = "GPUs of several architectures" if devices else "no NVIDIA GPU"
        return f"this machine has {found} (set {_ARCH_VARIABLE} to name the target)"
    (capability,) = capabilities
    if capability not in GPUS:
        return f"there are no kernels for sm_{capability}"
    return _as_planned(_with_real_sms(GPUS[capability], devices))


def _cuda_compile(source: Source, arch: str) -> Binary:
    return cache.kernel_binary(source, arch, handler.driver_major())


def _why_cuda_unavailable(launches: Sequence[Launch], gpu: Gpu) -> str | None:
    sources, arch = (launch.source for launch in launches), gpu.target
    return handler.register() or cache.why_unavailable(sources, arch, handler.driver_major())


# The tests add an emulator as "cpu".
BACKENDS = {"cuda": Backend(_cuda_gpu, _cuda_compile, _why_cuda_unavailable)}


def default_platform() -> str:
    """Returns what a program would be planned for if nothing placed it."""
    return "cuda" if os.environ.get(_ARCH_VARIABLE) else local_platform()


def local_platform() -> str:
    """Returns where a program would run if nothing placed it."""
    chosen = jax.config.jax_default_device
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    return "cuda" if platform == "gpu" and _cuda_devices() else str(platform)


def local_gpu() -> Gpu:
    """Returns the GPU that this machine's kernels are for, or raises ValueError with the reason."""
    if (backend := BACKENDS.get(local_platform())) is None:
        raise ValueError(
            "JAX finds no NVIDIA GPU; install the cuda12 or cuda13 extra on a machine with one"
        )
    if isinstance(gpu := backend.gpu(), str):
        raise ValueError(gpu)
    return gpu
