"""What Hopper's plans share with the multistage ones: their operands, and each warp's epilogue.

A warp has its accumulators in bands of 16 rows. It visits them in registers
(epilogue/register_epilogue.h), or else stages them in its own slice of shared memory
(epilogue/warp_epilogue.h).
"""

import abc
import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.buffers import Argument
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.source import CXX_TYPES, Config
from jax_cutlass._src.kernels.tiled import TiledPlan

WARP_TILE_ROWS, WARP_TILE_COLUMNS = 16, 64  # epilogue/warp_tile.h
MAX_HELD_REGISTERS = 192  # Beside more accumulators and tables, a thread would spill.
_MAX_WARP_TILES = 4
_MAX_UNROLLED_INSTRUCTIONS = 20


@dataclass(frozen=True)
class TensorCorePlan(TiledPlan):
    """Its tile has `m` and `n`."""

    a: Matrices  # The kernel gets the operands so, which may be after a copy.
    b: Matrices

    header: ClassVar[str]  # It defines the mainloop or the pipeline.

    @abc.abstractmethod
    def operands(self) -> Struct:
        """Returns the `Operands` of the mainloop or the pipeline."""

    @property
    @abc.abstractmethod
    def stage_bytes(self) -> int:
        """Returns the shared memory of one stage."""

    @property
    @abc.abstractmethod
    def warp_shape(self) -> tuple[int, int]:
        """Returns the rows and the columns of one warp's accumulators."""

    @property
    @abc.abstractmethod
    def has_all_registers(self) -> bool:
        """Returns whether a thread may have nearly the 255 registers that the hardware allows."""

    @property
    @abc.abstractmethod
    def edge_tile(self) -> tuple[int, int]:
        """Returns the rows and columns that run the epilogue if any of them is in the matrix."""

    @property
    @abc.abstractmethod
    def epilogue_buffers(self) -> int:
        """Returns how many subtiles a warp may have in shared memory at once."""

    @property
    def extents(self) -> tuple[int, int]:
        """Returns the rows and columns that the kernel's tiles cover."""
        m, n = self.problem.m, self.problem.n * self.problem.accumulators
        return (n, m) if self.swap_ab else (m, n)

    @property
    def thread_accumulators(self) -> int:
        return math.prod(self.warp_shape) // WARP

    @functools.cached_property
    def warp_tiles(self) -> int:
        """Returns how many the arrays of the result's shape need, or zero unless all fit one."""
        results, matrices = self.visitor.function.result_dtypes, self.visitor.matrix_inputs
        matrices = [] if self.visitor.flip else matrices
        narrow = {*results, *(x.dtype for x in matrices)} <= {*NARROW_TYPES}
        count = max(len(results), len(matrices))
        fits = count <= _MAX_WARP_TILES and all(x.columns.is_contiguous for x in matrices)
        return count if narrow and fits and not self.swap_ab else 0

    @property
    def visits_registers(self) -> bool:
        """Returns whether it has epilogue/register_epilogue.h, which alone reduces and flips."""
        is_needed = self.visitor.reducers or self.visitor.flip
        return bool(self.warp_tiles or (is_needed and not self.swap_ab))

    @property
    def epilogue(self) -> str:
        """Returns the name of its epilogue's template."""
        return "RegisterEpilogue" if self.visits_registers else "WarpEpilogue"

    @property
    def can_flip(self) -> bool:
        visitor, (rows, columns) = self.problem.visitor, self.warp_shape
        flip = visitor.flip
        if flip is None or self.splits > 1 or self.slot_shape is None or not self.has_all_registers:
            return False
        held = self.thread_accumulators + rows // WARP_TILE_ROWS * flip.registers
        is_short = visitor.instructions <= 2 * _MAX_UNROLLED_INSTRUCTIONS
        return held <= MAX_HELD_REGISTERS and flip.fits(columns) and is_short

    @property
    def slot_shape(self) -> tuple[int, int] | None:
        width = self.warp_shape[1] // self.problem.accumulators
        return None if self.swap_ab or width % WARP_TILE_COLUMNS else (WARP_TILE_ROWS, width)

    @property
    def has_partial_slots(self) -> bool:
        """Returns whether a tile may reach past the matrix, where a reducer must mask it."""
        problem, (rows, columns), reducers = self.problem, self.edge_tile, self.visitor.reducers
        if problem.n * problem.accumulators % columns:
            return bool(reducers)
        return bool(problem.ragged or problem.m % rows) and not all(x.keeps_rows for x in reducers)

    @property
    def subtile_m(self) -> int:
        """Returns the rows that epilogue/warp_epilogue.h transposes at a time with `swap_ab`."""
        return 32

    @property
    def is_unrolled(self) -> bool:
        """Returns whether the visitor is short enough to be repeated for every fragment."""
        visitor = self.visitor
        is_short = visitor.instructions <= _MAX_UNROLLED_INSTRUCTIONS and not visitor.matrix_inputs
        return not visitor.is_fused or bool(visitor.flip or (visitor.reducers and is_short))

    @property
    def epilogue_fragments(self) -> int:
        """Returns how many fragments the visitor takes at once, which the registers limit."""
        visitor = self.visitor
        if visitor.flip:
            return 2
        if self.thread_accumulators > 128:
            return 2 if visitor.reducers and self.is_unrolled else 1
        has_few_arrays = self.warp_tiles == 1 or not self.problem.full_arrays
        short = not visitor.is_fused or (visitor.instructions <= 32 and has_few_arrays)
        return 4 if short and self.has_all_registers else 2

    def slice_floats(self, buffers: int) -> int:
        """Returns the shared memory of one warp's epilogue."""
        if self.visits_registers:
            return buffers * self.warp_tiles * WARP_TILE_ROWS * WARP_TILE_COLUMNS // 2
        return self.subtile_m * 20 if self.swap_ab else 8 * (math.gcd(self.warp_shape[1], 128) + 8)

    def shared_config(self) -> Config:
        """Returns the members of `Config` that both kernels have."""
        first, second = (self.b, self.a) if self.swap_ab else (self.a, self.b)
        return {
            "Element": CXX_TYPES[self.a.dtype],
            "Visitor": self.visitor.cxx,
            "kTileM": self.tile.m,
            "kTileN": self.tile.n,
            "kWarpN": self.warp_shape[1],
            "kWarpTiles": self.warp_tiles,
            "kEpilogueBuffers": self.epilogue_buffers,
            "kEpilogueFragments": self.epilogue_fragments,
            "kUnrolled": self.is_unrolled,
            "kSparsePass": any(x.indices or x.selects for x in self.visitor.reducers),
            "kEdgePass": self.has_partial_slots,
            "kRaggedM": self.problem.ragged == "m",
            "kSegmented": self.segment_k > 0,
            "kKMajorA": first.k_major,
            "kKMajorB": second.k_major,
            "kGathersA": first.row_index is not None,
            "kGathersB": second.row_index is not None,
            "kSwapAB": self.swap_ab,
            "kSubtileM": self.subtile_m,
        }

    def copy_cycles(self) -> float:
        sizes = zip((self.a, self.b), self.problem.array_bytes, strict=False)
        return sum(
            cost.copy_cycles(size, self.gpu)
            for operand, size in sizes
            if isinstance(buffer := operand.buffers[0], Argument) and buffer.repacking
        )
