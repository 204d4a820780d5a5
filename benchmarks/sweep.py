"""Measures products of random shapes, with default options, against plain JAX on this GPU."""

import argparse
import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from scipy.stats import trim_mean

import jax_cutlass as jc
from benchmarks.distribution import FLOORS, figures
from benchmarks.rows import Row
from benchmarks.shapes import random_shapes
from benchmarks.timeline import record, second_call_seconds
from benchmarks.timing import WORKING_BYTES, describe_machine, worst_error

_SAMPLES = 15
SHAPES_AT_ONCE = 40  # The GPU has two copies of their operands.


@dataclass(frozen=True)
class Programs:
    row: Row
    contenders: tuple[Compiled, Compiled]  # Ours and the baseline, one product each.
    error: Compiled  # Takes their results.
    explanation: str


@dataclass(frozen=True)
class Outcome:
    work: str
    ours_microseconds: float
    baseline_microseconds: float
    error: float  # This is the worst element's distance from the baseline's, over the tolerance.
    explanation: str

    @property
    def speed(self) -> float:
        return self.baseline_microseconds / self.ours_microseconds

    @property
    def default_is_xla(self) -> bool:
        return "kernel jc_" not in self.explanation

    def saved(self) -> dict[str, Any]:
        derived = {"speed": self.speed, "default_is_xla": self.default_is_xla}
        return dataclasses.asdict(self) | derived


def compile_programs(row: Row) -> Programs:
    default = functools.partial(row.ours, implementation=None)
    ours, baseline = (jax.jit(fn).lower(*row.operands) for fn in (default, row.baseline))
    error = worst_error.lower(ours.out_info, baseline.out_info).compile()
    explanation = str(jc.explain(default, *row.operands)).partition(": ")[2]
    return Programs(row, (ours.compile(), baseline.compile()), error, explanation)


@functools.cache
def _pool(dtype: str, size: int) -> Any:
    """Its period is a prime, so that no two rows of an operand agree."""
    return np.resize(np.random.default_rng(0).standard_normal(2**22 - 3).astype(dtype), size)


def random_operands(row: Row) -> list[jax.Array]:
    """They are cut from one array on the host, since `jax.random` would compile for every shape."""
    a, b = row.operands
    pool = _pool(row.numerics.dtype, 2 ** (a.size + b.size).bit_length())
    operands = [pool[: a.size].reshape(a.shape), pool[-b.size :].reshape(b.shape)]
    return list(jax.device_put(operands))


def cold_microseconds(work: Sequence[tuple[Sequence[Compiled], list[jax.Array]]]) -> Any:
    """Returns the GPU's time for each program of each shape, with none of its operands in L2.

    A call follows the same call on other arrays, which loads its code. A short one's time depends
    on where its operands lie, so each sample of a small shape has its own copies.
    """

    def copies(operands: list[jax.Array]) -> list[Any]:
        is_small = _SAMPLES * sum(x.nbytes for x in operands) < WORKING_BYTES / 4
        count = _SAMPLES if is_small else 1
        return [operands, *(jax.device_put(operands, may_alias=False) for _ in range(count))]

    sets = [copies(operands) for _, operands in work]
    calls = [(x, own) for (programs, _), own in zip(work, sets, strict=True) for x in programs]
    # Only read, so that it leaves L2 nothing to write back during the call. No product's kernel
    # shares the grid of so odd a shape, so this kernel also parts the calls on the timeline.
    ballast = jnp.ones((int(WORKING_BYTES) // (4 * 4096) | 1, 4096), jnp.float32)
    flush = jax.jit(lambda array: array.max(1))

    def rounds(count: int) -> jax.Array:
        for sample, (program, (others, *own)) in itertools.product(range(count), calls):
            flush(ballast)
            first = program(*others)  # Kept, so that the second result lies elsewhere.
            program(*own[sample % len(own)])
            del first
        last: jax.Array = flush(ballast)
        return last

    rounds(1).block_until_ready()
    separators = {span.launch for span in record(lambda: rounds(0), grids=True)}
    times = second_call_seconds(record(lambda: rounds(_SAMPLES), grids=True), separators)
    if len(times) != _SAMPLES * len(calls):
        raise RuntimeError(
            f"the profiler shows {len(times)} of {_SAMPLES * len(calls)} calls "
            f"between the flushes of L2, which are {separators}"
        )
    return trim_mean(np.reshape(times, (_SAMPLES, len(work), -1)), 0.2) * 1e6


def measure(shapes: Sequence[Programs]) -> list[Outcome]:
    work = [(shape, random_operands(shape.row)) for shape in shapes]
    errors = [
        float(shape.error(*(program(*operands) for program in shape.contenders)))
        / shape.row.numerics.tolerance
        for shape, operands in work
    ]
    times = cold_microseconds([(shape.contenders, operands) for shape, operands in work]).tolist()
    return [
        Outcome(shape.row.work, ours, baseline, error, shape.explanation)
        for shape, (ours, baseline), error in zip(shapes, times, errors, strict=True)
    ]


def _figures(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return figures([outcome.saved() for outcome in outcomes])


def summary(outcomes: Sequence[Outcome]) -> str:
    named = ", ".join(f"{name} {value:.3f}" for name, value in _figures(outcomes).items())
    lines = [
        f"XLA's time over ours, on {len(outcomes)} shapes: {named}",
        "| Work | Ours, µs | XLA, µs | Speed | Plan |",
        "|---|--:|--:|--:|---|",
    ]
    lines += [
        f"| {o.work} | {o.ours_microseconds:.1f} | {o.baseline_microseconds:.1f} "
        f"| {o.speed:.2f} | {o.explanation} |"
        for o in sorted(outcomes, key=lambda outcome: outcome.speed)[:10]
    ]
    return "\n".join(lines)


def failures(outcomes: Sequence[Outcome]) -> list[str]:
    wrong = [f"{x.work}: an element differs from the baseline's" for x in outcomes if x.error > 1]
    low = (name for name, value in _figures(outcomes).items() if value < FLOORS[name])
    return wrong + [f'"{name}" is under {FLOORS[name]}' for name in low]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/sweep.json"))
    args = parser.parse_args()
    if args.shapes < 1:
        parser.error("--shapes must be at least 1")
    try:
        machine = describe_machine()
        args.output.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    shapes, start = list(itertools.islice(random_shapes(args.seed), args.shapes)), time.monotonic()
    # All compiling ends before any timing starts.
    with ThreadPoolExecutor(16) as pool:
        programs = list(pool.map(compile_programs, [shape.row() for shape in shapes]))
    print(f"{machine}; compiled in {time.monotonic() - start:.0f} s", flush=True)
    outcomes = []
    for first in range(0, len(programs), SHAPES_AT_ONCE):
        outcomes += measure(programs[first : first + SHAPES_AT_ONCE])

    rows = [
        {"shape": shape} | outcome.saved() for shape, outcome in zip(shapes, outcomes, strict=True)
    ]
    run = {"machine": machine, "seed": args.seed, "rows": rows}
    args.output.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    print(summary(outcomes))
    if found := failures(outcomes):
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
