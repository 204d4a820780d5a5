"""One suite, two back ends: an NVIDIA GPU if JAX finds one, and otherwise the emulator."""

import collections
import ctypes
import dataclasses
import gc
import os
import tempfile
import zlib

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAX_CUTLASS_ARCH", None)

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_compilation_cache", False)

from jax_cutlass._src.kernels import planner
from jax_cutlass._src.runtime.backend import BACKENDS, PLAN_VARIABLE
from tests import emulator
from tests.support import ON_GPU, gpu, with_gpu

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40 if ON_GPU else 20,
    # On a GPU every example compiles, so shrinking a failure would take minutes.
    phases=[hypothesis.Phase.generate] if ON_GPU else list(hypothesis.Phase),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if not ON_GPU:
    emulator.install()

# Most tests are about kernels, at sizes and on GPUs where XLA would keep the product by default. So
# only the fixture `default_planner` leaves XLA anything. A kernel for each test's exact sizes would
# take long to compile, so only that fixture or the variable COMPILED_SIZES allows those.
_XLA_MARGIN, planner.XLA_MARGIN = planner.XLA_MARGIN, float("inf")
_PLATFORM = "cuda" if ON_GPU else "cpu"
_PLAIN_BACKEND = BACKENDS[_PLATFORM]


def _eager_gpu():
    """A test that names a target gets that target's own defaults, on a GPU as without one."""
    if ON_GPU and os.environ.get("JAX_CUTLASS_ARCH"):
        return _PLAIN_BACKEND.gpu()
    compiles_sizes = "COMPILED_SIZES" in os.environ
    return with_gpu(_PLAIN_BACKEND, is_timed=True, compiles_sizes=compiles_sizes).gpu()


BACKENDS[_PLATFORM] = dataclasses.replace(_PLAIN_BACKEND, gpu=_eager_gpu)


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most so many cases of each test")


def pytest_configure(config):
    """The tests neither read nor fill the user's own kernel cache."""
    if "JAX_CUTLASS_CACHE_DIR" not in os.environ:
        directory = tempfile.TemporaryDirectory(prefix="jax_cutlass_")
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_CUTLASS_CACHE_DIR"] = directory.name


def pytest_collection_modifyitems(config, items):
    """Cases are picked by a hash, since a stride could skip every value of one parameter."""
    if (limit := config.getoption("cases")) is None:
        return
    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if not item.get_closest_marker("every_case"):
            cases[item.nodeid.partition("[")[0]].append(item)
    spare = {item for group in cases.values() for item in group[limit:]}
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


def pytest_collection_finish():
    """Tracing keeps the garbage collector busy. On a GPU it must free large arrays promptly."""
    if not ON_GPU:
        gc.freeze()
        gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("tensor_cores") and not gpu().has_cp_async:
        pytest.skip("needs sm_80 or later")
    if item.get_closest_marker("hopper") and not gpu().has_wgmma:
        pytest.skip("needs Hopper")
    if item.get_closest_marker("emulator") and ON_GPU:
        pytest.skip("needs the emulator, and this run is on a GPU")


def pytest_terminal_summary(terminalreporter):
    back_end = jax.devices()[0].device_kind if ON_GPU else "the CPU emulator"
    terminalreporter.write_line(
        f"Kernels for {gpu().arch} ran on {back_end}, with JAX {jax.__version__}."
    )


@pytest.fixture
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def eager_to_reduce(monkeypatch):
    """Takes the reductions of arrays that are small enough for the emulator."""
    monkeypatch.setattr("jax_cutlass._src.program.gain._pass_cycles", lambda *_: 1e9)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def change_gpu(monkeypatch):
    """Returns a function that changes fields of the GPU that kernels are planned for."""

    def change(**fields):
        monkeypatch.setitem(BACKENDS, _PLATFORM, with_gpu(BACKENDS[_PLATFORM], **fields))

    return change


@pytest.fixture
def two_sms(change_gpu):
    """So that a block works through several tiles of a small product."""
    change_gpu(sms=2)


@pytest.fixture
def plan_for(monkeypatch):
    """Returns a function that has kernels planned for an architecture from then on."""

    def change(arch):
        if ON_GPU:
            monkeypatch.setenv(PLAN_VARIABLE, arch)
            try:
                gpu()
            except ValueError as error:
                pytest.skip(str(error))
        else:
            backend = with_gpu(emulator.backend(arch), is_timed=True, compiles_sizes=False)
            monkeypatch.setitem(BACKENDS, _PLATFORM, backend)

    return change


@pytest.fixture
def default_planner(monkeypatch, change_gpu):
    monkeypatch.setattr(planner, "XLA_MARGIN", _XLA_MARGIN)
    change_gpu(is_timed=_PLAIN_BACKEND.gpu().is_timed, compiles_sizes=True)


@pytest.fixture
def instruments():
    """The emulator's counters and switches, all at zero. For tests marked `emulator`."""
    values = emulator.instruments()
    ctypes.memset(ctypes.byref(values), 0, ctypes.sizeof(values))
    emulator.library().jc_forget_bank_use()
    yield values
    ctypes.memset(ctypes.byref(values), 0, ctypes.sizeof(values))
