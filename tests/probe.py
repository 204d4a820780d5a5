"""Runs a few lines of CUDA as one block, so that a building block can be tested on its own."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._src.kernels.buffers import Result
from jax_cutlass._src.kernels.source import Launch, Source
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.binary import Binary
from jax_cutlass._src.runtime.handler import TARGET
from jax_cutlass._src.runtime.record import launch_record
from tests.support import ON_GPU, gpu

_SHARED_FLOATS = 8192
_FRAME = """
#include "jax_cutlass/epilogue/elementwise.h"
#include "jax_cutlass/kernel/simt_gemm.h"
using namespace jc;
%(declarations)s
struct Probe {
  static constexpr int kThreads = %(threads)d;
  static constexpr int kMinBlocks = 1;
  struct Params { const float* in; float* out; %(members)s };
  static JC_DEVICE void run(const Params& params) {
    const int thread = thread_index();
    const auto put = [&](int i, float value) { store_global<1>(params.out + i, {{value}}); };
    %(body)s
  }
};
JC_DEFINE_KERNEL(probe, Probe)
"""


def _record(source, compile_kernel, buffer_bytes, threads=32, **fields):
    """`fields` replace those of a launch of one block, which is persistent if it has a cluster."""
    buffers, fields = (
        [Result(0), Result(1)],
        {"grid": (1, 1, 1), "shared_floats": _SHARED_FLOATS} | fields,
    )
    params = dict(zip(("in", "out"), buffers, strict=True))
    if cluster := fields.get("persistent_cluster"):
        params["clusters"] = fields["grid"][0] // cluster
    unused = {"template": "", "headers": (), "config": {}}
    launch = Launch(name=source.name, params=params, threads=threads, **unused, **fields)
    sizes = dict(zip(buffers, buffer_bytes, strict=True))
    return launch_record(
        sizes, [launch], gpu().target, lambda _, arch: compile_kernel(source, arch)
    )


def probe_record(body, buffer_bytes, threads=32, declarations="", members="", **options):
    parts = {"body": body, "threads": threads, "declarations": declarations, "members": members}
    text = _FRAME % parts
    compile_kernel = BACKENDS["cuda" if ON_GPU else "cpu"].compile
    return _record(Source("probe", text), compile_kernel, buffer_bytes, threads, **options)


def mock_record(name, **options):
    """A record for the mock driver, whose cubin is only the kernel's name."""
    return _record(Source(name, ""), lambda *_: Binary.from_cubin(name.encode()), [4, 4], **options)


def run_record(data, values, shape):
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(shape, jnp.float32))
    return np.asarray(jax.jit(lambda values: call(values, record=data))(values))


def probe(body, shape, values=(0,), **options):
    """`body` reads `params.in`, which holds `values`, and calls `put(index, value)`."""
    values = jnp.asarray(values, jnp.float32)
    sizes = [values.nbytes, 4 * int(np.prod(shape))]
    return run_record(probe_record(body, sizes, **options), values, shape)
