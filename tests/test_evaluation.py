"""A kernel's function, evaluated by JAX, is the epilogue that it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.core import ShapedArray

from jax_cutlass._src.fusion.evaluation import evaluate
from jax_cutlass._src.lowering.epilogue import trace_epilogue
from tests.operations import FLOAT_GROUPS, INEXACT_GROUPS, INTEGER_GROUPS, unary
from tests.support import exact, normal

OTHERS = unary(
    lambda x: jax.nn.gelu(x).astype("bfloat16"),
    lambda x: jax.nn.gelu(x, approximate=False).astype("bfloat16"),
    lambda x: jax.nn.silu(x).astype("bfloat16"),
    lambda x: lax.bitcast_convert_type(x, "int32"),
    lambda x: getattr(lax, "fmuladd", lambda *_: x)(x, x, x),
)
GROUPS = [("float32", group) for group in (*FLOAT_GROUPS, *INEXACT_GROUPS, OTHERS)]
GROUPS += [("int32", group) for group in INTEGER_GROUPS]


@pytest.mark.parametrize(("dtype", "group"), GROUPS)
def test_a_function_survives_evaluation(dtype, group):
    sums = [jnp.round(normal(4, 8, seed=seed) * 6) / 2 for seed in range(2)]
    avals = [ShapedArray((4, 8), np.float32)] * 2
    epilogues, rebuilt = [], []
    for operation in group:
        epilogues.append(lambda x, y, f=operation: [f(x.astype(dtype), y.astype(dtype))])
        epilogue, _ = trace_epilogue(epilogues[-1], avals, False)
        part = epilogue.partition
        assert part.obstacle is None
        arrays = epilogue.graph.evaluate({}, part.arrays)
        rebuilt.append(lambda *sums, p=part, a=arrays: evaluate(p.function, sums, a, p.constants))
        again = trace_epilogue(rebuilt[-1], avals, False)[0].partition
        assert again.function.operations() == part.function.operations()
    ours, theirs = (
        jax.jit(lambda *sums, fns=fns: [fn(*sums) for fn in fns])(*sums)
        for fns in (rebuilt, epilogues)
    )
    np.testing.assert_allclose(exact(ours), exact(theirs), rtol=1e-6)
