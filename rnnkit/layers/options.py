"""Checks a layer's options, and works out what follows from them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from rnnkit import backends, parameters
from rnnkit.cells import Cell, checks, forms
from rnnkit.cells.forms import Form
from rnnkit.core import callers, merging, validation
from rnnkit.layers import dropout

if TYPE_CHECKING:
    from rnnkit.layers.rnn import RNN


def normalize(rnn: "RNN") -> None:
    """Fills in the defaults that depend on the cells, and gives each value one hashable spelling."""

    def store(name: str, value: Any) -> None:
        object.__setattr__(rnn, name, value)

    if isinstance(rnn.cell, list | tuple):
        if not rnn.cell:
            raise ValueError("a list of widths or cells needs one for each layer, but is empty")
        store("cell", tuple(rnn.cell))
    if rnn.num_layers is None:
        store("num_layers", len(rnn.cell) if isinstance(rnn.cell, tuple) else 1)
    validation.check_count("num_layers", rnn.num_layers)
    if rnn.num_layers != len(rnn.cells):
        raise ValueError(
            f"num_layers={rnn.num_layers}, but there are widths or cells for {len(rnn.cells)}. With a list, "
            "leave num_layers out, or pass None."
        )
    if isinstance(rnn.dropout_rate, list):
        store("dropout_rate", tuple(rnn.dropout_rate))
    if rnn.bias_init is None and len(defaults := set(map(default_bias_init, rnn.cells))) == 1:
        store("bias_init", defaults.pop())
    store("param_dtype", validation.float_dtype("param_dtype", rnn.param_dtype))
    if rnn.dtype is not None:
        store("dtype", validation.float_dtype("dtype", rnn.dtype))


def check(rnn: "RNN") -> None:
    for cell in rnn.cells:
        checks.check_declarations(cell)
    for name in ("bidirectional", "reverse", "residual", "use_bias"):
        validation.check_flag(name, getattr(rnn, name))
    _check_initializers(rnn)
    for name in ("truncate_every", "checkpoint_every"):
        if getattr(rnn, name) is not None:
            validation.check_count(name, getattr(rnn, name))
    validation.check_choice("implementation", rnn.implementation, (None, *backends.BACKENDS))
    validation.check_precision(rnn.precision)
    _check_stack(rnn)
    _check_dropout(rnn)


def _check_initializers(rnn: "RNN") -> None:
    roles = {weight.role for cell in rnn.cells for weight in cell.weights(1).values() if weight.init is None}
    defaults = {
        "kernel": [parameters.lecun_normal],
        "recurrent_kernel": [parameters.orthogonal],
        "bias": [jax.nn.initializers.zeros, parameters.noisy_bias],
    }
    for role, initializer in rnn.initializers.items():
        if not callable(initializer):
            raise TypeError(f"{role}_init must be a function of (key, shape, dtype), got {initializer!r}")
        if role not in roles and initializer not in defaults[role]:
            callers.warn(f"{role}_init does nothing, because {rnn.cell} has no weight for it to draw.")


def _check_stack(rnn: "RNN") -> None:
    merging.check(rnn.merge)
    if rnn.bidirectional and rnn.reverse:
        raise ValueError("bidirectional=True already runs in reverse; leave reverse=False")
    if rnn.residual and len(set(output_widths(rnn))) > 1:
        raise ValueError(
            "residual=True adds each later layer's input to its output, so all layers need one width, but "
            f"their outputs have {list(output_widths(rnn))} features"
        )
    if len(set(axes := [cell.spatial_axes() for cell in rnn.cells])) > 1:
        raise ValueError(f"the cells of a stack need the same number of spatial axes, but have {axes}")
    widths = side_features(rnn)
    for cell in rnn.cells:
        for name, width in cell.side_features().items():
            if width != widths[name]:
                raise ValueError(
                    f"all layers see one side input {name!r}, but their cells give it the widths {width} "
                    f"and {widths[name]}"
                )


def _check_dropout(rnn: "RNN") -> None:
    validation.check_choice("dropout_mode", rnn.dropout_mode, ("step", "sequence"))
    for name in ("input_dropout_rate", "recurrent_dropout_rate", "weight_dropout_rate", "zoneout_rate"):
        validation.check_rate(name, getattr(rnn, name))
    if not isinstance(rnn.dropout_rate, tuple):
        validation.check_rate("dropout_rate", rnn.dropout_rate)
    elif len(rnn.dropout_rate) != rnn.num_layers - 1:
        raise ValueError(
            f"dropout_rate needs one rate for each gap between layers, which is {rnn.num_layers - 1}, but "
            f"has {len(rnn.dropout_rate)}. Use input_dropout_rate before the first layer, and rng.dropout "
            "after the last."
        )
    else:
        for gap, rate in enumerate(rnn.dropout_rate):
            validation.check_rate(f"dropout_rate[{gap}]", rate)
    if rnn.dropout_rate and rnn.num_layers == 1:
        callers.warn(
            "dropout_rate acts between layers, so it does nothing with num_layers=1. For dropout on the "
            "input, use input_dropout_rate."
        )
    for name in ("recurrent_dropout_rate", "weight_dropout_rate"):
        if getattr(rnn, name) and not any(map(dropout.recurrent_kernels, rnn.cells)):
            raise ValueError(f"{name} needs a weight with the role 'recurrent_kernel'; {rnn.cell} has none")
    for cell in rnn.cells if rnn.recurrent_dropout_rate else ():
        if dropout.recurrent_kernels(cell) and "h" not in cell.state_features():
            raise ValueError(f"recurrent_dropout_rate acts on the state's 'h', and {cell} has none")


def default_bias_init(cell: Cell) -> parameters.Initializer:
    return parameters.noisy_bias if getattr(cell, "layer_norm", False) else jax.nn.initializers.zeros


def directions(rnn: "RNN") -> tuple[tuple[str, bool], ...]:
    """The name of each direction's parameters, and whether it runs in reverse."""
    return (
        (("forward", False), ("backward", True)) if rnn.bidirectional else (("forward", bool(rnn.reverse)),)
    )


def output_widths(rnn: "RNN") -> tuple[int, ...]:
    """Those of each layer, with its directions joined."""
    copies = 2 if rnn.bidirectional and rnn.merge == "concat" else 1
    return tuple(copies * cell.output_features() for cell in rnn.cells)


def input_widths(rnn: "RNN", in_features: int) -> tuple[int, ...]:
    return in_features, *output_widths(rnn)[:-1]


def input_rates(rnn: "RNN") -> tuple[float, ...]:
    """The dropout rate on the input of each layer."""
    rate = rnn.dropout_rate
    between = rate if isinstance(rate, Sequence) else [rate] * (rnn.num_layers - 1)
    return tuple(map(float, (rnn.input_dropout_rate, *between)))


def drops_by_example(rnn: "RNN") -> bool:
    """Whether the layer has masks that differ from one example to the next."""
    return bool(any(input_rates(rnn)) or rnn.recurrent_dropout_rate or rnn.zoneout_rate)


def side_features(rnn: "RNN") -> dict[str, int]:
    """The width of each side input that some layer reads."""
    return {name: width for cell in rnn.cells for name, width in cell.side_features().items()}


def state_forms(rnn: "RNN", spatial_shape: validation.Shape) -> list[dict[str, Form]]:
    """The parts of each of a carry's states."""
    return [forms.of_state(cell, spatial_shape) for cell in rnn.cells for _ in directions(rnn)]
