"""On a mesh, `accelerate` adds no communication and repeats no work."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.runtime.handler import TARGET
from tests.accelerated import forced, like, rows
from tests.meshes import (
    AUTO,
    EXPLICIT,
    ONE_AXIS,
    TWO_AXES,
    gathered,
    local_flops,
    make_mesh,
    put,
    received_bytes,
)
from tests.support import assert_same, integers

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("highest_precision"),
]
LAYOUTS = ONE_AXIS | TWO_AXES


def bias_spec(layout):
    return P(*(*layout.hidden, None, None, None)[2:3])


def step(layout, mesh, x, up, bias, down):
    def dense(x, w, spec):
        if mesh.explicit_axes:
            return jnp.matmul(x, w, out_sharding=NamedSharding(mesh, spec))
        return jax.lax.with_sharding_constraint(x @ w, NamedSharding(mesh, spec))

    def block(x, up, bias, down):
        return x + dense(jnp.abs(dense(x, up, layout.hidden) + bias), down, layout.x)

    result, pull_back = jax.vjp(block, x, up, bias, down)
    specs = (layout.x, layout.x, layout.up, bias_spec(layout), layout.down)
    place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place((result, *pull_back(result)), tuple(NamedSharding(mesh, x) for x in specs))


def our_local_flops(row):
    lhs, rhs, out = (
        math.prod(map(int, shape.split(",")))
        for shape in re.findall(r"\[([\d,]+)\]", row.outcome)[:3]
    )
    return 2 * math.isqrt(lhs * rhs * out)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_training_step_moves_and_computes_no_more(name, kind):
    layout, mesh = LAYOUTS[name], make_mesh((4,) if name in ONE_AXIS else (2, 4), kind)
    arrays = (
        integers(8, 8, 16, limit=1),
        integers(16, 32, limit=1),
        integers(32),
        integers(32, 16, limit=1),
    )
    specs = (layout.x, layout.up, bias_spec(layout), layout.down)
    args = [put(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    program = functools.partial(step, layout, mesh)
    with jax.set_mesh(mesh):
        ours, theirs = (jax.jit(fn).lower(*args).compile() for fn in (forced(program), program))
        found = rows(forced(program), *args)
    assert_same(gathered(ours(*args)), gathered(theirs(*args)))
    assert " dot(" not in ours.as_text()
    assert sum(map(our_local_flops, found)) <= local_flops(theirs.as_text())
    assert received_bytes(ours.as_text()) <= received_bytes(theirs.as_text())
    is_split_over_all = set(jax.tree.leaves(tuple(layout.hidden))) == set(mesh.axis_names)
    assert ("abs" in found[0].fused) == (is_split_over_all or kind == EXPLICIT)


def gathered_hidden(x):
    return jax.lax.with_sharding_constraint(x, P("x"))


CONSTRAINED = {
    "before the bias": lambda x, up, bias: jnp.abs(gathered_hidden(x @ up) + bias) ** 2,
    "after the bias": lambda x, up, bias: jnp.abs(gathered_hidden(x @ up + bias)) ** 2,
    "after the activation": lambda x, up, bias: gathered_hidden(jnp.abs(x @ up + bias) ** 2),
    "on one user": lambda x, up, bias: (y := x @ up + bias) + gathered_hidden(y * y),
}


@pytest.mark.parametrize("layer", CONSTRAINED.values(), ids=CONSTRAINED)
def test_a_constraint_that_gathers_costs_no_more(layer):
    def program(x, up, bias, down):
        result, pull_back = jax.vjp(lambda *w: layer(x, *w[:2]) @ w[2], up, bias, down)
        return result, pull_back(jnp.sign(result))

    mesh = make_mesh((2, 2))
    shapes = {(8, 8, 16): ("x",), (16, 64): (None, "y"), (64,): ("y",), (64, 16): ("y",)}
    args = [put(mesh, integers(*shape, limit=1), *spec) for shape, spec in shapes.items()]
    with jax.set_mesh(mesh):
        ours, theirs = (jax.jit(fn).lower(*args).compile() for fn in (forced(program), program))
        found = rows(forced(program), *args)
    assert_same(gathered(ours(*args)), gathered(theirs(*args)))
    assert received_bytes(ours.as_text()) <= received_bytes(theirs.as_text())
    assert sum(map(our_local_flops, found)) <= local_flops(theirs.as_text())


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_shard_map(inside):
    mesh = make_mesh((4,))
    x, up, down = (
        put(mesh, integers(8, 16)),
        put(mesh, integers(16, 32), None, "x"),
        put(mesh, integers(32, 16), "x"),
    )

    def loss(wrap, *args):
        def block(x, up, down):
            return jax.lax.psum(jnp.abs(x @ up) @ down, "x")

        specs = {"in_specs": (P(), P(None, "x"), P("x")), "out_specs": P()}
        return jax.shard_map(wrap(block), mesh=mesh, **specs)(*args).sum()

    def gradients(wrap):
        return jax.grad(functools.partial(loss, wrap), (0, 1, 2))

    stock = gradients(lambda fn: fn)
    ours = gradients(forced) if inside else forced(stock)
    assert_same(gathered(jax.jit(ours)(x, up, down)), gathered(jax.jit(stock)(x, up, down)))
    assert jax.jit(ours).lower(x, up, down).as_text().count(f"@{TARGET}") == 5
    assert "abs" in jc.explain(ours, x, up, down).rows[0].fused


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("specs", [(("x",), ("x",)), ((), ("x",))], ids=["rows", "replicated"])
@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 40000)])
def test_a_sum_that_xla_need_not_make_loses_no_precision(dtype, large, specs, kind):
    mesh, w = make_mesh((8,), kind), np.zeros((256, 256))
    w[:2], w[2], w[-2:] = large, 1, -large
    x, w = put(mesh, jnp.ones((16, 256), dtype), *specs[0]), put(mesh, w.astype(dtype), *specs[1])
    with jax.set_mesh(mesh):
        product = jax.jit(forced(jnp.matmul), out_shardings=x.sharding)
        assert_same(product(x, w), jnp.ones((16, 256), dtype))


def test_a_relu_in_a_shard_map_writes_one_array():
    def gradient(up, down, x):
        return jax.grad(lambda w: jnp.sum((jax.nn.relu(x @ w) @ down) ** 2))(up)

    specs = {"in_specs": (P(), P(), P("x")), "out_specs": P()}
    step = jax.shard_map(gradient, mesh=make_mesh((8,)), **specs)
    forward = rows(jc.accelerate(step), like(768, 3072), like(3072, 768), like(65536, 768))[0]
    assert "max" in forward.fused
    assert "writes" not in forward.outcome
