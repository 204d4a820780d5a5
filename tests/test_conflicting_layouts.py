"""However a product's arrays are sharded, `accelerate` moves and computes no more than XLA."""

import functools
import itertools
import math
import os
import random
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.sharding.collectives import moved
from jax_cutlass._src.sharding.moves import own_move
from tests.accelerated import forced, rows
from tests.meshes import AUTO, EXPLICIT, local_flops, make_mesh, put, received_bytes
from tests.support import assert_same, integers, matmul, only_plans, tiled

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("highest_precision"),
]
KINDS = {"automatic": AUTO, "explicit": EXPLICIT}
both_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
MESHES = [(2, 4), (4, 2), (2, 2, 2), (2, 2), (8,), (2, 3)]
PRODUCTS = ["mk,kn->mn", "smk,kn->smn", "bmk,bkn->bmn", "skm,skn->mn"]


@pytest.fixture(autouse=True)
def one_tile():
    """So that few kernels are compiled."""
    with only_plans(tiled(next(t for t in simt.TILES[1] if t.m == t.n == 64))):
        yield


class Case(NamedTuple):
    mesh: tuple[int, ...]
    product: str
    sizes: tuple[int, ...]  # These are in the alphabetical order of their letters.
    layouts: str  # With "x,- -,yx x,y", the right operand has `P(None, ("y", "x"))`.
    fused: bool = False
    readers: int = 1  # So many products read the left operand.


def specs_of(layouts):
    return [P(*(tuple(x.strip("-")) for x in own.split(","))) for own in layouts.split()]


def check(case, kind):
    mesh, (lhs, rhs, out) = make_mesh(case.mesh, kind), re.split(",|->", case.product)
    sizes = dict(zip(sorted({*lhs, *rhs}), case.sizes, strict=True))
    arrays = zip((lhs, rhs, out), specs_of(case.layouts), strict=True)
    a, b, c = (put(mesh, integers(*map(sizes.get, x), limit=2), *spec) for x, spec in arrays)
    paired = ([x for x in lhs if x in rhs and (x in out) == is_batch] for is_batch in (False, True))
    numbers = [[[own.index(x) for x in letters] for own in (lhs, rhs)] for letters in paired]
    out_sharding = c.sharding if kind == EXPLICIT else None

    def program(a, b, c):
        weights = (b + i if i else b for i in range(case.readers))
        results = [lax.dot_general(a, w, numbers, out_sharding=out_sharding) for w in weights]
        return [jnp.abs(y + c) if case.fused else y for y in results]

    def flops(row):
        shapes = re.findall(r"\[([\d,]+)\]", row.outcome)[:2]
        local = dict(zip(lhs + rhs, ",".join(shapes).split(","), strict=True))
        return 2 * math.prod(map(int, local.values()))

    def constrained(fn):
        place = jax.sharding.reshard if kind == EXPLICIT else lax.with_sharding_constraint
        return jax.jit(lambda *args: place(fn(*args), c.sharding))

    with jax.set_mesh(mesh):
        jitted = [constrained(fn) for fn in (forced(program), program)]
        ours, theirs = (fn.lower(a, b, c).compile() for fn in jitted)
        found = rows(jitted[0], a, b, c)
    # XLA is no oracle here: in JAX 0.10.2 its own result is wrong for a few layouts.
    for i, result in enumerate(ours(a, b, c)):
        expected = np.einsum(case.product, np.asarray(a), np.asarray(b) + i)
        assert_same(result, abs(expected + np.asarray(c)) if case.fused else expected)
    assert " dot(" not in ours.as_text()
    assert sum(map(flops, found)) <= local_flops(theirs.as_text()), case
    assert received_bytes(ours.as_text()) <= received_bytes(theirs.as_text()), case


def random_case(seed):
    rng = random.Random(seed)
    mesh, product = rng.choice(MESHES), rng.choice(PRODUCTS)

    def layout(letters):
        axes = rng.sample("xyz"[: len(mesh)], len(mesh))
        places = {axis: rng.randrange(len(letters) + 1) for axis in axes}
        splits = ("".join(x for x in axes if places[x] == i) for i in range(len(letters)))
        return ",".join(split or "-" for split in splits)

    letters = sorted(set(re.findall(r"\w", product)))
    sizes = tuple(math.prod(mesh) * rng.choice([2, 4, 8] if x in "mkn" else [2]) for x in letters)
    layouts = " ".join(map(layout, re.split(",|->", product)))
    return Case(mesh, product, sizes, layouts, fused=rng.random() < 0.5)


