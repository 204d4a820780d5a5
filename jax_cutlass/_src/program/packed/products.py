"""The rule for a product that has a packed operand, whether it is JAX's or our own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cutlass._src.frontend.call import ASKED
from jax_cutlass._src.frontend.quantized_layer import as_layer, swapped
from jax_cutlass._src.ir.gemm import Gemm, Operand
from jax_cutlass._src.primitives.gemm import definition_of, gemm_p, multiply
from jax_cutlass._src.program.packed.values import Packed, expanded, is_packed
from jax_cutlass._src.program.products import Options, View, read_product
from jax_cutlass._src.trees import filled

_NO_OPERAND = "kernels take it only as the weights of an ordinary or a ragged product"


def mixes_16_bit_types(inputs: Sequence[Any], narrow: Mapping[int, Any]) -> bool:
    """Returns whether the product has packed float16 weights and bfloat16 activations."""

    def mixes(side: int) -> bool:
        weights, x = inputs[side], inputs[1 - side]
        x = narrow.get(1 - side, x) if x.dtype == np.float32 else x
        return is_packed(weights) and (weights.array.dtype, x.dtype) == (np.float16, jnp.bfloat16)

    return mixes(0) or mixes(1)


def multiplied(
    equation: JaxprEqn, inputs: Sequence[Any], narrow: Mapping[int, Any], options: Options
) -> list[Any] | str:
    """Returns the results of a product whose weights stay packed, or why they cannot.

    `narrow` has the 16-bit arrays from which some inputs were widened, by their positions.
    """
    if options.implementation == "xla":
        return ASKED
    avals: Any = (atom.aval for atom in equation.invars)
    views = [View(i, aval.shape, aval.dtype) for i, aval in enumerate(avals)]
    if equation.primitive is not gemm_p:
        gemm = read_product(equation, views, options)
    elif equation.params["gemm"].semiring or equation.params["gemm"].quantization:
        return _NO_OPERAND
    else:
        gemm = filled(equation.params["gemm"], views)
    if isinstance(gemm, str):
        return gemm
    results = []
    for product in gemm.products():
        if isinstance(result := _product(product, inputs, narrow), str):
            return result
        results.append(result)
    if gemm.epilogue is None:
        return results
    # The rewrite of the program fuses it again.
    epilogue, arguments = definition_of(gemm)
    return epilogue(*results, *(expanded(inputs[x.value], _NO_OPERAND) for x in arguments))


def _product(gemm: Gemm, inputs: Sequence[Any], narrow: Mapping[int, Any]) -> jax.Array | str:
    """The leaves of `gemm` are `View`s, which index the inputs."""
    if not is_packed(inputs[gemm.rhs[0].data.value]):
        gemm = swapped(gemm)
    weights, left = inputs[gemm.rhs[0].data.value], gemm.lhs.data.value
    if not isinstance(weights, Packed):
        return _NO_OPERAND
    x = expanded(inputs[left], "kernels here take only one operand of a product packed")
    if x.dtype == np.float32 and left in narrow and narrow[left].dtype == weights.array.dtype:
        x = narrow[left]
    own = replace(
        gemm,
        lhs=Operand(x, gemm.lhs.labels),
        rhs=(Operand(weights.array, gemm.rhs[0].labels),),
        groups=jax.tree.map(lambda view: inputs[view.value], gemm.groups),
        preferred_dtype=gemm.dtype,
    )
    layer = as_layer(own)
    return layer if isinstance(layer, str) else layer.restore(multiply(layer.gemm))
