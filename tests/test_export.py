"""Products in programs that `jax.export` stores."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from jax_cutlass._src.runtime.handler import TARGET
from tests.fresh import finish, start
from tests.meshes import AUTO, EXPLICIT, make_mesh, put
from tests.support import assert_product, integers, matmul

highest = functools.partial(jc.matmul, precision="highest")
SAMPLE = Path(__file__).parent / "samples" / "exported_v2.bin"


def export(fn, *args):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    exported = jax.export.export(jax.jit(fn), disabled_checks=allowed)(*args)
    return jax.export.deserialize(exported.serialize())


def test_a_stored_program_carries_its_kernel():
    a, b = integers(6, 4), integers(4, 5)
    exported = export(matmul, a, b)
    assert "jc_" in exported.mlir_module()
    assert_product(exported.call(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.tensor_cores
def test_programs_exported_without_a_gpu_run_in_a_fresh_process(tmp_path):
    blind = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "JAX_CUTLASS_ARCH": "sm_90a"}
    assert finish(start("export", tmp_path / "new", **blind)) == "exported on cpu"
    assert finish(start("run_exported", tmp_path / "new", SAMPLE)) == "ran 2"


def test_the_stored_sample_still_opens():
    module = jax.export.deserialize(bytearray(SAMPLE.read_bytes())).mlir_module()
    assert module.count(f"@{TARGET}") == 3


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_only_an_explicit_mesh_exports_its_kernels(kind):
    mesh = make_mesh((4,), kind)
    a, b = put(mesh, integers(8, 4), "x"), put(mesh, integers(4, 5))
    exported = export(highest, a, b)
    assert (TARGET in exported.mlir_module()) == (kind == EXPLICIT)
    with jax.set_mesh(mesh):
        assert_product(exported.call(a, b), a, b)
    if kind == AUTO:
        with pytest.raises(ValueError, match="cannot be exported"):
            export(matmul, a, b)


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
