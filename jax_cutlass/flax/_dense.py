"""Layers whose biases and activations run inside the product's kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

import jax_cutlass as jc
from jax_cutlass._src.frontend.call import Implementation
from jax_cutlass._src.frontend.interception import is_intercepted
from jax_cutlass.flax._arguments import (
    KERNEL_INIT,
    Activation,
    Metadata,
    Sharding,
    apply_layer,
    checked_activation,
    or_default,
    promoted,
)


class Linear(nnx.Linear):
    """`activation(nnx.Linear(...)(x))` in one kernel, with `nnx.Linear`'s parameters.

    Args:
        activation: A function or an NNX module. It runs after the kernel if it changes state, the
            shape or the dtype.
        batch_invariant, implementation: As for `jax_cutlass.matmul`.
        dot_general: Any other than `jax_cutlass.dot_general` is called as by `nnx.Linear`, and
            nothing is fused.

    Other arguments are as in `nnx.Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: Activation | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = zeros,
        dot_general: Callable[..., jax.Array] = jc.dot_general,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
        batch_invariant: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=cast(Any, precision),  # Flax's annotation leaves out dot algorithms.
            kernel_init=kernel_init,
            bias_init=bias_init,
            dot_general=dot_general,
            promote_dtype=promote_dtype,
            preferred_element_type=preferred_element_type,
            kernel_metadata=kernel_metadata or {},
            bias_metadata=bias_metadata or {},
            rngs=rngs,
        )
        self.activation = None if activation is None else checked_activation(activation)
        self.batch_invariant = batch_invariant
        self.implementation = implementation

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        activation = _identity if self.activation is None else self.activation
        if self.dot_general is jc.dot_general:
            return _project(inputs, [self], activation, out_sharding)
        if self.batch_invariant or self.implementation is not None:
            raise ValueError(
                "batch_invariant and implementation are options of jax_cutlass.dot_general, but "
                "this layer has another dot_general; leave out either it or them"
            )
        return activation(super().__call__(inputs, out_sharding))


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))` in two kernels. With the default, that is SwiGLU.

    `gate`, `up` and `down` are `Linear` layers, initialised in that order.

    Args:
        out_features: By default `in_features`.
        down_kernel_init, down_bias_init, down_kernel_metadata, down_bias_metadata: For `down`
            alone, in place of the arguments without the prefix. Tensor parallelism needs them,
            since it shards the columns of `gate` and `up` but the rows of `down`.

    Other arguments are as in `Linear`, and all but `activation` go to all three layers.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = jax.nn.silu,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = zeros,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
        down_kernel_init: Initializer | None = None,
        down_bias_init: Initializer | None = None,
        down_kernel_metadata: Metadata = None,
        down_bias_metadata: Metadata = None,
        batch_invariant: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        layer = partial(
            Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            promote_dtype=promote_dtype,
            preferred_element_type=preferred_element_type,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            batch_invariant=batch_invariant,
            implementation=implementation,
            rngs=rngs,
        )
        self.activation = checked_activation(activation)
        self.gate = layer(in_features, hidden_features)
        self.up = layer(in_features, hidden_features)
        self.down = layer(
            hidden_features,
            in_features if out_features is None else out_features,
            kernel_init=down_kernel_init or kernel_init,
            bias_init=down_bias_init or bias_init,
            kernel_metadata=or_default(down_kernel_metadata, kernel_metadata),
            bias_metadata=or_default(down_bias_metadata, bias_metadata),
        )

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Sharding = None,
        *,
        hidden_sharding: Sharding = None,
    ) -> jax.Array:
        """`hidden_sharding` is the `out_sharding` of `gate` and `up`."""

        def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
            return self.activation(gate) * up

        pair = [self.gate, self.up]
        if _share_a_kernel(*pair):
            hidden = _project(inputs, pair, gated, hidden_sharding)
        else:
            hidden = gated(*(apply_layer(layer, inputs, hidden_sharding) for layer in pair))
        # Any operation on `hidden` here would keep its factors out of the backward product.
        return apply_layer(self.down, hidden, out_sharding)


def _identity(x: jax.Array) -> jax.Array:
    return x


def _options(layer: Linear) -> dict[str, Any]:
    names = ("precision", "preferred_element_type", "batch_invariant", "implementation")
    return {name: getattr(layer, name) for name in names}


def _share_a_kernel(gate: Linear, up: Linear) -> bool:
    """Model surgery, as for LoRA or quantisation, may have changed or replaced either layer."""
    settings = attrgetter("dtype", "promote_dtype", "kernel.dtype", "kernel.shape")
    return all(
        type(layer) is Linear and layer.dot_general is jc.dot_general and layer.activation is None
        for layer in (gate, up)
    ) and (settings(gate), _options(gate)) == (settings(up), _options(up))


def _project(
    inputs: jax.Array,
    layers: Sequence[Linear],
    combine: Callable[..., jax.Array],
    out_sharding: Sharding,
) -> jax.Array:
    """Returns `combine` of each layer's product and bias, for one layer or for two of one kind."""
    arrays = (promoted(layer.promote_dtype, inputs, layer, layer.dtype) for layer in layers)
    (x, *_), kernels, biases = zip(*arrays, strict=True)
    numbers = (((x.ndim - 1,), (0,)), ((), ()))
    options: dict[str, Any] = {**_options(layers[0]), "out_sharding": out_sharding}

    def biased(y: jax.Array, bias: jax.Array | None) -> jax.Array:
        return y if bias is None else y + bias.reshape(*[1] * (y.ndim - 1), -1)

    def stages() -> list[jax.Array]:
        products = [jc.dot_general(x, kernel, numbers, **options) for kernel in kernels]
        totals = list(map(biased, products, biases))
        return [*products, *totals, combine(*totals)]

    def epilogue(*accumulators: jax.Array) -> jax.Array:
        wide = jax.tree.map(lambda bias: bias.astype(accumulators[0].dtype), biases)
        return combine(*map(biased, accumulators, wide))

    is_bare = combine is _identity and biases[0] is None
    if (
        not (is_bare or is_intercepted("dot_general"))
        and jnp.issubdtype(x.dtype, jnp.floating)
        and _fits_an_epilogue(stages)
    ):
        return jc.dot_general(x, kernels, numbers, epilogue=epilogue, **options)
    return stages()[-1]


def _fits_an_epilogue(stages: Callable[[], list[jax.Array]]) -> bool:
    """Returns whether the stages change no state, and keep the product's shape and dtype."""
    try:
        types = jax.eval_shape(stages)
    except errors.TraceContextError:  # NNX refuses, before it happens, a change of outer state.
        return False
    return len({(stage.shape, stage.dtype) for stage in types}) == 1
