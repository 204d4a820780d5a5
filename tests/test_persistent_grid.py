"""The launcher fits a persistent kernel's grid to a device with fewer SMs than were planned for."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc
from jax_cutlass._src.kernels.warp_specialized import HopperTile
from jax_cutlass._src.runtime.backend import BACKENDS
from tests.emulator.mock_driver import MockDriver, launcher_on
from tests.probe import mock_record, probe_record, run_record
from tests.support import (
    ON_GPU,
    assert_product,
    assert_same,
    exact,
    gpu,
    hopper,
    matmul,
    narrow,
    normal,
    only_plans,
    tile_name,
)

TILES = [
    HopperTile(128, 64, False, 1),
    HopperTile(64, 64, True, 1),
    HopperTile(128, 256, False, 2),
]
# The launcher remembers a device's SMs, so each count needs a device that no other test uses.
UNUSED_DEVICES = itertools.count(210)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("planned", "cluster", "sms", "launched"),
    [
        (132, 1, 114, 114),
        (132, 2, 114, 114),
        (132, 2, 15, 14),
        (132, 2, 1, 2),
        (114, 1, 132, 114),
        (132, 0, 114, 132),
    ],
)
def test_each_device_gets_the_whole_clusters_that_fit_it(planned, cluster, sms, launched):
    record = mock_record("kernel", grid=(planned, 1, 1), persistent_cluster=cluster)
    driver = MockDriver(sms=[132, sms])
    with launcher_on(driver) as launcher:
        for device in 1, 2:
            launcher.load(record, device)
            launcher.run(record, device)
    assert [launch.blocks for launch in driver.launches] == [planned, launched]


@pytest.mark.parametrize("cluster", [1, 5])
def test_a_kernel_is_told_how_many_clusters_were_launched(cluster):
    """The last block of the fitted grid reports the count."""
    record = probe_record(
        f"if (thread == 0 && block_index_x() + 1 == params.clusters * {cluster})"
        "  put(0, params.clusters);",
        [4, 4],
        members="unsigned clusters;",
        grid=(400, 1, 1),
        persistent_cluster=cluster,
    )
    sms = jax.devices()[0].core_count if ON_GPU else 132
    assert run_record(record, jnp.ones(1), (1,)) == sms // cluster


def on_three_sms(instruments, product, *args):
    """The result of one compiled program, which must be the same on 132 SMs and on three."""
    run = jax.jit(product)
    expected = np.asarray(run(*args))
    instruments.device, instruments.sms = next(UNUSED_DEVICES), 3
    planned = instruments.blocks
    assert_same(run(*args), expected)
    return expected, planned


@pytest.mark.emulator
@pytest.mark.parametrize("tile", TILES, ids=tile_name)
@pytest.mark.hopper
def test_fewer_sms_give_the_same_bits(instruments, tile):
    a, b = normal(520, 72, dtype="bfloat16"), normal(72, 264, dtype="bfloat16")
    with only_plans(hopper(tile)):
        result, planned = on_three_sms(instruments, lambda a, b: matmul(a, b), a, b)
    assert planned > 3
    assert instruments.blocks == 3 - 3 % tile.cluster
    np.testing.assert_allclose(exact(result), exact(a) @ exact(b), rtol=2**-7, atol=1e-4)


@pytest.mark.emulator
@pytest.mark.hopper
def test_fewer_sms_cover_every_split_of_k(instruments):
    a, b = narrow(8, 8192), narrow(8192, 16)
    with only_plans(lambda plan: hopper(split=True)(plan) and plan.clusters > 3):
        result, _ = on_three_sms(instruments, lambda a, b: matmul(a, b), a, b)
    assert_product(result, a, b)


@pytest.mark.emulator
@pytest.mark.hopper
def test_fewer_sms_cover_every_group(instruments):
    x, w, sizes = narrow(200, 64), narrow(5, 64, 64), np.array([30, 0, 70, 60, 40], np.int32)
    with only_plans(hopper()):
        result, planned = on_three_sms(
            instruments, lambda x, w: jc.ragged_dot(x, w, sizes, implementation="cuda"), x, w
        )
    assert instruments.blocks <= 3 < planned
    expected = np.einsum("mk,mkn->mn", exact(x), exact(w).repeat(sizes, axis=0))
    assert_same(result, expected.astype(result.dtype))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES, ids=tile_name)
def test_a_plan_for_more_sms_gives_the_same_bits(monkeypatch, tile):
    a, b = normal(4096, 136, dtype="bfloat16"), normal(136, 4096, dtype="bfloat16")
    larger = dataclasses.replace(gpu(), sms=gpu().sms + 18)
    with only_plans(hopper(tile)):
        expected = jax.jit(lambda a, b: matmul(a, b))(a, b)
        backend = dataclasses.replace(BACKENDS["cuda"], gpu=lambda: larger)
        monkeypatch.setitem(BACKENDS, "cuda", backend)
        assert_same(jax.jit(lambda a, b: matmul(a, b))(a, b), expected)
    np.testing.assert_allclose(exact(expected), exact(a) @ exact(b), rtol=2**-7, atol=1e-3)
