"""The benchmark measures what it says it does."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks import invariance, timing
from benchmarks.alternatives import PADDED, TRANSPOSED
from benchmarks.report import write_report
from benchmarks.rows import FLOAT32, Alternative, plain
from benchmarks.tables import TABLES, select
from jax_cutlass._src.ir.gpu import GPUS
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.binary import Binary
from tests.support import ON_GPU, kernel_calls


def test_names_select_tables_and_rows():
    assert select(["simt-odd", "layouts"]) == [TABLES["simt"][4], *TABLES["layouts"]]
    assert len(select([])) == sum(map(len, TABLES.values()))
    with pytest.raises(ValueError, match="no table or row is named 'smit'; choose from simt,"):
        select(["smit"])


@pytest.mark.parametrize("row", select([]), ids=lambda row: row.name)
def test_our_side_is_all_ours_and_the_baseline_is_not(monkeypatch, row):
    if not ON_GPU:  # Nothing runs, and test_compilation.py compiles real kernels.
        blank = dataclasses.replace(BACKENDS["cpu"], compile=lambda *_: Binary.from_cubin(b"blank"))
        monkeypatch.setitem(BACKENDS, "cpu", blank)
    with timing.with_its_types(row):
        ours, theirs = (jax.eval_shape(side.store, *row.operands) for side in row.contenders)
        assert kernel_calls(row.ours, *ours) >= 1
        baseline = jax.jit(row.contenders[1].function).trace(*theirs)
        text = baseline.lower(lowering_platforms=("cuda",)).as_text(debug_info=False)
    assert "jax_cutlass" not in text


@pytest.mark.parametrize("wrong", [1.01, jnp.nan])
def test_one_wrong_element_stops_a_row(wrong):
    right = jnp.ones((100, 100))
    timing.check(TABLES["simt"][0], right, right)
    with pytest.raises(RuntimeError, match="simt-8192: an element differs"):
        timing.check(TABLES["simt"][0], right.at[99, 3].set(wrong), right)


def test_a_report_is_json_a_table_and_a_chart(tmp_path):
    ours, baseline = timing.Figures(10, 1, 2, 0), timing.Figures(25, 1, 1, 8_000_000)
    write_report(tmp_path, "gpu", [timing.Result("row", "1x2x3", 0.9, "wall", ours, baseline)])
    assert json.loads((tmp_path / "speed.json").read_text())["rows"][0]["speed"] == 2.5
    assert "| row | 1x2x3 | 10.0 | 25.0 | **2.50** | 0.90 |" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert "alternative" not in (tmp_path / "speed.md").read_text()


def test_a_report_shows_the_fastest_alternative(tmp_path):
    ours, slow, fast = (timing.Figures(time, 1, 1, 0) for time in (10, 25, 8))
    result = timing.Result("row", "", None, "wall", ours, slow, {"slow": slow, "fast": fast})
    write_report(tmp_path, "gpu", [result])
    (row,) = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert row["alternatives"]["slow"]["microseconds"] == 25
    _, second = (tmp_path / "speed.md").read_text().split("\n\n")
    assert second.splitlines()[2:] == ["| row | fast | 10.0 | 8.0 | **0.80** |"]


def test_alternatives_are_timed_unless_they_fail_or_are_wrong(monkeypatch, capsys):
    wrong, broken = Alternative("wrong", lambda a, b: -a @ b), Alternative("broken", jnp.add)
    row = plain(FLOAT32, "row", (9, 13, 70), alternatives=(broken, wrong, *PADDED, *TRANSPOSED))
    monkeypatch.setattr(timing, "WORKING_BYTES", 1)
    with jax.default_matmul_precision("highest"):
        pair, alternatives = timing.compile_row(row), timing.compile_alternatives(row)
    seconds = dict(zip([*pair, *alternatives.values()], range(1, 7), strict=True))
    monkeypatch.setattr(timing, "_wall_seconds", lambda program, sets, calls: seconds[program])
    result = timing.measure(row, pair, alternatives)
    assert result.speed == 2
    assert {name: figures.microseconds for name, figures in result.alternatives.items()} == {
        "padded by hand to multiples of 8": 4e6,
        "padded by hand to multiples of 64": 5e6,
        "weight stored transposed": 6e6,
    }
    notes = capsys.readouterr().err
    assert "left out 'broken'" in notes
    assert "left out 'wrong'" in notes


@pytest.mark.parametrize("row", select(["dense-scan", "fused-scan-step"]), ids=lambda row: row.name)
def test_a_scan_keeps_its_values_near_one(row):
    # Two layers and eight rows are enough to show growth.
    shapes = tuple((8 if shape[0] > 8 else 2, *shape[1:]) for shape in row.shapes)
    operands = timing.random_set(dataclasses.replace(row, shapes=shapes), 0)
    result = jax.tree.leaves(jax.jit(row.baseline)(*operands))[0]
    assert 0.7 < result.astype(jnp.float32).std() < 1.5


@pytest.mark.parametrize("kind", invariance.ROWS)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_cost_of_invariance_compares_plans_with_and_without_it(kind, batch_invariant):
    plan = invariance.plan_for(invariance.ROWS[kind][-1], GPUS[90], batch_invariant=batch_invariant)
    assert plan.problem.gemm.batch_invariant == batch_invariant
    assert bool(plan.problem.gemm.quantization) == (kind == "int4")
