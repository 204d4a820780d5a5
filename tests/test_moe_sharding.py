"""Expert, data and tensor parallelism, on eight CPU devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.runtime.handler import TARGET
from tests.experts import cotangent_of, expected, layer_arrays, random_ids, with_gradients
from tests.meshes import AUTO, EXPLICIT, make_mesh, put
from tests.support import assert_same
from tests.test_accelerate_experts import layer
from tests.test_moe import moe

pytestmark = pytest.mark.emulator

EXPERTS, WIDTH, HIDDEN = 12, 40, 56
# Each has the mesh axes of the tokens, of the experts and of the hidden layer.
LAYOUTS = {
    "data": (("x", "y"), None, None),
    "expert": (None, ("x", "y"), None),
    "tensor": (None, None, ("x", "y")),
    "data and expert": ("x", "y", None),
    "data and expert on one axis": ("x", "x", None),
    "all three": ("x", "x", "y"),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def problem(tokens, experts, hidden, low=-1):
    arrays = layer_arrays("float32", tokens=16, width=WIDTH, hidden=HIDDEN, experts=EXPERTS)
    specs = dict.fromkeys(["x", "weights"], P(tokens))
    specs |= dict.fromkeys(["gate", "up"], P(experts, None, hidden))
    specs |= dict.fromkeys(["gate_bias", "up_bias", "down"], P(experts, hidden))
    specs["down_bias"] = P(experts)
    arguments = arrays, random_ids(16, low=low, high=EXPERTS), cotangent_of(arrays)
    return arguments, (specs, P(tokens), P(tokens))


def placed(mesh, arguments, specs):
    return jax.tree.map(lambda x, spec: put(mesh, x, *spec), arguments, specs)


def check(mesh, step, arguments, specs):
    """No device may ever hold as many experts as there are, if they are sharded."""
    arrays = placed(mesh, arguments, specs)
    shardings = jax.tree.map(lambda x: x.sharding, (arrays[2], arrays[0]))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step, out_shardings=shardings).lower(*arrays).compile()
        assert_same(compiled(*arrays), expected(*arguments))
    text = compiled.as_text()
    assert TARGET in text
    assert not (specs[0]["down"][0] and re.search(rf"f32\[{EXPERTS},\d+,\d\d+\]", text))
    return text


@each_layout
@pytest.mark.parametrize(
    "kind", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=["auto", "explicit", "mixed"]
)
def test_meshes(kind, layout):
    text = check(make_mesh((2, 2), kind), with_gradients(moe), *problem(*layout))
    if kind is EXPLICIT and layout[0] not in (
        None,
        layout[1],
    ):  # Each device routes its own tokens.
        assert "all-gather" not in text
        assert "all-to-all" not in text


def test_an_activation_may_close_over_an_array_on_an_explicit_mesh():
    mesh = make_mesh((2, 2), EXPLICIT)
    ones = put(mesh, np.ones(HIDDEN, np.float32))
    step = with_gradients(functools.partial(moe, activation=lambda z: jax.nn.relu(z) * ones))
    check(mesh, step, *problem(*LAYOUTS["all three"]))


def test_an_accelerated_layer_on_an_automatic_mesh():
    step = jc.accelerate(with_gradients(layer), implementation="cuda")
    check(make_mesh((2, 2)), step, *problem("x", "y", None, low=0))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_shard_map_with_group_offset(kind):
    mesh, (arguments, specs) = make_mesh((2, 2), kind), problem("x", "y", None)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
    def sharded(a, ids):
        first = jax.lax.axis_index("y") * len(a["down"])
        return jax.lax.psum(moe(a, ids, group_offset=first), "y")

    check(mesh, with_gradients(sharded), arguments, specs)
    with jax.set_mesh(mesh):
        report = jc.explain(sharded, *placed(mesh, arguments, specs)[:2])
    assert "gathers its rows" in str(report)


def test_an_accelerated_step_inside_shard_map():
    mesh, (arguments, specs) = make_mesh((2, 2)), problem(("x", "y"), None, None, low=0)
    options = {"mesh": mesh, "in_specs": specs, "out_specs": (specs[2], specs[0])}
    step = jc.accelerate(jax.shard_map(with_gradients(layer), **options))
    check(mesh, step, arguments, specs)
    assert "gathers its rows" in str(jc.explain(step, *arguments))
