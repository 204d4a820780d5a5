"""Times the planner's candidates on random shapes, and checks or refits its cost model.

python -m benchmarks.calibrate measure timings.json    (on the GPU)
python -m benchmarks.calibrate check timings.json
python -m benchmarks.calibrate fit timings.json

Timings of the kind float32 fit the SIMT kernels' constants. Those of the other kinds together fit
the tensor cores'. The kind "large" has larger bfloat16 products, half of them with an epilogue.
Check a fit on shapes from another seed.
"""

import argparse
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from benchmarks.plan_timer import PlanTimer
from benchmarks.shapes import Shape, dense_problem, large_problem, large_shapes, random_shapes
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import cost
from jax_cutlass._src.kernels.families import mma, simt, tiny
from jax_cutlass._src.kernels.pipelined import PipelineCosts
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.planner import candidates
from jax_cutlass._src.kernels.warp_specialized import HopperCosts
from jax_cutlass._src.runtime.backend import BACKENDS

_CYCLES_PER_MICROSECOND = 1980  # An H100 keeps this clock under these kernels.
_PLANS_OF_A_FAMILY = 24
_TYPES = {"float32": "float32", "tf32": "float32", "bfloat16": "bfloat16", "large": "bfloat16"}
# These come from sustained runs and from results far beyond L2, which short timings do not show.
_NOT_FITTED = ("burst", "exposed_function", "lone_fragment", "tall_store", "split_store")

Timings = list[list[tuple[Plan, float]]]  # Each shape has its timed plans.
Constant = tuple[Any, Any]  # It is a class of costs and a name, or a table of speeds and a tile.


def _plans(shape: Shape, number: int, kind: str, gpu: Gpu) -> list[Plan]:
    if kind == "large":
        return candidates(large_problem(shape, number), gpu)[0]
    return candidates(dense_problem(shape, _TYPES[kind], kind != "float32"), gpu)[0]


def measure(count: int, seed: int, kind: str) -> dict[str, Any]:
    gpu = BACKENDS["cuda"].gpu()
    if isinstance(gpu, str):
        raise SystemExit(f"nothing to measure: {gpu}")
    shapes = itertools.islice((large_shapes if kind == "large" else random_shapes)(seed), count)
    work = [(shape, _plans(shape, i, kind, gpu)) for i, shape in enumerate(shapes)]
    sources = {x.source for _, plans in work for plan in plans for x in plan.launches}
    timer, rows = PlanTimer(gpu, sources, _TYPES[kind]), []
    for shape, plans in tqdm(work, mininterval=10):
        ranked = sorted(plans, key=lambda plan: plan.cycles())
        least = ranked[0].cycles()
        calls = max(1, min(6, round(2e5 / least)))
        # Plans that are hopeless teach the model nothing.
        ranked = [plan for plan in ranked if plan.cycles() < 3 * least]
        hopeful: list[Any] = [
            plan
            for family in dict.fromkeys(map(type, ranked))
            for plan in [p for p in ranked if type(p) is family][:_PLANS_OF_A_FAMILY]
        ]
        times = {plan.describe(): timer.microseconds(plan, calls) for plan in hopeful}
        rows.append({"shape": shape, "microseconds": times})
    return {"gpu": dataclasses.asdict(gpu), "kind": kind, "rows": rows}


def load(path: Path) -> Timings:
    stored, timings = json.loads(path.read_text(encoding="utf-8")), []
    for number, row in enumerate(stored["rows"]):
        plans = _plans(tuple(row["shape"]), number, stored["kind"], Gpu(**stored["gpu"]))
        times = row["microseconds"]
        timings.append([(p, times[p.describe()]) for p in plans if p.describe() in times])
    return timings


def check(timings: Timings) -> str:
    def speed(plans: list[tuple[Plan, float]]) -> float:
        """XLA's repacking is not timed, so the time and the estimate both get its estimate."""
        times = [time + plan.copy_cycles() / _CYCLES_PER_MICROSECOND for plan, time in plans]
        return min(times) / times[np.argmin([p.cycles() + p.copy_cycles() for p, _ in plans])]

    worst, tenth, median = np.quantile(list(map(speed, timings)), [0, 0.1, 0.5])
    return (
        f"the chosen plan's speed over the best timed plan's, on {len(timings)} shapes: "
        f"median {median:.3f}, tenth percentile {tenth:.3f}, worst {worst:.3f}"
    )


def _constants(tensor_cores: bool) -> dict[Constant, float]:
    owners: list[type] = [cost.CudaCoreCosts, PipelineCosts, tiny.TinyCosts]
    owners = [cost.TensorCoreCosts, HopperCosts, mma.MmaCosts] if tensor_cores else owners
    named = {(owner, name): x for owner in owners for name, x in vars(owner).items()}
    speeds = {} if tensor_cores else {(None, tile): x for tile, x in simt.TILES[1].items()}
    return {
        key: x for key, x in named.items() if type(x) is float and key[1] not in _NOT_FITTED
    } | speeds


def fit(timings: Timings) -> dict[Constant, float]:
    """Returns the fitted constants, which it also leaves in the cost model of this process."""
    constants = _constants(timings[0][0][0].problem.tensor_cores)

    def install(logs: Any) -> dict[Constant, float]:
        values = dict(zip(constants, np.exp(logs).tolist(), strict=True))
        for (owner, name), value in values.items():
            if owner:
                setattr(owner, name, value)
            else:
                simt.TILES[1][name] = value
        return values

    def errors(logs: Any) -> Any:
        """What counts is the order of a shape's plans, and most of all of its fast ones."""
        install(logs)
        parts = []
        for plans in timings:
            times, cycles = np.transpose([(time, plan.cycles()) for plan, time in plans])
            error = np.log(cycles / _CYCLES_PER_MICROSECOND / times)
            weights = (times.min() / times) ** 2
            parts.append(weights * (error - 0.7 * np.average(error, weights=weights)))
        return np.concatenate(parts)

    first = np.log(list(constants.values()))
    options = {"bounds": (first - 4, first + 4), "loss": "soft_l1", "f_scale": 0.1, "max_nfev": 15}
    return install(least_squares(errors, first, **options).x)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "check", "fit"])
    parser.add_argument("timings", type=Path, nargs="+", help="measure writes the first")
    parser.add_argument("--shapes", type=int, default=320)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=_TYPES, default="float32")
    args = parser.parse_args()
    if args.step == "measure":
        measured = measure(args.shapes, args.seed, args.kind)
        args.timings[0].write_text(json.dumps(measured), encoding="utf-8")
    sets = list(map(load, args.timings))
    if args.step == "fit":
        for (owner, name), value in fit(list(itertools.chain(*sets))).items():
            print(f"{f'{owner.__name__}.' if owner else ''}{name} = {value:.3g}")
    for path, timings in zip(args.timings, sets, strict=True):
        print(f"{path}: {check(timings)}")


if __name__ == "__main__":
    main()
