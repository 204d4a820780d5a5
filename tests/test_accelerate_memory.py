"""`accelerate` does not raise a program's peak memory, even where a fusion would save time."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.program.rewrite import Rewriter
from tests.accelerated import forced, like, rows
from tests.support import ON_GPU, assert_same, integers, only_plans, tensor_cores

pytestmark = pytest.mark.tensor_cores

ROWS = 65536


def perceptron(layers, x, activation=jax.nn.relu):
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def step(activation=jax.nn.relu):
    def loss(layers, x):
        return jnp.mean(perceptron(layers, x, activation).astype("float32") ** 2)

    return jax.value_and_grad(loss)


def arguments(*widths, count=ROWS, make=like):
    return [(make(*x), make(x[1])) for x in itertools.pairwise(widths)], make(count, widths[0])


def withheld(fn, *args):
    """Returns the products that stay with XLA for the sake of memory."""
    return [row.product for row in rows(fn, *args) if "memory" in (row.reason or "")]


def kernels(fn, *args):
    return [row for row in rows(fn, *args) if not row.reason]


def test_a_loss_is_not_fused_where_xla_could_then_not_overwrite_the_widest_array():
    """A kernel's partial sums put its result in a tuple, and the gradient needs a second array."""
    (product,) = withheld(jc.accelerate(step()), *arguments(768, 64, 768))
    assert product == f"bf16[{ROWS},64] x bf16[64,768] -> bf16[{ROWS},768]"


def test_the_same_loss_is_fused_where_the_peak_lies_elsewhere():
    args = arguments(64, 4096, 64, 768)
    assert not withheld(jc.accelerate(step()), *args)
    assert "reduce_sum" in rows(jc.accelerate(step()), *args)[2].fused


def language_model(wrap):
    def loss(layers, table, x, labels):
        for up, down in layers:
            x = wrap(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down)(x, up, down)
        logits = (x @ table.T).astype("float32")
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, len(table))).sum(-1).mean()

    layers = [(like(768, 3072), like(3072, 768))] * 2
    args = layers, like(32768, 768), like(4096, 768), like(4096, dtype="int32")
    return jc.accelerate(jax.value_and_grad(loss, (0, 1))), *args


def test_a_one_hot_cross_entropy_takes_the_memory_that_other_kernels_save():
    found = language_model(lambda layer: layer)
    assert not withheld(*found)
    assert any("reduce_max" in row.fused and "relaxed_exp" in row.fused for row in rows(*found))


def test_a_cross_entropy_that_would_raise_the_peak_is_withheld_alone():
    """The layers save nothing at the peak, and XLA overwrites the logits with their gradient."""
    found = language_model(jax.checkpoint)
    assert withheld(*found) == ["bf16[4096,768] x bf16[768,32768] -> bf16[4096,32768]"]
    assert sum("tanh" in " ".join(row.fused) for row in kernels(*found)) >= 4


def test_an_operand_that_xla_computes_as_it_reads_is_not_stored_for_a_kernel():
    """XLA keeps only `z`, whereas a kernel would also need `sin(z)` until the backward pass."""
    found = withheld(jc.accelerate(step(jnp.sin)), *arguments(64, 512, 4096, count=32768))
    assert found == ["bf16[32768,512] x bf16[512,4096] -> bf16[32768,4096]"]


def iterate(steps):
    def fn(x, w):
        x = jnp.sort(x)
        for _ in range(steps):
            x = x + w @ x
        return x

    return fn


@pytest.mark.parametrize(("steps", "count"), [(4, 0), (5, 1)])
def test_an_iterate_alternates_between_the_result_and_one_temporary(steps, count):
    """XLA puts the first iterate in the result's place, so the last must be an even one."""
    args = like(1024, 32768), like(1024, 1024)
    assert len(withheld(jc.accelerate(iterate(steps)), *args)) == count
    assert len(kernels(jc.accelerate(iterate(steps)), *args)) == steps - count


@pytest.mark.parametrize(("spare", "count"), [(1, 1), (16 * ROWS, 0)])
def test_a_loop_may_use_memory_that_the_program_needs_at_another_time(spare, count):
    def program(layers, x, other):
        def update(layers, _):
            loss, gradients = step()(layers, x)
            return jax.tree.map(jnp.subtract, layers, gradients), loss

        return jnp.sort(other).sum(), lax.scan(update, layers, length=3)

    args = *arguments(768, 64, 768), like(spare, 768)
    assert len(withheld(jc.accelerate(program), *args)) == count


def test_required_kernels_are_never_withheld():
    assert not any(row.reason for row in rows(forced(step()), *arguments(768, 64, 768)))


def test_a_deeper_program_is_not_rewritten_more_often(monkeypatch):
    counts, attempt = [], Rewriter._attempt

    def counted(*args):
        counts[-1] += 1
        return attempt(*args)

    monkeypatch.setattr(Rewriter, "_attempt", counted)
    for steps in (5, 21):
        counts.append(0)
        assert withheld(jc.accelerate(iterate(steps)), like(1024, 32768), like(1024, 1024))
    assert counts[0] == counts[1]


@pytest.mark.hopper
def test_a_relus_derivative_keeps_its_fusions():
    """Its kernel has partial sums for the bias, and makes up for them by working in place."""
    found = kernels(jc.accelerate(step()), *arguments(*[64] * 5, count=2 * ROWS))
    assert sum({"select", "reduce_sum"} <= set(row.fused) for row in found) == 3


@pytest.mark.parametrize("is_mapped", [False, True], ids=["whole", "shard_map"])
def test_a_relus_derivative_overwrites_its_mask_after_the_weight_gradient(monkeypatch, is_mapped):
    def gradients(layers, x, cotangent):
        return jax.vjp(lambda layers: perceptron(layers, x), layers)[1](cotangent)

    def small(*shape):
        return integers(*shape, dtype="bfloat16", seed=sum(shape), limit=1)

    def gain(fusion, *_, **__):
        return 1 + len(fusion.reductions) if fusion.gemm.epilogue else -1

    if is_mapped:
        mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
        specs = jax.P(), jax.P("rows"), jax.P("rows")
        gradients = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=jax.P())
    monkeypatch.setattr("jax_cutlass._src.program.choice.gain", gain)
    monkeypatch.setattr("jax_cutlass._src.program.budget._NEGLIGIBLE_BYTES", 0)
    args = *arguments(8, 64, 8, count=128, make=small), small(128, 8)
    with only_plans(tensor_cores()):
        lowered = jax.jit(jc.accelerate(gradients)).lower(*args)
        reasons = {row.reason for row in rows(jc.accelerate(gradients), *args)}
    assert reasons == {None, "the cost model sees no gain"}
    compiled = lowered.compile()
    assert lowered.as_text().count("#stablehlo.output_operand_alias<") == 1
    if ON_GPU:  # XLA's CPU back end drops the barrier before it decides on copies.
        assert not re.search(r"\[(128|64),64\]\S* copy\(", compiled.as_text())
    assert_same(compiled(*args), jax.jit(gradients)(*args))
