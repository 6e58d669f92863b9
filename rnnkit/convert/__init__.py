"""Brings trained layers in from PyTorch, Keras, Flax and ONNX, and takes them out to all but Keras.

Each `from_` function returns `(rnn, params)`. Whatever cannot be represented exactly is a `ValueError`.
No framework is imported until a conversion needs it.
"""

# Each framework has one folder here. What they share is in `reading`, `writing` and `gates`.
from rnnkit.convert.flax.reader import from_flax
from rnnkit.convert.flax.writer import to_flax
from rnnkit.convert.keras.reader import from_keras
from rnnkit.convert.onnx.reader import from_onnx
from rnnkit.convert.onnx.writer import to_onnx
from rnnkit.convert.torch.reader import from_torch
from rnnkit.convert.torch.writer import to_torch

__all__ = ["from_flax", "from_keras", "from_onnx", "from_torch", "to_flax", "to_onnx", "to_torch"]
