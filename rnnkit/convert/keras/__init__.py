"""Everything that knows Keras, starting here with what its layers and its files are both read into.

`layers` describes a layer of Keras 3, and `files` one in an HDF5 file. `reader` converts either description.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnkit.cells import Activation
from rnnkit.cells.activations import Function

ACTIVATIONS: dict[str, str | Function] = {
    **{name: name for name in ("sigmoid", "tanh", "relu", "relu6", "elu", "celu", "selu", "silu", "swish")},
    **{name: name for name in ("hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "log_sigmoid")},
    **{name: name for name in ("mish", "softplus", "softsign", "linear")},
    "leaky_relu": Activation("leaky_relu", 0.2),
    "gelu": "exact_gelu",
    "exponential": "exp",
}
"""Our activation for each of these names in Keras 3."""

ACTIVATION_OPTIONS = {"activation": "activation", "recurrent_activation": "gate_activation"}
DEFAULTS: dict[str, Any] = {
    "reset_after": True,
    "dropout": 0.0,
    "recurrent_dropout": 0.0,
    "compute_dtype": None,
    "padding": "valid",
    "strides": 1,
    "dilation_rate": 1,
}
"""The other settings of a cell that bear on its conversion."""


class KerasCell(NamedTuple):
    label: str
    """The name that messages call it by."""
    settings: Mapping[str, Any]
    """Under Keras's keywords. Activations are already ours."""
    weights: list[np.ndarray]
    """The kernel, the recurrent kernel and any bias, laid out as in Keras 3."""


class KerasLayer(NamedTuple):
    name: str
    directions: list[list[KerasCell]]
    """The cells of each direction, from the bottom up."""
    go_backwards: bool
    """Of the first direction."""
    merge_mode: str | None
    return_sequences: bool


def label(name: str, depth: int, go_backwards: bool) -> str:
    """Names a cell for a message."""
    layer = f"the backward {name!r}" if go_backwards else repr(name)
    return f"cell {depth} of {layer}" if depth else layer


def layer_activation(kind: str, config: Mapping[str, Any]) -> str | Function | None:
    """Returns our activation for a stock layer that is used as one, if we have it."""
    if kind == "ReLU" and config["max_value"] is None and not config["threshold"]:
        return layer_activation("LeakyReLU", config) if config["negative_slope"] else "relu"
    name = {"LeakyReLU": "leaky_relu", "ELU": "elu"}.get(kind)
    return Activation(name, float(config.get("negative_slope", config.get("alpha")))) if name else None
