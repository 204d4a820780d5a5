"""The epilogue visitor, which turns finished accumulators into results (epilogue/visitor.h)."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_cutlass._src.ir.contraction import Labels, stride
from jax_cutlass._src.ir.dtypes import accumulator_dtype
from jax_cutlass._src.ir.function import CONSTANT, INPUT, Function, identity
from jax_cutlass._src.ir.gemm import Gemm, Input
from jax_cutlass._src.kernels.buffers import Buffer
from jax_cutlass._src.kernels.flip import Flip, flip_of
from jax_cutlass._src.kernels.matrices import Matrices
from jax_cutlass._src.kernels.params import Int64, Struct, divisor
from jax_cutlass._src.kernels.printing import visitor_source
from jax_cutlass._src.kernels.reducer import Coordinates, Reducer, Slots, reducer_of
from jax_cutlass._src.kernels.relaxation import relaxed
from jax_cutlass._src.kernels.source import CXX_TYPES, SHORT_TYPES


class AxisMap(NamedTuple):
    """From a kernel's row, column or batch index to an offset in an input (tile/element_map.h)."""

    runs: tuple[tuple[int, int], ...]  # Each has a stride and an extent, with the innermost first.
    indices: Buffer | None = None  # These say which step of the one run each row takes.

    @property
    def is_contiguous(self) -> bool:
        return [step for step, _ in self.runs] == [1] and self.indices is None

    @property
    def cxx(self) -> str:
        unit = str(self.is_contiguous).lower()
        return "jc::IndexedAxisMap" if self.indices else f"jc::AxisMap<{len(self.runs)}, {unit}>"

    def params(self) -> Struct:
        if self.indices:
            ((step, extent),) = self.runs
            return {"indices": self.indices, "stride": Int64(step), "last": extent - 1}
        runs = self.runs or ((0, 1),)
        return {"runs": [{"stride": Int64(step), "extent": divisor(size)} for step, size in runs]}


class VisitorInput(NamedTuple):
    """How a kernel finds an input's element. Without a buffer, the value is the offset itself."""

    buffer: Buffer | None
    dtype: str
    batch: AxisMap
    rows: AxisMap
    columns: AxisMap
    is_flip_index: bool = False  # It counts along the label of a flip.

    @property
    def cxx(self) -> str:
        if self.buffer is None:
            return f"jc::{'FlipIndex' if self.is_flip_index else 'AxisIndex'}<{self.map_cxx}>"
        return f"jc::CapturedArray<{CXX_TYPES[self.dtype]}, {self.map_cxx}>"

    @property
    def map_cxx(self) -> str:
        return f"jc::ElementMap<{self.batch.cxx}, {self.rows.cxx}, {self.columns.cxx}>"

    def params(self) -> Struct:
        axes = {"batch": self.batch, "rows": self.rows, "columns": self.columns}
        element_map: Struct = {name: axis.params() for name, axis in axes.items()}
        return element_map if self.buffer is None else {"data": self.buffer, "map": element_map}


