"""Inputs, oracles and probes that the tests share."""

import contextlib
import dataclasses
import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.kernels.families.mma import MmaPlan
from jax_cutlass._src.kernels.families.multistage.plan import MultistagePlan
from jax_cutlass._src.kernels.families.simt import SimtPlan
from jax_cutlass._src.kernels.families.tiny import TinyPlan
from jax_cutlass._src.kernels.tensor_core_plan import TensorCorePlan
from jax_cutlass._src.kernels.warp_specialized import WarpSpecializedPlan
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.handler import TARGET

ON_GPU = jax.default_backend() == "gpu"


def matmul(a, b, precision="highest", **options):
    """On our kernels, or an error. Unless asked, float32 is not rounded to tf32."""
    return jc.matmul(a, b, precision=precision, implementation="cuda", **options)


def dot_general(*args, **options):
    return jc.dot_general(*args, implementation="cuda", **options)


def semiring(a, b, multiply, reduce, **options):
    return jc.semiring_matmul(
        a, b, multiply=multiply, reduce=reduce, implementation="cuda", **options
    )


def values(dtype, *shape, seed=0, limit=None):
    """A NumPy array of any type, whose products are exact or wrap around. Few bools are true."""
    rng, dtype = np.random.default_rng([seed, *shape]), jnp.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < max(shape) ** -0.5
    if dtype.kind in "iu" and limit is None:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    real, imaginary = rng.integers(-(limit or 4), (limit or 4) + 1, (2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def assert_equal(actual, expected):
    """As `assert_same`, for arrays whose values float64 may not hold."""
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def integers(*shape, dtype=jnp.float32, seed=0, limit=4):
    """Small whole numbers, whose products are exact in any order and so compare bit for bit."""
    values = np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape)
    return jnp.asarray(np.asarray(values, np.float32).astype(dtype))


def narrow(*shape, dtype="bfloat16", seed=0):
    return integers(*shape, dtype=dtype, seed=seed)


def normal(*shape, dtype=jnp.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return jnp.asarray(np.asarray(values).astype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


def assert_same(actual, expected):
    """Two pytrees of arrays have the same shapes, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(exact(ours), exact(theirs))


def assert_close(actual, expected):
    """Each element, to a few roundings of itself or of its array's typical element."""
    for ours, theirs in zip(
        *(map(exact, jax.tree.leaves(x)) for x in (actual, expected)), strict=True
    ):
        assert ours.shape == theirs.shape
        typical = np.abs(theirs[np.isfinite(theirs)]).mean()
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=5e-5 * typical)


def assert_product(actual, a, b):
    """For operands from `integers`: float64's product, rounded once."""
    assert_same(actual, np.asarray(exact(a) @ exact(b)).astype(actual.dtype))


def kernel_calls(fn, *args):
    """The calls of our kernels in `fn`, which must leave no product to XLA."""
    text = jax.jit(fn).lower(*args).as_text()
    assert "stablehlo.dot_general" not in text
    return text.count(f"@{TARGET}")


def copies(fn, *args):
    """The instructions of the compiled program that rewrite an array without computing."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    names = (" copy(", " transpose(", " broadcast(", " concatenate(", " pad(")
    return [line for line in text.splitlines() if any(name in line for name in names)]


def large_results(fn, *args):
    """The instructions of the compiled program that write an array of its result's size."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    made = re.findall(
        r"= \(?\w+\[([\d,]+)\].*? (?:fusion|custom-call|copy)\(", text[text.index("ENTRY") :]
    )
    size = jax.eval_shape(fn, *args).size
    return sum(math.prod(map(int, shape.split(","))) >= size for shape in made)


def gpu():
    return BACKENDS["cuda" if ON_GPU else "cpu"].gpu()


def with_gpu(backend, **changes):
    def changed():
        found = backend.gpu()
        return found if isinstance(found, str) else dataclasses.replace(found, **changes)

    return dataclasses.replace(backend, gpu=changed)


@contextlib.contextmanager
def only_plans(wanted):
    """Narrows the planner's choice. Call the product through a new `jax.jit(lambda ...)`."""
    candidates = planner.candidates

    def narrowed(problem, *args):
        others, _ = candidates(dataclasses.replace(problem, tensor_cores=False), *args)
        plans, reason = candidates(problem, *args)
        return list(filter(wanted, plans)) or list(filter(wanted, others)), reason

    with mock.patch.object(planner, "candidates", narrowed):
        yield


@contextlib.contextmanager
def one_plan(wanted, pick=0):
    """Leaves the planner one of the wanted plans, of which there must be some."""
    candidates = planner.candidates

    def one(*args):
        plans = list(filter(wanted, candidates(*args)[0]))
        return [plans[pick % len(plans)]], ""

    with mock.patch.object(planner, "candidates", one):
        yield


def run_stored(wanted, a, b, layout, **options):
    """The product by a wanted plan. An operand whose letter is "t" is stored transposed."""

    def turned(a, b):
        b = jax.tree.map(lambda w: w.mT, b) if layout[1] == "t" else b
        return a.mT if layout[0] == "t" else a, b

    with only_plans(wanted):
        return jax.jit(lambda *stored: matmul(*turned(*stored), **options))(*turned(a, b))


def tile_name(tile):
    """None for any other parameter of a test."""
    return "-".join(map(str, tile)) if hasattr(tile, "_fields") else None


def on_hopper(*values):
    """A case of a test that only Hopper has a kernel for."""
    return pytest.param(*values, marks=pytest.mark.hopper)


def each(tiles):
    return pytest.mark.parametrize("tile", tiles, ids=tile_name)


def _with_tile(kind, tile=None, split=False):
    def wanted(plan):
        fits = isinstance(plan, kind) and tile in (None, plan.tile)
        return fits and (plan.splits > 1) == split and not getattr(plan, "last_wave", None)

    return wanted


tiled = functools.partial(_with_tile, SimtPlan)
mma = functools.partial(_with_tile, MmaPlan)
hopper = functools.partial(_with_tile, WarpSpecializedPlan)
multistage = functools.partial(_with_tile, MultistagePlan)
tensor_cores = functools.partial(_with_tile, TensorCorePlan)  # It is whichever the GPU has.


def tiny(side=None):
    return lambda plan: isinstance(plan, TinyPlan) and side in (None, plan.tile)
