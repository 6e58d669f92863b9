"""`to_flax`, which builds stock Linen modules and their variables."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, ConvLSTMCell, ElmanCell, GRUCell, LSTMCell
from rnnkit.cells.activations import as_function
from rnnkit.convert import gates, writing
from rnnkit.convert.flax import (
    ACTIVATIONS,
    LINEN_BIASED,
    LINEN_DENSES,
    ORDERS,
    Module,
    forget_offset,
    functions,
)
from rnnkit.convert.reading import to_jax
from rnnkit.core import validation
from rnnkit.core.precision import accumulation_dtype, common_dtype
from rnnkit.layers.rnn import RNN
from rnnkit.parameters import Params

if TYPE_CHECKING:
    from flax import linen

_KINDS: dict[type[Cell], str] = {
    LSTMCell: "OptimizedLSTMCell",
    GRUCell: "GRUCell",
    ElmanCell: "SimpleCell",
    ConvLSTMCell: "ConvLSTMCell",
}


def to_flax(rnn: RNN, params: Params, *, moments: bool = False) -> tuple["linen.Module", dict[str, Any]]:
    """Stock Linen modules whose `module.apply(variables, xs)` gives this layer's deterministic outputs.

    One layer becomes an `nn.RNN` or an `nn.Bidirectional`, and a stack an `nn.Sequential` of those. That
    hands keywords only to its first layer. So a stack that runs backwards, where every layer would need
    `seq_lengths`, starts with an idle `nn.Dropout`, which refuses them.

    Args:
        rnn: A functional layer.
        params: Its parameters.
        moments: `params` holds gradients or an optimiser's averages of them, as in `from_flax`.

    Returns:
        The module and its variables.
    """
    import flax.linen as nn

    validation.check_flag("moments", moments)
    layers = writing.weights_by_layer(rnn, params, "Flax", _KINDS)
    writing.refuse("Flax", rnn, reset_after=True, peepholes=False, projection_features=None)
    writing.refuse("Flax", rnn, output_activation=None, clip=None, residual=False)
    built = [_layer(nn, rnn, cell, weights, moments) for cell, weights in zip(rnn.cells, layers, strict=True)]
    if len(built) == 1:
        return built[0][0], {"params": built[0][1]}
    guard = [nn.Dropout(0.0, deterministic=True)] if rnn.bidirectional or rnn.reverse else []
    module = nn.Sequential([*guard, *(layer for layer, _ in built)])
    return module, {"params": {f"layers_{i}": own for i, (_, own) in enumerate(built, len(guard))}}


def _layer(
    nn: ModuleType, rnn: RNN, cell: Cell, weights: list[gates.Arrays], moments: bool
) -> tuple[Module, dict[str, Any]]:
    kind = _KINDS[type(cell)]
    options: dict[str, Any]
    if isinstance(cell, ConvLSTMCell):
        if (cell.activation, cell.gate_activation) != ("tanh", "sigmoid"):
            raise ValueError(f"Flax has no equivalent of another activation or gate_activation in {cell}")
        options, denses = (
            {"kernel_size": cell.kernel_size},
            [_convolutions(cell, w, moments) for w in weights],
        )
    else:
        options = {
            key: as_function(getattr(cell, ours)) for key, ours in ACTIVATIONS.items() if hasattr(cell, ours)
        }
        denses = [_denses(kind, cell, own) for own in weights]
    # Flax starts its state in param_dtype, and its scan fails unless each step returns that type. A gated
    # cell returns the wider of that and dtype, and a SimpleCell returns dtype.
    options["param_dtype"] = accumulation_dtype(common_dtype(weights))
    if kind == "SimpleCell" and rnn.dtype is not None:
        options["carry_init"] = lambda key, shape, _: jnp.zeros(shape, rnn.dtype)
    cells = [getattr(nn, kind)(cell.features, dtype=rnn.dtype, **options) for _ in weights]
    params = [{"cell": jax.tree.map(to_jax, own)} for own in denses]
    if not rnn.bidirectional:
        return nn.RNN(cells[0], reverse=rnn.reverse, keep_order=rnn.reverse), params[0]
    merges = {"concat": nn.Bidirectional.merge_fn, "sum": jnp.add, "mean": functions.mean}
    module = nn.Bidirectional(*map(nn.RNN, cells), merge_fn=merges[rnn.merge])
    return module, dict(zip(("forward_rnn", "backward_rnn"), params, strict=True))


def _denses(kind: str, cell: Cell, weights: gates.Arrays) -> dict[str, gates.Arrays]:
    """Cuts the weights up by gate. Linen's cells always have biases, so absent ones become zeros."""
    zeros = np.zeros_like(weights["kernel"][0])
    biases = np.split(weights.get("bias", zeros), cell.gates)
    denses = {}
    for names, matrix in zip(LINEN_DENSES[kind], ("kernel", "recurrent_kernel"), strict=True):
        for name, kernel, bias in zip(names, np.split(weights[matrix], cell.gates, -1), biases, strict=True):
            bias = weights.get("candidate_bias", np.zeros_like(bias)) if name == "hn" else bias
            denses[name] = {"kernel": kernel} | ({"bias": bias} if name in LINEN_BIASED else {})
    return denses


def _convolutions(cell: ConvLSTMCell, weights: gates.Arrays, moments: bool) -> dict[str, gates.Arrays]:
    """Of the two biases, the input's takes all of ours. Each has the gradient of ours, and so its moments."""
    zeros = np.zeros(4 * cell.features, weights["kernel"].dtype)
    bias = weights.get("bias", zeros)
    biases = (bias, bias) if moments else (bias - forget_offset(cell.features, bias.dtype), zeros)
    denses = {
        "ih": {"kernel": weights["kernel"], "bias": biases[0]},
        "hh": {"kernel": weights["recurrent_kernel"], "bias": biases[1]},
    }
    return jax.tree.map(
        lambda a: gates.reorder(a, gates.OUR_ORDERS[ConvLSTMCell], ORDERS[ConvLSTMCell]), denses
    )
