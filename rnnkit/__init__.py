"""Fast, reproducible recurrent layers for JAX. Flax modules are in `rnnkit.linen` and `rnnkit.nnx`."""

import importlib
from types import ModuleType

from rnnkit import rng
from rnnkit.backends import explain
from rnnkit.carry import Carry
from rnnkit.cells import (
    Activation,
    Cell,
    ConvLSTMCell,
    ElmanCell,
    GRUCell,
    LRUCell,
    LSTMCell,
    MinGRUCell,
    Ops,
    SLSTMCell,
    Weight,
)
from rnnkit.core.compiler import compiler_options
from rnnkit.layers import GRU, LRU, LSTM, RNN, SLSTM, ConvLSTM, Elman, MinGRU
from rnnkit.linear import linear_scan

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "Activation",
    "Carry",
    "Cell",
    "ConvLSTM",
    "ConvLSTMCell",
    "Elman",
    "ElmanCell",
    "GRUCell",
    "LRUCell",
    "LSTMCell",
    "MinGRU",
    "MinGRUCell",
    "Ops",
    "SLSTMCell",
    "Weight",
    "compiler_options",
    "explain",
    "linear_scan",
    "rng",
]


def __getattr__(name: str) -> ModuleType:
    # These load other libraries, so they are imported on first use.
    if name in ("convert", "linen", "nnx", "testing"):
        return importlib.import_module(f"rnnkit.{name}")
    raise AttributeError(f"module 'rnnkit' has no attribute {name!r}")
