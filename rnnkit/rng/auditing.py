"""Finds dropout masks that are used more than once, by logging their addresses as the program runs."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from rnnkit.core import callers, sharding
from rnnkit.rng import bits


class Reuse(NamedTuple):
    """Masks that the same sites share. A mask here is that of one example at one position."""

    sites: tuple[str, ...]
    """Each use, as `file:line`, the layer, and the stream's draw if the key came straight from one."""
    masks: int
    example_id: int
    """With `position`, the first of these masks."""
    position: int

    def __str__(self) -> str:
        uses = collections.Counter(self.sites)
        lines = (f"\n  {site}" + (f" ({count} times)" if count > 1 else "") for site, count in uses.items())
        first = f"example {self.example_id}, position {self.position}"
        return f"{self.masks} masks, the first at {first}, are each used by:{''.join(lines)}"


@dataclasses.dataclass
class Report:
    """What `audit` found. It is filled in when the `with` block ends."""

    masks: int = 0
    """How many masks were applied. Zero means that no rnnkit dropout ran."""
    reuses: list[Reuse] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        if not self.reuses:
            return f"{self.masks} masks, none reused"
        advice = "Draw a key for each use, pass the carry between chunks, give microbatches example_ids."
        return "\n".join([*map(str, self.reuses), advice])


class _Log(NamedTuple):
    masks: list[tuple[str, np.ndarray]]
    """A site, and rows of (two words of the key, two of the example's key, position, example id)."""
    draws: dict[tuple[int, ...], str]


_logs: list[_Log] = []  # Callbacks run on other threads, so this is shared by all.
_auditing = jax.make_user_context(default_value=False)  # Part of jit's cache key.


@contextlib.contextmanager
def audit() -> Iterator[Report]:
    """Reports every mask of an rnnkit layer or of `rng.dropout` that the block applies more than once.

    Jitted functions are traced again with logging inside the block, and are unchanged outside it.
    """
    report, log = Report(), _Log([], {})
    _logs.append(log)
    try:
        with _auditing(True):
            yield report
    finally:
        jax.effects_barrier()
        _logs[:] = [other for other in _logs if other is not log]
    report.masks = sum(len(rows) for _, rows in log.masks)
    report.reuses = _find_reuses(log)


def current_site() -> str | None:
    """The user's line, during an audit."""
    return callers.location() if _auditing.value else None


def note_draw(key: Array, site: str, counter: Array) -> None:
    """Lets an audit name the stream's draw behind a key."""
    if _auditing.value:
        _note_p.bind(*bits.words_of(key), jnp.asarray(counter), sink=functools.partial(_log_draws, site))


def note_masks(
    site: str, key: bits.Words, rows: bits.Words, ids: Array, positions: Array, mask: Array | None, xs: Array
) -> None:
    """Logs the masks of the real steps. `rows` is each example's key."""
    # Made from xs, this keeps the note inside any loop, and in each lane of any vmap, that xs varies in.
    real = xs[..., :0].astype(bool).all(-1)
    if mask is not None:
        real &= mask
    varying = sharding.varying_axes(real, rows, positions)
    for axis in sharding.manual_axes():
        if axis not in varying and sharding.tracks_varying(axis):  # Copies of one computation are one use.
            real &= lax.axis_index(axis) == 0
    columns = jnp.broadcast_arrays(real, *key, *rows, positions.astype(np.uint32), ids)
    _note_p.bind(*columns, sink=functools.partial(_log_masks, site))


def _log_draws(site: str, *columns: np.ndarray) -> None:
    for *key, counter in np.stack(columns, axis=-1).reshape(-1, 3).tolist():
        for log in _logs:
            log.draws[tuple(key)] = f", draw {counter} of {site!r}"


def _log_masks(site: str, real: np.ndarray, *columns: np.ndarray) -> None:
    for log in _logs:
        log.masks.append((site, np.stack(columns, axis=-1)[np.asarray(real)]))


def _find_reuses(log: _Log) -> list[Reuse]:
    uses = collections.defaultdict(list)
    for site, rows in log.masks:
        for first, second, *address in rows.tolist():
            uses[tuple(address)].append(site + log.draws.get((first, second), ""))
    shared = collections.defaultdict(list)
    for (*_, position, example_id), sites in uses.items():
        if len(sites) > 1:
            shared[tuple(sorted(sites))].append((example_id, position))
    return [Reuse(sites, len(masks), *min(masks)) for sites, masks in sorted(shared.items())]


# `jax.debug.callback` as a primitive of our own, on operands of one shape. JAX repeats its own in the
# recomputation of `jax.checkpoint`, which would look like reuse; any other effect runs only once.
_note_p = Primitive("rnnkit_note")
_note_p.multiple_results = True


def _call(*columns: Array, sink: Callable[..., None]) -> list[Array]:
    jax.debug.callback(lambda *columns: sink(*map(np.asarray, columns)), *columns)
    return []


def _types_and_effects(*_: Any, sink: Any) -> Any:
    return [], jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _batch(axis: Any, columns: list[Array], dims: list[int | None], *, sink: Any) -> Any:
    if any(dim is not None for dim in dims):
        columns = [
            batching.bdim_at_front(c, d, axis.size, axis.explicit_mesh_axis)
            for c, d in zip(columns, dims, strict=True)
        ]
    return _note_p.bind(*columns, sink=sink), []


_note_p.def_impl(_call)
_note_p.def_effectful_abstract_eval(_types_and_effects)
mlir.register_lowering(_note_p, mlir.lower_fun(_call, multiple_results=True), cacheable=False)
batching.fancy_primitive_batchers[_note_p] = _batch
