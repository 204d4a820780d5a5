"""`accelerate`: one line that makes a whole JAX program faster."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jax_cutlass._src import compat
from jax_cutlass._src.api.stateful import (
    Jit,
    bound_objects,
    is_nnx_object,
    jit_for,
    leaves_of,
    rebound,
    through_pytrees,
)
from jax_cutlass._src.frontend.call import Implementation, check_options
from jax_cutlass._src.program.packed.interpreter import call_packed
from jax_cutlass._src.program.products import Options
from jax_cutlass._src.program.rewrite import call_name
from jax_cutlass._src.quantized.array import is_quantized

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(
    fn: Callable[P, T], *, batch_invariant: bool = False, implementation: Implementation = None
) -> Callable[P, T]:
    """Returns a function like `fn`, whose matrix products run fused with the work around them.

    A product stays with XLA unless the cost model sees a gain. `fn` is traced as by `jax.jit`,
    except that arguments and results may hold more than arrays, and NNX objects may be updated.
    A `QuantizedArray` among the arguments acts as the array that it stands for.

    Args:
        fn: Any JAX function. It gains most around a whole step, outside `jax.grad`.
        batch_invariant: Keep a row's bits independent of how many rows come with it. Kernels then
            take every product, and fuse nothing.
        implementation: "cuda" runs every product on our kernels or raises ValueError with the
            reason, and "xla" leaves them all to XLA.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {fn!r}")
    check_options(batch_invariant, implementation)
    callee = _as_pytree(fn)

    options = Options(bool(batch_invariant), implementation)

    def plain(arguments: Any) -> Any:
        own, args, kwargs = _unwrapped(arguments)
        return _wrapped(own(*args, **kwargs))

    def traced(arguments: Any) -> Any:
        if not any(map(is_quantized, leaves_of(arguments, is_quantized))):
            return plain(arguments)
        return through_pytrees(
            lambda pure, tree: call_packed(pure, options, tree), plain, arguments
        )

    traced.__name__ = traced.__qualname__ = call_name(options)

    @functools.cache
    def jitted(jit: Jit) -> Any:
        """An eager call needs the outer `jit`, since JAX lowers the outermost in another way."""
        inner = jit(traced)

        def accelerated(arguments: Any) -> Any:
            return inner(arguments)

        return jit(accelerated, inline=compat.INLINE_WHILE_TRACING)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = _wrapped((callee, args, kwargs))
        # The rewrite happens only when the call is compiled.
        with jax.disable_jit(False) if options.needs_kernels else contextlib.nullcontext():
            return cast(T, _unwrapped(jitted(jit_for(arguments))(arguments)))

    return accelerated


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Static:
    """A leaf that is no array, and so becomes a part of its pytree's structure."""

    value: Any

    @property
    def _key(self) -> Any:
        """1, 1.0 and True differ here, and so do 0.0 and -0.0."""
        value, kind = self.value, type(self.value)
        if isinstance(value, float | complex | np.generic):
            return kind, np.asarray(value).tobytes()
        if callable(value) or cast(Any, kind.__hash__) is not object.__hash__:
            with contextlib.suppress(TypeError):
                return kind, hash(value), value
        return id(self)  # It may have changed since an earlier call, so it matches none.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def is_array(leaf: Any) -> bool:
    """NumPy's scalars do not count, since a shape or a flag may be one."""
    return isinstance(
        leaf, jax.Array | jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct | np.ndarray
    )


def _as_pytree(fn: Callable[..., Any]) -> Any:
    """Returns a callable whose leaves are those of the models that `fn` is or has bound."""
    if is_nnx_object(fn) or not jax.tree_util.all_leaves([fn]):
        return fn
    found = bound_objects(fn)

    def call(objects: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        """An object that enters a bound container later is closed over, as under `jax.jit`."""
        replacements = dict(zip(map(id, found), objects, strict=True))
        return (rebound(fn, replacements) if found else fn)(*args, **kwargs)

    return Partial(call, found)


def _wrapped(tree: Any) -> Any:
    def wrapped(leaf: Any) -> Any:
        return leaf if is_array(leaf) or is_nnx_object(leaf) else _Static(leaf)

    return jax.tree.map(wrapped, tree, is_leaf=is_nnx_object)


def _unwrapped(tree: Any) -> Any:
    def is_leaf(node: Any) -> bool:
        return isinstance(node, _Static) or is_nnx_object(node)

    return jax.tree.map(lambda x: x.value if isinstance(x, _Static) else x, tree, is_leaf=is_leaf)
