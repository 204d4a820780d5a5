"""Calls a function of ordinary arrays on `QuantizedArray`s.

The function is traced on the arrays that they stand for, so any library takes them. Its jaxpr is
then evaluated on the packed arrays. That happens before JAX transforms the call, so an outer `grad`
saves codes and not values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_cutlass._src import compat
from jax_cutlass._src.frontend.quantized import in_bfloat16, values_of
from jax_cutlass._src.program.packed.calls import Calls
from jax_cutlass._src.program.packed.moves import moved
from jax_cutlass._src.program.packed.products import multiplied
from jax_cutlass._src.program.packed.values import Packed, expanded, is_packed
from jax_cutlass._src.program.products import ALL_PRODUCTS, Options
from jax_cutlass._src.quantized.array import is_quantized


def call_packed(fn: Callable[..., Any], options: Options, *arguments: Any) -> Any:
    """Returns `fn(*arguments)`. A `QuantizedArray` that it only hands on comes back as one."""
    given, tree = jax.tree.flatten(arguments, is_quantized)
    meets_float16 = any(x.dtype == np.float16 for x in given if not is_quantized(x))
    leaves = given if meets_float16 else in_bfloat16(given)
    places = [i for i, leaf in enumerate(leaves) if is_quantized(leaf)]

    def of_values(values: list[Any]) -> Any:
        own = dict(zip(places, values, strict=True))
        return fn(*jax.tree.unflatten(tree, [own.get(i, leaf) for i, leaf in enumerate(leaves)]))

    types = [jax.eval_shape(values_of, leaves[i]) for i in places]
    traced, shapes = jax.make_jaxpr(of_values, return_shape=True)(types)
    inputs = [Packed(leaves[i], leaves[i].dtype) for i in places]
    originals = {id(value): given[i] for value, i in zip(inputs, places, strict=True)}

    def returned(value: Any) -> Any:
        if is_packed(value) and value.dtype == value.array.dtype:
            return originals.get(id(value), value.array)
        return expanded(value, "the function returns it")

    results = _Interpreter(options).evaluate(traced.jaxpr, traced.consts, inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(returned, results))


class _Interpreter:
    def __init__(self, options: Options) -> None:
        self._options, self._calls = options, Calls(self.evaluate)

    def evaluate(self, jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        uncast: dict[Any, Any] = {}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands, names = list(map(read, equation.invars)), equation.source_info.name_stack
            if any(map(is_packed, operands)):
                atoms = (x for x in enumerate(equation.invars) if not isinstance(x[1], Literal))
                narrow = {i: uncast[atom] for i, atom in atoms if atom in uncast}
                with compat.context_of(equation, names):
                    results = self._results(equation, operands, narrow)
            else:
                results = compat.bind_again(equation, names, operands)
                if equation.primitive.name == "convert_element_type":
                    uncast[equation.outvars[0]] = operands[0]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, inputs: list[Any], narrow: dict[int, Any]) -> list[Any]:
        name, found = equation.primitive.name, None
        if name in ALL_PRODUCTS:
            found = multiplied(equation, inputs, narrow, self._options)
        else:
            found = moved(equation, inputs) or self._calls.results(equation, inputs)
        if isinstance(found, list):
            return found
        reason = found or f"this {name} needs its values"
        return compat.bind_here(equation, [expanded(value, reason) for value in inputs])
