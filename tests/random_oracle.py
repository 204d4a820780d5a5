"""What a random case must give, from NumPy in float64."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.bounded import Bounded
from tests.ragged import ranges
from tests.random_programs import TERMS, accumulator_scale, result_dtype

_TF32_TERM = 2.0**-10  # Both factors are rounded.
_RELAXED = 2.0**-14  # Of the cheaper activations that a 16-bit result allows.
_COTANGENT_ROUNDINGS = 3  # Of a saved factor, of its product, and of the accumulator's cotangent.


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _gelu_gate(x):
    return _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _gelu_slope(x):
    gate = _gelu_gate(x)
    return gate * (1 + (1 - gate) * math.sqrt(8 / math.pi) * x * (1 + 3 * 0.044715 * x * x))


# Each with its derivative.
_ACTIVATIONS = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "silu": (lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "gelu": (lambda x: x * _gelu_gate(x), _gelu_slope),
}


def expected(case, values):
    """As `program` returns them."""
    sizes = values.get("group_sizes")
    values = jax.tree.map(lambda x: x.astype(complex if x.dtype.kind == "c" else float), values)
    lhs, weights, captured = values["lhs"], values["weights"], values["captured"]
    result = result_dtype(case)
    floats = jnp.issubdtype(result, jnp.floating)
    wide = jnp.promote_types(result, "float32") if floats else result
    narrow = floats and result.itemsize == 2

    def product(x, y, *axes, exact=case.whole_numbers):
        contract = functools.partial(_einsum, case, *axes)
        if sizes is not None:
            contract = functools.partial(_by_groups, case, sizes, *axes)
        if case.semiring:
            contract = functools.partial(_over_semiring, case)
        if exact:
            return Bounded(contract(x.value, y))
        depth = math.prod(case.shape({*axes[0]} & {*axes[1]} - {*axes[2]}))
        in_tf32 = case.precision in (None, "high") and result == "float32"
        return x.contracted(contract, y, depth, wide, _TF32_TERM * in_tf32)

    sums = [product(Bounded(lhs), weight, case.lhs, case.rhs, case.out) for weight in weights]
    scale = Bounded(accumulator_scale(case))
    value, *second = (x.times(scale) for x in sums) if case.epilogue else sums
    tape = []
    for number, (name, _) in enumerate(case.epilogue):
        other = second[0] if name == "gate" else Bounded(captured.get(number))
        tape.append((number, name, value, other))
        if name in _ACTIVATIONS:
            value = value.through(_ACTIVATIONS[name][0], wide, _RELAXED * narrow)
        else:
            value = (value.plus(other) if name == "add" else value.times(other)).rounded(wide)
    if not case.gradient:
        return {"result": value}

    def stored(cotangent):
        return cotangent.rounded(result, _COTANGENT_ROUNDINGS)

    cotangent, of_second, of_captured = Bounded(values["cotangent"]), [], {}
    for number, name, before, other in reversed(tape):
        if name in _ACTIVATIONS:
            cotangent = cotangent.times(before.through(_ACTIVATIONS[name][1], wide)).rounded(wide)
            continue
        of_other = stored(cotangent if name == "add" else cotangent.times(before))
        if name == "gate":
            of_second = [of_other]
        else:
            of_captured[number] = _summed_to(of_other, other.value.shape, wide)
        if name != "add":
            cotangent = cotangent.times(other).rounded(wide)
    of_sums = [stored(x.times(scale)) for x in (cotangent, *of_second)] if tape else [cotangent]
    backward = functools.partial(product, exact=case.whole_numbers and not tape)
    of_lhs, *more = (
        backward(x, weight, case.out, case.rhs, case.lhs)
        for x, weight in zip(of_sums, weights, strict=True)
    )
    if more:
        of_lhs = of_lhs.rounded(case.dtypes[0]).plus(more[0].rounded(case.dtypes[0]))
    found = {"result": value, "lhs": of_lhs, "captured": of_captured}
    if not case.codes[1]:
        found["weights"] = tuple(backward(x, lhs, case.out, case.lhs, case.rhs) for x in of_sums)
    return found


def _summed_to(terms, shape, dtype):
    ranked = (1,) * (terms.value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(ranked) if size == 1)
    depth = math.prod(terms.value.shape[axis] for axis in axes)
    return terms.contracted(lambda x, _: x.sum(axes).reshape(shape), 1, depth, dtype)


def _einsum(case, left, right, out, x, y, multiply=np.matmul):
    """As a batch of matrices, since NumPy's own einsum may not call BLAS for one."""
    batch = [axis for axis in out if axis in left and axis in right]
    rows = [axis for axis in out if axis in left and axis not in right]
    columns = [axis for axis in out if axis in right and axis not in left]
    summed = [axis for axis in left if axis in right and axis not in out]

    def matrices(array, axes, *groups):
        order = [axes.index(axis) for group in groups for axis in group]
        order += [place for place in range(len(axes)) if place not in order]
        return array.transpose(order).reshape([math.prod(case.shape(group)) for group in groups])

    x, y = matrices(x, left, batch, rows, summed), matrices(y, right, batch, summed, columns)
    axes = batch + rows + columns
    sums = multiply(x, y).reshape(case.shape(axes))
    return sums.transpose([axes.index(axis) for axis in out if axis in axes]).reshape(
        case.shape(out)
    )


def _by_groups(case, sizes, left, right, out, x, y):
    """The forward product or either gradient. `vmap` maps only the forward one's rows."""
    x = np.moveaxis(x, left.index("v"), 0) if "v" in left else x
    sums = np.zeros(case.shape(out))
    groups = ranges(sizes, case.sizes["m"], case.group_offset or 0, case.sizes["g"])
    for group, rows in enumerate(groups):
        if "g" in out:
            sums[group] = y[rows].T @ x[rows]
        else:
            sums[..., rows, :] = x[..., rows, :] @ (y[group].T if "k" in out else y[group])
    return sums


def _over_semiring(case, x, y):
    term, reduce = case.semiring

    def multiply(x, y):
        x, y = x.astype(np.int8)[..., None], y.astype(np.int8)[:, None]
        return getattr(np, reduce)(TERMS[term](np, x, y), axis=2).astype(float)

    return _einsum(case, case.lhs, case.rhs, case.out, x, y, multiply)
