"""Stored trees, carries, checkpoints and pickles open, and give the outputs and masks that they gave."""

import pickle

import flax.serialization
import jax
import numpy as np
import pytest

import rnnkit
from tests.stored import write
from tests.stored.write import FOLDER, LAYERS, SMALL, XS
from tests.support.helpers import assert_close, assert_equal

OUTPUTS = flax.serialization.msgpack_restore((FOLDER / "outputs.msgpack").read_bytes())


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def restore(name, like):
    import orbax.checkpoint as ocp

    arguments = ocp.checkpoint_utils.construct_restore_args(like)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        return checkpointer.restore(FOLDER / name, item=like, restore_args=arguments)


@pytest.mark.parametrize("name", LAYERS)
def test_a_sequence_resumes_under_every_kind_of_dropout(name):
    for rnn in (LAYERS[name], unpickle("layers")[name]):
        assert_close(write.resume(rnn, **unpickle("trees")[name]), OUTPUTS[name])


def test_a_pickled_layer_equals_a_new_one():
    old_default = {"bias_init": jax.nn.initializers.zeros}  # It was LayerNorm's too.
    lstm = rnnkit.RNN(LAYERS["lstm"].cell, **write.RATES, **old_default)
    assert set(unpickle("layers").values()) == {lstm, LAYERS["gru"], LAYERS["elman"]}


def test_every_format_restores_into_todays_trees():
    def blank(rnn):
        tree = jax.eval_shape(
            lambda: {"params": rnn.init(write.key("a"), 3), "carry": rnn.initialize_carry(2)}
        )
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)

    like, expected = {name: blank(rnn) for name, rnn in LAYERS.items()}, unpickle("trees")
    assert_equal(flax.serialization.from_bytes(like, (FOLDER / "trees.msgpack").read_bytes()), expected)
    assert_equal(restore("orbax", like), expected)


def test_a_linen_module_keeps_its_initial_weights_and_its_masks():
    pickled, variables = unpickle("linen")
    for module in (pickled, rnnkit.linen.GRU(4, **SMALL)):
        assert_close(module.init(write.key("params"), XS), variables)
        assert_close(write.call_linen(module, variables), OUTPUTS["linen"])


def test_an_nnx_module_resumes_its_stream():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module, pickled = rnnkit.nnx.GRU(3, 4, rngs=nnx.Rngs(1), **SMALL), unpickle("nnx")
    nnx.update(module, restore("orbax_nnx", nnx.state(module)))
    assert_close([write.call_nnx(module), write.call_nnx(pickled)], [OUTPUTS["nnx"]] * 2)
    pickled.input_dropout_rate = 0.0
    assert_equal(pickled(XS), module(XS, deterministic=True))


def test_standalone_dropout_keeps_its_masks():
    ys = rnnkit.rng.dropout(write.key("dropout"), XS, 0.5, example_ids=[7, 2**32 - 1], start=3)
    assert_equal(ys, OUTPUTS["rng.dropout"])
