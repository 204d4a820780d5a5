"""Decides what runs a product. The lowering and `explain` both ask here."""

from dataclasses import dataclass

from jax import lax
from jax.core import ShapedArray

from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.contraction import Contraction
from jax_cutlass._src.model.plan import Plan
from jax_cutlass._src.model.problem import MAX_EXTENT, Problem
from jax_cutlass._src.planning.layout import Arrangement, arrangements
from jax_cutlass._src.planning.planner import choose


@dataclass(frozen=True)
class Stored:
    """An operand, with its axes in the order in which they lie in memory, major to minor."""

    aval: ShapedArray
    axes: tuple[int, ...]


@dataclass(frozen=True)
class KernelRoute:
    card: Card
    arrangement: Arrangement
    plan: Plan


@dataclass(frozen=True)
class XlaRoute:
    reason: str


# No kernel is missed here, so this route satisfies implementation="cuda" too.
EMPTY = XlaRoute("there is nothing to multiply")


def route(
    product: Product, lhs: Stored, rhs: Stored, platform: str, *, partitioned: bool
) -> KernelRoute | XlaRoute:
    if platform not in BACKENDS:
        return XlaRoute(f"the platform is {platform}, not an NVIDIA GPU")
    card = BACKENDS[platform].card()
    if isinstance(card, str):
        return XlaRoute(card)
    if lhs.aval.size == 0 or rhs.aval.size == 0:
        return EMPTY
    if partitioned:
        return XlaRoute("XLA partitions the program over devices (kernels run inside shard_map)")
    dtypes = (lhs.aval.dtype.name, rhs.aval.dtype.name, product.dtype.name)
    insists = product.kernel_required or product.batch_invariant
    if not insists and _may_use_tensor_cores(product, dtypes[:2], card):
        return XlaRoute("these types at this precision may use tensor cores, and XLA's kernels do")

    labels = product.contraction
    stored = Contraction(
        tuple(labels.lhs[axis] for axis in lhs.axes),
        tuple(labels.rhs[axis] for axis in rhs.axes),
        labels.out,
    )
    sizes = labels.sizes(lhs.aval.shape, rhs.aval.shape)
    chosen = choose(arrangements(stored, sizes, dtypes), card, product.batch_invariant)
    if chosen is None:
        return XlaRoute(f"it has more than {MAX_EXTENT} rows, columns, summed terms or tiles")
    if not insists and _is_vector_work(chosen[0].problem):
        return XlaRoute("it is an outer product or works on vectors, where XLA is faster")
    return KernelRoute(card, *chosen)


def _is_vector_work(problem: Problem) -> bool:
    """Tiles suit only one such product: one vector times a matrix that runs across K."""
    matrix = problem.b if problem.m == 1 else problem.a
    suits = problem.m != problem.n and problem.matrices == 1 and not matrix.k_contiguous
    return problem.k == 1 or (min(problem.m, problem.n) == 1 and not suits)


def _may_use_tensor_cores(product: Product, dtypes: tuple[str, str], card: Card) -> bool:
    if isinstance(product.precision, lax.DotAlgorithmPreset):
        return False
    if dtypes == ("float16", "float16"):
        return True
    # Tensor cores multiply 16-bit values exactly, so for those "highest" does not rule them out.
    exact = dtypes == ("bfloat16", "bfloat16")
    return card.capability >= 80 and (exact or lax.Precision.HIGHEST not in product.precision)
