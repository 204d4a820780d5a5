"""Real cubins, from NVRTC. None of this needs a GPU."""

import functools
import itertools
import re
import time

import jax
import jax.numpy as jnp
import pytest

from benchmarks.tables import TABLES
from benchmarks.timing import with_its_types
from jax_cutlass._src.kernels import nvrtc
from jax_cutlass._src.kernels.binary import Binary
from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.lowering.backend import BACKENDS, Backend
from jax_cutlass._src.model.card import CARDS, card_named
from jax_cutlass._src.model.spec import GemmSpec, HopperSpec, MmaSpec
from jax_cutlass._src.planning.hopper import HOPPER_TILES, hopper_kernels
from jax_cutlass._src.planning.mma import mma_kernels
from jax_cutlass._src.planning.planner import usual_kernels
from jax_cutlass._src.planning.tiled import tiled_kernels
from jax_cutlass._src.planning.tiny import tiny_kernels
from tests.operations import FLOAT_GROUPS, INEXACT_GROUPS, INTEGER_GROUPS
from tests.support import matmul, only_plans, tiled

HOPPER_KINDS = [
    ("bfloat16", True, False),
    ("float32", True, True),
    ("float16", False, True),
    ("bfloat16", False, False),
    ("bfloat16", True, True),
]


def hopper_kernel(tile, kind):
    dtype, *layouts = kind
    return HopperSpec(tile, dtype, dtype, dtype, *layouts)


def assert_runs_at_full_speed(log):
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert "C75" not in log  # Those remarks say that wgmma instructions were made to wait.


@functools.cache
def compiled(source, arch):
    """The cubin, NVRTC's report and its seconds. Many of these tests need the same kernels."""
    start = time.thread_time()
    cubin, log = nvrtc.compile_cubin(source, arch, "--ptxas-options=-v", "--no-cache")
    return cubin, log, time.thread_time() - start


def samples():
    """Each of the H100's tiles, in float32 if it is SIMT. Of the rest, a share for each card."""
    for number, card in enumerate(CARDS.values()):
        narrow = tiled_kernels("bfloat16", card) + tiny_kernels("float16", card)
        usual = [s for s in usual_kernels(card) if not isinstance(s, HopperSpec | MmaSpec)]
        specs = (usual[::2] if card.capability == 90 else usual[number::17]) + narrow[number::27]
        if card.has_warpgroup_mma:
            specs += list(map(hopper_kernel, HOPPER_TILES, itertools.cycle(HOPPER_KINDS)))
            specs += [spec for spec in hopper_kernels("float32") if spec.exchanged][::2]
            specs += mma_kernels("bfloat16")[::4] + mma_kernels("float16")[:1]
        for spec in specs:
            if not isinstance(spec, GemmSpec) or card.fits(spec.shared_floats):
                yield pytest.param(spec, card.arch, id=f"{card.arch}-{kernel_source(spec).name}")


@pytest.mark.parametrize(("spec", "arch"), list(samples()))
def test_kernels_compile_quickly_and_spill_no_register(spec, arch):
    _, log, seconds = compiled(kernel_source(spec), arch)
    assert seconds < 6  # Twice the target, for a slow or busy machine.
    assert_runs_at_full_speed(log)
    assert "warning" not in log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= getattr(spec, "registers", 64)


def compiled_logs(monkeypatch, arch, fn, *args):
    """NVRTC's report on each kernel that `fn` needs."""
    logs = []

    def compile_kernel(source, arch):
        cubin, log, _ = compiled(source, arch)
        logs.append(log)
        return Binary.from_cubin(cubin)

    monkeypatch.setitem(BACKENDS, "cuda", Backend(lambda: card_named(arch), compile_kernel))
    jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("cuda",))
    assert logs
    return logs


@pytest.mark.parametrize(
    "row",
    [
        row
        for name in ("epilogue", "fused", "ragged", "quantized", "science")
        for row in TABLES[name]
    ],
    ids=lambda row: row.name,
)
def test_the_benchmarks_kernels_spill_no_register(monkeypatch, row):
    with with_its_types(row):
        operands = jax.eval_shape(row.store, *row.operands)
        logs = compiled_logs(monkeypatch, "sm_90a", row.ours, *operands)
    for log in logs:
        assert_runs_at_full_speed(log)


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "uint64"])
def test_kernels_with_every_operation_compile(monkeypatch, arch, dtype):
    groups = FLOAT_GROUPS + INEXACT_GROUPS if "float" in dtype else INTEGER_GROUPS

    def fused(a, y):
        def epilogue(acc):
            x = acc.astype(dtype)
            for operation in itertools.chain(*groups):
                x = operation(x, y).astype(dtype)
            return x

        return matmul(a, a, epilogue=epilogue)

    with jax.enable_x64(), only_plans(tiled(split=True)):
        a, y = jax.ShapeDtypeStruct((99, 99), "float32"), jax.ShapeDtypeStruct((99, 99), dtype)
        assert "warning" not in "".join(compiled_logs(monkeypatch, arch, fused, a, y))


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_75", "complex128"), ("sm_80", "float64"), ("sm_120", "uint16")]
)
def test_other_types_compile_for_other_cards(monkeypatch, arch, dtype):
    with jax.enable_x64():
        a = jax.ShapeDtypeStruct((2048, 2048), dtype)
        for log in compiled_logs(monkeypatch, arch, matmul, a, a):
            assert_runs_at_full_speed(log)


def test_lowering_with_a_warm_cache_is_quick(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")

    def seconds(rows):
        a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, 700), (700, 900)])
        traced = jax.jit(lambda a, b: matmul(a, b)).trace(a, b)
        start = time.thread_time()
        traced.lower(lowering_platforms=("cuda",))
        return time.thread_time() - start

    assert min(map(seconds, range(1000, 1005))) < 0.02
