"""Random products of every kind, on our kernels, against NumPy.

RANDOM_CASES=5000 runs the first so many seeds, and RANDOM_CASES=1234:1235 a range of them.
"""

import contextlib
import itertools
import os
from unittest import mock

import jax
import pytest

from jax_cutlass._src.runtime.backend import BACKENDS
from tests.bounded import Bounded
from tests.random_cases import CASES_OF_A_FORM, draw
from tests.random_oracle import expected
from tests.random_programs import inputs, program, result_dtype
from tests.support import ON_GPU, with_gpu

SEEDS = range(*map(int, os.environ.get("RANDOM_CASES", "0:480:8").split(":")))
FORMS = {
    form: list(seeds) for form, seeds in itertools.groupby(SEEDS, lambda x: x // CASES_OF_A_FORM)
}
# XLA compiles a program of several cases far sooner than one for each.
CASES_OF_A_PROGRAM = 8

pytestmark = pytest.mark.tensor_cores


@contextlib.contextmanager
def setting(case):
    backends = {"cuda" if ON_GPU else "cpu"} if case.few_sms else ()
    smaller = {name: with_gpu(BACKENDS[name], sms=2) for name in backends}
    wide = case.dtypes[0] in ("float64", "int64", "complex128")
    with jax.enable_x64(wide), mock.patch.dict(BACKENDS, smaller):
        yield


def run(cases, arguments):
    """Each case's results, or the exception that it raises alone."""
    try:
        return jax.device_get(jax.jit(lambda given: list(map(program, cases, given)))(arguments))
    except Exception as error:
        if len(cases) == 1:
            return [error]
        alone = [run([case], [given])[0] for case, given in zip(cases, arguments, strict=True)]
        return alone if any(isinstance(x, Exception) for x in alone) else [error] * len(cases)


def faults(case, values, results):
    if isinstance(results, Exception):
        yield f"{type(results).__name__}: {results}"
        return
    if results["result"].dtype != result_dtype(case):
        yield f"the result is {results['result'].dtype}"
    bounds = jax.tree.leaves(expected(case, values), lambda x: isinstance(x, Bounded))
    for (path, actual), bound in zip(jax.tree.leaves_with_path(results), bounds, strict=True):
        if fault := bound.fault(actual):
            yield f"in {jax.tree_util.keystr(path)}, {fault}"


@pytest.mark.parametrize("form", FORMS)
def test_random_cases_match_numpy(form):
    found = []
    for first in range(0, len(FORMS[form]), CASES_OF_A_PROGRAM):
        cases = [draw(seed, ON_GPU) for seed in FORMS[form][first:][:CASES_OF_A_PROGRAM]]
        with setting(cases[0]):
            arguments, values = zip(*map(inputs, cases), strict=True)
            for case, own, results in zip(cases, values, run(cases, arguments), strict=True):
                again = f"RANDOM_CASES={case.seed}:{case.seed + 1}"
                found += [f"{again} {case}: {fault}" for fault in faults(case, own, results)]
    if found:
        pytest.fail("\n".join(found), pytrace=False)
