"""Brings trained layers in from PyTorch, Keras, Flax and ONNX, and takes them out to PyTorch and ONNX.

Each `from_` function returns `(rnn, params)`. Whatever cannot be represented exactly is a `ValueError`.
No framework is imported until a conversion needs it.
"""

from rnnkit.convert.flax_reader import from_flax
from rnnkit.convert.keras_reader import from_keras
from rnnkit.convert.onnx_reader import from_onnx
from rnnkit.convert.onnx_writer import to_onnx
from rnnkit.convert.torch_reader import from_torch
from rnnkit.convert.torch_writer import to_torch

__all__ = ["from_flax", "from_keras", "from_onnx", "from_torch", "to_onnx", "to_torch"]
