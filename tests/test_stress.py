"""Many threads, many programs and too little memory."""

import json
import os

import pytest

from tests import fresh
from tests.support import ON_GPU, gpu

PROGRAMS = 1000 if ON_GPU else 20
# XLA takes a hundredth of the GPU at once, so its share neither grows nor crowds other tests.
SMALL_POOL = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01",
}


def run(name, *arguments, **environment):
    return fresh.finish(fresh.start(name, *arguments, module="tests.stress", **environment))


def test_eight_threads_trace_compile_and_run_from_a_cold_cache(tmp_path):
    rounds, launches = (10, 25) if ON_GPU else (1, 1)
    report = run("threads", rounds, launches, JAX_CUTLASS_CACHE_DIR=str(tmp_path))
    assert report == "8 threads were right"


@pytest.fixture(scope="module")
def found():
    if not gpu().has_cp_async:
        pytest.skip("needs sm_80 or later")
    return json.loads(run("many_programs", PROGRAMS, **SMALL_POOL))


def allowed(found, name, each, once):
    """XLA itself keeps a little of every program. Pools of threads and pages grow once."""
    return max(found["xla"][name], 0) + each + once / PROGRAMS


def test_programs_that_are_dropped_leave_no_memory_behind(found):
    print(f"What stays of each of {PROGRAMS} programs: {found}")
    dropped, kept = found["dropped"], found["kept"]
    assert dropped["objects"] <= 0
    assert dropped["arrays"] <= 0
    assert dropped["pool"] <= 256
    # A cubin alone is larger than this. The programs that are kept show that it would be seen.
    assert dropped["heap"] < allowed(found, "heap", 2**13, 2**20 * (4 if ON_GPU else 1))
    assert kept["heap"] > dropped["heap"] + 2**14
    assert dropped["resident"] < allowed(found, "resident", 2**14, 2**26)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
def test_programs_that_are_dropped_leave_nothing_on_the_gpu(found):
    assert found["dropped"]["gpu"] < allowed(found, "gpu", 0, 2**24)


@pytest.mark.gpu
def test_after_running_out_of_device_memory_the_next_call_works():
    assert run("out_of_memory", **SMALL_POOL) == "recovered"
