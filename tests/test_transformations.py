"""Under JAX's transformations products stay on our kernels, and give what `jnp.matmul` gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from tests.strategies import dot_cases
from tests.support import assert_same, copies, dot_general, integers, kernel_calls, matmul

reference = functools.partial(jnp.matmul, precision="highest")


def check(program, *args):
    """`program` takes a matmul and returns a function. Returns how many kernel calls it has."""
    assert_same(jax.jit(program(matmul))(*args), jax.jit(program(reference))(*args))
    return kernel_calls(program(matmul), *args)


def squares(product):
    return lambda a, b: jnp.sum(product(a, b) ** 2)


def test_eager_calls_and_their_gradients_need_no_jit():
    a, b = integers(9, 5), integers(5, 7)
    expected = jax.grad(squares(reference), (0, 1))(a, b)
    assert_same(jax.grad(squares(matmul), (0, 1))(a, b), expected)
    with jax.disable_jit():
        assert_same(jax.grad(squares(matmul), (0, 1))(a, b), expected)


def test_grad_runs_three_kernels_and_copies_nothing():
    a, b = integers(4, 10, 24), integers(24, 36)
    assert check(lambda product: jax.grad(squares(product), (0, 1)), a, b) == 3
    pull_back = lambda a, b, cotangent: jax.vjp(matmul, a, b)[1](cotangent)  # noqa: E731
    assert copies(pull_back, a, b, integers(4, 10, 36)) == []


@given(dot_cases())
def test_gradients_hold_for_any_dimension_numbers(case):
    def gradients(dot):
        return jax.jit(jax.grad(squares(lambda a, b: dot(a, b, case.numbers, "highest")), (0, 1)))

    lhs, rhs = integers(*case.lhs, limit=2), integers(*case.rhs, limit=2, seed=1)
    assert_same(gradients(dot_general)(lhs, rhs), gradients(lax.dot_general)(lhs, rhs))


def test_gradients_sum_over_broadcast_axes():
    a, b = integers(3, 1, 4, 5), integers(2, 5, 6)
    assert check(lambda product: jax.grad(squares(product), (0, 1)), a, b) == 3


@pytest.mark.parametrize("dtypes", [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_each_gradient_has_its_operands_dtype(dtypes):
    a, b = integers(6, 4, dtype=dtypes[0], limit=1), integers(4, 5, dtype=dtypes[1], limit=1)
    assert check(lambda product: jax.grad(squares(product), (0, 1)), a, b) == 3


def test_jvp_takes_either_tangent_or_both():
    a, b, da, db = integers(6, 4), integers(4, 5), integers(6, 4, seed=1), integers(4, 5, seed=1)
    assert check(lambda product: lambda: jax.jvp(product, (a, b), (da, db))) == 3
    assert check(lambda product: lambda: jax.jvp(lambda a: product(a, b), (a,), (da,))) == 2


@pytest.mark.parametrize("derive", [jax.hessian, lambda f, n: jax.jacrev(jax.jacrev(f, n), n)])
def test_second_derivatives(derive):
    assert check(lambda product: derive(squares(product), (0, 1)), integers(3, 2), integers(2, 4))


def test_linear_transpose():
    b = integers(4, 5)

    def program(product):
        return jax.linear_transpose(lambda a: product(a, b), jnp.zeros((3, 4)))

    assert check(program, integers(3, 5)) == 1


_in_axes = st.tuples(*[st.sampled_from([None, 0, 1, 2])] * 2).filter(lambda a: a != (None, None))


@given(st.lists(st.tuples(_in_axes, st.integers(0, 2)), min_size=1, max_size=3))
def test_vmap_takes_any_axes_at_any_depth(levels):
    shapes = [[5, 6], [6, 7]]
    for level, (axes, _) in enumerate(levels):
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape.insert(axis, 2 + level)

    def program(product):
        return functools.reduce(lambda fn, level: jax.vmap(fn, *level), levels, product)

    assert check(program, integers(*shapes[0]), integers(*shapes[1])) == 1


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_vmap_shares_an_unbatched_operand(in_axes):
    a, b = (integers(*[12] * (axis == 0), 40, 40) for axis in in_axes)
    assert check(lambda product: jax.vmap(product, in_axes), a, b) == 1
    assert copies(jax.vmap(matmul, in_axes), a, b) == []


def test_per_example_gradients():
    def program(product):
        return jax.vmap(jax.grad(squares(product), 1), (0, None))

    assert check(program, integers(5, 3, 4), integers(4, 6)) == 2


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint])
def test_scan_over_stacked_weights_differentiates(wrap):
    def program(product):
        layer = wrap(lambda x, w: (product(x, w), None))
        return jax.grad(lambda x, weights: lax.scan(layer, x, weights)[0].sum(), (0, 1))

    # Odd sizes, so that the slices start at unaligned addresses.
    assert check(program, integers(3, 5, limit=2), integers(3, 5, 5, limit=2)) >= 3


def test_cond_and_while_loop():
    def program(product):
        def step(i, x):
            return lax.cond(i % 2 == 0, lambda: product(x, x.T), lambda: x + 1)

        return lambda x, steps: lax.fori_loop(0, steps, step, x)

    assert check(program, integers(4, 4, limit=1), 3) == 1


@pytest.mark.parametrize(
    ("a_spec", "b_spec", "out_spec"),
    [(P("x"), P(), P("x")), (P(), P(None, "x"), P(None, "x")), (P(None, "x"), P("x"), P())],
)
def test_shard_map_gives_right_gradients_to_replicated_operands(a_spec, b_spec, out_spec):
    mesh = Mesh(np.array(jax.devices()), ("x",))

    def program(product):
        def local(a, b):
            return lax.psum(product(a, b), "x") if out_spec == P() else product(a, b)

        sharded = jax.shard_map(local, mesh=mesh, in_specs=(a_spec, b_spec), out_specs=out_spec)
        return jax.value_and_grad(squares(sharded), (0, 1))

    assert check(program, integers(8, 16, limit=2), integers(16, 24, limit=2)) == 3
