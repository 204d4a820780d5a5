"""Finds out, for `explain`, how a program's products are dealt out to devices."""

import collections
import dataclasses
import functools
import re
import uuid
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from jax_cutlass._src import compat
from jax_cutlass._src.lowering.backend import local_platform
from jax_cutlass._src.lowering.epilogue import Epilogue
from jax_cutlass._src.lowering.product import Product
from jax_cutlass._src.lowering.routing import XlaRoute, route
from jax_cutlass._src.lowering.setting import Setting
from jax_cutlass._src.lowering.stored import stored_value
from jax_cutlass._src.lowering.xla import lower_in_xla
from jax_cutlass._src.primitives.fused import fused_p
from jax_cutlass._src.primitives.plain import product_p
from jax_cutlass._src.sharding.placement import Placement
from jax_cutlass._src.sharding.rule import lower_shares
from jax_cutlass._src.sharding.share import Share

# Autotuning would be slow, and would wait for the other processes of a distributed program.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


class Dealt(NamedTuple):
    placement: Placement
    jaxpr: Any  # What each device runs.


class Survey:
    """Lowers the program without its kernels. On an automatic mesh, XLA also partitions it."""

    def __init__(self, traced: Any, platform: str) -> None:
        self.failure = "XLA finds that nothing uses it"  # Why a product may have no findings.
        self.is_on_one_device = False  # As under an abstract mesh on which no array lies.
        self._platform, self._compiling = platform, False
        self._found: dict[Hashable, list[list[Dealt]]] = collections.defaultdict(list)
        self._claimed: dict[int, list[Dealt]] = {}
        rules = dict.fromkeys((product_p, fused_p), self._lower)
        lowered = compat.lowered_with(traced, rules, local_platform())
        self._compiling = True
        try:
            if not self._is_complete():
                lowered.compile(_COMPILER_OPTIONS)
        except RuntimeError as error:
            # XLA passes on a callback's whole traceback.
            raised = re.findall(r"^\w+Error: (.*)", str(error), re.M)
            self.failure = raised[-1] if raised else str(error).splitlines()[0]

    def of(self, equation: JaxprEqn) -> list[Dealt]:
        """Ask in the program's order. A function that is called twice may be dealt out two ways."""
        if id(equation) not in self._claimed:
            found = self._found[_key(equation.params["product"], [v.aval for v in equation.invars])]
            self._claimed[id(equation)] = found.pop(0) if len(found) > 1 else next(iter(found), [])
        return self._claimed[id(equation)]

    def _is_complete(self) -> bool:
        return all(map(all, self._found.values()))

    def _lower(
        self,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        product: Product,
        epilogue: Epilogue | None = None,
    ) -> list[Any]:
        setting = dataclasses.replace(Setting.of(ctx), platform=self._platform)
        orders = [stored_value(value)[0] for value in values]
        chosen = route(product, epilogue, ctx.avals_in, orders, setting)
        self.is_on_one_device |= not (setting.partitioned or setting.in_shard_map)
        if not setting.partitioned or isinstance(chosen, XlaRoute):
            return lower_in_xla(ctx, values, product, epilogue)
        self._found[_key(product, ctx.avals_in)].append(found := list[Dealt]())
        run = functools.partial(self._run, found)
        # JAX's compilation cache must never take this program for the real one, or for another.
        return lower_shares(ctx, values, product, epilogue, run, uuid.uuid4().hex)

    def _run(self, found: list[Dealt], share: Share, placement: Placement, *blocks: Any) -> Any:
        traced = jax.make_jaxpr(functools.partial(share.run, placement))(*blocks)
        found.append(Dealt(placement, traced.jaxpr))
        if self._compiling and self._is_complete():
            raise RuntimeError("the rest of the compilation is not needed")
        return [lax.empty(aval.shape, aval.dtype) for aval in traced.out_avals]


def _key(product: Product, avals: Sequence[Any]) -> Hashable:
    return product, *((aval.shape, aval.dtype) for aval in avals)
