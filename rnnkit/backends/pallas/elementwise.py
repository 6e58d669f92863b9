"""Runs a function of one unit of one row on whole tiles, in operations that Mosaic GPU can lower.

The function is traced with floats of shape `[1]` and flags of shape `[]`, which is how the rest of rnnkit
sees a cell of width 1 with no batch axis. So nothing in it needs to know how a kernel lays out its tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

NUMBER: Any = jax.ShapeDtypeStruct((1,), np.float32)
FLAG = jax.ShapeDtypeStruct((), np.bool_)


def trace(function: Callable[..., Any], *args: Any) -> tuple[Any, Any, Any]:
    """A jaxpr without dead code; whether it reads each leaf of `args`; and its variable for each result."""
    types = jax.tree.map(lambda leaf: FLAG if leaf.dtype == np.bool_ else NUMBER, args)
    closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
    jaxpr, read = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    return (
        jaxpr,
        _shaped_like(args, read),
        _shaped_like(results, jaxpr.outvars),
    )


def on_tiles(function: Callable[..., Any], *args: Any, shape: tuple[int, int], approximate: bool) -> Any:
    """`function(*args)` for each element of tiles of this shape. Leaves that it ignores may be types."""
    rules: dict[str, Callable[..., Array]] = {
        "add_any": lax.add,
        **dict.fromkeys(("broadcast_in_dim", "reshape", "reshard"), lambda tile: tile),
        "logistic": (lambda x: 0.5 * lax.tanh(0.5 * x) + 0.5) if approximate else _sigmoid,
        "tanh": lax.tanh if approximate else _tanh,
    }

    def evaluate(jaxpr: Any, tiles: Sequence[Array]) -> list[Array]:
        values = dict(zip(jaxpr.invars, tiles, strict=True))

        def read(atom: Any) -> Array:
            is_number = isinstance(atom, Literal)
            return jnp.full(shape, atom.val, atom.aval.dtype) if is_number else values[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
            if name == "jit":
                results = evaluate(equation.params["jaxpr"].jaxpr, operands)
            elif name in rules:
                results = [rules[name](*operands)]
            else:
                results = [equation.primitive.bind(*operands, **equation.params)]
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    jaxpr, read, results = trace(function, *args)
    leaves = zip(jax.tree.leaves(args), jax.tree.leaves(read), strict=True)
    return _shaped_like(results, evaluate(jaxpr, [leaf for leaf, is_read in leaves if is_read]))


def _shaped_like(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _sigmoid(x: Array, slope: float = 1) -> Array:
    # A division would compile to a subroutine with branches. These two are one instruction each.
    root = lax.rsqrt(1 + lax.exp2(x * (-slope * math.log2(math.e))))
    return root * root


def _tanh(x: Array) -> Array:
    # Near 0 the difference would cancel, and three terms of the series are exact to float32.
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return lax.select(square < 1 / 64, series, 1 - 2 * _sigmoid(x, -2))
