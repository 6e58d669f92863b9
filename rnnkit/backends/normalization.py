"""Layer normalisation, and its derivative."""

from jax import Array, lax

EPSILON = 1e-5


def normalize(x: Array) -> tuple[Array, Array]:
    """The normalised rows, and each one's inverse standard deviation."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    scale = lax.rsqrt(variance + EPSILON)
    return centred * scale, scale


def pull(result: tuple[Array, Array], d_y: Array) -> Array:
    """The cotangent of the argument of `normalize`, from its result and that of the normalised rows."""
    y, scale = result
    return scale * (d_y - d_y.mean(-1, keepdims=True) - y * (d_y * y).mean(-1, keepdims=True))
