"""The benchmark measures what it says it does."""

import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks import timing
from benchmarks.report import write_report
from benchmarks.tables import TABLES, select
from tests.support import kernel_calls


def test_names_select_tables_and_rows():
    assert select(["simt-odd", "layouts"]) == [TABLES["simt"][4], *TABLES["layouts"]]
    assert len(select([])) == sum(map(len, TABLES.values()))
    with pytest.raises(ValueError, match="no table or row is named 'smit'; choose from simt,"):
        select(["smit"])


@pytest.mark.parametrize("row", select([]), ids=lambda row: row.name)
def test_our_side_is_all_ours_and_the_baseline_is_not(row):
    assert kernel_calls(row.ours, *row.operands) >= 1
    assert "jax_cutlass" not in jax.jit(row.baseline).lower(*row.operands).as_text(debug_info=False)


@pytest.mark.parametrize("wrong", [1.01, jnp.nan])
def test_one_wrong_element_stops_a_row(wrong):
    right = jnp.ones((100, 100))
    timing.check(TABLES["simt"][0], right, right)
    with pytest.raises(RuntimeError, match="simt-8192: an element differs"):
        timing.check(TABLES["simt"][0], right.at[99, 3].set(wrong), right)


def test_a_report_is_json_a_table_and_a_chart(tmp_path):
    ours, baseline = timing.Figures(10, 1, 2, 0), timing.Figures(25, 1, 1, 8_000_000)
    write_report(tmp_path, "card", [timing.Result("row", "1x2x3", 0.9, "wall", ours, baseline)])
    assert json.loads((tmp_path / "speed.json").read_text())["rows"][0]["speed"] == 2.5
    assert "| row | 1x2x3 | 10.0 | 25.0 | **2.50** | 0.90 |" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
