"""The benchmark's whole programs give the same results under `accelerate`."""

import jax
import numpy as np
import optax
import pytest

from benchmarks import whole
from benchmarks.programs import PROGRAMS
from benchmarks.varied import VARIED, mlp
from tests.accelerated import rows
from tests.support import exact

pytestmark = pytest.mark.tensor_cores


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_small_program_agrees_with_itself(monkeypatch, name):
    # At these sizes the cost model sees no gain, and XLA keeps attention's dot algorithm.
    monkeypatch.setattr(
        "jax_cutlass._src.program.choice.gain",
        lambda fusion, *_, **__: 1 + bool(fusion.gemm.epilogue),
    )
    step, init = PROGRAMS[name](small=True)
    accelerated, arguments = whole.jc.accelerate(step), jax.jit(init)()
    assert any(row.fused for row in rows(accelerated, *arguments)) or name == "program-kmeans"
    results = (jax.jit(fn)(*arguments) for fn in (accelerated, step))
    # Adam's first moments are the gradients, where its first step has only their signs.
    moments = ((x[1][1][0].mu, x[2]) if len(arguments) == 3 else x for x in results)
    for ours, theirs in zip(*map(jax.tree.leaves, moments), strict=True):
        tolerance = 0.3 if name == "program-mixture" else 0.06  # A near tie may change an expert.
        assert np.linalg.norm(exact(ours) - exact(theirs)) <= tolerance * np.linalg.norm(
            exact(theirs)
        )


def test_a_wrong_result_stops_the_measurement(monkeypatch):
    step, init = PROGRAMS["program-encoder"](small=True)
    monkeypatch.setitem(whole.PROGRAMS, "small", lambda: (step, init))
    right, wrong = (whole.compile_program("small", fn) for fn in (step, lambda *x: 1.1 * step(*x)))
    assert whole.table_line(whole.measure("small", [right, right], 1e-9)).startswith("| small | ")
    with pytest.raises(RuntimeError, match=r"differs from the baseline's by 0\.1"):
        whole.measure("small", [wrong, right], 1e-9)


def test_one_wrong_gradient_stops_the_measurement(monkeypatch):
    step, init = mlp(8, 16, 2)
    monkeypatch.setitem(whole.PROGRAMS, "small", lambda: (step, init))

    def with_a_wrong_bias(*arguments):
        params, state, loss = step(*arguments)
        optax.tree_utils.tree_get(state, "mu")[0]["b"] *= 1.2
        return params, state, loss

    right, wrong = (whole.compile_program("small", fn) for fn in (step, with_a_wrong_bias))
    with pytest.raises(RuntimeError, match=r"differs from the baseline's by 0\.2"):
        whole.checked_difference("small", wrong, right)


@pytest.mark.parametrize("name", VARIED)
def test_a_varied_program_keeps_its_types(name):
    step, init = VARIED[name]()
    shapes = jax.eval_shape(init)
    traced = jax.jit(whole.jc.accelerate(step)).trace(*shapes)
    assert traced.out_info == jax.eval_shape(step, *shapes)
    assert sum(row.flops for row in rows(whole.jc.accelerate(step), *shapes)) > 0
