"""How a graph's values are used, and so which of them XLA must keep in memory."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass._src.fusion.graph import Graph, Step
from jax_cutlass._src.fusion.kernel_part import literal_of
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.fusion.views import IDENTITIES, MOVES
from jax_cutlass._src.program.products import ALL_PRODUCTS, PRODUCTS

VIEWS = (*IDENTITIES, "reshape", "squeeze", "transpose")
# A value with this name is a copy for a stack. XLA has a kernel write that in place, but only if
# nothing else uses it. Without a kernel, the name costs nothing.
FOR_STACK = "jax_cutlass_for_stack"
_REDUCTIONS = ("reduce_", "argmax", "argmin")
# These turn a difference in the last bit of an operand into another result. The derivative of
# `max`, for one, tests whether an operand equals the result.
_DISCONTINUOUS = """argmax argmin ceil clamp eq floor ge gt is_finite le lt max min ne reduce_max
reduce_min rem round sign top_k jax_cutlass_short_top_k""".split()  # noqa: SIM905
# A kernel recomputes no longer chain than this.
_MAX_DEPTH = 24
_MAX_CAP = 128


class Uses:
    """XLA fuses a value into an elementwise step, a reduction or a move. Others need it stored."""

    def __init__(self, graph: Graph, stacked: int = 0) -> None:
        """The graph's last `stacked` outputs go into the stacks of a `scan`."""
        self.graph = graph
        for place in range(len(graph.outputs) - stacked, len(graph.outputs)):
            _copy_output(graph, place)
        self.steps = graph.steps_to(
            graph.outputs, also=(x for x in graph.steps if x.equation.effects)
        )
        self.users: dict[int, list[Step]] = defaultdict(list)
        self.outputs = set(graph.outputs)
        self.stored = set(graph.outputs)
        self.always_stored = set(graph.outputs)  # Something other than a product needs these.
        self.written: set[int] = set()  # Kernels that were chosen so far write these.
        # Two evaluations of these floats must not differ. So each is computed in one place, and
        # rounded to its type before any use.
        self.sensitive: set[int] = set()
        self._capped: set[int] = set()  # These lead to a softmax only through a soft cap.
        self._bases: dict[int, int | None] = {}
        for step in reversed(self.steps):
            for value in step.inputs:
                self.users[value].append(step)
            if self._is_capped(step):
                self.sensitive.difference_update(step.outputs)
                self._capped.update(step.inputs)
                self.sensitive.update(x for x in step.inputs if _is_narrow(graph.avals[x]))
            elif self._is_sensitive(step):
                self.sensitive.update(x for x in step.inputs if _is_float(graph.avals[x]))
            if step.name in VIEWS and not is_for_stack(step):
                for kept in (self.stored, self.always_stored):
                    kept.update(step.inputs if step.outputs[0] in kept else ())
            elif not (
                step.name.startswith(_REDUCTIONS)
                or step.name in MOVES
                or is_elementwise(step, graph)
            ):
                # A scatter computes its indices and its updates as it reads them.
                needed = step.inputs[:1] if step.name.startswith("scatter") else step.inputs
                self.stored.update(needed)
                self.always_stored.update(() if step.name in PRODUCTS else needed)

    def _is_sensitive(self, step: Step) -> bool:
        """Returns whether the step needs the very bits of its operands that other steps see."""
        if step.name == "convert_element_type" and not _is_float(self.graph.avals[step.outputs[0]]):
            return True
        if step.name == "sub":  # A softmax overflows unless this cancels exactly.
            return any(user.name == "exp" for user in self.users[step.outputs[0]])
        moves = step.name in (*VIEWS, *MOVES) and step.name != "convert_element_type"
        if moves or is_repeatable(step, self.graph):
            return not self.sensitive.isdisjoint(step.outputs)
        return step.name in _DISCONTINUOUS

    def _is_capped(self, step: Step) -> bool:
        """Returns whether it is a float32 step of `cap * tanh(z / cap)` before a softmax.

        Such values are so small that a softmax does not mind their last bits. The 16-bit values
        that they start from must still be the same in each evaluation.
        """
        graph, output = self.graph, next(iter(step.outputs), 0)
        if not (output in self._capped or (step.name == "mul" and output in self.sensitive)):
            return False
        if not is_elementwise(step, graph) or graph.avals[output].dtype != jnp.float32:
            return False
        if output in self._capped:
            return output not in self.sensitive
        caps = (literal_of(graph, x)[0] for x in step.inputs)
        sources = (x.name for x in map(graph.producers.get, step.inputs) if x)
        users = {x.name for x in self.users[output] if self._is_sensitive(x)}
        is_small = any(cap is not None and abs(cap) <= _MAX_CAP for cap in caps)
        return is_small and "tanh" in sources and users <= {"reduce_max", "sub"}

    def viewed(self, value: int) -> int:
        """Returns the value of which this one is a view, or else the value itself."""
        while (step := self.graph.producers.get(value)) and step.name in VIEWS:
            value = step.inputs[0]
        return value

    @functools.cached_property
    def readers(self) -> dict[int, list[Step]]:
        """Returns the products that read each value or a view of it, in their order."""
        readers = defaultdict(list)
        for step in (step for step in self.steps if step.name in ALL_PRODUCTS):
            for value in step.inputs:
                readers[self.viewed(value)].append(step)
        return readers

    def base(self, value: int, depth: int = 0) -> int | None:
        """Returns the one array of the value's size from which it is cheapest to get the value.

        That may be the value itself. It is None if the value follows from smaller arrays alone.
        """
        if value not in self._bases:
            self._bases[value] = self._find_base(value, depth)
        return self._bases[value]

    def _find_base(self, value: int, depth: int) -> int | None:
        graph, step = self.graph, self.graph.producers.get(value)
        if step is None or value in self.written or depth > _MAX_DEPTH:
            return value
        aval = graph.avals[value]
        is_broadcast = step.name in ("broadcast_in_dim", "iota")
        is_kept = value in self.stored or value in self.sensitive or self._adds_a_bias(step)
        if step.name in ("max", "min"):  # It has the bits of an operand, wherever it is computed.
            is_kept = value in self.always_stored
        if not is_broadcast and (is_kept or not is_elementwise(step, graph)):
            return value
        whole = (x for x in step.inputs if graph.avals[x].size == aval.size)
        bases = {base for x in whole if (base := self.base(x, depth + 1)) is not None}
        if len(bases) != 1:
            return value if bases else None
        (base,) = bases
        is_narrow = graph.avals[base].dtype.itemsize <= aval.dtype.itemsize
        return base if is_narrow or self.is_in_memory(base) else value

    def is_in_memory(self, value: int) -> bool:
        """Returns whether a kernel can read the value without making XLA store one more array."""
        step = self.graph.producers.get(value)
        is_kept = value in self.stored or value in self.written
        return step is None or is_kept or step.name in ALL_PRODUCTS or self._adds_a_bias(step)

    def _adds_a_bias(self, step: Step) -> bool:
        """XLA stores such a sum in the place of the product's result."""
        graph = self.graph
        if step.name != "add":
            return False
        size = graph.avals[step.outputs[0]].size
        whole = (x for x in step.inputs if graph.avals[x].size == size and len(self.users[x]) == 1)
        return any(x.name in PRODUCTS for x in filter(None, map(graph.producers.get, whole)))


