"""`load_checkpoint`: the tensors of a Hugging Face folder, quantised as they are stored."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cutlass._src.quantized.array import QuantizedArray
from jax_cutlass._src.quantized.form import VALUE_TYPES
from jax_cutlass._src.quantized.loading.folder import Entry, Host, find_tensors
from jax_cutlass._src.quantized.loading.schemes import reading, sort_tensors
from jax_cutlass._src.quantized.loading.weight import Weight

# In 16 bits, these would change which experts are chosen, or err more with each position.
_KEPT_IN_FLOAT32 = ("e_score_correction_bias", "inv_freq", "A_log", "dt_bias")


def load_checkpoint(
    directory: str | os.PathLike[str], *, dtype: DTypeLike = jnp.bfloat16
) -> dict[str, jax.Array | QuantizedArray]:
    """Returns the tensors of a Hugging Face folder, by the unquantised model's names and shapes.

    Quantised weights become `QuantizedArray`s with the stored codes and scales. A linear layer's
    has the shape (N, K), and is packed for `x @ w.mT`. Tensors go to the default device one at a
    time, and a progress bar is shown.

    Args:
        directory: It holds safetensors files, and a config.json if they are quantised.
        dtype: Of the float tensors, and of the values that quantised ones stand for. Routers'
            `e_score_correction_bias`, `inv_freq`, `A_log` and `dt_bias` stay in float32 if they
            are stored so.

    Raises:
        FileNotFoundError: The folder or a shard is missing.
        ValueError: A file is damaged, or the quantisation scheme is not supported.
    """
    from tqdm import tqdm  # noqa: PLC0415

    folder, wanted = Path(directory).expanduser(), jnp.dtype(dtype)
    if wanted.name not in VALUE_TYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, not {wanted}")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder; pass the one that holds the model's files, such as "
            "huggingface_hub.snapshot_download returns"
        )
    entries = find_tensors(folder)
    weights, plain = sort_tensors(folder, entries)
    parts = {weight.name: _parts(weight, entries) for weight in weights}
    sizes = {name: sum(entry.nbytes for entry in own.values()) for name, own in parts.items()}
    sizes |= {name: entries[name].nbytes for name in plain}
    quantized = {weight.name: weight for weight in weights}
    tensors: dict[str, jax.Array | QuantizedArray] = {}
    with tqdm(desc="Loading", total=sum(sizes.values()), unit="B", unit_scale=True) as progress:
        for name in sorted(sizes):
            with reading(f"{name} in {folder}"):
                if name in quantized:
                    tensors[name] = _quantized(quantized[name], parts[name], wanted)
                else:
                    tensors[name] = jnp.asarray(_converted(name, entries[name].read(), wanted))
            jax.block_until_ready(tensors[name])  # Or host copies would pile up behind the device.
            progress.update(sizes[name])
    return tensors


def _parts(weight: Weight, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the weight's stored tensors, by their suffixes."""
    names = {suffix: weight.prefix + suffix for suffix in (*weight.required, *weight.optional)}
    return {suffix: entries[name] for suffix, name in names.items() if name in entries}


def _quantized(weight: Weight, parts: Mapping[str, Entry], dtype: np.dtype[Any]) -> QuantizedArray:
    found = weight.read({suffix: entry.read() for suffix, entry in parts.items()})
    array = QuantizedArray._packed(found, dtype)
    return array.mT if weight.transposed else array


def _converted(name: str, tensor: Host, dtype: np.dtype[Any]) -> Host:
    """Returns a plain tensor in the dtype that it gets, unless a value would overflow."""
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        result = tensor.astype(jax.dtypes.canonicalize_dtype(tensor.dtype), copy=False)
        if result is not tensor and (result != tensor).any():
            raise ValueError(f"its values do not fit {result.dtype}; enable jax_enable_x64")
        return result
    if tensor.dtype == dtype or (tensor.dtype == np.float32 and name.endswith(_KEPT_IN_FLOAT32)):
        return tensor
    with np.errstate(over="ignore"):
        result = tensor.astype(dtype)
    if dtype == np.float16 and (np.isinf(result) & np.isfinite(tensor)).any():
        raise ValueError("its values overflow float16; pass dtype=jnp.bfloat16")
    return result
