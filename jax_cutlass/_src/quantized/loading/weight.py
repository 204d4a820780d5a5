"""A stored quantised weight, and the steps that the schemes' readers share."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.ir.dtypes import FP8_TYPES
from jax_cutlass._src.quantized.checkpoints import read_scaled
from jax_cutlass._src.quantized.codes import Tensor
from jax_cutlass._src.quantized.loading.folder import Host
from jax_cutlass._src.quantized.rounding import Unpacked

Tensors = Mapping[str, Host]


class Weight(NamedTuple):
    name: str  # The unquantised model has it under this name.
    prefix: str  # The names of its stored tensors are this and one of the suffixes below.
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Tensors], Unpacked]  # From tensors by suffix to (..., K, N) matrices.
    transposed: bool = True  # The unquantised model has (..., N, K).


def prefixes(names: Iterable[str], *suffixes: str) -> list[str]:
    """Returns what precedes those suffixes in the names, without repeats."""
    found = (name.removesuffix(end) for name in names for end in suffixes if name.endswith(end))
    return list(dict.fromkeys(found))


def require(what: str, value: Any, *supported: Any) -> None:
    """Refuses a setting that has none of the supported values."""
    if value not in supported:
        choices = " or ".join(map(json.dumps, supported))
        raise ValueError(f"{what} is {json.dumps(value)}, but only {choices} can be read")


def refuse(config: Mapping[str, Any], *keys: str) -> None:
    """Refuses settings under which the weights alone do not give the model."""
    for key in keys:
        if config.get(key):
            raise ValueError(f"{key} is not supported; use a checkpoint that was made without it")


def typed(tensors: Tensors, name: str, *dtypes: str) -> Host:
    """Returns that tensor, which must hold matrices of one of those dtypes."""
    tensor = tensors[name]
    if tensor.dtype.name not in dtypes or tensor.ndim < 2:
        raise ValueError(
            f"its {name.lstrip('._') or 'tensor'} must hold matrices of {' or '.join(dtypes)}, but "
            f"is {tensor.dtype}{list(tensor.shape)}"
        )
    return tensor


def fp8_codes(tensors: Tensors, name: str) -> Host:
    return typed(tensors, name, *FP8_TYPES)


@functools.partial(jax.jit, static_argnums=1)
def nibbles(packed: Tensor, high_first: bool = False) -> jax.Array:
    """Returns the two halves of each byte as int8 from 0 to 15, along the last axis."""
    halves = [packed & 15, packed >> 4]
    both = jnp.stack(halves[::-1] if high_first else halves, -1).astype(jnp.int8)
    return both.reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def scaled(
    codes: Tensor,
    scales: Host,
    block: tuple[int, int],
    *,
    code_type: str | None = None,
    zero_points: Host | None = None,
) -> Unpacked:
    """Returns the (..., K, N) matrices of codes, scales and a block that are given as (N, K).

    Codes of 4 bits come as int8, and `code_type` names them. Scales in uint8 are E8M0 exponents.
    """
    if scales.dtype == np.uint8:
        scales = scales.view(jnp.float8_e8m0fnu)
    found = read_scaled(codes, scales, block, zero_points, transpose=True)
    return found._replace(packing=found.packing._replace(codes=code_type or found.packing.codes))


def fp4(packed: Host, scales: Host, group_size: int) -> Unpacked:
    """Returns the matrices of E2M1 codes that are packed along K, with the low nibble first."""
    return scaled(nibbles(packed), scales, (1, group_size), code_type="float4_e2m1fn")
