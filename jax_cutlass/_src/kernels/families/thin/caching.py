"""Caches that last while one product is planned, so that dropped programs leave nothing behind."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

CACHED: list[Any] = []


def cached_while_planning(function: F) -> F:
    CACHED.append(cached := functools.cache(function))
    return cast(F, cached)
