"""Reads what a PyTorch module knows beyond its state dict."""

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rnnkit.convert import reading
from rnnkit.convert.torch import PROJECTION_STEM, STEMS, suffix

_CLASSES = nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
_HINT = "If it computes what the stock layer does, pass its state_dict()."


def weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the weights that the next call in eval mode would use, even if they are reparametrised."""
    reading.stock_class(module, _CLASSES, ["__call__", "_call_impl", "forward", "permute_hidden"], _HINT)
    # PyTorch has no public list of a module's hooks.
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if unknown := [hook for hook in hooks if not isinstance(hook, _WEIGHT_HOOKS)]:
        raise ValueError(
            f"cannot convert a module with forward hooks, which may change it: {unknown}. {_HINT}"
        )
    suffixes = [""]
    if isinstance(module, nn.RNNBase):
        directions = range(2 if module.bidirectional else 1)
        suffixes = [suffix(layer, way) for layer in range(module.num_layers) for way in directions]
    stems = [*STEMS.values(), PROJECTION_STEM]
    modes = {part: part.training for part in module.modules()}
    # In training, a parametrisation may be random, or advance its own state.
    module.eval()
    try:
        with torch.no_grad():
            for hook in hooks:  # What they computed last is stale after an optimiser's step or a load.
                hook(module, ())
            found = {stem + end: getattr(module, stem + end, None) for end in suffixes for stem in stems}
    finally:
        for part, training in modes.items():
            part.training = training
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def activation(module: nn.Module, given: str | None) -> str | None:
    """Returns an Elman module's own activation, which `given` may only repeat."""
    if not isinstance(module, nn.RNN | nn.RNNCell):
        return given
    # nn.RNN runs by `mode`, and ignores a later change to `nonlinearity`.
    own = module.mode.removeprefix("RNN_").lower() if isinstance(module, nn.RNN) else module.nonlinearity
    if given not in (None, own):
        raise ValueError(f"activation={given!r} contradicts the module's nonlinearity={own!r}")
    return own


def dropout_rate(module: nn.Module) -> float:
    """Returns the rate between layers. With one layer it has no effect."""
    return module.dropout if isinstance(module, nn.RNNBase) and module.num_layers > 1 else 0.0
