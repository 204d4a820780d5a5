"""The checkpoint policies save our products where JAX's policies save its own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies, lax
from jax.ad_checkpoint import checkpoint_name

import jax_cutlass as jc
from tests.support import assert_close, kernel_calls, normal

ALL, UNBATCHED = "dots_saveable", "dots_with_no_batch_dims_saveable"
each_policy = pytest.mark.parametrize("policy", [ALL, UNBATCHED])

X, W, V = normal(12, 8), normal(8, 8) / 4, normal(8, 8, seed=1) / 4
STACKED = tuple(jnp.stack([array, -array]) for array in (X, W, V))


pytestmark = pytest.mark.usefixtures("highest_precision")


def stock(a, b, epilogue=lambda acc: acc):
    products = (jnp.matmul(a, w, preferred_element_type="float32") for w in jax.tree.leaves(b))
    return epilogue(*products).astype(a.dtype)


def plain(product, x, w, v):
    return product(jnp.sin(product(x, w)), v)


def fused(product, x, w, v):
    return product(product(x, w, epilogue=jax.nn.gelu), v)


def gated(product, x, w, v):
    return product(product(x, (w, v), epilogue=lambda g, u: jax.nn.silu(g) * u), v)


def training(fn):
    return jax.value_and_grad(lambda *args: jnp.sum(fn(*args)), (0, 1, 2))


def checkpointed(block, product, policy):
    """The sine makes the backward pass need the block's last product."""
    return jax.checkpoint(lambda *args: jnp.sin(block(product, *args)), policy=policy)


def products(fn, *args):
    """How many are ours, and how many are XLA's. Unlike `kernel_calls`, it compiles no kernel."""
    report = str(jc.explain(fn, *args))
    return report.count(": kernel "), report.count(": XLA")


def count(block, policy, *args, transform=lambda fn: fn):
    """Our kernel calls in a training step, which must be as many as stock JAX's products."""
    ours, theirs = (
        training(transform(checkpointed(block, product, policy and getattr(policies, policy))))
        for product, policies in ((jc.matmul, jc), (stock, checkpoint_policies))
    )
    calls, in_xla = products(ours, *args)
    assert (in_xla, products(theirs, *args)) == (0, (0, calls))
    return calls


@pytest.mark.parametrize(
    ("block", "dtype"), [(plain, "float32"), (fused, "float32"), (fused, "bfloat16")]
)
def test_a_saved_product_is_not_recomputed(block, dtype):
    args = [array.astype(dtype) for array in (X, W, V)]
    assert [count(block, policy, *args) for policy in (None, ALL, UNBATCHED)] == [8, 6, 6]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("policy", "forward_passes"), [(None, 2), (ALL, 1), (UNBATCHED, 1)])
def test_a_pair_is_saved_as_one_call(policy, forward_passes, dtype):
    args = [array.astype(dtype) for array in (X, W, V)]
    ours = checkpointed(gated, jc.matmul, policy and getattr(jc, policy))
    theirs = checkpointed(gated, stock, policy and getattr(checkpoint_policies, policy))
    assert products(training(ours), *args) == (2 * forward_passes + 6, 0)
    assert products(training(theirs), *args) == (0, 3 * forward_passes + 6)


@each_policy
def test_saved_factors_still_reach_the_backward_product(policy):
    args = [array.astype("bfloat16") for array in (X, W, V)]
    step = training(checkpointed(gated, jc.matmul, getattr(jc, policy)))
    assert str(jc.explain(step, *args)).count("fuses convert mul,") == 1


@each_policy
def test_nothing_but_products_is_saved(policy):
    def saved(product, policies):
        block = checkpointed(plain, product, getattr(policies, policy))
        residuals = jax.eval_shape(lambda *args: jax.vjp(block, *args)[1], X, W, V)
        return sorted(leaf.shape for leaf in jax.tree.leaves(residuals))

    assert saved(jc.matmul, jc) == saved(stock, checkpoint_policies)


