"""PyTorch's names for the weights. It stores each matrix transposed, with gates in our order."""

from rnnkit.convert.gates import Products

STEMS = dict(zip(Products._fields, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), strict=True))
PROJECTION_STEM = "weight_hr"


def suffix(layer: int, direction: int) -> str:
    """What follows the stem in `nn.LSTM`, `nn.GRU` and `nn.RNN`. In their cells, nothing does."""
    return f"_l{layer}{'_reverse' * direction}"


def dotted(prefix: str) -> str:
    """A module's path as it starts a key, whether or not it came with its last dot."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string such as 'encoder.lstm.', got {prefix!r}")
    return prefix and prefix.removesuffix(".") + "."
