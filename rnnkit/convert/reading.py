"""Checks the weights that a reader finds, and assembles a layer from them."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnkit.cells import Cell, Weight
from rnnkit.convert.gates import Arrays
from rnnkit.core import validation
from rnnkit.core.precision import common_dtype, enabled
from rnnkit.layers.rnn import RNN
from rnnkit.parameters import Params

Converted = tuple[RNN, Params]

_MOST_LISTED = 24


@dataclasses.dataclass(frozen=True)
class Direction:
    """One direction of one layer."""

    source: str
    """The name that messages call it by."""
    cell: Cell
    weights: Arrays
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keywords of `RNN`, on which all directions must agree."""


def assemble(layers: Sequence[Sequence[Direction]], **options: Any) -> Converted:
    """Stacks these layers. Each has one direction, or two with the forward one first."""
    directions = [direction for layer in layers for direction in layer]
    first = directions[0]
    for layer in layers:
        check_same(
            "cell", {direction.source: direction.cell for direction in layer}, "directions of one layer"
        )
    check_same("number of directions", {layer[0].source: len(layer) for layer in layers})
    for name in first.options:
        check_same(name, {direction.source: direction.options[name] for direction in directions})
    options |= first.options
    param_dtype = common_dtype([direction.weights for direction in directions])
    if options.get("dtype") is not None and np.dtype(options["dtype"]) == param_dtype == np.float32:
        del options["dtype"]  # The result then equals the layer that a user would write.
    cells = tuple(layer[0].cell for layer in layers)
    rnn = RNN(
        cells if len(set(cells)) > 1 else first.cell,
        num_layers=len(layers),
        bidirectional=len(layers[0]) == 2,
        use_bias=any("bias" in direction.weights for direction in directions),
        param_dtype=param_dtype,
        **options,
    )
    layout = rnn.layout(first.weights["kernel"].shape[-2])
    params: Params = {name: {} for name in layout}
    for name, layer in zip(layout, layers, strict=True):
        for way, direction in zip(layout[name], layer, strict=True):
            params[name][way] = _parameters(direction, layout[name][way], param_dtype)
    return rnn, params


def _parameters(direction: Direction, layout: Mapping[str, Weight], dtype: np.dtype) -> dict[str, jax.Array]:
    arrays: dict[str, Any] = {}
    for name, weight in layout.items():
        # Only biases are ever absent, in a direction that has none beside one that has.
        array = direction.weights[name] if name in direction.weights else np.zeros(weight.shape)
        validation.check_shape(
            f"the {name} of {direction.source}", array.shape, weight.shape, "to fit the rest"
        )
        arrays[name] = to_jax(array.astype(dtype))
    return arrays


def to_jax(array: np.ndarray) -> Any:
    """Copies an array, whose source may go on training in place."""
    copy = np.array(array, order="C")
    # Without jax_enable_x64, a JAX array would round float64 for good.
    return jnp.asarray(copy) if enabled(copy.dtype) == copy.dtype else copy


def dropout_options(rates: Sequence[float], **if_any: Any) -> dict[str, Any]:
    """Returns the keywords of `RNN` for these rates, one for the input of each layer."""
    between = tuple(rates[1:]) if len(set(rates[1:])) > 1 else max(rates[1:], default=0.0)
    return {"input_dropout_rate": rates[0], "dropout_rate": between, **if_any} if any(rates) else {}


def floats(name: str, value: object, *shape: int | None) -> np.ndarray:
    """Returns `value` as a NumPy array of floats with this shape, where None is any size but 0."""
    if not isinstance(value, np.ndarray | jax.Array):
        raise TypeError(f"{name} must be an array, got a {type(value).__name__}")
    validation.float_dtype(f"the dtype of {name}", value.dtype)
    if value.ndim != len(shape) or not value.size:
        raise ValueError(f"{name} must have {len(shape)} axes, none empty, but has shape {value.shape}")
    expected = tuple(got if size is None else size for size, got in zip(shape, value.shape, strict=True))
    validation.check_shape(name, value.shape, expected, "to fit the rest of the layer")
    return np.asarray(value)


