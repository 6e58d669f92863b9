"""From Keras, against Keras itself."""

import functools
import os
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_keras
from tests.support.convert_helpers import BATCH, IN, REAL, STEPS, WIDTH, XS, dtypes, real_steps, run
from tests.support.helpers import assert_close, parts, random_like, random_parts

# On import, Keras writes its settings to its home, and loads TensorFlow unless told otherwise.
with tempfile.TemporaryDirectory() as home:
    backend = os.environ.get("KERAS_BACKEND", "jax")
    with mock.patch.dict(os.environ, KERAS_HOME=home, KERAS_BACKEND=backend):
        keras = pytest.importorskip("keras")
layers = keras.layers
# Keras says this of its own recurrent layers, which do use the mask but pass none on.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*was passed an input with a mask attached"),
]

KINDS = {
    "lstm": layers.LSTM,
    "gru": layers.GRU,
    "gru_before": functools.partial(layers.GRU, reset_after=False),
    "tanh": layers.SimpleRNN,
    "relu": functools.partial(layers.SimpleRNN, activation="relu"),
}
EVERYTHING = {"return_sequences": True, "return_state": True}


@pytest.fixture(autouse=True)
def _keras_broadcasts_its_biases():
    with jax.numpy_rank_promotion("allow"):
        yield


def built(layer, shape=XS.shape):
    layer.build(shape)
    layer.set_weights(random_like(layer.get_weights(), scale=0.4))
    return layer


def to_numpy(tree):
    return jax.tree.map(keras.ops.convert_to_numpy, tree)


def assert_matches(layer, mask=REAL):
    rnn, params = from_keras(layer)
    state = random_parts(rnn, BATCH)
    # Keras lists h and c of one direction or cell, then those of the next.
    starts = [[state[name][index] for name in "hc" if name in state] for index in range(len(state["h"]))]
    starts = jax.tree.map(
        keras.ops.convert_to_tensor, starts if rnn.num_layers > 1 else jax.tree.leaves(starts)
    )
    ys, *finals = to_numpy(layer(XS, initial_state=starts, mask=keras.ops.convert_to_tensor(mask)))
    finals = jax.tree.leaves(finals)
    theirs = {name: np.stack(finals[index :: len(state)]) for index, name in enumerate("hc"[: len(state)])}
    carry = rnn.initialize_carry(BATCH, **state)
    carry, ours = rnn.apply(params, XS, mask=mask, initial_carry=carry, deterministic=True)
    in_order = ys[:, ::-1] if rnn.reverse else ys
    assert_close((parts(carry), ours), (theirs, np.where(mask[..., None], in_order, 0)))
    return rnn


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, "plain") for kind in KINDS),
        *((kind, "backwards_unbiased") for kind in ("lstm", "gru", "gru_before", "relu")),
        *((kind, "bidirectional") for kind in ("lstm", "gru", "gru_before", "tanh")),
    ],
)
def test_layers_match(kind, form):
    options = {"go_backwards": True, "use_bias": False} if form == "backwards_unbiased" else {}
    layer = KINDS[kind](WIDTH, **EVERYTHING, **options)
    rnn = assert_matches(built(layers.Bidirectional(layer) if form == "bidirectional" else layer))
    assert (rnn.reverse, rnn.use_bias) == (bool(options), not options)


@pytest.mark.parametrize("zero_output_for_mask", [False, True])
def test_masks_with_holes_and_left_padding_match(zero_output_for_mask):
    mask = np.random.default_rng(0).random((BATCH, STEPS)) < 0.6
    layer = layers.LSTM(WIDTH, go_backwards=True, zero_output_for_mask=zero_output_for_mask, **EVERYTHING)
    assert_matches(built(layer), mask)


def test_a_backward_layer_of_its_own_matches():
    backward = layers.GRU(WIDTH, go_backwards=True, **EVERYTHING)
    forward = layers.GRU(WIDTH, use_bias=False, **EVERYTHING)
    assert_matches(built(layers.Bidirectional(forward, backward_layer=backward)))


def test_stacked_cells_match():
    cells = [layers.LSTMCell(WIDTH) for _ in range(3)]
    assert assert_matches(built(layers.RNN(cells, **EVERYTHING))) == rnnkit.LSTM(WIDTH, num_layers=3)


def test_a_cell_alone_matches():
    cell = built(layers.GRUCell(WIDTH), (BATCH, IN))
    rnn, params = from_keras(cell)
    state = random_parts(rnn, BATCH)
    _, ours = rnn.step(params, rnn.initialize_carry(BATCH, **state), XS[:, 0])
    assert_close(ours, to_numpy(cell(XS[:, 0], [keras.ops.convert_to_tensor(state["h"][0])])[0]))


