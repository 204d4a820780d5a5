"""Where the kernel headers and the prebuilt kernels lie."""

import functools
import hashlib
import importlib.util
from pathlib import Path


def _installed_directory() -> Path:
    """Beside the extension module, which an editable install keeps apart from the sources."""
    spec = importlib.util.find_spec("jax_cutlass._native")
    if spec is None or spec.origin is None:
        raise RuntimeError("jax_cutlass is not built; run `pip install .` in its checkout")
    return Path(spec.origin).parent


def prebuilt_directory() -> Path:
    return _installed_directory() / "_kernels"


@functools.cache
def include_directory() -> Path:
    """A checkout's own headers if this code runs from one, so that edits take effect at once."""
    checkout = Path(__file__).parents[3] / "src" / "include"
    return checkout if (checkout / "jax_cutlass").is_dir() else _installed_directory() / "_include"


@functools.cache
def headers_digest() -> str:
    digest = hashlib.sha256()
    for header in sorted(include_directory().rglob("*.h")):
        digest.update(header.relative_to(include_directory()).as_posix().encode() + b"\0")
        digest.update(header.read_bytes() + b"\0")
    return digest.hexdigest()
