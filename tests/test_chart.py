"""The chart shows every result, against a baseline that it names."""

import json
import sys

import pytest

from benchmarks import chart
from benchmarks.tables import select


def row(name, speed, default_is_xla=False, **alternatives):
    return {
        "name": name,
        "work": f"{name}, B transposed",
        "speed": speed,
        "default_is_xla": default_is_xla,
        "ours": {"microseconds": 10},
        "alternatives": {key: {"microseconds": time} for key, time in alternatives.items()},
    }


ROWS = [row("ragged-8", 90, slow=20, fast=8), row("ragged-9", 2), row("vectors-dot", 0.1, True)]
NAMED = {"machine": "card", "rows": ROWS}
SWEEP = {"machine": "card", "sweep": "tf32", "rows": [row("1x2x3", 1.01), row("4x5x6", 0.5)]}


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
    figure = chart.draw([NAMED, SWEEP])
    (axes,) = figure.axes
    speeds = [list(dots.get_offsets()[:, 0]) for dots in axes.collections]
    assert speeds == [[0.5, 1.01], [0.1], [2, 90], [0.8]]
    sweep, vectors, ragged, pallas = (dots.get_facecolors()[0, :3] for dots in axes.collections)
    assert list(sweep) == list(pallas) != list(ragged)
    assert list(vectors) == [1, 1, 1]
    assert "4x5x6  0.50" in [text.get_text() for text in axes.texts]


@pytest.mark.parametrize(("runs", "says"), [([NAMED], True), ([NAMED, SWEEP], False)])
def test_a_chart_says_if_it_lacks_the_random_shapes(runs, says):
    assert any("Not shown" in text.get_text() for text in chart.draw(runs).texts) == says


def redraw(monkeypatch, directory, *contents):
    paths = [directory / f"{number}.json" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(json.dumps(content))
    output = directory / "new" / "chart.png"
    monkeypatch.setattr(sys, "argv", ["chart", *map(str, paths), f"--output={output}"])
    chart.main()
    return output


def test_saved_results_are_redrawn(monkeypatch, tmp_path):
    assert redraw(monkeypatch, tmp_path, NAMED, SWEEP).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", [[], {"machine": "card", "rows": []}, {"rows": ROWS}])
def test_a_file_without_results_is_named(monkeypatch, tmp_path, capsys, content):
    with pytest.raises(SystemExit):
        redraw(monkeypatch, tmp_path, NAMED, content)
    assert "1.json" in capsys.readouterr().err
