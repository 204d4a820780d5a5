"""Where in a program, and in what kind of program, a product stands."""

from dataclasses import dataclass
from typing import Self

import jax
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.product import Product


@dataclass(frozen=True)
class Setting:
    platform: str
    partitioned: bool  # Whether several devices share the product.
    in_shard_map: bool = False
    exporting: bool = False

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> Self:
        platform = " and ".join(ctx.platforms or ctx.module_context.platforms)
        flags = (compat.is_partitioned, compat.is_in_shard_map, compat.is_exporting)
        return cls(platform, *(flag(ctx) for flag in flags))

    def obstacle(self, product: Product) -> str | None:
        """What keeps us from dealing the product out to the devices."""
        if not self.partitioned or product.is_explicit:
            return None
        if self.in_shard_map:
            return "it is in a shard_map that leaves mesh axes automatic (make those explicit)"
        if self.exporting:
            return "a partitioning rule cannot be exported (use an explicit mesh or shard_map)"
        if not jax.config.values.get("jax_use_shardy_partitioner", True):
            return "our partitioning rule needs jax_use_shardy_partitioner"
        return None
