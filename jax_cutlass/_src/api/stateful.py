"""Finds a function's Flax NNX objects, and chooses a `jit` through which their updates arrive."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Jit = Callable[..., Any]


def is_nnx_object(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


def bound_objects(node: Any, parents: Sequence[int] = ()) -> list[Any]:
    """Returns the NNX objects that a node holds through partials, methods and pytrees.

    `parents` has the ids of the nodes around it, since a container may refer back to one of those.
    """
    if is_nnx_object(node):
        return [node]
    children = () if id(node) in parents else _opened(node)[0]
    return [found for child in children for found in bound_objects(child, (*parents, id(node)))]


def rebound(node: Any, replacements: Mapping[int, Any], parents: Sequence[int] = ()) -> Any:
    """Returns the node with each NNX object replaced whose id has a replacement.

    Only the containers around those objects are copied.
    """
    if is_nnx_object(node) or id(node) in parents:
        return replacements.get(id(node), node)
    children, rebuild = _opened(node)
    replaced = [rebound(child, replacements, (*parents, id(node))) for child in children]
    return node if all(map(operator.is_, children, replaced)) else rebuild(replaced)


def _opened(node: Any) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]:
    """Returns the node's children, and a function that makes such a node of other children."""
    if inspect.ismethod(node) and is_nnx_object(node.__self__):
        return [node.__self__], lambda own: types.MethodType(node.__func__, own[0])
    if type(node) is functools.partial:
        count = 1 + len(node.args)
        return [node.func, *node.args, *node.keywords.values()], lambda own: functools.partial(
            *own[:count], **dict(zip(node.keywords, own[count:], strict=True))
        )
    with contextlib.suppress(TypeError, ValueError):  # JAX cannot sort the keys of every dict.
        visits = itertools.count()  # The node itself comes first, and all after it are leaves.
        children, tree = jax.tree.flatten(node, lambda _: next(visits) > 0)
        if not jax.tree_util.treedef_is_leaf(tree):
            return children, functools.partial(jax.tree.unflatten, tree)
    return [], lambda _: node


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """Returns the tree's leaves, with those of its NNX objects, whose graphs may have cycles."""
    leaves = jax.tree.leaves(tree, lambda node: is_leaf(node) or is_nnx_object(node))
    if objects := list(filter(is_nnx_object, leaves)):
        leaves += jax.tree.leaves(sys.modules["flax.nnx"].state(objects, graph=True), is_leaf)
    return leaves


def through_pytrees(apply: Callable[..., Any], fn: Callable[[Any], Any], arguments: Any) -> Any:
    """Returns `apply(fn, arguments)`, where `apply` sees plain pytrees in place of NNX objects."""
    if not any(map(is_nnx_object, jax.tree.leaves(arguments, is_nnx_object))):
        return apply(fn, arguments)
    nnx, tag = sys.modules["flax.nnx"], "jax_cutlass"

    def pure(tree: Any) -> Any:
        own = nnx.from_tree(tree, ctxtag=tag, is_inner=True)
        objects = list(filter(is_nnx_object, jax.tree.leaves(own, is_nnx_object)))
        return nnx.to_tree((objects, fn(own)), ctxtag=tag)

    with nnx.update_context(tag):
        results = apply(pure, nnx.to_tree(arguments, ctxtag=tag))
        return nnx.from_tree(results, ctxtag=tag, is_inner=False)[1]


def with_nnx_params(node: Any, change: Callable[[tuple[Any, ...], Any], Any]) -> Any:
    """Returns a copy of an NNX object, with the value of each parameter but LoRA's changed.

    `change` takes the value's key path within the object, and the value.
    """
    nnx = sys.modules["flax.nnx"]

    def changed(path: tuple[Any, ...], variable: Any) -> Any:
        if not isinstance(variable, nnx.Param) or isinstance(variable, nnx.LoRAParam):
            return variable
        return variable.replace(change(path, variable.get_value()))

    if isinstance(node, nnx.Variable):
        return changed((), node)
    graphdef, state = nnx.split(node, graph=True)
    state = jax.tree.map_with_path(changed, state, is_leaf=is_nnx_object)
    return nnx.merge(graphdef, state, copy=True)


def jit_for(arguments: Any) -> Jit:
    """`nnx.jit` writes every object back, which fails for one that an outer trace closes over."""
    objects = list(filter(is_nnx_object, jax.tree.leaves(arguments, is_nnx_object)))
    if not objects:
        return jax.jit
    nodes = (node for _, node in sys.modules["flax.nnx"].iter_graph(objects, graph=True))
    return _jit_of_graphs if all(map(_is_writable, nodes)) else _jit_of_variables


def _is_writable(node: Any) -> bool:
    if isinstance(node, sys.modules["flax.nnx"].Variable):
        return bool(node._can_update)
    return not is_nnx_object(node) or bool(node._pytree__state.trace_state.is_valid())


def _jit_of_graphs(fn: Callable[[Any], Any], **options: Any) -> Any:
    return sys.modules["flax.nnx"].jit(fn, graph=True, graph_updates=True, **options)


def _jit_of_variables(fn: Callable[[Any], Any], **options: Any) -> Any:
    """Only the variables that change are written back, so no attribute may come or go."""
    nnx = sys.modules["flax.nnx"]

    def checked(arguments: Any) -> Any:
        before, results = nnx.graphdef(arguments, graph=True), fn(arguments)
        if nnx.graphdef(arguments, graph=True) != before:
            raise ValueError(
                "an accelerated function changed the attributes of an NNX object, while an outer "
                "transformation closes over it or another; pass them all to that as arguments"
            )
        return results

    checked.__name__ = checked.__qualname__ = fn.__name__
    return nnx.jit(checked, graph=True, graph_updates=False, **options)
