"""Estimates how much temporary memory XLA's buffer assignment gives a graph.

It finds the arrays that XLA stores, orders the steps that write them, and adds up what is live.
Where XLA has a choice, it is taken to need the least memory. The estimate serves to compare two
forms of one program, in which most of its errors cancel.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.translation import is_elementwise
from jax_cutlass._src.kernels.buffers import Argument, Partials, Workspace
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.lowering.custom_call import overwritten_inputs
from jax_cutlass._src.program.donation import is_fusable
from jax_cutlass._src.program.memory import POWERS
from jax_cutlass._src.program.products import ALL_PRODUCTS
from jax_cutlass._src.program.uses import VIEWS, Uses

# These keep the estimate linear. It counts no more readers of a value, fuses no more arrays into
# one, and places temporaries in no more of the outputs.
_MAX_READERS, _MAX_SOURCES, _MAX_OUTPUTS = 8, 16, 16


class _Storage:
    """Finds the steps whose results XLA stores, and the stored arrays that each of them reads."""

    def __init__(self, uses: Uses) -> None:
        self.uses, self.graph = uses, uses.graph
        self.fusable = {x for x in uses.steps if is_fusable(x, uses) or x.name == "iota"}
        self.prologues: set[int] = set()  # XLA's products can compute these as they read them.
        self.reads: dict[Step, list[int]] = {}
        self._sources: dict[int, frozenset[int]] = {}  # It has each value that is not stored.
        readers = self._count_readers()
        for step in uses.steps:
            sources = self.sources(step.inputs)
            if step in self.fusable and self._is_prologue(step):
                self.prologues.update(step.outputs)
            if step not in self.fusable or self._is_stored(step, sources, readers[step.outputs[0]]):
                self.reads[step] = sorted(sources)
            else:
                self._sources.update(dict.fromkeys(step.outputs, sources))

    def sources(self, values: Iterable[int]) -> frozenset[int]:
        """Returns the stored arrays from which XLA computes these values."""
        arrays = (x for x in values if x not in self.graph.literals)
        return frozenset[int]().union(*(self._sources.get(x, (x,)) for x in arrays))

    def nbytes(self, *values: int) -> int:
        """Returns their size. A token and an array whose shape is symbolic have none."""
        avals = map(self.graph.avals.__getitem__, values)
        sized = (x for x in avals if isinstance(getattr(x, "size", None), int))
        return sum(x.size * x.dtype.itemsize for x in sized)

    def _count_readers(self) -> dict[int, int]:
        """Returns into how many of XLA's kernels each value would be fused."""
        readers = defaultdict[int, set[Step]](set)
        for step in reversed(self.uses.steps):
            is_fused = step in self.fusable and self.uses.stored.isdisjoint(step.outputs)
            own = {x for value in step.outputs for x in readers[value]} if is_fused else {step}
            for value in step.inputs:
                readers[value].update(itertools.islice(own, _MAX_READERS))
        return defaultdict(int, {x: min(len(own), _MAX_READERS) for x, own in readers.items()})

    def _is_stored(self, step: Step, sources: frozenset[int], readers: int) -> bool:
        """Returns whether XLA writes the step's results, instead of repeating it in each reader."""
        uses, output = self.uses, step.outputs[0]
        if step.name in VIEWS:
            return False
        if not uses.stored.isdisjoint(step.outputs):
            return output in uses.always_stored or output not in self.prologues
        if len(sources) > _MAX_SOURCES or (step.name == "add" and uses.is_in_memory(output)):
            return True
        if readers < 2 or len(uses.users[output]) < 2:
            return False
        # Either form of a GELU's distribution function takes too long to compute twice.
        if step.name in ("erf", "erfc") or (step.name == "tanh" and output not in self.prologues):
            return True
        read = self.nbytes(*sources)
        return readers * read > read + (1 + readers) * self.nbytes(*step.outputs)

    def _is_prologue(self, step: Step) -> bool:
        """Returns whether the step continues a function of one array that never narrows it."""
        arrays = [x for x in step.inputs if self._sources.get(x, x not in self.graph.literals)]
        if len(arrays) != 1 or (arrays[0] in self._sources and arrays[0] not in self.prologues):
            return False
        is_wide = step.name not in POWERS and self.nbytes(*arrays) <= self.nbytes(*step.outputs)
        return step.name in VIEWS or (is_wide and is_elementwise(step, self.graph))


