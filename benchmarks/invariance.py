"""Measures how much longer decoding shapes take with `batch_invariant=True`."""

import argparse
import dataclasses
import itertools

from benchmarks.plan_timer import PlanTimer, gpu_to_time
from benchmarks.quantized import weight_only
from benchmarks.rows import BFLOAT16, FLOAT32, Row, plain
from benchmarks.shapes import traced_gemm
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.kernels.plan import Plan

_MOST = 1.5
_WIDTHS = (512, 1024, 4096, 14336)
_SIZES = list(itertools.product((1, 16, 64), _WIDTHS, _WIDTHS))
ROWS = {
    "bfloat16": [plain(BFLOAT16, "", sizes) for sizes in _SIZES],
    "int4": [weight_only("", sizes, None, "int4", 128) for sizes in _SIZES],
    "float32": [plain(FLOAT32, "", sizes) for sizes in _SIZES],
}


def plan_for(row: Row, gpu: Gpu, *, batch_invariant: bool) -> Plan:
    gemm = traced_gemm(dataclasses.replace(row, batch_invariant=batch_invariant))
    plan = planner.choose(gemm, gpu)
    if isinstance(plan, str):
        raise SystemExit(f"no kernel takes {row.work}, because {plan}")
    return plan


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.invariance", description=__doc__).parse_args()
    gpu = gpu_to_time()
    plans = {
        kind: [plan_for(row, gpu, batch_invariant=x) for row in rows for x in (False, True)]
        for kind, rows in ROWS.items()
    }
    timer, missed = PlanTimer(gpu, list(itertools.chain(*plans.values()))), []
    print("| Weights | Worst shape | Usual, µs | Invariant, µs | Ratio |\n|---|---|--:|--:|--:|")
    for kind, own in plans.items():
        times = timer.microseconds(own)
        pairs = zip(ROWS[kind], times[::2], times[1::2], strict=True)
        row, usual, invariant = max(pairs, key=lambda pair: pair[2] / pair[1])
        print(f"| {kind} | {row.work} | {usual:.1f} | {invariant:.1f} | {invariant / usual:.2f} |")
        missed += [kind] * (invariant > _MOST * usual)
    if missed:
        raise SystemExit(f"more than {_MOST} times as long: {', '.join(missed)}")


if __name__ == "__main__":
    main()
