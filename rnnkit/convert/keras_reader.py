"""From Keras 3, on any of its back ends."""

import sys
from typing import Any

import numpy as np

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, importing
from rnnkit.convert.importing import Converted, Direction, floats, unsupported
from rnnkit.core import callers

_MATHS = (
    "__call__",
    "call",
    "inner_loop",
    "get_initial_state",
    "_compute_carry_and_output",
    "_compute_carry_and_output_fused",
)
"""The methods through which a subclass of a layer or cell could compute something else."""


def from_keras(layer: Any) -> Converted:
    """Converts a built `LSTM`, `GRU`, `SimpleRNN` or `Bidirectional`, their cells, or an `RNN` of those.

    With `go_backwards=True`, Keras returns its outputs last step first. The result does not: its outputs line
    up with its inputs. It always returns the whole sequence and the final state, with 0 at masked steps.

    Returns:
        The layer and its parameters.
    """
    keras = sys.modules.get("keras")  # Until Keras is loaded, none of its layers exists.
    if not keras or not isinstance(layer, keras.Layer):
        raise TypeError(
            f"layer must be a Keras 3 layer, got a {type(layer).__module__}.{type(layer).__name__}"
        )
    if isinstance(layer, keras.Model):
        recurrent = keras.layers.RNN | keras.layers.Bidirectional
        names = [part.name for part in layer.layers if isinstance(part, recurrent)]
        raise ValueError(
            f"{layer.name!r} is a whole model: pass model.get_layer(name) for one of its recurrent layers. "
            f"Found: {importing.listing(names)}."
        )
    wrappers = _wrappers(keras, layer)
    stacks = [_cells(keras, wrapper) for wrapper in wrappers]
    if len(stacks) == 2 and max(map(len, stacks)) > 1:
        raise ValueError(
            f"cannot convert {layer.name!r}: the directions of stacked cells meet only at the top, and "
            "rnnkit's meet after every layer. Convert its forward_layer and backward_layer one at a time."
        )
    layers = [
        [
            _read_cell(keras, cell, _label(wrapper, depth))
            for wrapper, cell in zip(wrappers, cells, strict=True)
        ]
        for depth, cells in enumerate(zip(*stacks, strict=True))
    ]
    reverse = len(wrappers) == 1 and bool(getattr(layer, "go_backwards", False))
    converted = importing.assemble(layers, reverse=reverse, **_input_dropout(wrappers, stacks))
    states = keras.tree.flatten(
        [wrapper.states for wrapper in wrappers if getattr(wrapper, "stateful", False)]
    )
    if any(np.any(state.numpy()) for state in states):
        callers.warn(
            f"{layer.name!r} is stateful, and the state that it holds now is not converted. To go on from "
            "there, build initial_carry from layer.states, and pass each call's carry to the next."
        )
    return converted


def _wrappers(keras: Any, layer: Any) -> list[Any]:
    """The layer that runs each direction."""
    if not isinstance(layer, keras.layers.Bidirectional):
        return [layer]
    importing.stock_class(layer, [keras.layers.Bidirectional], _MATHS)
    if layer.merge_mode != "concat":
        remedy = (
            "only 'concat'. Set layer.merge_mode = 'concat', and merge the halves of the outputs yourself."
        )
        raise unsupported(repr(layer.name), "merge_mode", layer.merge_mode, remedy)
    if layer.forward_layer.go_backwards:
        remedy = "the forward direction first. Convert forward_layer and backward_layer one at a time."
        raise unsupported(repr(layer.name), "forward_layer.go_backwards", True, remedy)
    return [layer.forward_layer, layer.backward_layer]


def _cells(keras: Any, layer: Any) -> list[Any]:
    """The cells of one direction, from the bottom up."""
    layers = keras.layers
    wrappers = layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN
    cells = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell
    base = importing.stock_class(layer, [*wrappers, layers.StackedRNNCells, *cells], _MATHS)
    if base in cells:
        return [layer]
    return [
        cell for part in ([layer.cell] if base in wrappers else layer.cells) for cell in _cells(keras, part)
    ]


def _label(wrapper: Any, depth: int) -> str:
    direction = "the backward " if getattr(wrapper, "go_backwards", False) else ""
    return f"cell {depth} of {direction}{wrapper.name!r}" if depth else f"{direction}{wrapper.name!r}"


def _read_cell(keras: Any, source: Any, label: str) -> Direction:
    def activation(option: str, *choices: str) -> Any:
        function = getattr(source, option)
        for name in choices:
            if function in (getattr(keras.activations, name), getattr(keras.ops, name)):
                return name
        # In full, because another library's function of the same name is refused too.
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
        is_lstm = isinstance(source, keras.layers.LSTMCell)
        cell = (
            LSTMCell(source.units) if is_lstm else GRUCell(source.units, reset_after=bool(source.reset_after))
        )

    def read(name: str, *leading: int | None) -> np.ndarray:
        value = keras.ops.convert_to_numpy(getattr(source, name).value)
        return floats(f"the {name} of {label}", value, *leading, cell.gates * cell.features)

    biases = []
    if source.use_bias:
        biases = list(read("bias", 2)) if isinstance(cell, GRUCell) and cell.reset_after else [read("bias")]
    products = gates.Products(read("kernel", None), read("recurrent_kernel", cell.features), *biases)
    options = {"dtype": source.compute_dtype, "recurrent_dropout_rate": source.recurrent_dropout}
    return Direction(label, cell, gates.merge(cell, products, gates.KERAS_ORDERS), options)


def _input_dropout(wrappers: list[Any], stacks: list[list[Any]]) -> dict[str, Any]:
    """Each Keras cell drops its own input, with one mask for all steps."""
    options: dict[str, Any] = {}
    for option, depths in (("input_dropout_rate", [0]), ("dropout_rate", range(1, len(stacks[0])))):
        rates = {
            _label(wrapper, depth): cells[depth].dropout
            for wrapper, cells in zip(wrappers, stacks, strict=True)
            for depth in depths
        }
        importing.check_same("dropout", rates)
        if any(rates.values()):
            options |= {option: max(rates.values()), "dropout_mode": "sequence"}
    return options
