"""Record and replay, which every transform of a stream shares.

A transform first traces its function abstractly, to record how many keys one run draws at each site. It then
passes the counters of those sites to the real run as arrays, and adds the record to the stream's ledger.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from rnnkit.rng.stream import Draws, Stream, StreamError, StreamScope, StreamState, hold, temporary_stream

T = TypeVar("T")


def run_pure(function: Callable[..., T], state: StreamState, /, *args: Any, **kwargs: Any) -> tuple[T, Draws]:
    """The result of `function(stream, ...)` on a stream made from `state`, and the draws that it made."""
    with temporary_stream(state) as stream:
        return function(stream, *args, **kwargs), Draws.of(stream.ledger)


def count_draws(run: Callable[..., tuple[T, Draws]], scope: StreamScope, *args: Any) -> tuple[T, Draws]:
    """The shapes of a result and its draws. Nothing runs, and nothing is counted."""
    with jax.disable_jit(False):  # Else a long scan would be traced once for each iteration.
        return jax.eval_shape(run, scope.counting_state, *args)


def record_and_replay(
    stream: Stream,
    run: Callable[[StreamState], tuple[T, Draws]],
    times: int = 1,
    abstract_run: Callable[[StreamState], tuple[Any, Draws]] | None = None,
) -> T:
    """The result of `run`, which makes the draws that it reports `times` times over."""
    with hold(stream) as scope:
        if scope.counting:  # Counting again would double the traces at each level of nesting.
            result, draws = run(scope.counting_state)
        else:
            _, draws = abstract_run(scope.counting_state) if abstract_run else count_draws(run, scope)
            result, made = run(scope.state_for(draws))
            check_same(draws, made)
        scope.advance(draws, times)
    return result


def check_same(recorded: Draws, made: Draws) -> None:
    if made != recorded:
        raise StreamError(
            f"two traces of one function drew {dict(recorded.counts)} and {dict(made.counts)}. Its draws may "
            "depend on shapes and static arguments, but not on Python state that changes."
        )


def once_per_function(adapter: Callable[..., T]) -> Callable[..., Callable[..., T]]:
    """Turns `adapter(function, *args)` into `get(function)(*args)`: one callable for the function's life.

    JAX caches traces and compiled programs by a function's identity, so a new closure on each call would
    compile each time. The callable holds the function weakly: whoever calls it must keep that alive.
    """
    cache: dict[int, Callable[..., T]] = {}

    def get(function: Callable[..., Any]) -> Callable[..., T]:
        identity = id(function)
        if identity not in cache:
            reference = weakref.ref(function, lambda _: cache.pop(identity, None))

            def adapted(*args: Any, **kwargs: Any) -> T:
                return adapter(reference(), *args, **kwargs)

            adapted.__name__ = adapted.__qualname__ = getattr(function, "__name__", "function")
            cache[identity] = adapted
        return cache[identity]

    return get


_pure = once_per_function(run_pure)


def pure(function: Callable[..., T]) -> Callable[..., tuple[T, Draws]]:
    """`run_pure` of a function, with its signature, from which JAX matches argument names to numbers."""
    adapted: Any = _pure(function)
    adapted.__signature__ = inspect.signature(function)
    return adapted
