"""The layers as Flax NNX modules. `nnx.state(layer, nnx.Param)` has the functional parameter tree's paths."""

from rnnkit.nnx.modules import GRU, LSTM, RNN, Elman, reseed

__all__ = ["GRU", "LSTM", "RNN", "Elman", "reseed"]
