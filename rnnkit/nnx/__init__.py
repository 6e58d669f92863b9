"""The layers as Flax NNX modules. `nnx.state(layer, nnx.Param)` has the functional parameter tree's paths."""

from rnnkit.nnx.modules import GRU, LRU, LSTM, RNN, SLSTM, ConvLSTM, Elman, MinGRU, reseed

__all__ = ["GRU", "LRU", "LSTM", "RNN", "SLSTM", "ConvLSTM", "Elman", "MinGRU", "reseed"]
