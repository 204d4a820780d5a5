"""Quantised products under JAX's transformations, and where they go to XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.runtime.backend import BACKENDS
from tests import emulator
from tests.meshes import AUTO, EXPLICIT, make_mesh, put, received_bytes
from tests.quantized import E4M3, in_activation_order, product, quantized
from tests.support import (
    assert_product,
    assert_same,
    exact,
    kernel_calls,
    narrow,
    normal,
)

pytestmark = pytest.mark.tensor_cores
many_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def fp8_pair(*batch, m=8, k=256, n=16):
    a, rows = quantized(*batch, m, k, codes=E4M3, block=(1, 128))
    b, columns = quantized(*batch, k, n, codes=E4M3, block=(128, 128), seed=1)
    return a, b, rows @ columns


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((2, 3), ()), ((3,), (2,)), ((2, 1, 3), (2,)), ((2, 3), (1,)), ((), (2,))],
)
def test_leading_axes_broadcast(left, right):
    x, (w, values) = narrow(*left, 256), quantized(*right, 256, 16)
    assert_product(product(x, w), x, values)


def test_dot_general_sums_any_axis_of_the_activations():
    x, (w, values) = narrow(256, 3, 2), quantized(2, 256, 16)
    numbers = ((0,), (1,)), ((2,), (0,))
    result = jc.dot_general(x, w, numbers, implementation="cuda")
    assert_product(result, x.transpose(2, 1, 0), values)


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("epilogue", [None, lambda acc: -acc], ids=["plain", "fused"])
def test_vmap_is_one_kernel(axes, epilogue):
    x, (w, values) = narrow(2, 2, 256), quantized(2, 256, 16)
    x = x[0] if axes[0] is None else x
    w, values = jax.tree.map(lambda leaf: leaf[0] if axes[1] is None else leaf, (w, values))
    mapped = jax.vmap(functools.partial(product, epilogue=epilogue), axes)
    assert kernel_calls(mapped, x, w) == 1
    assert_product(
        mapped(x, w), x.swapaxes(0, 1) if axes[0] else x, -values if epilogue else values
    )


@pytest.mark.hopper
def test_vmap_over_both_operands_codes_and_over_quantize():
    a, b, expected = fp8_pair(2)
    assert_same(jax.vmap(product)(a, b), expected.astype(a.dtype))
    x = normal(2, 64, 8, dtype="bfloat16")
    rounding = functools.partial(jc.quantize, dtype="uint4", block_shape=(32, 1))
    assert_same(jax.vmap(rounding)(x), rounding(x))


def test_vmap_over_the_scales_alone():
    x, (w, values) = narrow(3, 256), quantized(256, 16)

    def rescaled(factor):
        (codes, scales), tree = jax.tree.flatten(w)
        return product(x, tree.unflatten([codes, scales * factor]))

    assert_product(
        jax.vmap(rescaled)(jnp.array([1, 2], "bfloat16")), x, np.stack([values, 2 * values])
    )


def test_scan_takes_one_layer_at_a_time():
    x, (w, values) = narrow(3, 256), quantized(4, 256, 16)
    assert_product(lax.scan(lambda _, layer: (None, product(x, layer)), None, w)[1], x, values)


def test_lora_trains_and_saves_no_expanded_weights():
    x, (w, values), (other, others) = narrow(3, 256), quantized(256, 16), quantized(256, 16, seed=1)
    down, up = narrow(256, 2) / 4, narrow(2, 16) / 4

    def layer(multiply, weights, x, down, up):
        low = x @ down @ up
        first = multiply(x, weights[0], epilogue=lambda acc: acc + low)
        return first - multiply(x, weights, epilogue=jnp.maximum) + multiply(x, weights[1])

    dense = tuple(jnp.asarray(matrix, "bfloat16") for matrix in (values, others))
    (ours, pull_back), (theirs, expected) = (
        jax.vjp(functools.partial(layer, product, weights), x, down, up)
        for weights in ((w, other), dense)
    )
    cotangent = jnp.sign(theirs)
    assert_same((ours, pull_back(cotangent)), (theirs, expected(cotangent)))
    assert all(np.shape(leaf) != w.shape for leaf in jax.tree.leaves(pull_back))
    assert_same(jax.jvp(lambda x: product(x, w), [x], [-x])[1], product(-x, w))


@pytest.mark.parametrize("both", [False, True])
def test_scales_have_the_gradients_of_the_dequantised_product(both):
    a, b, _ = fp8_pair()
    a = a if both else a.dequantize()

    def loss(implementation, scales):
        (codes, _), tree = jax.tree.flatten(b)
        weights = tree.unflatten([codes, scales])
        return jc.matmul(a, weights, implementation=implementation).astype("float32").sum()

    scales = jax.tree.leaves(b)[1]
    ours, theirs = (jax.grad(functools.partial(loss, how))(scales) for how in (None, "xla"))
    np.testing.assert_allclose(exact(ours), exact(theirs), rtol=0.01)


def test_second_derivatives_through_two_fused_layers():
    x, (w, values) = narrow(3, 32) / 4, quantized(32, 32)

    def curvature(w):
        def loss(x):
            hidden = product(x, w, epilogue=lambda acc: acc * acc / 64)
            return product(hidden, w, preferred_element_type="float32").sum()

        return jax.jit(jax.grad(lambda x: jax.grad(loss)(x).astype("float32").sum()))(x)

    np.testing.assert_allclose(*map(exact, map(curvature, (w, values.astype(w.dtype)))), atol=1)


def test_quantize_refuses_to_lose_a_gradient():
    with pytest.raises(TypeError, match="quantize has no derivative"):
        jax.grad(lambda x: jc.quantize(x, "int8", (1, -1)).dequantize().sum())(jnp.ones((2, 4)))


@pytest.mark.parametrize(
    "second",
    [lambda: in_activation_order(1), lambda: quantized(256, 16)[0], lambda: narrow(256, 16)],
    ids=["another order", "no order", "plain"],
)
def test_a_pair_that_does_not_lie_alike_takes_two_kernels(second):
    x, pair = narrow(3, 256), (in_activation_order(0), second())
    gated = functools.partial(product, epilogue=jnp.subtract)
    assert kernel_calls(gated, x, pair) == 2
    first, other = (exact(w.dequantize() if hasattr(w, "dequantize") else w) for w in pair)
    assert_product(gated(x, pair), x, first - other)


@pytest.mark.parametrize(
    ("left", "right", "precision"),
    [("int8", "int8", None), (E4M3, "int4", None), (E4M3, E4M3, "highest"), (E4M3, None, None)],
)
def test_other_quantised_activations_are_dequantised_first(left, right, precision):
    a, rows = quantized(3, 256, codes=left, block=(1, 128))
    b, columns = quantized(256, 16, codes=right or "int4", block=(128, 128))
    b = b if right else b.dequantize()
    assert str(jc.explain(product, a, b, precision=precision)).startswith("bf16[3,256]")
    assert_product(product(a, b, precision=precision), rows, columns)


@pytest.mark.parametrize(
    ("dtype", "block", "axis", "reason"),
    [
        ("float32", (128, 1), 0, "must stand for the activations' dtype"),
        ("bfloat16", (24, 1), 0, "must span K, or have a multiple of 16 of it"),
        ("bfloat16", (1, 32), 0, "must span K, or have a multiple of 16 of it"),
        ("bfloat16", (32, 3), 1, "must span K, or have a multiple of 16 of it"),
    ],
)
def test_xla_takes_what_no_kernel_does_and_says_why(dtype, block, axis, reason):
    x, (w, values) = narrow(3, 64), quantized(64, 64, codes="int8", block=block, dtype=dtype)
    call = functools.partial(
        jc.dot_general, dimension_numbers=(((1,), (axis,)), ((), ())), precision="highest"
    )
    assert reason in str(jc.explain(call, x, w))
    assert_product(call(x, w), x, values.T if axis else values)
    with pytest.raises(ValueError, match=reason):
        call(x, w, implementation="cuda")


@pytest.mark.emulator
@pytest.mark.parametrize("where", ["xla", "sm_75", "cpu"])
def test_elsewhere_xla_gives_the_same_values(monkeypatch, where):
    if where == "cpu":
        monkeypatch.delitem(BACKENDS, "cpu")
    elif where == "sm_75":
        monkeypatch.setitem(BACKENDS, "cpu", emulator.backend(where))

    def check(a, b, expected):
        def call(a, b):
            return jc.matmul(a, b, implementation="xla" if where == "xla" else None)

        assert "XLA, because" in str(jc.explain(call, a, b))
        assert_same(jax.jit(call)(a, b), expected.astype(b.dtype))

    x, (w, values) = narrow(3, 200), quantized(200, 16, codes="uint4")
    check(x, w, exact(x) @ values)
    check(*fp8_pair())
    (a, rows), (b, columns) = (
        quantized(*shape, codes="int8", block=block)
        for shape, block in [((3, 200), (1, -1)), ((200, 9), (-1, 1))]
    )
    check(a, b, rows @ columns)


@pytest.mark.emulator
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_xla_multiplies_scaled_codes_in_full_precision(monkeypatch, implementation):
    monkeypatch.setitem(BACKENDS, "cpu", emulator.backend("sm_80"))
    call = jax.jit(lambda a, b: jc.matmul(a, b, implementation=implementation))
    with jax.default_matmul_precision(None):
        assert "precision = [HIGHEST, HIGHEST]" in call.lower(*fp8_pair()[:2]).as_text()


def test_the_filling_of_a_run_cannot_overflow():
    codes, zeros = np.full((40, 16), 255, np.uint8), np.full((1, 16), 254)
    scales = np.full((1, 16), 1024, np.float32)
    w = jc.QuantizedArray.from_scaled(codes, scales, zero_points=zeros, dtype="float16")
    assert_same(product(jnp.ones((1, 40), "float16"), w), jnp.full((1, 16), 40960, "float16"))


def test_errors_and_empty_products_are_those_of_jax():
    w = quantized(64, 16)[0]
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        jc.matmul(narrow(3, 65), w)
    with pytest.raises(TypeError, match="expected rhs group dimension size to be 1"):
        jc.ragged_dot(narrow(3, 64), w, jnp.array([3]))
    assert product(narrow(0, 64), w).shape == (0, 16)
    hollow = jc.quantize(narrow(0, 16), "int4", (32, 1))
    assert_same(
        product(narrow(3, 0), hollow, epilogue=lambda acc: acc + 1), jnp.ones((3, 16), "bfloat16")
    )


@pytest.mark.gpu
def test_no_expanded_copy_of_the_weights_is_made():
    x, w = narrow(16, 4096), jc.quantize(jnp.ones((3, 4096, 4096), "bfloat16"), "int4", (128, 1))
    layers = jax.jit(lambda x, w: lax.scan(lambda x, w: (product(x, w), None), x, w)[0])
    assert layers.lower(x, w).compile().memory_analysis().temp_size_in_bytes < 4096 * 4096 // 4


def placed(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


@many_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("left", "right"),
    [(("x",), (None, "y")), ((None, "x"), ("x", "y")), (("x",), ("x",))],
    ids=["columns", "rows and columns", "fully sharded"],
)
def test_sharded_weights_move_no_more_than_dense_ones(kind, left, right):
    mesh, (w, values) = make_mesh((2, 2), kind), quantized(512, 32, codes="uint4")
    x, bias = put(mesh, narrow(8, 512), *left), put(mesh, narrow(32))
    out = P("x", "y" if "y" in right else None)

    def compiled(weights):
        def step(x, w, bias):
            sharding = out if kind == EXPLICIT else None
            y, pull_back = jax.vjp(
                lambda x: product(x, w, epilogue=lambda acc: acc + bias, out_sharding=sharding), x
            )
            return y, pull_back(jnp.sign(y))

        args, shardings = (
            (x, placed(mesh, weights, *right), bias),
            (NamedSharding(mesh, out), (x.sharding,)),
        )
        with jax.set_mesh(mesh):
            program = jax.jit(step, out_shardings=shardings).lower(*args).compile()
        return program(*args), received_bytes(program.as_text())

    (ours, moved), (theirs, most) = compiled(w), compiled(values.astype(jnp.bfloat16))
    assert_same(ours, theirs)
    assert moved <= most / (3 if right == ("x",) else 1)


@many_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.hopper
def test_sharded_codes_on_both_sides(kind):
    mesh, (a, b, expected) = make_mesh((2, 2), kind), fp8_pair(k=512, n=256)
    out = P(None, "y") if kind == EXPLICIT else None
    with jax.set_mesh(mesh):
        a, b = placed(mesh, a, None, "x"), placed(mesh, b, "x", "y")
        result = jax.jit(lambda a, b: product(a, b, out_sharding=out))(a, b)
        rounded = jc.quantize(b.dequantize(), E4M3, (128, 128))
    assert_same(result, expected.astype(b.dtype))
    assert all(leaf.sharding.spec == P("x", "y") for leaf in jax.tree.leaves(rounded))


@many_devices
def test_no_mesh_cuts_a_block():
    """192 rows fall into equal halves of codes and of scales, which do not belong together."""
    mesh, (w, values) = make_mesh((2,)), quantized(192, 16)
    x, w = put(mesh, narrow(8, 192), None, "x"), placed(mesh, w, "x")
    assert_product(jax.jit(product)(x, w), x, values)
    with pytest.raises(ValueError, match="192 x 16 matrix cannot be cut to 96 x 16"):
        jax.shard_map(product, mesh=mesh, in_specs=(P(None, "x"), P("x")), out_specs=P("x"))(x, w)


@many_devices
def test_shard_map_takes_one_spec_for_all_leaves():
    mesh, x, (w, values) = make_mesh((2, 2)), narrow(8, 512), quantized(512, 32)

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "x"), P("x", "y")), out_specs=P(None, "y"))
    def layer(x, w):
        return lax.psum(product(x, w, preferred_element_type="float32"), "x")

    result, pull_back = jax.vjp(jax.jit(lambda x: layer(x, w)), x)
    assert_product(result, x, values)
    assert_product(pull_back(jnp.eye(8, 32))[0], jnp.eye(8, 32), values.T)
