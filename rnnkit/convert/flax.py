"""`from_flax`, which reads Flax's own recurrent modules, in Linen and in NNX."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, ElmanCell, GRUCell, LSTMCell
from rnnkit.convert import gates, reading
from rnnkit.convert.reading import Converted, Direction, floats, unsupported
from rnnkit.core.precision import common_dtype

if TYPE_CHECKING:
    from flax import linen, nnx

Module = Any
"""A module of either API. The two share their attributes, but no base class."""

_MATHS = "__call__", "initialize_carry"
_ACTIVATIONS: dict[str, tuple[Callable[..., jax.Array], ...]] = {
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic, jax.scipy.special.expit),
    "tanh": (jnp.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
}

# The dense layers of each cell, for the input and for the state. Both APIs have our gate order.
_FUSED = ("dense_i",), ("dense_h",)
_LINEN_LSTM = ("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")
_LINEN_DENSES = {
    "LSTMCell": _LINEN_LSTM,
    "OptimizedLSTMCell": _LINEN_LSTM,
    "GRUCell": (("ir", "iz", "in"), ("hr", "hz", "hn")),
    "SimpleCell": (("i",), ("h",)),
}
_LINEN_BIASED = "hi", "hf", "hg", "ho", "ir", "iz", "in", "hn", "i"
_NNX_DENSES = dict.fromkeys(_LINEN_DENSES, _FUSED) | {"LSTMCell": (("ii", "if_", "ig", "io"), _LINEN_LSTM[1])}


def from_flax(module: "linen.Module | nnx.Module", variables: Mapping[str, Any] | None = None) -> Converted:
    """Converts an `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, or an `RNN` or `Bidirectional`.

    With `reverse=True`, Flax returns its outputs last step first, unless `keep_order=True`. The result's
    outputs always line up with its inputs, and are 0 past each row's length.

    Args:
        module: A Linen or an NNX module.
        variables: For a Linen module that is not bound: its variables, or their `"params"`.

    Returns:
        The layer and its parameters.
    """
    # Until one of the two APIs is loaded, none of its modules exists.
    linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
    if nnx and isinstance(module, nnx.Module):
        if variables is not None:
            raise ValueError("an NNX module holds its own parameters, so variables must be None")
        cells = _cells(nnx, module)
        directions = [_read_nnx(nnx, cell, label) for label, cell in cells.items()]
    elif linen and isinstance(module, linen.Module):
        bound = _bind(module, variables)
        cells = _cells(linen, bound)
        directions = _read_linen(linen, bound, cells)
    else:
        raise TypeError(
            f"module must be a Linen or NNX module, got a {type(module).__name__}. Parameters alone do not "
            "tell a cell's activations: call from_flax(module, variables)."
        )
    return reading.assemble([directions], reverse=bool(getattr(module, "reverse", False)))


def _cells(api: ModuleType, module: Module) -> dict[str, Module]:
    """Returns the cell of each direction, under the name that messages call it by."""
    classes = [api.Bidirectional, api.RNN, *(getattr(api, name) for name in _LINEN_DENSES)]
    hint = "Pass the stock cell, RNN or Bidirectional that is inside it."
    base = reading.stock_class(module, classes, _MATHS, hint)
    if not issubclass(base, api.Bidirectional):
        cell = module.cell if base is api.RNN else module
        return {f"the {type(cell).__name__}": cell}
    if not _same_function(module.merge_fn, api.Bidirectional.merge_fn, arguments=2):
        remedy = "only concatenation. Convert it without merge_fn, and merge the outputs' halves yourself."
        raise unsupported("the Bidirectional", "merge_fn", module.merge_fn, remedy)
    cells = {}
    for name in ("forward_rnn", "backward_rnn"):
        reading.stock_class(getattr(module, name), [api.RNN], _MATHS)
        cells[f"{name}.cell"] = getattr(module, name).cell
    return cells


def _kind(api: ModuleType, cell: Module) -> str:
    return reading.stock_class(cell, [getattr(api, name) for name in _LINEN_DENSES], _MATHS).__name__


def _bind(module: Module, variables: object) -> Module:
    if variables is None:
        if module.scope is None:
            raise ValueError("a Linen module holds no parameters: call from_flax(module, variables)")
        return module
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must be a dict, got a {type(variables).__name__}")
    return module.bind({"params": variables.get("params", variables)})


def _read_linen(linen: ModuleType, module: Module, cells: Mapping[str, Module]) -> list[Direction]:
    def params_of(part: Module) -> dict[str, object]:
        params = linen.meta.unbox(part.variables.get("params", {}))
        return reading.flatten(params, "".join(f"{name}." for name in part.path))

    # A cell that was made in a parent's method keeps its parameters there, and not under its RNN.
    found = {key: value for part in (module, *cells.values()) for key, value in params_of(part).items()}
    kinds = {label: _kind(linen, cell) for label, cell in cells.items()}
    keys = {
        label: {
            f"{dense}.{leaf}": ".".join((*cell.path, dense, leaf))
            for denses in _LINEN_DENSES[kinds[label]]
            for dense in denses
            for leaf in (("kernel", "bias") if dense in _LINEN_BIASED else ("kernel",))
        }
        for label, cell in cells.items()
    }
    expected = dict.fromkeys(key for names in keys.values() for key in names.values())
    reading.check_keys("params", found, expected, "Pass the parameters of this module alone.")
    directions = []
    for label, cell in cells.items():
        arrays = {name: found[key] for name, key in keys[label].items()}
        kind = kinds[label]
        directions.append(_read_cell(cell, label, kind, cell.features, _LINEN_DENSES[kind], arrays))
    return directions


def _read_nnx(nnx: ModuleType, cell: Module, label: str) -> Direction:
    kind = _kind(nnx, cell)
    arrays = {}
    for name in (name for denses in _NNX_DENSES[kind] for name in denses):
        dense = getattr(cell, name)
        reading.stock_class(dense, [nnx.Linear], _MATHS)
        # Quantisation libraries work by replacing these. A dense layer's own dtype would be lost too.
        stock = nnx.Linear.__init__.__kwdefaults__ | {"dtype": cell.dtype}
        for option in ("dot_general", "promote_dtype", "preferred_element_type", "dtype"):
            if (value := getattr(dense, option)) != stock[option]:
                raise unsupported(f"{name} of {label}", option, value, "only what the cell itself would set")
        arrays[f"{name}.kernel"] = dense.kernel[...]
        if dense.bias is not None:
            arrays[f"{name}.bias"] = dense.bias[...]
    return _read_cell(cell, label, kind, cell.hidden_features, _NNX_DENSES[kind], arrays)


def _read_cell(
    source: Module,
    label: str,
    kind: str,
    features: int,
    denses: tuple[tuple[str, ...], ...],
    arrays: Mapping[str, object],
) -> Direction:
    cell = _make_cell(source, label, kind, features)
    width = cell.gates * features // len(denses[0])

    def joined(names: tuple[str, ...], leaf: str, *rows: int | None) -> np.ndarray:
        absent = np.zeros(width, common_dtype(arrays))
        keys = [f"{name}.{leaf}" for name in names]
        blocks = [floats(f"{key} of {label}", arrays.get(key, absent), *rows, width) for key in keys]
        return np.concatenate(blocks, axis=-1)

    first = f"{denses[0][0]}.kernel"
    in_features = len(floats(f"{first} of {label}", arrays[first], None, width))
    products = gates.Products(
        joined(denses[0], "kernel", in_features),
        joined(denses[1], "kernel", features),
        joined(denses[0], "bias"),
        joined(denses[1], "bias"),
    )
    weights = gates.merge(cell, products)
    if getattr(source, "residual", False):
        # The cell adds h inside its activation, which is what an identity in the recurrent kernel does.
        kernel = weights["recurrent_kernel"]
        if min(kernel.itemsize, np.dtype(source.dtype or kernel.dtype).itemsize) < 4:
            remedy = "to add an identity to the kernel for it, which half precision would round"
            raise unsupported(label, "residual", True, remedy)
        weights["recurrent_kernel"] = kernel + np.eye(features, dtype=kernel.dtype)
    dtype = None if source.dtype is None else np.dtype(source.dtype)
    return Direction(label, cell, weights, {"dtype": dtype})


def _make_cell(source: Module, label: str, kind: str, features: int) -> Cell:
    def activation(option: str, *choices: str) -> Any:
        function = getattr(source, option)
        for name in choices:
            if any(_same_function(function, known) for known in _ACTIVATIONS[name]):
                return name
        raise unsupported(label, option, function, f"only {' or '.join(choices)} there")

    if source.carry_init and np.any(source.carry_init(jax.random.key(0), (1, features), jnp.float32)):
        remedy = "an initial state of zeros. Convert a cell without it, and pass that state as initial_carry."
        raise unsupported(label, "carry_init", source.carry_init, remedy)
    if kind == "SimpleCell":
        return ElmanCell(features, activation=activation("activation_fn", "tanh", "relu"))
    activation("gate_fn", "sigmoid")
    activation("activation_fn", "tanh")
    return GRUCell(features) if kind == "GRUCell" else LSTMCell(features)


def _same_function(
    given: Callable[..., jax.Array], known: Callable[..., jax.Array], arguments: int = 1
) -> bool:
    """Compares the traced programs, which accepts a lambda around `known` but no approximation of it."""
    examples = [jax.ShapeDtypeStruct((2, 3, 5), np.float32)] * arguments
    return given is known or str(jax.make_jaxpr(given)(*examples)) == str(jax.make_jaxpr(known)(*examples))
