"""The `Ops` that a cell gets, on top of the executor that each back end supplies."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends import normalization
from rnnkit.cells import Gates, Ops, Weights
from rnnkit.core import products
from rnnkit.core.precision import Matmul


@dataclasses.dataclass
class Executor:
    """Each operation is just computed."""

    matmul: Matmul
    matrices: Weights

    def multiply(self, kind: str, name: str, rows: Array, gates: int) -> Gates:
        """`kind` is one of `products.KINDS`."""
        product = products.KINDS[kind](self.matmul, rows, self.matrix(name), gates)
        return tuple(jnp.split(product, gates, axis=-1))

    def matrix(self, name: str) -> Array:
        if name not in self.matrices:
            raise ValueError(
                f"the cell multiplies by {name!r}, but its matrices are {list(self.matrices)} here. Only "
                "update and output have any, under the names that arrange gives them."
            )
        return self.matrices[name]

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def tanh(self, x: Array) -> Array:
        return jnp.tanh(x)

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def normalize(self, x: Array) -> Array:
        return normalization.normalize(x)[0]


@dataclasses.dataclass(frozen=True)
class CellOps:
    """Applies recurrent dropout to the rows of each product, and hands the executor only real ones."""

    executor: Executor
    drop: Callable[[str, Array], Array] = lambda name, rows: rows
    used: list[str] = dataclasses.field(default_factory=list)

    def _multiply(self, kind: str, name: str, rows: Array, gates: int) -> Gates:
        self.used.append(name)
        rows = self.drop(name, rows)
        if not jnp.iscomplexobj(rows):
            return self.executor.multiply(kind, name, rows, gates)
        parts = (self.executor.multiply(kind, name, part, gates) for part in (rows.real, rows.imag))
        return tuple(map(lax.complex, *parts))

    def __getattr__(self, name: str) -> Any:
        if name in products.KINDS:
            return functools.partial(self._multiply, name)
        if not hasattr(Ops, name):
            raise AttributeError(f"ops has no {name!r}. Use JAX's own function, such as one of jax.numpy.")
        return getattr(self.executor, name)
