"""`explain` reports what the lowering then does."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cutlass as jc
from tests.support import assert_product, copies, integers, matmul

highest = functools.partial(jc.matmul, precision="highest")


def like(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def lines(fn, *args, **kwargs):
    report = jc.explain(fn, *args, **kwargs)
    assert isinstance(report, jc.Report)
    return str(report).splitlines()


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (highest, [(300, 70), (70, 200)]),
        (lambda a, b: highest(a.T, b.T), [(70, 300), (200, 70)]),
        (highest, [(5000, 4, 4), (5000, 4, 4)]),
        (jax.grad(lambda a, b: (highest(a, b) ** 2).sum(), (0, 1)), [(64, 4000), (4000, 32)]),
    ],
)
def test_it_names_the_kernels_that_are_lowered(fn, shapes):
    args = [like(*shape) for shape in shapes]
    named = [re.search(r"kernel (\w+)", line)[1] for line in lines(fn, *args)]
    assert named == re.findall(r"jc_(?:simt|tiny)\w+", jax.jit(fn).lower(*args).as_text())


@pytest.mark.parametrize(
    "turn",
    [
        lambda w: w.T,
        lambda w: w.mT,
        lambda w: w.T.T.T,
        lambda w: jnp.swapaxes(w, 0, 1),
        lambda w: jnp.moveaxis(w, 0, 1),
        lambda w: lax.stop_gradient(w.T),
        lambda w: jnp.array(w.T),
        lambda w: w.T.reshape(1, *w.T.shape),
    ],
)
def test_a_transposed_operand_is_a_layout_and_no_copy(turn):
    def product(a, w):
        return highest(turn(a), turn(w))

    a, w = integers(70, 30), integers(20, 70)
    assert re.search("jc_[a-z]+_f32_tt_.*no copies", lines(product, a, w)[0])
    assert copies(product, a, w) == []


@pytest.mark.parametrize(
    ("a", "b", "ours"),
    [
        ((64,), (64, 32), True),
        ((32, 64), (64,), False),
        ((64,), (64,), False),
        ((32, 1), (1, 32), False),
        ((8, 1, 64), (8, 64, 32), True),
        ((8, 32, 64), (8, 64, 1), False),
    ],
)
def test_most_work_on_vectors_defaults_to_xla(a, b, ours):
    assert ("where XLA is faster" not in lines(highest, like(*a), like(*b))[0]) == ours
    assert "kernel jc_" in lines(matmul, like(*a), like(*b))[0]


def test_an_axis_that_broadcasts_hides_no_transpose():
    def scores(q, k):
        return highest(q, k.mT)

    q, k = integers(2, 4, 24, 16), integers(2, 1, 40, 16)
    assert re.search("_nt_.*no copies", lines(scores, q, k)[0])
    assert copies(scores, q, k) == []
    assert_product(jax.jit(scores)(q, k), q, k.mT)


def test_a_transpose_outside_an_inner_jit_is_reported_as_a_copy():
    def product(a, w):
        return jax.jit(highest)(a, w.T)

    a, w = integers(30, 70), integers(20, 70)
    assert lines(product, a, w)[0].endswith("copies rhs for transpose")
    assert copies(product, a, w)


def test_it_says_where_implementation_cuda_would_raise():
    (line,) = lines(matmul, like(2**31, 2), like(2, 2))
    assert ": an error, because it has more than" in line


def test_a_line_has_the_shapes_and_the_plan():
    (line,) = lines(highest, like(64, 100000), b=like(100000, 64))
    assert re.fullmatch(
        r"f32\[64,100000\] x f32\[100000,64\] -> f32\[64,64\]: kernel jc_simt_f32_nn_\w+, "
        r"tile \d+x\d+x\d+, stages \d, slices \d, splits \d\d+, no copies",
        line,
    )


def test_backward_products_inside_scan_are_marked():
    def loss(x, weights):
        return lax.scan(lambda x, w: (highest(x, w), None), x, weights)[0].sum()

    found = lines(jax.grad(loss, (0, 1)), like(8, 16), like(3, 16, 16))
    assert [line.startswith("backward") for line in found] == [False, True, True]


def test_it_reports_a_copy_where_there_is_one():
    def product(a, b):
        return jc.dot_general(a, b, (((0, 2), (0, 1)), ((), ())), "highest")

    a, b = integers(6, 50, 7), integers(6, 7, 9)
    assert lines(product, a, b)[0].endswith("copies lhs")
    assert copies(product, a, b)


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [
        (lambda a, b: jc.matmul(a, b.astype("bfloat16")), jnp.float32, "tensor cores"),
        (highest, jnp.float8_e5m2fnuz, "kernels take floats"),
        (lambda a, b: jc.matmul(a[:8], b[:, :8]), jnp.int32, "its matrices are too small"),
        (functools.partial(highest, implementation="xla"), jnp.float32, "was asked for"),
        (jnp.matmul, jnp.float32, "does not go through jax_cutlass"),
    ],
)
def test_it_gives_the_reason_for_xla(fn, dtype, reason):
    (line,) = lines(fn, like(8, 8, dtype=dtype), like(8, 8, dtype=dtype))
    assert re.search(f": XLA, because .*{reason}", line)


def test_it_plans_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_75")
    # That GPU has neither tf32 nor cp.async.
    assert (
        "stages 2"
        in lines(
            functools.partial(jc.matmul, implementation="cuda"), like(512, 512), like(512, 512)
        )[0]
    )


def test_other_arguments_stay_as_they_are():
    def power(a, count):
        return functools.reduce(matmul, [a] * count)

    assert len(lines(power, like(4, 4), 4)) == 3
    assert lines(power, like(4, 4), count=1) == ["no products"]


@pytest.mark.parametrize(
    ("product", "copy"),
    [
        (lambda x, w: highest(x, tuple(jnp.split(w, 2, -1)), epilogue=jnp.add), "rhs for split"),
        (lambda x, w: highest(x, w[:, ::2]), "rhs for slice"),
        (lambda x, w: highest(x[::-1], w), "lhs for rev"),
        (lambda x, w: highest(jnp.concatenate([x, x]), w), "lhs for concatenate"),
        (lambda x, w: highest(x, w.T.reshape(w.shape)), "rhs for transpose"),
        (lambda x, w: highest(x, w.astype("float16")), "rhs for convert_element_type"),
        (lambda x, w: highest(x[:, :9], w[:9], epilogue=jnp.tanh), "lhs for slice"),
        (lambda x, w: highest(x, w[:, :9], epilogue=lambda a: a + x[:, :9]), "epilogue for slice"),
    ],
)
def test_it_reports_the_copies_that_make_an_operand(product, copy):
    (line,) = lines(product, like(30, 70), like(70, 40))
    assert copy in line
    assert "no copies" not in line


@pytest.mark.parametrize(
    "operand",
    [lambda x: x[1], lambda x: x.reshape(-1, 70), lambda x: jnp.sin(x)[:, ::2], jnp.ones_like],
)
def test_it_reports_no_copy_of_a_view_or_of_what_xla_computes(operand):
    (line,) = lines(lambda x, w: highest(operand(x), w), like(2, 30, 70), like(70, 40))
    assert line.endswith("no copies")


def test_conversions_that_cancel_are_no_copy():
    def loss(x, w, v):
        return jc.matmul(jc.matmul(x, w, epilogue=jax.nn.gelu), v).astype("float32").sum()

    found = lines(jax.grad(loss, (0, 1, 2)), *[like(64, 64, dtype="bfloat16")] * 3)
    assert all(line.endswith("no copies") for line in found)
