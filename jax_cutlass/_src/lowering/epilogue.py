"""A traced epilogue, as the fused primitive carries it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from jax_cutlass._src.fusion.graph import Graph
from jax_cutlass._src.fusion.partition import Partition, partition
from jax_cutlass._src.fusion.picking import evaluate_with_wide_gradients

EFFECTS = "a side effect or a collective, which cannot be fused"


@dataclasses.dataclass(frozen=True, eq=False)
class Epilogue:
    """The jaxpr takes the accumulators and then the captured arrays, and has no constants."""

    jaxpr: Jaxpr
    accumulators: int
    batch_invariant: bool
    gathers: bool = False  # As `partition` takes it.

    def __call__(self, *inputs: Any) -> list[Any]:
        return list(jax.core.eval_jaxpr(self.jaxpr, (), *inputs))

    def __repr__(self) -> str:
        return str(self.jaxpr)

    def depends(self, output: int) -> bool:
        """Whether that output needs an accumulator."""
        wanted = [i == output for i in range(len(self.jaxpr.outvars))]
        return any(partial_eval.dce_jaxpr(self.jaxpr, wanted)[1][: self.accumulators])

    def pruned(self, outputs: list[bool]) -> tuple["Epilogue", list[bool]]:
        """With those outputs alone. Also says which captured arrays it still takes."""
        keep = [i < self.accumulators for i in range(len(self.jaxpr.invars))]
        jaxpr, used = partial_eval.dce_jaxpr(self.jaxpr, outputs, keep)
        smaller = self if all(outputs) and all(used) else dataclasses.replace(self, jaxpr=jaxpr)
        return smaller, used[self.accumulators :]

    def without_accumulators(self, outputs: list[bool], captured: Sequence[Any]) -> list[Any]:
        """Evaluates outputs that need none."""
        jaxpr, used = partial_eval.dce_jaxpr(self.jaxpr, outputs)
        inputs = itertools.compress(captured, used[self.accumulators :])
        return list(jax.core.eval_jaxpr(jaxpr, (), *inputs))

    @property
    def obstacle(self) -> str | None:
        """What keeps a part of it out of the kernel."""
        return EFFECTS if self.jaxpr.effects else self.partition.obstacle

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.jaxpr)

    @functools.cached_property
    def partition(self) -> Partition:
        return partition(self.graph, self.accumulators, self.batch_invariant, self.gathers)


def weight_count(epilogue: Epilogue | None) -> int:
    return epilogue.accumulators if epilogue else 1


def trace_epilogue(
    fn: Callable[..., Sequence[Any]],
    accumulator_avals: Sequence[Any],
    batch_invariant: bool,
    gathers: bool = False,
) -> tuple[Epilogue, list[Any]]:
    """Also returns the arrays that `fn` closes over."""
    closed = jax.make_jaxpr(fn)(*accumulator_avals)
    captured = list(closed.consts)

    def opened(accumulators: Sequence[Any], captured: Sequence[Any]) -> Any:
        evaluate = evaluate_with_wide_gradients if gathers else jax.core.eval_jaxpr
        return evaluate(closed.jaxpr, captured, *accumulators)

    captured_avals = [var.aval for var in closed.jaxpr.constvars]
    jaxpr = jax.make_jaxpr(opened)(accumulator_avals, captured_avals).jaxpr
    return Epilogue(jaxpr, len(accumulator_avals), batch_invariant, gathers), captured
