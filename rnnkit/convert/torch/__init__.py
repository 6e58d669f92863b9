"""Everything that knows PyTorch, starting here with its names for the weights.

PyTorch stores each matrix transposed, with the gates in our order. `reader` and `writer` hold the public
functions, and work on NumPy arrays without PyTorch. `modules` loads it, and is imported only for a module.
"""

from rnnkit.convert.gates import Products

STEMS = dict(zip(Products._fields, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), strict=True))
PROJECTION_STEM = "weight_hr"


def suffix(layer: int, direction: int) -> str:
    """Returns the end of a weight's name in `nn.LSTM`, `nn.GRU` and `nn.RNN`. Their cells use none."""
    return f"_l{layer}{'_reverse' * direction}"


def dotted(prefix: str) -> str:
    """Returns a module's path with the last dot that it has in a key, whether or not it came with one."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string such as 'encoder.lstm.', got {prefix!r}")
    return prefix and prefix.removesuffix(".") + "."
