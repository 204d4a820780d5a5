"""Measures the error of each float32 precision against float64, beside its speed."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.rows import Numerics, Row, plain
from benchmarks.timing import compile_row, describe_machine, measure

PRECISIONS = ("default", "TF32_TF32_F32_X3", "highest")
_SIZES = (4096, 4096, 4096)
# By name: the sizes, and the range of the powers of two by which the normal values are scaled.
_SAMPLES = {"4096³": (_SIZES, 0), "K = 65536": ((256, 256, 65536), 0), "mixed sizes": (_SIZES, 20)}


def operands(sizes: tuple[int, int, int], spread: int) -> list[jax.Array]:
    def random(seed: int, *shape: int) -> jax.Array:
        first, second = jax.random.split(jax.random.key(seed))
        powers = jax.random.randint(second, shape, -spread, spread + 1, jnp.int32)
        return jnp.ldexp(jax.random.normal(first, shape, jnp.float32), powers)

    m, n, k = sizes
    return [random(0, m, k), random(1, k, n)]


def worst_errors(results: list[jax.Array], a: jax.Array, b: jax.Array) -> list[float]:
    """Of any element, relative to that of |A| |B|."""
    with jax.enable_x64():
        a, b = a.astype(jnp.float64), b.astype(jnp.float64)
        exact, scale = a @ b, abs(a) @ abs(b)
        return [float(jnp.max(abs(result - exact) / scale)) for result in results]


def _line(row: Row) -> str:
    result = measure(row, compile_row(row), {})
    cells: list[Any] = [
        row.name,
        f"{result.ours.microseconds:.0f} ({result.baseline.microseconds:.0f})",
    ]
    for sample in _SAMPLES.values():
        a, b = operands(*sample)
        ours, theirs = worst_errors([jax.jit(f)(a, b) for f in (row.ours, row.baseline)], a, b)
        cells.append(f"{ours:.1e} ({theirs:.1e})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.parse_args()
    try:
        print(describe_machine())
    except ValueError as error:
        parser.error(str(error))
    print(f"| Precision | µs (XLA) | {' | '.join(_SAMPLES)} |\n|---|--:|{'--:|' * len(_SAMPLES)}")
    for name in PRECISIONS:
        print(_line(plain(Numerics("float32", name, 1e-2), name, _SIZES)), flush=True)


if __name__ == "__main__":
    main()
