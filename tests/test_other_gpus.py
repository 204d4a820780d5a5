"""What GPUs that we have not timed get by default, and how an H100 stands in for them."""

import functools
import types

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from jax_cutlass._src.ir.gpu import GPUS
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime import backend, nvrtc
from jax_cutlass._src.runtime.handler import TARGET
from tests import emulator
from tests.accelerated import like, rows
from tests.meshes import AUTO, EXPLICIT
from tests.quantized import quantized
from tests.support import assert_product, narrow

ARCHS = [gpu.arch for gpu in GPUS.values() if gpu.has_cp_async and not gpu.has_wgmma]
every_arch = pytest.mark.parametrize("arch", ARCHS)
X, W, SIZES = like(8192, 768), like(768, 3072), like(8, dtype="int32")
EXPERTS = like(8, 768, 768)


def in_int4(weights):
    return jax.eval_shape(lambda w: jc.quantize(w, "int4", (128, 1)), weights)


def layer(x, w):
    return jax.nn.gelu(x @ w)


def best(queries, table):
    return jax.lax.top_k(jnp.matmul(queries, table.T, preferred_element_type="float32"), 10)


def normalizers(x, w):
    return jax.nn.logsumexp(jnp.matmul(x, w, preferred_element_type="float32"), 1)


def nearest(x, centres, precision=None):
    return jnp.matmul(x, centres.T, precision=precision).argmin(1)


def experts(x, up, down, **options):
    weights, ids = jax.lax.top_k(x[:, :8], 2)
    return jc.moe(x, ids, weights, (up, up), down, **options)


OURS = {
    "ragged": (jc.ragged_dot, X, EXPERTS, SIZES),
    "stock ragged": (jc.accelerate(jax.lax.ragged_dot), X, EXPERTS, SIZES),
    "experts": (experts, X, EXPERTS, EXPERTS),
    "quantised experts": (experts, X, in_int4(EXPERTS), in_int4(EXPERTS)),
    "few rows": (jc.matmul, like(16, 768), in_int4(W)),
    "few rows in a model": (jc.accelerate(layer), like(2, 8, 768), in_int4(W)),
    "reduction": (jc.accelerate(best), like(2048, 128), like(500_000, 128)),
    "argmin": (jc.accelerate(nearest), like(2**20, 128), like(1024, 128)),
    "reduction with a long K": (jc.accelerate(normalizers), like(32768, 4096), like(4096, 128000)),
    "reducing epilogue": (functools.partial(jc.matmul, epilogue=lambda z: z.max(1)), X, W),
}
# These would need tuning to gain.
XLAS = {
    "plain": (jc.matmul, X, W),
    "float32": (functools.partial(jc.matmul, precision="highest"), *[like(99, 99, dtype="f")] * 2),
    "fused": (functools.partial(jc.matmul, epilogue=jax.nn.gelu), X, W),
    "stored and reduced": (functools.partial(jc.matmul, epilogue=lambda z: (z, z.max(1))), X, W),
    "many rows": (jc.matmul, like(64, 16, 768), in_int4(W)),
}


@every_arch
@pytest.mark.parametrize("work", OURS)
def test_work_that_gains_without_tuning_is_ours(monkeypatch, arch, work):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    assert {(row.kernel or "")[:13] for row in rows(*OURS[work])} == {"jc_multistage"}


@every_arch
@pytest.mark.parametrize("work", XLAS)
def test_other_work_stays_with_xla_unless_asked_for(monkeypatch, arch, work):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    fn, *args = XLAS[work]
    (row,) = rows(fn, *args)
    assert "have not been timed" in row.reason
    (row,) = rows(functools.partial(fn, implementation="cuda"), *args)
    assert row.kernel


@every_arch
def test_accelerate_leaves_a_program_of_dense_layers_as_it_is(monkeypatch, arch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    step = jax.grad(lambda x, w: jnp.square(layer(x, w)).sum(), (0, 1))
    assert all("have not been timed" in row.reason for row in rows(jc.accelerate(step), X, W))
    assert all(row.kernel for row in rows(jc.accelerate(step, implementation="cuda"), X, W))


@every_arch
def test_a_float32_product_that_fits_no_gpu_is_never_stored(monkeypatch, arch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    fn = jc.accelerate(functools.partial(nearest, precision="highest"))
    (row,) = rows(fn, like(2**20, 128, dtype="f"), like(2**16, 128, dtype="f"))
    assert "never stores the product" in row.outcome


def test_a_reduction_that_is_too_small_to_gain_says_so(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_80")
    (row,) = rows(jc.accelerate(nearest), like(64, 4096), like(64, 4096))
    assert row.reason == "the cost model sees no gain"


@pytest.mark.emulator
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("count", "is_ours"), [(256, True), (272, False)])
def test_few_rows_are_counted_on_each_device(monkeypatch, kind, count, is_ours):
    monkeypatch.setitem(backend.BACKENDS, "cpu", emulator.backend("sm_86"))
    x, (w, values) = narrow(count, 128), quantized(128, 16)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
        arguments = jax.device_put(x, jax.P("rows")), jax.device_put(w, jax.P())
        program = jax.jit(lambda x, w: jc.matmul(x, w)).lower(*arguments).compile()
        assert (TARGET in program.as_text()) == is_ours
        assert_product(program(*arguments), x, values)


def planned(monkeypatch, arch, capability):
    device = types.SimpleNamespace(compute_capability=capability, core_count=114)
    monkeypatch.setattr(backend, "_cuda_devices", lambda: [device])
    monkeypatch.setenv("JAX_CUTLASS_PLAN_FOR", arch)
    return backend._cuda_gpu()


def test_a_dgx_spark_is_recognised(monkeypatch):
    assert planned(monkeypatch, "", "12.1").target == "sm_121"


def test_an_h100_stands_in_with_its_own_sms_and_the_others_limits(monkeypatch):
    gpu = planned(monkeypatch, "sm_86", "9.0")
    assert (gpu.sms, gpu.shared_bytes, gpu.has_wgmma, gpu.is_timed) == (114, 102400, False, False)
    assert planned(monkeypatch, "sm_90", "9.0").target == "sm_90a"


def test_a_stand_in_compiles_the_others_instructions_for_itself(monkeypatch):
    text = "static_assert(JC_ARCH == 860 && __CUDA_ARCH__ == 900);"
    source = Source("probe", text)
    nvrtc.compile_cubin(source, planned(monkeypatch, "sm_86", "9.0").target)
    with pytest.raises(RuntimeError, match="static assertion"):
        nvrtc.compile_cubin(source, "sm_90a")


@pytest.mark.parametrize(
    ("arch", "capability", "cause"),
    [
        ("sm_80", "8.9", "sm_89 lacks"),
        ("sm_89", "8.0", "sm_80 lacks"),
        ("sm_90a", "10.0", "sm_100 lacks"),
        ("a100", "9.0", "no kernels for the architecture 'a100'"),
    ],
)
def test_a_gpu_that_cannot_stand_in_is_refused(monkeypatch, arch, capability, cause):
    with pytest.raises(ValueError, match=f"JAX_CUTLASS_PLAN_FOR: .*{cause}"):
        planned(monkeypatch, arch, capability)
