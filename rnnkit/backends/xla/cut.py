"""A sequence cut into windows of time, and the loop through one window's steps."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rnnkit.backends import windows
from rnnkit.backends.xla import hints

T = TypeVar("T")
Body = Callable[[Array, range, T], T]
"""`(start, offsets, carry) -> carry` runs a window's steps, which are at `offsets` from its `start`."""


@dataclasses.dataclass(frozen=True)
class Cut:
    """Windows of one `length`, each named by its earliest step. Their order is that of the forward pass.

    If they do not divide the steps, the last overlaps the one before it. Its matmuls cover all of it, and
    only the rest of the steps are run. With one length for all, XLA compiles each kernel once.
    """

    steps: int
    length: int
    reverse: bool

    @property
    def count(self) -> int:
        return math.ceil(self.steps / self.length)

    @property
    def first(self) -> Array:
        return self._start(self.steps - self.length if self.reverse else 0)

    @property
    def last(self) -> Array:
        return self._start(0 if self.reverse else self.steps - self.length)

    def after(self, start: Array) -> Array:
        """The next window. After the last, that is the last again."""
        if self.reverse:
            return lax.max(start - self.length, jnp.int32(0))
        return lax.min(start + self.length, jnp.int32(self.steps - self.length))

    def loop(self, body: Body[T], carry: T, *, backwards: bool = False) -> T:
        """Runs the windows that come before the rest, or in the backward pass after it."""
        if self.count == 1:
            return body(self.first, range(self.length), carry)
        whole, rest = divmod(self.steps, self.length)
        run = windows.Run(rest if self.reverse else 0, whole, self.length)
        return run.loop(lambda n, start, c: body(start, range(n), c), carry, self.reverse != backwards)

    def run_rest(self, body: Body[T], carry: T) -> T:
        if not (rest := self.steps % self.length):
            return carry
        return body(self.last, range(rest) if self.reverse else range(self.length - rest, self.length), carry)

    def shared(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, traced and compiled once for the windows in the loop and any outside it."""
        return function if self.count == 1 else hints.apart(function)

    def transposed(self, arrays: T) -> T:
        """Marks the transposed arrays that a shared function returns, so that each is copied once."""
        return arrays if self.count == 1 else hints.row_major(arrays)

    def _start(self, step: int) -> Array:
        # Without the barrier, XLA would compile the shared kernels again with the constant in them.
        return jnp.int32(step) if self.count == 1 else lax.optimization_barrier(jnp.int32(step))


class Stepper:
    """Runs the steps of a window on `(carry, buffers)`.

    Args:
        step: `(start, offset, given, carry) -> (carry, results)`, where `given` is the same for a window.
        keep: `(start, offset, buffers, results) -> buffers`. It stores the stacked results of `unroll` steps,
            so a GPU launches one write for all of them.
    """

    def __init__(
        self, step: Callable[..., Any], keep: Callable[..., Any], *, descending: bool, unroll: int
    ) -> None:
        self._step, self._keep = hints.apart(step), hints.apart(keep, independent=True)
        self._descending, self._unroll = descending, unroll

    def result_types(self, given: Any, carry: Any) -> Any:
        return jax.eval_shape(self._step, jnp.int32(0), jnp.int32(0), given, carry)[1]

    def run(self, start: Array, offsets: range, given: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        def step(carry: Any, offset: Array) -> tuple[Any, Any]:
            return self._step(start, offset, given, carry)

        def block(size: int, first: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, buffers = state
            if size == 1:
                carry, results = step(carry, first)
                results = jax.tree.map(lambda result: result[None], results)
            else:
                within = first + jnp.arange(size, dtype=jnp.int32)
                carry, results = lax.scan(step, carry, within, reverse=self._descending, unroll=True)
            return carry, self._keep(start, first, buffers, results)

        for run in windows.runs_of(self._unroll, len(offsets), self._descending):
            loop = run._replace(first=offsets.start + run.first).loop
            state = hints.as_one_kernel(loop, block, state, self._descending)
        return state
