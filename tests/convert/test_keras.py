"""From Keras, against Keras itself."""

import functools
import os
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit.cells.activations import as_function
from rnnkit.convert import from_keras
from rnnkit.convert.keras import ACTIVATIONS
from tests.support.convert_helpers import BATCH, IN, REAL, STEPS, WIDTH, XS, dtypes, real_steps, run
from tests.support.helpers import assert_close, normal, parts, random_like, random_parts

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


@pytest.mark.parametrize(
    ("kind", "activation", "recurrent_activation"),
    [
        ("lstm", "relu", "hard_sigmoid"),
        ("gru", "softsign", "hard_sigmoid"),
        ("gru_before", "gelu", "sigmoid"),
    ],
)
def test_other_activations_match(kind, activation, recurrent_activation):
    options = {"activation": activation, "recurrent_activation": recurrent_activation}
    assert_matches(built(KINDS[kind](WIDTH, **options, **EVERYTHING)))


def test_each_activation_is_the_function_that_keras_means():
    xs = np.linspace(-7, 7, 30, dtype=np.float32).reshape(-1, 2)
    as_layers = layers.LeakyReLU(0.1), layers.ELU(0.5), layers.ReLU(), layers.ReLU(negative_slope=0.3)
    of_ops = [getattr(keras.ops, name) for name in ACTIVATIONS if hasattr(keras.ops, name) and name != "gelu"]
    functions = (keras.ops.gelu, "squareplus", lambda x: 2 * keras.ops.tanh(x)) * (backend == "jax")
    for activation in (*ACTIVATIONS, None, *as_layers, *of_ops, *functions):
        cell = layers.SimpleRNNCell(2, activation=activation, recurrent_initializer="zeros")
        ours = from_keras(built(cell, (1, 2)))[0].cell.activation
        assert_close(as_function(ours)(xs), to_numpy(cell.activation(keras.ops.convert_to_tensor(xs))))


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((2,), {"data_format": "channels_first", "use_bias": False}),
        (
            (3, 2),
            {
                "activation": "relu",
                "recurrent_activation": "hard_sigmoid",
                "dropout": 0.25,
                "recurrent_dropout": 0.5,
            },
        ),
        ((1, 2, 3), {"go_backwards": True}),
    ],
    ids=str,
)
def test_convolutional_layers_match(window, options):
    xs = normal(0, 2, 3, *(4, 3, 2)[: len(window)], IN)
    axis = 2 if "data_format" in options else -1
    layer = getattr(layers, f"ConvLSTM{len(window)}D")(2, window, padding="same", **EVERYTHING, **options)
    ys, h, c = to_numpy(built(layer, np.moveaxis(xs, -1, axis).shape)(np.moveaxis(xs, -1, axis)))
    rnn, params = from_keras(layer)
    carry, ours = rnn.apply(params, xs, deterministic=True)
    theirs = [np.moveaxis(part, axis, -1) for part in (h[None], c[None], ys[:, ::-1] if rnn.reverse else ys)]
    assert_close([carry.h, carry.c, ours], theirs)


@pytest.mark.parametrize("options", [{"padding": "valid"}, {"strides": 2}, {"dilation_rate": 2}], ids=str)
def test_other_convolutions_are_refused(options):
    layer = layers.ConvLSTM1D(2, 3, **{"padding": "same", "recurrent_initializer": "zeros"} | options)
    with pytest.raises(ValueError, match=f"it has {next(iter(options))}="):
        from_keras(built(layer, (1, 2, 8, IN)))


def test_on_another_back_end_a_function_is_refused(monkeypatch):
    layer = built(layers.GRU(2, activation="squareplus"))
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match=r"activation=squareplus.*on the JAX back end"):
        from_keras(layer)


@pytest.mark.parametrize("merge_mode", ["sum", "ave"])
def test_merges_match(merge_mode):
    assert_matches(built(layers.Bidirectional(layers.LSTM(WIDTH, **EVERYTHING), merge_mode=merge_mode)))


def test_an_uneven_stack_of_layers_matches():
    parts = [layers.LSTM(WIDTH, return_sequences=True), layers.GRU(2, dropout=0.5, return_sequences=True)]
    stack = [layers.Bidirectional(part, merge_mode="sum") for part in parts]
    model = built(keras.Sequential(stack))
    rnn, params = from_keras(stack)
    assert (rnn.dropout_rate, rnn.dropout_mode) == (0.5, "sequence")
    assert_close(rnn.apply(params, XS, deterministic=True)[1], to_numpy(model(XS)))


def test_uneven_stacked_cells_match():
    cells = [layers.LSTMCell(WIDTH), layers.GRUCell(2, dropout=0.25), layers.SimpleRNNCell(3, dropout=0.5)]
    layer = built(layers.RNN(cells, return_sequences=True))
    rnn, params = from_keras(layer)
    assert rnn.dropout_rate == (0.25, 0.5)
    assert_close(rnn.apply(params, XS, deterministic=True)[1], to_numpy(layer(XS)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"go_backwards": True, "return_sequences": True}, "go_backwards=True"), ({}, "return_sequences=False")],
)
def test_layers_that_make_no_stack_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        from_keras([built(layers.GRU(IN, **options))] * 2)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_hard_sigmoid_in_a_file_of_keras_3_is_that_of_keras_3(tmp_path):
    layer = layers.Bidirectional(
        layers.LSTM(WIDTH, recurrent_activation="hard_sigmoid", return_sequences=True)
    )
    model = keras.Sequential([keras.Input((None, IN)), built(layer)])
    model.save(tmp_path / "model.h5")
    assert_close(run(*from_keras(tmp_path / "model.h5"), lengths=None)[1], to_numpy(model(XS)))
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=r"not in the format of Keras 2.*with Keras 3"):
        from_keras(tmp_path / "model.weights.h5")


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
        (lambda: layers.LSTM(2, activation=layers.PReLU()), "activation=<PReLU"),
        (lambda: layers.GRU(2, recurrent_activation=np.tanh), "recurrent_activation=tanh"),
        (lambda: layers.SimpleRNN(2, activation="glu"), "activation=glu"),
        (lambda: layers.Bidirectional(layers.GRU(2), merge_mode="mul"), "merge_mode='mul'"),
        (lambda: layers.Bidirectional(layers.GRU(2), merge_mode=None), "merge_mode=None"),
        (lambda: bidirectional({}, layers.GRU(3, go_backwards=True)), "features=2.*features=3"),
        (lambda: bidirectional({}, layers.LSTM(2, go_backwards=True)), "GRUCell.*LSTMCell"),
        (lambda: bidirectional({}, layers.GRU(2, go_backwards=True, dropout=0.5)), "same dropout"),
        (lambda: bidirectional({"go_backwards": True}, layers.GRU(2)), r"forward_layer\.go_backwards"),
        (lambda: layers.Bidirectional(layers.RNN([layers.GRUCell(2), layers.GRUCell(2)])), "stacked cells"),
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
