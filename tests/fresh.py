"""Programs that need a process of their own: `python -m tests.fresh NAME ARGUMENT...`."""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

# Nothing else is imported here, since some of the programs must come before JAX's first device.
import jax_cutlass as jc
from jax_cutlass._src.ir.gpu import GPUS
from jax_cutlass._src.kernels.prebuilt import usual_kernels
from jax_cutlass._src.runtime import nvrtc

SAMPLE_SHAPES = [(72, 136), (136, 200), (200,)]


def start(name, *arguments, module=__name__, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", module, name, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes, seconds=240):
    """The last line that the first one prints."""
    try:
        outputs = [process.communicate(timeout=seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()
    codes = [process.returncode for process in processes]
    assert not any(codes), (codes, [err for _, err in outputs])
    return outputs[0][0].splitlines()[-1]


def _support():
    from tests import emulator, meshes, support  # noqa: PLC0415

    if not support.ON_GPU:
        emulator.install()
    return meshes, support


def distributed(port, count, rank, *names):
    """On GPUs each process takes one, and they share a GPU if there are too few."""
    count, rank = int(count), int(rank)
    gpus = len(list(Path("/dev").glob("nvidia[0-9]*")))
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        count,
        rank,
        local_device_ids=[rank if gpus >= count else 0],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    meshes, _ = _support()
    for name in names:
        devices = jax.device_count()
        shape = (devices,) if name in meshes.ONE_AXIS else (2, devices // 2)
        for kind in (meshes.AUTO, meshes.EXPLICIT):
            layout = (meshes.ONE_AXIS | meshes.TWO_AXES)[name]
            meshes.check_layout(meshes.make_mesh(shape, kind), layout, fused=True)
    print(f"{len(names)} layouts in {jax.process_count()} processes")


def cached(directory, *factors):
    """Prints which programs came from JAX's cache. Each must also give the right values."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    meshes, support = _support()
    events, found = [], []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    x = np.asarray(support.integers(8, 8))
    kinds = {"single": (1, meshes.AUTO)}
    if jax.device_count() >= 4:
        kinds |= {"explicit": (4, meshes.EXPLICIT), "automatic": (4, meshes.AUTO)}
    for name, (devices, kind) in kinds.items():
        rows = meshes.put(meshes.make_mesh((devices,), kind), x, "x")
        for factor in map(int, factors):
            epilogue = None if factor == 1 else functools.partial(lambda f, acc: acc * f, factor)
            layer = functools.partial(support.matmul, epilogue=epilogue)
            jc.explain(layer, rows, x)  # What that compiles must not be taken for the program.
            events.clear()
            np.testing.assert_array_equal(jax.jit(layer)(rows, x), x @ x * factor)
            found += [f"{name}{factor}"] * events.count("/jax/compilation_cache/cache_hits")
    print("hits:", *found)


def small_kernel():
    return next(source for source in usual_kernels(GPUS[86]) if "split_k_reduce" in source.name)


def compile_after_loading(library):
    """JAX's CUDA plugin loads NVRTC in this way, before we do."""
    ctypes.CDLL(library)
    cubin, _ = nvrtc.compile_cubin(small_kernel(), "sm_86", "--no-cache")
    print(cubin[1:4].decode())


def export(path):
    """A fused layer and its gradients, in bfloat16."""

    def step(x, w, bias):
        def layer(x, w):
            return jc.matmul(x, w, epilogue=lambda acc: abs(acc + bias), implementation="cuda")

        y, pull_back = jax.vjp(layer, x, w)
        return y, *pull_back(jax.numpy.ones_like(y))

    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_cutlass_launch_v1")]
    exporter = jax.export.export(jax.jit(step), platforms=["cuda"], disabled_checks=allowed)
    exported = exporter(*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in SAMPLE_SHAPES))
    Path(path).write_bytes(exported.serialize())
    print("exported on", jax.default_backend())


def run_exported(*paths):
    _, support = _support()
    args = [support.integers(*shape, dtype="bfloat16", limit=1) for shape in SAMPLE_SHAPES]
    x, w, bias = map(support.exact, args)
    signs = np.where(x @ w + bias >= 0, 1, -1)
    expected = [abs(x @ w + bias), signs @ w.T, x.T @ signs]
    for path in paths:
        results = jax.export.deserialize(bytearray(Path(path).read_bytes())).call(*args)
        support.assert_same(list(results), [value.astype("bfloat16") for value in expected])
    print("ran", len(paths))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
