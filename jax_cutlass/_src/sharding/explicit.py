"""On an explicit mesh the types say how arrays are sharded, so `shard_map` can run the shards."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_cutlass._src.sharding.moves import Split
from jax_cutlass._src.sharding.shard import History, Run, Shard


def run_explicitly(
    shard: Shard, history: History, run: Run, results: Sequence[Any], *inputs: jax.Array
) -> list[jax.Array]:
    """Returns arrays with the types `results`, which `run` makes on each device."""
    mesh = results[0].sharding.mesh
    axes = {x: size for x, size in mesh.shape.items() if size > 1 and x not in mesh.manual_axes}

    def split(entry: Any) -> Split:
        return tuple(filter(axes.get, entry if isinstance(entry, tuple) else [entry]))

    avals = [*map(jax.typeof, inputs), *results]
    splits = [tuple(map(split, aval.sharding.spec)) for aval in avals]
    placement = shard.place(axes, avals, splits, history)
    in_specs = [way.spec for way in placement.inputs]
    with jax.sharding.use_abstract_mesh(mesh):
        blocks = jax.sharding.reshard(list(inputs), [NamedSharding(mesh, s) for s in in_specs])
        made = jax.shard_map(
            functools.partial(run, shard, placement),
            in_specs=tuple(in_specs),
            out_specs=[way.spec for way in placement.results],
            axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
            check_vma=False,
        )(*blocks)
        return list(jax.sharding.reshard(made, [aval.sharding for aval in results]))