@dataclass(frozen=True)
class Visitor:
    """Applies a function and stores its results. One that only rounds is C++'s `StoreVisitor`."""

    function: Function
    inputs: tuple[VisitorInput, ...] = ()
    constants: tuple[bytes, ...] = ()
    reducers: tuple[Reducer, ...] = ()
    needed: Buffer | None = None  # If this bool is false, the kernel returns at once.
    flip: Flip | None = None

    @functools.cached_property
    def stored_dtype(self) -> str | None:
        return self.function.stored_dtype()

    @property
    def is_fused(self) -> bool:
        return self.stored_dtype is None

    @property
    def accumulator_dtype(self) -> str:
        return accumulator_dtype(self.stored_dtype or self.function.nodes[0].dtype)

    @property
    def instructions(self) -> int:
        """Returns an estimate of the instructions for one element, beyond storing it."""
        reducing = sum(reducer.instructions for reducer in self.reducers)
        return self.function.instructions + len(self.inputs) + reducing if self.is_fused else 0

    @property
    def runs_twice(self) -> bool:
        """Returns whether the kernel is launched again, to store the values that top_k chose."""
        return any(reducer.is_top_k for reducer in self.reducers)

    def state_words(self, *, keeps_rows: bool) -> int:
        return sum(x.state_words for x in self.reducers if x.keeps_rows == keeps_rows)

    def selecting(self, reducer: Reducer) -> "Visitor":
        """Returns the visitor for top_k's second run, which computes the same bits again."""
        reduced = (self.function.reduced[reducer.index],)
        function, read = replace(self.function, results=(), reduced=reduced).pruned()
        inputs = tuple(self.inputs[i] for i in read[INPUT])
        constants = tuple(self.constants[i] for i in read[CONSTANT])
        return Visitor(function, inputs, constants, (replace(reducer, selects=True),))

    @functools.cached_property
    def matrix_inputs(self) -> list[VisitorInput]:
        """Returns the inputs that vary by row and by column."""
        return [x for x in self.inputs if x.rows.runs and x.columns.runs]

    @property
    def name(self) -> str:
        """Returns its part of a kernel's name."""
        return (
            SHORT_TYPES[self.stored_dtype]
            if self.stored_dtype
            else "reducing"
            if self.reducers
            else "fused"
        )

    @property
    def cxx(self) -> str:
        if self.stored_dtype is None:
            return "FusedVisitor"
        return (
            f"jc::StoreVisitor<{CXX_TYPES[self.stored_dtype]}, {CXX_TYPES[self.accumulator_dtype]}>"
        )

    def definitions(self, slots: Sequence[Slots] = ()) -> list[str]:
        """Returns the C++ that `cxx` needs, given each reducer's slots."""
        if not self.is_fused:
            return []
        # Loading more rows ahead hides their latency, and costs registers and code.
        by_row = sum(bool(x.buffer and x.rows.runs) for x in self.inputs)
        is_long = len(self.inputs) > 4 or len(self.function.nodes) > 48
        prefetch_rows = 1 if by_row == 0 or is_long else 4 if by_row <= 2 else 2
        source = visitor_source(
            self.function,
            [x.cxx for x in self.inputs],
            list(map(Reducer.cxx, self.reducers, slots)),
            matrix_inputs=len(self.matrix_inputs),
            flip=self.flip,
            prefetch_rows=prefetch_rows,
            may_skip=self.needed is not None,
            state_words=(self.state_words(keeps_rows=True), self.state_words(keeps_rows=False)),
        )
        return [source]

    def params(self, out: Matrices, slots: Sequence[Slots] = ()) -> Struct:
        if not self.is_fused:
            return out.tensor_refs()[0]
        return {
            **{f"out{i}": ref for i, ref in enumerate(out.tensor_refs())},
            **{f"in{i}": x.params() for i, x in enumerate(self.inputs)},
            **{f"reducer{i}": x.params(slots[i]) for i, x in enumerate(self.reducers)},
            **{f"constant{i}": value for i, value in enumerate(self.constants)},
            **({"needed": self.needed} if self.needed else {}),
        }


def visitor_of(gemm: Gemm, coordinates: Coordinates) -> Visitor | None:
    """Returns the visitor for a kernel with these coordinates, unless that cannot reduce or flip.

    Each input has its own maps, so inputs put no constraint on how the product's axes are merged.
    """
    if (epilogue := gemm.epilogue) is None:
        return Visitor(identity(1, gemm.dtype.name))
    function = epilogue.function
    if not gemm.batch_invariant:
        function = relaxed(function, epilogue.constants)

    def visitor_input(read: Input, dtype: str) -> VisitorInput:
        batch, rows, columns = axis_maps(read, gemm.sizes, coordinates)
        if read.row_index:
            lines, line = read.data.shape
            rows = AxisMap(((line, lines),), read.row_index.data)
        is_flip_index = read.data is None and read.labels == (epilogue.flipped,)
        return VisitorInput(read.data, dtype, batch, rows, columns, is_flip_index)

    inputs = map(visitor_input, epilogue.inputs, function.dtypes(INPUT))
    reductions = enumerate(epilogue.reductions_with_picks())
    reducers = [
        reducer_of(i, own, function.reduced_dtypes[i], pick, coordinates)
        for i, (own, pick) in reductions
    ]
    if None in reducers:
        return None
    needed = epilogue.rerun.needed if epilogue.rerun else None
    visitor = Visitor(function, (*inputs,), epilogue.constants, (*filter(None, reducers),), needed)
    if epilogue.flipped is None:
        return visitor
    if epilogue.flipped not in (columns := coordinates.columns):
        return None
    distance = gemm.size(columns[: columns.index(epilogue.flipped)])
    return replace(visitor, flip=flip_of(distance, [x.columns.runs for x in visitor.matrix_inputs]))


def axis_maps(read: Input, sizes: Mapping[int, int], indices: Iterable[Labels]) -> list[AxisMap]:
    """Returns the input's map for each index of a kernel, given the labels along those."""
    return [_axis_map(labels, sizes, _strides(read, sizes)) for labels in indices]


def _strides(read: Input, label_sizes: Mapping[Any, int]) -> dict[int | None, int]:
    """Returns the input's stride along each label over which it varies."""
    shape = map(label_sizes.__getitem__, read.labels) if read.data is None else read.data.shape
    axes, sizes = tuple(range(len(read.labels))), dict(enumerate(shape))
    return {read.labels[axis]: stride(axes, sizes, axis) for axis in axes if sizes[axis] != 1}


def _axis_map(labels: Labels, sizes: Mapping[int, int], strides: dict[int | None, int]) -> AxisMap:
    runs: list[tuple[int, int]] = []
    for label in labels:
        step = strides.get(label, 0)
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * sizes[label]
        else:
            runs.append((step, sizes[label]))
    return AxisMap(tuple(runs) if any(step for step, _ in runs) else ())
