"""Sums up the speedups that the sweep saved, and draws them as one picture. It needs no GPU."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.chart import Run, read_run

_SERIES = {False: ("Our kernels", "#0072b2"), True: ("Left to XLA", "#8c8c8c")}
_LEVEL = 0.97  # A shape at this speed ties with XLA.
FLOORS = {
    "Geometric mean": 1.2,
    "Worst": 0.9,
    f"Share at {_LEVEL} or more": 0.95,
    "Share on our kernels": 0.8,
}


def figures(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the figures that have floors."""
    speeds = np.array([row["speed"] for row in rows])
    taken = np.mean([not row["default_is_xla"] for row in rows])
    values = np.exp(np.log(speeds).mean()), speeds.min(), np.mean(speeds >= _LEVEL), taken
    return dict(zip(FLOORS, map(float, values), strict=True))


def draw(run: Run) -> Figure:
    """Returns the shapes in the order of their speedups, and beside that by XLA's time."""
    rows = sorted(run["rows"], key=lambda row: row["speed"])
    speeds, times = (np.array([row[x] for row in rows]) for x in ("speed", "baseline_microseconds"))
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    ordered, by_time = figure.subplots(1, 2, sharey=True)
    shares = 100 * (np.arange(len(rows)) + 0.5) / len(rows)
    for axes, places in ((ordered, shares), (by_time, times)):
        for is_xla, (label, color) in _SERIES.items():
            own = np.array([row["default_is_xla"] == is_xla for row in rows])
            axes.scatter(places[own], speeds[own], s=8, color=color, label=label, zorder=3)
        axes.axhline(1, color="black", linewidth=1)
        axes.grid(color="#dddddd", linewidth=0.6)
        axes.spines[:].set_visible(False)
    ordered.set(xlabel="Shapes from slowest to fastest, %", ylabel="XLA's time divided by ours")
    by_time.set(xlabel="XLA's time, µs", xscale="log", yscale="log")
    ticks = (0.5, 0.8, 1, 1.5, 2, 3, 5, 10, 20, 50, 100)
    ordered.set_yticks([x for x in ticks if speeds[0] / 1.3 < x < speeds[-1] * 1.3])
    ordered.yaxis.set_major_formatter("{x:g}")
    for axes in (ordered, by_time):
        axes.minorticks_off()
        axes.tick_params(length=0)
    ordered.legend(loc="upper left", frameon=False)
    mean = figures(rows)["Geometric mean"]
    figure.suptitle(f"{len(rows)} random products on {run['machine']}: geometric mean {mean:.2f}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.distribution", description=__doc__)
    parser.add_argument("results", type=Path, help="sweep.json")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/random-shapes.png"))
    args = parser.parse_args()
    try:
        if "seed" not in (run := read_run(args.results)):
            raise ValueError(f"{args.results} is not a result of the sweep")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        draw(run).savefig(args.output, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
