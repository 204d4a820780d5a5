"""What each device does: it multiplies its blocks, adds up with the others, and then finishes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_cutlass._src.fusion.evaluation import evaluate
from jax_cutlass._src.lowering.epilogue import Epilogue, trace_epilogue, weight_count
from jax_cutlass._src.lowering.fallback import warn_once
from jax_cutlass._src.lowering.groups import group_bounds, sizes_with_lead
from jax_cutlass._src.lowering.one_device import local_p
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.stored import Stored
from jax_cutlass._src.model.contraction import Labels, Ragged
from jax_cutlass._src.model.function import CONSTANT, Function
from jax_cutlass._src.model.plan import ceil_div
from jax_cutlass._src.sharding.collectives import moved, reduced, without_padding
from jax_cutlass._src.sharding.moves import Mesh, Splits, parts
from jax_cutlass._src.sharding.placement import Placement, Sharded, place

# For each matrix, the forms that other products have had XLA make of it, which XLA does only once.
History = Sequence[dict[Hashable, list[Splits]]]


@dataclasses.dataclass(frozen=True)
class Share:
    """A product and the kernel's part of its epilogue, for blocks of any size.

    Its inputs are the matrices, the function's operands and the product's extras, each with its
    axes in the order in which they lie in memory. Its `repr` has all that it depends on.
    """

    product: Product
    sizes: Mapping[int, int]
    inputs: tuple[
        tuple[int | None, ...], ...
    ]  # Their labels. None is for an axis that stays whole.
    function: Function | None
    constants: tuple[bytes, ...]
    explicit: bool  # Its mesh.

    @property
    def matrices(self) -> int:
        return 1 + (self.function.accumulators if self.function else 1)

    @property
    def extras(self) -> int:
        """The index of the first among the inputs."""
        return len(self.inputs) - self.product.extras(self.matrices - 1)

    @property
    def units(self) -> dict[int, int]:
        """For the labels that cannot be cut just anywhere, the most parts that they may have."""
        if self.product.semiring:  # No padding is neutral.
            return {label: self.sizes[label] for label in self.product.contraction.summed}
        if (quantization := self.product.quantization) is None:
            return {}
        labels = self.product.contraction.rhs[-2:]
        return dict(
            zip(labels, quantization.units(*map(self.sizes.__getitem__, labels)), strict=True)
        )

    def place(
        self, mesh: Mesh, avals: Sequence[Any], splits: Sequence[Splits], history: History
    ) -> Placement:
        """`avals` and `splits` are those of the inputs and then of the results."""
        product, count = self.product, len(self.inputs)
        labels = self.inputs + (product.contraction.out,) * (len(avals) - count)
        forms = [[own] for own in splits]
        for i, earlier in enumerate(history):
            forms[i] = earlier.setdefault((*mesh.items(), splits[i]), forms[i])
        arrays = [
            Sharded(own, aval.shape, aval.dtype.itemsize, tuple(made))
            for own, aval, made in zip(labels, avals, forms, strict=True)
        ]
        sum_dtype = product.sum_dtype(avals[0].dtype, avals[1].dtype)
        placement = place(
            product.contraction,
            mesh,
            arrays[: self.matrices],
            arrays[self.matrices : self.extras],
            arrays[self.extras : count],
            arrays[count:],
            (self.matrices - 1) * sum_dtype.itemsize,
            self.units,
            batch_invariant=product.batch_invariant,
            explicit=self.explicit,
            ragged=product.ragged is not None,
        )
        for made, move in zip(forms, placement.inputs, strict=False):
            if move.border not in made:
                made.append(move.border)
        return placement

    def run(self, placement: Placement, *given: jax.Array) -> list[jax.Array]:
        blocks = [moved(x, way.steps) for x, way in zip(given, placement.inputs, strict=True)]
        product = self.product
        matrices = [self._matrix(placement, i, blocks[i]) for i in range(self.matrices)]
        blocks, extras = blocks[: self.extras], blocks[self.extras :]
        if product.ragged:
            extras = [self._own_sizes(product.ragged, placement, *extras)]
            product = dataclasses.replace(product, ragged=product.ragged._replace(has_lead=True))
        finish = functools.partial(self._finish, blocks)
        if parts(placement.mesh, placement.summed) == 1:
            results = _multiply(product, matrices, extras, finish if self.function else None)
        else:
            if product.batch_invariant:
                warn_once("a part of this product: the sum over devices that split its summed axis")
            dtype = product.sum_dtype(matrices[0].dtype, matrices[1].dtype)
            both = (lambda *sums: sums) if self.matrices > 2 else None
            partials = _multiply(dataclasses.replace(product, dtype=dtype), matrices, extras, both)
            reduce, out = (
                product.semiring.reduce if product.semiring else "sum",
                product.contraction.out,
            )
            results = finish(*(reduced(x, reduce, out, placement) for x in partials))
        return [moved(x, way.steps) for x, way in zip(results, placement.results, strict=True)]

    def _matrix(self, placement: Placement, index: int, block: jax.Array) -> jax.Array:
        labels, stored = self.product.contraction, self.inputs[index]
        for axis, label in enumerate(stored):
            if label is not None and label not in labels.out:
                block = without_padding(block, axis, placement.product[label], self.sizes[label])
        return lax.transpose(block, list(map(stored.index, labels.rhs if index else labels.lhs)))

    def _own_sizes(self, ragged: Ragged, placement: Placement, sizes: jax.Array) -> jax.Array:
        """Of the device's groups, within its rows."""

        def block(label: int) -> tuple[Any, int]:
            split = placement.product[label]
            count = ceil_div(self.sizes[label], parts(placement.mesh, split))
            return lax.axis_index(split) * count if split else 0, count

        first, rows = block(ragged.rows)
        bounds = group_bounds(sizes, self.sizes[ragged.rows], ragged.has_lead)
        return sizes_with_lead(jnp.clip(bounds - first, 0, rows), *block(ragged.groups))

    def _finish(self, blocks: Sequence[jax.Array], *sums: jax.Array) -> list[jax.Array]:
        if self.function is None:
            return [sums[0].astype(self.product.dtype)]
        out, shape = self.product.contraction.out, sums[0].shape
        pairs = list(zip(blocks, self.inputs, strict=False))[self.matrices :]
        operands = [_expanded(block, stored, out, shape) for block, stored in pairs]
        constants = map(np.frombuffer, self.constants, self.function.dtypes(CONSTANT))
        return evaluate(self.function, sums, operands, [value for (value,) in constants])


