"""A layer of built-in cells in one call, from the keywords of the cell and of `RNN` together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rnnkit import cells
from rnnkit.cells import Cell
from rnnkit.layers.rnn import RNN

Features = int | Sequence[int]
"""The width of every layer, or one width for each."""


def LSTM(features: Features, **options: Any) -> RNN:
    """`RNN(LSTMCell(features, ...), ...)`, from the keywords of both. A list of widths makes a stack."""
    return _layer(cells.LSTMCell, features, options)


def GRU(features: Features, **options: Any) -> RNN:
    """As `LSTM`, with `GRUCell`."""
    return _layer(cells.GRUCell, features, options)


def Elman(features: Features, **options: Any) -> RNN:
    """As `LSTM`, with `ElmanCell`."""
    return _layer(cells.ElmanCell, features, options)


def MinGRU(features: Features, **options: Any) -> RNN:
    """As `LSTM`, with `MinGRUCell`."""
    return _layer(cells.MinGRUCell, features, options)


def LRU(features: Features, **options: Any) -> RNN:
    """As `LSTM`, with `LRUCell`."""
    return _layer(cells.LRUCell, features, options)


def SLSTM(features: Features, **options: Any) -> RNN:
    """As `LSTM`, with `SLSTMCell`."""
    return _layer(cells.SLSTMCell, features, options)


def ConvLSTM(features: Features, kernel_size: Sequence[int], **options: Any) -> RNN:
    """As `LSTM`, with `ConvLSTMCell`. `kernel_size` has a size for each spatial axis, such as `(3, 3)`."""
    return _layer(cells.ConvLSTMCell, features, options | {"kernel_size": kernel_size})


def make_cells(kind: type[Cell], features: Features, options: dict[str, Any]) -> Cell | tuple[Cell, ...]:
    """A cell, or one for each width, with those of `options` that are a cell's. They leave `options`."""
    own = {field.name: options.pop(field.name) for field in dataclasses.fields(kind) if field.name in options}
    if isinstance(features, Sequence):
        return tuple(kind(width, **own) for width in features)
    return kind(features, **own)


def _layer(kind: type[Cell], features: Features, options: dict[str, Any]) -> RNN:
    cell = make_cells(kind, features, options)
    return RNN(cell, **options)
