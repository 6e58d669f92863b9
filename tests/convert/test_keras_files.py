"""From HDF5 files, against the outputs of the Keras 2 that wrote them. `write_keras2.py` made both."""

import json
import pathlib
import shutil

import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_keras
from tests.support.helpers import assert_close, assert_equal

h5py = pytest.importorskip("h5py")

HARD = {"activation": "tanh", "recurrent_activation": "hard_sigmoid"}
SOFT = {"activation": "tanh", "recurrent_activation": "sigmoid"}
SETTINGS = {
    "lstm": HARD,
    ("lstm", "upper"): HARD,
    "before": HARD | {"go_backwards": True},
    "both": SOFT | {"merge_mode": "ave"},
    "simple": {"activation": rnnkit.Activation("leaky_relu", float(np.float32(0.1)))},
    "cells": SOFT,
    "inner/gru": SOFT | {"activation": "relu"},
}


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(pathlib.Path(__file__).with_name("keras2.zip"), tmp_path)
    return tmp_path


def assert_matches(folder, name, rnn, params):
    with np.load(folder / "outputs.npz") as outputs:
        ys = rnn.apply(params, outputs["xs"])[1]
        assert_close(ys[:, ::-1] if rnn.reverse else ys, outputs[name if isinstance(name, str) else name[-1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS, ids=str)
def test_a_whole_model_and_its_weights_alone_match(folder, name):
    rnn, params = from_keras(folder / "model.h5", name)
    assert_matches(folder, name, rnn, params)
    same = from_keras(str(folder / "weights.h5"), name, **SETTINGS[name])
    assert same[0] == rnn
    assert_equal(same[1], params)


@pytest.mark.parametrize("name", ["cudnn_lstm", "cudnn_gru"])
def test_cudnn_layers_match_and_need_no_settings(folder, name):
    assert_matches(folder, name, *from_keras(folder / "cudnn.h5", name))


def test_a_convolutional_layer_matches_and_needs_its_padding(folder):
    rnn, params = from_keras(folder / "model.h5", "conv")
    with np.load(folder / "outputs.npz") as outputs:
        assert_close(rnn.apply(params, outputs["xs"][..., None])[1], outputs["conv"])
    settings = HARD | {"activation": "relu"}
    assert from_keras(folder / "weights.h5", "conv", padding="same", **settings)[0] == rnn
    with pytest.raises(ValueError, match="not record the padding"):
        from_keras(folder / "weights.h5", "conv", **settings)
    with h5py.File(folder / "model.h5", "r+") as file:
        file["model_weights"].attrs["backend"] = "theano"
    with pytest.raises(ValueError, match="backend='theano'"):
        from_keras(folder / "model.h5", "conv")


def test_a_file_of_an_early_keras_2_is_read(folder):
    """It has names as bytes, in several attributes, no cell in its weights' names, and no `reset_after`."""
    expected = from_keras(folder / "model.h5", "before")
    with h5py.File(folder / "model.h5") as source, h5py.File(folder / "early.h5", "w") as file:
        layer = {"class_name": "GRU", "config": {"name": "gru_1", "go_backwards": True, **HARD}}
        file.attrs["model_config"] = np.bytes_(json.dumps({"class_name": "Sequential", "config": [layer]}))
        root = file.create_group("model_weights")
        root.attrs.update(layer_names=[np.bytes_("gru_1")], keras_version=np.bytes_("2.0.8"))
        for index, name in enumerate(source["model_weights/before"].attrs["weight_names"]):
            short = name.replace("before/gru_cell", "gru_1")
            root[f"gru_1/{short}"] = source["model_weights/before"][name][()]
            root["gru_1"].attrs[f"weight_names{index}"] = [np.bytes_(short)]
    rnn, params = from_keras(folder / "early.h5")
    assert rnn == expected[0]
    assert_equal(params, expected[1])


@pytest.mark.parametrize(
    ("file", "name", "settings", "message"),
    [
        ("weights.h5", "lstm", {}, "not record the activation or recurrent_activation of 'lstm'.*2.15"),
        ("weights.h5", "lstm", {"activation": "tanh"}, "not record the recurrent_activation"),
        ("weights.h5", "simple", {"activation": "softmax"}, "activation='softmax'"),
        ("weights.h5", "both", SOFT | {"merge_mode": "mul"}, "merge_mode='mul'"),
        ("weights.h5", "before", SOFT | {"reset_after": True}, r"bias of 'before' must have 2 axes"),
        (
            "weights.h5",
            "lstm",
            {"gate_activation": "sigmoid"},
            "'recurrent_activation'.*got 'gate_activation'",
        ),
        ("model.h5", None, {}, "Found 'lstm', .*'inner/gru'"),
        ("model.h5", "frames", {}, r"but is \['frames'\]"),
        ("outputs.npz", None, {}, "cannot read .*outputs.npz as an HDF5 file"),
    ],
)
def test_what_is_missing_or_wrong_is_named(folder, file, name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_keras(folder / file, name, **settings)


def test_layers_with_other_maths_are_refused(folder):
    with h5py.File(folder / "model.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"SimpleRNN"', '"MyRNN"')
        group = file["model_weights/lstm"]
        group["lstm/peepholes:0"] = np.ones(2, np.float32)
        group.attrs["weight_names"] = [*group.attrs["weight_names"], "lstm/peepholes:0"]
    with pytest.raises(ValueError, match="holds a MyRNN"):
        from_keras(folder / "model.h5", "simple")
    with pytest.raises(ValueError, match=r"no stock layer has the weights .*peepholes"):
        from_keras(folder / "model.h5", "lstm")
