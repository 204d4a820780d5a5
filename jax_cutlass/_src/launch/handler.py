"""Registers the FFI handler with XLA."""

import functools
import re
from pathlib import Path

import jax

from jax_cutlass import _native

TARGET = "jax_cutlass_launch_v1"


def jaxlib_ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]), int(version["MINOR"])


@functools.cache
def register() -> str | None:
    """Returns why the handler cannot be registered, if so.

    XLA rejects a handler that is newer than itself, and loses its whole CUDA back end over it.
    """
    ours, theirs = _native.FFI_VERSION, jaxlib_ffi_version()
    if ours[0] != theirs[0] or ours > theirs:
        return (
            f"jax_cutlass was built for XLA's FFI {ours[0]}.{ours[1]}, but JAX {jax.__version__} "
            f"has {theirs[0]}.{theirs[1]}; reinstall jax_cutlass with pip's build isolation, or "
            "build it against this jaxlib"
        )
    jax.ffi.register_ffi_target(TARGET, _native.handlers(), platform="CUDA")
    return None


def require() -> None:
    if mismatch := register():
        raise RuntimeError(mismatch)


@functools.cache
def driver_major() -> int | None:
    """The CUDA release of this machine's driver. None if it has none."""
    try:
        return _native.driver_version() // 1000
    except RuntimeError:
        return None
