"""Under `accelerate`, a kernel writes its results over the arrays that it is the last to read."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass._src.runtime.handler import TARGET
from tests.accelerated import forced, rows
from tests.support import assert_same, integers, mma, only_plans, tensor_cores, tiled, tiny

pytestmark = [
    pytest.mark.tensor_cores,
    pytest.mark.usefixtures("highest_precision"),
]


def overwritten(fn, *args):
    """Checks the results, and returns how many arrays the kernels overwrite."""
    lowered = jax.jit(forced(fn)).lower(*args)
    assert_same(lowered.compile()(*args), jax.jit(fn)(*args))
    return lowered.as_text().count("#stablehlo.output_operand_alias<")


def operands(dtype, *shapes):
    return [integers(*shape, dtype=dtype, seed=i, limit=1) for i, shape in enumerate(shapes)]


def residual(x, w, v):
    saved = jnp.abs(x @ w)
    return jnp.sort(saved + jnp.sign(saved @ v.mT) @ v)


@pytest.mark.parametrize(
    ("wanted", "dtype", "batch", "sizes"),
    [
        (tensor_cores(), "bfloat16", (), (150, 72, 16)),
        (tensor_cores(), "bfloat16", (2,), (33, 77, 16)),
        (tensor_cores(split=True), "bfloat16", (), (20, 136, 136)),
        (tiled(), "float32", (), (70, 45, 16)),
        (mma(), "bfloat16", (3,), (24, 24, 16)),
        (tiny(), "float32", (50,), (3, 3, 3)),
    ],
    ids=["hopper", "odd", "split", "simt", "mma", "tiny"],
)
def test_a_sum_overwrites_its_residual(wanted, dtype, batch, sizes):
    m, n, k = sizes
    with only_plans(wanted):
        args = operands(dtype, (*batch, m, k), (*batch, k, n), (*batch, k, n))
        assert overwritten(residual, *args) == 1


def test_a_gates_derivative_overwrites_both_saved_arrays():
    def gradients(x, gate, up, down):
        def loss(gate, up):
            return jnp.sum((jnp.square(x @ gate) * (x @ up)) @ down)

        return jax.grad(loss, (0, 1))(gate, up)

    args = operands("float32", (40, 8), (8, 72), (8, 72), (72, 8))
    assert overwritten(gradients, *args) == 2


KEPT = {
    "an argument": lambda x, w: jnp.sort(x + jnp.sign(x @ w) @ w),
    "a result": lambda x, w: (y := x @ w, jnp.sort(y + jnp.sign(y @ w) @ w)),
    "an operand": lambda x, w: jnp.sort((y := x @ w) + y @ w),
    "read later": lambda x, w: jnp.sort((y := x @ w) + jnp.sign(y @ w) @ w) @ y,
    "read transposed": lambda x, w: jnp.sort((y := x @ w) + y.T + jnp.sign(y @ w) @ w),
    "read beside it": lambda x, w: (jnp.sort((y := x @ w) + jnp.sign(y @ w) @ w), y.sum(0)),
    "of another type": lambda x, w: jnp.sort((y := x @ w) > jnp.sign(y @ w) @ w),
    "for a carry": lambda x, w: lax.fori_loop(
        0, 2, lambda _, x: jnp.sign((y := x @ w) + jnp.sign(y @ w) @ w), x
    ),
}


@pytest.mark.parametrize("fn", KEPT.values(), ids=KEPT)
def test_an_array_that_xla_would_have_to_copy_is_kept(fn):
    assert overwritten(fn, *operands("float32", (24, 24), (24, 24))) == 0


def test_an_input_survives_for_the_second_run_of_top_k(monkeypatch):
    def search(x, w, y, v):
        scores = x @ w + y @ v
        best, places = lax.top_k(scores, 2)
        return best * 2, places + 1, scores @ v.T

    monkeypatch.setattr("jax_cutlass._src.program.gain._TOP_K_CYCLES", 1e6)
    args = operands("bfloat16", *[(64, 16), (16, 2048)] * 2)
    with only_plans(tensor_cores()):
        assert any("reduce_top_k" in row.fused for row in rows(forced(search), *args))
        assert overwritten(search, *args) == 0


def test_an_array_that_xla_merges_with_an_operand_stays_right():
    def twice(x, w):
        return jnp.sort(x @ w + (x @ w) @ w)

    args = operands("float32", (200, 200), (200, 200))
    with only_plans(tiled()):
        assert overwritten(twice, *args) == 1
        assert jax.jit(forced(twice)).lower(*args).compile().as_text().count(f'"{TARGET}"') == 2
