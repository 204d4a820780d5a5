"""Times XLA and the planner's candidates on random shapes, and checks or refits the cost model.

python -m benchmarks.calibrate measure timings.json    (on the GPU)
python -m benchmarks.calibrate check timings.json
python -m benchmarks.calibrate fit timings.json --model thin

With --large, the shapes are larger bfloat16 products, half of them with an epilogue. Check a fit on
shapes from another seed.
"""

import argparse
import dataclasses
import itertools
import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from benchmarks.plan_timer import PlanTimer, gpu_to_time
from benchmarks.shapes import Shape, large_problem, large_shapes, random_shapes
from benchmarks.sweep import SHAPES_AT_ONCE, cold_microseconds, random_operands
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.families import direct, mma, simt, tiny
from jax_cutlass._src.kernels.families.direct.estimate import DirectCosts
from jax_cutlass._src.kernels.families.thin import ThinPlan
from jax_cutlass._src.kernels.families.thin.estimate import ThinCosts
from jax_cutlass._src.kernels.pipelined import PipelineCosts
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.planner import candidates
from jax_cutlass._src.kernels.warp_specialized import HopperCosts
from jax_cutlass._src.kernels.xla_cost import XlaCosts, xla_cycles

_CYCLES_PER_MICROSECOND = 1980  # An H100 keeps this clock under these kernels.
_BEST_PLANS, _OTHER_PLANS = 4, 8  # Each family has so many timed.
# These come from sustained runs and from results far beyond L2, which short timings do not show.
_NOT_FITTED = (
    "burst",
    "exposed_function",
    "lone_fragment",
    "tall_store",
    "split_store",
    "last_wave_latency",
    "last_wave_share",
)
# Each model has its classes of costs, and says which plans depend on them.
_MODELS: dict[str, tuple[list[type], Callable[[Any], bool]]] = {
    "simt": (
        [cost.CudaCoreCosts, PipelineCosts, tiny.TinyCosts],
        lambda plan: issubclass(plan.costs, cost.CudaCoreCosts),
    ),
    "tensor": (
        [cost.TensorCoreCosts, HopperCosts, mma.MmaCosts],
        lambda plan: issubclass(plan.costs, cost.TensorCoreCosts),
    ),
    "thin": ([ThinCosts], lambda plan: isinstance(plan, ThinPlan)),
    "direct": ([DirectCosts], lambda plan: isinstance(plan, direct.DirectPlan)),
    "xla": ([XlaCosts], lambda plan: False),
}

Constant = tuple[Any, Any]  # It is a class of costs and a name, or None and a SIMT tile.


class Timed(NamedTuple):
    """These are one shape's microseconds."""

    plans: list[tuple[Plan, float]]
    xla: float | None


def _plans(shape: Shape, number: int, is_large: bool, gpu: Gpu) -> list[Plan]:
    """Returns also those that are left out where a kernel is compiled for the sizes."""
    problem = large_problem(shape, number) if is_large else shape.problem()
    gpus = (gpu, dataclasses.replace(gpu, compiles_sizes=False))
    return list({_name(x): x for own in gpus for x in candidates(problem, own)[0]}.values())


def _hopeful(plans: list[Plan], rng: random.Random) -> list[Plan]:
    """Returns each family's best plans and some others. Hopeless ones teach the model nothing."""
    ranked, chosen = sorted(plans, key=lambda plan: plan.cycles()), []
    for family in dict.fromkeys(map(type, ranked)):
        own = [x for x in ranked if type(x) is family and x.cycles() < 1.5 * ranked[0].cycles()]
        others = own[_BEST_PLANS:]
        chosen += own[:_BEST_PLANS] + rng.sample(others, min(len(others), _OTHER_PLANS))
    return chosen


def _xla_microseconds(shapes: list[Shape]) -> list[float]:
    rows = [shape.row() for shape in shapes]
    with ThreadPoolExecutor(16) as pool:
        programs = list(pool.map(lambda x: jax.jit(x.baseline).lower(*x.operands).compile(), rows))
    work = [([x], random_operands(row)) for x, row in zip(programs, rows, strict=True)]
    return list(cold_microseconds(work).ravel().tolist())


def measure(count: int, seed: int, is_large: bool) -> dict[str, Any]:
    gpu, rng = gpu_to_time(), random.Random(seed)
    shapes = list(itertools.islice((large_shapes if is_large else random_shapes)(seed), count))
    work = [_hopeful(_plans(shape, i, is_large, gpu), rng) for i, shape in enumerate(shapes)]
    timer, rows = PlanTimer(gpu, list(itertools.chain(*work))), []
    for first in tqdm(range(0, count, SHAPES_AT_ONCE)):
        part = slice(first, first + SHAPES_AT_ONCE)
        times = iter(timer.microseconds(list(itertools.chain(*work[part]))))
        theirs = [None] * len(work[part]) if is_large else _xla_microseconds(shapes[part])
        for shape, plans, xla in zip(shapes[part], work[part], theirs, strict=True):
            ours = {_name(plan): next(times) for plan in plans}
            rows.append({"shape": shape, "microseconds": ours, "xla_microseconds": xla})
    return {"gpu": dataclasses.asdict(gpu), "large": is_large, "rows": rows}


