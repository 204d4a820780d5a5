"""Keeps Orbax from restoring a quantised array's leaves into another form.

Orbax saves a pytree's leaves without its static data. On restoring, it casts each leaf to the
target's dtype, and skips any that the target has as None. A leaf that records the form would not
help, since Orbax could then not restore checkpoints that lack it.

Orbax has no hook for a pytree node, but it flattens copies of the tree whose leaves are its own
descriptions of the arrays. This module acts on those descriptions, and never imports Orbax.
"""

import copy
import functools
import hashlib
import json
import re
import sys
import weakref
from typing import Any, cast

import jax

from jax_cutlass._src.quantized.form import LEAVES, Form

_HANDLED = "_jax_cutlass_handled"  # Marks a `ParamInfo`, since Orbax flattens it many times.
# The names of a checkpoint's arrays, by the TensorStore context, which is new for each restore.
_SAVED: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def guarded(form: Form, leaves: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the leaves to flatten to. If they are Orbax's, the form is recorded or checked."""
    codes = leaves[0]
    if not _is_from_orbax(kind := cast(Any, type(codes))):
        return leaves
    kinds = {base.__name__ for base in kind.__mro__}
    if "RestoreArgs" in kinds:
        _check_version()
    if kinds & {"SaveArgs", "RestoreArgs"}:
        return tuple(map(_without_cast, leaves))
    if "ValueMetadataEntry" in kinds:
        # Orbax derives a `ParamInfo` from each of these, and that of a None would look like any
        # other. This is the entry that Orbax itself stores for a None.
        absent = type(codes)(value_type="None", skip_deserialize=True)
        return tuple(absent if leaf is None else leaf for leaf in leaves)
    if "ParamInfo" in kinds and not (codes.skip_deserialize or hasattr(codes, _HANDLED)):
        # Only on saving does Orbax know the leaf's type here.
        if codes.value_typestr in ("jax.Array", "np.ndarray"):
            _record(form, codes)
        else:
            _check(form, leaves)
    return leaves


@functools.cache
def _is_from_orbax(kind: type) -> bool:
    return kind.__module__.startswith("orbax.")


def _check_version() -> None:
    """Older releases of Orbax never show this module which arrays they restore."""
    version = sys.modules["orbax.checkpoint"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 11, 34):
        raise ValueError(
            f"Orbax {version} could restore a quantised array into another form without an error; "
            "upgrade orbax-checkpoint to 0.11.34 or later, which reads the same checkpoints"
        )


def _without_cast(arguments: Any) -> Any:
    """Returns a leaf's `SaveArgs` or `RestoreArgs`, changed so that the leaf keeps its dtype."""
    if getattr(arguments, "dtype", None) is None:
        return arguments
    arguments = copy.copy(arguments)
    arguments.dtype = None
    return arguments


def _record_path(codes: Any) -> Any:
    """Returns the file for the form. Its name is a hash, since keys may be any text."""
    return codes.parent_dir / f"jax_cutlass_{hashlib.sha256(codes.name.encode()).hexdigest()[:32]}"


def _record(form: Form, codes: Any) -> None:
    """Writes the form into the checkpoint's directory, on one host and once that exists."""
    try:
        directory = codes.parent_dir
    except ValueError:  # Orbax is still making the directory.
        return
    # The primary host sets `write_shape` after the arrays' commit, but not with every handler.
    is_primary = getattr(codes, "write_shape", None) is not None or jax.process_index() == 0
    if is_primary and directory.exists():
        _record_path(codes).write_text(json.dumps(form.header()))
        setattr(codes, _HANDLED, True)


def _check(form: Form, leaves: tuple[Any, ...]) -> None:
    """Raises an error if the target would give the saved leaves another meaning."""
    codes = leaves[0]
    prefix = codes.name.removesuffix(LEAVES[0])
    subject = f"the quantised array {prefix[:-1]!r}" if prefix else "the quantised array"
    remedy = "restore into an array that is quantised or loaded as the saved one was"
    if (path := _record_path(codes)).exists():
        saved = Form.from_header(json.loads(path.read_text()))
        if not saved.reads_like(form):
            raise ValueError(f"{subject} was saved as {saved}, but the target is {form}; {remedy}")
    if (arrays := _SAVED.get(codes.ts_context)) is None:
        arrays = _SAVED[codes.ts_context] = _saved_arrays(codes.parent_dir)
    for name, leaf in zip(form.leaves, leaves, strict=True):
        if prefix + name in arrays and leaf.skip_deserialize:
            raise ValueError(f"{subject} was saved with {name}, which the target lacks; {remedy}")
    setattr(codes, _HANDLED, True)


def _saved_arrays(directory: Any) -> frozenset[str]:
    """Returns the names of the leaves that a checkpoint holds as arrays."""
    if not (path := directory / "_METADATA").exists():
        return frozenset()
    return frozenset(
        ".".join(key["key"] for key in entry["key_metadata"])
        for entry in json.loads(path.read_text())["tree_metadata"].values()
        if not entry["value_metadata"]["skip_deserialize"]
    )
