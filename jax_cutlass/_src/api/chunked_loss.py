"""A cross-entropy in chunks of tokens. Each chunk is plain JAX, which `accelerate` fuses."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_cutlass._src import compat
from jax_cutlass._src.api.accelerate import accelerate
from jax_cutlass._src.frontend.call import Implementation
from jax_cutlass._src.ir.sizes import ceil_div

_CHUNK_BYTES = 2**30  # This bounds one chunk's logits on one device.


class Head(NamedTuple):
    w: Any
    bias: Any


class Tokens(NamedTuple):
    x: Any
    labels: Any
    weights: Any
    counts: Any  # The others' features are never read.

    @classmethod
    def of(cls, x: jax.Array, labels: jax.Array, weights: jax.Array, classes: int) -> "Tokens":
        """A weight of 0 has its token's loss as its derivative, so a sound token may count too."""
        is_sound = jnp.isfinite(x).all(-1) & (labels >= 0) & (labels < classes)
        return cls(x, labels, weights, (weights != 0) | (is_sound & (_is_moving(weights) != 0)))


@jax.custom_jvp
def _is_moving(array: jax.Array) -> jax.Array:
    """Returns 1 if a derivative is taken with respect to the array, and 0 otherwise."""
    return jnp.zeros((), array.dtype)


@_is_moving.defjvp
def _is_moving_jvp(primals: Any, _: Any) -> tuple[jax.Array, jax.Array]:
    return jnp.ones((), primals[0].dtype), jnp.zeros((), primals[0].dtype)


@dataclass(frozen=True)
class Loss:
    softcap: float | None
    z_loss: float
    label_smoothing: float
    precision: Any
    implementation: Implementation
    class_axis: int  # The head's weights have the classes along this axis.

    def logits(self, head: Head, x: jax.Array) -> jax.Array:
        product = jnp.tensordot(x, head.w, (-1, 1 - self.class_axis), precision=self.precision)
        if head.bias is None:
            return product
        return (product + lax.broadcast_to_rank(head.bias, product.ndim)).astype(product.dtype)

    def of_logits(self, logits: jax.Array, tokens: Tokens) -> jax.Array:
        """Returns each token's loss without its weight, or zero if it does not count."""
        logits, labels, classes = (
            logits.astype(tokens.weights.dtype),
            tokens.labels,
            logits.shape[-1],
        )
        if self.softcap is not None:
            logits = self.softcap * jnp.tanh(logits / self.softcap)
        normalizer = jax.nn.logsumexp(logits, -1)
        # Unlike a gather, this has an elementwise gradient, which a sharded vocabulary needs.
        target = jnp.where(jax.nn.one_hot(labels, classes, dtype=bool), logits, 0).sum(-1)
        if smoothing := self.label_smoothing:
            target = (1 - smoothing) * target + smoothing * logits.mean(-1)
        losses = normalizer - target + (self.z_loss * normalizer**2 if self.z_loss else 0)
        # The NaN for a bad label is made at run time, so that `jax.debug_nans` passes without one.
        losses += jnp.sqrt(-((labels < 0) | (labels >= classes)).astype(losses.dtype))
        return jnp.where((tokens.weights != 0) | (tokens.counts & jnp.isfinite(losses)), losses, 0)

    def losses(self, head: Head, tokens: Tokens) -> jax.Array:
        return self.of_logits(self.logits(head, _counted(tokens.x, tokens)), tokens)


def _counted(features: jax.Array, tokens: Tokens) -> jax.Array:
    return jnp.where(tokens.counts[..., None], features, 0)


