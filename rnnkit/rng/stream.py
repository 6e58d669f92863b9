"""The stream of keys for one training step, and its ledger of draws."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Integer, PRNGKeyArray

from rnnkit.core import validation
from rnnkit.rng import auditing, bits

_LARGEST = 2**32 - 1

_RAW_TRANSFORM = (
    "a raw JAX or Flax transform, whose Python body does not run once per execution, so draws would be "
    "repeated or lost. Use rng.jit, rng.scan, rng.remat, rng.cond or rng.while_loop; or draw the keys "
    "outside and pass them in; or pass (seed, step) in and make the Stream inside."
)


class StreamError(ValueError):
    """A stream was used where its draws cannot be counted."""


class Ledger(dict[str, int]):
    """How many keys each site has drawn. It prints as a table."""

    def __str__(self) -> str:
        rows = [("site", "draws"), *((site, str(count)) for site, count in self.items())]
        left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{site:<{left}}  {count:>{right}}" for site, count in rows)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Draws:
    """The draws of one run of a function. As part of a result's tree structure, JAX's own caches store it."""

    counts: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> "Draws":
        return cls(tuple(sorted(counts.items())))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamState:
    """A stream's root key and counters as a pytree, which can pass through a JAX transform."""

    root: Array
    counters: dict[str, Any]
    counting: bool = dataclasses.field(metadata={"static": True})
    """True in an abstract pass, which only finds out what a function draws and so needs no counters."""

    def after(self, draws: Draws) -> "StreamState":
        """The state for the next iteration of a loop."""
        counts = dict(draws.counts)
        counters = {site: counter + np.uint32(counts.get(site, 0)) for site, counter in self.counters.items()}
        return dataclasses.replace(self, counters=counters)


class Stream:
    """The keys of one training step. Each is a function of (seed, step, site, draws so far at that site).

    So `(seed, step)` is all the RNG state there is, and a draw at one site moves no key at another.

    Args:
        seed: An integer from 0 to 2**64 - 1, or a JAX key. It may be traced.
        step: An integer from 0 to 2**32 - 1. It may be traced.
    """

    def __init__(
        self, seed: int | Integer[Array, ""] | PRNGKeyArray, step: int | Integer[Array, ""] = 0
    ) -> None:
        self._open(StreamState(_root(seed, step), {}, counting=False))

    def next(self, site: str) -> PRNGKeyArray:
        """A new key for the site of this name."""
        self._check()
        counter = self._counter(_check_site(site))
        key = _draw(self._state.root, bits.address_of(site), counter)
        self._count({site: 1})
        auditing.note_draw(key, site, counter)
        return key

    def rngs(self, *sites: str) -> dict[str, PRNGKeyArray]:
        """A new key for each site, by default `"dropout"`: the `rngs=` of a Linen `apply` or `init`."""
        return {site: self.next(site) for site in sites or ("dropout",)}

    @property
    def ledger(self) -> Ledger:
        """The draws made so far. Inside a transformed function: those of this one run of it."""
        return Ledger(sorted(self._drawn.items()))

    def __repr__(self) -> str:
        return f"Stream(ledger={dict(self.ledger)})"

    def __reduce__(self) -> NoReturn:
        raise StreamError("a copy of a Stream would repeat its keys. To checkpoint it, save (seed, step).")

    def _open(self, state: StreamState) -> None:
        self._state, self._drawn = state, dict[str, int]()
        self._trace = get_opaque_trace_state()
        self._refusal: str | None = None

    def _check(self) -> None:
        if self._refusal:
            raise StreamError(self._refusal)
        if self._trace != get_opaque_trace_state():
            raise StreamError(f"this Stream was used across the boundary of {_RAW_TRANSFORM}")

    def _counter(self, site: str) -> Any:
        return self._state.counters.get(site, np.uint32(0)) + np.uint32(self._drawn.get(site, 0))

    def _count(self, counts: Mapping[str, int]) -> None:
        totals = {site: self._drawn.get(site, 0) + count for site, count in counts.items() if count}
        for site, total in totals.items():
            if total > _LARGEST:
                raise StreamError(f"site {site!r} needs {total} draws in one step, but can have {_LARGEST}")
        self._drawn |= totals


