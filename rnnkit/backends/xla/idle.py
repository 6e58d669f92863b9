"""Skips windows in which every row is padding, as when a batch is padded to a fixed length."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.interface import Recurrence, StepMasks
from rnnkit.backends.xla.cut import Body, Cut
from rnnkit.backends.xla.tuning import Tuning

T = TypeVar("T")
Skipping = Callable[[Body], Body]


def skipper(recurrence: Recurrence, tuning: Tuning, cut: Cut, schedule: StepMasks) -> Skipping:
    """Skips a body where neither its window nor `cut.after` it would change a state.

    A skipped window's outputs and input gradients are left unwritten. The layer zeroes both on padding.
    What is carried past a skip also came from padding: the projection of zeros, or factors that add nothing.
    """
    # With several devices the rows may be sharded, and looking at all of them would take a collective.
    if (
        schedule.mask is None
        or recurrence.outputs_state
        or not tuning.skips_padding
        or cut.count == 1
        or jax.device_count() > 1
    ):
        return lambda body: body
    busy = schedule.mask if schedule.resets is None else schedule.mask | schedule.resets

    @cut.shared
    def is_needed(*starts: Array) -> Array:
        this, following = (windows.read_window(busy, start, cut.length) for start in starts)
        return (this | following).any()

    def skipping(body: Body[T]) -> Body[T]:
        def run_if_needed(start: Array, offsets: range, carry: T) -> T:
            needed = _any(is_needed(start, cut.after(start)))
            return lax.cond(needed, lambda carry: body(start, offsets, carry), lambda carry: carry, carry)

        return run_if_needed

    return skipping


@jax.custom_batching.custom_vmap
def _any(flags: Array) -> Array:
    """Also over the lanes of a `vmap`, where a `cond` that differs between them would copy every buffer."""
    return flags.any()


@_any.def_vmap
def _(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any(flags), False