def check_same(
    what: str, values: Mapping[str, object], among: str = "layers and directions of one RNN"
) -> None:
    """Refuses layers or directions that differ in something of which an `RNN` has only one."""
    if len(set(values.values())) > 1:
        found = "; ".join(f"{source} has {value}" for source, value in values.items())
        raise ValueError(f"the {among} must have the same {what}, but {found}. Convert them one at a time.")


def check_keys(where: str, found: Collection[str], expected: Collection[str], hint: str = "") -> None:
    """Refuses a tree of weights with a key too many or too few."""
    faults = {
        "has the unknown keys": [key for key in found if key not in expected],
        "lacks the keys": [key for key in expected if key not in found],
    }
    if described := [f"{fault} {listing(keys)}" for fault, keys in faults.items() if keys]:
        raise ValueError(f"{where} {' and '.join(described)}. Found: {listing(found)}. {hint}".strip())


def check_convolution(source: str, window: Sequence[int], padding: object, **steps: Any) -> None:
    """Refuses a convolution that shrinks the image or leaves gaps. `steps` are strides or dilations."""
    if str(padding).lower() not in ("same", "valid" if max(window) == 1 else "same"):
        raise unsupported(source, "padding", padding, "only 'SAME' padding")
    for option, value in steps.items():
        if value is not None and np.any(np.not_equal(value, 1)):
            raise unsupported(source, option, value, "only 1 there")


def check_traceable(source: str, option: str, function: Callable[..., Any], features: int) -> None:
    """Refuses an activation that JAX cannot run, or that changes the shape or the type of its input."""
    example = jax.ShapeDtypeStruct((2, 3, features), np.float32)
    refusal = unsupported(source, option, function, "only JAX functions that keep the shape and dtype there")
    try:
        result = jax.eval_shape(lambda x: function(x), example)
    except Exception as error:  # The function is the user's, and may raise anything.
        raise refusal from error
    if (result.shape, result.dtype) != (example.shape, example.dtype):
        raise refusal


def stock_class(
    value: object,
    classes: Collection[type],
    methods: Iterable[str],
    hint: str = "",
    keeps_maths: Callable[[type, str], bool] = lambda cls, method: False,
) -> type:
    """Returns the first of `classes` that `value` is an instance of, unless it overrides one of `methods`.

    `keeps_maths` tells whether a subclass's version of a method is known to compute the same.
    """
    name = f"{type(value).__name__} of {type(value).__module__}"
    base = next((cls for cls in classes if isinstance(value, cls)), None)
    if base is None:
        known = ", ".join(cls.__name__ for cls in classes)
        raise ValueError(f"cannot convert a {name}: rnnkit knows the maths of {known}. {hint}".strip())
    for method in methods:
        owners = (cls for cls in type(value).__mro__ if method in vars(cls) and not keeps_maths(cls, method))
        in_use = getattr(next(owners, base), method, None)
        if method in vars(value) or in_use is not getattr(base, method, None):
            raise ValueError(
                f"cannot convert a {name}: it overrides {base.__name__}.{method}, so its maths is unknown. "
                f"{hint}".strip()
            )
    return base


def unsupported(source: str, option: str, value: object, supported: str) -> ValueError:
    """Makes the error for an option that changes the maths."""
    shown = getattr(value, "__name__", None) or repr(value)
    return ValueError(f"cannot convert {source} exactly: it has {option}={shown}, and rnnkit has {supported}")


def one_or_more(value: Any) -> Sequence[Any]:
    """Returns the layers of a stack, from a list or from one alone. An empty list is left to fail as one."""
    return value if isinstance(value, list | tuple) and value else [value]


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Joins nested dicts into one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def listing(names: Iterable[str]) -> str:
    """Lists names for a message, but not so many that a whole checkpoint would fill the screen."""
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more or "nothing"
