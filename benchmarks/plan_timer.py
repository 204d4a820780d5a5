"""Times plans through the CUDA driver, which takes a millisecond each where XLA would take many."""

import ctypes
import statistics
import struct
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from cuda.bindings import driver

from jax_cutlass._src.ir.dtypes import ELEMENT_BYTES
from jax_cutlass._src.ir.gpu import Gpu
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels.buffers import Argument, Buffer, Result
from jax_cutlass._src.kernels.params import TensorMap
from jax_cutlass._src.kernels.plan import Plan
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime.cache import kernel_binary

POOL_BYTES = 2**30  # Operands are taken from it in turn, so they do not come from L2.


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


class PlanTimer:
    def __init__(self, gpu: Gpu, sources: Collection[Source], dtype: str = "float32") -> None:
        keys = jax.random.split(jax.random.key(0), 3)
        self._pools = jax.block_until_ready(
            [
                jax.random.normal(key, (2 * POOL_BYTES // ELEMENT_BYTES[dtype],), dtype)
                for key in keys
            ]
        )
        self._position = 0
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(0))))
        self._stream = _checked(driver.cuStreamCreate(1))
        self._events = [_checked(driver.cuEventCreate(0)) for _ in range(4)]

        with ThreadPoolExecutor() as pool:
            binaries = pool.map(lambda source: kernel_binary(source, gpu.arch, None), sources)
        self._functions = {}
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for source, binary in zip(sources, binaries, strict=True):
            module = _checked(driver.cuModuleLoadData(zlib.decompress(binary.compressed)))
            function = _checked(driver.cuModuleGetFunction(module, source.name.encode()))
            _checked(driver.cuFuncSetAttribute(function, limit, gpu.shared_bytes - 1024))
            self._functions[source] = function

    def microseconds(self, plan: Plan, calls: int) -> float:
        """Returns the median of three CUDA graphs of `calls` products each."""
        graphs = [self._capture(plan, calls) for _ in self._events]
        for graph, event in zip(graphs, self._events, strict=True):
            _checked(driver.cuGraphLaunch(graph, self._stream))
            _checked(driver.cuEventRecord(event, self._stream))
        _checked(driver.cuStreamSynchronize(self._stream))
        for graph in graphs:
            _checked(driver.cuGraphExecDestroy(graph))
        pairs = zip(self._events, self._events[1:], strict=False)
        return (
            float(statistics.median(_checked(driver.cuEventElapsedTime(*pair)) for pair in pairs))
            * 1e3
            / calls
        )

    def _take(self, size: int) -> int:
        if self._position + size > POOL_BYTES:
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

    def _capture(self, plan: Plan, calls: int) -> Any:
        launches = plan.launches
        _checked(
            driver.cuStreamBeginCapture(
                self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
        )
        for _ in range(calls):
            buffers = self._addresses(plan)
            for launch in launches:
                params = ctypes.create_string_buffer(bytes(launch.packed.data))
                for offset, buffer in launch.packed.pointers:
                    struct.pack_into("<Q", params, offset, buffers[buffer])
                for offset, recipe in launch.packed.tensor_maps:
                    struct.pack_into(
                        "128s", params, offset, _encoded(recipe, buffers[recipe.buffer])
                    )
                arguments = ctypes.c_void_p(ctypes.addressof(params))
                geometry = (*launch.grid, launch.threads, 1, 1, 4 * launch.shared_floats)
                function = self._functions[launch.source]
                _checked(
                    driver.cuLaunchKernel(
                        function, *geometry, self._stream, ctypes.addressof(arguments), 0
                    )
                )
        graph = _checked(driver.cuStreamEndCapture(self._stream))
        executable = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))
        _checked(driver.cuGraphUpload(executable, self._stream))
        return executable