def weighted_losses(loss: Loss, head: Head, tokens: Tokens) -> jax.Array:
    """Returns each token's. With several chunks, a gradient computes the logits again."""
    losses: jax.Array = _accelerated(_losses, loss.implementation)(loss, head, tokens)
    return lax.mul(losses, tokens.weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def summed_loss(loss: Loss, head: Head, tokens: Tokens) -> jax.Array:
    """Returns the sum. Its derivative takes the gradients at once, while a chunk has its logits."""
    return weighted_losses(loss, head, tokens).sum()


@functools.partial(summed_loss.defjvp, symbolic_zeros=True)
def _summed_loss_jvp(loss: Loss, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    head_dots, dots = tangents
    moving = [
        None if isinstance(x, SymbolicZero) else x for x in (*head_dots, dots.x, dots.weights)
    ]
    *gradients, losses = _whole_gradients(loss, tuple(x is not None for x in moving[:3]), *primals)
    total = (losses * primals[1].weights).sum()
    pairs = (
        (x, dot) for x, dot in zip((*gradients, losses), moving, strict=True) if dot is not None
    )
    terms = ((x.astype(total.dtype) * dot.astype(total.dtype)).sum() for x, dot in pairs)
    return total, sum(terms, jnp.zeros_like(total))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _whole_gradients(loss: Loss, wanted: Sequence[bool], head: Head, tokens: Tokens) -> Any:
    """The custom rule keeps JAX from moving the loop's constants out, where nothing could fuse."""
    return _accelerated(_gradients, loss.implementation)(loss, wanted, head, tokens)


@_whole_gradients.defjvp
def _whole_gradients_jvp(loss: Loss, wanted: Sequence[bool], primals: Any, tangents: Any) -> Any:
    gradients = functools.partial(_accelerated(_gradients, loss.implementation), loss, wanted)
    return jax.jvp(gradients, primals, tangents)


@functools.cache
def _accelerated(fn: Callable[..., Any], implementation: Implementation) -> Callable[..., Any]:
    return accelerate(fn, implementation=implementation)


def _losses(loss: Loss, head: Head, tokens: Tokens) -> Any:
    if (chunks := _Chunks.of(loss, head, tokens)).count == 1:
        return loss.losses(head, tokens)
    of_chunk = jax.checkpoint(functools.partial(loss.losses, head), prevent_cse=False)
    return chunks.joined(lax.map(of_chunk, jax.tree.map(chunks.split, tokens)))


def _gradients(loss: Loss, wanted: Sequence[bool], head: Head, tokens: Tokens) -> list[Any]:
    """Returns the wanted gradients of `w`, the bias and `x`, and then each token's loss."""
    wide, chunks = tokens.weights.dtype, _Chunks.of(loss, head, tokens)
    rows = tuple(range(tokens.labels.ndim))

    def of_chunk(own: Tokens) -> tuple[Any, Any]:
        x = _counted(own.x, own)
        losses, pull_back = jax.vjp(lambda z: loss.of_logits(z, own), loss.logits(head, x))
        (by_logit,) = pull_back(compat.vary_together(own.weights, losses)[0])
        dot = functools.partial(lax.dot_general, precision=loss.precision)
        x, w = x.astype(by_logit.dtype), head.w.astype(by_logit.dtype)
        lhs, rhs = (x, by_logit) if loss.class_axis else (by_logit, x)
        of_w = dot(lhs, rhs, ((rows, rows), ((), ())), preferred_element_type=wide)
        of_x = _counted(dot(by_logit, w, (([len(rows)], [loss.class_axis]), ((), ()))), own)
        found = (of_w, by_logit.sum(rows, dtype=wide), of_x)
        *sums, each = (x if keep else None for x, keep in zip(found, wanted, strict=True))
        return sums, (each, losses)

    if chunks.count == 1:
        sums, each = of_chunk(tokens)
        return [*sums, *each]

    def step(sums: Any, own: Tokens) -> Any:
        more, each = of_chunk(own)
        return jax.tree.map(jnp.add, sums, more), each

    parts = jax.tree.map(chunks.split, tokens)
    types = jax.eval_shape(of_chunk, jax.tree.map(lambda x: x[0], parts))[0]
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
    arrays = jax.tree.leaves((head, tokens))
    zeros = jax.tree.map(lambda x: compat.vary_together(x, *arrays)[0], zeros)
    sums, each = lax.scan(step, zeros, parts)
    return [*sums, *jax.tree.map(chunks.joined, each)]


class _Chunks(NamedTuple):
    """Chunk i has every `count`-th token along the axis from i on, so shards share each chunk."""

    axis: int
    length: int
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, loss: Loss, head: Head, tokens: Tokens) -> "_Chunks":
        shape, mesh = tokens.labels.shape, jax.sharding.get_abstract_mesh()
        size = (
            tokens.labels.size
            * head.w.shape[loss.class_axis]
            * jnp.result_type(tokens.x, head.w).itemsize
        )
        if not shape or not isinstance(size, int):
            return cls(0, 1, 1)
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        least = max(1, min(length := max(shape), ceil_div(size, _CHUNK_BYTES * devices)))
        even = (count for count in range(least, 2 * least) if length % count == 0)
        return cls(shape.index(length), length, next(even, least))

    def split(self, array: jax.Array) -> jax.Array:
        """Returns the chunks along a new first axis. Tokens of weight 0 fill them up."""
        axis, padding = self.axis, [(0, 0)] * array.ndim
        padding[axis] = (0, -self.length % self.count)
        shape = (*array.shape[:axis], -1, self.count, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis + 1, 0)

    def joined(self, chunks: jax.Array) -> jax.Array:
        array, axis = jnp.moveaxis(chunks, 0, self.axis + 1), self.axis
        array = array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])
        return lax.slice_in_dim(array, 0, self.length, axis=axis)
