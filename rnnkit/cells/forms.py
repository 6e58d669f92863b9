"""Back ends see one real vector for each row. This turns a cell's arrays into those vectors, and back."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rnnkit.cells.base import Cell, State, as_shape
from rnnkit.core.validation import Shape


class Form(NamedTuple):
    """What an array holds for each row. Flat, its real parts come before its imaginary parts."""

    shape: Shape
    is_complex: bool = False

    @property
    def units(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.units * (1 + self.is_complex)

    def flatten(self, array: Array) -> Array:
        batch_shape = array.shape[: array.ndim - len(self.shape)]
        flat = array if len(self.shape) == 1 else array.reshape(*batch_shape, self.units)
        return jnp.concatenate([flat.real, flat.imag], axis=-1) if self.is_complex else flat

    def restore(self, flat: Array) -> Array:
        if self.is_complex:
            flat = lax.complex(*jnp.split(flat, 2, axis=-1))
        return flat if len(self.shape) == 1 else flat.reshape(*flat.shape[:-1], *self.shape)


def of_state(cell: Cell, spatial_shape: Shape = ()) -> dict[str, Form]:
    initial = cell.initial_state()
    return {
        name: Form((*spatial_shape, *as_shape(shape)), jnp.iscomplexobj(initial.get(name, 0)))
        for name, shape in cell.state_features().items()
    }


def flatten(forms: dict[str, Form], state: State) -> State:
    return {name: form.flatten(state[name]) for name, form in forms.items()}


def restore(forms: dict[str, Form], state: State) -> State:
    return {name: form.restore(state[name]) for name, form in forms.items()}
