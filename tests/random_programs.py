"""A random case's inputs, in NumPy, and the JAX function that runs it on our kernels."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from tests.quantized import quantized

# Each takes NumPy or jax.numpy.
TERMS = {
    "add": lambda _, x, y: x + y,
    "minimum": lambda xp, x, y: xp.minimum(x, y),
    "distance": lambda _, x, y: abs(x - y),
    "not_equal": lambda _, x, y: x != y,
    "multiply": lambda _, x, y: x * y,
}


def captured_shapes(case):
    """By the step's number."""
    out = case.out.replace("v", "")
    return {
        number: case.shape(axis if axis in axes else "1" for axis in out) if axes else ()
        for number, (name, axes) in enumerate(case.epilogue)
        if name in ("add", "multiply")
    }


def result_dtype(case):
    if case.semiring:
        term, reduce = case.semiring
        terms = np.zeros(1, "bool" if term == "not_equal" else case.dtypes[0])
        return jax.eval_shape(getattr(jnp, reduce), terms).dtype
    return jnp.dtype(case.preferred or jnp.result_type(*case.dtypes))


def accumulator_scale(case):
    """A power of two that brings an epilogue's inputs near 1, where activations bend."""
    if case.semiring or not jnp.issubdtype(result_dtype(case), jnp.floating):
        return 1
    of_bytes = sum(codes[0].endswith("int8") for codes in case.codes if codes)
    depth = math.prod(case.shape(case.summed))
    return 2.0 ** -(depth.bit_length() // 2 + 2 * case.whole_numbers + 4 * of_bytes)


def inputs(case):
    """The program's argument, and the same with each operand's values in place of its storage."""
    rng = np.random.default_rng(case.seed)

    def array(shape, dtype, limit=4):
        dtype = jnp.dtype(dtype)
        if dtype.kind == "b":
            return rng.random(shape) < max(1, math.prod(case.shape(case.summed))) ** -0.5
        if not case.whole_numbers:
            return np.asarray(rng.standard_normal(shape)).astype(dtype)
        draw = functools.partial(rng.integers, -limit * (dtype.kind != "u"), limit + 1, shape, "i1")
        return np.asarray(draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)

    def operand(side):
        axes, dtype, start = (case.lhs, case.rhs)[side], case.dtypes[side], case.starts[side]
        if case.codes[side]:
            (codes, block), seed = case.codes[side], rng.integers(2**31)
            scales = "float32" if all(case.codes) else dtype
            options = {"codes": codes, "block": block, "dtype": dtype, "scales": scales}
            with jax.default_device(jax.devices("cpu")[0]):  # Packing compiles sooner there.
                return jax.device_get(quantized(*case.shape(axes), seed=seed, **options))
        values = array(case.shape(axes), dtype, 40 if "int" in dtype and not case.semiring else 4)
        stored = values.transpose([axes.index(axis) for axis in case.stored[side]])
        if start:
            around = np.full(start, np.nan if "float" in dtype else 1, values.dtype)
            stored = np.concatenate([around, stored.ravel(), around])
        return np.ascontiguousarray(stored), values

    lhs, *weights = map(operand, [0, 1, *[1] * case.pair])
    shapes = captured_shapes(case)
    others = {"captured": {i: array(shape, case.captured_dtype) for i, shape in shapes.items()}}
    if case.gradient:
        others["cotangent"] = array(case.shape(case.out), result_dtype(case))
    if case.function == "ragged_dot":
        others["group_sizes"] = _group_sizes(case, rng)
    return [{"lhs": lhs[i], "weights": [w[i] for w in weights], **others} for i in (0, 1)]


def _group_sizes(case, rng):
    """Some are empty or negative, and they may stop short of the rows or run past them."""
    count = case.sizes["g"] + (0 if case.group_offset is None else rng.integers(0, 6))
    shares = rng.exponential(size=count) * (rng.random(count) < 0.75) + 1e-9
    rows = int(case.sizes["m"] * rng.choice([1, 1, 0.7, 1.2]))
    sizes = rng.multinomial(rows, shares / shares.sum())
    return np.where(rng.random(count) < 0.05, -3, sizes).astype(np.int32)


def program(case, given):
    """A dictionary of the result and any gradients."""

    def viewed(array, side):
        if case.codes[side]:
            return array
        axes, stored, start = (case.lhs, case.rhs)[side], case.stored[side], case.starts[side]
        array = (array[start:-start] if start else array).reshape(case.shape(stored))
        return array.transpose([stored.index(axis) for axis in axes])

    weights = tuple(viewed(weight, 1) for weight in given["weights"])
    varied = {"lhs": viewed(given["lhs"], 0), "captured": given["captured"]}
    if not case.codes[1]:
        varied["weights"] = weights

    def run(varied):
        product = functools.partial(_product, case, varied["captured"], given.get("group_sizes"))
        if "v" in case.out:
            axes = [axes.index("v") if "v" in axes else None for axes in (case.lhs, case.rhs)]
            product = jax.vmap(product, axes)
        return product(varied["lhs"], varied.get("weights", weights))

    if not case.gradient:
        return {"result": run(varied)}
    result, pull_back = jax.vjp(run, varied)
    return {"result": result, **pull_back(given["cotangent"])[0]}


def _product(case, captured, group_sizes, lhs, weights):
    rhs = weights if case.pair else weights[0]
    epilogue = functools.partial(_epilogue, case, captured) if case.epilogue else None
    options = {"epilogue": epilogue, "implementation": "cuda"}
    if case.semiring:
        multiply = functools.partial(TERMS[case.semiring[0]], jnp)
        return jc.semiring_matmul(lhs, rhs, multiply=multiply, reduce=case.semiring[1], **options)
    options |= {"precision": case.precision, "preferred_element_type": case.preferred}
    if case.function == "ragged_dot":
        return jc.ragged_dot(lhs, rhs, group_sizes, group_offset=case.group_offset, **options)
    options["batch_invariant"] = case.batch_invariant
    if case.function == "matmul":
        return jc.matmul(lhs, rhs, **options)
    left, right = (axes.replace("v", "") for axes in (case.lhs, case.rhs))
    batch = [axis for axis in case.out if axis in left and axis in right]
    numbers = [([*map(left.index, x)], [*map(right.index, x)]) for x in (case.summed, batch)]
    return jc.dot_general(lhs, rhs, numbers, **options)


def _epilogue(case, captured, *accumulators):
    value, *second = (acc * accumulator_scale(case) for acc in accumulators)
    for number, (name, _) in enumerate(case.epilogue):
        if name == "gate":
            value *= second[0]
        elif number in captured:
            value = getattr(jnp, name)(value, captured[number].astype(value.dtype))
        else:
            value = getattr(jax.nn, name)(value)
    return value
