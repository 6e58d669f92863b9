"""Recognises the functions that a Flax module holds, however they are spelled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rnnkit.cells.activations import FUNCTIONS, Function

_ALIASES: dict[Function, str] = {
    jax.lax.logistic: "sigmoid",
    jax.scipy.special.expit: "sigmoid",
    jax.lax.tanh: "tanh",
    lambda x: jax.nn.gelu(x, approximate=False): "exact_gelu",
}


def mean(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first + second) / 2


_MERGES: list[tuple[str, Callable[..., Any]]] = [
    ("concat", lambda *both: jnp.concatenate(both, axis=-1)),
    ("sum", lambda first, second: first + second),
    ("mean", mean),
    ("sum", lambda first, second: second + first),
    ("sum", lambda *both: jnp.stack(both).sum(0)),
    ("sum", lambda *both: sum(both)),
    ("mean", lambda first, second: (first + second) * 0.5),
    ("mean", lambda first, second: 0.5 * (first + second)),
    ("mean", lambda first, second: 0.5 * first + 0.5 * second),
    ("mean", lambda first, second: first / 2 + second / 2),
    ("mean", lambda *both: jnp.stack(both).mean(0)),
    ("mean", lambda *both: jnp.stack(both, -1).mean(-1)),
]


class Activations:
    """Gives each activation of one conversion its name, or else the first function that had its maths."""

    def __init__(self) -> None:
        named = {function: name for name, function in FUNCTIONS.items()} | _ALIASES
        self._known: list[tuple[Function, str | Function]] = list(named.items())

    def __call__(self, function: Function, features: int) -> str | Function:
        for known, name in self._known:
            if _same_program(function, known, _example(features)):
                return name
        self._known.append((function, function))
        return function


def merge_name(function: Callable[..., jax.Array], features: int) -> str | None:
    """Returns our `merge` for a `merge_fn`, if there is one."""
    examples = [_example(features)] * 2
    return next((name for name, known in _MERGES if _same_program(function, known, *examples)), None)


def _example(features: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, 3, features), np.float32)


def _same_program(given: Callable[..., jax.Array], known: Callable[..., jax.Array], *types: object) -> bool:
    """Accepts a lambda around `known`, but no approximation of it."""

    def lowered(function: Callable[..., jax.Array]) -> str:
        return jax.jit(lambda *arrays: function(*arrays)).lower(*types).as_text()

    # Only the first text shows custom derivatives, and only the second the arrays that are closed over.
    return given is known or (
        str(jax.make_jaxpr(given)(*types)) == str(jax.make_jaxpr(known)(*types))
        and lowered(given) == lowered(known)
    )
