"""Orbax restores a quantised array's saved values, or refuses."""

import itertools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc
from tests.quantized import E4M3, E5M2, quantized
from tests.support import assert_same, exact

ocp = pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

# It was written before checkpoints recorded their arrays' forms.
SAMPLE = Path(__file__).parent / "samples" / "quantized_orbax_v1"
SAMPLE_FORMS = {
    "nibbles": ((2, 70, 5), {"codes": "uint4", "block": (32, 2), "dtype": "float16"}),
    "bytes": ((130, 3), {"codes": E4M3, "block": (-1, 1), "scales": "float32"}),
}


def abstract(tree):
    sharding = jnp.zeros(()).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def save(path, tree, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree, **options)


def restore(path, target, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target, **options)


def through_standard(path, tree):
    save(path, tree)
    return lambda target: restore(path, target)


def through_pytree(path, tree):
    ocp.PyTreeCheckpointer().save(path, tree)
    return lambda target: ocp.PyTreeCheckpointer().restore(path, target)


def through_manager(path, tree):
    with ocp.CheckpointManager(path) as manager:
        manager.save(0, args=ocp.args.StandardSave(tree))

    def read(target):
        with ocp.CheckpointManager(path) as manager:
            return manager.restore(0, args=ocp.args.StandardRestore(target))

    return read


def through_partial_restore(path, tree):
    ocp.PyTreeCheckpointer().save(path, tree | {"step": 3})

    def read(target):
        arguments = ocp.checkpoint_utils.construct_restore_args(target)
        wanted = ocp.args.PyTreeRestore(target, arguments, partial_restore=True)
        return ocp.PyTreeCheckpointer().restore(path, wanted)

    return read


def weights(rows=192, **form):
    return quantized(rows, 8, **form)[0]


def sample(**changes):
    """Returns the sample's arrays with their values, with changes to their forms."""
    return {
        name: quantized(*shape, **form | changes.get(name, {}))
        for name, (shape, form) in SAMPLE_FORMS.items()
    }


def restored_sample(path=SAMPLE, **changes):
    return restore(path, abstract({name: pair[0] for name, pair in sample(**changes).items()}))


@pytest.mark.parametrize(
    "through", [through_standard, through_pytree, through_manager, through_partial_restore]
)
@pytest.mark.parametrize("place", [jax.device_put, jax.device_get])
def test_each_checkpointer_restores_only_into_the_saved_form(tmp_path, through, place):
    def tree(**form):
        return {"layers": [{"w": weights(**form), "bias": jnp.ones(8)}]}

    saved = place(tree(codes="uint4"))
    read = through(tmp_path / "saved", saved)
    for kind in (lambda x: x, lambda x: jax.eval_shape(lambda: x)):
        assert_same(read(kind(tree(codes="uint4", seed=1))), saved)
        with pytest.raises(ValueError, match=r"'layers\.0\.w' was saved with zero_points"):
            read(kind(tree(codes="int4")))
        with pytest.raises(ValueError, match=r"blocks of \(128, 1\), but the target .*\(96, 1\)"):
            read(kind(tree(codes="uint4", block=(96, 1))))


def test_every_pair_of_forms_gives_the_saved_values_or_an_error(tmp_path):
    forms = [{"codes": codes} for codes in ("int4", "uint4", "int8", "uint8", E4M3, E5M2)]
    forms += [{"block": (96, 1)}, {"block": (64, 1)}, {"rows": 190}, {"dtype": "float32"}]
    arrays = [weights(**form, seed=seed) for seed, form in enumerate(forms)]
    for index, array in enumerate(arrays):
        save(tmp_path / str(index), array)
    opened = set()
    for (i, saved), (j, target) in itertools.product(enumerate(arrays), repeat=2):
        try:
            restored = restore(tmp_path / str(i), target, strict=False)
        except ValueError:
            continue
        assert_same(restored, saved)
        opened.add((i, j))
    # A target's zero points become None if none were saved.
    assert opened == {(0, 1), (2, 3), *((i, i) for i in range(len(arrays)))}


