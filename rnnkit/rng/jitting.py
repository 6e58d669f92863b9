"""`jax.jit` for functions that draw from a stream."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from rnnkit.rng import lifting
from rnnkit.rng.stream import Stream

T = TypeVar("T")


def jit(function: Callable[..., T] | None = None, **options: Any) -> Callable[..., Any]:
    """`jax.jit` for `function(stream, ...)`. A cache hit advances the stream as a trace does.

    It takes the options of `jax.jit`. Argument numbers count the stream as 0. `in_shardings` may leave the
    stream out or give None for it. A new seed, step or counter compiles nothing again.
    """
    if function is None:
        return functools.partial(jit, **options)
    static = _positions(function, options, "static")
    if 0 in static | _positions(function, options, "donate"):
        raise ValueError(
            "argument 0 is the stream, which cannot be static or donated; count the others from 1"
        )
    if "out_shardings" in options:
        options["out_shardings"] = options["out_shardings"], None  # The record of draws holds no arrays.

    @functools.cache
    def jitted(num_args: int) -> Any:
        if "in_shardings" not in options:
            return jax.jit(lifting.pure(function), **options)
        count = len(set(range(1, num_args + 1)) - {position % (num_args + 1) for position in static})
        given = options["in_shardings"]
        shardings = tuple(given) if isinstance(given, tuple | list) else (given,) * count
        with_stream = (None, *shardings) if len(shardings) == count else shardings
        return jax.jit(lifting.pure(function), **dict[str, Any](options, in_shardings=with_stream))

    @functools.wraps(function, updated=())
    def call(stream: Stream, /, *args: Any, **kwargs: Any) -> T:
        compiled = jitted(len(args))
        return lifting.record_and_replay(
            stream,
            lambda state: compiled(state, *args, **kwargs),
            abstract_run=lambda state: compiled.eval_shape(state, *args, **kwargs),  # Cached by JAX.
        )

    return call


def _positions(function: Callable[..., Any], options: dict[str, Any], kind: str) -> set[int]:
    """The positions that `kind_argnums` and `kind_argnames` name."""
    numbers, names = (options.get(f"{kind}_{suffix}") for suffix in ("argnums", "argnames"))
    if numbers is not None:
        return {numbers} if isinstance(numbers, int) else set(numbers)
    names = [names] if isinstance(names, str) else list(names or ())
    parameters = inspect.signature(function).parameters.values()
    return {i for i, p in enumerate(parameters) if p.name in names and p.kind is p.POSITIONAL_OR_KEYWORD}
