"""What an epilogue means, what of it fuses, and what happens to the rest."""

import functools
import re

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.runtime import cache, nvrtc
from tests.strategies import dot_cases
from tests.support import (
    assert_close,
    assert_same,
    copies,
    dot_general,
    exact,
    integers,
    kernel_calls,
    large_results,
    matmul,
    normal,
    only_plans,
    tiled,
    tiny,
)

A, B = integers(21, 9), integers(9, 36)
PRODUCT = jnp.asarray(exact(A) @ exact(B), jnp.float32)

ACTIVATIONS = """celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid mish
relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""


@pytest.mark.parametrize(
    "activation",
    [
        *(pytest.param(getattr(jax.nn, name), id=name) for name in ACTIVATIONS.split()),
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: jax.nn.log1mexp(jnp.abs(x) + 0.1),
        lambda x: getattr(lax, "polynomial", lambda x, c: 1 + x * (5 + 2 * x))(x, [1.0, 5.0, 2.0]),
    ],
)
def test_activations_and_their_derivatives_fuse(activation):
    a, b, bias = integers(21, 9) / 4, integers(9, 36) / 4, integers(36) / 8

    def fused(a, b, bias):
        return matmul(a, b, epilogue=lambda acc: activation(acc + bias))

    def plain(a, b, bias):
        return activation(jnp.matmul(a, b, precision="highest") + bias)

    def with_gradients(fn):
        return lambda *args: (fn(*args), jax.grad(lambda *x: fn(*x).sum(), (0, 1, 2))(*args))

    assert_close(*(jax.jit(with_gradients(fn))(a, b, bias) for fn in (fused, plain)))
    assert "XLA" not in str(jc.explain(with_gradients(fused), a, b, bias))


def test_the_classic_case_is_one_kernel_and_nothing_else():
    def gemm(a, b, c, alpha, beta):
        return matmul(a, b, epilogue=lambda acc: alpha * acc + beta * c)

    args = (A, B, integers(21, 36), 2.0, -3.0)
    assert_same(jax.jit(gemm)(*args), 2 * PRODUCT - 3 * args[2])
    assert kernel_calls(gemm, *args) == 1
    assert large_results(gemm, *args) == 1


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, p, q, c: p[:, None] + q[None, :] - 2 * acc,
        lambda acc, p, q, c: acc * jnp.exp2(p).reshape(21, 1) + q.sum(),
        lambda acc, p, q, c: jnp.where(jnp.arange(21)[:, None] >= jnp.arange(36), acc, -jnp.inf),
        lambda acc, p, q, c: jnp.triu(acc, 3) + jnp.eye(21, 36),
        lambda acc, p, q, c: acc + lax.broadcasted_iota(jnp.int32, acc.shape, 1) // 5,
        lambda acc, p, q, c: jnp.clip(acc, -3, c.T) + jnp.broadcast_to(q, acc.shape),
        lambda acc, p, q, c: acc + np.arange(36, dtype=np.float32),
    ],
)
def test_nothing_is_expanded_to_the_results_size(epilogue):
    def fused(a, b, *arrays):
        return matmul(a, b, epilogue=lambda acc: epilogue(acc, *arrays))

    arrays = (integers(21), integers(36), integers(36, 21))
    assert_close(jax.jit(fused)(A, B, *arrays), epilogue(PRODUCT, *arrays))
    assert large_results(fused, A, B, *arrays) == 1


@settings(max_examples=30)
@given(dot_cases(), st.data())
def test_an_array_may_vary_along_any_axes_of_the_result(case, data):
    lhs, rhs = integers(*case.lhs), integers(*case.rhs, seed=1)
    product = lax.dot_general(lhs, rhs, case.numbers)
    shape = [data.draw(st.sampled_from([1, size])) for size in product.shape]
    order = data.draw(st.permutations(range(product.ndim)))
    stored = integers(*shape, limit=100).transpose(np.argsort(order))

    def fused(lhs, rhs, stored):
        array = stored.transpose(order)
        return dot_general(lhs, rhs, case.numbers, epilogue=lambda acc: acc + array)

    assert_same(jax.jit(fused)(lhs, rhs, stored), product + stored.transpose(order))


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float64", "float8_e5m2"],
)
def test_captured_arrays_of_any_real_dtype(dtype):
    with jax.enable_x64(dtype.endswith("64")):
        row, full = (jnp.abs(integers(*shape)).astype(dtype) for shape in [(36,), (21, 36)])

        def epilogue(acc):
            return acc * row.astype(acc.dtype) + full.astype(acc.dtype)

        assert_same(matmul(A, B, epilogue=epilogue), epilogue(PRODUCT))
        assert "XLA" not in str(jc.explain(lambda: matmul(A, B, epilogue=epilogue)))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_value_is_read(dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).reshape(16, 16)
    ones = jnp.full((16, 16), 0.25)
    result = matmul(ones, ones, epilogue=lambda acc: acc * jnp.asarray(values).astype("float32"))
    assert_same(result, values.astype(np.float32))


def test_explain_names_an_array_of_the_results_size_that_xla_must_make():
    def flipped(c):
        return matmul(A, B, epilogue=lambda acc: acc + c[::-1])

    assert_same(flipped(PRODUCT), PRODUCT + PRODUCT[::-1])
    assert "reads a full array that XLA makes by rev" in str(jc.explain(flipped, PRODUCT))


def check_plan(wanted, m, n, k, *, pair=False, dtype="float32", turned=False):
    a, bias, full = integers(3, m, k, dtype=dtype), integers(n), integers(3, m, n)
    weights = [integers(3, k, n, dtype=dtype, seed=seed) for seed in range(1 + pair)]

    def epilogue(acc, other=2):
        return (acc + bias) * other - full + jnp.arange(m)[:, None]

    def fused(a, stored):
        b = tuple(w.mT if turned else w for w in stored)
        return matmul(a, b, epilogue=epilogue, preferred_element_type="float32")

    with only_plans(wanted):
        result = jax.jit(fused)(a, [w.mT if turned else w for w in weights])
    assert_same(result, epilogue(*(jnp.asarray(exact(a) @ exact(w), "float32") for w in weights)))


@pytest.mark.parametrize("tile", simt.TILES[1], ids=lambda t: f"{t.m}x{t.n}x{t.k}")
def test_every_tile_fuses(tile):
    for spare in (4, 3):
        check_plan(tiled(tile), tile.m + spare, tile.n + spare, 2 * tile.k)


@pytest.mark.parametrize("tile", [tile for tile in simt.TILES[1] if tile.n >= 64])
@pytest.mark.parametrize(
    ("turned", "dtype"), [(False, "float32"), (True, "float32"), (True, "bfloat16")]
)
def test_every_wide_tile_takes_a_pair(tile, turned, dtype):
    for spare in (4, 3):
        sizes = (tile.m + spare, tile.n // 2 + spare, 2 * tile.k + spare)
        check_plan(tiled(tile), *sizes, pair=True, dtype=dtype, turned=turned)


@pytest.mark.parametrize("pair", [False, True])
def test_split_k_applies_the_epilogue_once_to_the_whole_sum(pair):
    check_plan(tiled(split=True), 9, 13, 700, pair=pair)


@pytest.mark.parametrize("n", [8, 5])
def test_tiny_matrices_fuse(n):
    check_plan(tiny(), 6, n, 7)


@pytest.mark.emulator
@pytest.mark.parametrize("wanted", [tiled(), tiny()])
def test_captured_arrays_may_start_anywhere(instruments, wanted):
    instruments.misalignment = 4
    check_plan(wanted, 8, 8, 8)


def test_a_pair_of_weights_is_one_kernel_and_is_not_copied():
    def gated(x, gate, up):
        return matmul(x, (gate, up), epilogue=lambda g, u: jax.nn.silu(g) * u)

    x, gate, up = normal(4, 10, 24), normal(24, 72), normal(24, 72, seed=1)
    assert_close(gated(x, gate, up), jax.nn.silu(exact(x) @ exact(gate)) * (exact(x) @ exact(up)))
    assert kernel_calls(gated, x, gate, up) == 1
    assert copies(gated, x, gate, up) == []


@pytest.mark.parametrize(
    "weights",
    [
        lambda w: (w, (2 * w).astype("bfloat16")),
        lambda w: (lax.optimization_barrier(w.T).T, 2 * w),
        lambda w: (w[:, 0], 2 * w[:, 1]),
    ],
)
def test_weights_that_are_unlike_or_vectors_still_pair(weights):
    result = jax.jit(lambda a, w: matmul(a, weights(w), epilogue=jnp.subtract))(A, B)
    first, second = map(exact, weights(B))
    assert_same(result, np.float32(exact(A) @ (first - second)))


@pytest.mark.parametrize(
    ("operands", "accumulator"),
    [
        ("bfloat16", "float32"),
        ("float8_e4m3fn", "float32"),
        ("int8", "int32"),
        ("uint32", "uint32"),
    ],
)
def test_the_accumulator_is_wide_and_the_result_is_cast_once(operands, accumulator):
    def epilogue(acc):
        assert acc.dtype == accumulator
        return acc - 1020

    # 1025 is past what any of the narrow types holds exactly.
    result = jc.matmul(
        jnp.ones((2, 1025), operands), jnp.ones((1025, 3), operands), epilogue=epilogue
    )
    assert_same(result, jnp.full((2, 3), 5, operands))


def test_an_empty_reduction_gets_its_epilogue():
    bias = integers(128)
    result = matmul(jnp.ones((128, 0)), jnp.ones((0, 128)), epilogue=lambda acc: acc + bias)
    assert_same(result, jnp.tile(bias, (128, 1)))


def test_an_epilogue_may_ignore_the_accumulator():
    assert_same(matmul(A, B, epilogue=lambda acc: jnp.ones(acc.shape, int)), jnp.ones((21, 36)))


def printing(acc):
    jax.debug.callback(lambda _: None, acc)
    return acc + 1


@pytest.mark.parametrize(
    ("epilogue", "obstacle"),
    [
        (lambda acc: jax.nn.softmax(acc / 8), "reduce_max"),
        (lambda acc: jnp.sort(acc * 2) + acc, "sort"),
        (lambda acc: acc.reshape(36, 21).T + 1, "reshape"),
        (lambda acc: lax.cond(A[0, 0] > 0, jnp.abs, jnp.negative, acc), "cond"),
        (
            lambda acc: functools.reduce(lambda x, _: -x, range(301), acc),
            "more than 256 operations",
        ),
        (lambda acc: sum((integers(36, seed=i) for i in range(13)), acc), "more than 12 arrays"),
        (lambda acc: sum(range(65), acc), "more than 64 constants"),
        (printing, "a side effect"),
    ],
)
def test_what_cannot_fuse_runs_in_xla_or_raises(epilogue, obstacle):
    def product(a, b):
        return jc.matmul(a, b, epilogue=epilogue, precision="highest")

    assert_close(product(A, B), epilogue(PRODUCT))
    assert kernel_calls(product, A, B) == 1
    assert re.search(f"kernel jc_.*XLA finishes .* uses {obstacle}", str(jc.explain(product, A, B)))
    with pytest.raises(ValueError, match=f"epilogue uses {obstacle}.*apply that to the result"):
        jax.eval_shape(lambda: matmul(A, B, epilogue=epilogue))


def test_the_largest_epilogue_fits_a_kernels_parameters():
    """Each array skips every other axis, which takes the most runs to describe."""
    a, b = integers(*[2] * 7, 3), integers(3, 4)
    arrays = [integers(*[2, 1] * 4, seed=seed) for seed in range(7)]

    def epilogue(acc):
        return sum(range(64), sum(arrays, acc))

    assert_same(matmul(a, b, epilogue=epilogue), epilogue(jnp.matmul(a, b)))


def test_explain_names_the_fused_operations():
    line = str(jc.explain(lambda: matmul(A, (B, B), epilogue=lambda g, u: jnp.tanh(g) * u)))
    assert line.startswith("f32[21,9] x (f32[9,36], f32[9,36]) -> f32[21,36]: kernel jc_simt")
    assert line.endswith("fuses tanh mul, no copies")


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    ("b", "epilogue", "error", "report"),
    [
        (B, lambda acc: acc + jnp.ones((2, 1, 1)), ValueError, r"but returns \(2, 21, 36\)"),
        (B, lambda acc: (acc, "gelu"), TypeError, "must return arrays, not str"),
        (B, lambda acc: None, TypeError, "must return arrays, not None"),
        (B, "gelu", TypeError, "must be a function of the accumulator, not 'gelu'"),
        ((B, B), None, TypeError, "a pair of weights needs an epilogue"),
        ((B, B), lambda acc: acc, TypeError, "takes 1 positional argument but 2 were given"),
        ((B, B[:, 1:]), jnp.add, ValueError, r"one shape, not \(9, 36\) and \(9, 35\)"),
        ((B, B, B), jnp.add, ValueError, "one array of weights or a pair, not 3"),
    ],
)
def test_bad_epilogues_name_their_fault(b, epilogue, error, report, implementation):
    with pytest.raises(error, match=report):
        jc.matmul(A, b, epilogue=epilogue, implementation=implementation)


def test_a_new_lambda_or_a_new_scalar_compiles_nothing(caplog):
    def call(scale):
        return matmul(A, B, epilogue=lambda acc: jax.nn.relu(acc) * scale)

    two, three = jnp.float32(2), jnp.float32(3)
    call(two)
    with jax.log_compiles():
        result = call(three)
    assert "Compiling" not in caplog.text
    assert_same(result, 3 * jnp.maximum(PRODUCT, 0))


def test_eager_calls_tell_bodies_apart():
    for epilogue in (lambda x: x + 1, lambda x: x + 2, lambda x: x - 2, lambda x: 2 - x):
        assert_same(matmul(A, B, epilogue=epilogue), epilogue(PRODUCT))


def test_a_second_process_or_a_new_constant_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_89")
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path))

    def lower(scale):
        cache.kernel_binary.cache_clear()
        traced = jax.jit(lambda: matmul(A, B, epilogue=lambda x: jnp.cos(x * scale) + 2)).trace()
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    first = lower(2.0)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: pytest.fail("compiled again"))
    assert lower(2.0) == first != lower(0.25)


def test_a_users_names_stay_out_of_the_kernel():
    def hostile(acc):
        return jax.ad_checkpoint.checkpoint_name(acc + 1, '"; #error')

    hostile.__name__ = "}; #error"
    assert_same(matmul(A, B, epilogue=jax.jit(hostile)), PRODUCT + 1)
