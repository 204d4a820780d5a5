"""The emulator must fail a faulty kernel, or its passes would mean nothing."""

import shutil

import jax
import pytest

from jax_cutlass._src.kernels.families.simt import SimtPlan
from jax_cutlass._src.kernels.warp_specialized import HopperTile, WarpSpecializedPlan
from jax_cutlass._src.runtime.backend import BACKENDS
from tests import emulator
from tests.emulator.build import INCLUDE
from tests.probe import probe
from tests.support import hopper, integers, matmul, multistage, narrow, only_plans, with_gpu

pytestmark = pytest.mark.emulator


def mutated(directory, header, right, wrong, arch="sm_90a"):
    path = shutil.copytree(INCLUDE, directory / "include") / "jax_cutlass" / header
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    return emulator.backend(arch, include=directory / "include")


def assert_caught(report, wanted, a, b, **options):
    with only_plans(wanted), pytest.raises(jax.errors.JaxRuntimeError, match=report):
        jax.jit(lambda a, b: matmul(a, b, **options))(a, b).block_until_ready()


@pytest.mark.parametrize(
    ("header", "right", "wrong", "report"),
    [
        ("mainloop/pipelined_mainloop.h", "sync_block();  // The next stage", "//", "race"),
        ("mainloop/pipelined_mainloop.h", "sync_block();  // The first stage", "//", "race"),
        ("mainloop/pipelined_mainloop.h", "sync_block();  // Nothing reads", "//", "race"),
        ("mainloop/pipelined_mainloop.h", "cp_async_wait<kPending>()", "{}", "copy is filling"),
        ("epilogue/simt_epilogue.h", "if (subtile > 0) sync_block();", "", "race"),
        ("epilogue/simt_epilogue.h", "sync_block();  // The subtile is whole", "//", "race"),
        (
            "epilogue/subtile_writer.h",
            "if (!kPredicated || row(s + g) < window.rows)",
            "",
            "global memory out of bounds",
        ),
        (
            "epilogue/subtile_writer.h",
            "if (column >= window.columns) continue;",
            "",
            "second store|bounds",
        ),
        ("tile/tile_iterator.h", " && delta.strided < left_.strided", "", "out of bounds"),
        ("tile/tensor_ref.h", "elements | stride | extent", "elements", "misaligned"),
    ],
)
def test_it_catches_a_removed_barrier_or_predicate(
    tmp_path, monkeypatch, header, right, wrong, report
):
    monkeypatch.setitem(BACKENDS, "cpu", mutated(tmp_path, header, right, wrong))

    def wanted(plan):
        tile = plan.tile if isinstance(plan, SimtPlan) and plan.splits == 1 else None
        return tile and (tile.m, tile.n, tile.slices) == (64, 128, 1)

    assert_caught(report, wanted, integers(61, 70), integers(70, 123))


@pytest.mark.parametrize(
    ("header", "right", "wrong", "report"),
    [
        ("mainloop/pipelined_mainloop.h", "piece == kPieces - 1", "piece == 0", "copy is filling"),
        ("mainloop/vector_tile_loader.h", ": line < left_.strided)", ": true)", "out of bounds"),
        (
            "epilogue/register_epilogue.h",
            "{\n      sync_warp();  // Every lane has written",
            "{  //",
            "race",
        ),
        ("epilogue/register_epilogue.h", "sync_warp();  // Every lane has read", "{}  //", "race"),
        ("epilogue/warp_tile.h", "row < window.rows - window.row &&", "", "out of bounds"),
    ],
)
def test_it_catches_a_fault_in_the_multistage_kernel(
    tmp_path, monkeypatch, header, right, wrong, report
):
    monkeypatch.setitem(BACKENDS, "cpu", mutated(tmp_path, header, right, wrong, "sm_86"))
    a, b, full = narrow(60, 64 * 5), narrow(64 * 5, 72), narrow(60, 72)
    assert_caught(report, multistage(), a, b, epilogue=lambda acc: acc + full)


