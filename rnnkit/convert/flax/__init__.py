"""Everything that knows Flax's own recurrent modules, starting here with the names of their weights.

`reader` and `writer` hold the public functions. The other modules serve `reader`.
"""

from typing import Any

import numpy as np

from rnnkit.cells import ConvLSTMCell
from rnnkit.convert.gates import OUR_ORDERS, Orders

Module = Any
"""A module of either API. The two share their attributes, but no base class."""

Denses = tuple[tuple[str, ...], tuple[str, ...]]
"""The names of a cell's dense layers, for the input and for the state."""

ORDERS: Orders = {**OUR_ORDERS, ConvLSTMCell: "igfo"}
ACTIVATIONS = {"gate_fn": "gate_activation", "activation_fn": "activation"}

_LINEN_LSTM = ("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")
LINEN_DENSES: dict[str, Denses] = {
    "LSTMCell": _LINEN_LSTM,
    "OptimizedLSTMCell": _LINEN_LSTM,
    "GRUCell": (("ir", "iz", "in"), ("hr", "hz", "hn")),
    "SimpleCell": (("i",), ("h",)),
    "ConvLSTMCell": (("ih",), ("hh",)),
}
LINEN_BIASED = "hi", "hf", "hg", "ho", "ir", "iz", "in", "hn", "i", "ih", "hh"
NNX_DENSES: dict[str, Denses] = {
    "LSTMCell": (("ii", "if_", "ig", "io"), _LINEN_LSTM[1]),
    **dict.fromkeys(("OptimizedLSTMCell", "GRUCell", "SimpleCell"), (("dense_i",), ("dense_h",))),
}


def forget_offset(features: int, dtype: np.dtype) -> np.ndarray:
    """Returns what Linen's `ConvLSTMCell` adds to its gates, in our order: 1 to the forget gate."""
    return np.repeat(np.array([0, 1, 0, 0], dtype), features)
