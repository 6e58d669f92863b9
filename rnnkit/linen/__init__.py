"""The layers as Flax Linen modules. `variables["params"]` is the functional parameter tree."""

from rnnkit.linen.modules import GRU, LRU, LSTM, RNN, SLSTM, ConvLSTM, Elman, MinGRU

__all__ = ["GRU", "LRU", "LSTM", "RNN", "SLSTM", "ConvLSTM", "Elman", "MinGRU"]
