"""Layer normalisation."""

from jax import Array, lax

EPSILON = 1e-5


def normalize(x: Array) -> tuple[Array, Array]:
    """The normalised rows, and each one's inverse standard deviation."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    scale = lax.rsqrt(variance + EPSILON)
    return centred * scale, scale
