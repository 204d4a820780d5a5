"""The weights of checkpoints with transformers' method "mxfp4": the experts of gpt-oss."""

from collections.abc import Collection, Iterator

from jax_cutlass._src.quantized.loading.folder import Json
from jax_cutlass._src.quantized.loading.weight import Tensors, Weight, fp4, prefixes, typed
from jax_cutlass._src.quantized.rounding import Unpacked

_GROUP = 32


def weights(config: Json, names: Collection[str]) -> Iterator[Weight]:
    for name in prefixes(names, "_blocks", "_scales"):
        # The unquantised model has its experts as (E, K, N).
        yield Weight(name, name, ("_blocks", "_scales"), (), _read, transposed=False)


def _read(tensors: Tensors) -> Unpacked:
    blocks = typed(tensors, "_blocks", "uint8")
    scales = typed(tensors, "_scales", "uint8", "float8_e8m0fnu")
    if blocks.shape != (needed := (*scales.shape, _GROUP // 2)):
        raise ValueError(
            f"scales of shape {scales.shape} need blocks of shape {needed}, not {blocks.shape}"
        )
    return fp4(blocks.reshape(*scales.shape[:-1], -1), scales, _GROUP)
