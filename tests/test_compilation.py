"""Real cubins, from NVRTC. None of this needs a GPU."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_cutlass as jc
from benchmarks import experts
from benchmarks.reductions import REDUCTIONS
from benchmarks.shapes import Shape
from benchmarks.tables import TABLES, select
from benchmarks.timing import with_its_types
from benchmarks.varied import mlp, rotary
from jax_cutlass._src.ir.gpu import GPUS, gpu_named
from jax_cutlass._src.ir.sizes import round_up
from jax_cutlass._src.kernels import planner
from jax_cutlass._src.kernels.families import hopper
from jax_cutlass._src.kernels.params import Int64
from jax_cutlass._src.kernels.prebuilt import plain_problem, usual_kernels
from jax_cutlass._src.runtime import nvrtc
from jax_cutlass._src.runtime.backend import BACKENDS, Backend
from jax_cutlass._src.runtime.binary import Binary
from tests.operations import FLOAT_GROUPS, INEXACT_GROUPS, INTEGER_GROUPS
from tests.quantized import rounding
from tests.support import matmul, only_plans, tiled

# Each has a dtype, and says whether A and B are K-major.
HOPPER_KINDS = [
    ("bfloat16", True, False),
    ("float32", True, True),
    ("float16", False, True),
    ("bfloat16", False, False),
    ("bfloat16", True, True),
]


def kernels(gpu, family, dtype, *k_major, tile=None):
    """The kernels of a family that a batch of small products may get."""
    tensor_cores = family in ("hopper", "mma")
    problem = plain_problem((16, 16, 16, 2), k_major, jnp.dtype(dtype), tensor_cores=tensor_cores)
    gpu = dataclasses.replace(gpu, compiles_sizes=False)
    plans = (plan for plan in planner.candidates(problem, gpu)[0] if tile in (None, plan.tile))
    sources = dict.fromkeys(plan.launches[0].source for plan in plans)
    return [source for source in sources if source.name.startswith(f"jc_{family}")]


def assert_runs_at_full_speed(log):
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert "C75" not in log  # Those remarks say that wgmma instructions were made to wait.


@functools.cache
def compiled(source, arch):
    """The cubin and NVRTC's report. Many of these tests need the same kernels."""
    return nvrtc.compile_cubin(source, arch, "--ptxas-options=-v", "--no-cache")


def samples():
    """Each of the H100's tiles, in float32 if it is SIMT. Of the rest, some for each GPU."""
    layouts = list(itertools.product((True, False), repeat=2))
    for number, gpu in enumerate(GPUS.values()):
        kinds = itertools.product([("simt", "bfloat16"), ("tiny", "float16")], layouts)
        narrow = [source for kind, layout in kinds for source in kernels(gpu, *kind, *layout)]
        usual = [x for x in usual_kernels(gpu) if not x.name.startswith(("jc_hopper", "jc_mma"))]
        sources = (usual[::2] if gpu.has_wgmma else usual[number::17]) + narrow[number::27]
        if gpu.has_wgmma:
            for tile, kind in zip(hopper.TILES, itertools.cycle(HOPPER_KINDS), strict=False):
                sources += kernels(gpu, "hopper", *kind, tile=tile)
            sources += [x for x in usual_kernels(gpu) if "swap_ab" in x.name][::2]
            sources += [x for x in usual_kernels(gpu) if x.name.startswith("jc_mma")][::4]
            sources += kernels(gpu, "mma", "float16", False, True)[:1]
        yield from (pytest.param(x, gpu.arch, id=f"{gpu.arch}-{x.name}") for x in sources)


@pytest.mark.parametrize(("source", "arch"), list(samples()))
def test_kernels_spill_no_register(source, arch):
    _, log = compiled(source, arch)
    assert_runs_at_full_speed(log)
    assert "warning" not in log


@pytest.mark.every_case
@pytest.mark.parametrize(
    "shape",
    [
        Shape(23, 29368, 3909, 1, True, True, "float16"),
        Shape(38141, 11, 803, 1, False, False, "bfloat16"),
        Shape(320, 64, 100979, 1, True, True, "float16"),
    ],
    ids=str,
)
def test_a_thin_kernels_registers_cost_no_wave_that_the_planner_missed(shape):
    gpu = GPUS[90]
    plan = min(planner.candidates(shape.problem(), gpu)[0], key=planner.total_cycles)
    launch = plan.launches[0]
    registers = int(re.search(r"Used (\d+) registers", compiled(launch.source, gpu.arch)[1])[1])
    fitting = 2**16 // (round_up(registers, 8) * launch.threads)
    occupancy = gpu.occupancy(launch.threads, fitting, launch.shared_floats)
    assert plan.work.blocks <= plan.work.waves * occupancy


