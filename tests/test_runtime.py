"""The FFI handler turns every failure into an exception with a remedy."""

import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_cutlass._src.runtime import handler
from tests.emulator.build import TESTS, outdated_handler_library
from tests.emulator.mock_driver import MockDriver, launcher_on
from tests.probe import probe, probe_record, run_record
from tests.support import ON_GPU, assert_product, gpu, integers, matmul

VALUES = jnp.ones(1)
BODY = "if (thread == 0) put(0, 7);"


def refused(data, report, shape=(1,)):
    with pytest.raises(jax.errors.JaxRuntimeError, match=report):
        run_record(data, VALUES, shape)


def resealed(data):
    return data[:8] + struct.pack("<I", zlib.crc32(data[12:])) + data[12:]


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_a_damaged_record_is_an_exception(place, bit, cut):
    data = bytearray(probe_record(BODY, [4, 4]))
    index = int(place * len(data))
    data[index] ^= 1 << bit
    refused(bytes(data[:index] if cut else data), "launch record .* export the program again")
    assert run_record(probe_record(BODY, [4, 4]), VALUES, (1,)) == 7


def test_a_record_with_a_right_checksum_must_still_be_whole():
    data = probe_record(BODY, [4, 4])
    refused(resealed(data[:-1]), "ends early")
    refused(resealed(data + b"\0"), "runs on past its end")
    refused(resealed(data[:12] + b"\xff" * 4 + data[16:]), "ends early")
    slot = struct.pack("<5I", 2, 0, 0, 8, 1)  # There are two pointers, each an offset and a buffer.
    refused(resealed(data.replace(slot, slot[:-4] + struct.pack("<I", 2))), "slot is out of range")
    refused(probe_record(BODY, [4, 4], persistent_cluster=2), "not made of whole clusters")
    data = probe_record(BODY, [4, 4], persistent_cluster=1)
    head = slot + struct.pack("<2I", 0, 1)  # No tensor map follows, and then the cluster's size.
    for offset in 21, 2**32 - 1:
        moved = data.replace(head + struct.pack("<I", 16), head + struct.pack("<I", offset))
        refused(resealed(moved), "out of range")


def test_a_record_from_a_later_release_asks_for_an_upgrade():
    data = probe_record(BODY, [4, 4])
    refused(data[:4] + struct.pack("<I", 99) + data[8:], "format version 99.*upgrade jax_cutlass")


def test_a_record_of_version_1_asks_for_a_new_export():
    data = probe_record(BODY, [4, 4])
    refused(data[:4] + struct.pack("<I", 1) + data[8:], "format version 1,[^;]*; export the")


def test_a_record_for_other_shapes_is_not_launched():
    refused(probe_record(BODY, [4, 4]), "planned for other buffers", shape=(2,))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("step", "status", "report"),
    [
        ("load_status", 209, "could not load probe .*another GPU.*JAX_CUTLASS_ARCH"),
        ("load_status", 2, "could not load probe .*XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ("launch_status", 700, r"could not launch probe .*\(error 700\).*nvidia-smi"),
    ],
)
def test_a_driver_failure_names_its_remedy_and_the_next_call_works(
    instruments, step, status, report
):
    instruments.device = status % 251
    setattr(instruments, step, status)
    with pytest.raises(jax.errors.JaxRuntimeError, match=report):
        probe(BODY, (1,))
    setattr(instruments, step, 0)
    assert probe(BODY, (1,)) == 7


@pytest.mark.emulator
def test_a_load_that_fails_halfway_is_taken_up_there(instruments):
    instruments.device = 77
    data = probe_record(BODY, [4, 4])
    for _ in range(3):
        refused(resealed(data.replace(b"probe", b"other", 1)), "could not load other")
    assert run_record(data, VALUES, (1,)) == 7
    assert instruments.module_loads == 1


@pytest.mark.gpu
def test_a_kernel_for_another_gpu_is_an_exception(monkeypatch):
    a, b = integers(9, 8), integers(8, 7)
    with monkeypatch.context() as patch:
        turing = jax.devices()[0].compute_capability == "7.5"
        patch.setenv("JAX_CUTLASS_ARCH", "sm_80" if turing else "sm_75")
        with pytest.raises(jax.errors.JaxRuntimeError, match="compiled for another GPU"):
            jax.jit(lambda a, b: matmul(a, b))(a, b).block_until_ready()
    assert_product(jax.jit(lambda a, b: matmul(a, b))(a, b), a, b)


