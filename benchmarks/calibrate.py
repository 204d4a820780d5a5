"""Times the planner's candidates on random shapes, and checks or refits its cost model.

python -m benchmarks.calibrate measure timings.json    (on the GPU)
python -m benchmarks.calibrate check timings.json
python -m benchmarks.calibrate fit timings.json

Timings in float32 are of the SIMT kernels, and those in bfloat16 of the Hopper kernel.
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
from benchmarks.shapes import Shape, dense_problem, random_shapes
from jax_cutlass._src.launch.launches import launches
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.plan import Plan, TinyPlan
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.planning.cost import CostModel
from jax_cutlass._src.planning.planner import candidates

_CYCLES_PER_MICROSECOND = 1980  # An H100's clock under these kernels.

Timings = list[tuple[Problem, list[tuple[Plan, float]]]]


def _key(plan: Plan) -> str:
    if isinstance(plan, TinyPlan):
        return f"cell {plan.kernel.cell}, {plan.block_matrices} matrices"
    return f"{dataclasses.astuple(plan.kernel.tile)}, {plan.splits} splits"


def _plans(shape: Shape, dtype: str, card: Card) -> tuple[Problem, list[Plan]]:
    problem = dense_problem(shape, dtype, tensor_cores=dtype != "float32")
    return problem, candidates(problem, card)


def measure(count: int, seed: int, dtype: str) -> dict[str, Any]:
    card = BACKENDS["cuda"].card()
    if isinstance(card, str):
        raise SystemExit(f"nothing to measure: {card}")
    work = [(s, *_plans(s, dtype, card)) for s in itertools.islice(random_shapes(seed), count)]
    kernels = {
        launch.kernel
        for _, problem, plans in work
        for plan in plans
        for launch in launches(problem, plan)
    }
    timer, model = PlanTimer(card, kernels, dtype), CostModel()
    rows = []
    for shape, problem, plans in tqdm(work, mininterval=10):
        estimates = {plan: model.cycles(problem, plan, card) for plan in plans}
        least = min(estimates.values())
        calls = max(1, min(6, round(2e5 / least)))
        # Plans that are hopeless teach the model nothing.
        hopeful = sorted(
            (p for p in estimates if estimates[p] < 3 * least), key=estimates.__getitem__
        )[:48]
        times = {_key(plan): timer.microseconds(problem, plan, calls) for plan in hopeful}
        rows.append({"shape": shape, "microseconds": times})
    return {"card": dataclasses.asdict(card), "dtype": dtype, "rows": rows}


def load(path: Path) -> tuple[Card, Timings]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    card, timings = Card(**stored["card"]), []
    for row in stored["rows"]:
        (problem, plans), times = _plans(row["shape"], stored["dtype"], card), row["microseconds"]
        timings.append((problem, [(p, times[_key(p)]) for p in plans if _key(p) in times]))
    return card, timings


def check(model: CostModel, card: Card, timings: Timings) -> str:
    shares = [
        min(time for _, time in plans)
        / min(plans, key=lambda p: model.cycles(problem, p[0], card))[1]
        for problem, plans in timings
    ]
    worst, tenth, median = np.quantile(shares, [0, 0.1, 0.5])
    return (
        f"the chosen plan's speed over the best timed plan's, on {len(shares)} shapes: "
        f"median {median:.3f}, tenth percentile {tenth:.3f}, worst {worst:.3f}"
    )


def fit(card: Card, timings: Timings) -> CostModel:
    """Constants of the kernels that were not timed stay as they are."""
    start, hopper = CostModel(), timings[0][0].tensor_cores
    names = [n for n in vars(start) if n != "tile_rates" and n.startswith("hopper_") == hopper]
    tiles = {} if hopper else start.tile_rates

    def model_of(logs: Any) -> CostModel:
        values = np.exp(logs).tolist()
        rates = {**start.tile_rates, **dict(zip(tiles, values[len(names) :], strict=True))}
        return CostModel(**dict(zip(names, values, strict=False)), tile_rates=rates)

    def errors(logs: Any) -> Any:
        """What counts is the order of a shape's plans, and most of all of its fast ones."""
        model, parts = model_of(logs), []
        for problem, plans in timings:
            times = np.array([time for _, time in plans])
            cycles = np.array([model.cycles(problem, plan, card) for plan, _ in plans])
            error, weights = (
                np.log(cycles / _CYCLES_PER_MICROSECOND / times),
                (times.min() / times) ** 2,
            )
            parts.append(weights * (error - 0.7 * np.average(error, weights=weights)))
        return np.concatenate(parts)

    first = np.log([*(getattr(start, name) for name in names), *tiles.values()])
    bounds = (first - 4, first + 4)
    return model_of(
        least_squares(errors, first, bounds=bounds, loss="soft_l1", f_scale=0.03, max_nfev=15).x
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "check", "fit"])
    parser.add_argument("timings", type=Path)
    parser.add_argument("--shapes", type=int, default=320)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if args.step == "measure":
        measured = measure(args.shapes, args.seed, args.dtype)
        args.timings.write_text(json.dumps(measured), encoding="utf-8")
    card, timings = load(args.timings)
    model = CostModel()
    if args.step == "fit":
        model = fit(card, timings)
        values = vars(model) | {str(tile): rate for tile, rate in model.tile_rates.items()}
        print(
            "\n".join(
                f"{name} = {value:.3g}" for name, value in values.items() if name != "tile_rates"
            )
        )
    print(check(model, card, timings))


if __name__ == "__main__":
    main()
