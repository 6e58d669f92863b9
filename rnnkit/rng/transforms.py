"""JAX's control flow for functions that draw from a stream. Keys equal those of the plain Python code."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from rnnkit.core import validation
from rnnkit.rng import lifting
from rnnkit.rng.stream import Draws, Ledger, Loan, Stream, lend

T = TypeVar("T")


def eval_shape(function: Callable[..., Any], stream: Stream, *args: Any, **kwargs: Any) -> tuple[Any, Ledger]:
    """The shapes of `function(stream, ...)` and the draws that it would make. It consumes none."""
    with lend(stream) as lender:
        result, draws = jax.eval_shape(lifting.pure(function), lender.blank, *args, **kwargs)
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
        return lifting.record_and_replay(stream, lambda loan: checkpointed(loan, *args, **kwargs))

    return call


def scan(
    body: Callable[[Stream, T, Any], tuple[T, Any]],
    stream: Stream,
    init: T,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, Any]:
    """`lax.scan` for `body(stream, carry, x)`. Iterations draw in the order that they run."""

    def drive(loan: Loan) -> tuple[tuple[T, Any], Draws]:
        (_, carry), (ys, draws) = lax.scan(_scan_body(body), (loan, init), xs, length, reverse, unroll)
        return (carry, ys), draws

    # Where there is no length to be had, lax.scan says why before this one is used.
    lengths = (
        [operator.index(length)]
        if length is not None
        else [n for x in jax.tree.leaves(xs) for n in np.shape(x)[:1]]
    )
    return lifting.record_and_replay(stream, drive, times=lengths[0] if lengths else 0)


@lifting.once_per_function
def _scan_body(body: Callable[..., Any], state: tuple[Loan, Any], x: Any) -> Any:
    loan, carry = state
    result, draws = lifting.run_pure(body, loan, carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the body of rng.scan must return a pair (carry, y), got {result!r}")
    return (loan.after(draws), result[0]), (result[1], draws)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Promise:
    """A loan with the draws that the function must make, where its results have no room to report them."""

    loan: Loan
    draws: tuple[Draws, ...]

    def keep(self, index: int, function: Callable[..., T], *args: Any) -> T:
        result, made = lifting.run_pure(function, self.loan, *args)
        lifting.check_same(self.draws[index], made)
        return result


def cond(
    predicate: Array | bool,
    if_true: Callable[..., T],
    if_false: Callable[..., T],
    stream: Stream,
    *operands: Any,
) -> T:
    """`lax.cond` for branches `(stream, *operands)`.

    Both branches start from the same counters. Each site then advances by the larger of their two counts,
    so later keys do not depend on which branch ran.
    """
    with lend(stream) as lender:
        each = tuple(
            lifting.rehearse(lifting.pure(branch), lender, *operands)[1] for branch in (if_true, if_false)
        )
        most = Draws.of(
            dict(sorted(each[0].counts + each[1].counts))
        )  # The larger count sorts last, and stays.
        promise = _Promise(lender.loan(most), each)
        result = lax.cond(predicate, _true_branch(if_true), _false_branch(if_false), promise, *operands)
        lender.replay(most)
    return result


_true_branch = lifting.once_per_function(lambda branch, promise, *args: promise.keep(0, branch, *args))
_false_branch = lifting.once_per_function(lambda branch, promise, *args: promise.keep(1, branch, *args))


def while_loop(
    condition: Callable[[T], Array],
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
    with lend(stream) as lender:
        _, draws = lifting.rehearse(lifting.pure(body), lender, init)
        start = steps, _Promise(lender.loan(draws), (draws,)), init
        *_, result = lax.while_loop(_while_condition(condition), _while_body(body), start)
        lender.replay(draws, max_steps)
    return result


@lifting.once_per_function
def _while_condition(condition: Callable[[Any], Array], state: tuple[Array, _Promise, Any]) -> Array:
    steps_left, _, value = state
    return (steps_left > 0) & condition(value)


@lifting.once_per_function
def _while_body(body: Callable[..., Any], state: tuple[Array, _Promise, Any]) -> Any:
    steps_left, promise, value = state
    value = promise.keep(0, body, value)
    return steps_left - 1, _Promise(promise.loan.after(*promise.draws), promise.draws), value
