"""The FFI handler turns every failure into an exception with a remedy."""

import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_cutlass._src.launch import handler
from tests.probe import probe, probe_record, run_record
from tests.support import ON_GPU, assert_product, card, integers, matmul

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
    refused(probe_record(BODY, [4]), "slot is out of range")


def test_a_record_from_a_later_release_asks_for_an_upgrade():
    data = probe_record(BODY, [4, 4])
    refused(data[:4] + struct.pack("<I", 99) + data[8:], "format version 99.*upgrade jax_cutlass")


def test_a_record_for_other_shapes_is_not_launched():
    refused(probe_record(BODY, [4, 4]), "planned for other buffers", shape=(2,))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("step", "status", "report"),
    [
        ("load_status", 209, "could not load probe .*another card.*JAX_CUTLASS_ARCH"),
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
def test_a_kernel_for_another_card_is_an_exception(monkeypatch):
    a, b = integers(9, 8), integers(8, 7)
    with monkeypatch.context() as patch:
        turing = jax.devices()[0].compute_capability == "7.5"
        patch.setenv("JAX_CUTLASS_ARCH", "sm_80" if turing else "sm_75")
        with pytest.raises(jax.errors.JaxRuntimeError, match="compiled for another card"):
            jax.jit(lambda a, b: matmul(a, b))(a, b).block_until_ready()
    assert_product(jax.jit(lambda a, b: matmul(a, b))(a, b), a, b)


def test_a_jax_older_than_the_handler_is_refused_before_registering(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
    monkeypatch.setattr(handler, "jaxlib_ffi_version", lambda: (0, 0))
    monkeypatch.setattr(handler, "register", handler.register.__wrapped__)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    traced = jax.jit(lambda a: matmul(a, a)).trace(jnp.ones((4, 4)))
    with pytest.raises(RuntimeError, match=r"built for XLA's FFI .* has 0\.0; reinstall"):
        traced.lower(lowering_platforms=("cuda",))


def test_importing_starts_no_back_end():
    script = "import jax, jax_cutlass; jax.config.update('jax_num_cpu_devices', 3)"
    script += "; print(len(jax.devices()))"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"3\n"


@pytest.mark.parametrize(("version", "kernel"), [(1, "simt_f32_nn"), (2, "hopper_f32_nt")])
def test_a_stored_record_of_each_version_still_runs(version, kernel):
    """It is a split-K product for sm_90a. Elsewhere it is read whole, and only loading it fails."""
    data = (Path(__file__).parent / "samples" / f"launch_record_v{version}.bin").read_bytes()
    assert data[4] == version
    a, b = integers(8, 4096), integers(4096, 12)
    stored = b.T if kernel.endswith("t") else b
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 12), (4 * 8 * 12,)]]
    call = jax.jit(lambda: jax.ffi.ffi_call(handler.TARGET, results)(a, stored, record=data)[0])
    if ON_GPU and card().arch == "sm_90a":
        assert_product(call(), a, b)
    else:
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"could not load jc_{kernel}_"):
            call().block_until_ready()
