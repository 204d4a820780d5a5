"""Each limit of docs/limits.md. At it our kernels run, and past it they are refused."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.runtime.backend import BACKENDS, Backend
from jax_cutlass._src.runtime.binary import Binary
from jax_cutlass._src.runtime.handler import TARGET
from tests.quantized import E4M3, quantized
from tests.support import assert_equal, exact, gpu, on_hopper, values

pytestmark = pytest.mark.tensor_cores

EXTENT = 2**31 - 2**16
Array = jax.ShapeDtypeStruct


@pytest.fixture
def no_compiler(monkeypatch):
    """For programs that never run."""
    planned = gpu()
    for platform in list(BACKENDS):
        backend = Backend(lambda: planned, lambda *_: Binary.from_cubin(b""))
        monkeypatch.setitem(BACKENDS, platform, backend)


def lowered(product, *args, **options):
    traced = jax.jit(functools.partial(product, **options)).trace(*args)
    return traced.lower(lowering_platforms=("cuda",))


def assert_limit(of_count, most, reason, *, keeps_kernel=False):
    """`of_count` gives a product that takes `implementation`, and then its arguments."""
    product, *args = of_count(most)
    assert TARGET in lowered(product, *args, implementation="cuda").as_text()
    product, *args = of_count(most + 1)
    with pytest.raises(ValueError, match=f"{reason}.*; .*leave implementation out"):
        lowered(product, *args, implementation="cuda")
    assert re.search(f"XLA.*{reason}", str(jc.explain(product, *args)))
    assert (TARGET in lowered(product, *args).as_text()) == keeps_kernel


def min_plus(a, b, **options):
    return jc.semiring_matmul(a, b, multiply=jnp.add, reduce="min", **options)


def ragged(a, b, **options):
    return jc.ragged_dot(a, b[None], np.int32([1]), **options)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (functools.partial(jc.matmul, precision="highest"), "float32"),
        (functools.partial(jc.matmul, precision="TF32_TF32_F32_X3"), "float32"),
        (jc.matmul, "bfloat16"),
        (jc.matmul, "int8"),
        (jc.matmul, E4M3),
        (min_plus, "int32"),
        (ragged, "bfloat16"),
    ],
)
def test_rows_columns_and_values_of_k(no_compiler, product, dtype, axis):
    def of_count(count):
        m, n, k = (count if place == axis else 128 for place in range(3))
        return product, Array((m, k), dtype), Array((k, n), dtype)

    assert_limit(of_count, EXTENT, f"more than {EXTENT} rows")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matrices_in_a_batch(no_compiler, dtype):
    def of_count(count):
        return jc.matmul, *[Array((count, 4, 4), dtype)] * 2

    assert_limit(of_count, EXTENT, f"more than {EXTENT} .* tiles")


def test_groups(no_compiler):
    def of_count(count):
        return jc.ragged_dot, Array((9, 8), "f4"), Array((count, 8, 8), "f4"), Array((count,), "i4")

    assert_limit(of_count, 4096, "more than 4096 groups")


def in_int4(*shape):
    return jax.eval_shape(lambda w: jc.quantize(w, "int4", (128, 1)), Array(shape, "bfloat16"))


@pytest.mark.parametrize(("depth", "most"), [(128, EXTENT // 16), (2**14, EXTENT // 2**7)])
def test_columns_of_quantised_weights(no_compiler, depth, most):
    def of_count(count):
        return jc.matmul, Array((8, depth), "bfloat16"), in_int4(depth, count)

    assert_limit(of_count, most, "quantised matrices so large")


@pytest.mark.hopper
def test_batch_axes_of_quantised_weights(no_compiler):
    def of_count(count):
        weights = in_int4(*(1, 2, 1, 2)[-count:], 128, 8)
        return jc.matmul, Array((2,) * count + (8, 128), "bfloat16"), weights

    assert_limit(of_count, 3, "four batch axes that do not merge")


def repeated(*functions):
    return lambda x, count: functools.reduce(
        lambda x, i: functions[i % len(functions)](x), range(count), x
    )


def with_arrays(x, count):
    return sum((np.full(x.shape[-1:], i, x.dtype) for i in range(count)), x)


FUNCTION_LIMITS = [
    (repeated(jnp.negative), 256, "operations"),
    (repeated(jnp.tanh, jnp.sqrt), 48, "divisions, roots and transcendental functions"),
    (repeated(jnp.sin, jnp.cos, jnp.tan, lambda x: x**x, lambda x: jnp.fmod(x, x)), 8, "calls of"),
    (lambda x, count: sum(range(count), x), 64, "constants"),
]


@pytest.mark.parametrize(("function", "most", "what"), [*FUNCTION_LIMITS, (with_arrays, 12, "arr")])
def test_an_epilogues_size(no_compiler, function, most, what):
    def of_count(count):
        steps = count - (what == "operations")  # Reading the accumulator is one.
        product = functools.partial(jc.matmul, epilogue=lambda acc: function(acc, steps))
        return product, *[Array((64, 64), "float32")] * 2

    assert_limit(of_count, most, f"more than {most} {what}", keeps_kernel=True)


@pytest.mark.parametrize(("function", "most", "what"), FUNCTION_LIMITS)
def test_a_semirings_size(no_compiler, function, most, what):
    def of_count(count):
        steps = count - 3 * (what == "operations")  # Reading both values and adding them.

        def multiply(x, y):
            return function(x + y, steps)

        product = functools.partial(jc.semiring_matmul, multiply=multiply, reduce="max")
        return product, *[Array((64, 64), "float32")] * 2

    assert_limit(of_count, most, f"multiply uses more than {most} {what}")


def test_a_semirings_captured_scalars(no_compiler):
    def product(a, scalars, **options):
        def multiply(x, y):
            return sum(scalars, x + y)

        return jc.semiring_matmul(a, a, multiply=multiply, reduce="max", **options)

    def of_count(count):
        return product, Array((64, 64), "float32"), [Array((), "float32")] * count

    assert_limit(of_count, 12, "multiply uses more than 12 arrays")


def with_biases(rank, count):
    product = functools.partial(jc.matmul, epilogue=lambda acc: with_arrays(acc, count))
    return product, Array((2,) * (rank - 1) + (64,), "float32"), Array((64, 64), "float32")


@pytest.mark.parametrize(("rank", "most"), [(4, 12), (5, 10), (6, 9), (7, 8), (8, 7)])
def test_a_result_with_more_axes_takes_fewer_arrays(no_compiler, rank, most):
    reason = f"more than {most} arrays"
    assert_limit(functools.partial(with_biases, rank), most, reason, keeps_kernel=True)


def test_axes_of_a_result_with_captured_arrays(no_compiler):
    assert_limit(lambda rank: with_biases(rank, 1), 8, "more than 8 axes", keeps_kernel=True)


def test_an_epilogue_that_passes_a_limit_only_under_grad_goes_to_xla():
    def layer(a):
        return jc.matmul(a, a, epilogue=lambda x: repeated(jnp.sin)(x, 8), implementation="cuda")

    def step(a):
        return jax.vjp(layer, a)

    report = str(jc.explain(step, Array((64, 64), "bfloat16")))
    assert re.search("kernel jc_.*XLA finishes .* more than 8 calls", report)


def test_values_that_a_kernel_hands_to_the_rest_of_an_epilogue():
    def explained(count):
        def epilogue(acc):
            return jnp.median(jnp.stack([acc + i for i in range(count)]), 0)

        return str(jc.explain(jc.matmul, *[Array((64, 64), "float32")] * 2, epilogue=epilogue))

    assert "writes 6 arrays" in explained(6)
    assert "uses more than 6 results" in explained(7)


ROWS = (2, 2, 2, 2, 2, 3)


def largest_epilogue(results):
    """Eight arrays whose axes do not merge, 64 constants of eight bytes, and `results` arrays."""
    arrays = [values("bfloat16", 2, 1, 2, 1, 2, 1, 1, seed=seed) for seed in range(8)]

    def epilogue(first, second):
        total = sum(range(64), sum(arrays, first - second).astype("float64")).astype("float32")
        parts = [total, first, second, -total, -first, -second][:results]
        return jnp.concatenate([part.astype("bfloat16") for part in parts], -1)[..., :128]

    return epilogue, sum(map(exact, arrays)) + sum(range(64))


def heaviest_semiring(a, pair, epilogue):
    scalars = [jnp.asarray(i, "float64") for i in range(12)]

    def multiply(x, y):
        return sum(range(64), sum(scalars, (x + y).astype("float64"))).astype("float32")

    return jc.semiring_matmul(a, pair, multiply=multiply, reduce="min", epilogue=epilogue)


# Up to four results have tensor maps, in the kernels that store with TMA.
@pytest.mark.parametrize(
    ("kind", "results"), [("dense", 4), on_hopper("fp8", 4), ("three passes", 6), ("semiring", 6)]
)
def test_the_largest_epilogue_fits_every_kernels_parameters(no_compiler, x64, kind, results):
    dtype = "float32" if kind in ("three passes", "semiring") else "bfloat16"
    # Too many rows for a split of K, whose second kernel would take the epilogue.
    a, b = Array((*ROWS[:-1], 1024, 256), dtype), Array((256, 128), dtype)

    def product(a, b):
        if kind == "fp8":
            a, b = jc.quantize(a, E4M3, (1, 128)), jc.quantize(b, E4M3, (128, 128))
        epilogue, _ = largest_epilogue(results)
        if kind == "semiring":
            return heaviest_semiring(a, (b, b), epilogue)
        precision = "TF32_TF32_F32_X3" if kind == "three passes" else None
        return jc.matmul(a, (b, b), epilogue=epilogue, precision=precision)

    assert re.search(f"splits 1, .*writes {results} arrays", str(jc.explain(product, a, b)))
    jax.jit(product).lower(a, b).compile()  # The handler refuses a record with longer ones.


def test_a_plan_with_too_many_parameters_is_passed_over(monkeypatch):
    monkeypatch.setattr("jax_cutlass._src.lowering.routing.MAX_PARAM_BYTES", 8)
    report = jc.explain(jc.matmul, Array((72, 136), "bfloat16"), Array((136, 88), "bfloat16"))
    assert "XLA, because its kernel's parameters take more than 8 bytes" in str(report)


def test_the_kernel_with_the_most_parameters_is_right(x64):
    a = values("bfloat16", *ROWS, 128)
    (first, x), (second, y) = (quantized(128, 128, codes="uint4", seed=seed) for seed in (0, 1))
    epilogue, added = largest_epilogue(6)
    product = functools.partial(jc.matmul, epilogue=epilogue)
    assert "writes 6 arrays" in str(jc.explain(product, a, (first, second)))
    result = jax.jit(product)(a, (first, second))
    assert_equal(result, (exact(a) @ (x - y) + added).astype("bfloat16"))
