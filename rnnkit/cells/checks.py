"""Refuses a cell that breaks a rule of `Cell`, with an error that names the rule."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from rnnkit.cells.base import Cell, Gates, State, Weight, Weights, as_shape
from rnnkit.core import validation

_ROLES = "kernel", "recurrent_kernel", "bias", "ones", "zeros", "elementwise"
_TAKEN = {"states", "position", "segment", "replace", "like", "batch_shape"}  # By Carry and initialize_carry.


def check_declarations(cell: object) -> None:
    if not isinstance(cell, Cell):
        raise TypeError(f"cell must be an rnnkit cell, such as rnnkit.LSTMCell(256), got {cell!r}")
    kind = type(cell).__name__
    _check_identity(cell)
    _check_methods(cell)
    shapes = cell.state_features()
    if not shapes or shapes.keys() & _TAKEN:
        raise ValueError(
            f"{kind}.state_features() must name a part, and none of {sorted(_TAKEN)}, "
            f"but names {list(shapes)}"
        )
    if "h" not in shapes and type(cell).output is Cell.output:
        raise ValueError(f"{kind}.state_features() must name 'h', unless the cell defines output()")
    for name, shape in shapes.items():
        for size in as_shape(shape):
            validation.check_count(f"{kind}.state_features()[{name!r}]", size)
    for name, width in cell.side_features().items():
        validation.check_count(f"{kind}.side_features()[{name!r}]", width)
    validation.check_count(f"{kind}.output_features()", cell.output_features())
    if unknown := cell.initial_state().keys() - shapes.keys():
        raise ValueError(f"{kind}.initial_state() names {sorted(unknown)}, but the state has {list(shapes)}")
    if type(cell).weights is Cell.weights or ("kernel" in cell.weights(1) and not cell.spatial_axes()):
        validation.check_count(f"{kind}.gates", getattr(cell, "gates", None))
    weights = cell.weights(1)
    for name, weight in weights.items():
        _check_weight(f"{kind}.weights()[{name!r}]", weight, weights)


def _check_methods(cell: Cell) -> None:
    kind = type(cell).__name__
    for name in ("output", "output_features", "side_features", "spatial_axes", "state_features"):
        if not callable(value := getattr(cell, name)):
            raise TypeError(f"{kind}.{name} must be a method, but is {value!r}. Give a field another name.")
    for name in ("state_features", "initial_state", "side_features"):
        if not isinstance(declared := getattr(cell, name)(), Mapping):
            raise TypeError(f"{kind}.{name}() must return a dict, got {declared!r}")
    if not isinstance(axes := cell.spatial_axes(), int) or axes < 0:
        raise TypeError(f"{kind}.spatial_axes() must be a number of axes, got {axes!r}")


def _check_weight(name: str, weight: object, weights: dict[str, Weight]) -> None:
    if not isinstance(weight, Weight) or not isinstance(weight.block, tuple | list):
        raise TypeError(f"{name} must be a Weight with a shape as its block, got {weight!r}")
    validation.check_choice(f"the role of {name}", weight.role, _ROLES)
    validation.check_choice(f"the key_of of {name}", weight.key_of, (None, *weights))
    if weight.init is not None and not callable(weight.init):
        raise TypeError(f"the init of {name} must be a function of (key, shape, dtype), got {weight.init!r}")
    if weight.role == "recurrent_kernel" and len(weight.block) < 2:
        raise ValueError(f"{name} has the shape {weight.block}, but a 'recurrent_kernel' is a matrix")
    if not weight.block and weight.gates != 1:
        raise ValueError(f"{name} has no axis on which to join {weight.gates} gates")


def check_arranged(cell: Cell, weights: Weights) -> None:
    if wrong := [name for name, weight in weights.items() if not hasattr(weight, "dtype")]:
        raise ValueError(f"{type(cell).__name__}.arrange must return arrays, unlike {wrong}")


def check_matrices(cell: Cell, kernel: Array | None, matrices: Weights) -> None:
    kind = type(cell).__name__
    if kernel is not None and (kernel.ndim != 2 or kernel.shape[1] % cell.gates):
        raise ValueError(
            f"{kind}'s 'kernel' must be a matrix whose columns make {cell.gates} gates, but has the shape "
            f"{kernel.shape}. Under another name, the cell can apply it to the raw input itself."
        )
    if wrong := [name for name, m in (matrices | {"kernel": kernel}).items() if jnp.iscomplexobj(m)]:
        raise ValueError(
            f"{kind}'s matrices must be real, unlike {wrong}. Multiply by each of their two parts."
        )


@contextlib.contextmanager
def explaining_unknown_names(cell: Cell, vectors: Weights) -> Iterator[None]:
    """Says what a cell can read, in place of the bare `KeyError` for something else."""
    try:
        yield
    except KeyError as error:
        raise ValueError(
            f"{type(cell).__name__} reads {error}, but vectors has {list(vectors)} and the state has "
            f"{list(cell.state_features())}. A matrix is reached only through ops.dot unless its role is "
            "'elementwise', the layer applies 'kernel' and 'bias' itself, and "
            "use_bias=False removes the other biases: use vectors.get."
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
        hint = ". For a complex part, initial_state() needs a complex value, such as 0j."
        raise ValueError(
            f"{type(cell).__name__}.update must return a dict of arrays like its state, {types(state)}, "
            f"but returned {types(updated)}{hint * ('complex' in str(types(updated)))}"
        )


def check_output(cell: Cell, output: object, shape: validation.Shape, dtype: DTypeLike) -> None:
    if not isinstance(output, Array) or (output.shape, output.dtype) != (shape, dtype):
        got = f"{output.dtype}{list(output.shape)}" if isinstance(output, Array) else type(output).__name__
        raise ValueError(
            f"{type(cell).__name__}'s output must be {dtype}{list(shape)}, but is {got}. It is the "
            "state's 'h' unless the cell defines output(), and output_features() gives its width."
        )


def check_dropped(cell: Cell, multiplied: list[str]) -> None:
    if not (wanted := set(cell.recurrent_matrices())) or not wanted.issubset(multiplied):
        raise ValueError(
            f"recurrent dropout acts on {sorted(wanted)}, but {type(cell).__name__} multiplies by "
            f"{multiplied}. Override recurrent_matrices() with the names that multiply h."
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
