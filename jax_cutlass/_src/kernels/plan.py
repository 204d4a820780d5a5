"""A plan is one way to run a problem. Each kernel family has a subclass."""

import abc
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.kernels.buffers import Buffer
from jax_cutlass._src.kernels.problem import Problem
from jax_cutlass._src.kernels.reducer import Slots
from jax_cutlass._src.kernels.source import SHORT_TYPES, Launch, type_names
from jax_cutlass._src.kernels.visitor import Visitor


@dataclass(frozen=True)
class Plan(abc.ABC):
    problem: Problem
    gpu: Gpu
    tile: Any  # Each family has its own kind.

    has_exact_sizes: ClassVar[bool] = False  # Whether its kernel is compiled for this one shape.

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Returns the name of its main kernel."""

    @abc.abstractmethod
    def cycles(self) -> float:
        """Returns the estimated time of its kernels."""

    @property
    @abc.abstractmethod
    def launches(self) -> list[Launch]:
        """Returns its kernels, in the order in which they run."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns the name and the shape of its main kernel, for `explain`."""

    @property
    def slot_shape(self) -> tuple[int, int] | None:
        """Returns the rows and the columns that one partial result covers, if it can reduce."""
        return None

    @property
    def can_flip(self) -> bool:
        """Returns whether a thread has the accumulators that lie the flip's distance apart."""
        return False

    @functools.cached_property
    def slots(self) -> list[Slots]:
        """Returns those of each reducer."""
        problem, (height, width) = self.problem, self.slot_shape or (1, 1)
        matrices, m, n = 1 if problem.ragged else problem.matrices, problem.m, problem.n
        return [
            Slots(matrices, m, n, width) if reducer.keeps_rows else Slots(matrices, n, m, height)
            for reducer in problem.visitor.reducers
        ]

    def copy_cycles(self) -> float:
        """Returns the estimated time of the copies of operands that this plan alone needs."""
        return 0

    def buffers(self) -> list[Buffer]:
        """Returns each buffer that its kernels use, once."""
        return list(dict.fromkeys(x for launch in self.launches for x in launch.buffers))

    def signature(self, visitor: Visitor, a_k_major: bool, b_k_major: bool) -> str:
        """Returns the part of a kernel's name with its types, and its layouts as in BLAS."""
        problem = self.problem
        types = type_names(SHORT_TYPES[problem.a.dtype], SHORT_TYPES[problem.b.dtype], visitor.name)
        ragged = f"ragged_{problem.ragged}_" if problem.ragged else ""
        ragged += "gather_" if problem.row_index.table_rows else ""
        return f"{ragged}{types}_{'n' if a_k_major else 't'}{'t' if b_k_major else 'n'}"