def test_a_layer_of_a_saved_model_matches(tmp_path):
    recurrent = layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True), name="encoder")
    model = keras.Sequential([keras.Input((None, IN)), layers.Masking(), built(recurrent)])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(run(*from_keras(model.get_layer("encoder")))[1], to_numpy(model(real_steps(XS))))
    with pytest.raises(ValueError, match=r"get_layer.*'encoder'"):
        from_keras(model)
    with pytest.raises(ValueError, match=f"inner models: '{model.name}'"):
        from_keras(keras.Sequential([model]))


def test_dropout_settings_are_kept():
    layer = built(layers.Bidirectional(layers.GRU(WIDTH, dropout=0.25, recurrent_dropout=0.5, **EVERYTHING)))
    options = {"input_dropout_rate": 0.25, "dropout_mode": "sequence"}
    assert assert_matches(layer) == rnnkit.GRU(
        WIDTH, bidirectional=True, recurrent_dropout_rate=0.5, **options
    )
    stack = built(layers.RNN([layers.GRUCell(WIDTH, dropout=rate) for rate in (0.25, 0.5, 0.5)]))
    assert from_keras(stack)[0] == rnnkit.GRU(WIDTH, num_layers=3, dropout_rate=0.5, **options)


@pytest.mark.parametrize(
    ("policy", "dtype", "param_dtype"),
    [
        ("mixed_float16", "float16", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_dtype_policies_are_kept(policy, dtype, param_dtype):
    layer = built(layers.GRU(WIDTH, dtype=policy, recurrent_initializer="zeros", return_sequences=True))
    rnn, params = from_keras(layer)
    assert (rnn, dtypes(params)) == (rnnkit.GRU(WIDTH, dtype=dtype, param_dtype=param_dtype), {param_dtype})
    # Keras rounds its gates and state to half precision too.
    assert_close(run(rnn, params, lengths=None)[1], to_numpy(layer(XS)), tolerance=0.05)


def test_a_stateful_layers_state_is_left_to_the_caller():
    layer = built(layers.LSTM(WIDTH, stateful=True, return_sequences=True))
    layer.reset_state()
    rnn, params = from_keras(layer)
    layer(XS)
    with pytest.warns(UserWarning, match="stateful.*initial_carry"):
        from_keras(layer)
    h, c = (state.numpy()[None] for state in layer.states)
    assert_close(run(rnn, params, {"h": h, "c": c}, lengths=None)[1], to_numpy(layer(XS)))


class Doubled(layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states)


class Wrapped(layers.GRU):
    def __call__(self, sequences, **options):
        return super().__call__(2 * sequences, **options)


def bidirectional(forward, backward):
    return layers.Bidirectional(layers.GRU(2, **forward), backward_layer=backward)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LSTM(2, activation="relu"), "activation=relu"),
        (lambda: layers.GRU(2, recurrent_activation="hard_sigmoid"), "recurrent_activation=hard_sigmoid"),
        (lambda: layers.GRU(2, activation=jax.numpy.tanh), r"=tanh.*only keras\.activations\.tanh"),
        (lambda: layers.SimpleRNN(2, activation=None), "activation=linear"),
        (lambda: layers.Bidirectional(layers.GRU(2), merge_mode="sum"), "merge_mode='sum'"),
        (lambda: layers.Bidirectional(layers.GRU(2), merge_mode=None), "merge_mode=None"),
        (lambda: bidirectional({}, layers.GRU(3, go_backwards=True)), "features=2.*features=3"),
        (lambda: bidirectional({}, layers.LSTM(2, go_backwards=True)), "GRUCell.*LSTMCell"),
        (lambda: bidirectional({}, layers.GRU(2, go_backwards=True, dropout=0.5)), "same dropout"),
        (lambda: bidirectional({"go_backwards": True}, layers.GRU(2)), r"forward_layer\.go_backwards"),
        (lambda: layers.Bidirectional(layers.RNN([layers.GRUCell(2), layers.GRUCell(2)])), "stacked cells"),
        (lambda: layers.RNN([layers.GRUCell(2), layers.GRUCell(3)]), "features=2.*cell 1.*features=3"),
        (lambda: layers.RNN(Doubled(2)), r"Doubled.*LSTMCell\.call"),
        (lambda: Wrapped(2), r"Wrapped.*GRU\.__call__"),
        (lambda: layers.Dense(2), "cannot convert a Dense"),
    ],
)
def test_other_maths_is_refused(make, message):
    layer = built(make())
    with pytest.raises(ValueError, match=message):
        from_keras(layer)


def test_a_layer_must_be_built():
    with pytest.raises(ValueError, match="not built"):
        from_keras(layers.LSTM(2))
