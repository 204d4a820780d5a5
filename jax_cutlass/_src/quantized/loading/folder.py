"""Finds the tensors in a folder's safetensors files, and reads them one at a time."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

Host = np.ndarray[Any, Any]
Json = dict[str, Any]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}


class Entry(NamedTuple):
    """Where a tensor lies in a file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Host:
        # The NumPy loader of safetensors has no fp8, and `deserialize` needs the whole file.
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return data.view(self.dtype).reshape(self.shape)


def read_json(path: Path) -> Json:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}; download it again") from None
    if not isinstance(found, dict):
        raise ValueError(f"cannot read {path}: it must hold a JSON object")
    return found


def find_tensors(folder: Path) -> dict[str, Entry]:
    """Returns an entry for each tensor, after checking that all files are there and whole."""
    has_index = (folder / _INDEX).exists() and not (folder / _SINGLE).exists()
    index = _read_index(folder / _INDEX) if has_index else {}
    shards = sorted(set(index.values())) or _unlisted_shards(folder)
    if missing := [shard for shard in shards if not (folder / shard).is_file()]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}; finish its download")
    entries: dict[str, Entry] = {}
    for shard in shards:
        for name, entry in _read_header(folder / shard).items():
            if index.get(name, shard) != shard:
                continue
            if name in entries:
                raise ValueError(
                    f"both {entries[name].path} and {entry.path} hold {name}; keep the files of "
                    "one model in a folder"
                )
            entries[name] = entry
    if absent := min(index.keys() - entries.keys(), default=None):
        raise ValueError(
            f"{folder / index[absent]} lacks {absent}, which {_INDEX} lists; download both again"
        )
    return entries


def _read_index(path: Path) -> dict[str, str]:
    """Returns the file of each tensor."""
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or {type(shard) for shard in index.values()} != {str}:
        raise ValueError(f"cannot read {path}: it needs a weight_map from tensors to files")
    for shard in set(index.values()):
        # Links are not resolved, since those of the hub's cache do lead out of the folder.
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{path} names {shard}, but shards must lie inside the folder")
    return index


def _unlisted_shards(folder: Path) -> list[str]:
    """Returns the files of a checkpoint without an index, with any that their numbers imply."""
    for pattern in (_SINGLE, "model*.safetensors", "*.safetensors"):
        if names := {path.name for path in folder.glob(pattern)}:
            break
    else:
        raise FileNotFoundError(
            f"{folder} has no .safetensors file; download the weights in that format"
        )
    for name in sorted(names):
        if match := re.fullmatch(r"(.*-)\d{5}-of-(\d{5})(\.safetensors)", name):
            stem, count, suffix = match.groups()
            names |= {f"{stem}{i + 1:05}-of-{count}{suffix}" for i in range(int(count))}
    return sorted(names)


def _read_header(path: Path) -> dict[str, Entry]:
    from safetensors import SafetensorError, safe_open  # noqa: PLC0415

    try:
        # This checks that the tensors' shapes and offsets cover the file exactly.
        with safe_open(path, "numpy") as checked:
            names = checked.offset_keys()
    except SafetensorError as error:
        raise ValueError(
            f"cannot read {path}, which is truncated or damaged ({error}); download it again"
        ) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def entry(name: str, dtype: str, shape: list[int], offset: int) -> Entry:
        if dtype not in _DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {dtype}")
        return Entry(path, start + offset, jnp.dtype(_DTYPES[dtype]), tuple(shape))

    fields = ((name, header[name]) for name in names)
    return {n: entry(n, x["dtype"], x["shape"], x["data_offsets"][0]) for n, x in fields}
