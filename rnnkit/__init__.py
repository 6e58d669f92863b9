"""Fast, reproducible recurrent layers for JAX. Flax modules are in `rnnkit.linen` and `rnnkit.nnx`."""

import importlib
from types import ModuleType

from rnnkit import rng
from rnnkit.backends import explain
from rnnkit.carry import Carry
from rnnkit.cells import Activation, Cell, ElmanCell, GRUCell, LSTMCell, Ops, Weight
from rnnkit.core.compiler import compiler_options
from rnnkit.layers import GRU, LSTM, RNN, Elman

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Carry",
    "Cell",
    "Elman",
    "ElmanCell",
    "GRUCell",
    "LSTMCell",
    "Ops",
    "Weight",
    "compiler_options",
    "explain",
    "rng",
]


def __getattr__(name: str) -> ModuleType:
    # These load other libraries, so they are imported on first use.
    if name in ("convert", "linen", "nnx", "testing"):
        return importlib.import_module(f"rnnkit.{name}")
    raise AttributeError(f"module 'rnnkit' has no attribute {name!r}")