def _name(plan: Plan) -> str:
    return f"{plan.describe()}, {plan.tile}"


def load(path: Path) -> list[Timed]:
    stored, timings = json.loads(path.read_text(encoding="utf-8")), []
    for number, row in enumerate(stored["rows"]):
        plans = _plans(Shape(*row["shape"]), number, stored["large"], Gpu(**stored["gpu"]))
        gap = cost.LAUNCH_GAP / _CYCLES_PER_MICROSECOND
        times = row["microseconds"]
        timed = [(x, times[_name(x)] + gap * len(x.launches)) for x in plans if _name(x) in times]
        timings += [Timed(timed, row["xla_microseconds"])] * bool(timed)
    return timings


def check(timings: list[Timed]) -> str:
    def speed(plans: list[tuple[Plan, float]]) -> float:
        """XLA's repacking is not timed, so the time and the estimate both get its estimate."""
        times = [time + plan.copy_cycles() / _CYCLES_PER_MICROSECOND for plan, time in plans]
        return min(times) / times[np.argmin([p.cycles() + p.copy_cycles() for p, _ in plans])]

    worst, tenth, median = np.quantile([speed(x.plans) for x in timings], [0, 0.1, 0.5])
    return (
        f"the chosen plan's speed over the best timed plan's, on {len(timings)} shapes: "
        f"median {median:.3f}, tenth percentile {tenth:.3f}, worst {worst:.3f}"
    )


def _plan_errors(plans: list[tuple[Plan, float]]) -> Any:
    """What counts is the order of the plans that are fast, or that the model takes to be fast."""
    times, cycles = np.transpose([(time, plan.cycles()) for plan, time in plans])
    errors, speeds = np.log(cycles / _CYCLES_PER_MICROSECOND / times), times.min() / times
    common = np.average(errors, weights=speeds**2)
    seeming = 1.5 * np.minimum(1, speeds * np.exp(common - errors)) ** 2 * (errors < common)
    return np.maximum(speeds, seeming) * (errors - 0.4 * common)


def _xla_errors(timed: Timed) -> list[float]:
    """An estimate that is too high would have us take a product that we lose, so it counts more."""
    if timed.xla is None:
        return []
    plan = timed.plans[0][0]
    error = np.log(xla_cycles(plan.problem, plan.gpu) / _CYCLES_PER_MICROSECOND / timed.xla)
    return [error * (1.5 if error > 0 else 1)]


def fit(timings: list[Timed], model: str) -> dict[Constant, float]:
    """Returns the fitted constants, which it also leaves in the cost model of this process."""
    owners, depends = _MODELS[model]
    named = {(owner, name): x for owner in owners for name, x in vars(owner).items()}
    constants: dict[Constant, float] = {
        key: x for key, x in named.items() if type(x) is float and key[1] not in _NOT_FITTED
    }
    constants |= {(None, tile): x for tile, x in simt.TILES[1].items() if model == "simt"}
    sets = list(filter(None, ([x for x in timed.plans if depends(x[0])] for timed in timings)))
    first = np.log(list(constants.values()))

    def install(logs: Any) -> dict[Constant, float]:
        values = dict(zip(constants, np.exp(logs).tolist(), strict=True))
        for (owner, name), value in values.items():
            if owner:
                setattr(owner, name, value)
            else:
                simt.TILES[1][name] = value
        return values

    def errors(logs: Any) -> Any:
        """The last part keeps a constant where it is if the timings say nothing about it."""
        install(logs)
        parts = map(_xla_errors, timings) if model == "xla" else map(_plan_errors, sets)
        return np.concatenate([*parts, 0.03 * (logs - first)])

    loss = "cauchy" if model == "xla" else "soft_l1"  # Some of XLA's choices are far off.
    return install(least_squares(errors, first, loss=loss, f_scale=0.1, max_nfev=30).x)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "check", "fit"])
    parser.add_argument("timings", type=Path, nargs="+", help="measure writes the first")
    parser.add_argument("--shapes", type=int, default=320)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--model", choices=_MODELS, default="thin")
    args = parser.parse_args()
    if args.step == "measure":
        measured = measure(args.shapes, args.seed, args.large)
        args.timings[0].write_text(json.dumps(measured), encoding="utf-8")
    sets = list(map(load, args.timings))
    if args.step == "fit":
        for (owner, name), value in fit(list(itertools.chain(*sets)), args.model).items():
            print(f"{f'{owner.__name__}.' if owner else ''}{name} = {value:.3g}")
    for path, timings in zip(args.timings, sets, strict=True):
        print(f"{path}: {check(timings)}")


if __name__ == "__main__":
    main()
