"""How a kernel reduces: along its rows or its columns, tile by tile (epilogue/reducer.h)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass._src.ir.contraction import Labels
from jax_cutlass._src.ir.dtypes import registers
from jax_cutlass._src.ir.gemm import Input
from jax_cutlass._src.ir.gpu import WARP
from jax_cutlass._src.ir.reduction import Reduction
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.kernels.buffers import Argument, Partials, Workspace
from jax_cutlass._src.kernels.params import Struct
from jax_cutlass._src.kernels.source import CXX_TYPES, Launch

# Each kind has its operation in C++, and about so many instructions for one value. Comparisons and
# selections count twice, since an SM has half as many units for them.
_OPERATIONS = {
    "sum": ("jc::Fold<{}, jc::Addition>", 1),
    "max": ("jc::Fold<{}, jc::Maximum>", 2),
    "min": ("jc::Fold<{}, jc::Minimum>", 2),
    "argmax": ("jc::ArgExtremum<{}, true>", 8),
    "argmin": ("jc::ArgExtremum<{}, false>", 8),
    "sum_exp": ("jc::SumExp<{}>", 8),
    "top_k": ("jc::TotalOrderMaximum<{}>", 6),
    "pick": ("jc::Picker<{}>", 1),
}
_COLUMN_COST = 4  # A column's values lie in many lanes, so it takes so many times as long.
_TOP_K_WARPS = 8  # Their rows' maxima share a sector of 32 bytes.


class Coordinates(NamedTuple):
    """The labels along a kernel's batch index, rows and columns, each with the innermost first."""

    batch: Labels
    rows: Labels
    columns: Labels


class Slots(NamedTuple):
    """Each matrix has `lines` rows or columns to reduce, which are cut into slots of `width`."""

    matrices: int
    lines: int
    length: int
    width: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.length, self.width)


@dataclass(frozen=True)
class Reducer:
    index: int  # It is the reduction's place in the epilogue.
    reduction: Reduction
    dtype: str
    keeps_rows: bool
    indices: Argument | None = None  # A pick has these, in the order of its rows.
    selects: bool = False  # This is top_k's second run, which stores the chosen slots' values.

    @property
    def is_top_k(self) -> bool:
        return self.reduction.kind == "top_k"

    @property
    def is_final(self) -> bool:
        """Returns whether XLA has no partial results to merge."""
        return self.is_top_k or self.indices is not None

    @property
    def state_words(self) -> int:
        if self.indices:
            return 1
        members = 1 if self.is_top_k else self.reduction.result_count
        return 2 if self.selects else members * registers(self.dtype)

    @property
    def instructions(self) -> int:
        return _OPERATIONS[self.reduction.kind][1] * (1 if self.keeps_rows else _COLUMN_COST)

    def cxx(self, slots: Slots) -> str:
        if self.selects:
            return f"jc::SlotSelector<{CXX_TYPES[self.dtype]}, {slots.width}>"
        operation = _OPERATIONS[self.reduction.kind][0].format(CXX_TYPES[self.dtype])
        return (
            operation
            if self.indices
            else f"jc::Reducer<{operation}, {str(self.keeps_rows).lower()}>"
        )

    def results(self, slots: Slots) -> list[Partials]:
        """Returns the arrays that XLA gets."""
        shape: tuple[int, ...] = (slots.matrices, slots.count, slots.lines)
        if self.is_final:
            shape = (slots.matrices, slots.lines, *[self.reduction.k] * self.is_top_k)
        dtypes = self.reduction.result_dtypes(self.dtype)
        return [Partials(self.index, i, shape, dtype) for i, dtype in enumerate(dtypes)]

    def state_bytes(self, slots: Slots) -> int:
        """Returns the size of all the tiles' partial results."""
        return 4 * self.state_words * slots.matrices * slots.count * slots.lines

    def params(self, slots: Slots) -> Struct:
        if self.selects:
            return self._workspace(slots)
        if self.indices:
            return {"values": self.results(slots)[0], "labels": self.indices, "lines": slots.lines}
        parts = [self._workspace(slots)["maxima"]] if self.is_top_k else self.results(slots)
        return {"parts": [parts[0], parts[-1]], "slots": slots.count, "lines": slots.lines}

    def _workspace(self, slots: Slots) -> Struct:
        rows, k, words = slots.matrices * slots.lines, self.reduction.k, registers(self.dtype)
        sizes = {
            "maxima": words * slots.count,
            "chosen": k,
            "bounds": words,
            "values": words * k * slots.width,
        }
        arrays = {name: Workspace(f"{name}{self.index}", rows * x) for name, x in sizes.items()}
        return {**arrays, "slots": slots.count, "lines": slots.lines, "k": k}

    def top_k_launch(self, slots: Slots, *, chooses_slots: bool) -> Launch:
        """Returns the kernel that follows top_k's first or its second run."""
        values, indices = self.results(slots)
        return Launch(
            name="jc_top_k_slots" if chooses_slots else "jc_top_k",
            template="TopK<Config>",
            headers=["kernel/top_k.h"],
            config={
                "Value": CXX_TYPES[self.dtype],
                "kSlotWidth": slots.width,
                "kThreads": _TOP_K_WARPS * WARP,
                "kChoosesSlots": chooses_slots,
            },
            params={
                "workspace": self._workspace(slots),
                "values": values,
                "indices": indices,
                "matrices": slots.matrices,
                "columns": slots.length,
            },
            grid=(ceil_div(slots.matrices * slots.lines, _TOP_K_WARPS), 1, 1),
            threads=_TOP_K_WARPS * WARP,
        )


def reducer_of(
    index: int, reduction: Reduction, dtype: str, pick: Input | None, coordinates: Coordinates
) -> Reducer | None:
    """Returns None unless the reduction takes in all of the kernel's columns, or all of its rows.

    XLA finishes along any other labels.
    """
    labels = reduction.labels[::-1]
    for own, keeps_rows in ((coordinates.columns, True), (coordinates.rows, False)):
        if reduction.kind in ("top_k", "pick"):
            fits = keeps_rows and own == labels
        elif reduction.has_indices:
            fits = any(labels[i : i + len(own)] == own for i in range(len(labels)))
        else:
            fits = set(own) <= set(labels)
        if own and fits:
            return Reducer(
                index, reduction, dtype, keeps_rows, _by_rows(pick, coordinates) if pick else None
            )
    return None


def _by_rows(pick: Input, coordinates: Coordinates) -> Argument:
    """Returns its indices, which XLA copies unless they lie in the order of the kernel's rows."""
    wanted = [pick.labels.index(x) for x in (*coordinates.rows, *coordinates.batch)[::-1]]
    narrow = (axis for axis in range(len(pick.labels)) if axis not in wanted)
    indices: Argument = pick.data
    return indices if wanted == sorted(wanted) else replace(indices, order=(*narrow, *wanted))
