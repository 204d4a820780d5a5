"""A call with an epilogue: what it means, and how it reaches the fusion pass."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import Call
from jax_cutlass._src.frontend.fused_call import call_fused
from jax_cutlass._src.fusion.views import without_transposes
from jax_cutlass._src.ir.gemm import Gemm
from jax_cutlass._src.lowering.fallback import warn_once
from jax_cutlass._src.primitives.gemm import Fused, fuse, fuse_with_second_apart, multiply
from jax_cutlass._src.trees import filled

# With implementation="cuda", a reducing epilogue's results have this name for program/required.py.
REQUIRED_RESULT = "jax_cutlass_required"


@dataclasses.dataclass(frozen=True)
class CheckedEpilogue:
    """A user's function with its checks and casts."""

    function: Callable[..., Any]
    shape: tuple[int, ...]  # This is the product's, and so is the next.
    dtype: np.dtype[Any]
    seen: np.dtype[Any]  # The function receives its accumulators in this type.

    def __call__(self, *accumulators: jax.Array) -> Any:
        given = (x if x.dtype == self.seen else x.astype(self.seen) for x in accumulators)
        results = self.function(*given)
        leaves, tree = jax.tree.flatten(results)
        if not leaves:
            raise TypeError(f"epilogue must return arrays, not {results!r}")
        is_alone = jax.tree_util.treedef_is_leaf(tree)

        def cast(result: jax.Array) -> jax.Array:
            is_like_product = result.shape == self.shape and (is_alone or result.dtype == self.seen)
            return result.astype(self.dtype) if is_like_product else result

        return jax.tree.unflatten(tree, (cast(self._checked(leaf)) for leaf in leaves))

    def _checked(self, result: Any) -> jax.Array:
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(f"epilogue must return arrays, not {type(result).__name__}")
        sizes = math.prod(jnp.shape(result)), math.prod(self.shape)
        if all(isinstance(size, int) for size in sizes) and sizes[0] > sizes[1] > 0:
            raise ValueError(
                f"epilogue must keep or reduce the product's shape {self.shape}, but returns "
                f"{jnp.shape(result)}; check how its arrays broadcast"
            )
        return jnp.asarray(result)


def with_epilogue(lhs: Any, rhs: Any, call: Call, epilogue: Callable[..., Any]) -> Any:
    weights: Sequence[Any] = weights_of(rhs)
    checked, call = read_epilogue(lhs, weights, call, epilogue)
    if call.sums_integers_as_floats([lhs, *weights]):
        lhs, *weights = (
            jnp.asarray(x).astype(call.preferred_element_type) for x in (lhs, *weights)
        )
        if isinstance(call.read(lhs, weights[0])[1], tuple):  # TF32 would round the integers.
            call = dataclasses.replace(call, precision=lax.Precision.HIGHEST)
    gemm = call.resolve(lhs, weights)
    if isinstance(gemm, str):
        return checked(*call.fall_back(gemm, lhs, weights))
    return run_fused(gemm, checked, checked.dtype)


def read_epilogue(
    lhs: Any, weights: Sequence[Any], call: Call, epilogue: Callable[..., Any]
) -> tuple[CheckedEpilogue, Call]:
    """Returns the epilogue with its checks and casts, and the accumulators' call."""
    plain = [jax.eval_shape(call.as_traced, lhs, weight) for weight in weights]
    check_epilogue(weights, epilogue)
    shape, dtype = plain[0].shape, jnp.result_type(*(result.dtype for result in plain))

    dtypes = call.multiplied_dtypes([lhs, *weights], dtype)
    wide, seen = _accumulator_dtype(dtypes, dtype), epilogue_dtype(dtypes, dtype)
    # Bytes keep their faster int32 accumulators if those cannot overflow, and are converted after.
    if wide != seen and not _fits_int32(dtypes, call.k(lhs, weights[0])):
        wide = seen
    checked = CheckedEpilogue(epilogue, shape, dtype, seen)
    return checked, dataclasses.replace(call, preferred_element_type=wide)