Run = Callable[..., list[jax.Array]]  # Such as `Share.run`.


def share_of(
    product: Product, epilogue: Epilogue | None, avals: Sequence[Any], orders: Sequence[Stored]
) -> tuple[Share, Callable[..., list[jax.Array]]]:
    """Also returns what makes its inputs from the stored matrices and the kernel's other arrays.

    `avals` and `orders` are those of the primitive's operands.
    """
    labels = product.contraction
    sizes = product.sizes([aval.shape for aval in avals])
    own: list[Sequence[int | None]] = [labels.lhs]
    own += [labels.rhs] * weight_count(epilogue)
    matrices = len(own)
    axes = [order.axes for order in orders[:matrices]]
    indices, function, constants = {}, None, tuple[bytes, ...]()
    if epilogue:
        part = epilogue.partition
        function = part.with_indices_in_memory()
        constants = tuple(constant.tobytes() for constant in part.constants)
        for value, along, _ in part.operands:
            if value is None:  # A block's own index would start at zero on every device.
                indices[len(own)] = 1 if along[0] is None else sizes[labels.out[along[0]]]
            own.append([None if axis is None else labels.out[axis] for axis in along])
            if value is not None and value < len(epilogue.jaxpr.invars):
                axes.append(orders[value + 1].axes)
            else:
                axes.append(tuple(range(len(along))))
    if product.ragged:
        own.append([*product.ragged.sizes, None])
    elif product.semiring:
        own += [[None] * aval.ndim for aval in product.apart_from_extras(avals, matrices - 1)[1]]
    elif product.quantization:
        for i, aval in enumerate(product.apart_from_extras(avals, matrices - 1)[1]):
            side = zip(labels.lhs if i < product.extras(0) else labels.rhs, aval.shape, strict=True)
            own.append([label if size > 1 else None for label, size in side])
    axes += [tuple(range(len(extra))) for extra in own[len(axes) :]]

    def inputs(*arrays: jax.Array) -> list[jax.Array]:
        every = list(arrays)
        for position, size in indices.items():
            every.insert(position, lax.iota(np.int32, size))
        return every[:matrices] + list(map(lax.transpose, every[matrices:], axes[matrices:]))

    stored = tuple(tuple(x[axis] for axis in order) for x, order in zip(own, axes, strict=True))
    local = dataclasses.replace(product, out_sharding=None, scaled=frozenset())
    return Share(local, sizes, stored, function, constants, product.is_explicit), inputs


def _multiply(
    product: Product, matrices: Sequence[jax.Array], extras: Sequence[jax.Array], finish: Any
) -> Any:
    epilogue, captured = None, list[Any]()
    if finish:
        shape = product.result_shape([operand.shape for operand in (*matrices, *extras)])
        sums = [ShapedArray(shape, product.dtype)] * (len(matrices) - 1)
        epilogue, captured = trace_epilogue(finish, sums, product.batch_invariant)
    return local_p.bind(*matrices, *captured, *extras, product=product, epilogue=epilogue)


def _expanded(
    block: jax.Array, stored: Sequence[int | None], out: Labels, shape: Sequence[int]
) -> jax.Array:
    axes = [out.index(label) for label in stored if label is not None]
    wide = lax.squeeze(block, [axis for axis, label in enumerate(stored) if label is None])
    ordered = lax.transpose(wide, [axes.index(axis) for axis in sorted(axes)])
    return lax.broadcast_in_dim(ordered, shape, sorted(axes))
