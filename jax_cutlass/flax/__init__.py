"""Flax NNX layers that run on jax_cutlass's fused kernels."""

import jax as _jax

try:
    from flax import nnx as _nnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"jax_cutlass.flax needs a Flax that works with JAX {_jax.__version__} ({error}); "
        "run `pip install --upgrade flax`, and if the newest Flax is too old, install an older JAX"
    ) from error

from jax_cutlass.flax._dense import GatedMLP, Linear
from jax_cutlass.flax._moe import MoE

__all__ = ["GatedMLP", "Linear", "MoE"]
