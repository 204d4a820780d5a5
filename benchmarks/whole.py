"""Times whole programs with and without `accelerate`. docs/performance.md describes the method."""

import argparse
import collections
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.stages import Compiled

import jax_cutlass as jc
from benchmarks import command
from benchmarks import programs as large
from benchmarks.reductions import REDUCTIONS
from benchmarks.timeline import record
from benchmarks.timing import floor_here
from benchmarks.varied import VARIED

PROGRAMS: dict[str, Callable[..., large.Program]] = {**large.PROGRAMS, **REDUCTIONS, **VARIED}
FLOORS = {
    "program-encoder": 1.25,
    "program-gpt2": 1.18,
    "program-kmeans": 2.5,
    "program-llama": 1.05,
    "program-llama-scan": 1.08,
    "program-mixture": 1.18,
    "program-vit": 1.28,
    "reduce-argmin": 4.0,
    "reduce-kernel-sum": 2.4,
    "reduce-loss-forward": 1.08,
    "reduce-loss-large": 1.05,
    "reduce-loss-small": 1.30,
    "reduce-top-10": 8.0,
}
FLOORS |= dict.fromkeys(VARIED, 0.98)  # These may tie, and a short step's time is noisy.
_TOLERANCE = 0.05  # Both programs round to bfloat16, but in different places.
_TOLERANCES = {
    "program-gpt2": 0.1,  # XLA's own gradients differ from those in float32 by 8%.
    "program-mixture": 0.25,  # A near tie may change an expert.
}
_SAMPLES = 3
HEADER = """\
| Program | Ours, ms | XLA, ms | Speedup | Our temporaries, GB | XLA's, GB | Difference |
|---|--:|--:|--:|--:|--:|--:|"""


def contenders(name: str) -> list[Callable[..., Any]]:
    """Returns ours and the baseline. XLA's own ragged product is too slow to be a fair baseline."""
    options = {"ragged_dot": jc.ragged_dot} if name == "program-mixture" else {}
    return [jc.accelerate(PROGRAMS[name]()[0]), PROGRAMS[name](**options)[0]]


def compile_program(name: str, step: Callable[..., Any]) -> Compiled:
    """A training step has three arguments, of which it donates the first two."""
    shapes = jax.eval_shape(PROGRAMS[name]()[1])
    return jax.jit(step, donate_argnums=(0, 1) if len(shapes) == 3 else ()).lower(*shapes).compile()


class Runner:
    """Runs steps on one set of arguments, which a training step replaces."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = list(arguments)

    def seconds(self, program: Callable[..., Any], steps: int) -> float:
        """Returns the time of one step."""
        start = time.perf_counter()
        for _ in range(steps):
            results = program(*self.arguments)
            self.arguments[:2] = results[:2] if len(self.arguments) == 3 else self.arguments
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / steps

    def median_seconds(
        self, programs: Sequence[Callable[..., Any]], seconds: float, samples: int, warm_up: int
    ) -> list[float]:
        """Returns each program's time for one step, from samples that take so many seconds.

        The clock falls until it has settled under this load, so `warm_up` samples come first.
        """
        steps = [math.ceil(seconds / self.seconds(program, 4)) for program in programs]
        self.seconds(programs[0], warm_up * steps[0])
        times = [list(map(self.seconds, programs, steps)) for _ in range(samples)]
        return [statistics.median(own) for own in zip(*times, strict=True)]

    def kernel_milliseconds(self, program: Callable[..., Any]) -> dict[str, tuple[int, float]]:
        """Returns how often each kernel runs in a step, and how long that takes in all."""
        times = collections.defaultdict(list)
        for start, end, launch in record(lambda: self.seconds(program, 2)):
            times[launch].append((end - start) / 1e6)
        return {name: (len(own) // 2, sum(own) / 2) for name, own in times.items()}


def outcome(name: str, program: Compiled) -> list[jax.Array]:
    """Returns a program's results, or for a training step, its gradients and its loss.

    Adam's first moments are the gradients, whereas its first update has only their signs.
    """
    arguments = PROGRAMS[name]()[1]()
    results = program(*arguments)
    if len(arguments) == 3:
        results = optax.tree_utils.tree_get(results[1], "mu"), results[2]
    return jax.tree.leaves(results)


@jax.jit
def difference(actual: jax.Array, expected: jax.Array) -> Any:
    if jnp.issubdtype(expected.dtype, jnp.integer):  # These are indices.
        return jnp.mean(actual != expected)
    wide = expected.astype("float32").ravel()
    distance = jnp.linalg.norm(actual.astype("float32").ravel() - wide)
    return jnp.where(distance == 0, 0, distance / jnp.linalg.norm(wide))


def checked_difference(name: str, ours: Compiled, baseline: Compiled) -> float:
    """Returns the largest difference of any array, relative to its norm."""
    differences = map(difference, outcome(name, ours), outcome(name, baseline))
    worst = float(np.max(list(differences)))
    if not worst < _TOLERANCES.get(name, _TOLERANCE):
        raise RuntimeError(f"{name}: a result differs from the baseline's by {worst:.2g}")
    return worst


def measure(
    name: str, programs: Sequence[Compiled], seconds: float, *, profiles: bool = False
) -> dict[str, Any]:
    """Returns the figures of ours and the baseline, from samples that take so many seconds."""
    worst = checked_difference(name, *programs)
    runner = Runner(PROGRAMS[name]()[1]())
    times = runner.median_seconds(programs, seconds, _SAMPLES, warm_up=1)
    memories: list[Any] = [program.memory_analysis() for program in programs]
    return {
        "name": name,
        "difference": worst,
        "milliseconds": [1e3 * own for own in times],
        "temporary_bytes": [memory.temp_size_in_bytes for memory in memories],
        "kernels": list(map(runner.kernel_milliseconds, programs)) if profiles else [],
    }


def speed(figures: dict[str, Any]) -> float:
    return float(figures["milliseconds"][-1] / figures["milliseconds"][0])


def table_line(figures: dict[str, Any]) -> str:
    times, sizes = figures["milliseconds"], [x / 1e9 for x in figures["temporary_bytes"]]
    cells = (f"{x:.2f}" for x in (times[0], times[-1], speed(figures), sizes[0], sizes[-1]))
    return f"| {figures['name']} | {' | '.join(cells)} | {figures['difference']:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.whole", description=__doc__)
    parser.add_argument("--seconds", type=float, help="of each sample (default: 1, varied: 0.25)")

    def measured(name: str, programs: Sequence[Compiled], args: argparse.Namespace) -> Any:
        seconds = args.seconds or (0.25 if name in VARIED else 1.0)
        return measure(name, programs, seconds, profiles=args.profile)

    rows = command.run(
        parser,
        kind="program",
        names=PROGRAMS,
        output=Path("build/programs.json"),
        header=HEADER,
        contenders=contenders,
        compile_contender=compile_program,
        measure=measured,
        table_line=table_line,
    )
    floors = {x["name"]: floor_here(x["name"], FLOORS.get(x["name"], 1)) or 0 for x in rows}
    if missed := [row["name"] for row in rows if round(speed(row), 2) < floors[row["name"]]]:
        raise SystemExit(f"under their floors: {', '.join(missed)}")


if __name__ == "__main__":
    main()
