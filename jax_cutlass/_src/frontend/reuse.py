"""Compares jaxprs by their structure, so that `jit` recognises a function that is traced anew."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, cast

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jax_cutlass._src.ir.gemm import Gemm


@dataclass(frozen=True)
class Comparable:
    """A static argument of `jit`, which equals that of any jaxpr with the same equations."""

    key: Hashable
    jaxpr: Jaxpr = field(compare=False)


def comparable(jaxpr: ClosedJaxpr) -> Comparable | None:
    """Returns None if it holds arrays or Python functions, which no cache may keep or reuse."""
    try:
        hash(key := _key(jaxpr))
    except TypeError:
        return None
    return Comparable(key, jaxpr.jaxpr)


def _key(value: Any) -> Any:
    """Returns a key for a jaxpr or an equation's parameter, or raises TypeError."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if getattr(value, "consts", ()) or value.effects:
            raise TypeError("it has constants or side effects")
        return _jaxpr_key(getattr(value, "jaxpr", value))
    if isinstance(value, tuple):
        return type(value), *map(_key, value)
    if isinstance(value, float | complex | np.generic):  # 0.0 and -0.0 differ, and NaNs match.
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, Gemm) and value != value.without_definitions():
        raise TypeError("it has a semiring's jaxpr")
    has_no_value = callable(value) or cast(Any, type(value).__hash__) is object.__hash__
    if has_no_value and not isinstance(value, type | Enum | None):
        raise TypeError("it can be compared only by its identity")
    return type(value), value


def _jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    made = (var for equation in jaxpr.eqns for var in equation.outvars)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def atom(x: Any) -> Hashable:
        return x.aval, np.asarray(x.val).tobytes() if isinstance(x, Literal) else numbers[x]

    equations = (
        (x.primitive, x.ctx, *map(atom, x.invars), _key(tuple(x.params.items())))
        for x in jaxpr.eqns
    )
    return tuple(map(atom, jaxpr.invars)), tuple(equations), tuple(map(atom, jaxpr.outvars))
