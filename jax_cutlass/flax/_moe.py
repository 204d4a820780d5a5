"""A mixture-of-experts layer with its router."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.nn.initializers import Initializer, zeros
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import jax_cutlass as jc
from jax_cutlass._src import compat
from jax_cutlass._src.frontend.call import Implementation
from jax_cutlass.flax._arguments import (
    KERNEL_INIT,
    Metadata,
    apply_layer,
    checked_activation,
    or_default,
    promoted,
)


class Routing(NamedTuple):
    """The router's choice for each token.

    Attributes:
        expert_ids: The k most probable experts, of shape (..., k), with the most probable first.
        expert_weights: Their weights, of the same shape.
        probabilities: The softmax over all experts, of shape (..., experts).
    """

    expert_ids: jax.Array
    expert_weights: jax.Array
    probabilities: jax.Array


class MoE(nnx.Module):
    """A mixture of experts with top-k routing and no dropped tokens, run by `jax_cutlass.moe`.

    Each expert is `down(activation(gate(x)) * up(x))`. `router` is an `nnx.Linear` without a bias.
    `gate`, `up` and `down` each hold a `kernel` and a `bias` whose first axis is the expert.

    Args:
        out_features: By default `in_features`.
        gated: If false, `gate` is None, and each expert is `down(activation(up(x)))`.
        activation: As for `jax_cutlass.moe`. An NNX module may have parameters, which all experts
            share, but may not change state.
        normalize: Whether a token's weights are scaled to sum to 1. With one expert per token,
            that leaves the router no gradient through the output.
        kernel_init, bias_init: They are called for each expert with its own key and without the
            expert axis, which therefore does not count as fan-in.
        kernel_metadata, bias_metadata: A sharding here or from `nnx.with_partitioning` includes the
            expert axis, as in `{"out_sharding": ("expert", None, "model")}`.
        router_kernel_init, router_kernel_metadata: For `router`, which does not use the experts'.

    Other arguments are as in `GatedMLP`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        num_experts_per_token: int,
        *,
        out_features: int | None = None,
        gated: bool = True,
        activation: Callable[..., jax.Array] = jax.nn.silu,
        use_bias: bool = False,
        normalize: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = zeros,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
        down_kernel_init: Initializer | None = None,
        down_bias_init: Initializer | None = None,
        down_kernel_metadata: Metadata = None,
        down_bias_metadata: Metadata = None,
        router_kernel_init: Initializer = KERNEL_INIT,
        router_kernel_metadata: Metadata = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = _positive("in_features", in_features)
        self.hidden_features = _positive("hidden_features", hidden_features)
        self.out_features = _positive(
            "out_features", in_features if out_features is None else out_features
        )
        self.num_experts = _positive("num_experts", num_experts)
        self.num_experts_per_token = _positive("num_experts_per_token", num_experts_per_token)
        if num_experts_per_token > num_experts:
            raise ValueError(
                f"num_experts_per_token must be at most num_experts, which is {num_experts}, "
                f"not {num_experts_per_token}"
            )
        self.activation = checked_activation(activation)
        self.normalize = normalize
        self.dtype = dtype
        self.precision = precision
        self.promote_dtype = promote_dtype
        self.implementation = implementation

        self.router = nnx.Linear(
            in_features,
            num_experts,
            use_bias=False,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=cast(Any, precision),
            kernel_init=router_kernel_init,
            promote_dtype=promote_dtype,
            kernel_metadata=router_kernel_metadata or {},
            rngs=rngs,
        )
        stack = partial(
            _ExpertParameters,
            use_bias=use_bias,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            rngs=rngs,
        )
        self.gate: _ExpertParameters | None = nnx.data(
            stack(num_experts, in_features, hidden_features) if gated else None
        )
        self.up = stack(num_experts, in_features, hidden_features)
        self.down = stack(
            num_experts,
            hidden_features,
            self.out_features,
            kernel_init=down_kernel_init or kernel_init,
            bias_init=down_bias_init or bias_init,
            kernel_metadata=or_default(down_kernel_metadata, kernel_metadata),
            bias_metadata=or_default(down_bias_metadata, bias_metadata),
        )

    def route(self, inputs: jax.Array) -> Routing:
        """Returns the router's choice, with weights and probabilities of at least 32 bits.

        To use it in a load-balancing loss too, pass its ids and weights to the layer's call.
        """
        if jnp.shape(inputs)[-1:] != (self.in_features,):
            raise ValueError(
                f"inputs need the shape (..., {self.in_features}), not {jnp.shape(inputs)}"
            )
        # `top_k` needs all of a token's scores on one device, however the router is sharded.
        scores = self._scores(inputs, self._by_token(inputs))
        wide = scores if scores.dtype == jnp.float64 else scores.astype(jnp.float32)
        probabilities = jax.nn.softmax(wide)
        weights, ids = lax.top_k(probabilities, self.num_experts_per_token)
        if self.normalize:
            weights /= weights.sum(-1, keepdims=True)
        return Routing(ids, weights, probabilities)

    def __call__(
        self,
        inputs: jax.Array,
        expert_ids: jax.Array | None = None,
        expert_weights: jax.Array | None = None,
    ) -> jax.Array:
        """Returns for each token the weighted sum of its experts' outputs.

        `expert_ids` and `expert_weights` replace the router. They are as for `jax_cutlass.moe`, so
        they may have any number of experts per token, and the weights are not normalised.
        """
        if expert_ids is None and expert_weights is None:
            expert_ids, expert_weights, _ = self.route(inputs)
        elif expert_ids is None or expert_weights is None:
            raise TypeError(
                f"{'expert_ids' if expert_ids is None else 'expert_weights'} is missing; pass both "
                "expert_ids and expert_weights, or neither to use the router"
            )
        return self._run_experts(inputs, expert_ids, expert_weights)

    def _scores(self, inputs: jax.Array, sharding: NamedSharding | None) -> jax.Array:
        router = self.router
        if type(router) is nnx.Linear and isinstance(router.kernel.get_value(), jc.QuantizedArray):
            x, kernel, bias = promoted(router.promote_dtype, inputs, router, router.dtype)
            scores = jc.matmul(x, kernel, precision=self.precision, out_sharding=sharding)
            return scores if bias is None else scores + bias
        return apply_layer(router, inputs, sharding)

    def _by_token(self, inputs: jax.Array) -> NamedSharding | None:
        """Returns the sharding of `inputs` with the last axis whole, if the mesh is explicit."""
        tokens, kernel = jax.typeof(inputs), jax.typeof(jax.tree.leaves(self.up.kernel)[0])
        found = compat.explicit_sharding(tokens) or compat.explicit_sharding(kernel)
        return found and NamedSharding(found.mesh, PartitionSpec(*tokens.sharding.spec[:-1], None))

    def _run_experts(
        self, inputs: jax.Array, expert_ids: jax.Array, expert_weights: jax.Array
    ) -> jax.Array:
        def arrays(layer: _ExpertParameters) -> Any:
            return promoted(self.promote_dtype, inputs, layer, self.dtype)

        (x, up, up_bias), (_, down, down_bias) = arrays(self.up), arrays(self.down)
        if self.gate is not None:
            _, gate, gate_bias = arrays(self.gate)
            up, up_bias = (gate, up), None if up_bias is None else (gate_bias, up_bias)
        try:
            return jc.moe(
                x,
                expert_ids,
                expert_weights,
                up,
                down,
                activation=self.activation,
                up_bias=up_bias,
                down_bias=down_bias,
                precision=self.precision,
                implementation=self.implementation,
            )
        except errors.TraceContextError as error:
            raise ValueError(
                "MoE's activation may not change state, since the gradient runs it again; apply "
                "layers such as nnx.Dropout to MoE's input or output"
            ) from error


