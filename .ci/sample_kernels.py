"""Writes sources that instantiate each kind of kernel, for clang-tidy."""

import sys
from pathlib import Path

from jax_cutlass._src.kernels.source import kernel_source
from jax_cutlass._src.model.card import CARDS
from jax_cutlass._src.planning.planner import usual_kernels
from jax_cutlass._src.planning.tiled import tiled_kernels

directory, card = Path(sys.argv[1]), CARDS[90]
directory.mkdir(parents=True, exist_ok=True)
one_of_each = {type(spec): spec for spec in usual_kernels(card)}
for number, spec in enumerate([*one_of_each.values(), tiled_kernels("float16", card)[0]]):
    (directory / f"{number}.cc").write_text(kernel_source(spec).text, encoding="utf-8")