def run_fused(gemm: Gemm, epilogue: Callable[..., Any], result: np.dtype[Any]) -> Any:
    """Returns the epilogue's results, or refuses what a required kernel cannot fuse."""
    trees = []

    def finish(*accumulators: jax.Array) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(epilogue(*accumulators))
        trees.append(tree)
        return leaves

    # A cotangent is no narrower than an operand, whose gradient it makes, or than the result's own.
    matrices = (gemm.lhs,) if gemm.quantization else (gemm.lhs, *gemm.rhs)
    is_narrow = {x.dtype for x in matrices} == {result.name} and not gemm.semiring
    gemm = dataclasses.replace(gemm, weak_type=False, cotangent_dtype=result if is_narrow else None)
    fused = (fuse if gemm.rhs[0].dtype == gemm.rhs[-1].dtype else fuse_with_second_apart)(
        gemm, finish
    )
    graph = fused.region.graph
    if any(graph.avals[value].shape != graph.avals[0].shape for value in graph.outputs):
        return jax.tree.unflatten(trees[0], _reducing(fused))
    if (gemm.kernel_required or gemm.batch_invariant) and fused.region.obstacle:
        if gemm.kernel_required:
            raise refusal(fused.region.obstacle)
        warn_once(f"a part of this product: its epilogue uses {fused.region.obstacle}")
    return jax.tree.unflatten(trees[0], fused.bind())


def refusal(obstacle: str) -> ValueError:
    """Returns the error for an epilogue that a required kernel cannot run whole."""
    return ValueError(
        f"epilogue uses {obstacle}; apply that to the result instead, or leave implementation out "
        "to let XLA run it"
    )


def _reducing(fused: Fused) -> Any:
    """Returns the results of plain products and ordinary JAX, which lowering then fuses."""
    gemm, graph = without_transposes(fused.gemm), fused.region.graph
    if gemm.batch_invariant and not gemm.kernel_required:
        warn_once("a part of this product: the reductions of its epilogue")
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((gemm, graph.consts)))
    if not (traced or compat.is_staging()):
        gemm = gemm.without_definitions()  # Nothing differentiates this call.

    def body(leaves: Sequence[Any], captured: dict[int, Any]) -> list[Any]:
        accumulators = map(multiply, filled(gemm, leaves).products())
        effects = [step for step in graph.steps if step.equation.effects]
        results = graph.evaluate(captured | dict(enumerate(accumulators)), graph.outputs, effects)
        return checkpoint_name(results, REQUIRED_RESULT) if gemm.kernel_required else results

    return call_fused(body, jax.tree.leaves(gemm), graph.consts)


def weights_of(rhs: Any) -> tuple[Any, ...]:
    if not isinstance(rhs, tuple | list):
        return (rhs,)
    if len(rhs) not in (1, 2):
        raise ValueError(f"an epilogue takes one array of weights or a pair, not {len(rhs)} arrays")
    return tuple(rhs)


def check_epilogue(weights: Sequence[Any], epilogue: Any) -> None:
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the accumulator, not {epilogue!r}")
    if len(shapes := dict.fromkeys(map(np.shape, weights))) > 1:
        raise ValueError(f"a pair of weights needs one shape, not {' and '.join(map(str, shapes))}")


def epilogue_dtype(operands: Sequence[np.dtype[Any]], result: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the type in which an epilogue receives its accumulators."""
    wide = _accumulator_dtype(operands, result)
    # For a float result JAX adds floats, which neither wrap around nor stay bools.
    adds_floats = jnp.issubdtype(result, jnp.inexact) and not jnp.issubdtype(wide, jnp.inexact)
    return _accumulator_dtype([result], result) if adds_floats else wide


def _accumulator_dtype(operands: Sequence[np.dtype[Any]], result: np.dtype[Any]) -> np.dtype[Any]:
    """Returns a type of at least 32 bits, which is as wide as the operands and the result."""

    def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
        for kind, wide in ((jnp.floating, np.float32), (jnp.integer, np.int32)):
            if jnp.issubdtype(dtype, kind) and dtype.itemsize < 4:
                return np.dtype(wide)
        return dtype

    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*map(widened, operands))
        same_kind = jnp.issubdtype(dtype, jnp.inexact) == jnp.issubdtype(result, jnp.inexact)
        return np.dtype(jnp.result_type(dtype, widened(result)) if same_kind else dtype)


def _fits_int32(operands: Sequence[np.dtype[Any]], k: Any) -> bool:
    """Returns whether they are bytes, of whose products no sum of K can overflow."""
    if not all(jnp.issubdtype(x, jnp.integer) and x.itemsize == 1 for x in operands):
        return False
    lhs, *weights = (max(-int(limits.min), int(limits.max)) for limits in map(jnp.iinfo, operands))
    return isinstance(k, int) and math.prod((k, lhs, max(weights))) < 2**31
