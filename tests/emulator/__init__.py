"""Runs the real kernel headers on the CPU, behind the real launch record and launcher."""

import ctypes
import functools
import os

import jax

from jax_cutlass._src.ir.gpu import gpu_named
from jax_cutlass._src.runtime.backend import BACKENDS, PLAN_VARIABLE, Backend
from jax_cutlass._src.runtime.binary import Binary
from jax_cutlass._src.runtime.handler import TARGET
from tests.emulator.build import INCLUDE, emulator_library, host_library


class Instruments(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            "launches",
            "module_loads",
            "prefetches",
            "blocks",
            "device",
            "sms",
            "misalignment",
            "count_banks",
            "load_status",
            "launch_status",
        )
    )


@functools.cache
def library():
    loaded = ctypes.CDLL(emulator_library(), mode=ctypes.RTLD_GLOBAL)
    loaded.jc_instruments.restype = ctypes.POINTER(Instruments)
    stages = {"instantiate": loaded.jc_instantiate, "execute": loaded.jc_execute}
    handlers = {stage: jax.ffi.pycapsule(symbol) for stage, symbol in stages.items()}
    jax.ffi.register_ffi_target(TARGET, handlers, platform="cpu")
    return loaded


def instruments():
    return library().jc_instruments().contents


def take_bank_use(file):
    """The requests to shared memory from one header since the last call, and their conflicts."""
    use = (ctypes.c_longlong * 2)()
    library().jc_take_bank_use(file.encode(), use)
    return tuple(use)


def backend(arch="sm_90a", include=INCLUDE):
    gpu = gpu_named(arch)

    def compile_kernel(source, _):
        return Binary.from_cubin(os.fsencode(host_library(source.text, gpu.capability, include)))

    return Backend(lambda: gpu, compile_kernel)


def install():
    """From now on, products on the CPU run our kernels."""
    library()
    BACKENDS["cpu"] = backend(os.environ.get(PLAN_VARIABLE) or "sm_90a")
