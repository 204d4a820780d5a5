"""Sharded programs, and how many bytes their devices send each other."""

import functools
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.runtime.handler import TARGET
from tests.support import assert_same, integers

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# What a device receives, as a multiple of the operation's result, in a ring of n devices.
_RECEIVED = {
    "all-gather": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "reduce-scatter": lambda n: n - 1,
}


def make_mesh(shape, kinds=AUTO):
    devices = np.reshape(jax.devices()[: math.prod(shape)], shape)
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(shape)
    return Mesh(devices, ("x", "y", "z")[: len(shape)], axis_types=kinds)


def put(mesh, array, *spec):
    return jax.device_put(np.asarray(array), NamedSharding(mesh, P(*spec)))


def _group_size(attributes):
    """XLA has three spellings for the groups of devices."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    assert "source_target_pairs" in attributes, attributes
    return None


def received_bytes(text):
    """By each device, in a compiled program."""
    total = 0
    for result, name, attributes in re.findall(rf"= (.+?) ({'|'.join(_RECEIVED)})\((.*)", text):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        bits = sum(int(b or 8) * math.prod(map(int, re.findall(r"\d+", s))) for b, s in arrays)
        total += bits / 8 * _RECEIVED[name](_group_size(attributes))
    return total


def local_flops(text):
    """Of XLA's products, in a compiled program."""
    shapes = dict(re.findall(r"(%\S+) = \w+\[([\d,]*)\]", text))
    found = re.findall(r"\[([\d,]*)\]\S* dot\((%[^,]+),.*lhs_contracting_dims=\{([\d,]*)\}", text)
    sizes = (
        [*out.split(","), *(shapes[lhs].split(",")[int(i)] for i in k.split(","))]
        for out, lhs, k in found
    )
    return sum(2 * math.prod(map(int, own)) for own in sizes)


def gathered(tree):
    """Whole in this process, whichever others hold parts."""

    def whole(array):
        replicated = NamedSharding(array.sharding.mesh, P())
        return np.asarray(jax.jit(lambda x: x, out_shardings=replicated)(array))

    return jax.tree.map(lambda x: x if x.is_fully_addressable else whole(x), tree)


def compare(program, *args, out_shardings=None):
    """`program` takes a matmul. Ours must equal JAX's. Returns both compiled programs' texts."""
    results, texts = [], []
    for implementation in ("cuda", "xla"):
        product = functools.partial(jc.matmul, precision="highest", implementation=implementation)
        jitted = jax.jit(program(product), out_shardings=out_shardings)
        compiled = jitted.lower(*args).compile()
        results.append(jax.block_until_ready(compiled(*args)))
        texts.append(compiled.as_text())
    assert_same(*map(gathered, results))
    assert TARGET in texts[0]
    assert " dot(" not in texts[0]
    if args[0].sharding.mesh.explicit_axes:
        assert jax.tree.map(jax.typeof, results[0]) == jax.tree.map(jax.typeof, results[1])
    return texts


class Layout(NamedTuple):
    """Of two layers. `x` is (batch, sequence, width), and is also how the output lies."""

    x: P
    up: P
    hidden: P
    down: P


ONE_AXIS = {
    "data": Layout(P("x"), P(), P("x"), P()),
    "column": Layout(P(), P(None, "x"), P(None, None, "x"), P(None, "x")),
    "row": Layout(P(None, None, "x"), P("x"), P(), P("x")),
    "column then row": Layout(P(), P(None, "x"), P(None, None, "x"), P("x")),
    "weights' K alone": Layout(P(), P("x"), P(), P("x")),
    "fully sharded": Layout(P("x"), P("x"), P("x"), P("x")),
    "sequence": Layout(P(None, "x"), P(None, "x"), P(None, None, "x"), P("x")),
}
TWO_AXES = {
    "data and tensor": Layout(P("x"), P(None, "y"), P("x", None, "y"), P("y")),
    "data and row": Layout(P("x", None, "y"), P("y"), P("x"), P("y")),
    "fully sharded and tensor": Layout(P("x"), P("x", "y"), P("x", None, "y"), P("y", "x")),
    "fully sharded in groups": Layout(P(("x", "y")), P("y"), P(("x", "y")), P("y")),
    "all split twice": Layout(P("x", None, "y"), P("x", "y"), P("x", None, "y"), P("y", "x")),
}


def check_layout(mesh, layout, fused, sequence=8, width=64):
    """Values and gradients. Fused layers also run under `vmap`."""
    shapes = [(8, sequence, width), (width, 2 * width), (2 * width,), (2 * width, width)]
    specs = [layout.x, layout.up, P(), layout.down]
    args = [
        put(mesh, integers(*shape, limit=1), *spec)
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    # JAX refuses to map an explicit mesh axis that also splits the weights.
    axis = int(bool(mesh.explicit_axes and any(layout.x[:1]) and layout.up != P()))
    hidden, out = (
        P(*(x for i, x in enumerate(spec) if not (fused and i == axis)))
        if mesh.explicit_axes
        else None
        for spec in (layout.hidden, layout.x)
    )

    def program(product):
        def plain(x, up, bias, down):
            h = jnp.maximum(product(x, up, out_sharding=hidden) + bias, 0)
            return x + product(h, down, out_sharding=out)

        def with_epilogues(x, up, bias, down):
            h = product(x, up, epilogue=lambda y: jnp.maximum(y + bias, 0), out_sharding=hidden)
            return product(h, down, epilogue=lambda y: x + y, out_sharding=out)

        def step(*args):
            layers = jax.vmap(with_epilogues, (axis, None, None, None), axis) if fused else plain
            y, pull_back = jax.vjp(layers, *args)
            return y, pull_back(jnp.sign(y))

        return step

    with jax.set_mesh(mesh):
        return compare(program, *args, out_shardings=(None, tuple(x.sharding for x in args)))
