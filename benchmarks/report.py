"""Writes a run's results as JSON, a Markdown table and a chart."""

import dataclasses
import json
from pathlib import Path

from benchmarks.chart import write_chart
from benchmarks.timing import Result

HEADER = (
    "| Row | Work | Ours, µs | XLA, µs | Speed | Floor | TFLOP/s | TB/s | Temporaries, MB (XLA) |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|--:|"
)
_ALTERNATIVES_HEADER = (
    "\n| Row | Best alternative | Ours, µs | Alternative, µs | Speed |\n|---|---|--:|--:|--:|\n"
)


def table_line(result: Result) -> str:
    ours, baseline = result.ours, result.baseline
    mark = "*" if result.clock == "device" else ""
    cells = [
        result.name,
        result.work,
        f"{ours.microseconds:.1f}{mark}",
        f"{baseline.microseconds:.1f}{mark}",
        f"**{result.speed:.2f}**",
        f"{result.floor:.2f}" if result.floor else "",
        f"{ours.teraflops:.1f}",
        f"{ours.terabytes_per_second:.2f}",
        f"{ours.temporary_bytes / 1e6:.0f} ({baseline.temporary_bytes / 1e6:.0f})",
    ]
    return f"| {' | '.join(cells)} |"


def alternatives_table(results: list[Result]) -> str:
    """Each row's fastest alternative, as text to follow the main table. Empty if there is none."""
    lines = []
    for result in results:
        if times := [(other.microseconds, name) for name, other in result.alternatives.items()]:
            (time, name), ours = min(times), result.ours.microseconds
            lines.append(
                f"| {result.name} | {name} | {ours:.1f} | {time:.1f} | **{time / ours:.2f}** |\n"
            )
    return "".join([_ALTERNATIVES_HEADER, *lines]) if lines else ""


def write_report(directory: Path, machine: str, results: list[Result]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    rows = [dataclasses.asdict(result) | {"speed": result.speed} for result in results]
    run = {"machine": machine, "rows": rows}
    (directory / "speed.json").write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    table = "\n".join([HEADER, *map(table_line, results), alternatives_table(results)])
    (directory / "speed.md").write_text(table, encoding="utf-8")
    write_chart(directory / "speed.png", [run])
