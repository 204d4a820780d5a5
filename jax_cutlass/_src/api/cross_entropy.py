"""`linear_cross_entropy`: a classifier's last product and its loss, as one function."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutlass._src import compat
from jax_cutlass._src.api.chunked_loss import Head, Loss, Tokens, summed_loss, weighted_losses
from jax_cutlass._src.frontend.call import Implementation, check_options

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the softmax cross-entropy of the logits `x @ w + bias`, in float32 or wider.

    Its memory does not grow with the number of tokens times the number of classes.

    Args:
        x: The tokens' features, of shape (..., width).
        w: The weights, of shape (width, classes). Pass `table.T` for a tied embedding.
        labels: Each token's class. As in Optax, a negative one counts from the end, and one out of
            range gives NaN.
        weights: A factor on each token's loss. A token of weight 0 contributes nothing, even NaN.
        bias: It has an entry for each class.
        softcap: With it, the logits become `softcap * tanh(logits / softcap)`.
        z_loss: Each token's loss gains this much of its squared `logsumexp`.
        label_smoothing: This share of each label is spread evenly over all classes.
        reduction: "mean" divides the sum by that of the weights, and is 0 if that is. "none"
            returns each token's weighted loss.
        precision, implementation: As for `matmul`.
    """
    check_options(False, implementation)
    x, w, labels = jnp.asarray(x), jnp.asarray(w), jnp.asarray(labels)
    bias = None if bias is None else jnp.asarray(bias)
    _check_arrays(x, w, labels, bias)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    if not (softcap is None or softcap > 0):
        raise ValueError(f"softcap must be positive or None, not {softcap}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}")
    wide = np.float64 if jnp.result_type(x, w) == np.float64 else np.float32
    weights = jnp.asarray(1 if weights is None else weights).astype(wide)
    if weights.ndim > labels.ndim or any(
        own not in (1, size)
        for own, size in zip(weights.shape[::-1], labels.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"weights must broadcast to the shape {labels.shape}, unlike {weights.shape}"
        )
    # A kernel in a loop could not see through the transpose of a tied embedding, so it is undone.
    classes, class_axis = w.shape[1], int(not compat.is_transpose(w))
    numbers = (softcap and float(softcap), float(z_loss), float(label_smoothing))
    loss = Loss(*numbers, precision, implementation, class_axis)

    def reduced(x: Any, head: Head, labels: Any, weights: Any) -> jax.Array:
        tokens = Tokens.of(
            x, _class_indices(labels, classes), jnp.broadcast_to(weights, labels.shape), classes
        )
        if reduction == "none":
            return weighted_losses(loss, head, tokens)
        total, count = summed_loss(loss, head, tokens), tokens.weights.sum()
        return total if reduction == "sum" else total / jnp.where(count == 0, 1, count)

    sharding = compat.explicit_sharding(jax.typeof(x)) or compat.explicit_sharding(jax.typeof(w))
    if sharding:
        kept = jax.typeof(x).sharding.spec[:-1] if reduction == "none" else ()
        sharding = sharding.update(spec=jax.P(*kept))
    return compat.with_automatic_axes(reduced, sharding)(
        x, Head(w if class_axis else w.T, bias), labels, weights
    )


def _class_indices(labels: jax.Array, classes: int) -> jax.Array:
    """Returns int32 labels that count from the start. One out of range stays so."""
    labels = labels if labels.dtype.itemsize > 2 else labels.astype(np.int32)
    is_signed = jnp.issubdtype(labels.dtype, jnp.signedinteger)
    labels = jnp.clip(labels, -classes - 1 if is_signed else 0, classes).astype(np.int32)
    return jnp.where(labels < 0, labels + classes, labels)


def _check_arrays(x: jax.Array, w: jax.Array, labels: jax.Array, bias: jax.Array | None) -> None:
    for name, array in {"x": x, "w": w, "bias": bias}.items():
        if array is not None and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must have a floating-point dtype, not {array.dtype}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1] or w.shape[1] == 0:
        raise ValueError(
            f"x and w need shapes (..., width) and (width, classes), not {x.shape} and {w.shape}"
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels need the shape {x.shape[:-1]} of the tokens, not {labels.shape}")
    if bias is not None and bias.shape != w.shape[1:]:
        raise ValueError(f"bias needs the shape {w.shape[1:]} of the classes, not {bias.shape}")
