"""Layer normalisation of several arrays as one, and its derivative."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from rnnkit.cells import Gates

EPSILON = 1e-5


def normalize(parts: Gates) -> tuple[Gates, Array]:
    """The normalised parts, and each row's inverse standard deviation."""
    joined = jnp.concatenate(parts, axis=-1)
    centred = joined - joined.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    # A constant row normalises to 0 at any scale. With EPSILON alone, each step of a run of zeros would
    # multiply the gradient by over 300, and a few of them would overflow it.
    scale = jnp.where(variance > 0, lax.rsqrt(variance + EPSILON), 1)
    return _split_like(centred * scale, parts), scale


def pull(result: tuple[Gates, Array], d_parts: Gates) -> Gates:
    """The cotangent of the argument of `normalize`, from its result and that of the normalised parts."""
    parts, scale = result
    y, d_y = jnp.concatenate(parts, axis=-1), jnp.concatenate(d_parts, axis=-1)
    d_x = scale * (d_y - d_y.mean(-1, keepdims=True) - y * (d_y * y).mean(-1, keepdims=True))
    return _split_like(d_x, parts)


def _split_like(joined: Array, parts: Gates) -> Gates:
    ends = list(itertools.accumulate(part.shape[-1] for part in parts))
    return tuple(jnp.split(joined, ends[:-1], axis=-1))
