"""Time in windows: long enough for efficient matmuls, short enough to keep their buffers small."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends.problem import Recurrence

T = TypeVar("T")

# A window of `steps` gives matmuls of `steps * batch size` rows.
_FEWEST_ROWS = 128  # With fewer, adding up the weight gradients costs a fair part of computing them.
_MOST_ROWS = 1024  # With more, matmuls get no faster and the buffers leave the cache.
_FEWEST_WINDOWS = 4
_WINDOWS = 8  # With this many, a window's buffers are small beside the tape.


class Run(NamedTuple):
    """`windows` windows of `length` steps, the first of which starts at step `first`."""

    first: int
    windows: int
    length: int

    def loop(self, body: Callable[[Array, T], T], carry: T, reverse: bool) -> T:
        """Calls `body(first step of the window, carry)` for each window."""
        return loop(self.windows, lambda i, carry: body(self.first + i * self.length, carry), carry, reverse)


def cut(recurrence: Recurrence, xs: Array, reverse: bool) -> list[Run]:
    """The windows that cover `xs`, in the order to run them: equal ones, and perhaps a shorter rest."""
    steps, rows = xs.shape[recurrence.time_axis], math.prod(xs.shape[:-1])
    if not isinstance(rows, int):  # A symbolic batch size, under jax.export.
        return [Run(0, 1, steps)]
    # Several windows need a second copy of the weight gradients, which few or short ones do not pay for.
    fewest = max(_FEWEST_ROWS, recurrence.cell.features)
    count = min(steps, round(rows / max(fewest, min(rows / _WINDOWS, _MOST_ROWS))))
    if count < _FEWEST_WINDOWS:
        return [Run(0, 1, steps)]
    # A rest compiles the loops a second time, so look for an even cut nearby.
    for near in sorted(
        range(max(_FEWEST_WINDOWS, math.ceil(0.6 * count)), math.ceil(1.5 * count)),
        key=lambda n: abs(n - count),
    ):
        if steps % near == 0:
            return [Run(0, near, steps // near)]
    length = math.ceil(steps / count)
    count, rest = divmod(steps, length)
    runs = [Run(0, count, length), *([Run(steps - rest, 1, rest)] if rest else [])]
    return runs[::-1] if reverse else runs


def loop(count: int, body: Callable[[Array, T], T], carry: T, reverse: bool) -> T:
    """Calls `body(index, carry)` for each index below `count`, upwards or downwards."""

    def step(state: tuple[Array, T], _: None) -> tuple[tuple[Array, T], None]:
        index, carry = state
        return (index + 1, body(count - 1 - index if reverse else index, carry)), None

    return lax.scan(step, (jnp.int32(0), carry), length=count)[0][1]


def allocate(one_step: Any, steps: int, after: Array, axis: int = 0) -> Any:
    """Buffers, to be overwritten, for `steps` of a pytree of `[*batch, n]` arrays.

    They are filled from `after`, which has that form too. XLA then allocates them no sooner than it has
    `after`, where it would fill constants at the very start, and they are sharded and mapped like it.
    """
    fill = jnp.expand_dims(lax.stop_gradient(after)[..., :1], axis)

    def buffer(leaf: Array) -> Array:
        return jnp.broadcast_to(fill.astype(leaf.dtype), (*leaf.shape[:axis], steps, *leaf.shape[axis:]))

    return jax.tree.map(buffer, one_step)


def read(buffers: Any, step: Array | int, axis: int = 0) -> Any:
    """One step of each array."""
    return jax.tree.map(
        lambda buffer: lax.dynamic_index_in_dim(buffer, step, axis, False, allow_negative_indices=False),
        buffers,
    )


def write(buffers: Any, values: Any, step: Array, axis: int = 0) -> Any:
    """Sets one step of each array, in place once compiled."""
    return jax.tree.map(lambda buffer, value: write_window(buffer, value[None], step, axis), buffers, values)


def read_window(buffer: Array, start: Array, length: int, axis: int = 0) -> Array:
    """`length` steps from `start`, time-major."""
    window = lax.dynamic_slice_in_dim(buffer, start, length, axis, allow_negative_indices=False)
    return jnp.moveaxis(window, axis, 0)


def write_window(buffer: Array, window: Array, start: Array, axis: int) -> Array:
    """The inverse of `read_window`."""
    window = jnp.moveaxis(window, 0, axis)
    return lax.dynamic_update_slice_in_dim(buffer, window, start, axis, allow_negative_indices=False)