def _schedule(storage: _Storage) -> list[Step]:
    """Returns the steps in an order like that of XLA's scheduler, which minimises memory.

    They keep the graph's order, except that a step runs as soon as it frees more than it writes,
    and that a fusion of nothing but arguments waits for its first reader.
    """
    reads, producers = storage.reads, storage.graph.producers
    done, kept = dict[Step, None](), storage.sources(storage.graph.outputs)
    temporaries = {step: [x for x in own if x in producers] for step, own in reads.items()}
    waiting = {step for step in reads if step in storage.fusable and not temporaries[step]}
    missing = {x: sum(producers[y] not in waiting for y in own) for x, own in temporaries.items()}
    freed = {step: -storage.nbytes(*step.outputs) for step in reads}
    readers = defaultdict[int, dict[Step, None]](dict)
    for step, own in temporaries.items():
        for value in own:
            readers[value][step] = None

    def last_reader(value: int) -> list[Step]:
        """Credits the array to the only reader that it has left, if so, and returns that."""
        last = list(readers[value]) if len(readers[value]) == 1 and value not in kept else []
        for step in last:
            freed[step] += storage.nbytes(value)
        return last

    for value in list(readers):
        last_reader(value)
    for first in (step for step in reads if step not in waiting):
        pending = [first]
        while pending:
            if (step := pending.pop()) in done:
                continue
            done.update(dict.fromkeys(producers[x] for x in temporaries[step]))
            done[step], changed = None, []
            for value in temporaries[step]:
                del readers[value][step]
                changed += last_reader(value)
            for reader in (x for value in step.outputs for x in readers[value]):
                missing[reader] -= 1
                changed.append(reader)
            pending += (x for x in changed if not missing[x] and freed[x] > 0)
    return list(done | dict.fromkeys(reads))


@dataclass(eq=False)
class _Buffer:
    """An array that is live from the time `start` up to, but not including, the time `end`."""

    nbytes: int
    start: int
    end: int
    steps: list[Step]  # Its writer comes first, and then its readers.
    is_in_tuple: bool = False  # XLA's fusions never overwrite one of a custom call's many results.
    is_surplus: bool = False  # Without our kernels, XLA would most likely do without it.


