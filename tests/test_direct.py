"""The kernel that loads straight into registers, whether or not the planner would choose it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels.families.direct import DirectPlan
from jax_cutlass._src.kernels.families.direct.tiles import fragments
from tests.support import ON_GPU, assert_product, integers, matmul, one_plan, run_stored

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("default_planner"),
]


def is_direct(plan):
    return isinstance(plan, DirectPlan)


@pytest.mark.parametrize("group", range(6 if ON_GPU else 3))
def test_any_plan_is_exact_at_any_size(group):
    for seed in range(group * (40 if ON_GPU else 8), (group + 1) * (40 if ON_GPU else 8)):
        rng, dtype = np.random.default_rng(seed), ["bfloat16", "float16", "float32"][seed % 3]
        m, n, k = np.ceil(rng.permutation([6, 20, 700]) ** rng.random(3) ** 0.5).astype(int)
        batch = (int(rng.integers(2, 6)),) * (seed % 2)
        a = integers(*batch, m, k, dtype=dtype, limit=2)
        b = integers(*batch * (seed % 8 != 1), k, n, dtype=dtype, seed=1, limit=2)
        with one_plan(is_direct, pick=int(rng.integers(10**6))):
            result = run_stored(bool, a, b, rng.choice(["n", "t"], 2), precision=None)
        assert_product(result, a, b)


def loads_vectors(plan):
    return is_direct(plan) and any(x.vector > 1 for x in fragments(plan.problem, plan.tile))


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_any_plan_that_loads_vectors_is_exact(layout):
    for seed in range(24 if ON_GPU else 6):
        rng = np.random.default_rng([seed, *layout.encode()])
        dtype, units = ["bfloat16", "float16", "float32"][seed % 3], rng.choice([2, 4, 8], 3)
        m, n, k = units * np.ceil(rng.permutation([2, 5, 40]) ** rng.random(3)).astype(int)
        batch = (3,) * (seed % 2)
        a = integers(*batch, m, k, dtype=dtype, limit=2)
        b = integers(*batch, k, n, dtype=dtype, seed=1, limit=2)
        with one_plan(loads_vectors, pick=int(rng.integers(10**6))):
            assert_product(run_stored(bool, a, b, layout, precision=None), a, b)


@pytest.mark.emulator
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_operands_that_start_inside_a_vector_give_the_same_bits(instruments, layout):
    rng = np.random.default_rng(0)
    a, b = (jnp.asarray(rng.standard_normal(x), "float32") for x in [(3, 12, 44), (3, 44, 8)])
    results = []
    for instruments.misalignment in (0, 4):
        with one_plan(lambda x: loads_vectors(x) and x.tile[:3] == (4, 2, 4)):
            results.append(np.asarray(run_stored(bool, a, b, layout)))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], np.float64(a) @ np.float64(b), atol=1e-4)


@pytest.mark.parametrize("slices", [1, 4, 64])
@pytest.mark.parametrize("run", [1, 4])
def test_a_nan_reaches_no_other_matrix_and_no_other_row(slices, run):
    k = run * (2 * slices + 1)
    a, b = integers(3, 7, k), integers(3, k, 5, seed=1)
    a, b = a.at[1].set(jnp.nan).at[2, 6].set(jnp.inf), b.at[1].set(jnp.nan)
    wanted = one_plan(lambda x: is_direct(x) and x.tile[:4] == (4, 1, slices, run))
    with wanted, np.errstate(invalid="ignore"):
        assert_product(jax.jit(lambda a, b: matmul(a, b))(a, b), a, b)


@pytest.mark.parametrize("width", [2, 8])
@pytest.mark.parametrize("misalignment", [0, 4])
def test_a_thread_stores_vectors_if_the_result_is_aligned(request, width, misalignment):
    if not ON_GPU:
        request.getfixturevalue("instruments").misalignment = misalignment
    a, b = integers(3, 7, 3, dtype="bfloat16"), integers(3, 3, 24, dtype="bfloat16", seed=1)
    with one_plan(lambda x: is_direct(x) and x.tile[:2] == (4, width)):
        assert_product(jax.jit(lambda a, b: matmul(a, b))(a, b), a, b)


def test_a_batch_may_lie_between_the_rows_and_k():
    a, b = integers(9, 5, 7, dtype="bfloat16"), integers(7, 5, 11, dtype="bfloat16")
    numbers, options = (((2,), (0,)), ((1,), (1,))), {"implementation": "cuda"}
    with one_plan(is_direct):
        result = jax.jit(lambda a, b: jc.dot_general(a, b, numbers, **options))(a, b)
    assert_product(result, a.swapaxes(0, 1), b.swapaxes(0, 1))
