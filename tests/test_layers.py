"""Imports and includes point one way, down the layers that docs/architecture.md lists."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE, HEADERS = ROOT / "jax_cutlass", ROOT / "src/include/jax_cutlass"

# From the top. Layers on one level do not know each other.
PYTHON_LEVELS = [
    {"check"},
    {"api"},
    {"program"},
    {"frontend"},
    {"primitives"},
    {"sharding"},
    {"lowering"},
    {"fusion", "reference", "runtime"},
    {"kernels", "quantized", "trees"},
    {"ir", "compat"},
]
HEADER_LEVELS = [{"kernel"}, {"mainloop", "epilogue"}, {"tile"}, {"arch"}]


def imported(path):
    """Dotted names, down to what each statement takes from its module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python_graph():
    """From each module of _src to those that it imports, as in "ir/gemm"."""
    paths = (PACKAGE / "_src").rglob("*.py")
    modules = {str(path.relative_to(PACKAGE / "_src").with_suffix("")): path for path in paths}

    def module_of(name):
        target = name.removeprefix("jax_cutlass._src.").replace(".", "/")
        return target if target in modules else target.rpartition("/")[0]

    def ours(name):
        return name.split(".")[0] == "jax_cutlass" and not name.startswith("jax_cutlass._native")

    return {name: {*map(module_of, filter(ours, imported(path)))} for name, path in modules.items()}


def header_graph():
    def included(path):
        names = re.findall(r'^\s*#\s*include\s*"(.*)"', path.read_text(), re.M)
        return {name.removeprefix("jax_cutlass/") for name in names}

    return {str(path.relative_to(HEADERS)): included(path) for path in HEADERS.rglob("*.h")}


def upward(graph, levels):
    """The edges that neither stay in a layer nor lead to a lower level."""
    depth = {layer: number for number, level in enumerate(levels) for layer in level}
    return [
        (source, target)
        for source, targets in graph.items()
        for target in targets
        if (own := source.split("/")[0]) != (other := target.split("/")[0])
        and depth.get(other, -1) <= depth[own]
    ]


@pytest.mark.parametrize(
    ("graph", "levels"), [(python_graph, PYTHON_LEVELS), (header_graph, HEADER_LEVELS)]
)
def test_layers_depend_only_on_lower_ones(graph, levels):
    graph = graph()
    assert {name.split("/")[0] for name in graph} - {"__init__"} == set().union(*levels)
    assert upward(graph, levels) == []
    graphlib.TopologicalSorter(graph).prepare()  # Nor is there a cycle within a layer.


@pytest.mark.parametrize("target", ["kernel/tiny_gemm.h", "epilogue/visitor.h", "elsewhere.h"])
def test_an_edge_upward_sideways_or_outside_is_found(target):
    graph = header_graph()
    graph["mainloop/stage_ring.h"].add(target)
    assert upward(graph, HEADER_LEVELS) == [("mainloop/stage_ring.h", target)]


def test_the_architecture_lists_the_layers_in_order():
    listed = re.findall(
        r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.M
    )
    layers = iter(listed)
    assert [{next(layers) for _ in level} for level in PYTHON_LEVELS] == PYTHON_LEVELS


def test_the_layers_that_the_build_imports_need_no_jax():
    for layer in ("ir", "kernels"):
        for path in (PACKAGE / "_src" / layer).rglob("*.py"):
            assert not {name.split(".")[0] for name in imported(path)} & {"jax", "jaxlib"}, path


def test_only_compat_imports_jaxs_private_modules():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_src/compat.py"}:
        assert not [name for name in imported(path) if name.startswith("jax._src")], path


def test_all_inline_ptx_is_in_arch():
    users = {p.parent.name for p in HEADERS.rglob("*.h") if re.search(r"\basm\b", p.read_text())}
    assert users == {"arch"}
