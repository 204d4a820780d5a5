"""Prints a kernel spec as the few lines of CUDA that instantiate the header templates."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from jax_cutlass._src.kernels.files import headers_digest
from jax_cutlass._src.kernels.output_op import output_op_source
from jax_cutlass._src.kernels.statements import CXX_TYPES
from jax_cutlass._src.kernels.term import term_source
from jax_cutlass._src.model.function import INTEGER_TYPES, Output
from jax_cutlass._src.model.problem import accumulator_dtype, sum_dtype
from jax_cutlass._src.model.spec import (
    DequantizingSpec,
    GemmSpec,
    HopperSpec,
    KernelSpec,
    MmaSpec,
    ReduceSpec,
    SplitSpec,
    TableSpec,
    TinySpec,
    TransposeSpec,
)

# Without contraction, an expression rounds the same way in every kernel and under every compiler.
COMPILER_FLAGS = ("--std=c++17", "--fmad=false")

SHORT_TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int4": "i4",
    "float64": "f64",
    "complex64": "c64",
    "complex128": "c128",
    "bool": "bool",
    **{name: name[0] + name.lstrip("uint") for name in INTEGER_TYPES},
}

_REDUCTIONS = {"sum": "jc::Addition", "min": "jc::Minimum", "max": "jc::Maximum"}
# Of a semiring's loop, in instructions for one thread. A longer one is slower.
_UNROLLED_INSTRUCTIONS = 1024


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
            warp = {"kWarpRows": spec.tile.warp_rows, "kWarpColumns": spec.tile.warp_columns}
            return _tiled("mma", "mma_gemm", "MmaGemm<Config>", spec, {}, **warp)
        case ReduceSpec():
            name = f"jc_split_k_reduce_{_type_names(spec.out)}"
            total = "float64" if spec.in_float64 else accumulator_dtype(spec.out)
            types: dict[str, Output] = {"OutputOp": spec.out, "Total": total}
            return _source(
                name, "split_k_reduce", "SplitKReduce<Config>", spec, types, kThreads=spec.threads
            )
        case SplitSpec():
            kernel = ("jc_operand_split", "operand_split", "OperandSplit<Config>")
            return _source(*kernel, spec, {}, kThreads=spec.threads, kSide=spec.side)
        case TableSpec():
            kernel = ("jc_group_table", "group_table", "GroupTable<Config>")
            return _source(*kernel, spec, {}, kThreads=spec.threads)
        case TransposeSpec():
            kernel = ("jc_group_transpose", "group_transpose", "GroupTranspose<Config>")
            return _source(*kernel, spec, {}, kThreads=spec.threads, kDepth=spec.depth)
        case TinySpec():
            return _tiny(spec)


def _signature(spec: GemmSpec | HopperSpec | MmaSpec | TinySpec) -> str:
    layouts = ("n" if spec.a_k_contiguous else "t") + ("t" if spec.b_k_contiguous else "n")
    ragged = f"ragged_{_ragged(spec)}_" if _ragged(spec) else ""
    return f"{ragged}{_type_names(spec.a, spec.b, spec.out)}_{layouts}"


def _ragged(spec: KernelSpec) -> str:
    return spec.ragged if isinstance(spec, GemmSpec | HopperSpec) else ""


def _schedule(spec: GemmSpec | HopperSpec | MmaSpec) -> str:
    exchanged = "Exchanged" * (isinstance(spec, HopperSpec) and spec.exchanged)
    name = f"{exchanged}Ragged{_ragged(spec).capitalize()}" if _ragged(spec) else "Dense"
    return f"  template <int kM, int kN> using Schedule = jc::{name}Schedule<kM, kN>;"


def _tiny(spec: TinySpec) -> Source:
    return _source(
        f"jc_tiny_{_signature(spec)}_{spec.cell}x{spec.cell}",
        "tiny_gemm",
        "TinyGemm<Config>",
        spec,
        {"ElementA": spec.a, "ElementB": spec.b, "OutputOp": spec.out},
        kCell=spec.cell,
        kThreads=spec.threads,
        kMinBlocks=spec.min_blocks,
        kKContiguousA=spec.a_k_contiguous,
        kKContiguousB=spec.b_k_contiguous,
    )


def _gemm(spec: GemmSpec) -> Source:
    tile, family, values = spec.tile, "simt", {}
    if spec.term:
        step = tile.thread_rows * tile.thread_columns * (spec.term.instructions + 1)
        family = f"semiring_{spec.reduce}"
        most = min(_UNROLLED_INSTRUCTIONS // step, tile.depth // tile.slices // 2)
        values = {"kUnroll": next((count for count in (8, 4, 2) if count <= most), 1)}
    return _tiled(
        family,
        "simt_gemm",
        f"SimtGemm<Config, jc::{'Semiring' if spec.term else 'Simt'}WarpOp>",
        spec,
        {"ValueA": sum_dtype(spec.a), "ValueB": sum_dtype(spec.b)},
        kThreadRows=tile.thread_rows,
        kThreadColumns=tile.thread_columns,
        kLaneRows=tile.lane_rows,
        kKMajor=tile.k_major,
        kAsync=spec.async_copy,
        **values,
    )


def _tiled(
    family: str,
    header: str,
    template: str,
    spec: GemmSpec | MmaSpec,
    types: Mapping[str, Output],
    **values: int,
) -> Source:
    """What every form of kernel/tiled_gemm.h needs, beside its own types and values."""
    tile = spec.tile
    return _source(
        f"jc_{family}_{_signature(spec)}_{tile.rows}x{tile.columns}x{tile.depth}",
        header,
        template,
        spec,
        {"ElementA": spec.a, "ElementB": spec.b, "OutputOp": spec.out, **types},
        kRows=tile.rows,
        kColumns=tile.columns,
        kDepth=tile.depth,
        kSlices=tile.slices,
        kStages=spec.stages,
        kMinBlocks=spec.min_blocks,
        kKContiguousA=spec.a_k_contiguous,
        kKContiguousB=spec.b_k_contiguous,
        **values,
    )


def _hopper(spec: HopperSpec) -> Source:
    tile = spec.tile
    form = "pingpong" if tile.ping_pong else "cooperative"
    epilogue = "Register" if spec.warp_tiles else "Warp"
    layouts = (spec.a_k_contiguous, spec.b_k_contiguous)
    first, second = layouts[::-1] if spec.exchanged else layouts
    types, values = {"Element": spec.a, "OutputOp": spec.out}, dict[str, int]()
    if isinstance(spec, DequantizingSpec):
        types |= {"Code": spec.b, "Scale": spec.scales}
        values = {
            "kDepth": spec.depth,
            "kBlockDepth": spec.block_depth,
            "kZeroPoints": spec.zero_points,
        }
    elif spec.low_first:
        low_first_a = spec.low_first == ("b" if spec.exchanged else "a")
        values = {"kLowFirstA": low_first_a, "kCompensated": spec.compensated}
    return _source(
        f"jc_hopper_{_signature(spec)}_{tile.rows}x{tile.columns}_{form}_{tile.cluster}"
        + "_exchanged" * spec.exchanged
        + "_scaled" * spec.scaled
        + "_three_pass" * bool(spec.low_first),
        "hopper_gemm",
        f"HopperGemm<Config, jc::{spec.mainloop}Mainloop, jc::{epilogue}Epilogue>",
        spec,
        types,
        kRows=tile.rows,
        kColumns=tile.columns,
        kStages=spec.stages,
        kBuffers=spec.buffers,
        kGroup=spec.group,
        kUnrolled=isinstance(spec.out, str),
        kRaggedRows=spec.ragged == "rows",
        kCluster=tile.cluster,
        kPingPong=tile.ping_pong,
        kConsumers=tile.consumers,
        kKContiguousA=first,
        kKContiguousB=second,
        kExchanged=spec.exchanged,
        kPieceRows=spec.piece_rows,
        kScaled=spec.scaled,
        **values,
    )


def _type_names(*dtypes: Output) -> str:
    names = [SHORT_TYPES[dtype] if isinstance(dtype, str) else "fused" for dtype in dtypes]
    return "_".join(names if len(set(names)) > 1 else names[:1])


def _source(
    name: str,
    header: str,
    template: str,
    spec: KernelSpec,
    types: Mapping[str, Output],
    **values: int,
) -> Source:
    tiled = spec if isinstance(spec, GemmSpec | HopperSpec | MmaSpec) else None
    clustered = isinstance(spec, HopperSpec) and spec.tile.cluster > 1

    def spelled(alias: str, value: Output) -> str:
        if not isinstance(value, str):
            return "FusedOutput"
        if alias == "OutputOp":
            return f"jc::StoreOutput<{CXX_TYPES[value]}, {CXX_TYPES[accumulator_dtype(value)]}>"
        return CXX_TYPES[value]

    aliases = {alias: spelled(alias, value) for alias, value in types.items()}
    definitions = [output_op_source(x) for x in types.values() if not isinstance(x, str)]
    if isinstance(spec, GemmSpec | ReduceSpec):
        aliases["Reduction"] = _REDUCTIONS[spec.reduce]
    if isinstance(spec, GemmSpec) and spec.term:
        aliases["Term"] = "SemiringTerm"
        definitions.append(term_source(spec.term))

    lines = [
        f'#include "jax_cutlass/kernel/{header}.h"',
        *definitions,
        "struct Config {",
        *(f"  using {alias} = {text};" for alias, text in aliases.items()),
        *([_schedule(tiled)] if tiled else []),
        *(
            f"  static constexpr auto {key} = {str(value).lower()};"
            for key, value in values.items()
        ),
        "};",
        f"using Kernel = jc::{template};",
        f"static_assert(Kernel::kThreads == {spec.threads});",
        f"static_assert(Kernel::kSharedFloats == {tiled.shared_floats if tiled else 0});",
        f"JC_DEFINE_{'CLUSTER_' * clustered}KERNEL({name}, Kernel)",
    ]
    return Source(name, "\n".join(lines) + "\n")
