"""Compiles a kernel with NVRTC, which needs neither a toolkit nor a GPU.

NVIDIA's Python bindings always take the newest NVRTC that is installed, whose cubins the driver may
be unable to load. So the library is loaded here, by its CUDA release.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from jax_cutlass._src.ir.gpu import architectures, gpu_named
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime.files import COMPILER_FLAGS, include_directory

# Where NVIDIA's wheel for each CUDA release puts the library.
_WHEEL_DIRECTORIES = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
CUDA_MAJORS = tuple(_WHEEL_DIRECTORIES)  # The newest comes first.


class UnavailableError(RuntimeError):
    """No installed NVRTC can compile for this GPU and driver."""


@functools.cache
def _library(major: int) -> ctypes.CDLL | OSError:
    """Returns NVRTC from its wheel or else from the system, as JAX does, or why neither loads."""
    name = f"libnvrtc.so.{major}"
    wheels = (Path(entry, _WHEEL_DIRECTORIES[major], name) for entry in sys.path)
    path = next(filter(os.path.exists, wheels), None)
    try:
        # NVRTC 13.0 does not find the builtins that lie beside it in its wheel.
        for builtins in path.parent.glob("libnvrtc-builtins.so.13.0") if path else ():
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path or name))
    except OSError as error:
        return error


def _newest_installed(limit: int = CUDA_MAJORS[0]) -> int | None:
    majors = (major for major in CUDA_MAJORS if major <= limit)
    return next((major for major in majors if isinstance(_library(major), ctypes.CDLL)), None)


def target_major(driver_major: int | None) -> int:
    """Returns the newest CUDA release whose cubins a program may embed.

    That is the release of JAX's CUDA plugin, or without one, of NVRTC. An older driver lowers it.
    A newer driver does not raise it, because an exported program runs on other machines.
    """
    plugins = (
        major for major in CUDA_MAJORS if importlib.util.find_spec(f"jax_cuda{major}_plugin")
    )
    installed = next(plugins, None) or _newest_installed() or CUDA_MAJORS[0]
    return min(installed, driver_major or installed)


def compiler_major(arch: str, driver_major: int | None) -> int:
    """Returns the CUDA release of the NVRTC to compile with, or raises `UnavailableError`."""
    target = target_major(driver_major)
    if target not in CUDA_MAJORS:
        raise UnavailableError(
            f"the driver is for CUDA {target}; install one for CUDA {CUDA_MAJORS[-1]} or later"
        )
    remedy = f'install jax_cutlass with the "cuda{target}" extra'
    major = _newest_installed(target)
    if major is None:
        if target == driver_major and (newer := _newest_installed()):
            raise UnavailableError(
                f"the driver is for CUDA {target} and cannot load what NVRTC {newer} compiles; "
                f"{remedy}, or update the driver"
            )
        raise UnavailableError(
            f"jax_cutlass must compile a kernel, but NVRTC does not load ({_library(target)}); "
            f"{remedy}"
        )
    nvrtc = _loaded(major)
    if gpu_named(architectures(arch)[1]).capability not in _capabilities(nvrtc):
        raise UnavailableError(
            f"NVRTC {_version(nvrtc)} is too old for {arch}; {remedy}, which upgrades it"
        )
    return major


def toolchain(driver_major: int | None) -> tuple[int, str | None]:
    """Returns the target CUDA release and the version of its NVRTC, for a cache's key."""
    target = target_major(driver_major)
    major = _newest_installed(target)
    return target, _version(_loaded(major)) if major else None


def _loaded(major: int) -> ctypes.CDLL:
    library = _library(major)
    if isinstance(library, OSError):
        raise UnavailableError(f"NVRTC does not load ({library})")
    return library


def _version(nvrtc: ctypes.CDLL) -> str:
    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _capabilities(nvrtc: ctypes.CDLL) -> list[int]:
    count = c_int()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    capabilities = (c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(capabilities)
    return list(capabilities)


def _output(nvrtc: ctypes.CDLL, program: c_void_p, name: str) -> bytes:
    """Returns the program's "CUBIN" or "ProgramLog"."""
    size = c_size_t()
    nvrtc[f"nvrtcGet{name}Size"](program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{name}"](program, buffer)
    return buffer.raw


def compile_cubin(
    source: Source, arch: str, *extra_flags: str, major: int | None = None
) -> tuple[bytes, str]:
    """Returns the cubin and the log, from the NVRTC of that CUDA release or else the newest.

    Here and in the cache, `arch` is a `Gpu.target`.
    """
    nvrtc = _loaded(major or _newest_installed() or CUDA_MAJORS[0])
    planned, real = architectures(arch)
    flags = [
        *COMPILER_FLAGS,
        f"--gpu-architecture={real}",
        f"-DJC_ARCH={gpu_named(planned).capability}0",
        f"-I{include_directory()}",
        "--device-as-default-execution-space",  # As nvcc does for a generic lambda.
        *extra_flags,
    ]
    options = (c_char_p * len(flags))(*map(os.fsencode, flags))
    program, file = c_void_p(), f"{source.name}.cu".encode()
    nvrtc.nvrtcCreateProgram(byref(program), source.text.encode(), file, 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise RuntimeError(
                f"NVRTC {_version(nvrtc)} could not compile {source.name} for {arch} "
                f'(error {status}); upgrade NVRTC, or pass implementation="xla"\n{log}'
            )
        return _output(nvrtc, program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
