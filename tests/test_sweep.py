"""The sweep gives each call its own time, and fails when it should."""

import dataclasses
import itertools
import json
import sys

import jax
import pytest

from benchmarks import sweep
from benchmarks.shapes import KINDS, MAX_BYTES, Shape, random_shapes
from benchmarks.timeline import Span, second_call_seconds

SHAPES = [Shape(24, 16, 40), Shape(8, 24, 16, 3, False, True)]


def test_a_call_is_the_second_half_of_what_runs_between_two_flushes():
    spans = [
        Span(0, 10, "flush"),
        Span(10, 20, "end of flush"),
        *(Span(start, start + 10, "first call") for start in (30, 50, 90)),
        Span(95, 110, "starts early"),
        Span(120, 140, "after a gap"),
        Span(130, 145, "overlaps"),
        Span(150, 200, "flush"),
        Span(200, 250, "first call"),
        Span(260, 267, "alone"),
        Span(270, 370, "flush"),
    ]
    assert second_call_seconds(spans, {"flush", "end of flush"}) == pytest.approx([35e-9, 7e-9])
    with pytest.raises(RuntimeError, match="7 kernels for two equal calls"):
        second_call_seconds(spans, {"flush"})


def test_operands_are_stored_as_the_shape_says_and_differ():
    *others, (a, b) = (sweep.random_operands(x.row()) for x in [*SHAPES, Shape(8, 8, 8)])
    shapes = [[operand.shape for operand in operands] for operands in others]
    assert shapes == [[(24, 40), (40, 16)], [(3, 16, 8), (3, 24, 16)]]
    assert (a != b).any()


def test_random_shapes_have_every_kind_layout_and_alignment():
    shapes = list(itertools.islice(random_shapes(0), 300))
    assert {x[4:] for x in shapes} == set(itertools.product(*[(False, True)] * 2, KINDS))
    assert sum(x.batch > 1 for x in shapes) == 100
    assert max(x.nbytes for x in shapes) <= MAX_BYTES
    sizes = [size for x in shapes for size in x[:3]]
    assert min(sizes) == 1
    assert {size % 2 for size in sizes if size > 100_000} == {0, 1}


@pytest.mark.parametrize(
    ("speeds", "left_to_xla", "missed"),
    [
        ([0.91, *[1.3] * 19], 4, []),
        ([0.89, *[1.3] * 19], 0, ["Worst"]),
        ([0.96, 0.96, *[1.3] * 18], 0, ["Share at 0.97 or more"]),
        ([1.19] * 20, 5, ["Geometric mean", "Share on our kernels"]),
    ],
)
def test_four_figures_have_floors(speeds, left_to_xla, missed):
    plans = ["XLA"] * left_to_xla + ["kernel jc_thin"] * (20 - left_to_xla)
    outcomes = [sweep.Outcome("", 1, x, 0, plan) for x, plan in zip(speeds, plans, strict=True)]
    assert [failure.split('"')[1] for failure in sweep.failures(outcomes)] == missed


def test_the_summary_lists_the_ten_worst_shapes():
    outcomes = [sweep.Outcome(f"shape {i}", 10, i, 0, "plan") for i in range(15, 4, -1)]
    first, _, _, *table = sweep.summary(outcomes).splitlines()
    assert "Worst 0.500, Share at 0.97 or more 0.545" in first
    assert (table[0], len(table)) == ("| shape 5 | 10.0 | 5.0 | 0.50 | plan |", 10)


@pytest.fixture
def script_profiler(monkeypatch):
    """Makes the profiler report calls of the given microseconds."""

    def script(microseconds):
        spans = [Span(0, 1, "flush")]
        for i, length in enumerate(microseconds):
            spans.append(Span(i * 1e6 + 1, i * 1e6 + 2, "first product"))
            spans.append(Span(i * 1e6 + 2, i * 1e6 + 2 + length * 1e3, "product"))
            spans.append(Span((i + 1) * 1e6, (i + 1) * 1e6 + 1, "flush"))
        sessions = iter([spans[:1], spans])
        monkeypatch.setattr(sweep, "record", lambda work, grids: next(sessions))

    monkeypatch.setattr(sweep, "WORKING_BYTES", 1e5)
    monkeypatch.setattr(sweep, "_SAMPLES", 5)
    return script


def test_a_sweep_writes_each_shapes_times_without_their_outliers(
    script_profiler, monkeypatch, tmp_path
):
    script_profiler([900] * 4 + [10, 20, 40, 30] * 4)
    monkeypatch.setattr(sweep, "describe_machine", lambda: "gpu")
    monkeypatch.setattr(sweep, "random_shapes", lambda seed: SHAPES)
    monkeypatch.setattr(sys, "argv", ["sweep", f"--output={tmp_path / 'new' / 'sweep.json'}"])
    with pytest.raises(SystemExit, match='"Worst" is under'):
        sweep.main()
    run = json.loads((tmp_path / "new" / "sweep.json").read_text())
    rows = run["rows"]
    assert [tuple(row["shape"]) for row in rows] == SHAPES
    assert [row["speed"] for row in rows] == pytest.approx([2, 0.75])
    assert rows[1]["ours_microseconds"] == pytest.approx(40)
    assert "kernel jc_" in rows[0]["explanation"]


def test_one_wrong_element_fails_the_sweep(script_profiler):
    script_profiler([10] * 10)
    programs = sweep.compile_programs(SHAPES[0].row())
    wrong = (jax.jit(lambda a, b: (a @ b).at[23, 15].add(9)), programs.contenders[1])
    failure, *_ = sweep.failures(sweep.measure([dataclasses.replace(programs, contenders=wrong)]))
    assert failure.startswith("bfloat16, 24x16x40: an element differs")


def test_a_call_that_the_profiler_lost_stops_the_sweep(script_profiler):
    script_profiler([10] * 9)
    with pytest.raises(RuntimeError, match="shows 9 of 10 calls"):
        sweep.measure([sweep.compile_programs(SHAPES[0].row())])


@pytest.mark.gpu
def test_the_profiler_parts_real_calls():
    (outcome,) = sweep.measure([sweep.compile_programs(SHAPES[0].row())])
    assert min(outcome.ours_microseconds, outcome.baseline_microseconds) > 0
