"""Times plans through the CUDA driver, which takes a millisecond each where XLA would take many.

The method is the sweep's, so that its times for XLA compare with these.
"""

import ctypes
import itertools
import statistics
import struct
import zlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from cuda.bindings import driver

from benchmarks.shapes import Shape
from benchmarks.timeline import busy_seconds, record
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels.buffers import Argument, Buffer, Result
from jax_cutlass._src.kernels.params import TensorMap
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.planner import candidates
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime.backend import BACKENDS
from jax_cutlass._src.runtime.cache import kernel_binary

_POOL_BYTES = 2**31  # Operands are taken from it in turn, so they do not come from L2.
_FLUSH = Shape(1, 4096, 8192, kind="float32")  # It reads more than L2 holds, and writes little.
_SAMPLES = 3


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


def _encoded(recipe: TensorMap, address: int) -> bytes:
    """Returns the tensor map that the handler would encode."""
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType(recipe.element_type),
        len(recipe.box),
        address,
        list(map(driver.cuuint64_t, recipe.extents)),
        list(map(driver.cuuint64_t, recipe.strides)),
        list(map(driver.cuuint32_t, recipe.box)),
        [driver.cuuint32_t(1)] * len(recipe.box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(recipe.swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(result).getPtr(), 128)


def gpu_to_time() -> Gpu:
    """Returns this machine's GPU, or exits with the reason why it has none that we can use."""
    gpu = BACKENDS["cuda"].gpu()
    if isinstance(gpu, str):
        raise SystemExit(f"nothing to measure: {gpu}")
    return gpu


class PlanTimer:
    def __init__(self, gpu: Gpu, plans: Collection[Plan]) -> None:
        # Pairs of these are also ordinary values in float32, and each is one in float16.
        keys = jax.random.split(jax.random.key(0), 3)
        pools = [jax.random.normal(key, (_POOL_BYTES * 3 // 4,), "bfloat16") for key in keys]
        self._pools, self._position = jax.block_until_ready(pools), 0
        self._flush = min(candidates(_FLUSH.problem(), gpu)[0], key=lambda plan: plan.cycles())
        sources = {x.source for plan in (self._flush, *plans) for x in plan.launches}
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(0))))
        self._stream = _checked(driver.cuStreamCreate(1))

        with ThreadPoolExecutor() as pool:
            binaries = pool.map(lambda source: kernel_binary(source, gpu.target, None), sources)
        self._functions: dict[Source, Any] = {}
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for source, binary in zip(sources, binaries, strict=True):
            module = _checked(driver.cuModuleLoadData(zlib.decompress(binary.compressed)))
            function = _checked(driver.cuModuleGetFunction(module, source.name.encode()))
            _checked(driver.cuFuncSetAttribute(function, limit, gpu.shared_bytes - 1024))
            self._functions[source] = function

    def microseconds(self, plans: Sequence[Plan]) -> list[float]:
        """Returns each plan's median time in the second of two calls after a flush of L2."""
        calls = [x for plan in plans for x in (self._flush, plan, plan) * _SAMPLES]

        def work() -> None:
            for plan in calls:
                self._launch(plan)
            _checked(driver.cuStreamSynchronize(self._stream))

        spans, counts = record(work), [len(plan.launches) for plan in calls]
        if len(spans) != sum(counts):
            raise RuntimeError(f"the profiler shows {len(spans)} of {sum(counts)} kernels")
        ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
        times = [busy_seconds(spans[start:end]) * 1e6 for start, end in ends][2::3]
        return [statistics.median(times[i : i + _SAMPLES]) for i in range(0, len(times), _SAMPLES)]

    def _take(self, size: int) -> int:
        if self._position + size > _POOL_BYTES:
            self._position = 0
        self._position += round_up(size, 256)
        return self._position - round_up(size, 256)

    def _addresses(self, plan: Plan) -> dict[Buffer | None, int]:
        """Returns places in the pools. A padded operand may run harmlessly into the next."""
        operands, results, workspace = (pool.unsafe_buffer_pointer() for pool in self._pools)
        addresses: dict[Buffer | None, int] = {}
        for buffer in plan.buffers():
            if isinstance(buffer, Argument):
                addresses[buffer] = operands + self._take(buffer.size * buffer.dtype.itemsize)
            elif isinstance(buffer, Result):
                addresses[buffer] = results + self._take(plan.problem.array_bytes[2])
            else:
                addresses[buffer] = workspace
                workspace += round_up(buffer.nbytes, 256)
        return addresses

    def _launch(self, plan: Plan) -> None:
        buffers = self._addresses(plan)
        for launch in plan.launches:
            params = ctypes.create_string_buffer(bytes(launch.packed.data))
            for offset, buffer in launch.packed.pointers:
                struct.pack_into("<Q", params, offset, buffers[buffer])
            for offset, recipe in launch.packed.tensor_maps:
                struct.pack_into("128s", params, offset, _encoded(recipe, buffers[recipe.buffer]))
            arguments = ctypes.c_void_p(ctypes.addressof(params))
            geometry = (*launch.grid, launch.threads, 1, 1, 4 * launch.shared_floats)
            function, address = self._functions[launch.source], ctypes.addressof(arguments)
            _checked(driver.cuLaunchKernel(function, *geometry, self._stream, address, 0))
