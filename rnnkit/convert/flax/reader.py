"""`from_flax`, which takes a module apart into layers and cells, and finds the arrays of each cell."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from rnnkit.convert import reading
from rnnkit.convert.flax import LINEN_BIASED, LINEN_DENSES, NNX_DENSES, Module, functions, search
from rnnkit.convert.flax.cells import FlaxCell
from rnnkit.convert.reading import Converted, Direction, unsupported
from rnnkit.core import validation

if TYPE_CHECKING:
    from flax import linen, nnx

Variables = Mapping[Any, Any] | None

_MATHS = "__call__", "initialize_carry"
_LINEN, _NNX = "flax.linen", "flax.nnx"


class _Part(NamedTuple):
    """One layer of a stack, or the dropout before one, as a module that holds its parameters."""

    api: ModuleType
    module: Module
    place: str
    """Where it is in the stack, for messages."""
    found: str
    """The listing of the recurrent layers in what the caller passed, for messages."""


def from_flax(
    module: "linen.Module | nnx.Module | Sequence[linen.Module | nnx.Module]",
    variables: Variables | Sequence[Variables] = None,
    *,
    moments: bool = False,
) -> Converted:
    """Converts a stock cell, or an `RNN` or a `Bidirectional` of such cells.

    The cells are `LSTMCell`, `OptimizedLSTMCell`, `GRUCell`, `SimpleCell` and Linen's `ConvLSTMCell`.
    A list or a `Sequential` of layers, from the bottom up, becomes one stack. For a whole model or its
    variables, the error lists the recurrent layers, and the call that converts each.

    With `reverse=True`, Flax returns its outputs last step first, unless `keep_order=True`. The result's
    outputs always line up with its inputs, and are 0 past each row's length.

    Args:
        module: A Linen or an NNX module, or a list of them.
        variables: For a Linen module that is not bound: its variables, or their `"params"`. For an NNX
            module, a state to read in place of its own. For a list of modules, a list of those.
        moments: `variables` holds gradients or an optimiser's averages of them, such as Adam's `mu` or `nu`.
            These move as the parameters do, but no constant is folded into them and no two are added.

    Returns:
        The layer, and its parameters or their moments.
    """
    validation.check_flag("moments", moments)
    activations = functions.Activations()
    layers: list[Sequence[Direction]] = []
    rates: dict[int, float] = {}
    parts = list(_parts(module, variables))
    for part in parts:
        if isinstance(part.module, part.api.Dropout) and len(layers) not in rates and part is not parts[-1]:
            rates[len(layers)] = _dropout_rate(part)
            continue
        layers.append(_read_layer(part, activations, moments))
        if layers[-1][0].options["reverse"] and not part.module.keep_order and part is not parts[-1]:
            remedy = "each layer's outputs in the order of its inputs, as keep_order=True gives them"
            raise unsupported(f"the RNN{part.place}", "reverse", True, remedy)
    wrappers = [part for part in parts if hasattr(part.module, "time_major")]
    reading.check_same("time_major", {f"the RNN{part.place}": part.module.time_major for part in wrappers})
    return reading.assemble(layers, **reading.dropout_options([rates.get(i, 0) for i in range(len(layers))]))


def _parts(module: Any, variables: Any, place: str = "", found: str = "") -> Iterator[_Part]:
    if isinstance(module, list | tuple) and module:
        each = [None] * len(module) if variables is None else variables
        if not isinstance(each, list | tuple) or len(each) != len(module):
            raise ValueError(
                f"for a list of modules, variables must be a list of {len(module)}, one for each. "
                f"{search.in_variables(variables)}".strip()
            )
        for index, (part, given) in enumerate(zip(module, each, strict=True)):
            yield from _parts(part, given, f" of layer {index}{place}", found)
        return
    # Until one of the two APIs is loaded, none of its modules exists.
    apis = filter(None, map(sys.modules.get, (_LINEN, _NNX)))
    if (api := next((api for api in apis if isinstance(module, api.Module)), None)) is None:
        found = found or search.in_variables(module if variables is None else variables)
        raise (ValueError if found else TypeError)(
            f"module{place} must be a Linen or NNX module, got a {type(module).__name__}. Parameters alone "
            f"do not tell a cell's activations: call from_flax(module, variables). {found}".strip()
        )
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"variables{place} must be a dict, got a {type(variables).__name__}")
    if api.__name__ == _NNX:
        found = found or search.in_nnx_model(api, module)
        module = module if variables is None else _with_state(api, module, variables)
    elif variables is not None:
        found = search.in_variables(variables)
        module = module.bind({"params": variables.get("params", variables)})
    elif module.scope is not None:
        found = found or search.in_variables(module.variables)
    elif not isinstance(module, api.Dropout):
        raise ValueError("a Linen module holds no parameters: call from_flax(module, variables)")
    if isinstance(module, api.Sequential):
        _stock_class(module, [api.Sequential], found)
        yield from _parts(list(module.layers), None, place, found)
    else:
        yield _Part(api, module, place, found)


def _with_state(nnx: ModuleType, module: Module, state: Mapping[Any, Any]) -> Module:
    """Returns a copy of an NNX module, with the parameters of `state`."""
    given = reading.flatten(nnx.to_pure_dict(state) if isinstance(state, nnx.State) else state)
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    expected = reading.flatten(nnx.to_pure_dict(params))
    hint = "For an NNX module, variables must be None, or a state of that module alone."
    reading.check_keys("variables", given, [*expected, *(given.keys() & reading.flatten(rest))], hint)
    replaced = nnx.map_state(lambda path, param: param.replace(given[".".join(map(str, path))]), params)
    return nnx.merge(graph, replaced, rest)


def _stock_class(module: Module, classes: list[type], hint: str = "") -> type:
    if type(module).__name__.startswith("Scan"):
        hint = "nn.scan hides its direction: pass the plain cell, or an RNN of it, with the same parameters."
    return reading.stock_class(module, classes, _MATHS, hint, _is_remat_or_jit)


def _is_remat_or_jit(cls: type, method: str) -> bool:
    """Tells whether Linen made this class with one of the two transforms that leave the maths alone."""
    base = cls.__mro__[1]
    wraps_base = inspect.unwrap(getattr(cls, method)) is inspect.unwrap(getattr(base, method, cls))
    return wraps_base and cls.__name__ in (f"Checkpoint{base.__name__}", f"Jit{base.__name__}")


def _dropout_rate(part: _Part) -> float:
    _stock_class(part.module, [part.api.Dropout])
    if dims := part.module.broadcast_dims:
        remedy = "dropout_mode for that. Leave the Dropout out, and set the options on the result."
        raise unsupported(f"the Dropout{part.place}", "broadcast_dims", dims, remedy)
    # In NNX, eval() sets this attribute. In Linen it turns the layer off for good.
    return 0 if part.api.__name__ == _LINEN and part.module.deterministic else part.module.rate


def _read_layer(part: _Part, activations: functions.Activations, moments: bool) -> list[Direction]:
    api, module = part.api, part.module
    is_linen = api.__name__ == _LINEN
    denses = LINEN_DENSES if is_linen else NNX_DENSES
    classes = [getattr(api, name) for name in denses]
    hint = part.found or "Pass the stock cell, RNN or Bidirectional that is inside it."
    base = _stock_class(module, [api.Bidirectional, api.RNN, *classes], hint)
    if base is api.Bidirectional:
        sources = {}
        for name in ("forward_rnn", "backward_rnn"):
            _stock_class(getattr(module, name), [api.RNN])
            sources[f"{name}.cell"] = getattr(module, name).cell
    else:
        source = module.cell if base is api.RNN else module
        sources = {f"the {type(source).__name__}": source}
    cells = []
    for label, source in sources.items():
        kind = _stock_class(source, classes).__name__
        features = source.features if is_linen else source.hidden_features
        cells.append(FlaxCell(api, source, label + part.place, kind, features, denses[kind]))
    options: dict[str, Any] = {"reverse": bool(getattr(module, "reverse", False))}
    if base is api.Bidirectional:
        options["merge"] = functions.merge_name(module.merge_fn, cells[0].features)
        if options["merge"] is None:
            remedy = "concatenation, the sum and the mean. Convert it without merge_fn, and merge the halves."
            raise unsupported(f"the Bidirectional{part.place}", "merge_fn", module.merge_fn, remedy)
    converted = [cell.convert(activations) for cell in cells]
    arrays = _linen_arrays(part, cells) if is_linen else map(_nnx_arrays, cells)
    return [
        cell.read(ours, own, moments, options)
        for cell, ours, own in zip(cells, converted, arrays, strict=True)
    ]


def _linen_arrays(part: _Part, cells: list[FlaxCell]) -> list[dict[str, object]]:
    # A cell that was made in a parent's method keeps its parameters there, and not under its RNN.
    found: dict[str, object] = {}
    for holder in (part.module, *(cell.module for cell in cells)):
        params = part.api.meta.unbox(holder.variables.get("params", {}))
        found |= reading.flatten(params, "".join(f"{name}." for name in holder.path))
    keys = [
        {
            f"{dense}.{leaf}": ".".join((*cell.module.path, dense, leaf))
            for dense in (*cell.denses[0], *cell.denses[1])
            for leaf in (
                ("kernel", "bias")
                if dense in LINEN_BIASED and getattr(cell.module, "use_bias", True)
                else ("kernel",)
            )
        }
        for cell in cells
    ]
    expected = dict.fromkeys(key for names in keys for key in names.values())
    hint = f"Pass the parameters of this module alone. {part.found}"
    reading.check_keys(f"params{part.place}", found, expected, hint)
    return [{name: found[key] for name, key in names.items()} for names in keys]


def _nnx_arrays(cell: FlaxCell) -> dict[str, object]:
    arrays = {}
    for name in (*cell.denses[0], *cell.denses[1]):
        dense = getattr(cell.module, name)
        reading.stock_class(dense, [cell.api.Linear], _MATHS)
        # Quantisation libraries work by replacing these. A dense layer's own dtype would be lost too.
        stock = cell.api.Linear.__init__.__kwdefaults__ | {"dtype": cell.module.dtype}
        for option in ("dot_general", "promote_dtype", "preferred_element_type", "dtype"):
            if (value := getattr(dense, option)) != stock[option]:
                raise unsupported(f"{name} of {cell.label}", option, value, "only what the cell would set")
        arrays[f"{name}.kernel"] = dense.kernel[...]
        if dense.bias is not None:
            arrays[f"{name}.bias"] = dense.bias[...]
    return arrays
