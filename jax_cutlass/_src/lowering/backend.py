"""The platforms that run our kernels, and the card that they are planned for."""

import dataclasses
import os
from collections.abc import Callable

import jax

from jax_cutlass._src.kernels.binary import Binary
from jax_cutlass._src.kernels.cache import kernel_binary
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.launch import handler
from jax_cutlass._src.model.card import CARDS, Card, card_named

_ARCH_VARIABLE = "JAX_CUTLASS_ARCH"


@dataclasses.dataclass(frozen=True)
class Backend:
    card: Callable[[], Card | str]  # The card, or why there is none to plan for.
    compile: Callable[[Source, str], Binary]


def _cuda_devices() -> list[jax.Device]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def _cuda_card() -> Card | str:
    if arch := os.environ.get(_ARCH_VARIABLE):
        try:
            return card_named(arch)
        except ValueError as error:
            raise ValueError(f"{_ARCH_VARIABLE}: {error}") from None
    devices = _cuda_devices()
    # A lowering is not told which device it is for.
    capabilities = {int(device.compute_capability.replace(".", "")) for device in devices}
    if len(capabilities) != 1:
        found = "cards of several architectures" if devices else "no NVIDIA GPU"
        return f"this machine has {found} (set {_ARCH_VARIABLE} to name the target)"
    (capability,) = capabilities
    if capability not in CARDS:
        return f"there are no kernels for sm_{capability}"
    return dataclasses.replace(CARDS[capability], sms=min(device.core_count for device in devices))


def _cuda_compile(source: Source, arch: str) -> Binary:
    handler.require()
    return kernel_binary(source, arch, handler.driver_major())


# The tests add an emulator as "cpu".
BACKENDS = {"cuda": Backend(_cuda_card, _cuda_compile)}


def default_platform() -> str:
    """What a program would be planned for if nothing placed it."""
    return "cuda" if os.environ.get(_ARCH_VARIABLE) else local_platform()


def local_platform() -> str:
    """Where a program would run if nothing placed it."""
    chosen = jax.config.jax_default_device
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    return "cuda" if platform == "gpu" and _cuda_devices() else str(platform)
