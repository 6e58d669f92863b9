"""Time in windows: long enough for efficient matmuls, short enough to keep their buffers small."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit import sharding
from rnnkit.backends.problem import Recurrence

T = TypeVar("T")

# A window of `steps` gives matmuls of `steps * batch size` rows.
_FEWEST_ROWS = 128  # With fewer, adding up the weight gradients costs a fair part of computing them.
_MOST_ROWS = 1024  # With more, matmuls get no faster and the buffers leave the cache.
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
    # Several windows need a second copy of the weight gradients, which shorter ones would not pay for.
    fewest = max(_FEWEST_ROWS, 2 * recurrence.cell.features)
    count = min(steps, max(1, round(rows / max(fewest, min(rows / _WINDOWS, _MOST_ROWS)))))
    # A rest compiles the loops a second time, so look for an even cut nearby.
    for near in sorted(range(math.ceil(0.6 * count), math.ceil(1.5 * count)), key=lambda n: abs(n - count)):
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


def allocate(one_step: Any, steps: int, beside: Array, axis: int = 0) -> Any:
    """Buffers for `steps` of a pytree, that vary over the same devices as `beside`."""

    def buffer(leaf: Array) -> Array:
        # Not lax.empty, whose result vmap always treats as mapped.
        return jnp.zeros((*leaf.shape[:axis], steps, *leaf.shape[axis:]), leaf.dtype)

    return sharding.vary_like(jax.tree.map(buffer, one_step), beside)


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
