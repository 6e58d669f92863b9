"""Which steps are real, and how far into its sequence each one is. Arrays have a time axis and batch axes."""

import functools
import operator
from collections.abc import Iterable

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


def resets_in_running_order(resets: Array, mask: Array | None, reverse: bool, time_axis: int) -> Array:
    """A reset at t cuts between t - 1 and t, so running backwards it comes before step t - 1.

    A backward direction ignores a reset that has no real step before it, which would erase its final state.
    """
    if not reverse:
        return resets
    if mask is not None:
        resets &= positions(0, mask, mask.shape, time_axis) > 0
    shift = [(-1, 1, 0) if axis == time_axis else (0, 0, 0) for axis in range(resets.ndim)]
    return lax.pad(resets, False, shift)


def truncations(
    every: int, mask: Array | None, resets: Array | None, shape: Shape, reverse: bool, time_axis: int
) -> Array:
    """True at the steps that are run first after a boundary between groups of `every` real steps."""
    real = jnp.ones(shape, bool) if mask is None else mask
    # The number of real steps before the gap that each step is entered from.
    gaps = positions(0, mask, shape, time_axis) + (real.astype(np.int32) if reverse else 0)
    count = real.sum(time_axis, dtype=np.int32, keepdims=True)
    cuts = real & (gaps % every == 0) & (gaps > 0) & (gaps < count)
    if mask is None or resets is None:
        return cuts
    # After a reset on padding in the same gap, a cut would only stop the gradient of `reset_to`.
    done = count - gaps if reverse else gaps
    at_resets = jnp.where(resets_in_running_order(resets, mask, reverse, time_axis), done, -1)
    return cuts & (lax.cummax(at_resets, time_axis, reverse) < done)


def as_booleans(flags: Array | None) -> Array | None:
    return flags if flags is None or flags.dtype == bool else flags != 0


def invalid_rows(
    time_axis: int, flags: Iterable[Array | None], counts: Iterable[tuple[Array | None, int]]
) -> Array | None:
    """The rows with a value that would have been refused, had it not been traced. The time axis has size 1.

    `flags` must hold zeros and ones. Each of `counts` has only the batch axes, and comes with its largest
    allowed value. The result is None if the types alone rule out a bad value, as that of booleans does.
    """
    found = [((f != 0) & (f != 1)).any(time_axis) for f in flags if f is not None and f.dtype != bool]
    for values, most in counts:
        if values is not None and (limits := np.iinfo(values.dtype)).min < 0:
            found.append(values < 0)
        if values is not None and limits.max > most:
            found.append(values > values.dtype.type(most))
    return jnp.expand_dims(functools.reduce(operator.or_, found), time_axis) if found else None


def fill_with_nan(xs: Array, rows: Array) -> Array:
    """NaN in these rows. It multiplies, so that the gradient is NaN too and does not silently omit them."""
    return xs * jnp.where(rows[..., None], np.nan, 1).astype(xs.dtype)


def zero_padding(xs: Array, mask: Array | None) -> Array:
    """Zeroes the padded steps. It selects, because a product would let NaN through."""
    return xs if mask is None else jnp.where(mask[..., None], xs, 0)
