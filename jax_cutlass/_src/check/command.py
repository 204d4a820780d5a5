"""Checks jax_cutlass's kernels against XLA on this machine's GPU, and times both."""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from jax_cutlass._src.api.explain import explain
from jax_cutlass._src.check.cases import Case, Function, cases
from jax_cutlass._src.runtime.backend import local_gpu
from jax_cutlass._src.runtime.files import package_digest

_WORKING_BYTES = 400e6  # Each timed call works through so much, which is more than any L2 holds.
_MAX_SETS = 16
_SAMPLES, _SAMPLE_SECONDS = 5, 0.05
_HEADER = """\
| Work | Result | Default | Ours, µs | XLA, µs | Speedup |
|---|---|---|--:|--:|--:|"""


_RIGHT, _WRONG, _FAILED, _NOT_RUN = "Right", "**Wrong**", "**Failed**", "Not run"


class Outcome(NamedTuple):
    result: str
    default: str = ""
    microseconds: Sequence[float] = ()  # Ours come first.
    cause: str = ""

    def line(self, work: str) -> str:
        times = self.microseconds
        figures = (
            [*(f"{x:.1f}" for x in times), f"{times[1] / times[0]:.2f}"] if times else [""] * 3
        )
        result = f"{self.result}: {self.cause}" if self.cause else self.result
        return f"| {' | '.join([work, result, self.default, *figures])} |"


def _random(case: Case, seed: int) -> list[jax.Array]:
    """Returns arrays of multiples of 1/64, whose sums are exact and so have the same minima."""
    keys = jax.random.split(jax.random.key(seed), len(case.shapes))
    unit = 1 if case.dtype == "int8" else 1 / 64
    wholes = (jnp.round(4 * jax.random.normal(*x)) for x in zip(keys, case.shapes, strict=True))
    return [(unit * whole).astype(case.dtype) for whole in wholes]


@jax.jit
def _agree(ours: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.all(ours == expected)
    ours, expected = ours.astype("float32"), expected.astype("float32")
    return jnp.all(abs(ours - expected) <= tolerance * (abs(expected) + abs(expected).mean()))


def _for_each(function: Function, sets: Sequence[Any], **options: Any) -> Compiled:
    return jax.jit(lambda sets: [function(*x, **options) for x in sets]).lower(sets).compile()


def _seconds(program: Compiled, sets: Sequence[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = program(sets)
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def _microseconds(*contenders: tuple[Compiled, Sequence[Any]]) -> list[float]:
    """Returns each one's median time for one set of operands. They take turns."""
    for contender in contenders:
        _seconds(*contender, 1)
    calls = [math.ceil(_SAMPLE_SECONDS / _seconds(*x, 1)) for x in contenders]
    samples = [
        [_seconds(*x, count) / len(x[1]) for x, count in zip(contenders, calls, strict=True)]
        for _ in range(_SAMPLES)
    ]
    return [1e6 * statistics.median(column) for column in zip(*samples, strict=True)]


def _outcome(case: Case) -> Outcome:
    """A kernel that does not compile or start is a finding too, and the other cases still run."""
    try:
        return _compared(case)
    except RuntimeError as error:
        return Outcome(_FAILED, cause=str(error).partition("\n")[0])


def _compared(case: Case) -> Outcome:
    arrays = [_random(case, 0)]
    sets = [case.stored(*arrays[0])]
    size = sum(x.nbytes for x in jax.tree.leaves(sets))
    arrays += (_random(case, x) for x in range(1, min(math.ceil(_WORKING_BYTES / size), _MAX_SETS)))
    sets += (case.stored(*own) for own in arrays[1:])
    rows = explain(lambda *x: case.function(*x, implementation=None), *sets[0]).rows
    default = "Ours" if any(row.kernel for row in rows) else "XLA"
    try:
        ours = _for_each(case.function, sets, implementation="cuda")
    except ValueError as error:
        return Outcome(_NOT_RUN, default, cause=str(error))

    xla = _for_each(case.function, sets[:1] if case.stock else sets, implementation="xla")
    results = ours(sets)[0], xla(sets[:1] if case.stock else sets)[0]
    is_right = jax.tree.all(jax.tree.map(lambda *x: _agree(*x, case.tolerance), *results))
    stock = (_for_each(case.stock, arrays), arrays) if case.stock else (xla, sets)
    return Outcome(_RIGHT if is_right else _WRONG, default, _microseconds((ours, sets), stock))


def _machine() -> str:
    """Returns a line about this machine, or raises ValueError if it cannot run our kernels."""
    gpu, device = local_gpu(), jax.devices()[0]
    runtime = " ".join(device.client.platform_version.split())
    return (
        f"{device.device_kind} ({gpu.target}, {gpu.sms} SMs), {runtime}, JAX {jax.__version__}, "
        f"jax_cutlass sources {package_digest()[:12]}"
    )


def main() -> None:
    argparse.ArgumentParser("python -m jax_cutlass", description=__doc__).parse_args()
    try:
        print(_machine(), "", _HEADER, sep="\n", flush=True)
    except ValueError as error:
        raise SystemExit(f"nothing to check: {error}") from None
    results = []
    for case in cases():
        outcome = _outcome(case)
        print(outcome.line(case.work), flush=True)
        results.append(outcome.result)
    if _WRONG in results or _FAILED in results:
        raise SystemExit(
            'the check failed; send us the table, and pass implementation="xla" for that work'
        )
    if _RIGHT not in results:
        raise SystemExit("nothing was checked; the table gives the reason")
