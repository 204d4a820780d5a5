"""Kinds of input that have broken other GEMM libraries. The emulator runs them shrunk."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    gpu,
    integers,
    matmul,
    mma,
    only_plans,
    tensor_cores,
    tiled,
    tiny,
)

KERNELS = [tiled, *[tensor_cores, mma] * gpu().has_cp_async]
every_split = pytest.mark.parametrize("split", [kernel(split=True) for kernel in KERNELS])
both_cores = pytest.mark.parametrize("wanted", [kernel() for kernel in KERNELS])


def assert_all(array, value):
    assert bool(jax.jit(lambda array: jnp.all(array == value))(array))


def test_unaligned_float16():
    a, b = jnp.arange(6, dtype="float16").reshape(2, 3), jnp.arange(12, dtype="float16")
    assert matmul(a, b.reshape(3, 4)).tolist() == [[20, 23, 26, 29], [56, 68, 80, 92]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "complex64"])
def test_an_empty_reduction_gives_zeros(dtype):
    product = matmul if "float" in dtype else jc.matmul
    result = product(jnp.ones((128, 0), dtype), jnp.ones((0, 128), dtype))
    np.testing.assert_array_equal(result, jnp.zeros((128, 128), dtype), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", [tiled(), tiny()])
def test_more_matrices_than_a_grids_second_axis_takes(wanted):
    with only_plans(wanted):
        result = jax.jit(lambda a: matmul(a, a.mT))(jnp.ones((65536, 16, 8)))
    assert_all(result, 8)


@pytest.mark.gpu
@pytest.mark.large
@both_cores
def test_a_result_past_32_bit_offsets(wanted):
    a, b = jnp.ones((2, 49152, 8), "bfloat16"), jnp.ones((2, 8, 65536), "bfloat16")
    with only_plans(wanted):
        assert_all(jax.jit(lambda a, b: matmul(a, b))(a, b), 8)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("shape", [(70000, 65536), (2**26 + 5, 8, 8)])
def test_an_operand_past_32_bit_offsets(shape):
    a = jax.jit(lambda: (lax.broadcasted_iota("int32", shape, 0) % 7).astype("bfloat16"))()
    b = jnp.ones((*shape[:-2], shape[-1], 1), "bfloat16")
    result = matmul(a, b, preferred_element_type="float32").reshape(shape[0], -1)
    assert bool(jnp.all(result == (jnp.arange(shape[0]) % 7 * shape[-1])[:, None]))


def test_a_result_wider_than_the_operands():
    with jax.enable_x64():
        a = jnp.array([[1, 2], [3, 4]], jnp.float32)
        result = jc.matmul(a, a.T, preferred_element_type=jnp.float64)
        assert (result.dtype, result.tolist()) == (jnp.float64, [[5, 11], [11, 25]])


def test_highest_precision_keeps_every_bit():
    a, identity = jnp.full((128, 128), 1 + 2.0**-20, jnp.float32), jnp.eye(128)
    assert_same(jc.matmul(a, identity, precision="highest"), a)
    with jax.default_matmul_precision("highest"):
        assert_same(jc.matmul(a, identity), a)


@every_split
def test_partial_sums_stay_in_float32(split):
    rows, columns = (64, 4096) if ON_GPU else (4, 8)
    a = jnp.tile(jnp.repeat(jnp.array([1, -1], "bfloat16"), 7168).at[0].set(2), (rows, 1))
    with only_plans(split):
        assert_all(jax.jit(lambda: matmul(a, jnp.ones((14336, columns), "bfloat16")))(), 1)


@both_cores
def test_subnormal_float16_is_not_flushed(wanted):
    a, b = jnp.ones((64, 64), "float16"), jnp.full((64, 64), 2**-15, "float16")
    with only_plans(wanted):
        assert_all(jax.jit(lambda a, b: matmul(a, b))(a, b), 2**-9)


@pytest.mark.gpu  # XLA flushes them on the CPU's threads.
def test_subnormal_float32_is_not_flushed():
    result = matmul(np.ones((5, 4), np.float32), np.full((4, 5), 2.0**-140, np.float32))
    assert (np.asarray(result).view(np.uint32) == 2**11).all()


@every_split
def test_split_k_keeps_no_state_between_calls(split):
    repeats, columns = (1000, 384) if ON_GPU else (3, 8)
    b = jnp.ones((7168, columns), "bfloat16")
    with only_plans(split):
        run = jax.jit(lambda stack: lax.map(lambda a: matmul(a, b), stack))
        for _ in range(3):
            assert_all(run(jnp.ones((repeats, 8, 7168), "bfloat16")), 7168)


@every_split
def test_threads_do_not_share_a_workspace(split):
    repeats, columns = (200, 384) if ON_GPU else (3, 8)
    a, b = jnp.ones((8, 7168), "bfloat16"), jnp.ones((7168, columns), "bfloat16")
    with only_plans(split):
        product = jax.jit(lambda a, b: matmul(a, b)).lower(a, b).compile()
    with ThreadPoolExecutor(2) as pool:
        ones, twos = pool.map(lambda a: [product(a, b) for _ in range(repeats)], [a, 2 * a])
    assert_all(np.stack(ones), 7168)
    assert_all(np.stack(twos), 14336)


@pytest.mark.emulator
def test_a_second_device_loads_its_own_module_once(instruments):
    a, b = integers(9, 5), integers(5, 7)
    for device, loads in [(101, 1), (102, 2), (101, 2), (102, 2)]:
        instruments.device = device
        assert_product(matmul(a, b), a, b)
        assert instruments.module_loads == loads


TOP_K = {
    "of the result": lambda product, x, w: lax.top_k(product(x, w).T, 4)[1],
    "along its columns": lambda product, x, w: lax.top_k(product(x, w), 4, axis=0)[1],
    "approximate": lambda product, x, w: lax.approx_max_k(product(x, w).T, 4)[0],
    "of an operand": lambda product, x, w: (lax.top_k((y := x + 1).T, 4)[1], product(y, w)),
    "before and after": lambda product, x, w: (
        lax.top_k((y := x + 1).T, 4)[1],
        lax.top_k(product(y, w).T, 4)[1],
    ),
}


@pytest.mark.parametrize("program", TOP_K.values(), ids=TOP_K)
def test_top_k_of_a_transposed_array_beside_a_kernel(program, monkeypatch):
    """XLA's GPU kernel for it would take the custom call's layout for a row-major one."""
    x, w = integers(1024, 8), integers(8, 1024)
    ours, theirs = (jax.jit(functools.partial(program, own)) for own in (matmul, jnp.matmul))
    if ON_GPU:
        assert_same(ours(x, w), theirs(x, w))
    else:
        monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90a")
    texts = [fn.trace(x, w).lower(lowering_platforms=("cuda",)).as_text() for fn in (ours, theirs)]
    searches = re.findall(r"(?:chlo.top_k|@ApproxTopK)\((%\w+)", texts[0])
    assert searches
    assert all(
        f"{operand} = stablehlo.custom_call @LayoutConstraint" in texts[0] for operand in searches
    )
    assert "LayoutConstraint" not in texts[1]
