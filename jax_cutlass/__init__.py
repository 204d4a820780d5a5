"""Fast matrix products for JAX on NVIDIA GPUs."""

import pkgutil as _pkgutil

# Run from a checkout, these sources shadow an installed copy, which has the extension module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_cutlass._src.api.accelerate import accelerate
from jax_cutlass._src.api.cross_entropy import linear_cross_entropy
from jax_cutlass._src.api.explain import explain
from jax_cutlass._src.api.load_checkpoint import load_checkpoint
from jax_cutlass._src.api.moe import moe
from jax_cutlass._src.api.policies import dots_saveable, dots_with_no_batch_dims_saveable
from jax_cutlass._src.api.products import dot_general, matmul, ragged_dot, semiring_matmul
from jax_cutlass._src.api.quantize_tree import quantize_tree
from jax_cutlass._src.api.report import Report
from jax_cutlass._src.quantized.array import QuantizedArray
from jax_cutlass._src.quantized.quantize import quantize
from jax_cutlass._src.runtime import handler as _handler

__all__ = [
    "QuantizedArray",
    "Report",
    "accelerate",
    "dot_general",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "explain",
    "linear_cross_entropy",
    "load_checkpoint",
    "matmul",
    "moe",
    "quantize",
    "quantize_tree",
    "ragged_dot",
    "semiring_matmul",
]

# An exported program may call the handler before anything here is traced.
_handler.register()
