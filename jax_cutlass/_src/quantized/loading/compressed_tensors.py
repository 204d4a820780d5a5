"""The weights of compressed-tensors checkpoints, which llm-compressor writes."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.quantized.checkpoints import groups_of, with_tensor_scale
from jax_cutlass._src.quantized.codes import Tensor
from jax_cutlass._src.quantized.loading.folder import Host, Json
from jax_cutlass._src.quantized.loading.weight import (
    Tensors,
    Weight,
    fp4,
    fp8_codes,
    nibbles,
    prefixes,
    refuse,
    require,
    scaled,
    typed,
)
from jax_cutlass._src.quantized.rounding import Unpacked

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_PACKED, _SCALE, _SHAPE = ".weight_packed", ".weight_scale", ".weight_shape"
_ZERO_POINT, _G_IDX, _GLOBAL_SCALE = ".weight_zero_point", ".weight_g_idx", ".weight_global_scale"


class _Group(NamedTuple):
    """What one of the `config_groups` says about its weights."""

    is_float: bool
    bits: int
    block: tuple[int, int]  # Along N and K.
    required: tuple[str, ...]  # The tensors that it needs beside the codes.


def weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    refuse(config, "transform_config", "moe_sparsity_config")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    require("sparsity_config's format", sparsity, "dense")
    targets: dict[str, _Group] = {}
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise ValueError(f"the config group {name} names a preset; save the model again")
        if group.get("weights"):
            form = group.get("format") or config.get("format")
            require(f"the format of {name}", form, *_FORMATS)
            targets |= dict.fromkeys(group["targets"], _group(name, group["weights"]))
    # The layers in `ignore` are those without these tensors.
    for layer in prefixes(names, _SCALE, _PACKED):
        group = _group_of(layer, targets)
        if layer + _PACKED in names or (group.is_float and group.bits == 4):
            codes = (_PACKED,) if group.is_float else (_PACKED, _SHAPE)
        else:
            codes = (".weight",)
        optional, read = (_SHAPE, _ZERO_POINT, _G_IDX), functools.partial(_read, group)
        yield Weight(f"{layer}.weight", layer, (*codes, *group.required), optional, read)


def _group(name: str, settings: Json) -> _Group:
    kind, bits = settings.get("type", "int"), settings.get("num_bits", 8)
    require(f"the type of {name}", kind, "int", "float")
    require(f"num_bits of {name}", bits, 4, 8)
    size = settings.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    strategy = settings.get("strategy") or implied
    structure = settings.get("block_structure") or ()
    blocks: dict[str, Any] = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, size),
        "tensor_group": (1, size),
        "block": tuple(map(int, structure.split("x") if isinstance(structure, str) else structure)),
    }
    require(f"the strategy of {name}", strategy, *blocks)
    needs = {
        _SCALE: True,
        _ZERO_POINT: not settings.get("symmetric", True),
        _G_IDX: settings.get("actorder") in (True, "group", "dynamic") and strategy == "group",
        _GLOBAL_SCALE: strategy == "tensor_group",
    }
    return _Group(kind == "float", bits, blocks[strategy], tuple(x for x in needs if needs[x]))


def _group_of(layer: str, targets: dict[str, _Group]) -> _Group:
    """Returns the group that names the layer, or else matches it, or else names its class."""
    patterns = sorted(x for x in targets if x.startswith("re:") and re.match(x[3:], layer))
    # A checkpoint records no classes. A wrong guess fails the checks of the tensors' shapes.
    classes = ("Embedding", "Linear") if "embed" in layer else ("Linear", "Embedding")
    for target in (layer, *patterns, *classes):
        if target in targets:
            return targets[target]
    if len(groups := set(targets.values())) == 1:  # transformers renames layers as it saves them.
        return groups.pop()
    raise ValueError(f"{layer} is quantised, but no config group has it among its targets")


def _read(group: _Group, tensors: Tensors) -> Unpacked:
    found = (_read_floats if group.is_float else _read_integers)(group, tensors)
    if _GLOBAL_SCALE in tensors:
        found = with_tensor_scale(found, 1 / tensors[_GLOBAL_SCALE].astype(np.float32))
    if _G_IDX in tensors and (tensors[_G_IDX] != -1).any():  # It is all -1 until it is calibrated.
        shape, groups = found.codes.shape[:-1], found.scales.shape[-2]
        _, order = groups_of(tensors[_G_IDX], shape, groups, group.block[1])
        if order is not None:
            rows = jnp.asarray(order, jnp.int32)
            codes = jnp.take_along_axis(found.codes, rows[..., None], -2)
            found = found._replace(codes=codes, order=rows)
    return found


def _read_floats(group: _Group, tensors: Tensors) -> Unpacked:
    if _ZERO_POINT in tensors and tensors[_ZERO_POINT].astype(np.float32).any():
        raise ValueError("float codes with zero points are not supported")
    if group.bits == 8:
        require("whether its fp8 codes are packed", _PACKED in tensors, False)
        return scaled(fp8_codes(tensors, ".weight"), tensors[_SCALE], group.block)
    require("the rows in a block of fp4 codes", group.block[0], 1)
    return fp4(typed(tensors, _PACKED, "uint8"), tensors[_SCALE], group.block[1])


def _read_integers(group: _Group, tensors: Tensors) -> Unpacked:
    scales, zeros = tensors[_SCALE], tensors.get(_ZERO_POINT)
    if _PACKED in tensors:
        words, shape = typed(tensors, _PACKED, "int32"), tensors[_SHAPE].tolist()
        codes = _unpacked(words, group.bits, tuple(shape))
    else:
        codes = _in_range(typed(tensors, ".weight", "int8"), group.bits, "codes")
    if zeros is not None:
        if zeros.dtype == np.int32 and zeros.ndim > 1:  # They are packed along N.
            words, shape = (
                np.ascontiguousarray(zeros.swapaxes(-1, -2)),
                scales.swapaxes(-1, -2).shape,
            )
            zeros = np.asarray(_unpacked(words, group.bits, shape)).swapaxes(-1, -2)
        zeros = _in_range(zeros, group.bits, "zero points")
    return scaled(codes, scales, group.block, code_type=f"int{group.bits}", zero_points=zeros)


def _unpacked(words: Host, bits: int, shape: tuple[int, ...]) -> Tensor:
    """Returns signed integers. Words hold them along the last axis, offset by half their range."""
    if not shape or words.shape != (*shape[:-1], -(-shape[-1] * bits // 32)):
        raise ValueError(f"words of shape {words.shape} cannot hold {shape} values of {bits} bits")
    data = words.view(np.uint8)
    values: Tensor = nibbles(data) - np.int8(8) if bits == 4 else (data ^ 128).view(np.int8)
    return values[..., : shape[-1]]


def _in_range(values: Host, bits: int, what: str) -> Host:
    if bits == 4 and not -8 <= values.min() <= values.max() < 8:
        raise ValueError(f"its {what} reach from {values.min()} to {values.max()}, beyond 4 bits")
    return values
