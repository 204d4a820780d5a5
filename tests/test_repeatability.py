"""The same call gives the same bits, and with `batch_invariant` so does the same row."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from tests.support import ON_GPU, assert_same, exact, integers, matmul, normal, only_plans, tiled


def test_the_same_call_gives_the_same_bits():
    a, b = normal(40, 3000), normal(3000, 24)
    with only_plans(tiled(split=True)):
        product = jax.jit(lambda a, b: matmul(a, b))
        results = {np.asarray(product(a, b)).tobytes() for _ in range(200 if ON_GPU else 2)}
    assert len(results) == 1


@pytest.mark.gpu
def test_ten_thousand_launches_of_mixed_shapes_keep_their_bits():
    shapes = [
        (1, 2048, 2048),
        (100, 999, 777),
        (4096, 4096, 512),
        (3000, 1152, 64),
        (256, 256, 9000),
    ]
    kinds = [("bfloat16", None), ("float16", jax.nn.gelu), ("float32", None), ("bfloat16", abs)]
    calls = [
        (normal(m, k, dtype=dtype), normal(k, n, dtype=dtype, seed=1), epilogue)
        for m, n, k in shapes
        for dtype, epilogue in kinds
    ]

    @jax.jit
    def products(pairs):
        return [
            matmul(*pair, precision=None, epilogue=call[2])
            for pair, call in zip(pairs, calls, strict=True)
        ]

    @jax.jit
    def count_changes(count, results, first):
        return count + sum((new != old).sum() for new, old in zip(results, first, strict=True))

    pairs = [call[:2] for call in calls]
    changes, first = np.int32(0), products(pairs)
    for _ in range(10_000 // len(calls)):
        changes = count_changes(changes, products(pairs), first).block_until_ready()
    assert changes == 0


@pytest.mark.parametrize(
    ("dtype", "precision", "depth"),
    [
        ("float32", "highest", 200),
        ("float32", "highest", 1030),
        ("float32", None, 200),
        ("bfloat16", None, 200),
    ],
)
def test_batch_invariant_rows_keep_their_bits_in_any_company(dtype, precision, depth):
    rows, columns, depth = (4096, 1024, 5 * depth) if ON_GPU else (300, 12, depth)
    a, b = normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype, seed=1)
    product = functools.partial(
        jc.matmul, b=b, precision=precision, preferred_element_type="float32", batch_invariant=True
    )

    def kernel(count):
        like = jax.ShapeDtypeStruct((count, depth), dtype)
        return re.search(r"kernel .* splits \d+,", str(jc.explain(product, like)))[0]

    # One number of rows for each kernel that the planner chooses.
    counts = {kernel(count): count for count in (*range(1, rows, 16), rows)}
    firsts = [product(a[:count])[0] for count in {1, 2, *counts.values()}]
    firsts += [product(a[0]), jax.vmap(product)(a[:60].reshape(20, 3, -1))[0, 0]]
    assert len({np.asarray(row).tobytes() for row in firsts}) == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "k"),
    [("float32", "highest", 1030), ("float32", None, 3076), ("bfloat16", None, 4104)],
)
def test_batch_invariant_rows_keep_their_bits_whether_or_not_k_is_split(dtype, precision, k):
    a, b = normal(3, 5, k, dtype=dtype), normal(3, k, 8, dtype=dtype, seed=1)
    options = {"preferred_element_type": "float32", "batch_invariant": True}
    assert_same_bits_from_every_plan(
        functools.partial(matmul, precision=precision, **options), a, b
    )


def test_batch_invariant_rows_keep_their_bits_with_quantised_weights():
    a, b = normal(5, 4224, dtype="bfloat16"), normal(4224, 16, dtype="bfloat16", seed=1)
    product = functools.partial(matmul, preferred_element_type="float32", batch_invariant=True)
    assert_same_bits_from_every_plan(product, a, jc.quantize(b, jnp.int4, (128, 1)))


def assert_same_bits_from_every_plan(product, a, b):
    """On the emulator it takes every third, since each is compiled."""
    plans, results = [], []
    with only_plans(lambda plan: plans.append(plan) or True):
        jax.jit(lambda a, b: product(a, b)).lower(a, b)
    tensor_cores = any(plan.problem.tensor_cores for plan in plans)
    forms = [(x.tile, x.splits) for x in plans if x.problem.tensor_cores == tensor_cores]
    forms = list(dict.fromkeys(forms))[:: 1 if ON_GPU else 3]
    assert {splits > 1 for _, splits in forms} == {True, False}
    for form in forms:
        with only_plans(lambda plan, form=form: (plan.tile, plan.splits) == form):
            results.append(np.asarray(jax.jit(lambda a, b: product(a, b))(a, b)))
    assert len({result.tobytes() for result in results}) == 1
    weights = b.dequantize() if isinstance(b, jc.QuantizedArray) else b
    np.testing.assert_allclose(results[0], exact(a) @ exact(weights), atol=0.2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batch_invariant_rows_keep_their_bits_through_an_epilogue(dtype):
    a, b, bias = normal(3, 70, 16, dtype=dtype), normal(16, 32, dtype=dtype), normal(3, 1, 32)
    squares = normal(3, 70, 1) ** 2

    def layer(a, squares, bias):
        def epilogue(acc):
            return jax.nn.gelu(acc * jax.lax.rsqrt(squares + 1e-6) + jnp.tanh(bias))

        return matmul(a, b, epilogue=epilogue, batch_invariant=True)

    firsts = [jax.jit(layer)(a[0, :m], squares[0, :m], bias[0])[0] for m in (1, 70)]
    firsts += [
        jax.jit(layer)(a, squares, bias)[0, 0],
        jax.jit(jax.vmap(layer, (None, None, 0)))(a[0], squares[0], bias)[0, 0],
    ]
    assert len({np.asarray(row).tobytes() for row in firsts}) == 1


def test_batch_invariant_results_keep_their_bits_under_grad():
    a, b = normal(64, 16, dtype="bfloat16"), normal(16, 128, dtype="bfloat16")
    layer = functools.partial(matmul, epilogue=jax.nn.gelu, batch_invariant=True)
    result, _ = jax.jit(functools.partial(jax.vjp, layer))(a, b)
    assert_same(result, jax.jit(layer)(a, b))


def test_batch_invariant_warns_where_xla_runs_a_part_of_the_epilogue():
    a = integers(3, 3)
    with pytest.warns(UserWarning, match="not guaranteed.*epilogue uses reduce_max"):
        jc.matmul(a, a, epilogue=jax.nn.softmax, batch_invariant=True)


def test_batch_invariant_warns_once_where_xla_runs():
    a = integers(3, 3, dtype="int32")
    with pytest.warns(UserWarning, match="batch_invariant=True is not guaranteed") as caught:
        [jc.matmul(a[:rows], a / 2, batch_invariant=True) for rows in (1, 2)]
    assert len(caught) == 1
