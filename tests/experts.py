"""The oracle for expert layers: a loop over the experts in NumPy, with its own gradients."""

import re

import jax
import numpy as np

from tests.support import exact, integers

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 70, 72, 40, 5, 3


def layer_arrays(
    dtype="bfloat16", *, tokens=TOKENS, width=WIDTH, hidden=HIDDEN, experts=EXPERTS, top=TOP, seed=0
):
    """The arrays of a gated layer with biases. Few are nonzero, so all sums are small and exact."""

    def sparse(*shape, seed, density):
        values = np.array(integers(*shape, dtype=dtype, seed=seed, limit=1))
        values[np.random.default_rng([seed, 1]).random(shape) > density] = 0
        return values

    up, down = (experts, width, hidden), (experts, hidden, width)
    return {
        "x": sparse(tokens, width, seed=seed, density=1),
        "weights": np.array(integers(tokens, top, seed=seed, limit=2)),
        "gate": sparse(*up, seed=seed, density=3 / width),
        "up": sparse(*up, seed=seed + 1, density=3 / width),
        "down": sparse(*down, seed=seed + 2, density=3 / max(hidden, width)),
        "gate_bias": sparse(experts, hidden, seed=seed, density=0.3),
        "up_bias": sparse(experts, hidden, seed=seed + 1, density=0.3),
        "down_bias": sparse(experts, width, seed=seed + 2, density=0.3),
    }


def random_ids(tokens=TOKENS, top=TOP, low=0, high=EXPERTS, seed=0):
    return np.random.default_rng(seed).integers(low, high, (tokens, top)).astype(np.int32)


def expected(arrays, ids, cotangent):
    """The result and the gradients for the hidden layer `relu(gate) * up`, or `relu(up)`.

    Any bias and the routing weights may be missing too.
    """
    a = {name: exact(array) for name, array in arrays.items()}
    y, grads = np.zeros(cotangent.shape), {name: np.zeros_like(x) for name, x in a.items()}
    firsts = [name for name in ("gate", "up") if name in a]
    for expert in range(len(a["down"])):
        tokens, slots = np.nonzero(ids == expert)
        x, dy = a["x"][tokens], exact(cotangent)[tokens]
        scale = a["weights"][tokens, slots, None] if "weights" in a else 1

        def affine(rows, name, expert=expert):
            bias = a[f"{name}_bias"][expert] if f"{name}_bias" in a else 0
            return rows @ a[name][expert] + bias

        def back(rows, name, dot, expert=expert):
            grads[name][expert] = rows.T @ dot
            if f"{name}_bias" in a:
                grads[f"{name}_bias"][expert] = dot.sum(0)
            return dot @ a[name][expert].T

        first, *others = (affine(x, name) for name in firsts)
        factor = others[0] if others else 1
        out = affine(hidden := np.maximum(first, 0) * factor, "down")
        np.add.at(y, tokens, scale * out)
        if "weights" in a:
            grads["weights"][tokens, slots] = (out * dy).sum(1)
        dh = back(hidden, "down", scale * dy)
        dots = (dh * factor * (first > 0), dh * np.maximum(first, 0))
        np.add.at(grads["x"], tokens, sum(map(back, [x] * 2, firsts, dots)))
    rounded = {name: grad.astype(arrays[name].dtype) for name, grad in grads.items()}
    return y.astype(cotangent.dtype), rounded


def cotangent_of(arrays):
    shape = (len(arrays["x"]), arrays["down"].shape[-1])
    return np.array(integers(*shape, dtype=arrays["x"].dtype, seed=9, limit=1))


def with_gradients(layer):
    """`layer` takes the arrays and the ids."""

    def step(arrays, ids, cotangent):
        y, pull_back = jax.vjp(lambda own: layer(own, ids), arrays)
        return y, *pull_back(cotangent)

    return step


def without(arrays, *endings):
    return {name: x for name, x in arrays.items() if not name.endswith(endings)}


def float_scatters(text):
    """The result types of a lowered program's scatters of floats."""
    types = re.findall(r'"stablehlo.scatter".*?\}\) : .*? -> tensor<(\w+)>', text, re.S)
    return [name for name in types if "f" in name]
