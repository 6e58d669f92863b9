"""The order of a pass's work: each window's steps, and its large matmuls before, after or beside them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import Array

from rnnkit.backends.xla import hints
from rnnkit.backends.xla.cut import Cut
from rnnkit.backends.xla.idle import Skipping

T = TypeVar("T")


class Forward(NamedTuple):
    """The stages that a window goes through, in order."""

    read: Callable[[Array], Any]
    """`start -> inputs`"""
    project: Callable[[Any], Any]
    """`inputs -> products`. Matmuls alone."""
    step: Callable[[Array, range, Any, Any], Any]
    """`(start, offsets, products, carry) -> carry`"""

    def in_turn(self, cut: Cut, skipping: Skipping, carry: T) -> T:
        def window(start: Array, offsets: range, carry: T) -> T:
            return self.step(start, offsets, self.project(self.read(start)), carry)

        return cut.run_rest(skipping(window), cut.loop(skipping(window), carry))

    def overlapped(self, cut: Cut, skipping: Skipping, carry: T) -> T:
        """Projects the next window during each one's steps."""

        def window(start: Array, offsets: range, both: tuple[Any, T]) -> tuple[Any, T]:
            inputs = self.read(cut.after(start))
            return hints.side_by_side(lambda: self.project(inputs), lambda: self.step(start, offsets, *both))

        products, carry = cut.loop(skipping(window), (self.project(self.read(cut.first)), carry))
        return cut.run_rest(skipping(lambda start, offsets, c: self.step(start, offsets, products, c)), carry)


class Backward(NamedTuple):
    """The stages that a window goes through, in order."""

    step: Callable[[Array, range, Any], Any]
    """`(start, offsets, carry) -> carry`"""
    factor: Callable[[Array, Any], tuple[Any, Any]]
    """`(start, carry) -> (factors, carry)`. Before any step, the factors add nothing."""
    multiply: Callable[[Any], Any]
    """`factors -> products`. Matmuls alone."""
    accumulate: Callable[[Array, Any, Any], Any]
    """`(start, products, totals) -> totals`"""

    def in_turn(self, cut: Cut, skipping: Skipping, carry: Any, totals: Any) -> tuple[Any, Any]:
        def window(start: Array, offsets: range, both: tuple[Any, Any]) -> tuple[Any, Any]:
            factors, carry = self.factor(start, self.step(start, offsets, both[0]))
            return carry, self.accumulate(start, self.multiply(factors), both[1])

        return cut.loop(skipping(window), cut.run_rest(skipping(window), (carry, totals)), backwards=True)

    def overlapped(self, cut: Cut, skipping: Skipping, carry: Any, totals: Any) -> tuple[Any, Any]:
        """During each window's steps, multiplies for the one that was just stepped through."""

        def window(start: Array, offsets: range, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            factors, carry, totals = state
            products, (factors, carry) = hints.side_by_side(
                lambda: self.multiply(factors), lambda: self.factor(start, self.step(start, offsets, carry))
            )
            return factors, carry, self.accumulate(cut.after(start), products, totals)

        state = *self.factor(cut.last, cut.run_rest(skipping(self.step), carry)), totals
        factors, carry, totals = cut.loop(skipping(window), state, backwards=True)
        return carry, self.accumulate(cut.first, self.multiply(factors), totals)
