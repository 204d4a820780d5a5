"""A compiled kernel, and the file that holds one in the wheel or the disk cache."""

import contextlib
import hashlib
import os
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# A write takes milliseconds, but machines that share a cache may disagree about the time.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Binary:
    digest: bytes  # SHA-256 of the cubin.
    size: int  # Of the cubin.
    compressed: bytes

    @classmethod
    def from_cubin(cls, cubin: bytes) -> Self:
        return cls(hashlib.sha256(cubin).digest(), len(cubin), zlib.compress(cubin))


def file_name(source_digest: str, cuda_major: int) -> str:
    return f"{source_digest}.cu{cuda_major}"


def read_binary(path: Path) -> Binary | None:
    """None if the file is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
        checksum, compressed = stored[:32], stored[32:]
        if checksum != _checksum(path, compressed):
            return None
        cubin = zlib.decompress(compressed)
    except (OSError, zlib.error):
        return None
    return Binary(hashlib.sha256(cubin).digest(), len(cubin), compressed)


def write_binary(path: Path, binary: Binary) -> None:
    """Publishes the file by a rename, so that other processes see all of it or nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    staged = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        staged.write_bytes(_checksum(path, binary.compressed) + binary.compressed)
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)


def _remove_abandoned(directory: Path) -> None:
    """What writers left when they were killed."""
    for staged in directory.glob("*.cu[0-9][0-9].*.partial"):
        with contextlib.suppress(OSError):  # It is another user's, or its writer has finished.
            if time.time() - staged.stat().st_mtime > _ABANDONED_SECONDS:
                staged.unlink()


def _checksum(path: Path, compressed: bytes) -> bytes:
    """Covers the name too: a whole file under another kernel's name is also damage."""
    return hashlib.sha256(path.name.encode() + compressed).digest()
