"""`from_torch`, which finds one layer in a model or a state dict, and reads its weights."""

import itertools
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, reading
from rnnkit.convert.reading import Converted, Direction, floats, listing
from rnnkit.convert.torch import PROJECTION_STEM, STEMS, dotted, suffix
from rnnkit.core import validation

if TYPE_CHECKING:
    from torch import nn

_WEIGHT = re.compile(
    r"(?P<path>(?:.*?\.)??)(?:parametrizations\.)?"
    r"(?P<stem>(?:weight|bias)_[ih]h|weight_hr)(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?"
    r"(?P<reparametrized>_orig|_mask|_raw|_[guv]|\.original\d*)?"
)
_QUANTISED = re.compile(
    r"(?P<path>(?:.*?\.)??)(?:_all_weight_values\..*|_packed_weight_[ih]h|weight_[ih]h\w*_zero_point"
    r"|layers\.\d+\.layer_[fb]w\.cell\..*|[ih]gates\.(?:_packed_params|activation_post_process).*)"
)
"""The keys of the dynamic, reference and quantisable recurrent layers in `torch.ao.nn`."""
_WRAPPERS = "module", "_orig_mod"
"""The names that `DataParallel`, `DistributedDataParallel` and `torch.compile` add to a path."""


def from_torch(
    module_or_state_dict: "nn.Module | Mapping[str, Any] | Sequence[nn.Module | Mapping[str, Any]]",
    prefix: str | Sequence[str] = "",
    *,
    activation: str | None = None,
    dropout_rate: float | Sequence[float] | None = None,
) -> Converted:
    """Converts an `nn.LSTM`, `nn.GRU` or `nn.RNN`, or one of their cells.

    Unlike PyTorch's default, the result takes batch-major inputs, unless it is called with `time_major=True`.

    Args:
        module_or_state_dict: A module, or a dict of tensors or NumPy arrays, which may be nested. A list of
            those becomes one stack, from the bottom up.
        prefix: The layer's path within a whole model or checkpoint, such as `"encoder.lstm."`. The names that
            `DataParallel` and `torch.compile` add may be left out. A list of paths becomes one stack too.
        activation: `"tanh"` or `"relu"`. Required for the state dict of an `nn.RNN`, which does not hold it.
        dropout_rate: Between layers. By default a module's `dropout`, and 0 for a state dict.

    Returns:
        The layer and its parameters.
    """
    layers: list[list[Direction]] = []
    rates: list[float] = []
    for source, path in itertools.product(*map(reading.one_or_more, (module_or_state_dict, prefix))):
        own, rate = _read(source, dotted(path), activation)
        layers += own
        rates += [0.0, *[rate] * (len(own) - 1)]
    options = reading.dropout_options(rates) if dropout_rate is None else {"dropout_rate": dropout_rate}
    return reading.assemble(layers, **options)


def _read(
    module_or_state_dict: Any, prefix: str, activation: str | None
) -> tuple[list[list[Direction]], float]:
    """Returns the layers of one module, and the dropout rate between them."""
    rate = 0.0
    if isinstance(module_or_state_dict, Mapping):
        everything = reading.flatten(module_or_state_dict)
        path = _find_layer(everything, prefix)
        tensors = {key: value for key, value in everything.items() if key.startswith(path)}
    elif (torch := sys.modules.get("torch")) and isinstance(module_or_state_dict, torch.nn.Module):
        from rnnkit.convert.torch import modules

        path = _find_layer(module_or_state_dict.state_dict(), prefix)
        module = dict(module_or_state_dict.named_modules(remove_duplicate=False))[path.removesuffix(".")]
        tensors = {path + name: tensor for name, tensor in modules.weights(module).items()}
        activation = modules.activation(module, activation)
        rate = modules.dropout_rate(module)
    else:
        raise TypeError(
            f"expected a PyTorch module or a state dict, got a {type(module_or_state_dict).__name__}. Read a "
            "file with safetensors.numpy.load_file(path) or torch.load(path, weights_only=True)."
        )
    return _read_layers(tensors, path, activation), rate


