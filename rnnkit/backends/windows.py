"""Loops over windows of time, and the buffers that they read and write in place."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.core import validation

T = TypeVar("T")


class Run(NamedTuple):
    """`windows` windows of `length` steps, the first of which starts at step `first`."""

    first: int
    windows: int
    length: int

    def loop(self, body: Callable[[int, Array, T], T], carry: T, reverse: bool) -> T:
        """Calls `body(length, first step, carry)` for each window, upwards or downwards."""

        def iterate(state: tuple[Array, T], _: None) -> tuple[tuple[Array, T], None]:
            start, carry = state
            return (start + (-self.length if reverse else self.length), body(self.length, start, carry)), None

        start = self.first + (self.windows - 1) * self.length if reverse else self.first
        return lax.scan(iterate, (jnp.int32(start), carry), length=self.windows)[0][1]


def runs_of(length: int, steps: int, reverse: bool) -> list[Run]:
    """Windows of `length` from step 0, and perhaps a shorter rest, in the order to run them."""
    count, rest = divmod(steps, length)
    runs = [run for run in (Run(0, count, length), Run(steps - rest, 1, rest)) if run.windows and run.length]
    return runs[::-1] if reverse else runs


def allocate(one_step: Any, steps: int, after: Array, axis: int = 0) -> Any:
    """Buffers, to be overwritten, for `steps` of a pytree of `[*batch, n]` arrays.

    They are filled from `after`, which has that form too. XLA then allocates them no sooner than it has
    `after`, where it would fill constants at the very start, and they are sharded and mapped like it.
    """
    # Of a slice, XLA would recompute the source, and keep that source's operands alive for it. Not of a sum.
    by_row = lax.stop_gradient(after).sum(-1)

    def buffer(index: int, leaf: Array) -> Array:
        # A cell may reshape what it records, so that its rows are not the batch's.
        fill = by_row if leaf.shape[: by_row.ndim] == by_row.shape else by_row.sum()
        shape = (*leaf.shape[:axis], steps, *leaf.shape[axis:])
        row_axes = validation.without(tuple(range(len(shape))), axis)[: fill.ndim]
        # With equal fills, XLA would fill one buffer more, and copy that.
        return lax.broadcast_in_dim((fill + index).astype(leaf.dtype), shape, row_axes)

    leaves, tree = jax.tree.flatten(one_step)
    return jax.tree.unflatten(tree, map(buffer, range(len(leaves)), leaves))


def allocate_like(arrays: Any, steps: int, after: Array, axis: int) -> Any:
    """`allocate`, for arrays that have time on `axis`."""
    one_step = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(validation.without(a.shape, axis), a.dtype), arrays
    )
    return allocate(one_step, steps, after, axis)


def read(buffers: Any, step: Array | int, axis: int = 0) -> Any:
    """One step of each array."""
    return jax.tree.map(
        lambda buffer: lax.dynamic_index_in_dim(buffer, step, axis, False, allow_negative_indices=False),
        buffers,
    )


def read_window(buffer: Array, start: Array, length: int, axis: int = 0) -> Array:
    """`length` steps from `start`, time-major."""
    window = lax.dynamic_slice_in_dim(buffer, start, length, axis, allow_negative_indices=False)
    return jnp.moveaxis(window, axis, 0)


def write_window(buffers: Any, windows: Any, start: Array, axis: int = 0) -> Any:
    """The inverse of `read_window`, for each array of a pytree. In place once compiled."""

    def write(buffer: Array, window: Array) -> Array:
        window = jnp.moveaxis(window, 0, axis)
        return lax.dynamic_update_slice_in_dim(buffer, window, start, axis, allow_negative_indices=False)

    return jax.tree.map(write, buffers, windows)
