"""Describes a layer of Keras 3, on any of its back ends."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnkit.cells.activations import Function
from rnnkit.convert import reading
from rnnkit.convert.keras import (
    ACTIVATION_OPTIONS,
    ACTIVATIONS,
    DEFAULTS,
    KerasCell,
    KerasLayer,
    label,
    layer_activation,
)
from rnnkit.core import callers

if TYPE_CHECKING:
    from keras import Layer

_MATHS = "__call__", "call", "inner_loop", "get_initial_state", "_call_fused_lstm", "_call_fused_gru"
_CELL_MATHS = "_compute_carry_and_output", "_compute_carry_and_output_fused"
"""The methods through which a subclass of a layer or cell could compute something else."""


def describe(layer: "Layer") -> KerasLayer:
    # Until Keras is loaded, none of its layers exists. Keras 2 has no `keras.Layer`.
    keras = sys.modules.get("keras")
    if not keras or not hasattr(keras, "Layer") or not isinstance(layer, keras.Layer):
        raise TypeError(
            f"layer must be a Keras 3 layer or an HDF5 file's path, got a {type(layer).__module__}."
            f"{type(layer).__name__}. For a layer of Keras 2 or tf_keras, pass the file that "
            "model.save('model.h5') writes. After set_weights, Keras 3 would run another hard_sigmoid."
        )
    if isinstance(layer, keras.Model):
        holders = keras.layers.RNN | keras.layers.Bidirectional | keras.Model
        names = [part.name for part in layer.layers if isinstance(part, holders)]
        raise ValueError(
            f"{layer.name!r} is a whole model: pass model.get_layer(name) for one of its recurrent layers, "
            f"or a list of them. Found these recurrent layers and inner models: {reading.listing(names)}."
        )
    wrappers = [layer]
    if isinstance(layer, keras.layers.Bidirectional):
        reading.stock_class(layer, [keras.layers.Bidirectional], _MATHS)
        wrappers = [layer.forward_layer, layer.backward_layer]
    backwards = [bool(getattr(wrapper, "go_backwards", False)) for wrapper in wrappers]
    directions = [
        [_cell(keras, cell, label(part.name, depth, back)) for depth, cell in enumerate(_cells(keras, part))]
        for part, back in zip(wrappers, backwards, strict=True)
    ]
    states = keras.tree.flatten([part.states for part in wrappers if getattr(part, "stateful", False)])
    if any(np.any(state.numpy()) for state in states):
        callers.warn(
            f"{layer.name!r} is stateful, and the state that it holds now is not converted. To go on from "
            "there, build initial_carry from layer.states, and pass each call's carry to the next."
        )
    merge_mode, return_sequences = (
        getattr(layer, "merge_mode", None),
        getattr(layer, "return_sequences", True),
    )
    return KerasLayer(layer.name, directions, backwards[0], merge_mode, return_sequences)


def _cells(keras: ModuleType, layer: "Layer") -> list["Layer"]:
    """Returns the cells of one direction, from the bottom up."""
    layers = keras.layers
    wrappers = layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN
    cells = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell
    convolutional = layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D
    classes = [*convolutional, *wrappers, layers.StackedRNNCells, *cells]
    base = reading.stock_class(layer, classes, _MATHS + _CELL_MATHS)
    if base in cells:
        return [layer]
    if base in convolutional:  # These make their own cell, whose class is not public.
        return [layer.cell]
    parts = [layer.cell] if base in wrappers else layer.cells
    return [cell for part in parts for cell in _cells(keras, part)]


def _cell(keras: ModuleType, cell: "Layer", label: str) -> KerasCell:
    if not cell.built:
        raise ValueError(f"{label} is not built, so it has no weights. Call it, or load its weights, first.")
    variables = [cell.kernel, cell.recurrent_kernel, *([cell.bias] if cell.use_bias else [])]
    weights = [keras.ops.convert_to_numpy(variable.value) for variable in variables]
    settings = {option: getattr(cell, option, default) for option, default in DEFAULTS.items()}
    for option in ACTIVATION_OPTIONS:
        if hasattr(cell, option):
            settings[option] = _activation(keras, getattr(cell, option), label, option, weights[1].shape[-2])
    return KerasCell(label, settings, weights)


def _activation(keras: ModuleType, function: Any, label: str, option: str, features: int) -> str | Function:
    for name, ours in ACTIVATIONS.items():
        # Only keras.ops.gelu differs from its namesake: it approximates.
        if function is getattr(keras.activations, name, None) or (
            name != "gelu" and function is getattr(keras.ops, name, None)
        ):
            return ours
    if type(function) is keras.layers.Activation:
        return _activation(keras, function.activation, label, option, features)
    kind = type(function)
    is_stock_layer = kind is getattr(keras.layers, kind.__name__, None)
    if is_stock_layer and (activation := layer_activation(kind.__name__, function.get_config())):
        return activation
    if isinstance(function, keras.Layer) or keras.backend.backend() != "jax":
        supported = (
            f"these of keras.activations: {', '.join(ACTIVATIONS)}; and on the JAX back end any function"
        )
        raise reading.unsupported(label, option, function, supported)
    reading.check_traceable(label, option, function, features)
    return function
