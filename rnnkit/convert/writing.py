"""Refuses the options that another framework lacks, and hands a writer the weights in order."""

from collections.abc import Collection

import jax
import numpy as np

from rnnkit import parameters
from rnnkit.cells import Cell
from rnnkit.convert import gates
from rnnkit.layers.rnn import RNN


def weights_by_layer(
    rnn: RNN, params: parameters.Params, target: str, known: Collection[type[Cell]]
) -> list[list[gates.Arrays]]:
    """Returns NumPy weights for each direction of each layer, forward first."""
    if not isinstance(rnn, RNN):
        raise TypeError(
            f"rnn must be a functional rnnkit.RNN, got a {type(rnn).__module__}.{type(rnn).__name__}. Pass "
            "layer.functional() of a Linen module, or layer.functional and layer.params of an NNX module."
        )
    for cell in rnn.cells:
        if type(cell) not in known:
            names = ", ".join(cls.__name__ for cls in known)
            raise ValueError(f"{target} has no equivalent of {cell}: only {names} can be exported to it")
    # Of the regularisers, only zoneout changes the outputs outside training.
    refuse(target, rnn, layer_norm=False, zoneout_rate=0)
    in_features = parameters.in_features_of(params, rnn.cells[0])
    checked = parameters.check(params, rnn.layout(in_features), in_features)
    return [[jax.tree.map(np.asarray, weights) for weights in layer.values()] for layer in checked.values()]


def refuse(target: str, rnn: RNN, **only: object) -> None:
    """Raises unless each of these options, wherever the layer or a cell has it, has the value in `target`."""
    for holder in (rnn, *rnn.cells):
        for option, supported in only.items():
            if (value := getattr(holder, option, supported)) != supported:
                raise ValueError(
                    f"{target} has no equivalent of {option}={value!r}, so it cannot run this layer"
                )
