"""`to_torch`, which writes a state dict."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rnnkit.cells import ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, writing
from rnnkit.convert.torch import PROJECTION_STEM, STEMS, dotted, suffix
from rnnkit.core import validation
from rnnkit.core.precision import accumulation_dtype
from rnnkit.layers.rnn import RNN
from rnnkit.parameters import Params

if TYPE_CHECKING:
    import torch

_SHARED = "features", "projection_features", "activation"
"""What all layers of a module have in common."""


def to_torch(rnn: RNN, params: Params, prefix: str = "", *, as_numpy: bool = False) -> dict[str, Any]:
    """The state dict of the `nn.LSTM`, `nn.GRU` or `nn.RNN` that computes what this layer does.

    Args:
        rnn: A functional layer.
        params: Its parameters. Their dtypes are kept.
        prefix: The layer's path within a whole model, such as `"encoder.lstm."`.
        as_numpy: Gives NumPy arrays in place of tensors, and needs no PyTorch.
    """
    prefix = dotted(prefix)
    validation.check_flag("as_numpy", as_numpy)
    layers = writing.weights_by_layer(rnn, params, "PyTorch", (LSTMCell, GRUCell, ElmanCell))
    writing.refuse("PyTorch", rnn, reverse=False, residual=False, merge="concat")
    writing.refuse("PyTorch", rnn, reset_after=True, peepholes=False)
    writing.refuse("PyTorch", rnn, gate_activation="sigmoid", output_activation=None, clip=None)
    cell = rnn.cells[0]
    if len({(type(part), *(getattr(part, name, None) for name in _SHARED)) for part in rnn.cells}) > 1:
        raise ValueError(
            f"PyTorch has no equivalent of a stack whose layers differ: {rnn.cells}. Export each alone, as "
            "to_torch(rnnkit.RNN(rnn.cells[i], ...), {'layer_0': params[f'layer_{i}']})."
        )
    if not (isinstance(cell, ElmanCell) and cell.activation == "relu"):
        writing.refuse("PyTorch", rnn, activation="tanh")
    if (projection := getattr(cell, "projection_features", None) or 0) >= cell.features:
        raise ValueError(
            f"PyTorch needs projection_features below features={cell.features}, but it is {projection}"
        )
    state_dict = {}
    for layer, directions in enumerate(layers):
        for direction, weights in enumerate(directions):
            arrays = dict(zip(STEMS.values(), gates.split(cell, weights), strict=True))
            arrays[PROJECTION_STEM] = weights.get("projection_kernel")
            for stem, array in arrays.items():
                if array is not None:
                    # This copies, because safetensors would save a transposed view in the wrong order.
                    state_dict[prefix + stem + suffix(layer, direction)] = array.T.copy()
    return state_dict if as_numpy else {key: _to_tensor(array) for key, array in state_dict.items()}


def _to_tensor(array: np.ndarray) -> "torch.Tensor":
    import torch

    # PyTorch cannot take bfloat16 from NumPy. The detour through float32 loses nothing.
    wide = array.astype(accumulation_dtype(array.dtype))
    return torch.from_numpy(wide).to(getattr(torch, array.dtype.name))
