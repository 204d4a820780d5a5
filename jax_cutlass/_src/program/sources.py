"""Says where in the user's code a step comes from."""

import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from jax_cutlass._src.fusion.graph import Step
from jax_cutlass._src.program.products import ALL_PRODUCTS

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def source_line(traceback: Any) -> str | None:
    """Returns the innermost line of a traceback that no installed library has, as "file:line"."""
    for frame in traceback.frames if traceback else ():
        name = frame.file_name
        if not ("-packages" in name or name.startswith((_PACKAGE, _STANDARD_LIBRARY, "<frozen"))):
            return f"{os.path.basename(name)}:{frame.line_num}"
    return None


def traceback_of(step: Step) -> Any:
    """Returns a product's traceback, or that of the call around it if only that has a user's line.

    JAX traces a library's function once, so its own traceback may be that of an earlier call.
    """
    own = step.equation.source_info.traceback
    if step.name not in ALL_PRODUCTS:
        return own
    outer = (call.source_info.traceback for call in reversed(step.scope.calls))
    return next(filter(source_line, (own, *outer)), own)


def layer_path(name_stack: str) -> str:
    """Returns the named scopes in a name stack, without JAX's transformations and our own marks."""
    bare = re.sub(r"jax_cutlass_\w+(<.*?>)?|\w+\(|\)", "", name_stack)
    return "/".join(name for name in bare.split("/") if re.fullmatch(r"[A-Za-z][\w.]*", name))
