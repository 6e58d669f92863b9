"""Brings numbers of any size into float16's range, by powers of two, which round nothing.

float16 has TF32's ten bits of mantissa in half the space, and only so do float32 weights fit on the chip.
With the largest of a group scaled into [2**14, 2**15), every member down to 2**-28 of it keeps all ten
bits, and a smaller one is off by at most 2**-39 of the largest.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MANTISSA_BITS, _BIAS = 23, 127  # Of float32.
_TARGET = 14


def factors(largest: Array) -> tuple[Array, Array]:
    """The scale for a group with this largest magnitude, and its inverse. Both are always finite."""
    exponent = lax.shift_right_logical(lax.bitcast_convert_type(largest, np.int32), np.int32(_MANTISSA_BITS))
    excess = lax.max(exponent & 0xFF, np.int32(_TARGET + 1)) - (_BIAS + _TARGET)
    return _power_of_two(-excess), _power_of_two(excess)


def largest_finite(array: Array, axis: int | None = None) -> Array:
    """An infinity or a NaN stays one under any scale, and must not cost the other members their bits."""
    return jnp.where(jnp.isfinite(array), jnp.abs(array), 0).max(axis)


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type(lax.shift_left(exponent + _BIAS, np.int32(_MANTISSA_BITS)), np.float32)
