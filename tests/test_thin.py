"""The kernel for thin products, in every form, whether or not the planner would choose it."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels.families.thin import ThinPlan, tiles
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    exact,
    integers,
    matmul,
    normal,
    one_plan,
    only_plans,
)

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("default_planner"),
]

KINDS = [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest")]
FORMS = {
    "from registers": lambda x: x.tile.slices == x.tile.stages == 1 and not x.tile.stages_result,
    "staged": lambda x: x.tile.stages_result,
    "slices": lambda x: x.tile.slices > 1 and x.splits == 1,
    "loop": lambda x: x.tile.stages > 1 and x.splits == 1,
    "splits": lambda x: x.splits > 1,
}
SIZES = {"from registers": (19, 22, 13), "staged": (37, 75, 5)}


@contextlib.contextmanager
def thin_plan(wanted=lambda plan: True, pick=0):
    chosen = one_plan(lambda plan: isinstance(plan, ThinPlan) and wanted(plan), pick)
    # Otherwise only large products would ever pass their results through shared memory.
    with chosen, mock.patch.object(tiles, "_TINY_BYTES", 0):
        yield


def run(a, b, layout="nn", precision=None, **options):
    """An operand whose letter is "t" is stored transposed."""

    def turned(a, b):
        return a.mT if layout[0] == "t" else a, b.mT if layout[1] == "t" else b

    return jax.jit(lambda *xs: matmul(*turned(*xs), precision, **options))(*turned(a, b))


def operands(dtype, m, n, k, batch=(), shares_b=False):
    a = integers(*batch, m, k, dtype=dtype, limit=2)
    return a, integers(*(() if shares_b else batch), k, n, dtype=dtype, seed=1, limit=2)


@pytest.mark.parametrize("group", range(12 if ON_GPU else 4))
def test_any_plan_is_exact_at_any_size(group):
    for seed in range(group * (40 if ON_GPU else 8), (group + 1) * (40 if ON_GPU else 8)):
        rng, (dtype, precision) = np.random.default_rng(seed), KINDS[seed % 4]
        drawn = rng.permutation([12, 100, 9000 if ON_GPU else 700]) ** rng.random(3) ** 0.4
        units = rng.choice([1, 1, 2, 8], 3)
        m, n, k = (np.ceil(drawn / units).astype(int) * units).tolist()
        batch = (int(2e4 / (m * n + m * k + n * k) * rng.random()) + 2,) * (seed % 3 == 0)
        a, b = operands(dtype, m, n, k, batch, shares_b=rng.random() < 0.2)
        with thin_plan(pick=int(rng.integers(10**6))):
            assert_product(run(a, b, rng.choice(["n", "t"], 2), precision), a, b)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "precision"), KINDS[::3])
def test_a_nan_reaches_no_other_matrix_and_no_other_row(form, dtype, precision):
    """Whole vectors bring in the neighbours of a line, which must count for nothing."""
    a, b = operands(dtype, *SIZES.get(form, (9, 11, 1001)), batch=(3,))
    a, b = a.at[1].set(jnp.nan).at[2, 4].set(jnp.inf), b.at[1].set(jnp.nan)
    with thin_plan(FORMS[form]), np.errstate(invalid="ignore"):
        assert_product(run(a, b, "nt", precision), a, b)


@pytest.mark.emulator
@pytest.mark.parametrize("form", FORMS)
def test_buffers_may_start_anywhere(instruments, form):
    instruments.misalignment = 4
    a, b = operands("bfloat16", *SIZES.get(form, (16, 16, 1000)))
    with thin_plan(FORMS[form]):
        assert_product(run(a, b, preferred_element_type="float32"), a, b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_slices_of_a_stack_may_start_inside_a_vector(dtype):
    a, b = operands(dtype, 5, 3, 7, batch=(6,))
    with thin_plan():
        products = jax.jit(lambda a, b: jax.lax.map(lambda x: matmul(*x), (a, b)))(a, b)
    assert_product(products, a, b)


@pytest.mark.every_case
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "highest"), ("bfloat16", None)])
def test_a_partial_result_may_start_inside_a_vector(dtype, precision):
    a, b = operands(dtype, 35, 41, 600)
    with thin_plan(lambda plan: plan.splits > 1 and plan.tile.stages_result):
        assert_product(run(a, b, "nn", precision), a, b)


def test_a_batch_may_lie_between_the_rows_and_k():
    a, b = integers(9, 5, 7, dtype="bfloat16"), integers(7, 5, 11, dtype="bfloat16")
    numbers, options = (((2,), (0,)), ((1,), (1,))), {"implementation": "cuda"}
    with thin_plan():
        result = jax.jit(lambda a, b: jc.dot_general(a, b, numbers, **options))(a, b)
    assert_product(result, a.swapaxes(0, 1), b.swapaxes(0, 1))


def test_float32_is_rounded_to_tf32_and_not_truncated():
    a = np.full((16, 16), 1 + 0.75 * 2**-10, np.float32)
    with thin_plan(lambda plan: plan.tile.uses_mma):
        assert_same(run(a, np.eye(16, dtype=np.float32)), np.full_like(a, 1 + 2**-10))


@pytest.mark.parametrize("sizes", [(1, 300, 200), (300, 1, 200), (200, 300, 1), (1, 1, 9000)])
def test_a_product_with_a_vector_keeps_float32_as_in_xla(sizes):
    (m, n, k), fine = sizes, np.float32(1 + 2**-20)
    a, b = np.eye(m, k, dtype=np.float32) * fine, np.ones((k, n), np.float32)
    assert_product(run(a, b), a, b)


def test_each_element_is_within_the_rounding_bound():
    a, b = normal(5, 3000), normal(3000, 7, seed=1)
    error = np.abs(exact(run(a, b, precision="highest")) - exact(a) @ exact(b))
    assert (error <= 2.0**-21 * (np.abs(exact(a)) @ np.abs(exact(b)))).all()


def test_a_batch_invariant_product_applies_its_function():
    (a, b), bias, full = operands("bfloat16", 5, 35, 300, (3,)), integers(35), integers(3, 5, 35)

    def epilogue(acc):
        return jnp.maximum(acc + bias, 0) - full

    with thin_plan():
        result = run(a, b, epilogue=epilogue, batch_invariant=True)
    assert_same(result, epilogue(jnp.float32(exact(a) @ exact(b))).astype("bfloat16"))


@pytest.mark.parametrize(("dtype", "precision"), KINDS)
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_batch_invariant_rows_have_the_bits_of_the_other_kernels(dtype, precision, layout):
    """On a GPU, this shows that mma.sync and wgmma round alike, at any exponent."""
    if ON_GPU:
        sizes, picks = (64, 1000, 4099 if layout == "nn" else 699), range(0, 70, 7)
    else:
        sizes, picks = (9, 12, 1099 if precision else 75), (0, 35)
    assert_invariant(dtype, precision, layout, sizes, [thin_plan(pick=pick) for pick in picks])


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("dtype", "precision", "layout", "k"),
    [
        ("float32", "highest", "nn", 512),
        ("float32", "highest", "nt", 770),
        ("float32", "highest", "tn", 1099),
        ("float32", None, "nn", 2048),
        ("bfloat16", None, "nt", 2053),
        ("float16", None, "tt", 3101),
    ],
)
def test_slices_sum_segments_in_the_order_of_the_other_kernels(dtype, precision, layout, k):
    picks = range(6 if ON_GPU else 2)
    plans = [thin_plan(lambda plan: plan.tile.slices > 1, pick) for pick in picks]
    assert_invariant(dtype, precision, layout, (3, 24, k), plans)


def assert_invariant(dtype, precision, layout, sizes, plans):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    low, high = (-24, 12) if dtype == "float16" else (-80, 20)

    def spread(*shape):
        scales = rng.uniform(low, high, (shape[0], 1)) + rng.uniform(-8, 0, shape)
        return jnp.asarray((rng.standard_normal(shape) * 2**scales).astype(jnp.dtype(dtype)))

    a, b = spread(m, k), spread(n, k).T
    options = {"batch_invariant": True, "preferred_element_type": "float32"}
    with only_plans(lambda plan: not isinstance(plan, ThinPlan)):
        theirs = np.asarray(run(a, b, layout, precision, **options))
    for plan in plans:
        with plan:
            ours = np.asarray(run(a, b, layout, precision, **options))
        np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32))


@pytest.mark.gpu
@pytest.mark.large
def test_large_arrays_have_offsets_past_32_bits():
    @jax.jit
    def ends(b):
        rows = (jnp.arange(2**28 + 3, dtype="int32") % 5).astype("bfloat16")
        return matmul(jnp.broadcast_to(rows[:, None], (len(rows), 9)), b)[-5:]

    b = integers(9, 17, dtype="bfloat16", limit=1)
    with thin_plan(lambda plan: plan.tile.m >= 64):
        last = ends(b)
    assert_same(
        last, (np.arange(2**28 - 2, 2**28 + 3)[:, None] % 5 * exact(b).sum(0)).astype(b.dtype)
    )
