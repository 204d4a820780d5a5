"""What each device does: it multiplies its blocks, adds up with the others, and then finishes."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES, accumulator_dtype
from jax_cutlass._src.ir.function import identity
from jax_cutlass._src.ir.gemm import Elementwise, Gemm, Groups, Operand
from jax_cutlass._src.ir.sizes import ceil_div
from jax_cutlass._src.lowering.fallback import warn_once
from jax_cutlass._src.lowering.one_device import multiply_locally
from jax_cutlass._src.lowering.routing import is_explicit
from jax_cutlass._src.reference.elementwise import evaluate
from jax_cutlass._src.reference.ragged import group_bounds, sizes_with_offset
from jax_cutlass._src.reference.reduction import extreme
from jax_cutlass._src.sharding.collectives import merged, moved, reduced, without_padding
from jax_cutlass._src.sharding.moves import Mesh, Splits, parts
from jax_cutlass._src.sharding.placement import Placement, Role, Sharded, place
from jax_cutlass._src.trees import filled

# For each operand, the forms that other products have had XLA make of it, which XLA does only once.
History = Sequence[dict[Hashable, list[Splits]]]


@dataclass(frozen=True)
class Shard:
    """One device's part of a product. Its `repr` has all that it depends on but the placement."""

    gemm: Gemm  # Its leaves have the shapes of the whole arrays.
    explicit: bool  # Its mesh has explicit axes alone.

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        epilogue = gemm.epilogue and replace(gemm.epilogue, out_avals=())
        local = replace(gemm, epilogue=epilogue, out_sharding=None)
        return cls(jax.tree.map(lambda x: ShapedArray(x.shape, x.dtype), local), is_explicit(gemm))

    def inputs(self) -> Iterator[tuple[Role, tuple[int | None, ...]]]:
        """Yields each leaf's role and its labels. An axis without one stays whole."""
        gemm = self.gemm
        for operand in (gemm.lhs, *gemm.rhs):
            yield Role.MATRIX, operand.labels
            for blocks in jax.tree.leaves(operand.scaling):
                pairs = zip(operand.labels, blocks.shape, strict=True)
                yield Role.MAINLOOP, tuple(label if size > 1 else None for label, size in pairs)
        if gemm.groups:
            yield Role.MAINLOOP, (*gemm.groups.batch, None)
        if semiring := gemm.semiring:
            yield from (
                (Role.MAINLOOP, (None,) * x.ndim) for x in jax.tree.leaves(semiring.multiply)
            )
            yield from ((Role.MAINLOOP, x.labels) for x in semiring.operands)
        for read in gemm.epilogue.inputs if gemm.epilogue else ():
            yield from ((Role.EPILOGUE, x.labels) for x in (read, read.row_index) if x)
        for pick in gemm.epilogue.picks if gemm.epilogue else ():
            yield Role.EPILOGUE, pick.labels

    @property
    def units(self) -> dict[int, int]:
        """Returns the most parts that each label may have, unless it can be cut anywhere."""
        gemm = self.gemm
        # No padding is neutral for a semiring or for a reduction.
        whole = [label for reduction in gemm.reductions for label in reduction.labels]
        whole += gemm.contraction.contracting if gemm.semiring else ()
        units = {label: gemm.sizes[label] for label in whole}
        if gemm.quantization is None:
            return units
        (packing, padding, _), lhs = gemm.quantization, gemm.lhs.quantization
        run = 1 if padding is None else packing.run
        down = math.lcm(run, packing.block[0], lhs.packing.block[1] if lhs else 1)
        grains = zip(gemm.rhs[0].labels[-2:], (down, abs(packing.block[1])), strict=True)
        return units | {
            x: 1 if gemm.sizes[x] % grain else gemm.sizes[x] // grain for x, grain in grains
        }

    def partial_dtype(self, adds_a_sum: bool) -> Any:
        """Returns the type in which devices add their partial results, as they would in XLA.

        A sum that XLA might not make is in float32 at least, so that it loses no precision.
        """
        gemm, lhs = self.gemm, self.gemm.lhs.data.dtype
        if (gemm.semiring or gemm.dtype == np.bool_) and gemm.dtype.name in ELEMENT_BYTES:
            return np.dtype(accumulator_dtype(gemm.dtype.name))
        if gemm.algorithm or (lhs != gemm.rhs[0].data.dtype and not gemm.quantization):
            return np.dtype(np.float32)
        dtype = np.dtype(lhs if gemm.preferred_dtype is None else gemm.preferred_dtype)
        is_narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
        return np.dtype(np.float32) if adds_a_sum and is_narrow else dtype

    def place(
        self, mesh: Mesh, avals: Sequence[Any], splits: Sequence[Splits], history: History
    ) -> Placement:
        """Returns the cheapest placement, given the leaves' and then the results' shardings."""
        kinds, forms = list(self.inputs()), [[own] for own in splits]
        for i, ((role, _), earlier) in enumerate(zip(kinds, history, strict=False)):
            if role is Role.MATRIX:
                forms[i] = earlier.setdefault((*mesh.items(), splits[i]), forms[i])
        kinds += [(Role.RESULT, result.labels) for result in self.gemm.result_types()]
        arrays = [
            Sharded(*kind, aval.shape, aval.dtype.itemsize, tuple(made))
            for kind, aval, made in zip(kinds, avals, forms, strict=True)
        ]

        def partial_bytes(adds_a_sum: bool) -> int:
            return int(len(self.gemm.rhs) * self.partial_dtype(adds_a_sum).itemsize)

        placement = place(self.gemm, mesh, arrays, partial_bytes, self.units, self.explicit)
        for made, move in zip(forms, placement.inputs, strict=False):
            if move.border not in made:
                made.append(move.border)
        return placement

    def run(self, placement: Placement, *given: jax.Array) -> list[jax.Array]:
        """Returns the device's blocks of the results, given those of the leaves."""

        def unpadded(operand: Operand) -> Operand:
            data = operand.data
            for axis, label in enumerate(operand.labels):
                if label not in self.gemm.out:
                    data = without_padding(
                        data, axis, placement.product[label], self.gemm.sizes[label]
                    )
            return replace(operand, data=data)

        mesh = placement.mesh
        blocks = (moved(x, y.steps, mesh) for x, y in zip(given, placement.inputs, strict=True))
        gemm = filled(self.gemm, blocks).with_operands(unpadded)
        gemm = replace(gemm, groups=gemm.groups and self._own_groups(gemm.groups, placement))
        gemm = self._with_own_picks(gemm, placement)
        if not (placement.summed or placement.transfer.steps):
            results = multiply_locally(gemm)
        else:
            if gemm.batch_invariant:
                warn_once("a part of this product: the sum over devices that split K")
            dtype = self.partial_dtype(placement.adds_a_sum)
            reduce = gemm.semiring.reduce if gemm.semiring else "sum"
            both = Elementwise(identity(2, dtype.name)) if len(gemm.rhs) == 2 else None
            partials = multiply_locally(replace(gemm, dtype=dtype, epilogue=both))
            results = [reduced(x, reduce, gemm.out, placement).astype(gemm.dtype) for x in partials]
            results = [moved(x, placement.transfer.steps, mesh) for x in results]
            results = evaluate(gemm.epilogue, results, gemm.out) if gemm.epilogue else results
        count = len(results) - sum(reduction.result_count for reduction in gemm.reductions)
        results, partial = results[:count], iter(results[count:])
        for reduction, pick in gemm.epilogue.reductions_with_picks() if gemm.epilogue else ():
            own = list(itertools.islice(partial, reduction.result_count))
            if pick:
                least = extreme(own[0].dtype, greatest=False)
                order = [pick.labels.index(x) for x in gemm.out if x in pick.labels]
                own = [jnp.where(lax.transpose(pick.data, order) >= 0, own[0], least)]
            results += merged(reduction, own, self.gemm.sizes, placement)
        return [moved(x, y.steps, mesh) for x, y in zip(results, placement.results, strict=True)]

    def _with_own_picks(self, gemm: Gemm, placement: Placement) -> Gemm:
        """Makes each pick's indices count within the device's block, or -1 outside it."""
        if gemm.epilogue is None:
            return gemm
        picks = []
        for reduction, pick in gemm.epilogue.reductions_with_picks():
            if pick:
                split = placement.result[reduction.labels[0]]
                count = np.int32(self.gemm.size(reduction.labels) // parts(placement.mesh, split))
                own = pick.data - lax.axis_index(split) * count if split else pick.data
                picks.append(replace(pick, data=jnp.where((own >= 0) & (own < count), own, -1)))
        return replace(gemm, epilogue=replace(gemm.epilogue, picks=tuple(picks)))

    def _own_groups(self, groups: Groups, placement: Placement) -> Groups:
        """Returns the device's groups, within its rows."""

        def block(label: int) -> tuple[Any, int]:
            split = placement.product[label]
            count = ceil_div(self.gemm.sizes[label], parts(placement.mesh, split))
            return lax.axis_index(split) * count if split else 0, count

        first, rows = block(groups.rows)
        bounds = group_bounds(groups.sizes, self.gemm.sizes[groups.rows], groups.has_row_offset)
        sizes = sizes_with_offset(jnp.clip(bounds - first, 0, rows), *block(groups.groups))
        return replace(groups, sizes=sizes, has_row_offset=True)


Run = Callable[..., list[jax.Array]]  # It has the signature of `Shard.run`.
