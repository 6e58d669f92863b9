"""Windows of time, in which the matmuls of one window run beside the steps of its neighbour."""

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


@dataclasses.dataclass(frozen=True)
class Cut:
    """Windows of one `length`, each named by its earliest step. First and last are as the forward pass runs.

    The last may overlap the one before it. Then its matmuls cover all of it, and only the steps that are
    left are run. With one length for all, XLA compiles each kernel once.
    """

    steps: int
    length: int
    reverse: bool

    @property
    def count(self) -> int:
        return math.ceil(self.steps / self.length)

    def ends(self) -> tuple[Array, Array]:
        """The first window and the last."""
        ends = jnp.int32(0), jnp.int32(self.steps - self.length)
        if self.count > 1:  # XLA would compile the kernels again with these constants in them.
            ends = lax.optimization_barrier(ends)
        return ends[::-1] if self.reverse else ends

    def after(self, start: Array) -> Array:
        """The next window. After the last, that is the last again."""
        if self.reverse:
            return jnp.maximum(start - self.length, 0)
        return jnp.minimum(start + self.length, self.steps - self.length)

    def offsets(self, *, last: bool) -> range:
        """The steps to run in a window, counted from its start."""
        left = self.steps - (self.count - 1) * self.length if last else self.length
        return range(left) if self.reverse else range(self.length - left, self.length)

    def loop(self, body: Callable[[Array, T], T], carry: T, *, backwards: bool) -> T:
        """Calls `body(start, carry)` for all windows but the last, `backwards` in the backward pass."""
        if self.count == 1:
            return carry
        run = windows.Run(len(self.offsets(last=True)) if self.reverse else 0, self.count - 1, self.length)
        return run.loop(lambda _, start, carry: body(start, carry), carry, self.reverse != backwards)

    def shared(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, traced and compiled once for the windows in the loop and the one outside it."""
        return function if self.count == 1 else hints.apart(function)


class Stepper:
    """Runs the steps of a window on `(carry, buffers)`.

    Args:
        step: `(start, offset, carry, given) -> (carry, results)`, where `given` is the same for a window.
        keep: `(start, offset, buffers, results) -> buffers`. It stores the stacked results of `unroll` steps,
            so a GPU launches one write for all of them.
    """

    def __init__(
        self,
        cut: Cut,
        step: Callable[..., tuple[Any, Any]],
        keep: Callable[..., Any],
        *,
        backwards: bool,
        unroll: int,
    ) -> None:
        self._cut, self._descending, self._unroll = cut, cut.reverse != backwards, unroll
        self._step, self._keep = hints.apart(step), hints.apart(keep, independent=True)

    def result_types(self, carry: Any, given: Any = None) -> Any:
        return jax.eval_shape(self._step, jnp.int32(0), jnp.int32(0), carry, given)[1]

    def run(self, start: Array, state: tuple[Any, Any], given: Any = None, *, last: bool) -> tuple[Any, Any]:
        offsets, reverse = self._cut.offsets(last=last), self._descending

        def block(size: int, first: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            def step(carry: Any, offset: Array) -> tuple[Any, Any]:
                return self._step(start, offset, carry, given)

            carry, buffers = state
            if size == 1:
                carry, results = step(carry, first)
                results = jax.tree.map(lambda result: result[None], results)
            else:
                within = first + jnp.arange(size, dtype=jnp.int32)
                carry, results = lax.scan(step, carry, within, reverse=reverse, unroll=True)
            return carry, self._keep(start, first, buffers, results)

        for run in windows.runs_of(self._unroll, len(offsets), reverse):
            loop = run._replace(first=offsets.start + run.first).loop
            state = hints.as_one_kernel(loop, block, state, reverse)
        return state
