"""Loops over windows of time, and the buffers that they read and write in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from rnnkit.core import validation

T = TypeVar("T")


def loop(body: Callable[[Array, int, T], T], carry: T, steps: int, length: int, descending: bool) -> T:
    """Calls `body(start, length, carry)` for windows of `length` from step 0 on, and for any shorter rest."""

    def run(carry: T, first: int, count: int, length: int) -> T:
        def iterate(state: tuple[Array, T], _: None) -> tuple[tuple[Array, T], None]:
            start, carry = state
            return (start + (-length if descending else length), body(start, length, carry)), None

        start = first + (count - 1) * length if descending else first
        return lax.scan(iterate, (jnp.int32(start), carry), length=count)[0][1] if count * length else carry

    count, rest = divmod(steps, length)
    for part in [(0, count, length), (steps - rest, 1, rest)][:: -1 if descending else 1]:
        carry = run(carry, *part)
    return carry


def allocate(one_step: PyTree, steps: int, after: Array, axis: int = 0) -> PyTree[Array]:
    """Buffers, to be overwritten, for `steps` of a pytree of `[*batch, n]` arrays or their types.

    They are filled from `after`, which has that form too. XLA then allocates them no sooner than it has
    `after`, where it would fill constants at the very start, and they are sharded and mapped like it.
    """
    # Given a slice, XLA would compute its source again, and keep that source's operands alive until then.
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


def allocate_like(arrays: PyTree, steps: int, after: Array, axis: int) -> PyTree[Array]:
    """`allocate`, for arrays that have time on `axis`."""
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(validation.without(a.shape, axis), a.dtype), arrays)
    return allocate(types, steps, after, axis)


def read_step(buffers: PyTree[Array], step: Array | int, axis: int = 0) -> PyTree[Array]:
    return jax.tree.map(lambda window: window.squeeze(axis), read(buffers, step, 1, axis))


def read(buffers: PyTree[Array], start: Array | int, length: int, axis: int = 0) -> PyTree[Array]:
    """`length` steps of each array. An array of a single step stands for all steps."""

    def window(buffer: Array) -> Array:
        size = 1 if buffer.shape[axis] == 1 else length
        return lax.dynamic_slice_in_dim(buffer, start, size, axis, allow_negative_indices=False)

    return jax.tree.map(window, buffers)


def write(buffers: T, windows: T, start: Array, axis: int = 0, column: int = 0) -> T:
    """Writes each window into its buffer, from that step and column on. It is in place once compiled."""

    def update(buffer: Array, window: Array) -> Array:
        corner = {buffer.ndim - 1: jnp.int32(column), axis: start}
        indices = [corner.get(index, jnp.int32(0)) for index in range(buffer.ndim)]
        return lax.dynamic_update_slice(buffer, window, indices, allow_negative_indices=False)

    return jax.tree.map(update, buffers, windows)
