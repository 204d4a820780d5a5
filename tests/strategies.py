"""Hypothesis strategies for shapes and dimension numbers."""

from typing import NamedTuple

from hypothesis import strategies as st

from tests.support import ON_GPU

# Tiles and vectors end at powers of two, so faults gather around those.
_EDGES = [2**power + step for power in range(1, 12 if ON_GPU else 8) for step in (-1, 0, 1, 4)]
sizes = st.integers(1, 1500 if ON_GPU else 150) | st.sampled_from(_EDGES)


class DotCase(NamedTuple):
    lhs: tuple
    rhs: tuple
    numbers: tuple


@st.composite
def dot_cases(draw):
    """Up to two axes of each role, in any order."""
    roles = {role: [f"{role}{i}" for i in range(draw(st.integers(0, 2)))] for role in "bmnk"}
    size = {label: draw(st.integers(1, 6)) for labels in roles.values() for label in labels}
    lhs = draw(st.permutations(roles["b"] + roles["m"] + roles["k"]))
    rhs = draw(st.permutations(roles["b"] + roles["n"] + roles["k"]))
    numbers = tuple(
        (tuple(map(lhs.index, roles[role])), tuple(map(rhs.index, roles[role]))) for role in "kb"
    )
    return DotCase(tuple(map(size.get, lhs)), tuple(map(size.get, rhs)), numbers)
