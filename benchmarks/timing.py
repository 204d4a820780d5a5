"""Times one row. docs/performance.md describes the method."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from benchmarks.rows import Alternative, Row
from benchmarks.timeline import busy_seconds, record
from jax_cutlass._src.runtime.backend import local_gpu

WORKING_BYTES = 400e6  # Several times any GPU's L2.
SAMPLES = 5
_SAMPLE_SECONDS = 0.06
# Under this, the host cannot keep the GPU busy, and its clock would measure the host.
PROFILE_SECONDS = 32e-6
# These hold where an H100 runs the kernels of another architecture.
_STAND_IN_FLOORS = {
    "dense-4096": 0.55,
    "ragged-128": 45,
    "quantized-int4-16": 2.2,
    "reduce-argmin": 2.5,
}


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
    alternatives: dict[str, Figures] = field(default_factory=dict)
    default_is_xla: bool = False

    @property
    def speed(self) -> float:
        return self.baseline.microseconds / self.ours.microseconds


def describe_machine() -> str:
    if jax.default_backend() != "gpu":
        raise ValueError(
            "JAX finds no GPU; install the cuda12 or cuda13 extra on a machine with one"
        )
    gpu = local_gpu()
    mode = f", planned for {gpu.arch}" if gpu.stand_in else ""
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}{mode}"


def floor_here(name: str, floor: float | None) -> float | None:
    """Returns the floor that holds on this machine, given the one for Hopper's kernels."""
    if (gpu := local_gpu()).stand_in:
        return _STAND_IN_FLOORS.get(name)
    return floor if gpu.is_timed else None


def with_its_types(row: Row) -> Any:
    """JAX has types of 64 bits only on request."""
    return jax.enable_x64(row.numerics.dtype in ("int64", "float64", "complex128"))


def _moved_bytes(row: Row) -> int:
    stored = jax.eval_shape(row.store, *row.operands)
    arrays = jax.tree.leaves((stored, jax.eval_shape(row.ours, *stored)))
    return sum(array.size * array.dtype.itemsize for array in arrays) - row.unread_bytes


def _set_count(row: Row) -> int:
    return math.ceil(WORKING_BYTES / _moved_bytes(row))


def _compiled(row: Row, contender: Alternative) -> Compiled:
    """One program that works through all the operand sets."""
    program = jax.jit(lambda sets: [contender.function(*operands) for operands in sets])
    with with_its_types(row):
        stored = jax.eval_shape(contender.store, *row.operands)
        return program.lower([stored] * _set_count(row)).compile()


def compile_row(row: Row) -> list[Compiled]:
    return [_compiled(row, contender) for contender in row.contenders]


@contextlib.contextmanager
def _optional(row: Row, alternative: Alternative) -> Iterator[None]:
    """An alternative may need another GPU or another JAX, and each says so in its own way."""
    try:
        yield
    except Exception as error:
        print(f"{row.name}: left out {alternative.name!r}: {error!r:.500}", file=sys.stderr)


def compile_alternatives(row: Row) -> dict[Alternative, Compiled]:
    programs = {}
    for alternative in row.alternatives:
        with _optional(row, alternative):
            programs[alternative] = _compiled(row, alternative)
    return programs


def _random(key: jax.Array, shape: tuple[int, ...], dtype: str) -> jax.Array:
    if dtype == "bool":  # So sparse that a product has both values.
        return jax.random.bernoulli(key, max(shape) ** -0.5, shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.random.bits(key, shape, "u" + dtype.removeprefix("u")).view(dtype)
    return jax.random.normal(key, shape, dtype)


def random_set(row: Row, seed: int) -> tuple[jax.Array, ...]:
    keys = jax.random.split(jax.random.key(seed), len(row.shapes))
    pairs = zip(keys, row.shapes, strict=True)
    arrays = [_random(key, shape, row.numerics.dtype) for key, shape in pairs]
    sizes = [jnp.array(row.group_sizes, "int32")] if row.group_sizes else []
    return (*(map(jnp.multiply, arrays, row.scales) if row.scales else arrays), *sizes)


def measure(row: Row, pair: list[Compiled], alternatives: dict[Alternative, Compiled]) -> Result:
    with with_its_types(row):
        return _measure(row, pair, alternatives)


def _measure(row: Row, pair: list[Compiled], alternatives: dict[Alternative, Compiled]) -> Result:
    count = _set_count(row)
    sets = [random_set(row, seed) for seed in range(count)]
    inputs = [[contender.store(*operands) for operands in sets] for contender in row.contenders]
    expected = pair[1]([row.rounded(*sets[-1])] * count if row.rounded else inputs[1])[-1]
    check(row, pair[0](inputs[0])[-1], expected)
    programs, names = list(pair), []
    for alternative, program in alternatives.items():
        with _optional(row, alternative):
            stored = [alternative.store(*operands) for operands in sets]
            check(row, program(stored)[-1], expected)
            programs.append(program)
            inputs.append(stored)
            names.append(alternative.name)

    first = map(_wall_seconds, programs, inputs, [3] * len(programs))
    calls = [math.ceil(_SAMPLE_SECONDS / seconds) for seconds in first]

    def medians(clock: Callable[[Compiled, Any, int], float]) -> list[float]:
        samples = [list(map(clock, programs, inputs, calls)) for _ in range(SAMPLES)]
        return [statistics.median(column) / count for column in zip(*samples, strict=True)]

    clock, times = "wall", medians(_wall_seconds)
    if min(times) < PROFILE_SECONDS:
        clock, times = "device", medians(_device_seconds)

    def figures(program: Compiled, seconds: float) -> Figures:
        memory: Any = program.memory_analysis()
        rates = (amount / seconds / 1e12 for amount in (row.flops, _moved_bytes(row)))
        return Figures(seconds * 1e6, next(rates), next(rates), memory.temp_size_in_bytes)

    ours, baseline, *others = map(figures, programs, times)
    named = dict(zip(names, others, strict=True))
    floor = floor_here(row.name, row.floor)
    return Result(row.name, row.work, floor, clock, ours, baseline, named, row.default_is_xla())


@jax.jit
def worst_error(ours: jax.Array, baseline: jax.Array) -> jax.Array:
    if not jnp.issubdtype(ours.dtype, jnp.inexact):
        return jnp.where(jnp.all(ours == baseline), 0, jnp.inf)
    wide = jnp.promote_types(ours.dtype, jnp.float32)
    ours, size = ours.astype(wide), jnp.abs(baseline.astype(wide))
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
