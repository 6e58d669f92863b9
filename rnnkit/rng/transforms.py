"""JAX's control flow for functions that draw from a stream. Keys equal those of the plain Python code."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, PyTree

from rnnkit.core import validation
from rnnkit.rng import lifting
from rnnkit.rng.stream import Draws, Ledger, Stream, StreamState, hold

T = TypeVar("T")


def eval_shape(
    function: Callable[..., Any], stream: Stream, *args: Any, **kwargs: Any
) -> tuple[PyTree[jax.ShapeDtypeStruct], Ledger]:
    """The shapes of `function(stream, ...)` and the draws that it would make. It consumes none."""
    with hold(stream) as scope:
        result, draws = jax.eval_shape(lifting.pure(function), scope.counting_state, *args, **kwargs)
    return result, Ledger(draws.counts)


def remat(function: Callable[..., T] | None = None, **options: Any) -> Callable[..., Any]:
    """`jax.checkpoint` for `function(stream, ...)`. The recomputation gets the same keys.

    It takes the options of `jax.checkpoint`. Argument numbers count the stream as 0.
    """
    if function is None:
        return functools.partial(remat, **options)
    checkpointed = jax.checkpoint(lifting.pure(function), **options)

    @functools.wraps(function, updated=())
    def call(stream: Stream, /, *args: Any, **kwargs: Any) -> T:
        return lifting.record_and_replay(stream, lambda state: checkpointed(state, *args, **kwargs))

    return call


def scan(
    body: Callable[[Stream, T, PyTree], tuple[T, PyTree]],
    stream: Stream,
    init: T,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, PyTree]:
    """`lax.scan` for `body(stream, carry, x)`. Iterations draw in the order that they run."""

    def run(state: StreamState) -> tuple[tuple[T, PyTree], Draws]:
        (_, carry), (ys, draws) = lax.scan(_scan_body(body), (state, init), xs, length, reverse, unroll)
        return (carry, ys), draws

    # If neither argument gives a length, lax.scan raises its own error before the 0 below is used.
    lengths = (
        [operator.index(length)]
        if length is not None
        else [n for x in jax.tree.leaves(xs) for n in np.shape(x)[:1]]
    )
    return lifting.record_and_replay(stream, run, times=lengths[0] if lengths else 0)


@lifting.once_per_function
def _scan_body(body: Callable[..., Any], loop_state: tuple[StreamState, PyTree], x: PyTree) -> Any:
    state, carry = loop_state
    result, draws = lifting.run_pure(body, state, carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the body of rng.scan must return a pair (carry, y), got {result!r}")
    return (state.after(draws), result[0]), (result[1], draws)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _CheckedState:
    """A stream's state and the draws expected of each branch, whose results cannot report their own."""

    state: StreamState
    draws: tuple[Draws, ...]

    def run(self, index: int, function: Callable[..., T], *args: Any) -> T:
        result, made = lifting.run_pure(function, self.state, *args)
        lifting.check_same(self.draws[index], made)
        return result


def cond(
    predicate: Bool[Array, ""] | bool,
    if_true: Callable[..., T],
    if_false: Callable[..., T],
    stream: Stream,
    *operands: PyTree,
) -> T:
    """`lax.cond` for branches `(stream, *operands)`.

    Both branches start from the same counters. Each site then advances by the larger of their two counts,
    so later keys do not depend on which branch ran.
    """
    with hold(stream) as scope:
        each = tuple(
            lifting.count_draws(lifting.pure(branch), scope, *operands)[1] for branch in (if_true, if_false)
        )
        # A site's larger count sorts last, so the dict keeps it.
        most = Draws.of(dict(sorted(each[0].counts + each[1].counts)))
        checked = _CheckedState(scope.state_for(most), each)
        result = lax.cond(predicate, _true_branch(if_true), _false_branch(if_false), checked, *operands)
        scope.advance(most)
    return result


_true_branch = lifting.once_per_function(lambda branch, checked, *args: checked.run(0, branch, *args))
_false_branch = lifting.once_per_function(lambda branch, checked, *args: checked.run(1, branch, *args))


def while_loop(
    condition: Callable[[T], Bool[Array, ""]],
    body: Callable[[Stream, T], T],
    stream: Stream,
    init: T,
    *,
    max_steps: int,
) -> T:
    """`lax.while_loop` for `condition(value)` and `body(stream, value)`, stopped after `max_steps` at most.

    It reserves the draws of `max_steps` iterations, so later keys do not depend on how many ran.
    """
    validation.check_count("max_steps", max_steps)
    steps = validation.word("max_steps", max_steps)
    with hold(stream) as scope:
        _, draws = lifting.count_draws(lifting.pure(body), scope, init)
        start = steps, _CheckedState(scope.state_for(draws), (draws,)), init
        *_, result = lax.while_loop(_while_condition(condition), _while_body(body), start)
        scope.advance(draws, max_steps)
    return result


@lifting.once_per_function
def _while_condition(
    condition: Callable[[Any], Array], loop_state: tuple[Array, _CheckedState, PyTree]
) -> Array:
    steps_left, _, value = loop_state
    return (steps_left > 0) & condition(value)


@lifting.once_per_function
def _while_body(body: Callable[..., Any], loop_state: tuple[Array, _CheckedState, PyTree]) -> Any:
    steps_left, checked, value = loop_state
    value = checked.run(0, body, value)
    return steps_left - 1, _CheckedState(checked.state.after(*checked.draws), checked.draws), value