class Liveness:
    """`usage` has the bytes that are live while each step of `schedule` runs."""

    def __init__(self, uses: Uses, plans: Mapping[Step, Plan], *, is_loop: bool) -> None:
        """`plans` has the plan of each step that runs a kernel."""
        self._storage = storage = _Storage(uses)
        self._buffers: dict[int, _Buffer] = {}
        self._scratch: list[_Buffer] = []
        self.schedule = _schedule(storage)
        self._last_reads = {
            x: t for t, step in enumerate(self.schedule) for x in storage.reads[step]
        }
        for time, step in enumerate(self.schedule):
            self._run(step, time, plans.get(step))
        self._join_siblings()
        values = sorted(storage.sources(uses.graph.outputs) & self._buffers.keys())
        outputs = {self._buffers[value]: uses.graph.avals[value] for value in values}
        rest = [x for x in (*self._buffers.values(), *self._scratch) if x not in outputs]
        self._temporaries = rest if is_loop else self._not_placed_in(outputs, rest)
        changes = [0] * (len(self.schedule) + 1)
        for buffer in self._temporaries:
            changes[buffer.start] += buffer.nbytes
            changes[buffer.end] -= buffer.nbytes
        self.usage = list(itertools.accumulate(changes[:-1]))
        self.peak = max(self.usage, default=0)

    def suspects(self) -> list[Step]:
        """Returns the steps that have a part in the peak, with the likeliest cause first."""
        time = self.usage.index(self.peak)
        live = [x for x in self._temporaries if x.start <= time < x.end]
        live.sort(key=lambda x: -x.nbytes)
        running = self.schedule[time]
        groups = [
            *(x.steps[:1] for x in live if x.is_in_tuple and running in x.steps),
            *(x.steps for x in live if x.is_surplus),
            [running],
            *(x.steps[:1] for x in live if x.is_in_tuple),
            *(x.steps for x in live),
        ]
        return list(dict.fromkeys(itertools.chain(*groups)))

    def _run(self, step: Step, time: int, plan: Plan | None) -> None:
        """Allocates the step's results, and ends the lives of the arrays that it reads last."""
        storage = self._storage
        read = {x: self._buffers[x] for x in storage.reads[step] if x in self._buffers}
        for buffer in read.values():
            buffer.end = time + 1
            buffer.steps.append(step)
        made = [_Buffer(storage.nbytes(value), time, time + 1, [step]) for value in step.outputs]
        self._buffers.update(zip(step.outputs, made, strict=True))
        if plan:
            self._add_scratch(plan, made)
            donated = (step.inputs[x.index] for x in overwritten_inputs(plan.problem))
            overwritten = storage.sources(donated) & read.keys()
        elif step.name in ALL_PRODUCTS:
            overwritten = frozenset()
        else:
            sizes, is_fusion = {x.nbytes for x in made}, step in storage.fusable
            alike = (x for x, own in read.items() if own.nbytes in sizes)
            overwritten = frozenset(x for x in alike if not (is_fusion and read[x].is_in_tuple))
            for value, buffer in zip(step.outputs, made, strict=True):
                buffer.is_surplus = value in storage.prologues
        for value in (x for x in overwritten if self._last_reads[x] == time):
            read[value].end = time

    def _join_siblings(self) -> None:
        """Keeps a fusion's result live until a later fusion of the same array has run.

        XLA merges the two into one kernel, unless the later one depends on the earlier one.
        """
        storage, producers = self._storage, self._storage.graph.producers
        ancestors, siblings = dict[Step, int](), defaultdict[int, list[_Buffer]](list)
        for time, step in enumerate(self.schedule):
            earlier = (ancestors[producers[x]] for x in storage.reads[step] if x in producers)
            ancestors[step] = functools.reduce(operator.or_, earlier, 1 << time)
            if step not in storage.fusable or len(step.outputs) > 1:
                continue
            shape = storage.graph.avals[step.outputs[0]].shape
            for value in (x for x in storage.reads[step] if storage.graph.avals[x].shape == shape):
                for other in siblings[value][-_MAX_READERS:]:
                    if not ancestors[step] >> other.start & 1:
                        other.end = max(other.end, time + 1)
                siblings[value].append(self._buffers[step.outputs[0]])

    def _add_scratch(self, plan: Plan, made: list[_Buffer]) -> None:
        """Adds a kernel's partial results, its workspaces and the copies of its operands."""
        buffers, (time, step) = plan.buffers(), (made[0].start, made[0].steps[0])
        sizes = [x.nbytes for x in buffers if isinstance(x, Workspace | Partials)]
        for buffer in made:
            buffer.is_in_tuple = len(made) > 1 or bool(sizes)
        copied = (x for x in buffers if isinstance(x, Argument) and x.is_rewritten)
        sizes += (x.size * x.dtype.itemsize for x in copied)
        self._scratch += (_Buffer(x, time, time + 1, [step], is_surplus=True) for x in sizes)

    def _not_placed_in(self, outputs: Mapping[_Buffer, Any], rest: list[_Buffer]) -> list[_Buffer]:
        """Returns the buffers that do not fit into an output before that is written.

        XLA places the largest first, and among those the earliest, each in the first free output.
        """
        graph, donated = self._storage.graph, defaultdict[Any, int](int)
        # An output may take the place of an argument of its type, which is in use until last read.
        for value, aval in enumerate(graph.avals[: len(graph.jaxpr.invars)]):
            donated[aval] = max(donated[aval], self._last_reads.get(value, 0))
        hosts = sorted(outputs, key=lambda x: -x.nbytes)[:_MAX_OUTPUTS]
        free = {host: _times(donated[outputs[host]], host.start) for host in hosts}
        unplaced = []
        for buffer in sorted(rest, key=lambda x: (-x.nbytes, x.start)):
            times = _times(buffer.start, buffer.end)
            fitting = (x for x in hosts if x.nbytes >= buffer.nbytes and free[x] & times == times)
            if host := next(fitting, None):
                free[host] ^= times
            else:
                unplaced.append(buffer)
        return unplaced


def _times(start: int, end: int) -> int:
    """Returns the times from `start` up to `end` as a set of bits."""
    return max((1 << end) - (1 << start), 0)
