"""One piece of work for each kind of kernel, at sizes that fit a GPU with 8 GB."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._src.api.accelerate import accelerate
from jax_cutlass._src.api.moe import moe
from jax_cutlass._src.api.products import matmul
from jax_cutlass._src.quantized.quantize import quantize

_GROUPS, _TOP = 16, 2
_SEVERAL_ROUNDINGS = 2**-5  # This is the tolerance where XLA rounds between steps.
_HIGHEST = lax.Precision.HIGHEST

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    work: str
    shapes: tuple[tuple[int, ...], ...]
    # It takes the operands and `implementation`. With "xla" it gives the expected result.
    function: Function
    dtype: str = "bfloat16"
    stored: Function = lambda *arrays: arrays  # It makes the operands from the random arrays.
    # It takes the random arrays, and is what a user would run without us, if "xla" is not.
    stock: Function | None = None
    # An element may differ by this share of its own size plus a typical one's.
    tolerance: float = 2**-7


def _accelerated(function: Function) -> Function:
    def run(*operands: Any, implementation: Any) -> Any:
        return accelerate(function, implementation=implementation)(*operands)

    return run


def _with_gradients(function: Function, *operands: Any) -> Any:
    result, pull_back = jax.vjp(function, *operands)
    return result, pull_back(result)


def _ragged(x: jax.Array, w: jax.Array) -> jax.Array:
    ends = jnp.array([len(x) * i * i // _GROUPS**2 for i in range(_GROUPS + 1)])
    return lax.ragged_dot(x, w, jnp.diff(ends).astype("int32"))


def _experts(x: jax.Array, gate: Any, up: Any, down: Any, *, implementation: Any) -> jax.Array:
    ids = (jnp.arange(len(x) * _TOP, dtype="int32") * 7 % _GROUPS).reshape(-1, _TOP)
    weights = jnp.full(ids.shape, 1 / _TOP, x.dtype)
    return moe(x, ids, weights, (gate, up), down, implementation=implementation)


def _nearest(x: jax.Array, centres: jax.Array) -> jax.Array:
    squares = jnp.square(centres.astype("float32")).sum(1)
    return jnp.argmin(squares - 2 * jnp.matmul(x, centres.T, preferred_element_type="float32"), 1)


def _int8(a: jax.Array, b: jax.Array, product: Function = matmul, **options: Any) -> Any:
    return product(a, b.T, preferred_element_type="int32", **options)


def cases(shrink: int = 1) -> list[Case]:
    """Returns them with their large sizes divided by `shrink`."""
    small, side, wide, many = (size // shrink for size in (1024, 4096, 14336, 2**18))
    square, layer = ((side, side),) * 2, ((side, small), (small, side))
    groups = (_GROUPS, small, small)

    def weights(codes: str, block: int) -> Case:
        return Case(
            f"{codes} weights against bfloat16, 16x{wide}x{side}",
            ((16, side), (side, wide)),
            matmul,
            stored=lambda x, w: (x, quantize(w, codes, (block, 1))),
            stock=jnp.matmul,
        )

    def named(work: str) -> str:
        return f"{work}, {side}x{side}x{side}"

    def fused(work: str, shapes: tuple[tuple[int, ...], ...], function: Function) -> Case:
        return Case(
            f"{work}, {side}x{side}x{small}",
            (*layer, *shapes),
            _accelerated(function),
            tolerance=_SEVERAL_ROUNDINGS,
        )

    ragged = f"{side} rows in {_GROUPS} groups of {small}x{small}"
    return [
        Case(named("bfloat16"), square, matmul),
        Case(
            f"float16, {side + 1}x{side - 1}x{small - 3}",
            ((side + 1, small - 3), (small - 3, side - 1)),
            matmul,
            "float16",
        ),
        Case(named("TF32"), square, matmul, "float32"),
        Case(named("float32"), square, functools.partial(matmul, precision=_HIGHEST), "float32"),
        Case(
            named("int8"), square, _int8, "int8", stock=functools.partial(_int8, product=jnp.matmul)
        ),
        fused("Bias and GELU", ((side,),), lambda x, w, bias: jax.nn.gelu(x @ w + bias)),
        fused("SwiGLU", layer[1:], lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up)),
        Case(
            f"Nearest centre, {many}x{small}x128",
            ((many, 128), (small, 128)),
            _accelerated(_nearest),
        ),
        Case(
            f"Ragged product and both gradients, {ragged}",
            (layer[0], groups),
            _accelerated(functools.partial(_with_gradients, _ragged)),
            tolerance=_SEVERAL_ROUNDINGS,
        ),
        Case(
            f"Expert layer, {_TOP} for each of {ragged}",
            (layer[0], *[groups] * 3),
            _experts,
            tolerance=_SEVERAL_ROUNDINGS,
        ),
        weights("int4", 128),
        weights("int8", -1),
    ]
