"""Keeps a rewritten program's peak memory within that of the program as XLA would run it.

A fusion that stores no more than XLA does may still raise the peak, through its partial results or
because XLA can no longer work in place beside it. If the estimate shows that, kernels first wait
for the other readers of the arrays that they could overwrite. Then fusions are withheld.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from jax_cutlass._src import compat
from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.fusion.splicing import Splicer
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.lowering.routing import Setting, route
from jax_cutlass._src.primitives.gemm import gemm_p
from jax_cutlass._src.program.donation import donate_inputs
from jax_cutlass._src.program.fusing import Fusion
from jax_cutlass._src.program.growth import Growth
from jax_cutlass._src.program.liveness import Liveness
from jax_cutlass._src.program.uses import Uses
from jax_cutlass._src.trees import filled

# A rise by this share of the peak, or by so many bytes, is below what the estimate can tell.
_TOLERANCE, _NEGLIGIBLE_BYTES = 0.01, 2**20
_MAX_BANS = 16  # Each one takes a rewrite of the program, so their number must not grow with it.


class Ban(NamedTuple):
    """Withholds fusions from the regions of one kind, such as the same product in each layer."""

    kind: Hashable
    number: int | None = None  # If it is given, only that region of the kind is meant.
    spares_simple: bool = False  # A kernel may still have one result and no reductions.


_NO_LOSSES = Ban("cross-entropy")


class _Choice(NamedTuple):
    kind: Hashable
    number: int
    is_simple: bool
    values: range  # Splicing added these to the graph.


@dataclass
class Budget:
    """Says which fusions one trial may make, and notes those that it made."""

    bans: frozenset[Ban] = frozenset()
    is_closed: bool = False  # It allows no fusion at all.
    waits: bool = False  # See `donate_inputs`.
    choices: list[_Choice] = field(default_factory=list)
    _places: dict[Growth, tuple[Hashable, int]] = field(default_factory=dict)
    _counts: Counter[Hashable] = field(default_factory=Counter)

    @property
    def allows_losses(self) -> bool:
        """Returns whether the gradient of a cross-entropy may be rewritten."""
        return not self.is_closed and _NO_LOSSES not in self.bans

    def start(self, regions: list[Growth], uses: Uses) -> list[Growth]:
        """Numbers the regions of each kind and returns them. Earlier choices no longer count."""
        self.choices, self._counts = [], Counter()
        for region in regions:
            shapes = tuple(uses.graph.avals[x] for step in region.products for x in step.inputs)
            kind = shapes, region.gemm.lhs.labels, region.gemm.rhs[0].labels, len(region.steps)
            self._places[region] = kind, self._counts[kind]
            self._counts[kind] += 1
        return regions

    def allows(self, fusion: Fusion) -> bool:
        kind, number = self._places[fusion.region]
        bans = [Ban(kind), Ban(kind, number)]
        bans += [] if _is_simple(fusion) else [Ban(kind, spares_simple=True)]
        return not self.is_closed and self.bans.isdisjoint(bans)

    def note(self, fusion: Fusion, values: range) -> None:
        self.choices.append(_Choice(*self._places[fusion.region], _is_simple(fusion), values))

    def remedies(self, choice: _Choice) -> list[Ban]:
        """Returns the bans that may undo this choice's part in the peak, with the mildest first.

        XLA places buffers from the start of a program on, so the first region of a kind may decide
        where all later ones write.
        """
        simpler = [] if choice.is_simple else [Ban(choice.kind, spares_simple=True)]
        numbers = (0, choice.number) if self._counts[choice.kind] > 1 else ()
        return [*simpler, *(Ban(choice.kind, x) for x in numbers), Ban(choice.kind)]


def _is_simple(fusion: Fusion) -> bool:
    return len(fusion.results) == 1 and not fusion.reductions


class Trial(NamedTuple):
    """A rewrite under a budget. `splicer` has its kernels, as changes to the graph of `uses`."""

    budget: Budget
    original: Uses
    uses: Uses
    splicer: Splicer
    reasons: Mapping[Step, str]  # It says why each of the other products stays with XLA.
    final: Uses  # This is the graph with the kernels.
    has_losses: bool  # It has rewritten the gradient of a cross-entropy.
    room: float = 0  # The jaxprs inside it may take so many bytes without raising the peak.


class _Estimated(NamedTuple):
    trial: Trial
    liveness: Liveness


def within_budget(
    attempt: Callable[[Budget], Trial], setting: Setting, *, is_loop: bool, room: float
) -> Trial:
    """Returns a trial whose estimated peak is no higher than that of the original program.

    It may also take up to `room` bytes, which the program around it has to spare.
    """

    def liveness(uses: Uses, splicer: Splicer) -> Liveness:
        return Liveness(uses, _plans(uses, splicer, setting), is_loop=is_loop)

    def estimated(trial: Trial) -> _Estimated:
        donate_inputs(trial.final, splicer := Splicer(trial.final.graph), waits=trial.budget.waits)
        return _Estimated(trial, liveness(trial.final, splicer))

    def run(budget: Budget) -> _Estimated:
        return estimated(attempt(budget))

    first = attempt(Budget())
    if first.final is first.original and not any(map(_has_jaxprs, first.final.steps)):
        return first
    peak = liveness(first.original, Splicer(first.original.graph)).peak
    limit = max(peak + max(_TOLERANCE * peak, _NEGLIGIBLE_BYTES), room)
    best = estimated(first)
    if best.liveness.peak > limit:
        # On a mesh, a kernel would also wait for the all-reduce of a weight gradient.
        first.budget.waits = waits = not setting.partitioned
        found = _search(estimated(first), run, limit)
        if not found and first.has_losses:  # That rewrite is no fusion, so no other ban undoes it.
            found = _search(run(Budget(frozenset([_NO_LOSSES]), waits=waits)), run, limit)
        best = found or run(Budget(is_closed=True))
    usage = zip(best.liveness.schedule, best.liveness.usage, strict=True)
    used = max((nbytes for step, nbytes in usage if _has_jaxprs(step)), default=0)
    return best.trial._replace(room=max(peak, room) - used)


def _search(
    best: _Estimated, run: Callable[[Budget], _Estimated], limit: float
) -> _Estimated | None:
    """Adds bans until the peak is within the limit, and then lifts those that were not needed.

    Returns None if no bans are found that lower it enough.
    """
    tried, doubtful, waits = list[Ban](), list[Ban](), best.trial.budget.waits
    while best.liveness.peak > limit:
        # One later region of a kind is tried alone. If that is not enough, the cause repeats.
        singles = {x.kind for x in tried if x.number}
        fresh = (x for x in _remedies(*best) if not (x.number and x.kind in singles))
        ban = next((x for x in fresh if x not in tried), None)
        if ban is None or len(tried) == _MAX_BANS:
            return None
        tried.append(ban)
        own = run(Budget(best.trial.budget.bans | {ban}, waits=waits))
        if own.liveness.peak <= best.liveness.peak:
            doubtful += [ban] if own.liveness.peak == best.liveness.peak else []
            best = own
    for ban in doubtful:
        own = run(Budget(best.trial.budget.bans - {ban}, waits=waits))
        best = own if own.liveness.peak <= limit else best
    return best


def _has_jaxprs(step: Step) -> bool:
    return step.equation.primitive is not gemm_p and any(compat.inner_jaxprs(step.equation))


def _remedies(trial: Trial, liveness: Liveness) -> Iterator[Ban]:
    """Yields the bans that may lower the peak, with the most promising first."""
    atoms = trial.splicer.atoms
    owners = {id(atoms[x]): own for own in trial.budget.choices for x in own.values if x in atoms}
    for step in liveness.suspects():
        if step.equation.primitive is gemm_p and (own := owners.get(id(step.equation.outvars[0]))):
            yield from trial.budget.remedies(own)


def _plans(uses: Uses, splicer: Splicer, setting: Setting) -> dict[Step, Plan]:
    plans = {}
    for step in (step for step in uses.steps if step.equation.primitive is gemm_p):
        template = splicer.equations.get(step, step.equation).params["gemm"]
        values = filled(template, step.inputs).without_definitions()
        plan = route(jax.tree.map(uses.graph.avals.__getitem__, values), setting)
        if isinstance(plan, Plan):
            plans[step] = plan
    return plans
