"""On an automatic mesh, XLA's partitioner says how all arrays lie while it compiles the program."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import custom_partitioning as partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, NamedSharding

from jax_cutlass._src import compat
from jax_cutlass._src.kernels.files import package_digest
from jax_cutlass._src.launch.handler import driver_major
from jax_cutlass._src.sharding.share import History, Run, Share
from jax_cutlass._src.sharding.tilings import decode


def run_automatically(
    target: str,
    share: Share,
    history: History,
    run: Run,
    results: Sequence[Any],
    *inputs: jax.Array,
) -> list[jax.Array]:
    """`results` are the avals to return."""
    x64 = jax.config.read("jax_enable_x64")

    def partition(_: Any, operands: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        arrays = [*operands, *wanted]
        axes, splits = decode(list(map(compat.tiling, arrays)), arrays[0].sharding.num_devices)
        placement = share.place(axes, arrays, splits, history)
        mesh = AbstractMesh(tuple(axes.values()), tuple(map(str, axes)))

        def on_device(*blocks: jax.Array) -> list[jax.Array]:
            # The caller's settings need not hold any longer, or on this thread.
            with jax.sharding.use_abstract_mesh(compat.NO_MESH), jax.enable_x64(x64):
                return run(share, placement, *blocks)

        taken, given = (
            [NamedSharding(mesh, way.spec) for way in ways]
            for ways in (placement.inputs, placement.results)
        )
        return mesh, on_device, given, tuple(taken)

    # JAX traces this for its types, and would run it only on one device.
    whole = partitioning.custom_partitioning(
        lambda *_: [jax.lax.empty(aval.shape, aval.dtype) for aval in results]
    )
    whole.def_partition(partition, decode_shardings=False, sharding_rule=_rule(share, len(results)))
    # JAX's compilation cache cannot see into `partition`, so the program must show what that uses.
    identity = repr((share, target, driver_major(), package_digest()))
    with set_xla_metadata(jax_cutlass=hashlib.sha256(identity.encode()).hexdigest()):
        return list(whole(*inputs))


def _rule(share: Share, results: int) -> Any:
    labels, summed = share.product.contraction, []

    def factor(array: int, axis: int, label: int | None) -> str:
        # With a factor of its own, one operand's summed axis does not come to split the other's.
        own = label is None or (label in labels.summed and share.product.batch_invariant)
        name = f"own{array}_{axis}" if own else f"axis{list(share.sizes).index(label or 0)}"
        summed.extend([name] * (label in labels.summed))
        return name

    def mapping(array: int, own: Sequence[int | None]) -> Any:
        return partitioning.ArrayMapping(*(factor(array, *pair) for pair in enumerate(own)))

    inputs = tuple(mapping(*pair) for pair in enumerate(share.inputs))
    return partitioning.SdyShardingRule(
        inputs, (mapping(0, labels.out),) * results, reduction_factors=tuple(dict.fromkeys(summed))
    )
