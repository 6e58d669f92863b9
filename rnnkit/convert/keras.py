"""`from_keras`, which reads a layer of Keras 3 on any of its back ends."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, reading
from rnnkit.convert.reading import Converted, Direction, floats, unsupported
from rnnkit.core import callers

if TYPE_CHECKING:
    from keras import Layer

_ORDERS: gates.Orders = {**gates.OUR_ORDERS, GRUCell: "zrn"}
_MATHS = "__call__", "call", "inner_loop", "get_initial_state", "_call_fused_lstm", "_call_fused_gru"
_CELL_MATHS = "_compute_carry_and_output", "_compute_carry_and_output_fused"
"""The methods through which a subclass of a layer or cell could compute something else."""


def from_keras(layer: "Layer") -> Converted:
    """Converts a built `LSTM`, `GRU`, `SimpleRNN` or `Bidirectional`, their cells, or an `RNN` of those.

    With `go_backwards=True`, Keras returns its outputs last step first. The result does not: its outputs line
    up with its inputs. It always returns the whole sequence and the final state, with 0 at masked steps.

    Returns:
        The layer and its parameters.
    """
    # Until Keras is loaded, none of its layers exists. Keras 2 has no `keras.Layer`.
    keras = sys.modules.get("keras")
    if not keras or not hasattr(keras, "Layer") or not isinstance(layer, keras.Layer):
        raise TypeError(
            f"layer must be a Keras 3 layer, got a {type(layer).__module__}.{type(layer).__name__}. For a "
            "layer of Keras 2 or tf_keras, build it again in Keras 3, and copy its weights with set_weights."
        )
    if isinstance(layer, keras.Model):
        holders = keras.layers.RNN | keras.layers.Bidirectional | keras.Model
        names = [part.name for part in layer.layers if isinstance(part, holders)]
        raise ValueError(
            f"{layer.name!r} is a whole model: pass model.get_layer(name) for one of its recurrent layers. "
            f"Found these recurrent layers and inner models: {reading.listing(names)}."
        )
    wrappers = _wrappers(keras, layer)
    stacks = [_cells(keras, wrapper) for wrapper in wrappers]
    if len(stacks) == 2 and max(map(len, stacks)) > 1:
        raise ValueError(
            f"cannot convert {layer.name!r}: the directions of stacked cells meet only at the top, and "
            "rnnkit's meet after every layer. Convert its forward_layer and backward_layer one at a time."
        )
    directions = [
        [_read_cell(keras, cell, _label(wrapper, depth)) for depth, cell in enumerate(cells)]
        for wrapper, cells in zip(wrappers, stacks, strict=True)
    ]
    layers = list(zip(*directions, strict=True))
    reverse = len(wrappers) == 1 and bool(getattr(layer, "go_backwards", False))
    converted = reading.assemble(layers, reverse=reverse, **_input_dropout(wrappers, stacks))
    states = keras.tree.flatten([part.states for part in wrappers if getattr(part, "stateful", False)])
    if any(np.any(state.numpy()) for state in states):
        callers.warn(
            f"{layer.name!r} is stateful, and the state that it holds now is not converted. To go on from "
            "there, build initial_carry from layer.states, and pass each call's carry to the next."
        )
    return converted


def _wrappers(keras: ModuleType, layer: "Layer") -> list["Layer"]:
    """Returns the layer that runs each direction."""
    if not isinstance(layer, keras.layers.Bidirectional):
        return [layer]
    reading.stock_class(layer, [keras.layers.Bidirectional], _MATHS)
    if layer.merge_mode != "concat":
        remedy = "only 'concat'. Set layer.merge_mode = 'concat', and merge the outputs' halves yourself."
        raise unsupported(repr(layer.name), "merge_mode", layer.merge_mode, remedy)
    if layer.forward_layer.go_backwards:
        remedy = "the forward direction first. Convert forward_layer and backward_layer one at a time."
        raise unsupported(repr(layer.name), "forward_layer.go_backwards", True, remedy)
    return [layer.forward_layer, layer.backward_layer]


def _cells(keras: ModuleType, layer: "Layer") -> list["Layer"]:
    """Returns the cells of one direction, from the bottom up."""
    layers = keras.layers
    wrappers = layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN
    cells = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell
    base = reading.stock_class(layer, [*wrappers, layers.StackedRNNCells, *cells], _MATHS + _CELL_MATHS)
    if base in cells:
        return [layer]
    parts = [layer.cell] if base in wrappers else layer.cells
    return [cell for part in parts for cell in _cells(keras, part)]


def _label(wrapper: "Layer", depth: int) -> str:
    direction = "the backward " if getattr(wrapper, "go_backwards", False) else ""
    return f"cell {depth} of {direction}{wrapper.name!r}" if depth else f"{direction}{wrapper.name!r}"


def _read_cell(keras: ModuleType, source: "Layer", label: str) -> Direction:
    def activation(option: str, *choices: str) -> Any:
        function = getattr(source, option)
        for name in choices:
            if function in (getattr(keras.activations, name), getattr(keras.ops, name)):
                return name
        # The names are given in full, because another library's function of the same name is refused too.
        supported = " or ".join(f"keras.activations.{name}" for name in choices)
        raise unsupported(label, option, function, f"only {supported} there")

    if not source.built:
        raise ValueError(f"{label} is not built, so it has no weights. Call it, or load its weights, first.")
    cell: Cell
    if isinstance(source, keras.layers.SimpleRNNCell):
        cell = ElmanCell(source.units, activation=activation("activation", "tanh", "relu"))
    else:
        activation("activation", "tanh")
        activation("recurrent_activation", "sigmoid")
        is_gru = isinstance(source, keras.layers.GRUCell)
        cell = (
            GRUCell(source.units, reset_after=bool(source.reset_after)) if is_gru else LSTMCell(source.units)
        )

    def read(name: str, *leading: int | None) -> np.ndarray:
        value = keras.ops.convert_to_numpy(getattr(source, name).value)
        return floats(f"the {name} of {label}", value, *leading, cell.gates * cell.features)

    biases = []
    if source.use_bias:
        biases = list(read("bias", 2)) if isinstance(cell, GRUCell) and cell.reset_after else [read("bias")]
    products = gates.Products(read("kernel", None), read("recurrent_kernel", cell.features), *biases)
    options = {"dtype": source.compute_dtype, "recurrent_dropout_rate": source.recurrent_dropout}
    return Direction(label, cell, gates.merge(cell, products, _ORDERS), options)


def _input_dropout(wrappers: list["Layer"], stacks: list[list["Layer"]]) -> dict[str, Any]:
    """Returns our options for Keras's `dropout`: each cell drops its input, with one mask for all steps."""
    options: dict[str, Any] = {}
    for option, depths in (("input_dropout_rate", [0]), ("dropout_rate", range(1, len(stacks[0])))):
        rates = {
            _label(wrapper, depth): cells[depth].dropout
            for wrapper, cells in zip(wrappers, stacks, strict=True)
            for depth in depths
        }
        reading.check_same("dropout", rates)
        if any(rates.values()):
            options |= {option: max(rates.values()), "dropout_mode": "sequence"}
    return options