def is_exact(step: Step, graph: Graph) -> bool:
    """Returns whether an elementwise step passes on every value as it is."""
    if step.name == "convert_element_type":
        before, after = (graph.avals[x[0]].dtype for x in (step.inputs, step.outputs))
        truncates = jnp.issubdtype(before, jnp.inexact) and jnp.issubdtype(after, jnp.integer)
        is_signed = jnp.issubdtype(before, jnp.signedinteger)
        wraps = is_signed and jnp.issubdtype(after, jnp.unsignedinteger)
        return bool(before == after or (before.itemsize < after.itemsize and not truncates | wraps))
    return step.name in ("name", "reduce_precision") and is_elementwise(step, graph)


def is_repeatable(step: Step, graph: Graph) -> bool:
    """Returns whether an elementwise step gives the same bits wherever it runs."""
    return is_exact(step, graph) or step.name == "select_n"


def _is_narrow(aval: Any) -> bool:
    return _is_float(aval) and aval.dtype.itemsize < 4


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.floating))


def is_for_stack(step: Step) -> bool:
    return step.name == "name" and step.params["name"] == FOR_STACK


def _copy_output(graph: Graph, place: int) -> None:
    value = graph.outputs[place]
    if (step := graph.producers.get(value)) and graph.avals[value].ndim > 1:
        with step.equation.ctx.manager:
            copy = jax.make_jaxpr(lambda x: checkpoint_name(x, FOR_STACK))(graph.avals[value])
        (graph.outputs[place],) = graph.add(copy.jaxpr, (), [value], step.scope, graph.steps)
