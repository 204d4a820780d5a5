"""`Gemm`, the one value that describes a product from its primitive to its launch.

A `Gemm` is a pytree, and only its leaves change on the way down. They are JAX's tracers while a
program is traced, abstract values while it is lowered, and the buffers of a custom call in a
launch. All of them have a `shape` and a `dtype`. Every array is row-major, and its axes have
labels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, repeat
from typing import Any, NamedTuple, Self

from jax_cutlass._src.ir.contraction import Contraction, Labels, without
from jax_cutlass._src.ir.dtypes import NARROW_TYPES
from jax_cutlass._src.ir.function import CONSTANT, INPUT, Function
from jax_cutlass._src.ir.packing import SCALE_GRAIN, WHOLE, Packing
from jax_cutlass._src.ir.reduction import Reduction

Array = Any


def _static(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that holds no array."""
    return dataclasses.field(default=default, metadata={"static": True})


class Quantization(NamedTuple):
    """How an operand's codes are stored, and what they stand for."""

    packing: Packing
    # Codes are packed in runs of rows, the last of which is filled up with this many. Codes that
    # are a plain matrix have None.
    padding: int | None
    # The weights' values are rounded to this dtype. With None, the product is of the codes.
    dtype: str | None = None


@dataclass(frozen=True)
class Operand:
    """A stack of matrices. Scales and zero points have its axes, and an entry for each block."""

    data: Array
    labels: Labels = _static()
    scales: Array = None
    zero_points: Array = None
    tensor_scale: Array = None  # It multiplies all scales of a matrix.
    quantization: Quantization | None = _static(None)
    # It is a tangent that primitives/scaled_sum.py made.
    is_scaled_sum: bool = _static(False)
    # With this int32 vector, `data` is a table and the operand is `data[row_index]`. An entry
    # outside the table gives zeros. Only the rewrite of a program on one device makes it, for one
    # operand of a ragged product whose first label is that of the rows.
    row_index: Array = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the values that it stands for."""
        if self.row_index is not None:
            return (*self.row_index.shape, *self.data.shape[1:])
        if self.quantization is None or self.quantization.padding is None:
            return tuple(self.data.shape)
        (*batch, runs, width), (packing, padding, _) = self.data.shape, self.quantization
        return (*batch, runs * packing.run - (padding or 0), width // packing.run_elements)

    @property
    def scaling(self) -> tuple[Array, Array, Array]:
        """Returns the arrays that turn its codes into values, or None for those that it lacks."""
        return self.scales, self.zero_points, self.tensor_scale

    @property
    def dtype(self) -> str:
        """Returns the name of the type of its elements, which are codes if it is quantised."""
        return self.quantization.packing.codes if self.quantization else str(self.data.dtype.name)

    @property
    def value_dtype(self) -> str:
        """Returns the name of the type in which its elements are multiplied."""
        return (self.quantization and self.quantization.dtype) or self.dtype


@dataclass(frozen=True)
class Groups:
    """Makes a product ragged: it counts only the terms whose row lies in their group.

    Just one of the operands and the result has the label of the groups, and the other two have that
    of the rows. So a ragged product's gradients are ragged products too.
    """

    sizes: Array
    rows: int = _static()
    groups: int = _static()
    # The sizes start with the number of rows that come before the first group.
    has_row_offset: bool = _static(False)
    mapped: Labels = _static(())  # `vmap` has added these labels to the product.
    batch: Labels = _static(())  # The sizes have these of them, before their axis of groups.
    # A product that keeps its rows may take the table of tiles from the sort of a few rows.
    tiles: Array = None

    def outer_first(self, labels: Labels) -> Labels:
        """Returns the labels with those of the groups and the rows first, in that order."""
        outer = (self.groups, self.rows)
        return (*(label for label in outer if label in labels), *without(labels, outer))


@dataclass(frozen=True)
class Input:
    """An array that an elementwise function reads. It broadcasts against the result.

    Without `data`, the input counts along its labels, as `iota` does. With `row_index`, `data` is
    a table, from which that index picks a row for each row of the result.
    """

    data: Array
    labels: tuple[int | None, ...] = _static()  # An axis without a label is never split or mapped.
    row_index: "Input | None" = None
    is_donated: bool = _static(False)  # Nothing reads it later, so a result may overwrite it.


@dataclass(frozen=True)
class Definition:
    """An elementwise function as JAX traced it, with any custom derivatives, for JAX's rules.

    The jaxpr takes the accumulators and then the arguments.
    """

    jaxpr: Any = _static()
    arguments: tuple[Array, ...] = ()


@dataclass(frozen=True)
class Rerun:
    """Lets the device skip a product with one stored result, which then stays `previous`.

    The results of a skipped product's reductions are undefined.
    """

    needed: Array  # This is a bool.
    previous: Array = None


@dataclass(frozen=True)
class Elementwise:
    """An epilogue or a semiring's multiplication. Lowering drops its definition."""

    function: Function = _static()
    constants: tuple[bytes, ...] = _static(())
    inputs: tuple[Input, ...] = ()
    definition: Definition | None = None
    # These are the abstract values of the results, if they say more than a shape and a dtype.
    out_avals: tuple[Any, ...] = _static(())
    # There is one for each of the function's reduced nodes. Their results follow the stored ones.
    # Only the rewrite of a whole program makes them, when JAX's transformations are over.
    reductions: tuple[Reduction, ...] = _static(())
    picks: tuple[Input, ...] = ()  # Each `pick` has its indices, which have its result's labels.
    rerun: Rerun | None = None  # Only one that reduces on one device may have it.
    # The function also reads its one accumulator reversed along this label, whose size is 2, as a
    # second accumulator. That too comes only from the rewrite of a program on one device.
    flipped: int | None = _static(None)

    def reductions_with_picks(self) -> Iterator[tuple[Reduction, Input | None]]:
        picks = iter(self.picks)
        return ((x, next(picks) if x.kind == "pick" else None) for x in self.reductions)

    def pruned(self, used: Sequence[bool]) -> Self:
        """Returns it without the stored results that are not used, and what only they need."""
        results = tuple(compress(self.function.results, used))
        function, read = replace(self.function, results=results).pruned()
        return replace(
            self,
            function=function,
            constants=tuple(self.constants[i] for i in read[CONSTANT]),
            inputs=tuple(self.inputs[i] for i in read[INPUT]),
            out_avals=tuple(compress(self.out_avals, chain(used, repeat(True)))),
        )


