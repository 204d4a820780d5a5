"""Decides what runs a product. The lowering and `explain` both ask here."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray

from jax_cutlass._src.fusion.partition import Operand
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.lowering.epilogue import Epilogue, weight_count
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.setting import Setting
from jax_cutlass._src.lowering.stored import Stored
from jax_cutlass._src.lowering.suitability import (
    may_use_tensor_cores,
    reason_for_xla,
    takes_three_passes,
    why_no_plan,
    xla_is_faster,
)
from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.contraction import Contraction, Labels
from jax_cutlass._src.model.plan import HopperPlan, Plan
from jax_cutlass._src.model.problem import Repacking
from jax_cutlass._src.planning.fusion import Strides, with_function
from jax_cutlass._src.planning.layout import Arrangement, arrangements, packed_arrangement
from jax_cutlass._src.planning.planner import choose
from jax_cutlass._src.planning.ragged import ragged_arrangement


@dataclass(frozen=True)
class KernelRoute:
    card: Card
    arrangement: Arrangement
    plan: Plan
    copies: tuple[bool, ...]  # Whether XLA must copy the left operand, and each right one.

    @property
    def repackings(self) -> tuple[Repacking | None, ...]:
        """Of the left operand and the right ones."""
        if not isinstance(self.plan, HopperPlan):
            return None, None
        a, b = self.plan.a.repacking, self.plan.b.repacking
        return (b, a) if self.arrangement.problem.swapped else (a, b)


@dataclass(frozen=True)
class XlaRoute:
    reason: str


# No kernel is missed here, so this route satisfies implementation="cuda" too.
EMPTY = XlaRoute("there is nothing to multiply")


def route(
    product: Product,
    epilogue: Epilogue | None,
    avals: Sequence[Any],
    orders: Sequence[Stored],
    setting: Setting,
) -> KernelRoute | XlaRoute:
    """`avals` and `orders` are the operands'."""
    platform = setting.platform
    if platform not in BACKENDS:
        return XlaRoute(f"the platform is {platform}, and kernels need cuda alone")
    card = BACKENDS[platform].card()
    if isinstance(card, str):
        return XlaRoute(card)
    if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        return XlaRoute("its shape is symbolic")
    sizes = product.sizes([aval.shape for aval in avals])
    if 0 in sizes.values() or (epilogue and not epilogue.partition.results):
        return EMPTY
    if obstacle := setting.obstacle(product):
        return XlaRoute(obstacle)
    return route_on(card, product, epilogue, avals, orders)


def route_on(
    card: Card,
    product: Product,
    epilogue: Epilogue | None,
    avals: Sequence[Any],
    orders: Sequence[Stored],
) -> KernelRoute | XlaRoute:
    """For a product that has fixed sizes, none of them zero, and runs on that one card."""
    if product.quantization and product.expands(avals[0].dtype):
        (lhs, codes, *captured), _ = product.apart_from_extras(avals, 1)
        weights = ShapedArray(product.quantization.shape(codes.shape), product.quantization.values)
        dense = [orders[0], Stored.plain(weights.shape), *orders[2:][: len(captured)]]
        return route_on(card, product.dense, epilogue, [lhs, weights, *captured], dense)
    dtypes = (avals[0].dtype.name, avals[1].dtype.name, product.dtype.name)
    sizes = product.sizes([aval.shape for aval in avals])
    if reason := reason_for_xla(product, dtypes, sizes, card):
        return XlaRoute(reason)
    options = _arrangements(card, product, epilogue, dtypes, sizes, orders)
    chosen = choose(options, card, product.batch_invariant)
    if chosen is None:
        return XlaRoute(why_no_plan(product, options[-1].problem, card))
    arrangement, plan = chosen
    if reason := xla_is_faster(product, arrangement.problem):
        return XlaRoute(reason)
    matrices = orders[: 1 + weight_count(epilogue)]
    if product.quantization:
        return KernelRoute(card, arrangement, plan, tuple(not x.is_plain for x in matrices))
    copies = ["rhs" in arrangement.copied or w.strides != orders[1].strides for w in matrices[1:]]
    return KernelRoute(card, arrangement, plan, ("lhs" in arrangement.copied, *copies))


def _arrangements(
    card: Card,
    product: Product,
    epilogue: Epilogue | None,
    dtypes: tuple[str, str, str],
    sizes: Mapping[int, int],
    orders: Sequence[Stored],
) -> list[Arrangement]:
    """The problems as which a kernel could run the product."""
    labels, ragged, accumulators = product.contraction, product.ragged, weight_count(epilogue)
    stored = Contraction(
        tuple(labels.lhs[axis] for axis in orders[0].axes),
        tuple(labels.rhs[axis] for axis in orders[1].axes),
        labels.out,
    )
    tensor_cores = may_use_tensor_cores(product, dtypes[:2], card)
    three_pass = takes_three_passes(product, math.prod(map(sizes.__getitem__, labels.summed)), card)
    if dtypes[0] == "complex64" or isinstance(product.precision, lax.DotAlgorithmPreset):
        tensor_cores = three_pass
    if epilogue and (dtype := epilogue.partition.function.stores_only()):
        dtypes, epilogue = (*dtypes[:2], dtype), None
    if product.quantization:
        options = [packed_arrangement(labels, sizes, dtypes, accumulators, product.quantization)]
    elif ragged:
        member = labels.without(ragged.mapped) if ragged.mapped else stored
        options = [ragged_arrangement(member, ragged, sizes, dtypes, accumulators, tensor_cores)]
    else:
        options = list(arrangements(stored, sizes, dtypes, accumulators, tensor_cores))
    if three_pass or product.semiring:
        terms = product.semiring.terms if product.semiring else None
        options = [
            replace(one, problem=replace(one.problem, terms=terms, three_pass=three_pass))
            for one in options
        ]
    if epilogue:
        inputs = product.apart_from_extras(orders, accumulators)[0][1:]
        options = list(map(_fusing(epilogue, labels.out, sizes, inputs), options))
    return options


def _fusing(
    epilogue: Epilogue, out: Labels, sizes: Mapping[int, int], orders: Sequence[Stored]
) -> Callable[[Arrangement], Arrangement]:
    """`orders` has one for each input of the epilogue. What XLA computes for it lies plainly."""
    part = epilogue.partition

    def strides(operand: Operand) -> Strides:
        value = operand.value
        steps: Sequence[int] = (1,)
        if value is not None:
            given = orders[value] if value < len(orders) else None
            steps = (given or Stored.plain(epilogue.graph.avals[value].shape)).strides
        pairs = zip(operand.axes, steps, strict=True)
        lines = (
            0 if value is None or operand.picks is None else epilogue.graph.avals[value].shape[0]
        )
        return Strides(
            {out[a]: step for a, step in pairs if a is not None}, value is not None, lines
        )

    return functools.partial(
        with_function,
        sizes=sizes,
        function=part.function,
        operands=list(map(strides, part.operands)),
        constants=tuple(constant.tobytes() for constant in part.constants),
    )
