"""What the profiler and XLA's analyses show of our calls."""

import jax
import pytest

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
    assert [name.startswith("jc_hopper_bf16_bf16_fused_nn") for name, _ in events].count(True) == 4
    assert [bool(stats.get("cuda_graph_id")) for _, stats in events] == [graphs] * 8, events
    # A replay must follow the buffers to their new places.
    other = narrow(1024, 512, seed=9)
    assert_same(compiled(other, weights)[0], (exact(other) @ exact(weights[0])).astype(x.dtype))


def test_cost_analysis_knows_no_flops_of_ours():
    x = narrow(16, 16)
    assert jax.jit(matmul).lower(x, x).compile().cost_analysis().get("flops", 0) <= 0
