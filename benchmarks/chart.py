"""Draws saved results of the benchmark as one chart. It needs no GPU."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

Run = Mapping[str, Any]  # What one JSON file holds.


@dataclass(frozen=True)
class Kind:
    """One line of the chart."""

    names: str  # A pattern for the start of its rows' names. A row has the first kind that fits.
    work: str
    baseline: str = "XLA"
    alternative: str = "the best alternative"  # For a second line, of the rows that have one.


KINDS = (
    Kind("dense", "bfloat16 and TF32", alternative="Pallas, or padding or transposing by hand"),
    Kind("simt|layouts", 'float32 at "highest" precision'),
    Kind("vectors", "float32 vectors"),
    Kind("fused|epilogue", "Fused epilogues"),
    Kind(
        "ragged",
        "Ragged products",
        "lax.ragged_dot, which is weak",
        "JAX's Pallas kernel, the fair baseline",
    ),
    Kind(
        "quantized-(int8(-rows)?$|fp8-block$)", "Two 8-bit operands", "XLA, which dequantises fp8"
    ),
    Kind("quantized", "Quantised weights", "bfloat16 weights", "XLA on the same codes"),
    Kind("science-(min-plus|l1|bottleneck|logaddexp)", "Semirings", "plain JAX"),
    Kind("science", "Other dtypes, and 3xTF32"),
    Kind("invariant", "batch_invariant=True", "XLA without it"),
    Kind("", "Other work"),
)

_LEVEL = 1.05  # Runs differ by about this much, so a smaller gain or loss is neither.
_LOSS, _TIE, _GAIN, _NOTE = "#d55e00", "#8c8c8c", "#0072b2", "#555555"


@dataclass(frozen=True)
class Dot:
    name: str
    speed: float
    default_is_xla: bool

    @property
    def color(self) -> str:
        return _LOSS if self.speed < 1 / _LEVEL else _GAIN if self.speed > _LEVEL else _TIE


@dataclass(frozen=True)
class Line:
    work: str
    baseline: str
    dots: tuple[Dot, ...]  # The slowest comes first.


def kind_of(name: str) -> Kind:
    return next(kind for kind in KINDS if re.match(kind.names, name))


def alternative_speedup(row: Mapping[str, Any]) -> float | None:
    """Returns our speedup over a result's fastest alternative, or None if it has none."""
    times = [other["microseconds"] for other in row.get("alternatives", {}).values()]
    return float(min(times) / row["ours"]["microseconds"]) if times else None


def machines(runs: Sequence[Run]) -> str:
    """Returns the GPUs and JAX versions that the runs were measured on, as one phrase."""
    return " and ".join(dict.fromkeys(run["machine"] for run in runs))


def lines_of(runs: Sequence[Run]) -> list[Line]:
    entries = [entry for run in runs for entry in _entries(run)]
    lines = []
    for kind in KINDS:
        for work, baseline in ((kind.work, kind.baseline), ("Some of these", kind.alternative)):
            dots = [dot for *place, dot in entries if place == [kind, baseline]]
            if dots:
                lines.append(Line(work, baseline, tuple(sorted(dots, key=lambda dot: dot.speed))))
    return lines


def _entries(run: Run) -> Iterator[tuple[Kind, str, Dot]]:
    for row in run["rows"]:
        kind, name = kind_of(row["name"]), row["name"]
        yield kind, kind.baseline, Dot(name, row["speed"], row["default_is_xla"])
        if speed := alternative_speedup(row):
            yield kind, kind.alternative, Dot(name, speed, row["default_is_xla"])


def draw(runs: Sequence[Run]) -> Figure:
    lines = lines_of(runs)
    top, bottom = 0.62, 0.72  # In inches.
    height = top + 0.34 * len(lines) + bottom
    figure = Figure(figsize=(9, height))
    axes = figure.add_axes((0.31, bottom / height, 0.68, 1 - (top + bottom) / height))
    speeds = [1, *(dot.speed for line in lines for dot in line.dots)]
    axes.set_xscale("log")
    axes.set_xticks([0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 10, 30, 100, 300])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    # The margins hold the labels of the extremes.
    axes.set(xlim=(min(speeds) / 2, max(speeds) * 1.7), ylim=(len(lines) - 0.5, -0.5), yticks=[])
    axes.set_xlabel("Speedup: the baseline's time divided by ours", fontsize=9)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=1)
    for place, line in enumerate(lines):
        _draw_line(axes, place, line)

    title = f"jax_cutlass on {machines(runs)}"
    figure.text(0.01, 1 - 0.24 / height, title, fontsize=11, weight="bold")
    _draw_legend(figure, 1 - 0.3 / height)
    note = "A dot is one measurement. Each line's worst and best are labelled."
    figure.text(0.01, 0.08 / height, note, fontsize=8.5, color=_NOTE)
    return figure