@dataclass(frozen=True)
class Semiring:
    """Replaces multiplying and adding."""

    multiply: Elementwise
    reduce: str = _static()
    # If there is a reason that no kernel can run `multiply`, only its definition counts.
    obstacle: str | None = _static(None)
    # In a derivative, `multiply` also takes a value of each of these. Only kernels can run that.
    operands: tuple[Input, ...] = ()


class ResultType(NamedTuple):
    labels: tuple[int | None, ...]  # The last axis of top_k's results has None.
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Gemm:
    """`epilogue(lhs @ rhs[0], lhs @ rhs[1])`, or a plain product of `lhs` and one `rhs`."""

    lhs: Operand
    rhs: tuple[Operand, ...]
    out: Labels = _static()
    dtype: Any = _static()  # This is the result's, or the accumulators' if there is an epilogue.
    groups: Groups | None = None
    semiring: Semiring | None = None
    epilogue: Elementwise | None = None

    precision: Any = _static(())  # It is a pair of `lax.Precision`s, or a dot algorithm.
    preferred_dtype: Any = _static(None)  # This is `lax.dot_general`'s `preferred_element_type`.
    weak_type: bool = _static(False)
    out_sharding: Any = _static(None)  # Only a mesh with explicit axes gives one.
    batch_invariant: bool = _static(False)
    kernel_required: bool = _static(False)
    # The rewrite of a program found it, and compares it with XLA together with the work around it.
    from_accelerate: bool = _static(False)

    # Accumulators are wide. Their cotangent is rounded to this, to keep backward products narrow.
    cotangent_dtype: Any = _static(None)
    # The result is the cotangent of a scaled sum, and nothing else uses it.
    feeds_scaled_sum: bool = _static(False)
    # These index the operands in `(lhs, *rhs)` that other products read too, and so share their
    # moves on a mesh. It is None where the rest of the program is not known.
    shared_reads: tuple[int, ...] | None = _static(None)
    remarks: tuple[str, ...] = _static(())  # `explain` prints these.

    @property
    def contraction(self) -> Contraction:
        return Contraction(self.lhs.labels, self.rhs[0].labels, self.out)

    @functools.cached_property
    def sizes(self) -> dict[int, int]:
        """Returns the size of each label."""
        sizes = self.contraction.sizes(self.lhs.shape, self.rhs[0].shape)
        if groups := self.groups:
            *batch, entries = groups.sizes.shape
            sizes.update(zip(groups.batch, batch, strict=True))
            sizes[groups.groups] = entries - groups.has_row_offset
        return sizes

    def size(self, labels: Sequence[int]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def wide(self, labels: Labels) -> Labels:
        """Returns those whose size is over 1, since the others do not affect a layout."""
        return tuple(label for label in labels if self.sizes[label] > 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the accumulators, and of each stored result."""
        return tuple(self.sizes[label] for label in self.out)

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return self.epilogue.reductions if self.epilogue else ()

    def result_types(self) -> list[ResultType]:
        if self.epilogue is None:
            return [ResultType(self.out, self.shape, self.dtype.name)]
        function = self.epilogue.function
        types = [ResultType(self.out, self.shape, dtype) for dtype in function.result_dtypes]
        for reduction, dtype in zip(self.reductions, function.reduced_dtypes, strict=True):
            kept = without(self.out, reduction.labels)
            last = (min(reduction.k, self.size(reduction.labels)),) if reduction.k else ()
            labels, shape = (
                (*kept, *[None] * len(last)),
                (*map(self.sizes.__getitem__, kept), *last),
            )
            types += (ResultType(labels, shape, x) for x in reduction.result_dtypes(dtype))
        return types

    @property
    def algorithm(self) -> str | None:
        """Returns the name of its dot algorithm, if it has one."""
        return None if isinstance(self.precision, tuple) else str(self.precision.name)

    @property
    def allows_tf32(self) -> bool:
        return allows_tf32(self.precision)

    @property
    def quantization(self) -> Quantization | None:
        """Returns how the weights are quantised. Their last labels are then the matrices'."""
        return self.rhs[0].quantization

    @property
    def contracts_columns(self) -> bool:
        """Returns whether it multiplies by the transposes of its quantised weights' matrices."""
        return self.rhs[0].labels[-2] in self.out

    @property
    def scale_block(self) -> tuple[int, int]:
        """Returns how many of the weights' values share a scale, along K and along N."""
        assert self.quantization is not None
        pairs = zip(self.quantization.packing.block, self.rhs[0].scales.shape[-2:], strict=True)
        down, across = (WHOLE if count == 1 else size for size, count in pairs)
        return (across, down) if self.contracts_columns else (down, across)

    @property
    def dequantizes_first(self) -> bool:
        """Returns whether its weights are expanded in memory for a dense kernel.

        A derivative may need that, for a wider left operand or for a sum over further axes.
        """
        if not (self.quantization and self.quantization.dtype):
            return False
        *_, k, n = self.rhs[0].labels
        k, n = (n, k) if self.contracts_columns else (k, n)
        summed = without(self.contraction.contracting, (self.groups.groups,) if self.groups else ())
        mapped = self.groups.mapped if self.groups else ()
        is_layer = without(summed, mapped) == self.lhs.labels[-1:] == (k,) and self.out[-1:] == (n,)
        is_narrow = self.lhs.dtype == self.quantization.dtype in NARROW_TYPES
        return not (is_layer and is_narrow and self.has_kernel_blocks)

    @property
    def has_kernel_blocks(self) -> bool:
        """Returns whether a kernel can apply the scales of its quantised weights."""
        assert self.quantization is not None
        along_k, along_n = (x == WHOLE or x % SCALE_GRAIN == 0 for x in self.scale_block)
        if self.quantization.padding is None:
            return along_k and self.contracts_columns
        return along_k or (along_n and self.scale_block[0] == 1 and self.contracts_columns)

    def products(self) -> list[Self]:
        """Returns the plain product that makes each accumulator."""
        return [replace(self, rhs=(weights,), epilogue=None) for weights in self.rhs]

    def with_operands(self, change: Callable[[Operand], Operand]) -> Self:
        return replace(self, lhs=change(self.lhs), rhs=tuple(map(change, self.rhs)))

    def without_definitions(self) -> Self:
        """Returns all that lowering needs, which equals that of any call with the same code."""
        epilogue, semiring = (
            self.epilogue and replace(self.epilogue, definition=None),
            self.semiring,
        )
        if semiring and not semiring.obstacle:
            semiring = replace(semiring, multiply=replace(semiring.multiply, definition=None))
        return replace(self, epilogue=epilogue, semiring=semiring)


def allows_tf32(precision: Any) -> bool:
    return isinstance(precision, tuple) and all(x.name != "HIGHEST" for x in precision)


PYTREES = (Operand, Groups, Input, Definition, Rerun, Elementwise, Semiring, Gemm)
