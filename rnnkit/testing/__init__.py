"""Assertions that a model gives one result however it is run. They need chex: install `rnnkit[testing]`.

Each raises `AssertionError` with the leaf that differs and the way of running that changed it. Integers,
booleans and keys must be equal. Floats may differ by rounding, except on a repeat: by `tolerance` times
the leaf's largest magnitude, where the default is 1e-2 for 16 bits, 1e-5 for 32 and 1e-10 for 64.
"""

from rnnkit.testing.cells import assert_valid_cell
from rnnkit.testing.invariance import (
    assert_repeatable,
    assert_same_across_devices,
    assert_same_across_implementations,
    assert_same_across_variants,
    assert_same_in_chunks,
    assert_same_in_microbatches,
)

__all__ = [
    "assert_repeatable",
    "assert_same_across_devices",
    "assert_same_across_implementations",
    "assert_same_across_variants",
    "assert_same_in_chunks",
    "assert_same_in_microbatches",
    "assert_valid_cell",
]
