"""Describes the recurrent layers of an HDF5 file, as Keras 2's `save_weights` and `save` write it."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from rnnkit.cells import Activation
from rnnkit.cells.activations import Function
from rnnkit.convert.keras import (
    ACTIVATION_OPTIONS,
    ACTIVATIONS,
    DEFAULTS,
    KerasCell,
    KerasLayer,
    label,
    layer_activation,
)
from rnnkit.convert.reading import listing, unsupported

Config = Mapping[str, Any]
Datasets = dict[str, h5py.Dataset]
"""Weights under their full names, in the order in which their layer lists them."""

_SETTINGS = {*ACTIVATION_OPTIONS, *DEFAULTS, "go_backwards", "merge_mode"} - {"compute_dtype"}
_CLASSES = re.compile(r"(CuDNN)?(LSTM|GRU)|SimpleRNN|(LSTM|GRU|SimpleRNN)Cell|ConvLSTM[123]D")
_INNER_SCOPE = re.compile(r"(forward|backward)_.*|stacked_rnn_cells.*|(.*_)?cell(_?\d+)?")
"""The parts of a weight's name that come after the name of its layer."""


class _Stored(NamedTuple):
    group: str
    """The name of the model's layer that this is, or is inside."""
    scope: str
    """The layer's own name, as the names of its weights give it."""
    weights: Datasets


def describe(path: str | os.PathLike[str], names: Sequence[str] | None, settings: Config) -> list[KerasLayer]:
    """Returns these layers, or the file's only one. `settings` add to its records, or replace them."""
    if unknown := settings.keys() - _SETTINGS:
        raise TypeError(
            f"from_keras takes the settings {listing(sorted(_SETTINGS))}, but got {listing(unknown)}"
        )
    remedy = "Load a .keras or .weights.h5 file with Keras 3, and pass the layer."
    if os.path.exists(path) and not h5py.is_hdf5(path):
        raise ValueError(f"cannot read {path} as an HDF5 file. {remedy}")
    with h5py.File(path, "r") as file:
        root = file.get("model_weights", file)
        if not _names(root, "layer"):
            raise ValueError(f"{path} has no layer_names, so it is not in the format of Keras 2. {remedy}")
        found = dict(_recurrent_layers(root))
        if names is None and len(found) == 1:
            names = list(found)
        if not names or not found.keys() >= set(names):
            raise ValueError(
                f"name must be one of the recurrent layers in {path}, or a list of them from the bottom up, "
                f"but is {names}. Found {listing(found)}, among the layers {listing(_names(root, 'layer'))}."
            )
        has_windows = any(weight.ndim > 2 for name in names for weight in found[name].weights.values())
        if has_windows and _text(root.attrs.get("backend", "")) == "theano":
            raise unsupported(str(path), "backend", "theano", "no ConvLSTM that flips its kernels")
        version = _text(root.attrs.get("keras_version", "2"))
        model = json.loads(file.attrs.get("model_config", "{}"))
        return [_layer(n, found[n].weights, _find(model, found[n]), settings, version) for n in names]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _names(group: h5py.Group, kind: str) -> list[str]:
    """Returns the names of a group's layers or weights. Keras cuts a long list into numbered attributes."""
    key = f"{kind}_names"
    numbered = itertools.takewhile(group.attrs.__contains__, (f"{key}{n}" for n in itertools.count()))
    return [_text(name) for part in (key, *numbered) for name in group.attrs.get(part, ())]


def _leaf(name: str) -> str:
    """Returns `kernel` for `lstm/lstm_cell/kernel_1:0`."""
    return re.sub(r"^.*/|(_\d+)?(:\d+)?$", "", name)


def _recurrent_layers(root: h5py.Group) -> Iterator[tuple[str, _Stored]]:
    """An inner model has one group for all its layers, which only the names of their weights tell apart."""
    for top in _names(root, "layer"):
        owners: dict[str, Datasets] = {}
        for name in _names(root[top], "weight"):
            first, *rest = name.split("/")[:-1] or [top]
            scopes = [first, *itertools.takewhile(lambda part: not _INNER_SCOPE.fullmatch(part), rest)]
            owners.setdefault("/".join(scopes), {})[name] = root[top][name]
        for owner, weights in owners.items():
            if "recurrent_kernel" in map(_leaf, weights):
                name = top if len(owners) == 1 else f"{top}/{owner.split(f'{top}/', 1)[-1]}"
                yield name, _Stored(top, owner.rpartition("/")[2], weights)


def _inner_layers(entry: Config | None) -> list[Config]:
    """Returns the configurations of a model's layers. In early versions, a `Sequential` is a bare list."""
    config = entry["config"] if entry else {}
    return config if isinstance(config, list) else config.get("layers", [])


def _find(model: Config, stored: _Stored) -> Config | None:
    """Returns what the file records of a layer. The names of weights leave out any models in between."""
    found = [entry for entry in _inner_layers(model) if entry["config"].get("name") == stored.group]
    if found and (waiting := list(_inner_layers(found[0]))):
        for entry in waiting:
            waiting += _inner_layers(entry)
        found = [entry for entry in waiting if entry["config"].get("name") == stored.scope]
    return found[0] if len(found) == 1 else None


