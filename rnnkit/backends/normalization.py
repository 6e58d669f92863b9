"""Layer normalisation, and its derivative."""

import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5


def normalize(x: Array) -> tuple[Array, Array]:
    """The normalised rows, and each one's inverse standard deviation."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    # A constant row normalises to 0 at any scale. With EPSILON alone, each step of a run of zeros would
    # multiply the gradient by over 300, and a few of them would overflow it.
    scale = jnp.where(variance > 0, lax.rsqrt(variance + EPSILON), 1)
    return centred * scale, scale


def pull(result: tuple[Array, Array], d_y: Array) -> Array:
    """The cotangent of the argument of `normalize`, from its result and that of the normalised rows."""
    y, scale = result
    return scale * (d_y - d_y.mean(-1, keepdims=True) - y * (d_y * y).mean(-1, keepdims=True))
