"""Evaluates a step program on whole tiles, in operations that Mosaic GPU can lower.

The program is traced with floats of shape `[1]` and flags of shape `[]`, which is how the rest of rnnkit
sees a cell of width 1 with no batch axis. So no cell needs to know how a kernel lays out its tiles.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from rnnkit.backends.autodiff import graph


def walker(shape: tuple[int, int], approximate_tanh: bool) -> graph.Walker:
    """A walker that applies each operation to every element of tiles of this shape."""
    rules: dict[str, Callable[..., Array]] = {
        "add_any": lax.add,
        **dict.fromkeys(("broadcast_in_dim", "reshape", "reshard"), lambda tile: tile),
        "logistic": (lambda x: 0.5 * lax.tanh(0.5 * x) + 0.5) if approximate_tanh else _sigmoid,
        "tanh": lax.tanh if approximate_tanh else _tanh,
    }

    def apply(equation: JaxprEqn, *tiles: Array) -> Array:
        rule = rules.get(equation.primitive.name)
        return rule(*tiles) if rule else graph.bind(equation, *tiles)

    return graph.Walker(apply, lambda value: jnp.full(shape, value.constant, value.type.dtype))


def _sigmoid(x: Array, slope: float = 1) -> Array:
    # A division would compile to a subroutine with branches, where rsqrt and exp2 are one instruction each.
    root = lax.rsqrt(1 + lax.exp2(x * (-slope * math.log2(math.e))))
    return root * root


def _tanh(x: Array) -> Array:
    # Near 0 the difference would cancel, and three terms of the series are exact to float32.
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return lax.select(square < 1 / 64, series, 1 - 2 * _sigmoid(x, -2))
