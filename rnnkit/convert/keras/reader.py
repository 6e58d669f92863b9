"""`from_keras`, which converts the layers that `layers` and `files` describe."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rnnkit.cells import Cell, ConvLSTMCell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, reading
from rnnkit.convert.keras import ACTIVATION_OPTIONS, KerasCell, KerasLayer, layers
from rnnkit.convert.reading import Converted, Direction, floats, unsupported

if TYPE_CHECKING:
    from keras import Layer

_ORDERS: gates.Orders = {**gates.OUR_ORDERS, GRUCell: "zrn"}
_MERGES = {"concat": "concat", "sum": "sum", "ave": "mean"}


def from_keras(
    layer: "Layer | Sequence[Layer] | str | os.PathLike[str]",
    name: str | Sequence[str] | None = None,
    **settings: Any,
) -> Converted:
    """Converts a built `LSTM`, `GRU`, `SimpleRNN`, ConvLSTM or `Bidirectional`, a cell, or an `RNN` of cells.

    With `go_backwards=True`, Keras returns its outputs last step first. The result does not: its outputs line
    up with its inputs. It always returns the whole sequence and the final state, with 0 at masked steps.

    Args:
        layer: A layer of Keras 3; a list of them, for a stack from the bottom up; or the path of an HDF5 file
            of Keras 2, with a whole model or with weights alone. A file needs h5py, but no Keras.
        name: Which layer of a file, or a list for a stack. By default its only recurrent layer.
        **settings: What a file of weights does not record, under Keras's keywords. `activation` and
            `recurrent_activation` are required, except for `CuDNNLSTM` and `CuDNNGRU`. `go_backwards`,
            `merge_mode`, `dropout`, `recurrent_dropout`, `strides` and `dilation_rate` have Keras's defaults.

    Returns:
        The layer and its parameters.
    """
    if isinstance(layer, str | os.PathLike):
        from rnnkit.convert.keras import files

        described = files.describe(layer, [name] if isinstance(name, str) else name, settings)
    elif name is not None or settings:
        raise TypeError(f"a layer knows its own settings: only a file takes {', '.join(settings) or 'name'}")
    else:
        described = [layers.describe(part) for part in reading.one_or_more(layer)]
    stack, rates = [], []
    for part in described:
        options = _options(part, is_last=part is described[-1])
        for cells in zip(*part.directions, strict=True):
            reading.check_same("dropout", {cell.label: cell.settings["dropout"] for cell in cells})
            rates.append(cells[0].settings["dropout"])
            stack.append([_read_cell(cell, options) for cell in cells])
    # Each cell of Keras drops its input, with one mask for all steps.
    return reading.assemble(stack, **reading.dropout_options(rates, dropout_mode="sequence"))


def _options(layer: KerasLayer, is_last: bool) -> dict[str, Any]:
    name = repr(layer.name)
    if not is_last and not layer.return_sequences:
        raise unsupported(name, "return_sequences", False, "whole sequences between the layers of a stack")
    if len(layer.directions) == 1:
        if layer.go_backwards and not is_last:
            raise unsupported(name, "go_backwards", True, "outputs in input order between a stack's layers")
        return {"reverse": bool(layer.go_backwards)}
    if layer.merge_mode not in _MERGES:
        remedy = (
            f"{reading.listing(_MERGES)}. Convert it with 'concat', and merge the outputs' halves yourself."
        )
        raise unsupported(name, "merge_mode", layer.merge_mode, remedy)
    if layer.go_backwards:
        remedy = "the forward direction first. Convert forward_layer and backward_layer one at a time."
        raise unsupported(name, "forward_layer.go_backwards", True, remedy)
    if max(map(len, layer.directions)) > 1:
        raise ValueError(
            f"cannot convert {name}: the directions of stacked cells meet only at the top, and rnnkit's meet "
            "after every layer. Convert its forward_layer and backward_layer one at a time."
        )
    return {"reverse": False, "merge": _MERGES[layer.merge_mode]}


def _read_cell(source: KerasCell, options: dict[str, Any]) -> Direction:
    settings, (kernel, recurrent_kernel, *bias) = source.settings, source.weights
    *window, features, width = recurrent_kernel.shape
    activations = {
        ours: settings[theirs] for theirs, ours in ACTIVATION_OPTIONS.items() if theirs in settings
    }
    cell: Cell
    if window:
        reading.check_convolution(
            source.label,
            window,
            settings["padding"],
            strides=settings["strides"],
            dilation_rate=settings["dilation_rate"],
        )
        cell = ConvLSTMCell(features, tuple(window), **activations)
    elif width == features:
        cell = ElmanCell(features, activation=activations["activation"])
    elif width == 3 * features:
        cell = GRUCell(features, reset_after=bool(settings["reset_after"]), **activations)
    else:
        cell = LSTMCell(features, **activations)

    def checked(name: str, array: object, *leading: int | None) -> Any:
        return floats(f"the {name} of {source.label}", array, *leading, len(_ORDERS[type(cell)]) * features)

    if bias:  # Two rows are the biases of the two products.
        has_two = cell.reset_after if isinstance(cell, GRUCell) else bias[0].ndim == 2
        bias = list(checked("bias", bias[0], 2)) if has_two else [checked("bias", bias[0])]
    kernels = (
        checked("kernel", kernel, *window, None),
        checked("recurrent_kernel", recurrent_kernel, *window, features),
    )
    own = {"dtype": settings["compute_dtype"], "recurrent_dropout_rate": settings["recurrent_dropout"]}
    return Direction(
        source.label, cell, gates.merge(cell, gates.Products(*kernels, *bias), _ORDERS), own | options
    )
