"""Products in programs that `jax.export` stores."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from jax_cutlass._src.launch.handler import TARGET
from tests.support import assert_product, integers, matmul

highest = functools.partial(jc.matmul, precision="highest")


def test_a_stored_program_carries_its_kernel():
    a, b = integers(6, 4), integers(4, 5)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    exported = jax.export.export(jax.jit(matmul), disabled_checks=allowed)(a, b)
    assert "jc_" in exported.mlir_module()
    assert_product(exported.call(a, b), a, b)


@pytest.mark.parametrize("product", [highest, jax.vmap(highest, (0, None))])
def test_symbolic_shapes_go_to_xla(product):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 4"), jnp.float32)
    a, b = integers(6, 3, 4), integers(4, 5)
    assert_product(jax.export.export(jax.jit(product))(like, b).call(a, b), a, b)
    assert "its shape is symbolic" in str(jc.explain(product, like, b))


def test_a_program_for_several_platforms_goes_to_xla():
    a, b = integers(6, 4), integers(4, 5)
    exported = jax.export.export(jax.jit(highest), platforms=["cpu", "cuda"])(a, b)
    assert_product(exported.call(a, b), a, b)
