"""By default, XLA keeps the plain products that the cost model expects it to run faster."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.runtime.backend import BACKENDS
from tests.accelerated import like, rows
from tests.support import ON_GPU, assert_product, kernel_calls, narrow

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("default_planner"),
]


@pytest.fixture
def xla_always_wins(default_planner, monkeypatch):
    monkeypatch.setattr(planner, "XLA_MARGIN", 0)


def test_a_long_odd_k_is_ours_because_xla_would_pad_it():
    assert "kernel jc_thin" in str(jc.explain(jc.matmul, like(6, 99_999), like(99_999, 10)))


def test_a_product_that_xla_keeps_says_why_and_is_right(xla_always_wins):
    a, b = narrow(9, 20), narrow(20, 5)
    assert "XLA, because the cost model expects" in str(jc.explain(jc.matmul, a, b))
    assert_product(jax.jit(lambda a, b: jc.matmul(a, b))(a, b), a, b)


@pytest.mark.parametrize(
    "options", [{"implementation": "cuda"}, {"batch_invariant": True}, {"epilogue": jnp.abs}]
)
def test_a_call_that_needs_a_kernel_gets_one(xla_always_wins, options):
    assert kernel_calls(functools.partial(jc.matmul, **options), like(9, 20), like(20, 5)) == 1


@pytest.mark.parametrize("matmul", [jnp.matmul, jc.matmul])
def test_accelerate_fuses_a_product_that_alone_would_stay_with_xla(xla_always_wins, matmul):
    layer = jc.accelerate(lambda x, w: jax.nn.gelu(matmul(x, w)))
    (row,) = rows(layer, like(8192, 768), like(768, 3072))
    assert row.fused


def test_without_a_compiler_a_kernel_for_any_size_runs(monkeypatch):
    def why_unavailable(launches, _):
        return (
            "NVRTC does not load" if launches[0].name.startswith(("jc_thin", "jc_direct")) else None
        )

    platform = "cuda" if ON_GPU else "cpu"
    backend = dataclasses.replace(BACKENDS[platform], why_unavailable=why_unavailable)
    monkeypatch.setitem(BACKENDS, platform, backend)
    product = functools.partial(jc.matmul, implementation="cuda")
    assert "kernel jc_mma" in str(jc.explain(product, like(9, 21), like(21, 5)))
