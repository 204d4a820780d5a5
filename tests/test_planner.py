"""The planner has a sound plan for any problem on any GPU."""

import dataclasses
import functools

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.shapes import Shape, large_problem
from jax_cutlass._src.ir.gpu import GPUS
from jax_cutlass._src.kernels.buffers import Result, Workspace
from jax_cutlass._src.kernels.params import Int64, pack
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.planner import candidates, choose
from jax_cutlass._src.kernels.prebuilt import usual_kernels
from jax_cutlass._src.kernels.tiled import TiledPlan

extents = st.integers(0, 20).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))
shapes = st.tuples(*[extents] * 4, st.booleans(), st.booleans()).filter(
    lambda shape: shape[0] * shape[1] * shape[3] < 2**35
)
kinds = st.sampled_from(["float32", "tf32", "bfloat16"])
ANY_SIZES = dataclasses.replace(GPUS[90], compiles_sizes=False)


@settings(max_examples=60)
@given(shapes, kinds, st.sampled_from(list(GPUS.values())) | st.just(GPUS[90]), st.booleans())
def test_every_candidate_can_be_launched(shape, kind, gpu, batch_invariant):
    problem = Shape(*shape, kind).problem()
    gemm = dataclasses.replace(problem.gemm, batch_invariant=batch_invariant)
    plans, _ = candidates(dataclasses.replace(problem, gemm=gemm), gpu)
    assert plans
    for plan in plans[:: 1 + len(plans) // 40]:
        assert 0 < plan.cycles() < float("inf")
        if isinstance(plan, TiledPlan):
            assert (plan.splits - 1) * plan.split_k < problem.k <= plan.splits * plan.split_k
        assert 4 * sum(x.floats for x in plan.buffers() if isinstance(x, Workspace)) <= 2**25
        for launch in plan.launches:
            assert 0 < launch.grid[0] < 2**31
            assert 0 < launch.grid[1] < 2**16
            assert 4 * launch.shared_floats < gpu.shared_bytes
            assert len(launch.packed.data) <= 4096


@functools.cache
def in_the_wheel():
    return set(usual_kernels(GPUS[90]))


@given(shapes, kinds)
def test_the_wheel_has_the_kernels_of_plain_products(shape, kind):
    *_, a_k_major, b_k_major = shape
    assume(min(shape[:3]) > 1 and (a_k_major or not b_k_major or kind != "bfloat16"))
    for plan in candidates(Shape(*shape, kind).problem(), ANY_SIZES)[0]:
        assert {launch.source for launch in plan.launches} <= in_the_wheel()


@settings(max_examples=60)
@given(shapes, kinds)
def test_the_wheel_has_a_batch_invariant_plan_for_any_rows(shape, kind):
    def why_not(plan):
        return None if {x.source for x in plan.launches} <= in_the_wheel() else "not in the wheel"

    m, n, k, batch, a_k_major, b_k_major = shape
    assume(batch * max(m, n) * k < 2**36)  # The operands fit a GPU.
    assume(min(n, k) > 1 and (a_k_major or not b_k_major or kind != "bfloat16"))
    gemm = dataclasses.replace(Shape(*shape, kind).problem().gemm, batch_invariant=True)
    assert isinstance(choose(gemm, ANY_SIZES, why_not), Plan)


def test_a_gpu_with_more_sms_gets_more_splits():
    problem = Shape(128, 128, 2**18, kind="float32").problem()

    def blocks(sms):
        plans, _ = candidates(problem, dataclasses.replace(GPUS[90], sms=sms))
        x, y, _ = min(plans, key=lambda plan: plan.cycles()).launches[0].grid
        return x * y

    assert 16 <= blocks(16) < blocks(132)
    assert blocks(132) >= 120


def test_parameters_are_aligned_as_in_c():
    packed = pack({"a": 1, "b": {"x": 2, "y": Int64(-1), "z": 3}, "c": 4, "d": Result(5)})
    words = [int.from_bytes(packed.data[i : i + 4], "little") for i in range(0, 48, 4)]
    assert words == [1, 0, 2, 0, 2**32 - 1, 2**32 - 1, 3, 0, 4, 0, 0, 0]
    assert (len(packed.data), packed.pointers) == (48, [(40, Result(5))])


def test_a_fused_result_counts_with_its_own_width():
    plain, fused = (large_problem(Shape(4096, 4096, 4096), n) for n in (0, 1))
    assert fused.visitor.is_fused
    assert (fused.array_bytes, fused.exceeds_l2) == (plain.array_bytes, False)
