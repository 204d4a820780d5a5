"""The launch of kernel/short_top_k.h, which chooses each token's experts."""

import math

from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.buffers import Argument, Result
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.source import CXX_TYPES, SHORT_TYPES, Launch

MAX_COLUMNS, MAX_K = 32 * WARP, WARP
_WARPS = 4


def launches(source: Argument, k: int) -> list[Launch]:
    """Returns a kernel whose results are the values and the indices, along the last axis."""
    rows, columns = math.prod(source.shape[:-1]), source.shape[-1]
    config = {"kThreads": _WARPS * WARP, "kLaneValues": ceil_div(columns, WARP)}
    arrays: Struct = {"source": source, "values": Result(0), "indices": Result(1)}
    launch = Launch(
        name=f"jc_short_top_k_{SHORT_TYPES[source.dtype.name]}",
        template="ShortTopK<Config>",
        headers=["kernel/short_top_k.h"],
        config={"Value": CXX_TYPES[source.dtype.name], **config},
        params={**arrays, "rows": rows, "columns": columns, "k": k},
        grid=(ceil_div(rows, _WARPS), 1, 1),
        threads=_WARPS * WARP,
    )
    return [launch]
