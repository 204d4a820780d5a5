"""The command that the benchmarks of whole programs and of expert layers share."""

import argparse
import json
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jax.stages import Compiled

from benchmarks.timing import describe_machine

Contender = TypeVar("Contender")


def run(
    parser: argparse.ArgumentParser,
    *,
    kind: str,
    names: Collection[str],
    output: Path,
    header: str,
    contenders: Callable[[str], Sequence[Contender]],
    compile_contender: Callable[[str, Contender], Compiled],
    measure: Callable[[str, Sequence[Compiled], argparse.Namespace], dict[str, Any]],
    table_line: Callable[[dict[str, Any]], str],
) -> list[dict[str, Any]]:
    """Measures the rows that the command line names, and prints, saves and returns their figures.

    `kind` is what an error calls a row, and `output` is the default file.
    """
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(names)}")
    parser.add_argument("--output", type=Path, default=output)
    parser.add_argument("--profile", action="store_true", help="also save each kernel's time")
    args = parser.parse_args()
    if unknown := set(args.names).difference(names):
        parser.error(f"no {kind} is named {min(unknown)!r}")
    try:
        machine = describe_machine()
    except ValueError as error:
        parser.error(str(error))

    with ThreadPoolExecutor() as pool:  # All compiling ends before any timing starts.
        jobs = {
            name: [pool.submit(compile_contender, name, fn) for fn in contenders(name)]
            for name in args.names or names
        }
    print(machine, header, sep="\n")
    rows = []
    for name, own in jobs.items():
        rows.append(measure(name, [job.result() for job in own], args))
        print(table_line(rows[-1]), flush=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps({"machine": machine, "rows": rows}), encoding="utf-8")
    return rows
