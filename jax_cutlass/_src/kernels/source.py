"""A kernel launch, and the few lines of CUDA that instantiate the header templates for it.

Every name in a source comes from this package, so nothing that a user wrote becomes code.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass._src.ir.dtypes import INTEGER_TYPES
from jax_cutlass._src.kernels.buffers import Buffer
from jax_cutlass._src.kernels.params import Packed, Struct, pack

# Each type has its spelling in C++, and a short one for the names of kernels.
_TYPES = {
    "bool": ("bool", "bool"),
    "int4": ("jc::Int4", "i4"),
    "float4_e2m1fn": ("jc::Float4", "e2m1"),
    "nf4": ("jc::NormalFloat4", "nf4"),
    "float8_e8m0fnu": ("jc::Float8<8>", "e8m0"),
    "float8_e4m3fn": ("jc::Float8<4>", "e4m3"),
    "float8_e5m2": ("jc::Float8<5>", "e5m2"),
    "float16": ("jc::Float16", "f16"),
    "bfloat16": ("jc::BFloat16", "bf16"),
    "float32": ("float", "f32"),
    "float64": ("double", "f64"),
    "complex64": ("jc::Complex<float>", "c64"),
    "complex128": ("jc::Complex<double>", "c128"),
    **{x: (f"jc::{x.capitalize()}", x[0] + x.lstrip("uint")) for x in INTEGER_TYPES},
}
CXX_TYPES = {name: spelling for name, (spelling, _) in _TYPES.items()}
SHORT_TYPES = {name: spelling for name, (_, spelling) in _TYPES.items()}
REDUCTIONS = {"sum": "jc::Addition", "min": "jc::Minimum", "max": "jc::Maximum"}

# A string names a type, and a number is a constant.
Config = Mapping[str, str | int]


class Source(NamedTuple):
    name: str  # This is the entry point, as a profile shows it.
    text: str


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One launch of `jc::<template>`, whose template argument `Config` has the given members."""

    name: str
    template: str
    headers: Sequence[str]
    config: Config
    params: Struct
    grid: tuple[int, int, int]
    threads: int
    shared_floats: int = 0
    definitions: Sequence[str] = ()  # These declare the generated types that `config` names.
    # A persistent kernel has its blocks in clusters of this size, and a parameter `clusters`. The
    # handler shrinks its grid to fit the device.
    persistent_cluster: int = 0
    dynamic_shared: bool = False  # The kernel lays out its shared memory at run time.

    @functools.cached_property
    def packed(self) -> Packed:
        return pack(self.params)

    @property
    def buffers(self) -> list[Buffer]:
        maps = (recipe.buffer for _, recipe in self.packed.tensor_maps if recipe.buffer)
        return [*(buffer for _, buffer in self.packed.pointers), *maps]

    @functools.cached_property
    def source(self) -> Source:
        """Returns a source that also asserts all that Python assumes about the kernel."""
        members, shared = (
            self.packed.members.items(),
            self.shared_floats * (not self.dynamic_shared),
        )
        lines = [
            *(f'#include "jax_cutlass/{header}"' for header in self.headers),
            *self.definitions,
            struct_source("Config", self.config),
            f"using Kernel = jc::{self.template};",
            f"static_assert(Kernel::kThreads == {self.threads});",
            f"static_assert(Kernel::kSharedFloats == {shared});",
            f"static_assert(sizeof(Kernel::Params) == {len(self.packed.data)});",
            *(f"JC_ASSERT_MEMBER(Kernel::Params, {x}, {at}, {size});" for x, (at, size) in members),
            f"JC_DEFINE_{'CLUSTER_' * (self.persistent_cluster > 1)}KERNEL({self.name}, Kernel)",
        ]
        return Source(self.name, "\n".join(lines) + "\n")


def struct_source(name: str, members: Config) -> str:
    """Returns a struct that declares types and constants."""
    lines = (f"  {_declaration(*member)};" for member in members.items())
    return "\n".join([f"struct {name} {{", *lines, "};"])


def _declaration(name: str, value: str | int) -> str:
    if name == "Schedule":  # The kernel gives it the size of a tile.
        return f"template <int kM, int kN> using Schedule = {value}<kM, kN>"
    if name.endswith("Reader"):  # The mainloop gives it Config and the number of weights.
        return f"template <class Own, int kParts> using {name} = {value}<Own, kParts>"
    if isinstance(value, str):
        return f"using {name} = {value}"
    return f"static constexpr auto {name} = {str(value).lower()}"


def type_names(*names: str) -> str:
    """Returns the part of a kernel's name that gives its types, once if they agree."""
    return "_".join(names if len(set(names)) > 1 else names[:1])