@both_kinds
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_LAYOUTS", "12"))))
def test_random_layouts(seed, kind):
    check(random_case(seed if kind == AUTO else f"explicit {seed}"), kind)


MATRICES, STACKED, BATCHED, TWO_SUMS = PRODUCTS
HARD = {
    "a slice before an exchange": Case((2, 4), MATRICES, (16, 16, 16), "-,x -,x xy,-", True),
    "two sums with swapped axes": Case((2, 4), TWO_SUMS, (16, 32, 16, 16), "y,x,- x,y,- -,-"),
    "two sums, one split twice": Case((2, 4), TWO_SUMS, (64, 64, 16, 16), "-,yx,- y,x,- y,-"),
    "a sum on other devices": Case((2, 4), TWO_SUMS, (32, 64, 32, 16), "y,-,- x,-,y -,y", True),
    "a batch on other devices": Case((2, 2), BATCHED, (16, 8, 64, 16), "-,y,x y,x,- x,-,-", True),
    "K follows the weights": Case((2, 2), MATRICES, (8, 16, 32), "xy,- x,y -,x"),
    "a replicated result": Case((2, 4), MATRICES, (16, 64, 32), "-,xy x,y -,-", True),
    "rows that are split anew": Case((2, 2, 2), STACKED, (32, 32, 8, 8), "y,-,z yz,- xy,z,-"),
    "a moving result": Case((2, 4), BATCHED, (8, 32, 64, 32), "yx,-,- yx,-,- x,y,-", True),
    "an operand that follows the other": Case(
        (2, 2, 2), BATCHED, (16, 16, 64, 64), "-,-,xyz y,x,z -,x,y", True
    ),
    "half of a mesh axis": Case((2, 4), MATRICES, (32, 32, 32), "-,x x,- x,-"),
    "a shared gather": Case((2, 4), MATRICES, (32, 64, 64), "y,- -,x -,x", True, readers=3),
    "a shared exchange": Case((2, 4), BATCHED, (8, 16, 64, 16), "x,-,y -,xy,- yx,-,-", readers=3),
}


@both_kinds
@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_hard_layouts(case, kind):
    check(case, kind)


@both_kinds
@pytest.mark.parametrize("name", ["plain", "pair", "reduction"])
def test_accumulators_move_if_their_epilogue_would_move_more(name, kind):
    mesh = make_mesh((8,), kind)
    a, b = put(mesh, integers(8, 16, 64), "x"), put(mesh, integers(8, 64, 16), "x")
    c = put(mesh, integers(8, 16, 16), None, "x")

    def program(product, a, b, c):
        def epilogue(*sums):
            y = sums[0] * c + sums[-1]
            return (y, y.max(1)) if name == "reduction" else (y, abs(y))

        weights, spec = (b, b + 1) if name == "pair" else b, P(None, "x")
        out_sharding = spec if kind == EXPLICIT else None
        y, other = product(a, weights, epilogue=epilogue, out_sharding=out_sharding)
        return y if kind == EXPLICIT else lax.with_sharding_constraint(y, spec), other

    ours = functools.partial(program, matmul)
    theirs = functools.partial(program, functools.partial(jc.matmul, implementation="xla"))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(ours)(a, b, c), jax.jit(theirs)(a, b, c))
        report = str(jc.explain(ours, a, b, c))
    if name != "pair" and kind == EXPLICIT:
        assert "then a move to other devices, then the epilogue in XLA" in report


@pytest.mark.parametrize("shape", [(2, 4), (3, 2)], ids=str)
def test_devices_can_make_any_move_themselves(shape):
    mesh, whole = make_mesh(shape), np.arange(24 * 24, dtype=np.int32).reshape(24, 24)
    splits = [(), ("x",), ("y",), ("x", "y"), ("y", "x")]
    layouts = [(a, b) for a in splits for b in splits if not {*a} & {*b}]
    pairs = [(a, b) for a, b in itertools.permutations(layouts, 2) if a[0] > a[1]]

    def move(source, target):
        _, steps = own_move(mesh.shape, whole.shape, source, target)
        specs = {"in_specs": P(*source), "out_specs": P(*target), "check_vma": False}
        return jax.shard_map(lambda x: moved(x, steps, mesh.shape), mesh=mesh, **specs)

    arrays = [put(mesh, whole, *source) for source, _ in pairs]
    program = jax.jit(lambda *xs: [move(*pair)(x) for pair, x in zip(pairs, xs, strict=True)])
    for pair, result in zip(pairs, program(*arrays), strict=True):
        for shard in result.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index], str(pair))