@pytest.mark.parametrize(
    ("block", "stacked", "calls"),
    [(plain, (1, 0, 0), 6), (plain, (1, 1, 1), 8), (fused, (0, 1, 1), 7), (fused, (1, 1, 0), 7)],
)
def test_only_an_axis_of_both_operands_is_a_batch(block, stacked, calls):
    args = [
        many if wanted else one
        for one, many, wanted in zip((X, W, V), STACKED, stacked, strict=True)
    ]
    axes = tuple(0 if wanted else None for wanted in stacked)
    for transform in (lambda fn: fn, lambda fn: jax.vmap(fn, axes)):
        assert count(block, UNBATCHED, *args, transform=transform) == calls
        assert count(block, ALL, *args, transform=transform) == 6


def scanned(block):
    return lambda x, *weights: lax.scan(lambda x, w: (block(x, *w), None), x, weights)[0]


def test_scan():
    args = (X, *STACKED[1:])
    calls = [count(fused, policy, *args, transform=scanned) for policy in (None, ALL, UNBATCHED)]
    assert calls == [8, 6, 6]


@pytest.mark.parametrize(
    ("policy", "args", "in_xla"),
    [(None, (X, W, V), 4), (UNBATCHED, (X, W, V), 3), (UNBATCHED, STACKED, 4), (ALL, STACKED, 3)],
)
@pytest.mark.parametrize("first", [jnp.matmul, lambda a, b: jc.matmul(a, b, implementation="xla")])
def test_products_left_to_jax_are_saved_too(first, policy, args, in_xla):
    def mixed(product, x, w, v):
        return product(jnp.sin(first(x, w)), v)

    step = training(checkpointed(mixed, jc.matmul, policy and getattr(jc, policy)))
    assert products(step, *args) == (in_xla, in_xla)


def test_a_policy_joins_another():
    def named(product, x, w, v):
        return checkpoint_name(product(product(x, w[0]), v), "batched")

    names = checkpoint_policies.save_only_these_names("batched")
    both = checkpoint_policies.save_from_both_policies(jc.dots_with_no_batch_dims_saveable, names)
    calls = [
        products(training(checkpointed(named, jc.matmul, policy)), *STACKED)
        for policy in (jc.dots_with_no_batch_dims_saveable, names, both)
    ]
    assert calls == [(7, 0), (7, 0), (6, 0)]


@pytest.mark.parametrize(("block", "calls"), [(plain, 6), (gated, 8)])
def test_gradients(block, calls):
    ours = scanned(checkpointed(block, jc.matmul, jc.dots_saveable))
    theirs = scanned(lambda *args: jnp.sin(block(stock, *args)))
    args = (X, *STACKED[1:])
    assert_close(jax.jit(training(ours))(*args), jax.jit(training(theirs))(*args))
    assert kernel_calls(training(ours), *args) == calls


def test_gradients_from_saved_factors():
    args = [array.astype("bfloat16") for array in (X, W, V)]
    _, ours = jax.jit(training(checkpointed(gated, jc.matmul, jc.dots_saveable)))(*args)
    wide = [array.astype("float32") for array in args]
    _, theirs = jax.jit(training(lambda *args: jnp.sin(gated(stock, *args))))(*wide)
    for actual, expected in zip(ours, theirs, strict=True):
        assert jnp.linalg.norm(actual - expected) < 4 * 2.0**-8 * jnp.linalg.norm(expected)


@pytest.mark.parametrize(("policy", "calls"), [(None, 4), (jc.dots_saveable, 3)])
def test_linen_remat(policy, calls):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sin(nn.Dense(8, use_bias=False, dot_general=jc.dot_general)(x))

    def apply(x, w, _):
        return nn.remat(Block, policy=policy)().apply({"params": {"Dense_0": {"kernel": w}}}, x)

    assert kernel_calls(training(apply), X, W, V) == calls


@pytest.mark.parametrize(("policy", "calls"), [(None, 4), (jc.dots_saveable, 3)])
def test_nnx_remat(policy, calls):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Linear(8, 8, dot_general=jc.dot_general, rngs=nnx.Rngs(0))
    block = nnx.remat(lambda layer, x: jnp.sin(layer(x)).sum(), policy=policy)
    assert kernel_calls(nnx.value_and_grad(block, argnums=(0, 1)), layer, X) == calls