def test_a_jax_older_than_the_handler_is_refused_before_registering(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
    monkeypatch.setattr(handler, "jaxlib_ffi_version", lambda: (0, 0))
    monkeypatch.setattr(handler, "register", handler.register.__wrapped__)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    traced = jax.jit(lambda a: matmul(a, a)).trace(jnp.ones((4, 4)))
    with pytest.raises(ValueError, match=r"built for XLA's FFI .* has 0\.0; reinstall"):
        traced.lower(lowering_platforms=("cuda",))


# Imports the package with an extension module whose handler is too old. The CPU's back end stands
# in for CUDA's: it too fails to start if a handler that was queued for it is rejected.
WITH_AN_OUTDATED_HANDLER = """
import ctypes, sys, types, jax
capsule = jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).jc_outdated)
native = types.SimpleNamespace(FFI_VERSION=(0, 0), handlers=lambda: {"execute": capsule})
sys.modules["jax_cutlass._native"] = native
register = jax.ffi.register_ffi_target
jax.ffi.register_ffi_target = lambda name, handlers, platform: register(name, handlers, "cpu")
import jax_cutlass as jc
jax.config.update("jax_num_cpu_devices", 3)  # This raises if a back end has started.
a = jax.numpy.ones((4, 4))
print(len(jax.devices()), (a @ a).sum())
try:
    product = jax.jit(lambda a: jc.matmul(a, a, implementation="cuda"))
    product.trace(a).lower(lowering_platforms=("cuda",))
except ValueError as error:
    print(error)
"""


def test_a_handler_too_old_for_xla_is_refused_and_harms_no_back_end():
    command = [sys.executable, "-c", WITH_AN_OUTDATED_HANDLER, outdated_handler_library()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_CUTLASS_ARCH": "sm_90a"}
    output = subprocess.check_output(command, env=environment, cwd=TESTS.parent, text=True)
    assert output.startswith("3 64.0\n")
    assert "jax_cutlass was built for XLA's FFI 0.0, but JAX" in output
    assert re.search("no longer accepts .*; upgrade jax_cutlass.*Minimum supported", output)


def test_a_jax_with_a_later_major_version_of_the_ffi_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr(handler, "jaxlib_ffi_version", lambda: (99, 0))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    assert re.search(r"has 99\.0 .*; upgrade jax_cutlass", handler.register.__wrapped__())


def test_a_jaxlib_that_cannot_be_asked_still_gets_the_handler(monkeypatch):
    monkeypatch.delattr("jaxlib._jax.register_custom_call_target")
    with mock.patch.object(jax.ffi, "register_ffi_target") as register:
        assert handler.register.__wrapped__() is None
    register.assert_called_once()


def test_importing_starts_no_back_end():
    script = "import jax, jax_cutlass; jax.config.update('jax_num_cpu_devices', 3)"
    script += "; print(len(jax.devices()))"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"3\n"


def stored_record(version):
    return (Path(__file__).parent / "samples" / f"launch_record_v{version}.bin").read_bytes()


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_record_of_each_version_still_runs(version):
    """It is a split-K product for sm_90a. Elsewhere it is read whole, and only loading it fails."""
    data = stored_record(version)
    assert data[4] == version
    a, b = integers(8, 4096), integers(4096, 12)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 12), (4 * 8 * 12,)]]
    call = jax.jit(lambda: jax.ffi.ffi_call(handler.TARGET, results)(a, b.T, record=data)[0])
    if ON_GPU and gpu().target.endswith("sm_90a"):
        assert_product(call(), a, b)
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match="could not load jc_hopper_f32_nt_"):
            call().block_until_ready()


@pytest.mark.emulator
@pytest.mark.parametrize(("version", "blocks"), [(2, 4), (3, 3)])
def test_only_a_stored_record_from_version_3_on_is_fitted_to_the_device(version, blocks):
    """Version 2 does not say which kernels are persistent, so all four blocks are launched."""
    driver = MockDriver(sms=[3])
    with launcher_on(driver) as launcher:
        launcher.load(stored_record(version), 1)
        launcher.run(stored_record(version), 1)
    assert [launch.blocks for launch in driver.launches] == [blocks, 1]
