"""Each fused operation gives what XLA gives, at special values too."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_cutlass as jc
from tests.operations import FLOAT_GROUPS, INEXACT_GROUPS, INTEGER_GROUPS, casts, unary
from tests.support import exact, integers, matmul

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, -2.5, 3, -3, 30, 300, -4e4, 3e9, -1e19]
SPECIAL += [np.inf, -np.inf, np.nan]


def assert_like(ours, theirs, tolerance, message=""):
    ours, theirs = exact(ours), exact(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 1e6, err_msg=message)
    zeros = (ours == 0) & (theirs == 0)
    np.testing.assert_array_equal(np.signbit(ours)[zeros], np.signbit(theirs)[zeros], message)


def check(operations, values, dtype, tolerance=0.0):
    """One kernel applies operation i to every pair of the values, in matrix i of its batch."""
    with np.errstate(over="ignore"):
        x, y = map(jnp.asarray, np.meshgrid(*[np.array(values, dtype)] * 2))
    size = len(values)

    def as_floats(result):
        """A wide integer takes several."""
        if not jnp.issubdtype(result.dtype, jnp.integer):
            return result.astype("float32")
        return ((result >> shifts.astype(result.dtype)) & 127).astype("float32")

    shifts = jnp.arange(0, 64, 7).reshape(-1, 1, 1, 1)
    zeros = jnp.zeros((len(shifts), len(operations), size, 2), "float32")

    def run(implementation, x, y):
        def epilogue(acc):
            which = lax.broadcasted_iota("int32", acc.shape, 1)
            for number, operation in enumerate(operations):
                acc = jnp.where(which == number, as_floats(operation(x, y)), acc)
            return acc

        return jc.matmul(
            zeros, jnp.zeros((2, size), "float32"), epilogue=epilogue, implementation=implementation
        )

    ours = jax.jit(functools.partial(run, "cuda"))(x, y)
    if dtype == "int16":  # On a GPU, XLA does not wrap the negation of -32768.
        x, y = jax.device_put((x, y), jax.devices("cpu")[0])
    theirs = jax.jit(functools.partial(run, "xla"))(x, y)
    for number, operation in enumerate(operations):
        assert_like(ours[:, number], theirs[:, number], tolerance, f"{number}: {operation}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("operations", FLOAT_GROUPS)
def test_exact_operations_on_floats(operations, dtype):
    # XLA may skip the last rounding to 16 bits.
    with jax.enable_x64(dtype == "float64"):
        check(operations, SPECIAL, jnp.dtype(dtype), 2**-8 if "16" in dtype else 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("operations", INEXACT_GROUPS)
def test_inexact_operations_on_floats(operations, dtype):
    with jax.enable_x64(dtype == "float64"):
        check(operations, SPECIAL, dtype, 1e-5)


def test_operations_on_a_floats_bits():
    numbers = [value for value in SPECIAL if value == value]
    check([jnp.copysign, *unary(jnp.signbit, lambda x: x.view("uint32"))], numbers, "float32")


def test_a_16_bit_value_is_rounded_after_each_operation():
    def epilogue(acc):
        return (acc.astype("bfloat16") + 1).astype("float32")

    assert matmul(jnp.full((2, 2), 128.0), jnp.ones((2, 2)), epilogue=epilogue)[0, 0] == 256


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_operations_on_integers(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -1, 0, 1, 2, 7, 8, 31, 32, 33, 64, info.max - 1, info.max]
    values = [value for value in values if value >= info.min]
    with jax.enable_x64(info.bits == 64):
        for operations in INTEGER_GROUPS:
            check(operations, values, dtype)


def test_operations_on_bools():
    operations = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.eq, lax.lt]
    check([*operations, *unary(lax.bitwise_not, jnp.int8)], [False, True], "bool")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_casts_out_of_range_saturate_and_nan_becomes_zero(dtype):
    targets = ["bool", *map("".join, itertools.product(["int", "uint"], ["8", "16", "32", "64"]))]
    values = [*SPECIAL, 127.9, -128.9, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64]
    with jax.enable_x64():
        check(casts(*targets), values, dtype)


def on_integers(operation):
    return lambda x, y: operation(x.astype("int8"), y.astype("int8"))


# These keep small dyadic numbers exact, so that no rounding can flip a comparison.
_STEPS = {
    1: [
        jnp.negative,
        jnp.abs,
        jnp.floor,
        jnp.round,
        jnp.sign,
        jnp.tril,
        jax.nn.relu,
        jnp.isnan,
        jnp.int32,
        jnp.int8,
        lambda x: x * 0.25,
    ],
    2: [
        jnp.add,
        jnp.subtract,
        jnp.multiply,
        jnp.maximum,
        jnp.minimum,
        jnp.less,
        jnp.equal,
        jnp.logical_and,
        *(on_integers(fn) for fn in (jnp.floor_divide, jnp.mod, jnp.multiply, jnp.left_shift)),
    ],
    3: [jnp.where, jnp.clip],
}
_LAST = [
    jnp.float32,
    jnp.tanh,
    jnp.exp,
    jnp.sqrt,
    jnp.log1p,
    jnp.reciprocal,
    jax.nn.silu,
    jax.nn.elu,
]


def _trees(children):
    return st.one_of(
        st.tuples(st.sampled_from(steps), *[children] * n) for n, steps in _STEPS.items()
    )


@settings(max_examples=50)
@given(_trees(st.recursive(st.integers(0, 8), _trees, max_leaves=8)), st.sampled_from(_LAST))
def test_random_expressions(tree, last):
    special = np.random.default_rng(0).choice(
        [0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan], (2, 7, 12)
    )
    arrays = [
        jnp.float32(special),
        integers(12) / 2,
        integers(7, 1, dtype="int8"),
        integers(2, 1, 1) > 0,
    ]

    def run(implementation, a, b, arrays):
        def epilogue(acc):
            leaves = [acc, acc, *arrays, 3, -0.5, jnp.arange(12)]

            def value(node):
                if isinstance(node, int):
                    return jnp.broadcast_to(leaves[node], acc.shape).astype("float32")
                return node[0](*map(value, node[1:])).astype("float32")

            return last(jnp.where(acc == 1, acc, value(tree)))

        options = {"precision": "highest", "implementation": implementation}
        return jc.matmul(a, b, epilogue=epilogue, **options)

    args = (integers(2, 7, 3, limit=2), integers(3, 12, limit=2), arrays)
    ours, theirs = (jax.jit(run, static_argnums=0)(name, *args) for name in ("cuda", "xla"))
    assert_like(ours, theirs, 1e-5)


def test_a_cast_mask_stops_infinities_as_in_xla():
    a, b = jnp.ones((8, 4)), jnp.ones((4, 8))
    extra, mask = jnp.full((8, 8), -jnp.inf).at[0].set(1), jnp.eye(8, dtype=bool).at[1:].set(False)

    def epilogue(z, mask):
        return mask.astype(z.dtype) * (z + extra)

    ours = jax.jit(lambda mask: matmul(a, b, epilogue=lambda z: epilogue(z, mask)))(mask)
    np.testing.assert_array_equal(ours, jax.jit(epilogue)(a @ b, mask))
    assert ours.sum() == 5
