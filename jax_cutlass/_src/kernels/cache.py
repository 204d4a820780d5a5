"""Finds a kernel in the wheel or the disk cache, or else compiles and stores it."""

import functools
import logging
import os
from pathlib import Path

import platformdirs

from jax_cutlass._src.kernels import nvrtc
from jax_cutlass._src.kernels.binary import Binary, file_name, read_binary, write_binary
from jax_cutlass._src.kernels.files import prebuilt_directory
from jax_cutlass._src.kernels.source import Source

_logger = logging.getLogger("jax_cutlass")

# The CUDA releases whose cubins the wheel or the cache may hold, newest first.
_CUDA_MAJORS = (13, 12)


def cache_directory() -> Path:
    return Path(
        os.environ.get("JAX_CUTLASS_CACHE_DIR") or platformdirs.user_cache_dir("jax_cutlass")
    )


@functools.cache
def kernel_binary(source: Source, arch: str, driver_major: int | None) -> Binary:
    """A driver loads cubins of its own CUDA release or an older one. None accepts any."""
    digest = source.digest(arch)
    loadable = [major for major in _CUDA_MAJORS if driver_major is None or major <= driver_major]
    for directory in (prebuilt_directory(), cache_directory()):
        for major in loadable:
            if binary := read_binary(directory / file_name(digest, major)):
                return binary

    major = nvrtc.cuda_major()
    if driver_major is not None and major > driver_major:
        raise RuntimeError(
            f"the driver is for CUDA {driver_major} and cannot load what NVRTC {major} compiles; "
            f"{nvrtc.INSTALL_REMEDY}"
        )
    binary = Binary.from_cubin(nvrtc.compile_cubin(source, arch)[0])
    try:
        write_binary(cache_directory() / file_name(digest, major), binary)
    except OSError as error:
        _logger.warning(
            "%s is not cached, so the next process will compile it again (%s); "
            "set JAX_CUTLASS_CACHE_DIR to a writable directory",
            source.name,
            error,
        )
    return binary
