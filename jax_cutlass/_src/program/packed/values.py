"""A quantised value of a program, and its expansion in memory."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr

from jax_cutlass._src.quantized.array import QuantizedArray
from jax_cutlass._src.quantized.moves import with_dtype

# An expanded array has a name that starts so, and goes on with the reason. `explain` reads it.
EXPANDED = "jax_cutlass_expanded:"

# It takes a jaxpr, its constants and its arguments, of which some may be packed.
Evaluate = Callable[[Jaxpr, Sequence[Any], Sequence[Any]], list[Any]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """It stands for `array.dequantize().astype(dtype)`, which rounds nothing again."""

    array: QuantizedArray
    dtype: Any = dataclasses.field(metadata={"static": True})
    # The caller's array stands for float16, but the program uses it as bfloat16.
    was_float16: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def own_array(self) -> QuantizedArray:
        """Returns the array with the dtype that the caller gave it."""
        return with_dtype(self.array, "float16") if self.was_float16 else self.array


def is_packed(value: Any) -> bool:
    return isinstance(value, Packed)


def expanded(value: Any, reason: str) -> Any:
    """Returns the value as an ordinary array."""
    if not isinstance(value, Packed):
        return value
    return checkpoint_name(value.array.dequantize().astype(value.dtype), EXPANDED + reason)
