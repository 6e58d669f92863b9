"""Which steps are real, and how far into its sequence each one is. Arrays have a time axis and batch axes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.core.validation import Shape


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


def totals(start: Array, flags: Array | None, time_axis: int) -> Array:
    """Each row's `start`, plus its true flags up to and including each step. With no flags, for one step."""
    start = jnp.expand_dims(start, time_axis)
    return start if flags is None else start + jnp.cumsum(flags, time_axis, dtype=np.int32)


def resets_in_running_order(resets: Array, reverse: bool, time_axis: int) -> Array:
    """A reset at t cuts between t - 1 and t, so running backwards it comes before step t - 1."""
    if not reverse:
        return resets
    shift = [(-1, 1, 0) if axis == time_axis else (0, 0, 0) for axis in range(resets.ndim)]
    return lax.pad(resets, False, shift)


def truncations(every: int, mask: Array | None, shape: Shape, reverse: bool, time_axis: int) -> Array:
    """True at the steps that are run first after a boundary between groups of `every` real steps."""
    real = jnp.ones(shape, bool) if mask is None else mask
    before = positions(0, mask, shape, time_axis) + int(reverse)
    count = real.sum(time_axis, dtype=np.int32, keepdims=True)
    return real & (before % every == 0) & (before > 0) & (before < count)


def zero_padding(xs: Array, mask: Array | None) -> Array:
    """A select, because a product would let NaN through."""
    return xs if mask is None else jnp.where(mask[..., None], xs, 0)
