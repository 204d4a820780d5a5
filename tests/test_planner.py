"""The planner has a sound plan for any problem on any card."""

import dataclasses

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.shapes import dense_problem, large_problem
from jax_cutlass._src.launch.launches import launches, workspace_floats
from jax_cutlass._src.launch.params import Offset, Pointer, pack
from jax_cutlass._src.model.card import CARDS
from jax_cutlass._src.model.plan import HopperPlan, TiledPlan
from jax_cutlass._src.planning.cost import CostModel
from jax_cutlass._src.planning.planner import candidates, usual_kernels
from jax_cutlass._src.planning.tiny import tiny_plans

extents = st.integers(0, 20).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))
shapes = st.tuples(*[extents] * 4, st.booleans(), st.booleans()).filter(
    lambda shape: shape[0] * shape[1] * shape[3] < 2**35
)
numerics = st.sampled_from([("float32", False), ("float32", True), ("bfloat16", True)])


@settings(max_examples=300)
@given(shapes, numerics, st.sampled_from(list(CARDS.values())) | st.just(CARDS[90]), st.booleans())
def test_every_candidate_can_be_launched(shape, numerics, card, batch_invariant):
    problem = dense_problem(shape, *numerics)
    plans = candidates(problem, card, batch_invariant)
    assert plans
    for plan in plans:
        assert 0 < CostModel().cycles(problem, plan, card) < float("inf")
        assert 4 * sum(workspace_floats(problem, plan)) <= 2**25
        if isinstance(plan, TiledPlan | HopperPlan):
            assert (
                (plan.splits - 1) * plan.split_depth < problem.k <= plan.splits * plan.split_depth
            )
        for launch in launches(problem, plan):
            assert 0 < launch.grid[0] < 2**31
            assert 0 < launch.grid[1] < 2**16
            assert 4 * launch.shared_floats < card.shared_bytes
            assert len(pack(launch.params)[0]) <= 4096


@given(shapes, numerics)
def test_the_wheel_has_the_kernels_of_plain_products(shape, numerics):
    *_, a_along_k, b_along_k = shape
    assume(a_along_k or not b_along_k or numerics[0] == "float32")
    problem, usual = dense_problem(shape, *numerics), set(usual_kernels(CARDS[90]))
    for plan in candidates(problem, CARDS[90]):
        assert {launch.kernel for launch in launches(problem, plan)} <= usual


def test_a_card_with_more_sms_gets_more_splits():
    problem = dense_problem((128, 128, 2**18, 1, True, False))

    def blocks(sms):
        card = dataclasses.replace(CARDS[90], sms=sms)
        plan = min(candidates(problem, card), key=lambda p: CostModel().cycles(problem, p, card))
        x, y, _ = launches(problem, plan)[0].grid
        return x * y

    assert 16 <= blocks(16) < blocks(132)
    assert blocks(132) >= 120


@pytest.mark.parametrize(
    ("sizes", "b", "blocks_ahead"),
    [
        ((8, 8, 8), {}, 4),
        ((1, 64, 24), {}, 2),
        ((1, 64, 64), {}, None),
        ((1, 64, 64), {"dtype": "bfloat16"}, 2),
        ((1, 64, 64), {"batch_strides": (0,)}, 4),
        ((19, 19, 60), {}, None),
        ((20, 20, 60), {}, 2),
    ],
)
def test_tiny_blocks_prefetch_less_the_more_they_load(sizes, b, blocks_ahead):
    card, problem = CARDS[90], dense_problem((*sizes, 100_000, True, False))
    problem = dataclasses.replace(problem, b=dataclasses.replace(problem.b, **b))
    leads = {plan.lead for plan in tiny_plans(problem, card) if plan.block_matrices == 4}
    assert leads == {4 * blocks_ahead * card.sms if blocks_ahead else problem.matrices}


def test_parameters_are_aligned_as_in_c():
    packed, slots, _ = pack((1, (2, Offset(-1), 3), 4, Pointer(5)))
    words = [int.from_bytes(packed[i : i + 4], "little") for i in range(0, len(packed), 4)]
    assert words == [1, 0, 2, 0, 2**32 - 1, 2**32 - 1, 3, 0, 4, 0, 0, 0]
    assert slots == [(40, 5)]


def test_a_fused_result_counts_with_its_own_width():
    shape = (4096, 4096, 4096, 1, True, False)
    plain, fused = (large_problem(shape, number, CARDS[90]) for number in (0, 1))
    assert fused.fusion
    assert (fused.moved_bytes, fused.streams) == (plain.moved_bytes, False)
