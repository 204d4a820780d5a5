"""Runs a few lines of CUDA as one block, so that a building block can be tested on its own."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.launch import record
from jax_cutlass._src.launch.handler import TARGET
from jax_cutlass._src.launch.launches import Launch
from jax_cutlass._src.launch.params import Pointer
from jax_cutlass._src.lowering.backend import BACKENDS
from tests.support import ON_GPU, card

_SHARED_FLOATS = 8192
_FRAME = """
#include "jax_cutlass/epilogue/elementwise.h"
#include "jax_cutlass/kernel/simt_gemm.h"
using namespace jc;
%(declarations)s
struct Probe {
  static constexpr int kThreads = %(threads)d;
  static constexpr int kMinBlocks = 1;
  struct Params { const float* in; float* out; };
  static JC_DEVICE void run(const Params& params) {
    const int thread = thread_index();
    const auto put = [&](int i, float value) { store_global<1>(params.out + i, {{value}}); };
    %(body)s
  }
};
JC_DEFINE_KERNEL(probe, Probe)
"""


def probe_record(body, buffer_bytes, threads=32, declarations=""):
    text = _FRAME % {"body": body, "threads": threads, "declarations": declarations}
    launch = Launch(mock.Mock(threads=threads), (1, 1, 1), _SHARED_FLOATS, (Pointer(0), Pointer(1)))
    with mock.patch.object(record, "kernel_source", return_value=Source("probe", text)):
        compile_kernel = BACKENDS["cuda" if ON_GPU else "cpu"].compile
        return record.launch_record(buffer_bytes, [launch], card().arch, compile_kernel)


def run_record(data, values, shape):
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(shape, jnp.float32))
    return np.asarray(jax.jit(lambda values: call(values, record=data))(values))


def probe(body, shape, values=(0,), **options):
    """`body` reads `params.in`, which holds `values`, and calls `put(index, value)`."""
    values = jnp.asarray(values, jnp.float32)
    sizes = [values.nbytes, 4 * int(np.prod(shape))]
    return run_record(probe_record(body, sizes, **options), values, shape)
