"""Writes keras2.zip with a real Keras 2: `pip install tensorflow-cpu==2.15.1`, then run this.

`outputs.npz` holds the input, and Keras's own output of each recurrent layer.
"""

import pathlib
import shutil
import tempfile

import keras
import numpy as np
import tensorflow as tf

XS = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)


def model(layers, *parts):
    """Applies each layer to the input, or each of a list to the one before it."""
    inputs, outputs = layers.Input(XS.shape[1:]), {}
    for part in parts:
        xs = inputs
        for layer in part if isinstance(part, list) else [part]:
            xs = outputs[layer.name] = layer(xs)
    return inputs, outputs


def write(folder):
    layers, every, rng = keras.layers, {"return_sequences": True}, np.random.default_rng(1)

    def randomized(*parts):
        built = keras.Model(*model(layers, *parts))
        built.set_weights([rng.normal(0, 0.6, weight.shape) for weight in built.get_weights()])
        return built

    hard = {"recurrent_activation": "hard_sigmoid", **every}
    inner = [layers.GRU(2, activation="relu", name="gru", **every), layers.Dense(2)]
    frames = layers.ConvLSTM1D(2, 2, padding="same", activation="relu", name="conv", **every)
    whole = randomized(
        [layers.LSTM(2, name="lstm", **hard), layers.LSTM(3, name="upper", **hard)],
        layers.GRU(2, reset_after=False, go_backwards=True, name="before", **hard),
        layers.Bidirectional(layers.GRU(2, **every), merge_mode="ave", name="both"),
        layers.SimpleRNN(2, activation=layers.LeakyReLU(0.1), use_bias=False, name="simple", **every),
        layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)], name="cells", **every),
        keras.Sequential(inner, name="inner"),
        [layers.Reshape((4, 3, 1), name="frames"), frames],
    )
    whole.save(folder / "model.h5")
    whole.save_weights(folder / "weights.h5")
    outputs = {"xs": XS, **whole(XS), "inner/gru": inner[0](XS)}

    # These layers run only on a GPU. Keras loads their file into plain layers, which give the outputs.
    cudnn = tf.compat.v1.keras.layers
    saved = randomized(
        cudnn.CuDNNLSTM(2, name="cudnn_lstm"), layers.Bidirectional(cudnn.CuDNNGRU(2), name="cudnn_gru")
    )
    saved.save_weights(folder / "cudnn.h5")
    plain = randomized(
        layers.LSTM(2, name="cudnn_lstm", **every),
        layers.Bidirectional(layers.GRU(2, **every), name="cudnn_gru"),
    )
    plain.load_weights(folder / "cudnn.h5", by_name=True)
    np.savez(folder / "outputs.npz", **outputs, **plain(XS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(pathlib.Path(folder))
        shutil.make_archive(pathlib.Path(__file__).with_name("keras2"), "zip", folder)
