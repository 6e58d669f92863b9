"""Which steps are real, and how far into its sequence each one is. Arrays have a time axis and batch axes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.shapes import Shape


def within_lengths(
    flags: Array | None, seq_lengths: Array | None, shape: Shape, time_axis: int
) -> Array | None:
    """`flags`, false from each row's length on. None stands for all true."""
    if seq_lengths is None:
        return flags
    lengths = jnp.expand_dims(jnp.maximum(seq_lengths, 0), time_axis)
    unsigned = np.uint64 if lengths.dtype.itemsize > 4 else np.uint32  # Holds every length and every step.
    within = positions(0, None, shape, time_axis).astype(unsigned) < lengths.astype(unsigned)
    return within if flags is None else flags & within


def positions(start: Array | int, mask: Array | None, shape: Shape, time_axis: int) -> Array:
    """Each row's `start`, plus the number of real steps before each step."""
    if mask is None:
        before = lax.broadcasted_iota(np.int32, shape, time_axis)
    else:
        real = mask.astype(np.int32)
        before = jnp.cumsum(real, time_axis, dtype=np.int32) - real
    return before + (jnp.expand_dims(start, time_axis) if jnp.ndim(start) else start)


def zero_padding(xs: Array, mask: Array | None) -> Array:
    """A select, because a product would let NaN through."""
    return xs if mask is None else jnp.where(mask[..., None], xs, 0)
