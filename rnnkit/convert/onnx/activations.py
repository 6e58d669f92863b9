"""Translates a node's `activations`, with their `activation_alpha` and `activation_beta`, in both ways."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rnnkit.cells import Activation
from rnnkit.cells.activations import Function
from rnnkit.convert.reading import unsupported

_OPTIONS = {
    "LSTM": {"gate_activation": "Sigmoid", "activation": "Tanh", "output_activation": "Tanh"},
    "GRU": {"gate_activation": "Sigmoid", "activation": "Tanh"},
    "RNN": {"activation": "Tanh"},
}
"""The cell's option for each of a direction's activations, in order, and the operator's default for it."""

_NAMES: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Softsign": ("soft_sign", ()),
    "Softplus": ("softplus", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "Elu": ("elu", (1.0,)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "ThresholdedRelu": ("thresholded_relu", (None,)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
    "Affine": ("affine", (None, None)),
}
"""Our name, and a default for each constant. None marks one on which ONNX and onnxruntime do not agree."""

_CONSTANTS = "activation_alpha", "activation_beta"
_NAMED = {
    "leaky_relu": Activation("leaky_relu", 0.01),
    "elu": Activation("elu", 1),
    "hard_sigmoid": Activation("hard_sigmoid", 0.16666667, 0.5),
    "identity": Activation("affine", 1, 0),
}
"""Our names that ONNX spells with constants, which it stores in float32."""


def read(source: str, operator: str, attributes: Mapping[str, Any], directions: int) -> list[dict[str, Any]]:
    """Returns the cell's options for each direction."""
    options = _OPTIONS[operator]
    given = attributes.get("activations") or [*options.values()] * directions
    # The default of an RNN node has two entries, even for one direction.
    if len(given) not in (len(options) * directions, 2 if operator == "RNN" else None):
        raise unsupported(source, "activations", given, f"{len(options)} for each direction")
    names, constants = iter(given), {key: iter(attributes.get(key, ())) for key in _CONSTANTS}
    return [
        {option: _read_one(source, operator, next(names), constants) for option in options}
        for _ in range(directions)
    ]


def _read_one(source: str, operator: str, given: str, left: Mapping[str, Iterator[float]]) -> str | Function:
    """Each activation takes as many of the constants that are `left` as it needs."""
    known = {name.lower(): entry for name, entry in _NAMES.items()}
    if given.lower() not in known:
        raise unsupported(source, "activations", given, f"those of the standard: {', '.join(_NAMES)}")
    name, defaults = known[given.lower()]
    constants = []
    for key, default in zip(_CONSTANTS, defaults, strict=False):
        # In an RNN node, onnxruntime takes every absent constant for 0.
        if (value := next(left[key], None if operator == "RNN" else default)) is None:
            raise ValueError(
                f"cannot convert {source} exactly: its {given} has no {key}, and runtimes differ in what "
                "they assume for that. Add the attribute to the node."
            )
        constants.append(shortest(value))
    if not constants:
        return name
    activation = Activation(name, *constants)
    return next((name for name, named in _NAMED.items() if named == activation), activation)


def write(operator: str, cell: Any, directions: int) -> dict[str, list[Any]]:
    """Returns the attributes for this cell's activations, or none if they are the operator's defaults."""
    known = {ours: theirs for theirs, (ours, _) in _NAMES.items()}
    attributes: dict[str, list[Any]] = {key: [] for key in ("activations", *_CONSTANTS)}
    for option in _OPTIONS[operator]:
        value = getattr(cell, option) or cell.activation
        name = _NAMED.get(value, value)
        if isinstance(name, Activation):
            attributes["activation_alpha"] += [float(name.alpha)]
            attributes["activation_beta"] += [] if name.beta is None else [float(name.beta)]
            name = name.name
        if name not in known:
            raise ValueError(
                f"ONNX has no equivalent of {option}={value!r}, so it cannot run this layer. It has "
                f"{', '.join(known)}, each by its name or as an rnnkit.Activation."
            )
        attributes["activations"].append(known[name])
    if attributes["activations"] == [*_OPTIONS[operator].values()]:
        return {}
    return {key: values * directions for key, values in attributes.items() if values}


def shortest(value: float) -> float:
    """Returns the number that was written to a float32 attribute: 0.2, and not 0.20000000298."""
    return float(str(np.float32(value)))
