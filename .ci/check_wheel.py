"""Checks that the installed package serves the named cards without NVRTC."""

import os
import sys

import jax

import jax_cutlass as jc

sys.modules["cuda.bindings"] = None
square = jax.ShapeDtypeStruct((4096, 4096), "float32")
for arch in sys.argv[1:]:
    os.environ["JAX_CUTLASS_ARCH"] = arch
    product = jax.jit(lambda a, b: jc.matmul(a, b, precision="highest", implementation="cuda"))
    product.trace(square, square).lower(lowering_platforms=("cuda",))
    print(f"The wheel has kernels for {arch}.")
