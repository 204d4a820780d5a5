"""The benchmark's rows with 4-bit and 8-bit operands."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.rows import BFLOAT16, Alternative, Matmul, Row, plain

Sizes = tuple[int, int, int]


def weight_only(
    name: str, sizes: Sizes, floor: float | None, codes: str, group: int, *, few_rows: bool = False
) -> Row:
    """The baseline multiplies the weights as they were before quantising."""

    def store(x: jax.Array, w: jax.Array) -> tuple[Any, ...]:
        return x, jc.quantize(w, codes, (group, 1))

    def rounded(x: jax.Array, w: jax.Array) -> tuple[Any, ...]:
        return x, store(x, w)[1].dequantize()

    def in_groups(x: jax.Array, w: jax.Array) -> tuple[Any, ...]:
        weights = store(x, w)[1]
        scales = jax.tree.leaves(weights)[1].astype(jnp.float32)[:, None]
        values = weights.dequantize().reshape(len(scales), -1, w.shape[1])
        return x, jnp.round(values / scales).astype(codes), scales

    def scale_last(x: jax.Array, codes: jax.Array, scales: jax.Array) -> jax.Array:
        groups = x.reshape(len(x), len(codes), -1)
        sums = jnp.einsum("mgk,gkn->gmn", groups, codes.astype(x.dtype), preferred_element_type="f")
        return (sums * scales).sum(0).astype(x.dtype)

    row = plain(BFLOAT16, name, sizes, floor)
    return dataclasses.replace(
        row,
        work=f"{codes} {'by column' if group == -1 else f'in groups of {group}'}, {row.work}",
        store=store,
        reference=Alternative("bfloat16", jnp.matmul),
        rounded=rounded,
        alternatives=(Alternative("XLA, scaling after the product", scale_last, in_groups),)
        * few_rows,
    )


def published(name: str, sizes: Sizes, floor: float | None, kind: str) -> Row:
    """The weights are in one of `FORMATS`. The baseline is as for `weight_only`."""
    store = FORMATS[kind]
    row = plain(BFLOAT16, name, sizes, floor)
    return dataclasses.replace(
        row,
        work=f"{kind}, {row.work}",
        store=lambda x, w: (x, store(w)),
        reference=Alternative("bfloat16", jnp.matmul),
        rounded=lambda x, w: (x, store(w).dequantize().astype(x.dtype)),
    )


def _in_fp4(w: jax.Array, group: int, scale_dtype: str, tensor_scale: float | None = None) -> Any:
    blocks = w.astype(jnp.float32).reshape(-1, group, w.shape[1]) / (tensor_scale or 1)
    scales = (abs(blocks).max(1) / 4).astype(scale_dtype)
    codes = jnp.clip(blocks / scales.astype(jnp.float32)[:, None], -6, 6).astype(jnp.float4_e2m1fn)
    return jc.QuantizedArray.from_scaled(
        codes.reshape(w.shape), scales, (group, 1), tensor_scale=tensor_scale
    )


FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "MXFP4": lambda w: _in_fp4(w, 32, "float8_e8m0fnu"),
    "NVFP4": lambda w: _in_fp4(w, 16, "float8_e4m3fn", 0.01),
    "NF4": lambda w: jc.quantize(w, "nf4", (64, 1)),
    "uint4 in groups of 128 with float16 scales": (
        lambda w: jc.quantize(w.astype(jnp.float16), "uint4", (128, 1))
    ),
    "int4 in groups of 128 outputs, transposed": lambda w: jc.quantize(w.T, "int4", (128, 1)).T,
    "fp8 in blocks of 128x128": lambda w: jc.quantize(w, "float8_e4m3fn", (128, 128)),
}


def integers(name: str, sizes: Sizes, floor: float | None, transposed: str = "") -> Row:
    row = plain(
        dataclasses.replace(BFLOAT16, tolerance=0), name, sizes, floor, transposed=transposed
    )

    def program(matmul: Matmul, a: jax.Array, b: jax.Array) -> Any:
        return row.program(functools.partial(matmul, preferred_element_type=jnp.int32), a, b)

    def store(*operands: jax.Array) -> tuple[Any, ...]:
        return tuple((40 * operand).astype(jnp.int8) for operand in operands)

    return dataclasses.replace(row, work=f"int8 to int32, {row.work}", program=program, store=store)


def fp8_blocks(name: str, sizes: Sizes, floor: float | None) -> Row:
    """The baseline dequantises both operands to bfloat16, from codes that are not packed."""
    codes, blocks = jnp.float8_e4m3fn, ((1, 128), (128, 128))

    def store(*operands: jax.Array) -> tuple[Any, ...]:
        return tuple(map(jc.quantize, operands, [codes] * 2, blocks))

    def unpacked(*operands: jax.Array) -> tuple[Any, ...]:
        def blocked(array: jc.QuantizedArray) -> tuple[jax.Array, jax.Array]:
            scales = jax.tree.leaves(array)[1][:, None, :, None]
            values = array.dequantize().reshape(len(scales), array.block_shape[0], -1, 128)
            return (values / scales).astype(codes), scales

        return tuple(map(blocked, store(*operands)))

    def dequantising(*operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        blocked = ((x.astype(jnp.float32) * scales).astype(jnp.bfloat16) for x, scales in operands)
        return jnp.matmul(*(x.reshape(x.shape[0] * x.shape[1], -1) for x in blocked))

    row = plain(BFLOAT16, name, sizes, floor)
    return dataclasses.replace(
        row,
        work=f"fp8 in blocks of 1x128 and 128x128, {row.work}",
        store=store,
        reference=Alternative("dequantising first", dequantising, unpacked),
    )
