"""`python -m jax_cutlass` checks each kind of kernel, and prints a table."""

import dataclasses
import os
import subprocess
import sys

import pytest

from jax_cutlass._src.check import command
from jax_cutlass._src.check.cases import cases

SMALL = cases(shrink=128)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(command, "_MAX_SETS", 2)
    monkeypatch.setattr(command, "_SAMPLES", 1)
    monkeypatch.setattr(command, "_SAMPLE_SECONDS", 1e-6)
    monkeypatch.setattr(sys, "argv", ["jax_cutlass"])


def table(monkeypatch, capsys, *wanted):
    monkeypatch.setattr(command, "cases", lambda: wanted)
    command.main()
    return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]


@pytest.mark.every_case
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.work.partition(",")[0])
def test_each_case_is_right_on_an_rtx_card(plan_for, monkeypatch, capsys, case):
    plan_for("sm_89")
    ((work, result, _, ours, xla, _),) = table(monkeypatch, capsys, case)
    assert (work, result) == (case.work, "Right")
    assert min(float(ours), float(xla)) > 0


@pytest.mark.parametrize(
    ("case", "spoil"),
    [
        (SMALL[0], lambda result: result.at[3, 5].add(2**-8)),
        (SMALL[4], lambda result: result.at[3, 5].add(1)),
        (SMALL[0], lambda result: 1.02 * result),
        (SMALL[6], lambda result: 1.1 * result),
    ],
    ids=["one float", "one integer", "all of a product", "all of a layer"],
)
def test_a_wrong_result_fails_the_command(monkeypatch, capsys, case, spoil):
    def spoiled(*operands, implementation):
        result = case.function(*operands, implementation=implementation)
        return spoil(result) if implementation == "cuda" else result

    with pytest.raises(SystemExit, match="the check failed"):
        table(monkeypatch, capsys, dataclasses.replace(case, function=spoiled), case)
    assert capsys.readouterr().out.count("**Wrong**") == 1


def test_the_table_goes_on_after_a_kernel_that_does_not_compile(monkeypatch, capsys):
    def broken(*operands, implementation):
        raise RuntimeError("NVRTC could not compile it\nits long log")

    with pytest.raises(SystemExit, match="the check failed"):
        table(monkeypatch, capsys, dataclasses.replace(SMALL[0], function=broken), SMALL[0])
    *_, failed, right = capsys.readouterr().out.splitlines()
    assert "| **Failed**: NVRTC could not compile it |" in failed
    assert "| Right |" in right


def test_work_that_a_gpu_has_no_kernel_for_gives_the_reason(plan_for, monkeypatch, capsys):
    plan_for("sm_75")
    (_, result, default, *_), _ = table(monkeypatch, capsys, SMALL[-1], SMALL[3])
    assert "need sm_80 or later" in result
    assert default == "XLA"
    with pytest.raises(SystemExit, match="nothing was checked"):
        table(monkeypatch, capsys, SMALL[-1])


def test_without_a_gpu_it_says_so():
    words, environment = (
        [sys.executable, "-m", "jax_cutlass"],
        os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    finished = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 1
    assert "nothing to check: JAX finds no NVIDIA GPU" in finished.stderr
