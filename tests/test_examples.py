"""The examples run as programs, and agree with plain JAX."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ON_GPU, gpu

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS, WIDTH = ("32,256", 512) if ON_GPU else ("8,64", 64)  # The transformer has these by default.


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    # They import the installed package, as a user's program would.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)


def output(name, *arguments, tolerance=1e-3):
    finished = run(name, *arguments)
    assert finished.returncode == 0, finished.stderr
    on_gpu = "kernel jc_" if gpu().has_wgmma else "kernel jc_|have not been timed"
    assert re.search(on_gpu if ON_GPU else "XLA, because the platform is cpu", finished.stdout)
    assert float(re.search(r"by at most (\S+)\.$", finished.stdout, re.MULTILINE)[1]) < tolerance
    return finished.stdout


@pytest.mark.parametrize("name", ["flax_layer", "batched_products", "shortest_paths"])
def test_short_examples(name):
    output(name)


def test_kernel_ridge_regression_learns():
    error, spread = re.search(r"error is (\S+), of (\S+)\.\n", output("kernel_ridge")).groups()
    assert float(error) < float(spread) / 4


@pytest.mark.skipif(os.environ.get("PRETRAINED") != "1", reason="needs PRETRAINED=1")
def test_the_search_finds_a_paragraph_by_its_meaning(tmp_path):
    (tmp_path / "text").write_text(
        "Bake the loaf for forty minutes, until its crust is brown and it sounds hollow.\n\n"
        "The telescope showed four moons that went around the planet night after night."
    )
    finished = run("search", "--text", tmp_path / "text", "astronomy", "cooking")
    assert re.search(
        r"astronomy\n  \S+  The telescope.*cooking\n  \S+  Bake", finished.stdout, re.DOTALL
    )


def test_the_search_refuses_a_text_without_paragraphs(tmp_path):
    (tmp_path / "text").write_text("Too short.")
    finished = run("search", "--text", tmp_path / "text")
    assert finished.returncode == 2
    assert "has no paragraph" in finished.stderr


def test_the_mixture_of_experts_learns():
    text = output("mixture_of_experts", "--size=tiny", tolerance=2e-2)
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +(\d\.\d+) ", text, re.MULTILINE)]
    assert losses[-1] < losses[0] / 2
    assert "backward ragged" in text
    assert "Our kernels run" in text
    assert "peak MB" in text


@pytest.mark.parametrize(
    ("options", "tolerance", "product"),
    [
        (
            ["--dtype=float32", "--mesh", *(["1", "1"] if ON_GPU else ["2", "2"])],
            1e-3,
            f"f32[{ROWS},{WIDTH}] x f32[{WIDTH},256]",
        ),
        (["--vocabulary=301"], 3e-2, f"bf16[{ROWS},{WIDTH}] x bf16[{WIDTH},301]"),
    ],
    ids=["float32", "bfloat16"],
)
def test_the_transformer_learns_any_bytes(tmp_path, options, tolerance, product):
    (tmp_path / "text").write_bytes(bytes(range(250, 256)) * 100)
    options = ["--steps=30", "--text", tmp_path / "text", *options]
    text = output("train_transformer", *options, tolerance=tolerance)
    assert product in text
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +(\d\.\d+) ", text, re.MULTILINE)]
    assert losses[-1] < losses[0] / 2
    assert ("JAX finds no GPU" in text) != ON_GPU


@pytest.mark.parametrize(("name", "report"), [("short", "has 3 bytes"), ("missing", "cannot read")])
def test_the_transformer_refuses_a_text_that_it_cannot_use(tmp_path, name, report):
    (tmp_path / "short").write_text("abc")
    finished = run("train_transformer", "--text", tmp_path / name)
    assert finished.returncode == 2
    assert report in finished.stderr


@pytest.mark.parametrize(
    ("options", "report"),
    [("--vocabulary=255", "must be at least 256"), ("--mesh 3 1", "must divide the batch")],
)
def test_the_transformer_refuses_sizes_that_cannot_work(options, report):
    finished = run("train_transformer", *options.split())
    assert finished.returncode == 2
    assert report in finished.stderr
