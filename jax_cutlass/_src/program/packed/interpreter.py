"""Calls a function of ordinary arrays on `QuantizedArray`s.

The function is traced on the arrays that they stand for, so any library takes them. Its jaxpr is
then evaluated on the packed arrays. That happens before JAX transforms the call, so an outer `grad`
saves codes and not values.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.quantized import values_of
from jax_cutlass._src.program.packed.calls import Calls
from jax_cutlass._src.program.packed.moves import moved
from jax_cutlass._src.program.packed.products import mixes_16_bit_types, multiplied
from jax_cutlass._src.program.packed.values import Packed, expanded, is_packed
from jax_cutlass._src.program.products import ALL_PRODUCTS, Options
from jax_cutlass._src.quantized.array import QuantizedArray, has_all_leaves, is_quantized
from jax_cutlass._src.quantized.moves import with_dtype


def call_packed(fn: Callable[..., Any], options: Options, *arguments: Any) -> Any:
    """Returns `fn(*arguments)`. A `QuantizedArray` that it only hands on comes back as one."""
    leaves, tree = jax.tree.flatten(arguments, is_quantized)
    # Equinox's `partition` makes halves that lack some of their leaves.
    whole = (i for i, x in enumerate(leaves) if is_quantized(x) and has_all_leaves(x))
    given = {i: Packed(leaves[i], leaves[i].dtype) for i in whole}

    def of_values(values: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(tree, [values.get(i, x) for i, x in enumerate(leaves)]))

    def run(packed: dict[int, Packed], interpreter: _Interpreter) -> Any:
        types = {i: jax.eval_shape(values_of, value.array) for i, value in packed.items()}
        traced, shapes = jax.make_jaxpr(of_values, return_shape=True)(types)
        results = interpreter.evaluate(traced.jaxpr, traced.consts, [*packed.values()])
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_returned, results))

    try:
        if any(value.dtype == np.float16 for value in given.values()):
            trial = _Interpreter(options)
            jax.eval_shape(lambda: run(given, trial))
            if trial.mixes_types:
                given = {i: _as_bfloat16(value) for i, value in given.items()}
        return run(given, _Interpreter(options))
    except AttributeError as error:
        is_ours = hasattr(QuantizedArray, error.name or "")
        if not (is_ours and isinstance(error.obj, jax.core.Tracer)):
            raise
    return fn(*arguments)  # It is written for `QuantizedArray`s, and calls their own methods.


def _as_bfloat16(value: Packed) -> Packed:
    if value.dtype != np.float16:
        return value
    return Packed(with_dtype(value.array, jnp.bfloat16), jnp.dtype(jnp.bfloat16), was_float16=True)


def _returned(value: Any) -> Any:
    if is_packed(value) and value.dtype == value.array.dtype:
        return value.own_array
    return expanded(value, "the function returns it")


class _Interpreter:
    def __init__(self, options: Options) -> None:
        self._options, self._calls = options, Calls(self.evaluate)
        self.mixes_types = False  # Whether float16 weights have met bfloat16 activations.

    def evaluate(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        origins = _Origins()

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands, names = list(map(read, equation.invars)), equation.source_info.name_stack
            if not any(map(is_packed, operands)):
                results = compat.bind_again(equation, names, operands)
                origins.note(equation, operands)
            elif (unchanged := origins.beside_zeros(equation, operands)) is not None:
                results = [unchanged]  # An optimiser adds zeros to the weights that it freezes.
            else:
                with compat.context_of(equation, names):
                    results = self._results(equation, operands, origins.before_casts(equation))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, inputs: list[Any], narrow: dict[int, Any]) -> list[Any]:
        name, found = equation.primitive.name, None
        if name in ALL_PRODUCTS:
            self.mixes_types |= mixes_16_bit_types(inputs, narrow)
            found = multiplied(equation, inputs, narrow, self._options)
        else:
            found = moved(equation, inputs) or self._calls.results(equation, inputs)
        if isinstance(found, list):
            return found
        reason = found or f"this {name} needs its values"
        return compat.bind_here(equation, [expanded(value, reason) for value in inputs])


class _Origins:
    """Knows which of a jaxpr's ordinary values are casts, and which are zeros."""

    def __init__(self) -> None:
        self._uncast: dict[Any, Any] = {}
        self._zeros: set[Any] = set()

    def note(self, equation: JaxprEqn, operands: Sequence[Any]) -> None:
        is_cast = equation.primitive.name == "convert_element_type"
        if is_cast:
            self._uncast[equation.outvars[0]] = operands[0]
        if (is_cast or equation.primitive.name == "broadcast_in_dim") and self._is_zero(
            equation.invars[0]
        ):
            self._zeros.add(equation.outvars[0])

    def before_casts(self, equation: JaxprEqn) -> dict[int, Any]:
        """Returns the arrays from which some of its operands were cast, by their positions."""
        atoms = ((i, x) for i, x in enumerate(equation.invars) if not isinstance(x, Literal))
        return {i: self._uncast[atom] for i, atom in atoms if atom in self._uncast}

    def beside_zeros(self, equation: JaxprEqn, operands: Sequence[Any]) -> Packed | None:
        """Returns the packed operand, if the equation only adds zeros to it."""
        if equation.primitive.name != "add" or not any(map(self._is_zero, equation.invars)):
            return None
        packed: Packed = next(filter(is_packed, operands))
        return packed if packed.array.shape == cast(Any, equation.outvars[0].aval).shape else None

    def _is_zero(self, atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in self._zeros