def _layer(name: str, weights: Datasets, entry: Config | None, settings: Config, version: str) -> KerasLayer:
    leaves = [_leaf(key) for key in weights]
    starts = [index for index, leaf in enumerate(leaves) if leaf == "kernel"]
    layer: Config = entry["config"] if entry else {}
    if entry is None:
        two_way = all(any(f"/{way}_" in key for key in weights) for way in ("forward", "backward"))
        forward, configs = layer, [[layer] * (len(starts) // (1 + two_way))] * (1 + two_way)
    else:
        two_way = entry["class_name"] == "Bidirectional"
        wrappers = [layer["layer"], layer.get("backward_layer") or layer["layer"]] if two_way else [entry]
        forward, configs = wrappers[0]["config"], [_cell_configs(name, wrapper) for wrapper in wrappers]
    expected = f"(kernel recurrent_kernel (bias )?){{{sum(map(len, configs))}}}"
    if not re.fullmatch(expected, " ".join([*leaves, ""])):
        raise ValueError(f"cannot convert {name!r}: no stock layer has the weights {listing(weights)}")
    arrays = [dataset[()] for dataset in weights.values()]
    cells = (arrays[start:end] for start, end in itertools.pairwise([*starts, None]))
    directions = [
        [
            _cell(label(name, i, way > 0), {**own, **settings}, next(cells), version)
            for i, own in enumerate(part)
        ]
        for way, part in enumerate(configs)
    ]
    given = {**forward, **layer, **settings}
    flags = (
        given.get("go_backwards", False),
        given.get("merge_mode", "concat"),
        given.get("return_sequences", True),
    )
    return KerasLayer(name, directions, *flags)


def _cell_configs(name: str, entry: Config) -> list[Config]:
    kind, config = entry["class_name"], entry["config"]
    if kind in ("RNN", "StackedRNNCells"):
        return [
            cell for part in config.get("cells") or [config["cell"]] for cell in _cell_configs(name, part)
        ]
    if not _CLASSES.fullmatch(kind):
        raise ValueError(f"cannot convert {name!r}: it is or holds a {kind}, whose maths is unknown")
    policy = config.get("dtype")
    policy = policy["config"]["name"] if isinstance(policy, dict) else policy
    # Keras wrote no reset_after until it had both forms of the GRU.
    return [{"reset_after": False, **config, "compute_dtype": policy and policy.removeprefix("mixed_")}]


def _cell(label: str, config: Config, weights: list[np.ndarray], version: str) -> KerasCell:
    features, width = weights[1].shape[-2:]
    gates = width // features
    if gates > 1 and len(weights) == 3 and weights[2].shape == (2 * width,):
        weights = _from_cudnn(weights, gates)
        config = {"activation": "tanh", "recurrent_activation": "sigmoid", **config, "reset_after": True}
    if gates == 3 and len(weights) == 3:
        config = {"reset_after": weights[2].ndim == 2, **config}
    options = list(ACTIVATION_OPTIONS)[: 1 + (gates > 1)]
    required = [*options, *["reset_after"] * (gates == 3), *["padding"] * (weights[1].ndim > 2)]
    if missing := [option for option in required if option not in config]:
        raise ValueError(
            f"the file does not record the {' or '.join(missing)} of {label}. Pass each to from_keras as the "
            "layer had it, and go_backwards or merge_mode too if they were set. The default activation is "
            "'tanh'. The default recurrent_activation is 'sigmoid' in TensorFlow 2 and from Keras 2.3, and "
            f"'hard_sigmoid' before that and in Keras 2's ConvLSTMs. Keras {version} wrote this file."
        )
    activations = {option: _activation(config[option], label, option, version) for option in options}
    return KerasCell(label, {**DEFAULTS, **config, **activations}, weights)


def _from_cudnn(weights: list[np.ndarray], gates: int) -> list[np.ndarray]:
    """`CuDNNLSTM` and `CuDNNGRU` keep two biases, and each gate's numbers in transposed order."""

    def restored(matrix: np.ndarray) -> np.ndarray:
        return np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(matrix, gates)])

    return [restored(weights[0]), restored(weights[1]), weights[2].reshape(2, -1)]


def _activation(value: Any, label: str, option: str, version: str) -> str | Function:
    if callable(value):
        return value
    if isinstance(value, dict) and (layer := layer_activation(value["class_name"], value["config"])):
        return layer
    if value == "hard_sigmoid" and int(version.split(".")[0]) < 3:
        return Activation("hard_sigmoid", 0.2, 0.5)
    if isinstance(value, str | None) and (value or "linear") in ACTIVATIONS:
        return ACTIVATIONS[value or "linear"]
    supported = f"{', '.join(ACTIVATIONS)}. For another, pass a JAX function as {option}= to from_keras."
    raise unsupported(label, option, value, supported)
