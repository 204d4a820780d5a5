"""The way from a kernel's source to its cubin: the wheel, the disk cache, then NVRTC."""

import dataclasses
import multiprocessing
import os
import resource
import signal
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

from jax_cutlass._src.kernels import cache, nvrtc
from jax_cutlass._src.kernels.binary import file_name, read_binary, write_binary
from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.model.card import CARDS
from jax_cutlass._src.model.spec import ReduceSpec
from jax_cutlass._src.planning.planner import usual_kernels
from tests.emulator.build import INCLUDE
from tests.fresh import finish, start

SOURCE = kernel_source(ReduceSpec("float16"))


def fetch(source=SOURCE, arch="sm_86", driver=None):
    """As a new process would."""
    return cache.kernel_binary.__wrapped__(source, arch, driver)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch, directory):
    calls, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *a: calls.append(a) or compile_cubin(*a))
    return calls


def test_a_kernel_is_compiled_once(compiles):
    assert fetch() == fetch()
    assert zlib.decompress(fetch().compressed).startswith(b"\x7fELF")
    assert len(compiles) == 1


def test_another_source_card_or_header_is_another_kernel(compiles, monkeypatch):
    fetch()
    fetch(dataclasses.replace(SOURCE, text=SOURCE.text + "\n"))
    fetch(arch="sm_89")
    monkeypatch.setattr("jax_cutlass._src.kernels.source.headers_digest", lambda: "edited")
    fetch()
    assert len(compiles) == 4


def test_the_wheels_kernels_need_no_compiler(compiles, directory, monkeypatch, tmp_path):
    built = fetch()
    wheel = directory.rename(tmp_path / "wheel")
    monkeypatch.setattr(cache, "prebuilt_directory", lambda: wheel)
    assert fetch() == built
    assert len(compiles) == 1


def test_the_build_made_every_kernel_that_usual_products_need():
    wheel = cache.prebuilt_directory()
    installed = wheel.parent / "_include"
    edited = (
        h.read_bytes() != (INCLUDE / h.relative_to(installed)).read_bytes()
        for h in installed.rglob("*.h")
    )
    if not wheel.exists() or any(edited):
        pytest.skip("the installed package has no kernels for these headers")
    made = {file.name for file in wheel.iterdir() if read_binary(file)}
    needs = [
        {file_name(kernel_source(spec).digest(card.arch), 13) for spec in usual_kernels(card)}
        for card in CARDS.values()
    ]
    assert made
    assert made == set().union(*(names for names in needs if names & made))  # Of whole cards.


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data + b"\0",
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
)
def test_a_damaged_entry_is_rebuilt(compiles, directory, damage):
    built = fetch()
    (entry,) = directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch() == fetch() == built
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_not_used(directory):
    built = fetch()
    (entry,) = directory.iterdir()
    fetch(arch="sm_89")
    (other,) = set(directory.iterdir()) - {entry}
    other.replace(entry)
    assert fetch() == built


def test_a_cache_that_cannot_be_written_only_warns(directory, caplog):
    directory.write_text("A file is in the way, which stops even root.")
    assert fetch().size > 0
    assert "set JAX_CUTLASS_CACHE_DIR to a writable directory" in caplog.text


def test_processes_share_a_cache(directory):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        binaries = set(pool.map(cache.kernel_binary, [SOURCE] * 3, ["sm_86"] * 3, [None] * 3))
    assert binaries == {fetch()}
    assert len(list(directory.iterdir())) == 1


def test_threads_share_a_cache(directory, caplog):
    with ThreadPoolExecutor(8) as pool:
        binaries = list(pool.map(lambda arch: fetch(arch=arch), ["sm_86", "sm_89"] * 4))
    assert binaries == [fetch(), fetch(arch="sm_89")] * 4
    assert len(list(directory.iterdir())) == 2
    assert not caplog.text


def die_while_writing(path, binary):
    """The system signals when a file reaches this size."""
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    write_binary(path, binary)


def test_a_process_killed_while_writing_leaves_nothing_for_long(compiles, directory):
    built = fetch()
    (entry,) = directory.iterdir()
    entry.unlink()
    spawning = multiprocessing.get_context("spawn")
    writer = spawning.Process(target=die_while_writing, args=(entry, built))
    writer.start()
    writer.join()
    (partial,) = directory.iterdir()
    assert (writer.exitcode, partial.stat().st_size) == (-signal.SIGKILL, 999)

    assert fetch() == fetch() == built
    assert len(compiles) == 2
    assert partial.exists()  # Its writer might still be alive.
    foreign = directory / "download.partial"
    foreign.touch()
    for file in directory.iterdir():
        os.utime(file, (0, 0))
    fetch(arch="sm_89")
    assert [file.exists() for file in (partial, entry, foreign)] == [False, True, True]


def test_a_full_disk_only_warns_and_leaves_nothing(directory, caplog, monkeypatch):
    def fill(path, data):
        path.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", fill)
    assert fetch().size > 0
    assert "No space left" in caplog.text
    assert not list(directory.iterdir())


def test_a_cubin_newer_than_the_driver_is_not_offered(directory):
    fetch()
    with pytest.raises(RuntimeError, match=r"driver is for CUDA 11.*\"cuda12\" or \"cuda13\""):
        fetch(driver=11)


def test_a_compiler_failure_carries_the_log(directory):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile jc_split.*nonsense"):
        fetch(dataclasses.replace(SOURCE, text="nonsense"))
    assert not directory.exists()


def test_nvrtc_compiles_though_another_library_loaded_it_first():
    library = load_nvidia_dynamic_lib("nvrtc").abs_path
    assert finish(start("compile_after_loading", library)) == "ELF"


def test_a_missing_compiler_names_the_extras(directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(RuntimeError, match=r"NVRTC does not load.*\"cuda12\" or \"cuda13\""):
        fetch()