@pytest.mark.parametrize("change", [{"elements": Int64(1)}, {"extra": 1}, {"splits": b"\0\0"}])
def test_parameters_that_differ_from_their_header_do_not_compile(change):
    problem = plain_problem((64, 64, 2**16, 1), (True, False), "float32", tensor_cores=False)
    plan = next(plan for plan in planner.candidates(problem, GPUS[86])[0] if plan.splits > 1)
    launch = plan.launches[-1]
    wrong = dataclasses.replace(launch, params=launch.params | change)
    with pytest.raises(RuntimeError, match=r"static assertion|has no member"):
        compiled(wrong.source, "sm_86")


def compiled_logs(monkeypatch, arch, fn, *args):
    """NVRTC's report on each kernel that `fn` needs."""
    logs = []

    def compile_kernel(source, arch):
        cubin, log = compiled(source, arch)
        logs.append(log)
        return Binary.from_cubin(cubin)

    monkeypatch.setitem(BACKENDS, "cuda", Backend(lambda: gpu_named(arch), compile_kernel))
    jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("cuda",))
    assert logs
    return logs


@pytest.mark.every_case
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scales", ["float8_e8m0fnu", "float16", "float32"])
def test_scales_of_each_size_compile(monkeypatch, scales, transposed):
    """The emulator has its own twins of the instructions that read them."""
    x = jax.ShapeDtypeStruct((16, 256), "bfloat16")
    w = rounding(256, 256, codes="float4_e2m1fn", block=(32, 1), scales=scales)

    def product(x, w):
        return jc.matmul(x, w.T if transposed else w, implementation="cuda")

    assert "warning" not in "".join(compiled_logs(monkeypatch, "sm_90a", product, x, w))


@pytest.mark.every_case
@pytest.mark.parametrize(
    "row",
    [
        row
        for name in ("epilogue", "fused", "ragged", "quantized", "science", "vectors", "invariant")
        for row in TABLES[name]
    ],
    ids=lambda row: row.name,
)
def test_the_benchmarks_kernels_spill_no_register(monkeypatch, row):
    with with_its_types(row):
        operands = jax.eval_shape(row.store, *row.operands)
        logs = compiled_logs(monkeypatch, "sm_90a", row.ours, *operands)
    for log in logs:
        assert_runs_at_full_speed(log)


@pytest.mark.parametrize("k", [64, 768])
@pytest.mark.parametrize(
    "epilogue",
    [None, jax.nn.gelu, lambda x: (x, jnp.tanh(x))],
    ids=["plain", "gelu", "two results"],
)
def test_kernels_that_store_whole_sectors_spill_no_register(monkeypatch, epilogue, k):
    a, b = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(4096, k), (k, 30522)])
    with only_plans(lambda plan: getattr(plan, "stores_sectors", False)):
        logs = compiled_logs(monkeypatch, "sm_90a", lambda *x: matmul(*x, epilogue=epilogue), a, b)
    for log in logs:
        assert_runs_at_full_speed(log)


def test_fp8_with_block_scales_and_an_odd_width_spills_no_register(monkeypatch):
    def product(a, b):
        a, b = (jc.quantize(x, "float8_e4m3fn", (rows, 128)) for x, rows in [(a, 1), (b, 128)])
        return jc.matmul(a, b, preferred_element_type="bfloat16", implementation="cuda")

    a, b = (jax.ShapeDtypeStruct((4096, n), "bfloat16") for n in (4096, 30523))
    for log in compiled_logs(monkeypatch, "sm_90a", product, a, b):
        assert_runs_at_full_speed(log)


@pytest.mark.parametrize("name", [x for x in REDUCTIONS if x != "reduce-loss-large"])
def test_the_reducing_benchmarks_kernels_spill_no_register(monkeypatch, name):
    program, init = REDUCTIONS[name]()
    for log in compiled_logs(monkeypatch, "sm_90a", jc.accelerate(program), *jax.eval_shape(init)):
        assert_runs_at_full_speed(log)


@pytest.mark.parametrize(
    "name", ["experts-fine-step", "experts-wide-step", "experts-decode-1", "serving-experts-16"]
)
def test_the_kernels_of_expert_layers_spill_no_register(monkeypatch, name):
    layer = experts.LAYERS[name]
    sets = jax.eval_shape(lambda: experts.random_sets(layer))
    for log in compiled_logs(monkeypatch, "sm_90a", experts.contenders(layer)[0], sets):
        assert_runs_at_full_speed(log)