class _ExpertParameters(nnx.Module):
    """The parameters of one `nnx.Linear` for each expert, stacked along their first axis."""

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool,
        param_dtype: DTypeLike,
        kernel_init: Initializer,
        bias_init: Initializer,
        kernel_metadata: Metadata,
        bias_metadata: Metadata,
        rngs: nnx.Rngs,
    ) -> None:
        def stacked(init: Initializer, metadata: Metadata, *shape: int) -> nnx.Param[jax.Array]:
            keys = jax.random.split(rngs.params(), num_experts)
            return nnx.Param(_for_each_key(init, keys, shape, param_dtype), **metadata or {})

        self.kernel = stacked(kernel_init, kernel_metadata, in_features, out_features)
        self.bias: nnx.Param[jax.Array] | None = nnx.data(
            stacked(bias_init, bias_metadata, out_features) if use_bias else None
        )


def _for_each_key(
    init: Initializer, keys: jax.Array, shape: tuple[int, ...], dtype: DTypeLike
) -> Any:
    """Returns the stacked results of `init`, with any metadata that it attaches to them."""
    boxes = []

    def unboxed(key: jax.Array) -> Any:
        value: Any = init(key, shape, dtype)
        if not isinstance(value, nnx.VariableMetadata):
            return value
        boxes.append(value)  # The box of `nnx.with_partitioning` is no pytree, so `vmap` fails.
        return value.raw_value

    values = jax.vmap(unboxed)(keys)
    return replace(boxes[0], raw_value=values) if boxes else values


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)
