"""Times the planner's candidates on random shapes, and checks or refits its cost model.

python -m benchmarks.calibrate measure timings.json    (on the GPU)
python -m benchmarks.calibrate check timings.json
python -m benchmarks.calibrate fit timings.json

Timings of the kind float32 fit the SIMT kernels' constants. Those of the other kinds together fit
the tensor cores'. The kind "large" has larger bfloat16 products, half of them with an epilogue.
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
from jax_cutlass._src.launch.launches import launches
from jax_cutlass._src.lowering.backend import BACKENDS
from jax_cutlass._src.model.card import Card
from jax_cutlass._src.model.plan import HopperPlan, Plan, TinyPlan
from jax_cutlass._src.model.problem import Problem
from jax_cutlass._src.planning.cost import CostModel
from jax_cutlass._src.planning.planner import candidates
from jax_cutlass._src.planning.tensor_cost import TensorCostModel

_CYCLES_PER_MICROSECOND = 1980  # An H100's clock under these kernels.
_PLANS_OF_A_KERNEL = 24
_TYPES = {"float32": "float32", "tf32": "float32", "bfloat16": "bfloat16", "large": "bfloat16"}

Timings = list[tuple[Problem, list[tuple[Plan, float]]]]


def _key(plan: Plan) -> str:
    if isinstance(plan, TinyPlan):
        return f"cell {plan.kernel.cell}, {plan.block_matrices} matrices"
    exchanged = ", exchanged" if isinstance(plan, HopperPlan) and plan.kernel.exchanged else ""
    return f"{dataclasses.astuple(plan.kernel.tile)}, {plan.splits} splits{exchanged}"


def _plans(shape: Shape, number: int, kind: str, card: Card) -> tuple[Problem, list[Plan]]:
    if kind == "large":
        problem = large_problem(shape, number, card)
    else:
        problem = dense_problem(shape, _TYPES[kind], tensor_cores=kind != "float32")
    return problem, candidates(problem, card)


def measure(count: int, seed: int, kind: str) -> dict[str, Any]:
    card = BACKENDS["cuda"].card()
    if isinstance(card, str):
        raise SystemExit(f"nothing to measure: {card}")
    shapes = itertools.islice((large_shapes if kind == "large" else random_shapes)(seed), count)
    work = [(shape, *_plans(shape, i, kind, card)) for i, shape in enumerate(shapes)]
    kernels = {
        launch.kernel
        for _, problem, plans in work
        for plan in plans
        for launch in launches(problem, plan)
    }
    timer, model = PlanTimer(card, kernels, _TYPES[kind]), CostModel()
    rows = []
    for shape, problem, plans in tqdm(work, mininterval=10):
        estimates = {plan: model.cycles(problem, plan, card) for plan in plans}
        least = min(estimates.values())
        calls = max(1, min(6, round(2e5 / least)))
        # Plans that are hopeless teach the model nothing.
        ranked = sorted((p for p in plans if estimates[p] < 3 * least), key=estimates.__getitem__)
        hopeful = [
            plan
            for family in dict.fromkeys(type(plan.kernel) for plan in ranked)
            for plan in [p for p in ranked if isinstance(p.kernel, family)][:_PLANS_OF_A_KERNEL]
        ]
        times = {_key(plan): timer.microseconds(problem, plan, calls) for plan in hopeful}
        rows.append({"shape": shape, "microseconds": times})
    return {"card": dataclasses.asdict(card), "kind": kind, "rows": rows}


def load(path: Path) -> tuple[Card, Timings]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    card, timings = Card(**stored["card"]), []
    for number, row in enumerate(stored["rows"]):
        problem, plans = _plans(row["shape"], number, stored["kind"], card)
        times = row["microseconds"]
        timings.append((problem, [(p, times[_key(p)]) for p in plans if _key(p) in times]))
    return card, timings


def check(model: CostModel, card: Card, timings: Timings) -> str:
    def with_repacking(problem: Problem, plans: list[tuple[Plan, float]]) -> Any:
        """Each plan's time and estimate. XLA's repacking is not timed, so both get its estimate."""
        return [
            (
                time + model.repacking_cycles(problem, plan, card) / _CYCLES_PER_MICROSECOND,
                model.total_cycles(problem, plan, card),
            )
            for plan, time in plans
        ]

    shares = [
        min(time for time, _ in totals) / min(totals, key=lambda total: total[1])[0]
        for totals in itertools.starmap(with_repacking, timings)
    ]
    worst, tenth, median = np.quantile(shares, [0, 0.1, 0.5])
    return (
        f"the chosen plan's speed over the best timed plan's, on {len(shares)} shapes: "
        f"median {median:.3f}, tenth percentile {tenth:.3f}, worst {worst:.3f}"
    )


def _constants(model: CostModel, tensor: bool) -> dict[Any, float]:
    """By their names, or by their tiles."""
    values: dict[Any, Any] = vars(model.tensor) if tensor else vars(model) | dict(model.tile_rates)
    return {name: value for name, value in values.items() if isinstance(value, float)}


def fit(card: Card, timings: Timings) -> CostModel:
    """Constants of the kernels that were not timed stay as they are."""
    start, tensor = CostModel(), timings[0][0].tensor_cores
    constants = _constants(start, tensor)
    names = [name for name in constants if isinstance(name, str)]

    def model_of(logs: Any) -> CostModel:
        values = dict(zip(constants, np.exp(logs).tolist(), strict=True))
        named = {name: values.pop(name) for name in names}
        if tensor:
            return CostModel(tensor=TensorCostModel(**named))
        return dataclasses.replace(start, **named, tile_rates=values)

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

    first = np.log(list(constants.values()))
    bounds = (first - 4, first + 4)
    return model_of(
        least_squares(errors, first, bounds=bounds, loss="soft_l1", f_scale=0.1, max_nfev=15).x
    )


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
    cards, sets = zip(*map(load, args.timings), strict=True)
    model = CostModel()
    if args.step == "fit":
        model = fit(cards[0], list(itertools.chain(*sets)))
        for name, value in _constants(model, sets[0][0][0].tensor_cores).items():
            print(f"{name} = {value:.3g}")
    for path, timings in zip(args.timings, sets, strict=True):
        print(f"{path}: {check(model, cards[0], timings)}")


if __name__ == "__main__":
    main()
