"""The layers as Flax Linen modules. `variables["params"]` is the functional parameter tree."""

from rnnkit.linen.modules import GRU, LSTM, RNN, Elman

__all__ = ["GRU", "LSTM", "RNN", "Elman"]