def _refuse_flattening(stream: Stream) -> NoReturn:
    raise StreamError(
        f"a Stream can only be the first argument of an rng transform. It was passed into {_RAW_TRANSFORM}"
    )


jax.tree_util.register_pytree_node(Stream, _refuse_flattening, lambda *_: Stream(0))  # Never unflattened.


class StreamScope:
    """A transform's access to the stream that it holds: it reads the counters, and advances them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.counting = stream._state.counting
        self.counting_state = StreamState(stream._state.root, {}, counting=True)

    def state_for(self, draws: Draws) -> StreamState:
        """The state with only these sites' counters, so that no other site can cause a new compilation."""
        if self.counting:
            return self.counting_state
        counters = {site: self._stream._counter(site) for site, _ in draws.counts}
        return StreamState(self.counting_state.root, counters, counting=False)

    def advance(self, draws: Draws, times: int = 1) -> None:
        """Enters a function's draws in the ledger, whether or not its Python body ran."""
        self._stream._count({site: count * times for site, count in draws.counts})


@contextlib.contextmanager
def hold(stream: Stream) -> Iterator[StreamScope]:
    """Holds a stream for a transform. Meanwhile it refuses to draw."""
    if not isinstance(stream, Stream):
        raise TypeError(f"expected an rng.Stream, such as rng.Stream(seed, step), got {stream!r}")
    stream._check()
    stream._refusal = (
        "this Stream is held by an rng transform. Use the stream that is passed to the transformed "
        "function as its first argument, not the outer one."
    )
    try:
        yield StreamScope(stream)
    finally:
        stream._refusal = None


@contextlib.contextmanager
def temporary_stream(state: StreamState) -> Iterator[Stream]:
    """A fresh stream for one trace of a function, so that repeated and discarded traces never add up."""
    stream = Stream.__new__(Stream)
    stream._open(state)
    try:
        yield stream
    finally:
        stream._refusal = (
            "this Stream belonged to a transformed function that has returned. Use the outer stream, "
            "which has counted that function's draws."
        )


def replay(
    seed: int | Integer[Array, ""] | PRNGKeyArray,
    step: int | Integer[Array, ""],
    site: str,
    draw: int | Integer[Array, ""] = 0,
) -> PRNGKeyArray:
    """The key that `Stream(seed, step)` gives at `site` after `draw` earlier draws there."""
    return _draw(_root(seed, step), bits.address_of(_check_site(site)), validation.word("draw", draw))


def _check_site(site: object) -> str:
    if not isinstance(site, str):
        raise TypeError(f"site must be a name, such as 'encoder', got {site!r}")
    return site


def _root(seed: Any, step: Any) -> Array:
    if isinstance(seed, jax.core.Tracer) and not seed.shape and jnp.issubdtype(seed.dtype, jnp.integer):
        seed = jnp.stack([_high_word(seed), seed.astype(np.uint32)])
    elif isinstance(seed, numbers.Integral) or (
        getattr(seed, "shape", None) == () and jnp.issubdtype(seed.dtype, jnp.integer)
    ):
        if not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
        seed = np.array(divmod(int(seed), 2**32), np.uint32)
    bits.check_key("seed, unless an integer,", seed)
    return _at_step(seed, validation.word("step", step))


@jax.jit
def _at_step(seed: Array, step: Array) -> Array:
    return jnp.stack(_at_count(bits.words_of(seed), bits.Tag.STEP, step))


@jax.jit
def _draw(root: Array, site: tuple[Array, Array], counter: Array) -> Array:
    return bits.key_of(_at_count(bits.derive(bits.words_of(root), *site), bits.Tag.DRAW, counter))


def _at_count(key: bits.Words, tag: bits.Tag, count: Array) -> bits.Words:
    """A traced count cannot be refused, and no key is NaN. So one past 32 bits gets a key of its own."""
    return bits.derive(key, _high_word(count) ^ np.uint32(tag), count)


def _high_word(value: Array) -> Array:
    return (value >> 32 if value.dtype.itemsize > 4 else jnp.zeros_like(value)).astype(np.uint32)
