"""Prints a kernel spec as the few lines of CUDA that instantiate the header templates."""

import functools
import hashlib
from dataclasses import dataclass

from jax_cutlass._src.kernels.files import headers_digest
from jax_cutlass._src.kernels.output_op import CXX_TYPES, output_op_source
from jax_cutlass._src.model.function import Output
from jax_cutlass._src.model.spec import (
    GemmSpec,
    HopperSpec,
    KernelSpec,
    MmaSpec,
    ReduceSpec,
    TinySpec,
)

# Without contraction, an expression rounds the same way in every kernel and under every compiler.
COMPILER_FLAGS = ("--std=c++17", "--fmad=false")

SHORT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Source:
    name: str  # Of the entry point, as a profile shows it.
    text: str

    def digest(self, arch: str) -> str:
        """Covers all that the compiler reads."""
        parts = (self.text, headers_digest(), *COMPILER_FLAGS, arch)
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@functools.cache
def kernel_source(spec: KernelSpec) -> Source:
    match spec:
        case GemmSpec():
            return _gemm(spec)
        case HopperSpec():
            return _hopper(spec)
        case MmaSpec():
            return _mma(spec)
        case ReduceSpec():
            name = f"jc_split_k_reduce_{_type_names(spec.out)}"
            return _source(
                name, "split_k_reduce", "SplitKReduce<Config>", spec, {}, kThreads=spec.threads
            )
        case TinySpec():
            return _tiny(spec)


def _signature(spec: GemmSpec | HopperSpec | MmaSpec | TinySpec) -> str:
    layouts = ("n" if spec.a_k_contiguous else "t") + ("t" if spec.b_k_contiguous else "n")
    return f"{_type_names(spec.a, spec.b, spec.out)}_{layouts}"


def _tiny(spec: TinySpec) -> Source:
    return _source(
        f"jc_tiny_{_signature(spec)}_{spec.cell}x{spec.cell}",
        "tiny_gemm",
        "TinyGemm<Config>",
        spec,
        {"ElementA": spec.a, "ElementB": spec.b},
        kCell=spec.cell,
        kThreads=spec.threads,
        kMinBlocks=spec.min_blocks,
        kKContiguousA=spec.a_k_contiguous,
        kKContiguousB=spec.b_k_contiguous,
    )


def _gemm(spec: GemmSpec) -> Source:
    tile = spec.tile
    return _source(
        f"jc_simt_{_signature(spec)}_{tile.rows}x{tile.columns}x{tile.depth}",
        "simt_gemm",
        "SimtGemm<Config>",
        spec,
        {"ElementA": spec.a, "ElementB": spec.b},
        kRows=tile.rows,
        kColumns=tile.columns,
        kDepth=tile.depth,
        kThreadRows=tile.thread_rows,
        kThreadColumns=tile.thread_columns,
        kLaneRows=tile.lane_rows,
        kSlices=tile.slices,
        kStages=spec.stages,
        kMinBlocks=spec.min_blocks,
        kKMajor=tile.k_major,
        kKContiguousA=spec.a_k_contiguous,
        kKContiguousB=spec.b_k_contiguous,
        kAsync=spec.async_copy,
    )


def _mma(spec: MmaSpec) -> Source:
    tile = spec.tile
    return _source(
        f"jc_mma_{_signature(spec)}_{tile.rows}x{tile.columns}x{tile.depth}",
        "mma_gemm",
        "MmaGemm<Config>",
        spec,
        {"ElementA": spec.a, "ElementB": spec.b},
        kRows=tile.rows,
        kColumns=tile.columns,
        kDepth=tile.depth,
        kWarpRows=tile.warp_rows,
        kWarpColumns=tile.warp_columns,
        kSlices=tile.slices,
        kStages=tile.stages,
        kMinBlocks=tile.min_blocks,
        kKContiguousA=spec.a_k_contiguous,
        kKContiguousB=spec.b_k_contiguous,
    )


def _hopper(spec: HopperSpec) -> Source:
    tile = spec.tile
    form = "pingpong" if tile.ping_pong else "cooperative"
    epilogue = "Transposing" if spec.exchanged else "Register" if spec.warp_tiles else "Warp"
    layouts = (spec.a_k_contiguous, spec.b_k_contiguous)
    first, second = layouts[::-1] if spec.exchanged else layouts
    return _source(
        f"jc_hopper_{_signature(spec)}_{tile.rows}x{tile.columns}_{form}_{tile.cluster}"
        + "_exchanged" * spec.exchanged,
        "hopper_gemm",
        f"HopperGemm<Config, jc::{epilogue}Epilogue>",
        spec,
        {"Element": spec.a},
        kRows=tile.rows,
        kColumns=tile.columns,
        kStages=spec.stages,
        kBuffers=spec.buffers,
        kGroup=spec.group,
        kUnrolled=isinstance(spec.out, str),
        kCluster=tile.cluster,
        kPingPong=tile.ping_pong,
        kConsumers=tile.consumers,
        kKContiguousA=first,
        kKContiguousB=second,
    )


def _type_names(*dtypes: Output) -> str:
    names = [SHORT_TYPES[dtype] if isinstance(dtype, str) else "fused" for dtype in dtypes]
    return "_".join(names if len(set(names)) > 1 else names[:1])


def _source(
    name: str, header: str, template: str, spec: KernelSpec, elements: dict[str, str], **values: int
) -> Source:
    shared_floats = 0 if isinstance(spec, ReduceSpec | TinySpec) else spec.shared_floats
    clustered = isinstance(spec, HopperSpec) and spec.tile.cluster > 1
    out = spec.out
    operator = f"jc::StoreOutput<{CXX_TYPES[out]}>" if isinstance(out, str) else "FusedOutput"
    lines = [
        f'#include "jax_cutlass/kernel/{header}.h"',
        *([] if isinstance(out, str) else [output_op_source(out)]),
        "struct Config {",
        *(f"  using {alias} = {CXX_TYPES[dtype]};" for alias, dtype in elements.items()),
        f"  using OutputOp = {operator};",
        *(
            f"  static constexpr auto {key} = {str(value).lower()};"
            for key, value in values.items()
        ),
        "};",
        f"using Kernel = jc::{template};",
        f"static_assert(Kernel::kThreads == {spec.threads});",
        f"static_assert(Kernel::kSharedFloats == {shared_floats});",
        f"JC_DEFINE_{'CLUSTER_' * clustered}KERNEL({name}, Kernel)",
    ]
    return Source(name, "\n".join(lines) + "\n")
