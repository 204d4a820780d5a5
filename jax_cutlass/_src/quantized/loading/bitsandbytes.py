"""The NF4 weights of bitsandbytes checkpoints."""

import json
import math
from collections.abc import Collection, Iterator

import numpy as np

from jax_cutlass._src.ir.packing import CODEBOOKS
from jax_cutlass._src.quantized.loading.folder import Host, Json
from jax_cutlass._src.quantized.loading.weight import (
    Tensors,
    Weight,
    nibbles,
    prefixes,
    refuse,
    require,
    scaled,
)
from jax_cutlass._src.quantized.rounding import Unpacked

_STATE = ".quant_state.bitsandbytes__nf4"  # This tensor's bytes are JSON.
_NESTED = (".nested_absmax", ".nested_quant_map")


def weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    refuse(config, "load_in_8bit")
    require("bnb_4bit_quant_type", config.get("bnb_4bit_quant_type", "nf4"), "nf4")
    for name in prefixes(names, _STATE, ".absmax"):
        yield Weight(name, name, ("", ".absmax", ".quant_map", _STATE), _NESTED, _read)


def _read(tensors: Tensors) -> Unpacked:
    state = json.loads(tensors[_STATE].tobytes())
    shape, size = tuple(state["shape"]), state["blocksize"]
    if not np.array_equal(tensors[".quant_map"], np.array(CODEBOOKS["nf4"], np.float32)):
        raise ValueError("its quant_map does not hold the 16 values of NF4")
    # With bnb_4bit_quant_storage, the bytes are stored as another dtype.
    data, absmax, count = (
        tensors[""].ravel().view(np.uint8),
        _absmax(tensors, state),
        math.prod(shape),
    )
    if data.size != -(-count // 2) or absmax.shape != (-(-count // size),):
        raise ValueError(
            f"{data.size} bytes and an absmax of shape {absmax.shape} do not fit the shape {shape} "
            f"in blocks of {size}"
        )
    # Blocks run over the flattened matrix, so one may span two rows. Parts of this size do not.
    group = math.gcd(size, shape[-1])
    scales = absmax.repeat(size // group)[: count // group].reshape(*shape[:-1], -1)
    codes = nibbles(data, True)[:count].reshape(shape)
    return scaled(codes, scales, (1, group), code_type="nf4")


def _absmax(tensors: Tensors, state: Json) -> Host:
    """Returns each block's scale. Double quantisation stores those as 8-bit codes."""
    absmax = tensors[".absmax"]
    if "nested_offset" not in state:
        require("the dtype of its absmax", absmax.dtype.name, "float32", "bfloat16", "float16")
        return absmax
    require("the dtype of its double-quantised absmax", absmax.dtype.name, "uint8")
    require("its nested_dtype", state["nested_dtype"], "float32")
    (factors, table), size = (tensors[suffix] for suffix in _NESTED), state["nested_blocksize"]
    if factors.shape != (-(-absmax.size // size),) or table.shape != (256,):
        raise ValueError(
            f"a nested_absmax of shape {factors.shape} and a nested_quant_map of shape "
            f"{table.shape} do not fit {absmax.size} codes in blocks of {size}"
        )
    # NumPy rounds the product before it adds, as bitsandbytes does. XLA might fuse the two.
    products = table[absmax] * factors.repeat(size)[: absmax.size]
    return np.asarray(products + np.float32(state["nested_offset"]), np.float32)
