"""Compiles a kernel with NVRTC, which needs neither a toolkit nor a GPU."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from jax_cutlass._src.kernels.files import include_directory
from jax_cutlass._src.kernels.source import COMPILER_FLAGS, Source

INSTALL_REMEDY = (
    'install jax_cutlass with the extra that matches JAX\'s, "cuda12" or "cuda13", '
    'or pass implementation="xla"'
)


def _load_builtins_of_13_0() -> None:
    """This version's wheel cannot find the library that lies beside it.

    The bindings make up for that only if they load NVRTC before JAX's CUDA plugin does.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib  # noqa: PLC0415 - comes with the bindings

    directory = Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path)).parent
    for builtins in directory.glob("libnvrtc-builtins.so.13.0"):
        ctypes.CDLL(str(builtins))


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc  # noqa: PLC0415 - optional until a kernel is missing

        if nvrtc.nvrtcVersion()[1:] == (13, 0):
            _load_builtins_of_13_0()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"jax_cutlass must compile a kernel, but NVRTC does not load ({error}); "
            f"{INSTALL_REMEDY}"
        ) from error
    return nvrtc


def cuda_major() -> int:
    return int(_library().nvrtcVersion()[1])


def compile_cubin(source: Source, arch: str, *extra_flags: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    nvrtc = _library()
    flags = [
        *COMPILER_FLAGS,
        f"--gpu-architecture={arch}",
        f"-I{include_directory()}",
        "--device-as-default-execution-space",  # As nvcc does for a generic lambda.
        *extra_flags,
    ]
    _, program = nvrtc.nvrtcCreateProgram(
        source.text.encode(), f"{source.name}.cu".encode(), 0, [], []
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(f) for f in flags])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f"NVRTC {cuda_major()} could not compile {source.name} for {arch} ({status.name}); "
                f"if it is older than the card, {INSTALL_REMEDY}\n{text}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