@pytest.mark.parametrize(
    ("header", "right", "wrong", "report"),
    [
        ("mainloop/warpgroup_mainloop.h", "ring.wait_until_empty();\n      const", "const", "race"),
        (
            "mainloop/warpgroup_mainloop.h",
            "wait_for_stage(ring);\n      wgmma_fence",
            "wgmma_fence",
            "race|deadlock",
        ),
        ("mainloop/warpgroup_mainloop.h", "wgmma_wait<1>();", "", "still in use"),
        ("mainloop/stage_ring.h", "warps * kCluster", "warps", "race|deadlock"),
        ("kernel/hopper_gemm.h", "mbarrier_wait(order", "void(0), (order", "race|deadlock"),
        ("epilogue/warp_epilogue.h", "sync_warp();  // Every lane", "//", "race"),
        ("epilogue/warp_epilogue.h", "sync_warp();  // The subtile", "//", "race"),
        ("epilogue/register_epilogue.h", "tma_store_wait<kPending>();", "", "still reading"),
        ("epilogue/register_epilogue.h", "sync_warp();  // The older tiles", "//", "race"),
        ("epilogue/register_epilogue.h", "sync_warp();  // Every lane's part", "//", "race"),
        ("epilogue/register_epilogue.h", "sync_warp();  // The tiles are whole", "//", "race"),
        ("kernel/hopper_gemm.h", "Epilogue::finish();", "", "exits before"),
    ],
)
def test_it_catches_a_removed_wait_on_hopper(tmp_path, monkeypatch, header, right, wrong, report):
    monkeypatch.setitem(BACKENDS, "cpu", with_gpu(mutated(tmp_path, header, right, wrong), sms=2))
    a, b, full = narrow(2, 24, 64 * 9), narrow(2, 64 * 9, 136), narrow(24, 136)
    tile = HopperTile(128, 192, ping_pong=True, cluster=2)
    options = {"epilogue": lambda acc: acc + full} if "register" in header else {}
    if "warp_epilogue" in header:
        options["preferred_element_type"] = "float32"
    assert_caught(report, hopper(tile), a, b, **options)


@pytest.mark.parametrize(
    ("header", "right", "wrong", "report"),
    [
        ("epilogue/register_epilogue.h", "kSubtilesN;\n    sync_warp();", "kSubtilesN;", "race"),
        (
            "epilogue/warp_tile.h",
            "is_whole && row < window.rows - window.row",
            "is_whole",
            "bounds",
        ),
        ("epilogue/warp_tile.h", " && !in_first_sector", "", "second store"),
    ],
)
def test_it_catches_a_fault_in_storing_sectors(tmp_path, monkeypatch, header, right, wrong, report):
    monkeypatch.setitem(BACKENDS, "cpu", mutated(tmp_path, header, right, wrong))
    monkeypatch.setattr(WarpSpecializedPlan, "stores_sectors", True)
    wide = hopper(HopperTile(64, 256, ping_pong=True))
    assert_caught(report, wide, narrow(21, 8), narrow(8, 259))


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("if (thread < 5) sync_block();", "deadlock"),
        ("load_shared<1>(shared_memory() - 1);", "shared memory out of bounds"),
        ("load_shared<4>(shared_memory() + 2);", "misaligned access to shared"),
        ("store_global<1>(const_cast<float*>(params.in), {});", "store to an operand"),
    ],
)
def test_it_names_a_fault(body, report):
    with pytest.raises(jax.errors.JaxRuntimeError, match=report):
        probe(body, (1,))


def test_memory_that_nobody_wrote_is_nan():
    result = probe("if (thread == 0) put(0, load_shared<1>(shared_memory())[0]);", (2,))
    assert (result != result).all()


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (1, 0), (2, 1), (32, 31), (33, 0)])
def test_it_counts_bank_conflicts(instruments, stride, conflicts):
    instruments.count_banks = 1
    probe(f"load_shared<1>(shared_memory() + thread * {stride});", (1,))
    assert emulator.take_bank_use("<stdin>") == (1, conflicts)
