"""Where the kernel headers and the prebuilt kernels are, and digests of what a compiler reads."""

import functools
import hashlib
import importlib.util
from pathlib import Path

# Without contraction, an expression rounds the same way in every kernel and under every compiler.
COMPILER_FLAGS = ("--std=c++17", "--fmad=false")


def _installed_directory() -> Path:
    """Returns that of the extension module, which an editable install keeps apart."""
    spec = importlib.util.find_spec("jax_cutlass._native")
    if spec is None or spec.origin is None:
        raise RuntimeError("jax_cutlass is not built; run `pip install .` in its checkout")
    return Path(spec.origin).parent


def prebuilt_directory() -> Path:
    return _installed_directory() / "_kernels"


@functools.cache
def include_directory() -> Path:
    """Returns a checkout's own headers if this code runs from one, so that edits take effect."""
    checkout = Path(__file__).parents[3] / "src" / "include"
    return checkout if (checkout / "jax_cutlass").is_dir() else _installed_directory() / "_include"


@functools.cache
def headers_digest() -> str:
    return _digest(include_directory(), "*.h")


def source_digest(text: str, arch: str) -> str:
    """Returns a digest of all that the compiler reads for a kernel."""
    parts = (text, headers_digest(), *COMPILER_FLAGS, arch)
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@functools.cache
def package_digest() -> str:
    """Returns a digest of all that decides which kernel a product gets."""
    both = headers_digest() + _digest(Path(__file__).parents[1], "*.py")
    return hashlib.sha256(both.encode()).hexdigest()


def _digest(directory: Path, pattern: str) -> str:
    digest = hashlib.sha256()
    for file in sorted(directory.rglob(pattern)):
        digest.update(file.relative_to(directory).as_posix().encode() + b"\0")
        digest.update(file.read_bytes() + b"\0")
    return digest.hexdigest()
