"""What a product does with each installed NVRTC, CUDA plugin, driver and GPU."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import types

import jax
import pytest

import jax_cutlass as jc
from jax_cutlass._src.runtime import backend, cache, handler, nvrtc
from tests.support import with_gpu

SQUARE = jax.ShapeDtypeStruct((256, 256), "float32")

# NVRTC 12.8 as far as we call it. It knows sm_100 but not sm_103.
OLD_NVRTC = """
#include <cstring>
extern "C" {
int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 8; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int* archs) { archs[0] = 80; archs[1] = 100; return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetProgramLogSize(void*, std::size_t* size) { *size = 1; return 0; }
int nvrtcGetProgramLog(void*, char* log) { *log = 0; return 0; }
int nvrtcGetCUBINSize(void*, std::size_t* size) { *size = 7; return 0; }
int nvrtcGetCUBIN(void*, char* cubin) { std::memcpy(cubin, "CUDA 12", 7); return 0; }
}
"""
# A launch record holds the digest of each cubin.
OLD_CUBIN_DIGEST = hashlib.sha256(b"CUDA 12").digest()


@pytest.fixture(scope="module")
def old_wheel(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    library = site / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    library.parent.mkdir(parents=True)
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=OLD_NVRTC, text=True, check=True)
    return site


@pytest.fixture
def machine(monkeypatch, tmp_path, old_wheel):
    """Returns a function that starts afresh on such a machine, keeping only the disk cache."""
    monkeypatch.syspath_prepend(old_wheel)
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "prebuilt_directory", lambda: tmp_path / "wheel")
    monkeypatch.setitem(backend.BACKENDS, "cuda", with_gpu(backend.BACKENDS["cuda"], is_timed=True))
    load = functools.cache(nvrtc._library.__wrapped__)

    def start(*, plugin=None, nvrtcs=(12, 13), driver=None, arch="sm_80"):
        cache.kernel_binary.cache_clear()
        monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
        monkeypatch.setattr(handler, "driver_major", lambda: driver)
        monkeypatch.setattr(
            nvrtc, "_library", lambda major: load(major) if major in nvrtcs else OSError("no file")
        )
        for major in (12, 13):
            module = ctypes if major == plugin else None  # Any module will do.
            monkeypatch.setitem(sys.modules, f"jax_cuda{major}_plugin", module)

    yield start
    cache.kernel_binary.cache_clear()


def product(**options):
    return lambda a: jc.matmul(a, a, precision="highest", **options)


def lowered(**options):
    return jax.jit(product(**options)).trace(SQUARE).lower(lowering_platforms=("cuda",)).as_text()


def exports_cuda_12():
    allowed = [jax.export.DisabledSafetyCheck.custom_call(handler.TARGET)]
    function = jax.jit(product(implementation="cuda"))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=allowed)(SQUARE)
    return OLD_CUBIN_DIGEST in exported.mlir_module_serialized


def assert_falls_back(reason):
    text = lowered()
    assert "dot_general" in text
    assert handler.TARGET not in text
    assert f"XLA, because {reason}" in str(jc.explain(product(), SQUARE))
    with pytest.raises(ValueError, match="has no kernel for this product") as raised:
        lowered(implementation="cuda")
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        (
            {"plugin": 12, "driver": 13, "arch": "sm_103"},
            'NVRTC 12.8 is too old for sm_103; install jax_cutlass with the "cuda12" extra',
        ),
        (
            {"plugin": 13, "nvrtcs": ()},
            "jax_cutlass must compile a kernel, but NVRTC does not load (no file); "
            'install jax_cutlass with the "cuda13" extra',
        ),
        (
            {"plugin": 12, "nvrtcs": (13,), "driver": 12},
            "the driver is for CUDA 12 and cannot load what NVRTC 13 compiles; "
            'install jax_cutlass with the "cuda12" extra',
        ),
        ({"driver": 11}, "the driver is for CUDA 11; install one for CUDA 12 or later"),
    ],
)
def test_without_a_usable_nvrtc_xla_runs_the_product(machine, installed, reason):
    machine(**installed)
    assert_falls_back(reason)


def test_without_a_handler_xla_runs_the_product(machine, monkeypatch):
    machine()
    monkeypatch.setattr(handler, "register", lambda: "the handler does not suit this jaxlib")
    assert_falls_back("the handler does not suit this jaxlib")


def test_explain_compiles_nothing(machine, tmp_path):
    machine()
    assert "kernel jc_" in str(jc.explain(product(), SQUARE))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("place", ["cache", "wheel"])
def test_stored_kernels_run_without_nvrtc_and_others_go_to_xla(machine, tmp_path, place):
    machine(plugin=12)
    with_nvrtc = lowered()
    (tmp_path / "cache").rename(tmp_path / place)
    machine(plugin=12, nvrtcs=())
    assert handler.TARGET in with_nvrtc
    assert lowered() == with_nvrtc
    assert handler.TARGET not in lowered(epilogue=jax.nn.relu)


@pytest.mark.parametrize("place", ["cache", "wheel"])
def test_an_export_embeds_cubins_of_the_installed_cuda_release(machine, tmp_path, place):
    machine(plugin=13)
    assert not exports_cuda_12()
    (tmp_path / "cache").rename(tmp_path / place)
    for driver in (None, 12, 13):
        for installed in ({"plugin": 12}, {"nvrtcs": (12,)}):
            machine(**installed, driver=driver)
            assert exports_cuda_12(), (installed, driver)


@pytest.mark.parametrize("plugin", [None, 12])
def test_nvrtc_13_does_not_shadow_nvrtc_12(machine, plugin):
    machine(plugin=plugin, nvrtcs=(12, 13), driver=12)
    assert exports_cuda_12()


def test_installing_nvrtc_or_another_plugin_changes_the_toolchain(machine):
    found = set()
    for plugin in (12, 13):
        for nvrtcs in ((), (12, 13)):
            machine(plugin=plugin, nvrtcs=nvrtcs)
            found.add(nvrtc.toolchain(13))
    assert len(found) == 4


@pytest.mark.parametrize(
    ("arch", "gpus", "sms"),
    [
        ("sm_90a", [("9.0", 114)], 114),
        ("sm_90", [("9.0", 132), ("9.0", 114), ("8.9", 58)], 114),
        ("sm_90a", [("8.9", 58)], 132),
        ("sm_90a", [], 132),
        ("", [("9.0", 114)], 114),
    ],
)
def test_plans_count_the_sms_of_gpus_that_are_present(monkeypatch, arch, gpus, sms):
    devices = [types.SimpleNamespace(compute_capability=c, core_count=n) for c, n in gpus]
    monkeypatch.setattr(backend, "_cuda_devices", lambda: devices)
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    monkeypatch.delenv("JAX_CUTLASS_PLAN_FOR", raising=False)
    gpu = backend.BACKENDS["cuda"].gpu()
    assert (gpu.arch, gpu.sms) == ("sm_90a", sms)
