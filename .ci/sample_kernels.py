"""Writes one source for each combination of a kernel's templates, for clang-tidy."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from benchmarks.varied import rotary
from jax_cutlass._src.ir.gpu import GPUS
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime.backend import BACKENDS, Backend
from jax_cutlass._src.runtime.binary import Binary

sources: dict[tuple[str, ...], str] = {}


def keep(source: Source, _: str) -> Binary:
    kind = re.findall(r"using (?:Kernel|Schedule|ScaleReader) = (.*);", source.text)
    kind += re.findall(r"jc::(Reducer|Picker|SlotSelector|FlipIndex|TermOperand)<", source.text)
    kind += re.findall(r"(kGathers.|kClaimsItems) = true", source.text)
    kind += re.findall(r"(kSegmented|kStoresSectors) = true", source.text)
    sources.setdefault(tuple(kind), source.text)
    return Binary.from_cubin(b"")


def lower(fn: Any, dtype: str, *shapes: tuple[int, ...]) -> None:
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    with jax.enable_x64(dtype == "complex128"):
        jax.jit(fn).trace(*arrays).lower(lowering_platforms=("cuda",))


def gated(a: Any, b: Any, full: Any) -> Any:
    """Its epilogue takes a pair, an index, a row and a matrix."""
    index = partial(jax.lax.broadcasted_iota, "int32", full.shape, 0)
    return jc.matmul(a, (b, b), epilogue=lambda x, y: jnp.where(index(), x + b[0], y) * full)


def experts(x: Any, w: Any) -> Any:
    def layer(x: Any, w: Any) -> Any:
        sizes, owners = jnp.ones(4, "int32"), jnp.zeros(len(x), "int32")
        return jc.ragged_dot(x, w, sizes, epilogue=lambda acc: acc + w[:, 0][owners])

    return jax.value_and_grad(lambda *arrays: layer(*arrays).sum(), (0, 1))(x, w)


def routed(x: Any, w: Any, precision: str | None = None) -> Any:
    def layer(x: Any, w: Any) -> Any:
        weights, ids = jax.lax.top_k(x[:, : len(w)], 2)
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w))
        y = jax.lax.ragged_dot(x[order // 2], w, sizes, precision)[jnp.argsort(order)]
        return (y.reshape(len(x), 2, -1) * weights[..., None]).sum(1)

    return jc.accelerate(lambda x, w: jax.vjp(layer, x, w)[1](x))(x, w)


def reducing(a: Any, b: Any) -> Any:
    """Its epilogue has every kind of reduction."""

    def epilogue(x: Any) -> Any:
        picked = jnp.take_along_axis(x, b[:, :1].astype("int32"), 1)
        return x.sum(0), x.argmin(1), jax.nn.logsumexp(x, 1), jax.lax.top_k(x, 4), picked

    return jc.matmul(a, b, epilogue=epilogue, precision="highest", implementation="cuda")


def quantized(x: Any, w: Any) -> Any:
    """It has each reader of codes and of scales, a gather, and a product of two operands' codes."""
    ids, fp8 = x[:, :2].astype("int32"), "float8_e4m3fn"
    up, down = jc.quantize(w, "uint4", (32, 1)), jc.quantize(w, fp8, (128, 128))
    x = jc.moe(x, ids, x[:, :2], up, down) @ jc.quantize(w[0], "nf4", (64, 1)).T
    return jc.quantize(x, fp8, (1, 128)) @ down[0]


BACKENDS["cuda"] = Backend(lambda: GPUS[90], keep)
square = (2048, 2048)
lower(gated, "bfloat16", square, square, square)
lower(jc.accelerate(rotary(2048, 768, 64)[0]), "bfloat16", (1, 768, 768), (1, 2048, 768))
lower(reducing, "bfloat16", square, square)
lower(reducing, "float32", square, square)
lower(experts, "float32", square, (4, *square))
lower(routed, "bfloat16", (2048, 4096), (4, 4096, 4096))
lower(partial(routed, precision="highest"), "float32", square, (4, *square))
lower(quantized, "bfloat16", square, (4, *square))
lower(partial(jc.matmul, precision="TF32_TF32_F32_X3"), "float32", square, square)
lower(partial(jc.matmul, precision="highest"), "complex64", (64, 2**16), (2**16, 64))
lower(partial(jc.matmul, epilogue=abs, precision="highest"), "float32", (9999, 4, 4), (9999, 4, 4))
lower(
    partial(jc.matmul, precision="highest", implementation="cuda"),
    "float32",
    (5, 99999),
    (99999, 3),
)
lower(partial(jc.matmul, implementation="cuda"), "bfloat16", (9999, 21), (21, 199))
lower(partial(jc.matmul, implementation="cuda"), "float16", (3, 999), (999, 2))
lower(partial(jc.matmul, implementation="cuda"), "bfloat16", (1280, 14336), (14336, 4096))
lower(partial(jc.matmul, implementation="cuda"), "bfloat16", (4096, 256), (256, 20001))
lower(partial(jc.matmul, batch_invariant=True), "bfloat16", (8192, 2048), square)
lower(partial(jc.matmul, batch_invariant=True, precision="highest"), "float32", square, square)
longest = partial(jc.semiring_matmul, multiply=jnp.add, reduce="max")
lower(jax.grad(lambda a, b: longest(a, b).sum()), "float16", square, square)
lower(jc.matmul, "complex128", square, square)
BACKENDS["cuda"] = Backend(lambda: replace(GPUS[80], is_timed=True), keep)
lower(gated, "bfloat16", square, square, square)
lower(routed, "float32", square, (4, *square))
lower(lambda x, w: x[:8] @ jc.quantize(w, "uint4", (32, 1)), "bfloat16", square, square)

directory = Path(sys.argv[1])
directory.mkdir(parents=True, exist_ok=True)
for stale in directory.glob("*.cc"):
    stale.unlink()
for number, text in enumerate(sources.values()):
    (directory / f"{number}.cc").write_text(text, encoding="utf-8")
