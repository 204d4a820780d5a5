"""The benchmark's tables: what each row computes, with our kernels and in plain JAX."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutlass as jc

Matmul = Callable[..., jax.Array]


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    ours: Callable[..., jax.Array]
    baseline: Callable[..., jax.Array]
    flops: int
    floor: float | None  # The speed, relative to the baseline, that no change may fall under.
    tolerance: float = 2e-4  # Of an element, relative to its own size plus a typical one's.


def _float32(*shapes: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def _simt(
    name: str,
    sizes: tuple[int, int, int],
    floor: float | None = None,
    *,
    batch: int = 1,
    transposed: str = "",
) -> Row:
    m, n, k = sizes
    outer = (batch,) * (batch > 1)
    a_shape, b_shape = (k, m) if "A" in transposed else (m, k), (k, n)
    b_shape = b_shape[::-1] if "B" in transposed else b_shape

    def through(matmul: Matmul) -> Matmul:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            a, b = a.T if "A" in transposed else a, b.T if "B" in transposed else b
            return matmul(a, b, precision="highest")

        return jax.vmap(product) if outer else product

    work = f"{batch} of " * (batch > 1) + "x".join(map(str, sizes))
    return Row(
        name,
        work + (f", {transposed} transposed" if transposed else ""),
        _float32(outer + a_shape, outer + b_shape),
        through(functools.partial(jc.matmul, implementation="cuda")),
        through(jnp.matmul),
        2 * batch * math.prod(sizes),
        floor,
    )


def _fused(
    name: str,
    work: str,
    sizes: tuple[int, int, int],
    floor: float | None,
    epilogue: Callable[..., jax.Array],
    *captured: tuple[int, ...],
    weights: int = 1,
) -> Row:
    """`epilogue` takes the accumulators, then arrays of the shapes `captured`."""
    m, n, k = sizes

    def ours(a: jax.Array, *rest: Any) -> jax.Array:
        def bound(*accumulators: jax.Array) -> jax.Array:
            return epilogue(*accumulators, *rest[weights:])

        b = rest[0] if weights == 1 else (rest[0], rest[1])
        return jc.matmul(a, b, epilogue=bound, precision="highest", implementation="cuda")

    def baseline(a: jax.Array, *rest: jax.Array) -> jax.Array:
        products = (jnp.matmul(a, b, precision="highest") for b in rest[:weights])
        return epilogue(*products, *rest[weights:])

    operands = _float32((m, k), *[(k, n)] * weights, *captured)
    return Row(
        name, f"{work}, {m}x{n}x{k}", operands, ours, baseline, 2 * weights * m * n * k, floor
    )


def _rbf(matmul: Matmul, a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    gamma, p, q = jnp.abs(scale) / 64, jnp.sum(a * a, 1, keepdims=True), jnp.sum(b * b, 1)
    return matmul(a, b.T, epilogue=lambda acc: jnp.exp(-gamma * (p + q - 2 * acc)))


TABLES = {
    "simt": [
        _simt("simt-8192", (8192, 8192, 8192), 0.92),
        _simt("simt-4096", (4096, 4096, 4096), 0.92),
        _simt("simt-2048", (2048, 2048, 2048), 0.90),
        _simt("simt-1024", (1024, 1024, 1024), 0.90),
        _simt("simt-odd", (4097, 4095, 4093), 0.87),
        _simt("simt-long-k", (256, 256, 65536), 0.85),
        _simt("simt-short-k", (8192, 8192, 64), 0.95),
        _simt("simt-tall", (262144, 32, 32), 0.95),
        _simt("simt-rows-16", (16, 4096, 4096), 0.95),
        _simt("simt-batch-128", (128, 128, 128), 0.90, batch=256),
        _simt("simt-batch-50", (50, 50, 50), 1.00, batch=2048),
        _simt("simt-batch-32", (32, 32, 32), 1.00, batch=4096),
        _simt("simt-batch-16", (16, 16, 16), 1.10, batch=16384),
        _simt("simt-batch-8", (8, 8, 8), 3.00, batch=65536),
        _simt("simt-batch-3", (3, 3, 3), 0.90, batch=262144),
    ],
    "epilogue": [
        _fused(
            "epilogue-gelu",
            "bias and exact GELU",
            (8192, 3072, 256),
            1.10,
            lambda acc, bias: jax.nn.gelu(acc + bias, approximate=False),
            (3072,),
        ),
        Row(
            "epilogue-rbf",
            "RBF matrix with its norms, 8192x8192x32",
            _float32((8192, 32), (8192, 32), ()),
            functools.partial(
                _rbf, functools.partial(jc.matmul, precision="highest", implementation="cuda")
            ),
            functools.partial(
                _rbf, lambda a, b, epilogue: epilogue(jnp.matmul(a, b, precision="highest"))
            ),
            2 * 8192 * 8192 * 32,
            1.90,
        ),
        _fused(
            "epilogue-residual",
            "r + gate * (acc + bias)",
            (8192, 3072, 256),
            None,
            lambda acc, r, gate, bias: r + gate * (acc + bias),
            (8192, 3072),
            (3072,),
            (3072,),
        ),
        _fused(
            "epilogue-swiglu",
            "silu(g) * u",
            (8192, 3072, 256),
            None,
            lambda g, u: jax.nn.silu(g) * u,
            weights=2,
        ),
    ],
    "layouts": [
        _simt("layouts-a", (4096, 4096, 4096), transposed="A"),
        _simt("layouts-b", (4096, 4096, 4096), transposed="B"),
    ],
    "vectors": [
        _simt("vectors-row", (1, 4096, 4096)),
        _simt("vectors-column", (4096, 1, 4096)),
        _simt("vectors-dot", (1, 1, 2**23)),
        _simt("vectors-outer", (4096, 4096, 1)),
        _simt("vectors-batch-row", (1, 64, 64), batch=4096),
        _simt("vectors-batch-column", (64, 1, 64), batch=4096),
        _simt("vectors-batch-dot", (1, 1, 128), batch=65536),
    ],
}


def select(names: list[str]) -> list[Row]:
    """Each name is a table's or a row's. No name selects everything."""
    rows = {row.name: [row] for table in TABLES.values() for row in table}
    known = TABLES | rows
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no table or row is named {unknown[0]!r}; choose from {', '.join(known)}")
    return [row for name in names or TABLES for row in known[name]]
