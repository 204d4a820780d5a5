"""A quantised array as a dictionary of NumPy integers. docs/formats.md defines the format."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.quantized.form import SCALE_TYPES, Form

_OPTIONAL = ("zero_points", "order")

State = dict[str, np.ndarray[Any, Any]]


def write(form: Form, leaves: Mapping[str, Any]) -> State:
    present = [leaves[name] is not None for name in _OPTIONAL]
    state = {"header": np.array([*form.header(), *present], np.int32)}
    for name, leaf in leaves.items():
        if leaf is not None:
            key = f"scales_{leaf.dtype.name}" if name == "scales" else name
            state[key] = np.ascontiguousarray(leaf).view(f"u{leaf.dtype.itemsize}")
    return state


def read(state: Mapping[str, Any]) -> tuple[Form, dict[str, jax.Array]]:
    if "header" not in state:
        raise ValueError(f"a quantised array's state needs a header, but has only {sorted(state)}")
    header = np.ravel(state["header"]).tolist()
    form = Form.from_header(header[:-2] or header)
    if not set(header[-2:]) <= {0, 1}:
        raise ValueError(f"{header} is not the header of a quantised array")
    needed = {"codes", "scales", *itertools.compress(_OPTIONAL, header[-2:]), *form.leaves[4:]}
    dtypes = {"codes": form.storage_dtype, "zero_points": "int8", "order": "int32"}
    dtypes |= {"tensor_scale": "float32"}
    dtypes |= {f"scales_{dtype}": dtype for dtype in SCALE_TYPES}
    leaves = {}
    for key in sorted(state.keys() - {"header"}):
        if key not in dtypes:
            raise ValueError(f"a quantised array's state has no entry {key!r}")
        bits, dtype = np.asarray(state[key]), jnp.dtype(dtypes[key])
        if bits.dtype != (wanted := np.dtype(f"u{dtype.itemsize}")):
            raise ValueError(f"a quantised array's {key} must be {wanted}, not {bits.dtype}")
        name = "scales" if key.startswith("scales") else key
        if name in leaves or name not in needed:
            raise ValueError(
                f"the quantised array's state has more entries than its header lists, such as "
                f"{key!r}; keep the entries of each state_dict() apart"
            )
        if name == "order" and not _is_permutation(bits):
            raise ValueError("the quantised array's order must name each row once; it is damaged")
        leaves[name] = jnp.asarray(bits.view(dtype))
    if missing := needed - leaves.keys():
        raise ValueError(f"the quantised array's state lacks its {' and '.join(sorted(missing))}")
    return form, leaves


def _is_permutation(order: np.ndarray[Any, Any]) -> bool:
    return order.ndim > 0 and bool((np.sort(order) == np.arange(order.shape[-1])).all())
