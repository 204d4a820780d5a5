"""The chart and the tables in the docs show every result, and the chart names each baseline."""

import json
import sys

import pytest

from benchmarks import chart, distribution, tables
from benchmarks.tables import select
from tests.pages import table


def row(name, speed, default_is_xla=False, **alternatives):
    return {
        "name": name,
        "work": f"{name}, B transposed",
        "speed": speed,
        "default_is_xla": default_is_xla,
        "ours": {"microseconds": 10, "teraflops": 3},
        "alternatives": {key: {"microseconds": time} for key, time in alternatives.items()},
    }


ROWS = [row("ragged-8", 90, slow=20, fast=8), row("ragged-9", 2), row("vectors-dot", 0.1, True)]
NAMED = {"machine": "H100", "rows": ROWS}
SHAPES = [
    row("1x2x3", 8) | {"baseline_microseconds": 80},
    row("4x5x6", 0.5, True) | {"baseline_microseconds": 5},
]
SWEEP = {"machine": "H100", "seed": 0, "rows": SHAPES}


def test_every_row_of_the_benchmark_has_a_kind_that_names_its_baseline():
    for one in select([]):
        kind = chart.kind_of(one.name)
        assert kind is not chart.KINDS[-1]
        assert not one.alternatives or kind.alternative != chart.Kind.alternative
        assert not one.reference or kind.baseline != "XLA"
        is_against_bfloat16 = one.reference is not None and one.reference.name == "bfloat16"
        assert ("bfloat16" in kind.baseline) == is_against_bfloat16


def test_a_row_knows_whether_the_default_is_xla():
    rows = select(["vectors-dot", "vectors-row", "ragged-8", "quantized-int4-1"])
    assert [one.default_is_xla() for one in rows] == [True, False, False, False]


def test_every_result_is_a_dot_and_so_is_its_fastest_alternative():
    figure = chart.draw([NAMED])
    (axes,) = figure.axes
    speeds = [list(dots.get_offsets()[:, 0]) for dots in axes.collections]
    assert speeds == [[0.1], [2, 90], [0.8]]
    vectors, ragged, pallas = (dots.get_facecolors()[0, :3] for dots in axes.collections)
    assert list(pallas) != list(ragged)
    assert list(vectors) == [1, 1, 1]
    assert "vectors-dot  0.10" in [text.get_text() for text in axes.texts]


def test_every_random_shape_is_a_dot_in_both_halves_of_its_picture(monkeypatch, tmp_path):
    dots = [
        [x.get_offsets().tolist() for x in axes.collections]
        for axes in distribution.draw(SWEEP).axes
    ]
    assert dots == [[[[75, 8]], [[25, 0.5]]], [[[80, 8]], [[5, 0.5]]]]
    (saved := tmp_path / "sweep.json").write_text(json.dumps(SWEEP))
    monkeypatch.setattr(sys, "argv", ["distribution", str(saved), f"--output={tmp_path / 'x.png'}"])
    distribution.main()
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def redraw(monkeypatch, directory, *contents):
    paths = [directory / f"{number}.json" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(json.dumps(content))
    output = directory / "new" / "chart.png"
    monkeypatch.setattr(sys, "argv", ["chart", *map(str, paths), f"--output={output}"])
    chart.main()
    return output


def test_saved_results_are_redrawn(monkeypatch, tmp_path):
    assert redraw(monkeypatch, tmp_path, NAMED).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", [[], {"machine": "H100", "rows": []}, {"rows": ROWS}])
def test_a_file_without_results_is_named(monkeypatch, tmp_path, capsys, content):
    with pytest.raises(SystemExit):
        redraw(monkeypatch, tmp_path, NAMED, content)
    assert "1.json" in capsys.readouterr().err


PAGE = """Measured on: {}

| Benchmark | Remark | Time, µs | Speedup |
|---|---|--:|--:|
| ragged-8 | Kept | {} | {} |

| Benchmark | Geometric mean | Worst |
|---|--:|--:|
| sweep | {} | {} |

| Model | Speedup |
|---|--:|
| ragged-8 | 7 |
"""


def publish(monkeypatch, directory, *runs):
    page, paths = directory / "page.md", [directory / f"{i}.json" for i in range(len(runs))]
    page.write_text(PAGE.format(*"?????"), encoding="utf-8")
    for path, run in zip(paths, runs, strict=True):
        path.write_text(json.dumps(run))
    monkeypatch.setattr(tables, "PAGES", [page])
    monkeypatch.setattr(sys, "argv", ["tables", *map(str, paths)])
    tables.main()
    return page.read_text(encoding="utf-8")


def test_results_replace_the_figures_of_a_page_and_nothing_else(monkeypatch, tmp_path):
    expected = PAGE.format("H100", "10.0", "90.00 (0.80)", "2.00", "0.50")
    assert publish(monkeypatch, tmp_path, NAMED, SWEEP) == expected


def test_an_incomplete_run_changes_no_page(monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit):
        publish(monkeypatch, tmp_path, NAMED)
    assert "result for sweep" in capsys.readouterr().err
    assert (tmp_path / "page.md").read_text(encoding="utf-8") == PAGE.format(*"?????")


def test_the_docs_list_every_benchmark_once_and_the_readme_agrees():
    listed = [row for _, *rows in table("performance", "Benchmark") for row in rows]
    names = [one.name for one in select([])] + ["sweep"]
    assert sorted(row[0] for row in listed) == sorted(names)
    ((_, *headlines),) = table("README", "Workload")
    assert {(name, speedup) for _, name, speedup in headlines} <= {(r[0], r[-1]) for r in listed}
