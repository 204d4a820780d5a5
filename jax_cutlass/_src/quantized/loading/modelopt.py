"""The weights of checkpoints from NVIDIA's Model Optimizer."""

import functools
from collections.abc import Collection, Iterator

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.quantized.checkpoints import with_tensor_scale
from jax_cutlass._src.quantized.loading.folder import Json
from jax_cutlass._src.quantized.loading.weight import (
    Tensors,
    Weight,
    fp4,
    fp8_codes,
    prefixes,
    require,
    scaled,
    typed,
)
from jax_cutlass._src.quantized.rounding import Unpacked

_FP8_BLOCKS = {"FP8": (WHOLE, WHOLE), "FP8_PER_CHANNEL_PER_TOKEN": (1, WHOLE)}
_NVFP4_GROUP = 16


def weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    algorithm = config.get("quantization", config).get("quant_algo")
    require("ModelOpt's quant_algo", algorithm, "NVFP4", "W4A16_NVFP4", *_FP8_BLOCKS)
    for layer in prefixes(names, ".weight_scale"):
        name, required = f"{layer}.weight", (".weight", ".weight_scale")
        if algorithm in _FP8_BLOCKS:
            read = functools.partial(_read_fp8, _FP8_BLOCKS[algorithm])
            yield Weight(name, layer, required, (), read)
        else:
            yield Weight(name, layer, (*required, ".weight_scale_2"), (), _read_nvfp4)


def _read_fp8(block: tuple[int, int], tensors: Tensors) -> Unpacked:
    return scaled(fp8_codes(tensors, ".weight"), tensors[".weight_scale"], block)


def _read_nvfp4(tensors: Tensors) -> Unpacked:
    scales = typed(tensors, ".weight_scale", "float8_e4m3fn")
    found = fp4(typed(tensors, ".weight", "uint8"), scales, _NVFP4_GROUP)
    return with_tensor_scale(found, tensors[".weight_scale_2"])
