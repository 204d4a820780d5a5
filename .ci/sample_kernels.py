"""Writes sources that instantiate each kind of kernel, for clang-tidy."""

import sys
from dataclasses import replace
from pathlib import Path

from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.model.card import CARDS
from jax_cutlass._src.model.function import (
    OPERAND,
    Access,
    AxisMap,
    Function,
    FusedOutput,
    Node,
    identity,
)
from jax_cutlass._src.model.spec import (
    DequantizingSpec,
    GemmSpec,
    HopperSpec,
    HopperTile,
    MmaSpec,
    SplitSpec,
    TableSpec,
    TransposeSpec,
)
from jax_cutlass._src.planning.mma import DOUBLE_TILE_RATES
from jax_cutlass._src.planning.planner import usual_kernels
from jax_cutlass._src.planning.tiled import tiled_kernels
from jax_cutlass._src.planning.tiles import WIDE_TILE_RATES

directory, card = Path(sys.argv[1]), CARDS[90]
directory.mkdir(parents=True, exist_ok=True)
one_of_each = {type(spec): spec for spec in usual_kernels(card)}
# The second accumulator is picked by a captured bool or an index.
nodes = [*identity(2).nodes, Node(OPERAND, "bool", (0,)), Node(OPERAND, "int64", (1,))]
nodes += [Node("convert", "bool", (3,)), Node("bit_or", "bool", (2, 4))]
function = Function(2, (*nodes, Node("select", "float32", (5, 0, 1))), (6,))
maps = (AxisMap(0, False), AxisMap(2, False), AxisMap(1, True))
pair = FusedOutput(function, (Access(True, *maps), Access(False, *maps)))
# A matrix and a row of 16 bits are added, which Hopper does in registers.
nodes = [*identity(1).nodes, Node(OPERAND, "float16", (0,)), Node(OPERAND, "float16", (1,))]
function = Function(1, (*nodes, Node("multiply_add", "float16", (0, 1, 2))), (3,))
residual = FusedOutput(function, (Access(True, *maps), Access(True, maps[0], maps[0], maps[2])))
picked = replace(residual, accesses=(Access(True, maps[0], AxisMap(1, False, True), maps[2]),) * 2)
distance = Function(2, (*identity(2).nodes, Node("sub", "float32", (0, 1))), (2,))
narrow = tiled_kernels("float16", card)[0]
fp8, small = "float8_e4m3fn", HopperTile(128, 64, False, 1)
scaling = {"stage_depth": 128, "block_depth": 32, "scales": "float16", "zero_points": True}
specs = [
    HopperSpec(small, fp8, fp8, "float32", True, True, scaled=True),
    DequantizingSpec(small, "float16", "int4", pair, True, True, True, parts=2, **scaling),
    *one_of_each.values(),
    narrow,
    replace(narrow, out=pair),
    HopperSpec(HopperTile(128, 256, False, 2), "bfloat16", "bfloat16", pair, True, False),
    HopperSpec(HopperTile(128, 64, False, 1), "float32", "float32", "float32", True, False, True),
    HopperSpec(HopperTile(128, 128, True, 1), "float16", "float16", residual, True, True),
    HopperSpec(
        HopperTile(64, 64, True, 1), "float16", "float16", "float16", False, False, False, "depth"
    ),
    replace(narrow, out=picked, ragged="rows"),
    replace(narrow, out="float32", term=distance, reduce="max"),
    GemmSpec(next(iter(WIDE_TILE_RATES[2])), *["complex64"] * 3, True, False, True, 32),
    MmaSpec(next(iter(DOUBLE_TILE_RATES["complex128"])), *["complex128"] * 3, True, False),
    HopperSpec(small, "float32", "float32", "float32", True, True, low_first="a"),
    SplitSpec(),
    TableSpec(),
    TransposeSpec(),
]
for number, spec in enumerate(specs):
    (directory / f"{number}.cc").write_text(kernel_source(spec).text, encoding="utf-8")