MULTISTAGE_ARCHS = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121"]
# Each row has another kind of the multistage kernel.
MULTISTAGE_ROWS = """dense-4096 dense-dw dense-small dense-rows-64 dense-tf32 dense-tf32-dw
fused-gelu fused-swiglu fused-residual ragged-128 ragged-backward ragged-decode ragged-tf32-backward
quantized-int4-16 quantized-int4-128 quantized-int8 quantized-nvfp4-16 quantized-nf4-16
quantized-gptq-16 quantized-transposed-16 quantized-fp8-block-16 invariant-dense-up reduce-argmin
reduce-top-10 experts-mid-step serving-experts-16""".split()  # noqa: SIM905


@pytest.mark.every_case
@pytest.mark.parametrize("arch", MULTISTAGE_ARCHS)
def test_the_multistage_kernel_spills_no_register_on_any_target(request, monkeypatch, arch):
    """With --cases, the targets share the rows between them."""
    stride = len(MULTISTAGE_ARCHS) if request.config.getoption("cases") else 1
    for name in MULTISTAGE_ROWS[MULTISTAGE_ARCHS.index(arch) % stride :: stride]:
        if name in REDUCTIONS:
            program, init = REDUCTIONS[name]()
            fn, args = jc.accelerate(program, implementation="cuda"), jax.eval_shape(init)
        elif layer := experts.LAYERS.get(name):
            fn, args = (
                experts.contenders(layer)[0],
                [jax.eval_shape(functools.partial(experts.random_sets, layer))],
            )
        else:
            (row,) = select([name])
            fn, args = row.ours, jax.eval_shape(row.store, *row.operands)
        logs = compiled_logs(monkeypatch, arch, fn, *args)
        assert any("jc_multistage" in log for log in logs), name
        for log in logs:
            assert_runs_at_full_speed(log)
            assert "warning" not in log


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_86", "bfloat16"), ("sm_120", "bfloat16"), ("sm_80", "float32")]
)
def test_the_gradients_of_a_few_wide_experts_spill_no_register(monkeypatch, arch, dtype):
    def loss(x, gate, up, down):
        weights, ids = jax.lax.top_k(x[:, :8], 2)
        return jnp.square(jc.moe(x, ids, weights, (gate, up), down)).sum()

    shapes = (4096, 4096), (8, 4096, 256), (8, 4096, 256), (8, 256, 4096)
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    for log in compiled_logs(monkeypatch, arch, jax.value_and_grad(loss, range(4)), *arrays):
        assert_runs_at_full_speed(log)


def test_narrow_layers_get_narrow_tiles_that_spill_no_register(monkeypatch):
    step, init = mlp(2**17, 64, 4)
    logs = compiled_logs(monkeypatch, "sm_90a", jc.accelerate(step), *jax.eval_shape(init))
    assert any("_reducing_" in log for log in logs)
    for log in logs:
        assert "x64_" in log
        assert_runs_at_full_speed(log)


def test_an_expert_layer_compiles_for_the_oldest_gpu(monkeypatch):
    layer = experts.LAYERS["experts-mid-step"]
    sets = jax.eval_shape(lambda: experts.random_sets(layer))
    wide = jax.tree.map(lambda x: x.update(dtype=jnp.float32), sets)
    logs = "".join(compiled_logs(monkeypatch, "sm_75", experts.contenders(layer)[0], wide))
    assert "gather" in logs
    assert "warning" not in logs


@pytest.mark.parametrize(("k", "head"), [(768, 64), (4096, 128)])
def test_kernels_with_rope_spill_no_register(monkeypatch, k, head):
    program, init = rotary(8192, k, head)
    for log in compiled_logs(monkeypatch, "sm_90a", jc.accelerate(program), *jax.eval_shape(init)):
        assert_runs_at_full_speed(log)


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8", "uint64"])
def test_kernels_with_every_operation_compile(monkeypatch, arch, dtype):
    groups = FLOAT_GROUPS + INEXACT_GROUPS if "float" in dtype else INTEGER_GROUPS

    def fused(a, y):
        def epilogue(acc):
            x = acc.astype(dtype)
            for operation in itertools.chain(*groups):
                x = operation(x, y).astype(dtype)
            return x

        return matmul(a, a, epilogue=epilogue)

    with jax.enable_x64(), only_plans(tiled(split=True)):
        a, y = jax.ShapeDtypeStruct((99, 99), "float32"), jax.ShapeDtypeStruct((99, 99), dtype)
        assert "warning" not in "".join(compiled_logs(monkeypatch, arch, fused, a, y))


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_75", "complex128"), ("sm_80", "float64"), ("sm_120", "uint16")]
)
def test_other_types_compile_for_other_gpus(monkeypatch, arch, dtype):
    with jax.enable_x64():
        a = jax.ShapeDtypeStruct((2048, 2048), dtype)
        for log in compiled_logs(monkeypatch, arch, matmul, a, a):
            assert_runs_at_full_speed(log)
