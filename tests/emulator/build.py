"""Compiles the emulator, and kernels for it, with the host's C++ compiler."""

import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import jax

TESTS = Path(__file__).parents[1]
SOURCES = TESTS.parent / "src"
INCLUDE = SOURCES / "include"
_HERE = TESTS / "emulator"
_OUTPUT = TESTS.parent / "build" / "emulator"
_FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-march=native", f"-I{TESTS}"]


@functools.cache
def _digest(*directories):
    files = [
        file
        for root in directories
        for file in sorted(root.rglob("*"))
        if file.suffix in (".h", ".cc")
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _built(key, arguments, text="", suffix=".so"):
    """Built once for each key, however many processes ask."""
    _OUTPUT.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(repr((key, _FLAGS, text)).encode()).hexdigest()[:32]
    target = _OUTPUT / f"{name}{suffix}"
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = target.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), *_FLAGS, *arguments, "-o", partial]
            subprocess.run(command, input=text, text=True, check=True)
            partial.rename(target)
    return target


def emulator_library():
    handler = _HERE / "handler.cc"
    sources = [source for source in sorted(_HERE.glob("*.cc")) if source != handler]
    sources += [SOURCES / "runtime" / name for name in ("launcher.cc", "launch_record.cc")]
    # A fortified longjmp refuses to jump to another fiber's stack.
    options = ["-w", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE", f"-I{SOURCES}"]
    key = _digest(_HERE, SOURCES / "runtime"), options
    machine = _built(key, [*options, "-O2", "-r", "-nostdlib", *sources], suffix=".o")
    # Only the handler depends on JAX. It does little, and XLA's header is slow to optimise.
    arguments = [*options, "-shared", "-isystem", jax.ffi.include_dir(), machine, handler]
    return _built((key, jax.__version__), [*arguments, "-l:libz.so.1", "-ldl"])


def outdated_handler_library():
    """Its `jc_outdated` is a handler for FFI 0.0, which every supported XLA rejects as too old."""
    text = """
        #include "xla/ffi/api/c_api.h"
        #undef XLA_FFI_API_MINOR
        #define XLA_FFI_API_MINOR 0
        #include "xla/ffi/api/ffi.h"
        XLA_FFI_DEFINE_HANDLER_SYMBOL(jc_outdated, xla::ffi::Error::Success, xla::ffi::Ffi::Bind());
    """
    arguments = ["-w", "-shared", "-isystem", jax.ffi.include_dir(), "-x", "c++", "-"]
    return _built(jax.__version__, arguments, text)


def _kernel_options(capability, include):
    # -Og compiles as soon as -O0, and runs nearly as fast as -O1.
    options = ["-Og", "-pipe", "-fvisibility-inlines-hidden", "-fno-semantic-interposition"]
    options += ["--param=ggc-min-heapsize=1000000", f"-DJC_EMULATED_CAPABILITY={capability}"]
    return [*options, f"-I{_HERE / 'twins'}", f"-I{include}"]


@functools.cache
def _precompiled_headers(capability):
    """All kernel headers. The compiler adds .gch to the name."""
    names = sorted(header.relative_to(INCLUDE) for header in INCLUDE.rglob("*.h"))
    arguments = [*_kernel_options(capability, INCLUDE), *(f"--include={name}" for name in names)]
    arguments += ["-x", "c++-header", os.devnull]
    return _built((_digest(_HERE, INCLUDE), arguments), arguments, suffix=".h.gch").with_suffix("")


def host_library(text, capability=90, include=INCLUDE):
    """Compiles code that includes the kernel headers, with the twins in place of arch/."""
    # Each kernel names its own struct Config, so one library must not bind to another's symbols.
    # The process has the standard libraries already.
    capability = capability if capability == 90 else min(capability, 80)  # The twins are alike.
    options = [*_kernel_options(capability, include), "-shared", "-Wl,-Bsymbolic", "-nostdlib"]
    if capability >= 80 and include == INCLUDE:
        options += ["-include", _precompiled_headers(capability)]
    return _built((_digest(_HERE, include), options), [*options, "-x", "c++", "-"], text)
