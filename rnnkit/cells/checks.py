"""Refuses a cell that breaks a rule of `Cell`, with an error that names the rule."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jax import Array

from rnnkit.cells.base import Cell, Gates, State, Weight, Weights
from rnnkit.core import validation

_ROLES = "kernel", "recurrent_kernel", "bias", "ones", "zeros"
_TAKEN = {"states", "position", "segment", "replace", "like", "batch_shape"}  # By Carry and initialize_carry.


def check_declarations(cell: object) -> None:
    if not isinstance(cell, Cell):
        raise TypeError(f"cell must be an rnnkit cell, such as rnnkit.LSTMCell(256), got {cell!r}")
    kind = type(cell).__name__
    _check_identity(cell)
    validation.check_count(f"{kind}.gates", getattr(cell, "gates", None))
    widths = cell.state_features()
    if "h" not in widths or widths.keys() & _TAKEN:
        raise ValueError(
            f"{kind}.state_features() must name 'h', the output, and none of {sorted(_TAKEN)}, "
            f"but names {list(widths)}"
        )
    for name, width in widths.items():
        validation.check_count(f"{kind}.state_features()[{name!r}]", width)
    if unknown := cell.initial_state().keys() - widths.keys():
        raise ValueError(f"{kind}.initial_state() names {sorted(unknown)}, but the state has {list(widths)}")
    weights = cell.weights(1)
    for name, weight in weights.items():
        if not isinstance(weight, Weight) or len(weight.block) not in (1, 2):
            raise TypeError(f"{kind}.weights()[{name!r}] must be a Weight of one or two axes, got {weight!r}")
        validation.check_choice(f"the role of {kind}.weights()[{name!r}]", weight.role, _ROLES)
        if weight.role == "recurrent_kernel" and len(weight.block) != 2:
            raise ValueError(f"{kind}.weights()[{name!r}] has one axis, but a 'recurrent_kernel' is a matrix")
    if "kernel" not in weights:
        raise ValueError(f"{kind}.weights() must have a 'kernel' for the input, but has {list(weights)}")


def check_arranged(cell: Cell, weights: Weights) -> None:
    if wrong := [name for name, weight in weights.items() if np.ndim(weight) not in (1, 2)]:
        raise ValueError(
            f"{type(cell).__name__}.arrange must return arrays of one or two axes, unlike {wrong}"
        )


@contextlib.contextmanager
def explaining_unknown_names(cell: Cell, vectors: Weights) -> Iterator[None]:
    """Says what a cell can read, in place of the bare `KeyError` for something else."""
    try:
        yield
    except KeyError as error:
        raise ValueError(
            f"{type(cell).__name__} reads {error}, but vectors has {list(vectors)} and the state has "
            f"{list(cell.state_features())}. A matrix is reached only through ops.dot, the layer applies "
            "'kernel' and 'bias' itself, and use_bias=False removes the other biases: use vectors.get."
        ) from error


def check_prepared(cell: Cell, products: Gates, prepared: Gates) -> None:
    expected, got = ([gate.shape for gate in gates] for gates in (products, prepared))
    if got != expected:
        raise ValueError(f"{type(cell).__name__}.prepare must keep the shapes {expected}, but returned {got}")


def check_update(cell: Cell, state: State, updated: object) -> None:
    def types(state: object) -> str | dict[str, str]:
        if not isinstance(state, dict) or not all(isinstance(part, Array) for part in state.values()):
            return f"a {type(state).__name__}"
        return {name: f"{part.dtype}{list(part.shape)}" for name, part in sorted(state.items())}

    if types(updated) != types(state):
        raise ValueError(
            f"{type(cell).__name__}.update must return a dict of arrays like its state, {types(state)}, "
            f"but returned {types(updated)}"
        )


def _check_identity(cell: Cell) -> None:
    """Equal cells share compiled programs, so equality has to cover every setting."""
    kind = type(cell)
    compared = {field.name for field in dataclasses.fields(cell) if field.compare}
    derived = {
        name for name in vars(cell) if isinstance(getattr(kind, name, None), functools.cached_property)
    }
    if hidden := vars(cell).keys() - compared - derived:
        raise TypeError(
            f"{kind.__name__} has the attributes {sorted(hidden)}, which its == ignores. Declare them as "
            "fields of a @dataclasses.dataclass(frozen=True)."
        )
    try:
        hash(cell)
    except TypeError as error:
        raise TypeError(
            f"{kind.__name__} must be hashable, and so can hold no list or array: {error}"
        ) from None
