"""The rules for primitives that have jaxprs. Each traces its call again, on the packed leaves."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._src import compat
from jax_cutlass._src.program.packed.values import Evaluate, expanded, is_packed
from jax_cutlass._src.quantized.array import leading_axes, viewed
from jax_cutlass._src.quantized.moves import in_view, leaf_specs


class Calls:
    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        # A model's layers often share a jaxpr, and so they go on sharing one.
        self._jitted = functools.cache(self._jitted_anew)

    def results(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any] | None:
        """Returns None unless it has a rule for the equation."""
        name, params = equation.primitive.name, equation.params
        if compat.is_plain_jit(equation):
            return list(self._jitted(params["jaxpr"], params["name"])(*inputs))
        if name == "cond" and params.get("branches_platforms") is None:
            branches = (
                functools.partial(self._dense, x, "a cond returns it") for x in params["branches"]
            )
            return list(lax.switch(inputs[0], list(branches), *inputs[1:]))
        rule = {
            "closed_call": lambda *_: self._call(params["call_jaxpr"], *inputs),
            "custom_jvp_call": self._with_custom_rule,
            "custom_vjp_call": self._with_custom_rule,
            "remat2": self._checkpoint,
            "scan": self._scan,
            "shard_map": self._shard_map,
            "while": self._while,
        }.get(name)
        return None if rule is None else rule(equation, inputs)

    def _call(self, body: Any, *inputs: Any) -> list[Any]:
        return self._evaluate(getattr(body, "jaxpr", body), getattr(body, "consts", ()), inputs)

    def _dense(self, body: Any, reason: str, *inputs: Any) -> list[Any]:
        return [expanded(result, reason) for result in self._call(body, *inputs)]

    def _jitted_anew(self, body: Any, name: str) -> Callable[..., list[Any]]:
        def named(*inputs: Any) -> list[Any]:
            return self._call(body, *inputs)

        named.__name__ = named.__qualname__ = name
        return jax.jit(named)

    def _checkpoint(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        call = functools.partial(self._call, equation.params["jaxpr"])
        return list(compat.checkpoint_like(equation, call, inputs))

    def _with_custom_rule(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        """The rule was written for ordinary arrays, so a derivative of the call expands them."""
        reason = "a custom derivative takes it"

        def original(*own: Any) -> list[Any]:
            dense = [expanded(value, reason) for value in own]
            return compat.bind_again(equation, equation.source_info.name_stack, dense)

        call = jax.custom_jvp(lambda *own: self._dense(equation.params["call_jaxpr"], reason, *own))
        call.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
        return list(call(*inputs))

    def _scan(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        params, body = equation.params, equation.params["jaxpr"]
        # The inputs are constants, the carry and `xs`, which alone lose an axis in the body.
        pairs: Any = zip(equation.invars, body.jaxpr.invars, strict=True)
        ranks = [[len(getattr(x.aval, "shape", ())) for x in pair] for pair in pairs]
        first_x = len(inputs) - sum(outer > inner for outer, inner in ranks)
        carried = len(equation.outvars) - compat.stacked(equation)
        constants, start = inputs[: first_x - carried], inputs[first_x - carried : first_x]
        xs = [
            expanded(x, "a scan runs along an axis of its matrices")
            if is_packed(x) and not leading_axes(x.array)
            else x
            for x in inputs[first_x:]
        ]
        unchanged: dict[int, int] = {}  # A scan would copy the packed arrays that it only returns.

        def step(carry: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self._call(body, *constants, *carry, *own)
            places = {id(x): i for i, x in enumerate(own) if is_packed(x)}
            ys = results[carried:]
            unchanged.update({i: places[id(y)] for i, y in enumerate(ys) if id(y) in places})
            ys = [None if i in unchanged else y for i, y in enumerate(ys)]
            return _like(carry, results[:carried]), ys

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, ys = _loop(lambda carry: lax.scan(step, carry, xs, **options), start)
        return [*last, *(xs[unchanged[i]] if i in unchanged else y for i, y in enumerate(ys))]

    def _while(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        params = equation.params
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            return self._call(params["cond_jaxpr"], *inputs[:middle], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            return _like(carry, self._call(params["body_jaxpr"], *inputs[middle:end], *carry))

        return list(_loop(lambda carry: lax.while_loop(goes_on, step, carry), inputs[end:]))

    def _shard_map(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        params, values, specs = equation.params, list(inputs), list(equation.params["in_specs"])
        for i, value in enumerate(inputs):
            if not is_packed(value):
                continue
            if (own := leaf_specs(value.array, specs[i], params["mesh"].shape)) is None:
                values[i] = expanded(value, "a shard_map cuts through its blocks")
            else:
                specs[i], values[i] = (replace(value, array=x) for x in (own, viewed(value.array)))

        def call(*parts: Any) -> list[Any]:
            shown = (
                replace(x, array=in_view(x.array, whole.array)) if is_packed(x) else x
                for x, whole in zip(parts, inputs, strict=True)
            )
            return self._dense(params["jaxpr"], "a shard_map returns it", *shown)

        return list(compat.shard_map_like(equation, call, tuple(specs))(*values))


class _ChangedError(Exception):
    """A loop's body has changed the packed array at the position `args[0]` of its carry."""


def _like(carry: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Returns a loop's next carry, packed where this one is."""
    for position, (old, new) in enumerate(zip(carry, results, strict=True)):
        if is_packed(old) and _types(old) != _types(new):
            raise _ChangedError(position)
    return [
        new if is_packed(old) else expanded(new, _CARRIED)
        for old, new in zip(carry, results, strict=True)
    ]


def _types(value: Any) -> Any:
    return jax.tree.flatten(jax.tree.map(jax.typeof, value))


def _loop(run: Callable[[list[Any]], Any], start: Sequence[Any]) -> Any:
    """Returns the loop's results, after expanding what its body changes."""
    carry = list(start)
    while True:
        try:
            return run(carry)
        except _ChangedError as error:
            carry[error.args[0]] = expanded(carry[error.args[0]], _CARRIED)


_CARRIED = "a loop changes it"
