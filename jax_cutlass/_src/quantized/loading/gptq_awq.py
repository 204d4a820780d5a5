"""The weights of GPTQ and AWQ checkpoints."""

import functools
import re
from collections.abc import Collection, Iterator

from jax_cutlass._src.quantized.checkpoints import read_awq, read_gptq
from jax_cutlass._src.quantized.loading.folder import Json
from jax_cutlass._src.quantized.loading.weight import Tensors, Weight, prefixes, refuse, require
from jax_cutlass._src.quantized.rounding import Unpacked

_TENSORS = (".qweight", ".scales", ".qzeros")
_UNSUPPORTED = ("rotation", "adapter", "is_marlin_format")


def gptq_weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    refuse(config, *_UNSUPPORTED)
    version = config.get("checkpoint_format") or config.get("format")
    require("GPTQ's checkpoint_format", version, "gptq", "gptq_v2", None)
    require("GPTQ's bits", config["bits"], 4, 8)
    for layer in prefixes(names, ".qweight"):
        own = _settings_of(layer, config)
        refuse(own, *_UNSUPPORTED)
        read = functools.partial(_read_gptq, own["bits"], own.get("group_size"), version)
        # Without g_idx, the rows of an activation order would get the wrong groups' scales.
        is_ordered = own.get("desc_act") and own.get("group_size") != -1
        required = (*_TENSORS, ".g_idx") if is_ordered else _TENSORS
        yield Weight(f"{layer}.weight", layer, required, (".g_idx",), read)


def awq_weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    refuse(config, *_UNSUPPORTED)
    for key in ("version", "format", "checkpoint_format"):
        require(f"AWQ's {key}", (config.get(key) or "gemm").lower(), "gemm")
    if config.get("backend") == "llm-awq":
        raise ValueError('AWQ\'s backend "llm-awq" is not supported; use a "gemm" checkpoint')
    require("AWQ's bits", config.get("bits", 4), 4)
    for layer in prefixes(names, ".qweight"):
        read = functools.partial(_read_awq, _settings_of(layer, config).get("group_size"))
        yield Weight(f"{layer}.weight", layer, _TENSORS, (), read)


def _settings_of(layer: str, config: Json) -> Json:
    """Returns the config with the first of GPTQModel's `dynamic` overrides that matches."""
    overrides: dict[str, Json] = config.get("dynamic") or {}
    for pattern, changes in overrides.items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), layer):
            return config | changes
    return config


def _read_gptq(bits: int, group_size: int | None, version: str | None, found: Tensors) -> Unpacked:
    qweight, scales, qzeros = (found[suffix] for suffix in _TENSORS)
    return read_gptq(qweight, scales, qzeros, found.get(".g_idx"), bits, group_size, version)


def _read_awq(group_size: int | None, found: Tensors) -> Unpacked:
    qweight, scales, qzeros = (found[suffix] for suffix in _TENSORS)
    return read_awq(qweight, scales, qzeros, group_size)