def _draw_line(axes: Axes, place: int, line: Line) -> None:
    edge = axes.get_yaxis_transform()
    axes.text(-0.44, place - 0.04, line.work, transform=edge, fontsize=9.5)
    against = f"against {line.baseline}"
    axes.text(-0.44, place + 0.35, against, transform=edge, fontsize=8, color=_NOTE)
    if place % 2 == 0:
        axes.axhspan(place - 0.5, place + 0.5, -0.45, color="#f3f3f3", zorder=0, clip_on=False)
    # Neighbours get different heights, so that none hides another.
    count = len(line.dots)
    spread = min(0.7, 0.04 * count)
    axes.scatter(
        [dot.speed for dot in line.dots],
        [place + spread * ((0.5 + 0.618 * i) % 1 - 0.5) for i in range(count)],
        s=22 if count < 30 else 9,
        facecolors=["white" if dot.default_is_xla else dot.color for dot in line.dots],
        edgecolors=[dot.color for dot in line.dots],
        alpha=0.85,
        zorder=3,
    )
    _label(axes, place, line.dots[0], "left")
    if count > 1:
        _label(axes, place, line.dots[-1], "right")


def _label(axes: Axes, place: int, dot: Dot, side: str) -> None:
    """Writes a dot's speed on that side of it and of parity, and its name if there is room."""
    x = min(dot.speed, 1) if side == "left" else max(dot.speed, 1)
    across = axes.transLimits.transform(axes.transScale.transform((x, 0)))[0]
    words = [f"{dot.speed:.2f}" if dot.speed < 10 else f"{dot.speed:.0f}"]
    words += [dot.name] * int(0.05 < across < 0.75)
    left = side == "left"
    axes.annotate(
        "  ".join(words[::-1] if left else words),
        (x, place),
        (-6 if left else 6, 0),
        textcoords="offset points",
        ha="right" if left else "left",
        va="center",
        fontsize=8,
        color=_NOTE if dot.color == _TIE else dot.color,
    )


def _draw_legend(figure: Figure, top: float) -> None:
    keys = {
        "slower": (_LOSS, _LOSS),
        f"within {_LEVEL - 1:.0%}": (_TIE, _TIE),
        "faster": (_GAIN, _GAIN),
        'only with implementation="cuda": the default falls back to XLA': (_LOSS, "white"),
    }
    marks = [Line2D([], [], ls="", marker="o", mec=edge, mfc=face) for edge, face in keys.values()]
    figure.legend(
        marks,
        list(keys),
        loc="upper left",
        bbox_to_anchor=(0, top),
        ncols=len(keys),
        frameon=False,
        fontsize=9,
        handletextpad=0,
        borderaxespad=0,
    )


def read_run(path: Path) -> Run:
    """Returns the results in a file that the benchmark or its sweep wrote."""
    try:
        run: Run = json.loads(path.read_text(encoding="utf-8"))
        has_results = [row["speed"] for row in run["rows"]] and run["machine"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a result of the benchmark or sweep: {error!r}") from error
    if not has_results:
        raise ValueError(f"{path} has no results")
    return run


def write_chart(path: Path, runs: Sequence[Run]) -> None:
    draw(runs).savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="speed.json")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/speed.png"))
    args = parser.parse_args()
    try:
        runs = [read_run(path) for path in args.results]
        if any("seed" in run for run in runs):
            raise ValueError("python -m benchmarks.distribution draws the sweep's results")
    except ValueError as error:
        parser.error(str(error))
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        write_chart(args.output, runs)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write --output: {error}")


if __name__ == "__main__":
    main()
