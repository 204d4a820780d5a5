"""On an automatic mesh, XLA's partitioner says how arrays are sharded while it compiles."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import custom_partitioning as partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, NamedSharding

from jax_cutlass._src import compat
from jax_cutlass._src.runtime.files import package_digest
from jax_cutlass._src.runtime.handler import driver_major
from jax_cutlass._src.runtime.nvrtc import toolchain
from jax_cutlass._src.sharding.shard import History, Run, Shard
from jax_cutlass._src.sharding.tilings import decode


def run_automatically(
    target: str,
    misread_axes: Callable[[], set[str]],
    shard: Shard,
    history: History,
    run: Run,
    results: Sequence[Any],
    *inputs: jax.Array,
) -> list[jax.Array]:
    """Returns arrays with the types `results`, which `run` makes on each device."""
    x64 = jax.config.read("jax_enable_x64")

    def partition(_: Any, operands: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        arrays = [*operands, *wanted]
        if names := misread_axes():
            raise ValueError(
                f"this JAX may count a product under auto_axes once for each device along "
                f"{min(names)!r}, which the program leaves unreduced somewhere; pass "
                'implementation="xla", or use JAX 0.12.2 or later'
            )
        axes, splits = decode(list(map(compat.tiling, arrays)), arrays[0].sharding.num_devices)
        placement = shard.place(axes, arrays, splits, history)
        mesh = AbstractMesh(tuple(axes.values()), tuple(map(str, axes)))

        def on_device(*blocks: jax.Array) -> list[jax.Array]:
            # The caller's settings need not hold any longer, or on this thread.
            with jax.sharding.use_abstract_mesh(compat.NO_MESH), jax.enable_x64(x64):
                return run(shard, placement, *blocks)

        taken, given = (
            [NamedSharding(mesh, way.spec) for way in ways]
            for ways in (placement.inputs, placement.results)
        )
        return mesh, on_device, given, tuple(taken)

    # JAX traces this for its types, and would run it only on one device.
    whole = partitioning.custom_partitioning(
        lambda *_: [jax.lax.empty(aval.shape, aval.dtype) for aval in results]
    )
    rule = _rule(shard, [array.shape for array in inputs])
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # JAX's compilation cache cannot see into `partition`, so the program must show what that uses.
    identity = repr((shard, target, toolchain(driver_major()), package_digest()))
    with set_xla_metadata(jax_cutlass=hashlib.sha256(identity.encode()).hexdigest()):
        return list(whole(*inputs))


def _rule(shard: Shard, shapes: Sequence[Sequence[int]]) -> Any:
    """Returns Shardy's rule for inputs of these shapes."""
    labels, units = shard.gemm.contraction, shard.units
    summed, whole, sizes = [], set(), dict[str, Any]()

    def factor(array: int, axis: int, label: int | None, size: int) -> Any:
        # With a factor of its own, the sharding of one operand's K does not spread to the other's.
        own = label is None or (label in labels.contracting and shard.gemm.batch_invariant)
        count = units.get(label, size) if label is not None else size
        if own or count == 1 != size:
            names, count = [f"own{array}_{axis}"], size
        else:
            names = [f"axis{list(shard.gemm.sizes).index(label or 0)}"]
        if count != size:  # Arrays have the same number of units, but not of elements in one.
            names.append(f"{names[0]}_of_{size // count}")
            sizes.update(zip(names, (count, size // count), strict=True))
        else:
            whole.update(names)
        summed.extend(names * (label in labels.contracting))
        return partitioning.CompoundFactor(*names) if len(names) > 1 else names[0]

    def mapping(array: int, own: Sequence[int | None], shape: Sequence[int]) -> Any:
        pairs = enumerate(zip(own, shape, strict=True))
        return partitioning.ArrayMapping(*(factor(array, axis, *pair) for axis, pair in pairs))

    inputs = tuple(map(mapping, range(len(shapes)), (own for _, own in shard.inputs()), shapes))
    outputs = tuple(mapping(len(shapes), x.labels, x.shape) for x in shard.gemm.result_types())
    return partitioning.SdyShardingRule(
        inputs,
        outputs,
        reduction_factors=tuple(dict.fromkeys(summed)),
        **{name: size for name, size in sizes.items() if name not in whole},
    )
