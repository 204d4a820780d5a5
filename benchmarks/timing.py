"""Times one row. docs/performance.md describes the method."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from benchmarks.rows import Row
from benchmarks.timeline import busy_seconds, record

WORKING_BYTES = 400e6  # Several times any card's L2.
SAMPLES = 5
_SAMPLE_SECONDS = 0.06
# Under this, the host cannot keep the card busy, and its clock would measure the host.
_PROFILE_SECONDS = 30e-6


@dataclass(frozen=True)
class Figures:
    microseconds: float
    teraflops: float
    terabytes_per_second: float
    temporary_bytes: int


@dataclass(frozen=True)
class Result:
    name: str
    work: str
    floor: float | None
    clock: str
    ours: Figures
    baseline: Figures

    @property
    def speed(self) -> float:
        return self.baseline.microseconds / self.ours.microseconds


def describe_machine() -> str:
    if jax.default_backend() != "gpu":
        raise ValueError(
            "JAX finds no GPU; install the cuda12 or cuda13 extra on a machine with one"
        )
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def _moved_bytes(row: Row) -> int:
    arrays = (*row.operands, *jax.tree.leaves(jax.eval_shape(row.baseline, *row.operands)))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _set_count(row: Row) -> int:
    return math.ceil(WORKING_BYTES / _moved_bytes(row))


def compile_row(row: Row) -> list[Compiled]:
    """Ours and the baseline, each as one program that works through all the operand sets."""

    def compiled(fn: Callable[..., Any]) -> Compiled:
        program = jax.jit(lambda sets: [fn(*operands) for operands in sets])
        return program.lower([row.operands] * _set_count(row)).compile()

    return [compiled(row.ours), compiled(row.baseline)]


def measure(row: Row, programs: list[Compiled]) -> Result:
    count = _set_count(row)
    keys = iter(jax.random.split(jax.random.key(0), count * len(row.operands)))
    sets = [
        tuple(jax.random.normal(next(keys), like.shape, like.dtype) for like in row.operands)
        for _ in range(count)
    ]
    check(row, *(program(sets)[-1] for program in programs))

    first = [_wall_seconds(program, sets, 3) for program in programs]
    calls = [math.ceil(_SAMPLE_SECONDS / seconds) for seconds in first]

    def medians(clock: Callable[[Compiled, Any, int], float]) -> list[float]:
        samples = [list(map(clock, programs, [sets] * 2, calls)) for _ in range(SAMPLES)]
        return [statistics.median(column) / count for column in zip(*samples, strict=True)]

    clock, times = "wall", medians(_wall_seconds)
    if min(times) < _PROFILE_SECONDS:
        clock, times = "device", medians(_device_seconds)

    def figures(program: Compiled, seconds: float) -> Figures:
        memory: Any = program.memory_analysis()
        rates = (amount / seconds / 1e12 for amount in (row.flops, _moved_bytes(row)))
        return Figures(seconds * 1e6, next(rates), next(rates), memory.temp_size_in_bytes)

    return Result(row.name, row.work, row.floor, clock, *map(figures, programs, times))


@jax.jit
def worst_error(ours: jax.Array, baseline: jax.Array) -> jax.Array:
    ours, size = ours.astype(jnp.float32), jnp.abs(baseline.astype(jnp.float32))
    errors = jnp.abs(ours - baseline) / (size + size.mean())
    return jnp.max(jnp.nan_to_num(errors, nan=jnp.inf))


def check(row: Row, ours: Any, baseline: Any) -> None:
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(baseline), strict=True):
        if (error := float(worst_error(*pair))) > row.numerics.tolerance:
            raise RuntimeError(f"{row.name}: an element differs from the baseline's by {error:.2g}")


def _wall_seconds(program: Compiled, sets: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        program(sets)
    jax.block_until_ready(program(sets))
    return (time.perf_counter() - start) / calls


def _device_seconds(program: Compiled, sets: Any, calls: int) -> float:
    return busy_seconds(record(lambda: _wall_seconds(program, sets, calls))) / calls
