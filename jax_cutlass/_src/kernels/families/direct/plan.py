"""A plan for kernel/direct_gemm.h, and its launch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.kernels.cost import LAUNCH_GAP
from jax_cutlass._src.kernels.families.direct import estimate
from jax_cutlass._src.kernels.families.direct.tiles import DirectTile, fragments
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.source import CXX_TYPES, Launch, struct_source


@dataclass(frozen=True)
class DirectPlan(Plan):
    tile: DirectTile

    costs: ClassVar = estimate.DirectCosts
    has_exact_sizes: ClassVar = True

    @property
    def name(self) -> str:
        problem = self.problem
        return f"jc_direct_{self.signature(problem.visitor, problem.a.k_major, problem.b.k_major)}"

    def describe(self) -> str:
        tile = self.tile
        return f"kernel {self.name}, thread tile {tile.rows}x{tile.width}, slices {tile.slices}"

    @property
    def launches(self) -> list[Launch]:
        problem, tile, out = self.problem, self.tile, self.problem.out

        def array(name: str, dtype: str, strides: Sequence[int], **more: int) -> str:
            named = zip(("kMatrixStride", "kRowStride", "kColumnStride"), strides, strict=True)
            return struct_source(
                f"Array{name}", {"Element": CXX_TYPES[dtype], **dict(named), **more}
            )

        operands = zip("AB", fragments(problem, tile), strict=True)
        launch = Launch(
            name=self.name,
            template="DirectGemm<Config>",
            headers=["kernel/direct_gemm.h"],
            definitions=[
                *(
                    array(name, problem.a.dtype, x.strides, kKMajor=x.k_major, kVector=vector)
                    for name, (x, vector, _, _) in operands
                ),
                array("Out", out.dtype, (sum(out.batch_strides), out.stride, 1)),
            ],
            config={
                **{name: f"Array{name}" for name in ("A", "B", "Out")},
                "kMatrices": problem.matrices,
                "kM": problem.m,
                "kN": problem.n,
                "kK": problem.k,
                "kRows": tile.rows,
                "kWidth": tile.width,
                "kSlices": tile.slices,
                "kRun": tile.run,
                "kLanes": tile.lanes,
                "kThreads": tile.threads,
            },
            params={"a": problem.a.buffers[0], "b": problem.b.buffers[0], "out": out.buffers[0]},
            grid=(tile.blocks(problem), 1, 1),
            threads=tile.threads,
            shared_floats=tile.accumulators * tile.threads * (tile.lanes * tile.slices > WARP),
        )
        return [launch]

    @functools.cached_property
    def work(self) -> estimate.Work:
        return estimate.work_of(self.problem, self.gpu, self.tile)

    def cycles(self) -> float:
        return LAUNCH_GAP + estimate.cycles(self.work, self.gpu)