def test_an_activation_order_is_not_dropped(tmp_path):
    tensors = np.ones((2, 8), np.int32), np.ones((2, 8), np.float16), np.zeros((2, 1), np.int32)
    save(tmp_path / "saved", jc.QuantizedArray.from_gptq(*tensors, np.arange(16) % 2))
    with pytest.raises(ValueError, match="saved with order, which the target lacks"):
        restore(tmp_path / "saved", jc.QuantizedArray.from_gptq(*tensors))


def test_leaves_are_not_cast(tmp_path):
    codes, scales = np.ones((4, 8), np.int8), np.full((1, 8), 1e-9, np.float32)
    saved = jc.QuantizedArray.from_scaled(codes, scales)
    narrow = jax.tree.map(lambda _: ocp.SaveArgs(dtype=jnp.float16), saved)
    save(tmp_path / "saved", saved, save_args=narrow)
    target = jc.QuantizedArray.from_scaled(codes, scales.astype(np.float16))
    assert_same(restore(tmp_path / "saved", target), saved)


def test_forms_that_mean_the_same_are_not_refused(tmp_path):
    x = jnp.arange(128 * 16.0).reshape(128, 16)
    mesh = jax.make_mesh((len(jax.devices()[:2]),), ("model",), devices=jax.devices()[:2])
    spec = P(None, "model")
    by_shard = jax.shard_map(lambda x: jc.quantize(x, "int8", (128, 1)), mesh=mesh, out_specs=spec)
    whole = jc.quantize(x, "int8", (128, 1))
    for name, saved in [
        ("shards", by_shard(jax.device_put(x, NamedSharding(mesh, spec)))),
        ("columns", jc.quantize(x, "int8", (-1, 1))),
    ]:
        save(tmp_path / name, saved)
        assert_same(restore(tmp_path / name, abstract(whole)), whole)


def test_an_overwritten_checkpoint_is_read_afresh(tmp_path):
    for codes in ("uint4", "int4"):
        save(tmp_path / "saved", weights(codes=codes), force=True)
        assert_same(restore(tmp_path / "saved", weights(codes=codes, seed=1)), weights(codes=codes))


def test_a_newer_record_is_refused(tmp_path):
    save(tmp_path / "saved", weights())
    (record,) = (tmp_path / "saved").glob("jax_cutlass_*")
    record.write_text("[3]")
    with pytest.raises(ValueError, match=r"format version 3.*upgrade jax_cutlass"):
        restore(tmp_path / "saved", weights())


def test_the_stored_sample_still_opens():
    restored = restored_sample()
    for name, (array, values) in sample().items():
        assert_same(restored[name], array)
        np.testing.assert_array_equal(exact(restored[name].dequantize()), values)


def test_the_stored_sample_is_refused_in_other_forms():
    with pytest.raises(ValueError, match="'nibbles' was saved with zero_points"):
        restored_sample(nibbles={"codes": "int4"})
    with pytest.raises(TypeError, match="codes must be int8, not float8_e4m3fn"):
        restored_sample(bytes={"codes": "int8"})["bytes"].dequantize()


def test_restoring_writes_nothing(tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "saved")
    files = set(path.rglob("*"))
    restored_sample(path)
    assert set(path.rglob("*")) == files


def test_an_orbax_that_cannot_be_checked_saves_but_does_not_restore(tmp_path, monkeypatch):
    monkeypatch.setattr(ocp, "__version__", "0.11.33")
    tree = {"w": jc.quantize(jnp.ones((64, 8)), "int4", (32, 1))}
    save(tmp_path / "saved", tree)
    with pytest.raises(ValueError, match=r"upgrade orbax-checkpoint to 0\.11\.34"):
        restore(tmp_path / "saved", abstract(tree))


def test_a_handler_of_the_users_own_records_the_form(tmp_path):
    def checkpointer():
        handlers = ocp.type_handlers
        registry = handlers.create_type_handler_registry((jax.Array, handlers.ArrayHandler()))
        return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))

    saved, other = ({"w": jc.quantize(jnp.ones((192, 8)), "int4", (x, 1))} for x in (128, 96))
    checkpointer().save(tmp_path / "saved", saved)
    with pytest.raises(ValueError, match="but the target is"):
        checkpointer().restore(tmp_path / "saved", other)
