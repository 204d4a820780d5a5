"""Compiles the emulator, and kernels for it, with the host's C++ compiler."""

import contextlib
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
    runtime = [SOURCES / "runtime" / name for name in ("launcher.cc", "launch_record.cc")]
    includes = [f"-I{SOURCES}", "-isystem", jax.ffi.include_dir()]
    # A fortified longjmp refuses to jump to another fiber's stack.
    options = ["-shared", "-O2", "-w", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE"]
    arguments = [*options, *includes, *_HERE.glob("*.cc"), *runtime, "-l:libz.so.1", "-ldl"]
    return _built((_digest(_HERE, SOURCES / "runtime"), options, jax.__version__), arguments)


@functools.cache
def _standard_headers():
    """The header, beside a precompiled copy that the compiler takes if it can."""
    source = _HERE / "standard_headers.h"
    precompiled = _built(_digest(_HERE), ["-O1", "-w", "-x", "c++-header", source], suffix=".h.gch")
    header = precompiled.with_suffix("")
    with contextlib.suppress(FileExistsError):
        header.symlink_to(os.path.relpath(source, _OUTPUT))
    return header


def host_library(text, capability=90, include=INCLUDE):
    """Compiles code that includes the kernel headers, with the twins in place of arch/."""
    includes = [f"-I{_HERE / 'twins'}", f"-I{include}"]
    # Each kernel names its own struct Config, so one library must not bind to another's symbols.
    options = ["-shared", "-O1", "-Wl,-Bsymbolic", f"-DJC_EMULATED_CAPABILITY={capability}"]
    key = (_digest(_HERE, include), options)
    return _built(
        key, [*options, *includes, "-include", _standard_headers(), "-x", "c++", "-"], text
    )
