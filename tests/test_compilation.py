"""Real cubins, from NVRTC. None of this needs a GPU."""

import re
import time

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass._src.kernels import nvrtc
from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.model.card import CARDS
from jax_cutlass._src.model.spec import GemmSpec
from jax_cutlass._src.planning.planner import usual_kernels
from jax_cutlass._src.planning.tiled import tiled_kernels
from jax_cutlass._src.planning.tiny import tiny_kernels
from tests.support import matmul


def samples():
    """All of the H100's float32 kernels. Of the others, a different share for each card."""
    for number, card in enumerate(CARDS.values()):
        narrow = tiled_kernels("bfloat16", card) + tiny_kernels("float16", card)
        usual = usual_kernels(card)
        specs = (usual if card.capability == 90 else usual[number::9]) + narrow[number::13]
        for spec in specs:
            if not isinstance(spec, GemmSpec) or card.fits(spec.shared_floats):
                yield pytest.param(spec, card.arch, id=f"{card.arch}-{kernel_source(spec).name}")


@pytest.mark.parametrize(("spec", "arch"), list(samples()))
def test_kernels_compile_quickly_and_spill_no_register(spec, arch):
    start = time.thread_time()
    flags = ["--ptxas-options=-v", "--no-cache"]
    _, log = nvrtc.compile_cubin(kernel_source(spec), arch, *flags)
    assert time.thread_time() - start < 6  # Twice the target, for a slow or busy machine.
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert "warning" not in log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= getattr(spec, "registers", 64)


def test_lowering_with_a_warm_cache_is_quick(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")

    def seconds(rows):
        a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, 700), (700, 900)])
        traced = jax.jit(lambda a, b: matmul(a, b)).trace(a, b)
        start = time.thread_time()
        traced.lower(lowering_platforms=("cuda",))
        return time.thread_time() - start

    assert min(map(seconds, range(1000, 1005))) < 0.02
