"""What the profiler and XLA's analyses show of our calls."""

import jax
import numpy as np
import pytest

from tests.ragged import expected, ragged_dot
from tests.support import assert_same, exact, matmul, narrow


def kernel_events(compiled, args, directory):
    jax.block_until_ready(compiled(*args))
    with jax.profiler.trace(directory):
        jax.block_until_ready(compiled(*args))
    (path,) = directory.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = (
        line for plane in planes if plane.name.startswith("/device:GPU") for line in plane.lines
    )
    events = (event for line in lines if line.name.startswith("Stream") for event in line.events)
    return [(event.name, dict(event.stats)) for event in events if event.name.startswith("jc_")]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_kernels_run_in_a_cuda_graph_under_readable_names(tmp_path, graphs):
    def layers(x, weights):
        return [matmul(x, w, epilogue=abs if i % 2 else None) for i, w in enumerate(weights)]

    x, weights = narrow(1024, 512), [narrow(512, 1024, seed=seed) for seed in range(8)]
    options = {} if graphs else {"xla_gpu_enable_command_buffer": ""}
    compiled = jax.jit(layers, compiler_options=options).lower(x, weights).compile()
    events = kernel_events(compiled, (x, weights), tmp_path)
    assert ["_bf16_bf16_fused_nn" in name for name, _ in events].count(True) == 4
    assert [bool(stats.get("cuda_graph_id")) for _, stats in events] == [graphs] * 8, events
    # A replay must follow the buffers to their new places.
    other = narrow(1024, 512, seed=9)
    assert_same(compiled(other, weights)[0], (exact(other) @ exact(weights[0])).astype(x.dtype))


@pytest.mark.gpu
def test_a_ragged_product_follows_new_routing_in_one_graph(tmp_path):
    def layers(x, weights, sizes):
        return [ragged_dot(x, w, sizes) for w in weights]

    x, weights = narrow(256, 64), [narrow(4, 64, 64, seed=seed) for seed in range(6)]
    compiled = jax.jit(layers).lower(x, weights, np.zeros(4, np.int32)).compile()
    for sizes in np.array([[256, 0, 0, 0], [1, 100, 0, 99]], np.int32):
        assert_same(compiled(x, weights, sizes)[5], expected(x, weights[5], x, sizes)[0])
    events = kernel_events(compiled, (x, weights, sizes), tmp_path)
    assert [bool(stats.get("cuda_graph_id")) for _, stats in events] == [True] * 12


def test_cost_analysis_knows_no_flops_of_ours():
    x = narrow(16, 16)
    assert jax.jit(matmul).lower(x, x).compile().cost_analysis().get("flops", 0) <= 0
