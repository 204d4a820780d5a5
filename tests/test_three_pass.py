"""Products at the precision TF32_TF32_F32_X3, and JAX's other dot algorithms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc
from jax_cutlass._src.kernels.families import three_pass
from jax_cutlass._src.runtime.backend import BACKENDS
from tests import emulator
from tests.support import assert_same, exact, hopper, integers, matmul, normal, run_stored

X3 = lax.DotAlgorithmPreset.TF32_TF32_F32_X3
product = functools.partial(matmul, precision=X3)


def wide(*shape, seed=0):
    """Whole numbers of 14 bits, which tf32 does not hold."""
    return integers(*shape, seed=seed, limit=2**14)


def run(a, b, layout="nn", swap_ab=False, tile=None, split=False, **options):
    def wanted(plan):
        return hopper(tile, split)(plan) and plan.swap_ab == swap_ab

    return run_stored(wanted, a, b, layout, precision=X3, **options)


def errors(result, a, b):
    return abs(exact(result) - exact(a) @ exact(b)) / (abs(exact(a)) @ abs(exact(b)))


@pytest.fixture(params=["narrow", "wide"])
def either_tile(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(three_pass, "_LONG_SIDE", 1)


def check_both_low_parts(m, n, k, batch=(), **options):
    """Sums stay under 2^24, so they are exact."""
    for a, b in [(wide(*batch, m, k), integers(k, n)), (integers(m, k), wide(*batch, k, n))]:
        assert_same(run(a, b, **options), np.float32(exact(a) @ exact(b)))


@pytest.mark.usefixtures("two_sms")
@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.hopper
def test_low_parts_count_in_every_layout(layout, swap_ab):
    check_both_low_parts(131, 135, 233, layout=layout, swap_ab=swap_ab)


@pytest.mark.usefixtures("two_sms")
@pytest.mark.parametrize("tile", three_pass.WIDE_TILES, ids=lambda t: str(t.cluster))
@pytest.mark.hopper
def test_wide_tiles(monkeypatch, tile):
    monkeypatch.setattr(three_pass, "_LONG_SIDE", 1)
    check_both_low_parts(260, 136, 164, tile=tile)


@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.hopper
def test_batches_share_an_operand_and_split_k(swap_ab):
    check_both_low_parts(20, 24, 250, batch=(2, 3), swap_ab=swap_ab, split=True)


@pytest.mark.hopper
def test_a_pair_with_an_epilogue():
    a, gate, up, bias = integers(40, 70), wide(70, 50), wide(70, 50, seed=1), integers(50)
    expected = exact(a) @ exact(gate) - exact(a) @ exact(up) + exact(bias)
    assert_same(product(a, (gate, up), epilogue=lambda g, u: g - u + bias), np.float32(expected))


@pytest.mark.emulator
@pytest.mark.hopper
def test_operands_may_start_anywhere(instruments):
    instruments.misalignment = 4
    check_both_low_parts(20, 24, 70)


@pytest.mark.usefixtures("either_tile")
@pytest.mark.parametrize("spread", [0, 30])
def test_the_error_is_that_of_float32(spread):
    rng = np.random.default_rng(0)
    a, b = (
        normal(*s) * 2.0 ** rng.integers(-spread, spread + 1, s) for s in [(40, 200), (200, 50)]
    )
    assert errors(product(a, b), a, b).max() < 2**-20


@pytest.mark.usefixtures("either_tile")
@pytest.mark.parametrize("swap_ab", [False, True])
@pytest.mark.hopper
def test_infinities_and_the_largest_values_are_kept(swap_ab):
    largest = np.finfo(np.float32).max
    special = np.float32([np.inf, -np.inf, np.nan, 0, 1, -1 + 2**-20, 1 + 2**-20, largest])
    a, b = np.zeros((2, 8, 40), np.float32)
    a[:, 3], b[:, 3] = special, special
    with np.errstate(all="ignore"):
        expected = np.outer(special, special)
    # Products near the largest value may round either way, or overflow in a small term.
    settled = np.ones((8, 8), bool)
    settled[7, 5:], settled[5:, 7] = False, False
    result = np.asarray(run(a, b.T, swap_ab=swap_ab))
    np.testing.assert_allclose(result[settled], expected[settled], rtol=2**-21)


@pytest.mark.parametrize("size", [16, 64])
def test_infinity_times_ones(size):
    assert jnp.isposinf(product(jnp.full((size, size), jnp.inf), jnp.ones((size, size)))).all()


@pytest.mark.hopper
def test_a_rows_bits_depend_on_neither_the_others_nor_the_layout():
    a, b = normal(150, 100), normal(100, 40, seed=1)
    whole = run(a, b, batch_invariant=True)
    assert_same(run(a[:3], b, "tt", swap_ab=True, batch_invariant=True), whole[:3])


@pytest.mark.hopper
def test_gradients_keep_the_precision():
    a, b = jax.ShapeDtypeStruct((64, 96), "float32"), jax.ShapeDtypeStruct((96, 80), "float32")
    with jax.default_matmul_precision("TF32_TF32_F32_X3"):
        step = jax.value_and_grad(lambda a, b: jc.matmul(a, b, implementation="cuda").sum(), (0, 1))
        lines = str(jc.explain(step, a, b)).splitlines()
    assert ["three_pass" in line and "into two parts" in line for line in lines] == [True] * 3


@pytest.mark.emulator
def test_other_cards_compute_in_float32_if_they_must(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", emulator.backend("sm_80"))
    a = jax.ShapeDtypeStruct((512, 512), "float32")
    assert "jc_simt_f32" in str(jc.explain(product, a, a))
    assert "XLA" in str(jc.explain(functools.partial(jc.matmul, precision=X3), a, a))


@pytest.mark.parametrize("preset", lax.DotAlgorithmPreset)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_every_other_algorithm_reaches_xla_unchanged(preset, dtype):
    a = jax.ShapeDtypeStruct((512, 512), dtype)
    ours = {"DEFAULT", *["F32_F32_F32"] * ("float" in dtype), *[X3.name] * (dtype == "float32")}
    jaxpr = str(jax.make_jaxpr(functools.partial(jc.matmul, precision=preset))(a, a))
    assert ("jax_cutlass_gemm" in jaxpr) == (preset.name in ours)
    assert preset.name in ours or f"precision={preset.name}" in jaxpr


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["normal", "positive", "mixed"])
@pytest.mark.parametrize(
    "sizes", [(64, 64, 65536), (256, 256, 65536), (512, 512, 512), (2048,) * 3]
)
@pytest.mark.hopper
def test_large_products_err_no_more_than_xlas(sizes, kind):
    (m, n, k), rng = sizes, np.random.default_rng(0)

    def operand(*shape):
        values = rng.standard_normal(shape, np.float32)
        powers = np.exp2(rng.integers(-20, 21, shape), dtype=np.float32)
        return {"normal": values, "positive": abs(values), "mixed": values * powers}[kind]

    a, b = operand(m, k), operand(k, n)
    ours, theirs = (errors(f(a, b, precision=X3), a, b) for f in (matmul, jnp.matmul))
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= 1.25 * theirs.max()  # One element decides this, so chance has a part.
