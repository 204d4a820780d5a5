"""The weights of checkpoints with transformers' method "fp8", such as DeepSeek-V3's."""

import functools
from collections.abc import Collection, Iterator

from jax_cutlass._src.ir.packing import WHOLE
from jax_cutlass._src.quantized.loading.folder import Json
from jax_cutlass._src.quantized.loading.weight import (
    Tensors,
    Weight,
    fp8_codes,
    prefixes,
    require,
    scaled,
)
from jax_cutlass._src.quantized.rounding import Unpacked


def weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    require("fp8's expert_dtype", config.get("expert_dtype") or "fp8", "fp8")
    block = config.get("weight_block_size") or (WHOLE, WHOLE)
    # Both kinds of scale multiply the codes. Stacked experts have names such as "down_proj".
    scales = dict.fromkeys(prefixes(names, "_scale_inv"), "_scale_inv")
    scales |= {f"{layer}.weight": "_scale" for layer in prefixes(names, ".weight_scale")}
    for name, suffix in scales.items():
        yield Weight(name, name, ("", suffix), (), functools.partial(_read, block, suffix))


def _read(block: tuple[int, int], suffix: str, tensors: Tensors) -> Unpacked:
    return scaled(fp8_codes(tensors, ""), tensors[suffix], block)
