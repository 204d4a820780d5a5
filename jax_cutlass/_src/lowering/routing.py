"""Decides what runs a product. The lowering and `explain` both ask here."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.contraction import Contraction, Labels
from jax_cutlass._src.model.packing import BYTE_TYPES, FP8_TYPES
from jax_cutlass._src.model.plan import HopperPlan, Plan
from jax_cutlass._src.model.problem import (
    MAX_EXTENT,
    MAX_GROUPS,
    PLAIN_TYPES,
    Problem,
    Repacking,
    sum_dtype,
)
from jax_cutlass._src.planning.fusion import Strides, with_function
from jax_cutlass._src.planning.hopper import hopper_obstacle
from jax_cutlass._src.planning.layout import Arrangement, arrangements, packed_arrangement
from jax_cutlass._src.planning.planner import choose
from jax_cutlass._src.planning.ragged import ragged_arrangement

_FEW_ROWS = 64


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
        return (b, a) if self.arrangement.swapped else (a, b)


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
    lhs, rhs, *_ = avals
    dtypes = (lhs.dtype.name, rhs.dtype.name, product.dtype.name)
    insists = product.kernel_required or product.batch_invariant
    has_codes = product.quantization is not None or not {*dtypes[:2]} <= {*PLAIN_TYPES}
    if has_codes and (obstacle := _obstacle_to_codes(product, dtypes, card)):
        return XlaRoute(obstacle)
    tensor_cores = has_codes or _may_use_tensor_cores(product, dtypes[:2], card)
    # XLA multiplies each row by every group's weights, which outweighs its tensor cores.
    insists |= product.ragged is not None and "float32" in dtypes[:2]
    if tensor_cores and not insists and not card.has_warpgroup_mma:
        return XlaRoute(
            f"it may use tensor cores, and our kernels for those need Hopper, not {card.arch}"
        )

    labels, ragged = product.contraction, product.ragged
    stored = Contraction(
        tuple(labels.lhs[axis] for axis in orders[0].axes),
        tuple(labels.rhs[axis] for axis in orders[1].axes),
        labels.out,
    )
    sizes = product.sizes([aval.shape for aval in avals])
    accumulators = weight_count(epilogue)
    if epilogue and (dtype := epilogue.partition.function.stores_only()):
        dtypes, epilogue = (*dtypes[:2], dtype), None
    if product.quantization:
        options = [packed_arrangement(labels, sizes, dtypes, accumulators, product.quantization)]
        insists = True
    elif ragged is None:
        options = list(arrangements(stored, sizes, dtypes, accumulators, tensor_cores))
    elif sizes[ragged.groups] > MAX_GROUPS:
        return XlaRoute(f"it has more than {MAX_GROUPS} groups")
    else:
        member = labels.without(ragged.mapped) if ragged.mapped else stored
        options = [ragged_arrangement(member, ragged, sizes, dtypes, accumulators, tensor_cores)]
        insists = True
    if epilogue:
        inputs = product.apart_from_extras(orders, accumulators)[0][1:]
        options = list(map(_fusing(epilogue, labels.out, sizes, inputs), options))
    chosen = choose(options, card, product.batch_invariant)
    if chosen is None:
        obstacle = hopper_obstacle(options[-1].problem)
        if has_codes and obstacle:
            return XlaRoute(f"our kernels for 4-bit and 8-bit operands do not take {obstacle}")
        if product.batch_invariant and obstacle:
            return XlaRoute(f"batch invariance needs a kernel that does not take {obstacle}")
        return XlaRoute(f"it has more than {MAX_EXTENT} rows, columns, summed terms or tiles")
    arrangement, plan = chosen
    if not insists and _is_vector_work(arrangement.problem):
        return XlaRoute("it is an outer product or works on vectors, where XLA is faster")
    if not insists and _copy_outweighs_product(arrangement.problem):
        return XlaRoute("few int8 rows do not repay transposing the other operand, as we would")
    if tensor_cores and not insists and (obstacle := hopper_obstacle(arrangement.problem)):
        return XlaRoute(f"it may use tensor cores, and our Hopper kernel does not take {obstacle}")
    if product.quantization:
        plain = tuple(not order.is_plain for order in orders[: 1 + accumulators])
        return KernelRoute(card, arrangement, plan, plain)
    rights = orders[1 : 1 + accumulators]
    copies = ["rhs" in arrangement.copied or w.strides != rights[0].strides for w in rights]
    return KernelRoute(card, arrangement, plan, ("lhs" in arrangement.copied, *copies))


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


def _obstacle_to_codes(product: Product, dtypes: tuple[str, str, str], card: Card) -> str | None:
    """For a product with an operand of 4 or 8 bits."""
    lhs, rhs, out = dtypes
    if not card.has_warpgroup_mma:
        return f"our kernels for 4-bit and 8-bit operands need Hopper, not {card.arch}"
    if product.quantization is None and not (lhs == rhs and lhs in BYTE_TYPES):
        return f"kernels do not multiply {lhs} by {rhs}"
    if out not in (PLAIN_TYPES if sum_dtype(lhs) == "float32" else ("int32",)):
        return f"kernels do not make {out} from {lhs}"
    if lhs in FP8_TYPES and not product.allows_tf32:
        return "tensor cores add fp8 products less precisely than was asked for"
    return None


def _is_vector_work(problem: Problem) -> bool:
    """Tiles suit only one such product: a vector times a matrix that runs across K."""
    matrix = problem.b if problem.m == 1 else problem.a
    suits = problem.m != problem.n and not matrix.k_contiguous
    return problem.k == 1 or (min(problem.m, problem.n) == 1 and not suits)


def _copy_outweighs_product(problem: Problem) -> bool:
    """Our kernels read bytes only along K. XLA has some for int8 that read them across it."""
    sides = ((problem.m, problem.b), (problem.n, problem.a))
    turned = any(rows <= _FEW_ROWS and not other.k_contiguous for rows, other in sides)
    return problem.a.dtype == "int8" and turned


def _may_use_tensor_cores(product: Product, dtypes: tuple[str, str], card: Card) -> bool:
    if isinstance(product.precision, lax.DotAlgorithmPreset):
        return False
    if dtypes == ("float16", "float16"):
        return True
    # Tensor cores multiply 16-bit values exactly, so for those "highest" does not rule them out.
    exact = dtypes == ("bfloat16", "bfloat16")
    return card.capability >= 80 and (exact or product.allows_tf32)