def _find_layer(keys: Collection[str], prefix: str) -> str:
    """Returns the path of the one recurrent layer that holds everything under `prefix`."""
    under = [key for key in keys if key.startswith(prefix)] or [
        key for key in keys if _unwrapped(key).startswith(_unwrapped(prefix))
    ]
    if quantised := dict.fromkeys(match["path"] for key in under if (match := _QUANTISED.fullmatch(key))):
        raise ValueError(
            f"the recurrent layers at {listing(quantised)} are quantised, or prepared for it, and rnnkit has "
            "no quantised arithmetic. Convert the model from before quantisation."
        )
    paths = list(dict.fromkeys(match["path"] for key in keys if (match := _WEIGHT.fullmatch(key))))
    if prefix in paths:
        return prefix
    candidates = [path for path in paths if any(key.startswith(path) for key in under)]
    if not candidates:
        found = f"Found recurrent layers at {listing(paths)}" if paths else f"Found the keys {listing(keys)}"
        raise ValueError(f"no weights of an nn.LSTM, nn.GRU or nn.RNN are under prefix={prefix!r}. {found}.")
    if len(candidates) > 1:
        raise ValueError(
            f"several recurrent layers are under prefix={prefix!r}: {listing(candidates)}. Choose one."
        )
    (path,) = candidates
    if others := [key for key in under if not key.startswith(path)]:
        raise ValueError(
            f"prefix={prefix!r} covers keys that belong to no recurrent layer: {listing(others)}. Pass "
            f"prefix={path!r} for the layer that was found there."
        )
    return path


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _read_layers(tensors: Mapping[str, object], path: str, activation: str | None) -> list[list[Direction]]:
    matches = [match for key in tensors if (match := _WEIGHT.fullmatch(key)) and match["path"] == path]
    layer_numbers = {match["layer"] for match in matches} - {None}
    directions = 2 if any(match["reverse"] for match in matches) else 1
    suffixes = [
        [suffix(layer, direction) for direction in range(directions)] for layer in range(len(layer_numbers))
    ] or [[""]]
    stems = list(STEMS.values())
    if not any(match["stem"] in stems[2:] for match in matches):
        del stems[2:]
    if any(match["stem"] == PROJECTION_STEM for match in matches):
        stems.append(PROJECTION_STEM)
    names = [[{stem: path + stem + end for stem in stems} for end in layer] for layer in suffixes]
    hint = "A state dict does not say how to compute pruned or reparametrised weights: pass the module."
    reading.check_keys(
        "the state dict",
        tensors,
        [key for layer in names for keys in layer for key in keys.values()],
        hint if any(match["reparametrized"] for match in matches) else "",
    )
    arrays = {key: _to_numpy(key, tensor) for key, tensor in tensors.items()}
    cell = _infer_cell(arrays, names[0][0], activation)
    widths = [floats(key := names[0][0]["weight_ih"], arrays[key], None, None).shape[1]]
    widths += [directions * cell.state_features()["h"]] * (len(names) - 1)
    return [
        [_read_direction(arrays, keys, cell, in_features) for keys in layer]
        for layer, in_features in zip(names, widths, strict=True)
    ]


def _infer_cell(arrays: Mapping[str, object], keys: Mapping[str, str], activation: Any) -> Cell:
    key = keys["weight_hh"]
    rows, columns = floats(key, arrays[key], None, None).shape
    cell: Cell
    if projection := keys.get(PROJECTION_STEM):
        projection_features, features = floats(projection, arrays[projection], None, None).shape
        cell = LSTMCell(features, projection_features=projection_features)
    elif rows == 4 * columns:
        cell = LSTMCell(columns)
    elif rows == 3 * columns:
        cell = GRUCell(columns)
    elif rows != columns:
        raise ValueError(
            f"{key} must have shape [4H, H] for an LSTM, [3H, H] for a GRU or [H, H] for an nn.RNN, but has "
            f"shape {(rows, columns)}. A projected LSTM also needs its weight_hr."
        )
    elif activation is None:
        raise ValueError(
            f"{key} belongs to an nn.RNN, whose state dict does not hold its nonlinearity. Pass "
            "activation='tanh', which is PyTorch's default, or activation='relu'."
        )
    else:
        validation.check_choice("activation", activation, ("tanh", "relu"))
        return ElmanCell(columns, activation=activation)
    if activation not in (None, "tanh"):
        raise ValueError(f"activation={activation!r} is for an nn.RNN, but {key} belongs to a {cell}")
    return cell


def _read_direction(
    arrays: Mapping[str, object], keys: Mapping[str, str], cell: Cell, in_features: int
) -> Direction:
    layout = {name: weight.shape for name, weight in cell.weights(in_features).items()}

    def read(stem: str, shape: validation.Shape) -> np.ndarray:
        return floats(keys[stem], arrays[keys[stem]], *reversed(shape)).T

    products = {
        name: read(stem, layout.get(name, layout["bias"])) for name, stem in STEMS.items() if stem in keys
    }
    weights = gates.merge(cell, gates.Products(**products))
    if PROJECTION_STEM in keys:
        weights["projection_kernel"] = read(PROJECTION_STEM, layout["projection_kernel"])
    return Direction(keys["weight_ih"], cell, weights)


def _to_numpy(key: str, value: object) -> object:
    torch = sys.modules.get("torch")  # Until PyTorch is loaded, no tensor exists.
    if not torch or not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise ValueError(f"{key} is on the meta device, so it has no values. Load the weights first.")
    dtype = str(value.dtype).removeprefix("torch.")
    validation.check_choice(f"the dtype of {key}", dtype, ("bfloat16", "float16", "float32", "float64"))
    # PyTorch cannot hand bfloat16 to NumPy. The detour through float32 loses nothing.
    return (value.float() if dtype == "bfloat16" else value).numpy(force=True).astype(jnp.dtype(dtype))
