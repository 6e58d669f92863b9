"""Dropout whose every bit has an address: key, kind, layer, direction, example, position and unit."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit.core import sharding, validation
from rnnkit.rng import bits


def check(
    key: Any, example_ids: Any, batch_shape: validation.Shape, *, active: bool, by_example: bool = True
) -> Array | None:
    """Checks the key and the ids of a call. Returns the ids, or None where row numbers will do."""
    if key is not None:
        bits.check_key("key", key)
    elif active:
        raise ValueError(
            "a dropout rate is not zero: pass key= to train, or deterministic=True to turn it off"
        )
    ids = example_ids
    if ids is not None:
        ids = validation.integers("example_ids", ids, batch_shape, "one id for each row", 2**32 - 1)
    if not active:
        return None
    if by_example:
        _check_ids(key, ids, batch_shape)
    return None if ids is None else ids.astype(np.uint32)


def _check_ids(key: Array, ids: Array | None, batch_shape: validation.Shape) -> None:
    axes = sharding.manual_axes()
    if ids is None and not batch_shape:
        raise ValueError(
            "dropout needs example_ids when the input has no batch axis, or every example would get the same "
            "mask. Pass this example's number; under vmap, map over jnp.arange(batch_size)."
        )
    if ids is None and axes:
        raise ValueError(
            f"dropout needs example_ids under shard_map or pmap (here over {axes}), or every shard would get "
            "the same masks. Pass jnp.arange(batch_size) in, sharded like the input."
        )
    # Where JAX does not track what varies over devices, constants are still known not to.
    constant = not any(isinstance(value, jax.core.Tracer) for value in (key, ids))
    if constant and not all(map(sharding.tracks_varying, axes)):
        raise _same_masks(f"the device axes {axes}", "shard")


class Examples(NamedTuple):
    """The parts of an address that all the dropout in one call shares."""

    key: bits.Words
    ids: Array
    """With the batch axes, and a time axis of size 1."""

    def keys_below(self, site: bits.Words) -> bits.Words:
        """Each example's key."""
        return bits.derive(site, bits.Tag.EXAMPLE, self.ids)


def identify(
    key: Array, ids: Array | None, xs: Array, time_axis: int, *, by_example: bool = True
) -> Examples:
    """The example in each row of `xs`. Refuses ids and a key that repeat where `xs` does not."""
    if ids is None:
        batch_shape = validation.without(xs.shape[:-1], time_axis)
        ids = lax.iota(np.uint32, math.prod(batch_shape)).reshape(batch_shape)
    if by_example:
        if axes := sharding.varying_axes(xs) - sharding.varying_axes(key, ids):
            raise _same_masks(f"the shard_map axes {sorted(axes)}", "shard")
        # An empty slice of booleans is mapped whenever xs is, costs nothing, and has no derivative.
        ids = _refuse_unmapped(ids, key, xs[..., :0] == 0)
    return Examples(bits.words_of(key), jnp.expand_dims(ids, time_axis))


def site_key(key: bits.Words, kind: bits.Tag, layer: int = 0, direction: int = 0) -> bits.Words:
    """The key of one kind of dropout in one layer and direction."""
    return bits.derive(key, kind, 2 * layer + direction)


def keep(keys: bits.Words, counters: Array, units: int, rate: float) -> Array:
    """`[*counters.shape, units]` booleans, each false with probability `rate`."""
    shape = (*counters.shape, units)
    if rate == 1:
        return jnp.zeros_like(counters[..., None], bool, shape)
    low, high, counters = (jnp.broadcast_to(word, counters.shape)[..., None] for word in (*keys, counters))
    words = bits.word_at((low, high), counters, lax.broadcasted_iota(np.uint32, shape, len(shape) - 1))
    return words >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def drop(xs: Array, keep: Array, rate: float) -> Array:
    """Zeroes what is not kept, and scales the rest so that the expectation stays."""
    return jnp.where(keep, xs * (1 / (1 - rate) if rate < 1 else 0), 0)


@jax.custom_batching.custom_vmap
def _refuse_unmapped(ids: Array, key: Array, inputs: Array) -> Array:
    return ids


@_refuse_unmapped.def_vmap
def _(size: int, mapped: list[bool], ids: Array, key: Array, inputs: Array) -> tuple[Array, bool]:
    ids_mapped, key_mapped, inputs_mapped = mapped
    if inputs_mapped and not (ids_mapped or key_mapped):
        raise _same_masks("a vmap axis", "map")
    return _refuse_unmapped(ids, key, inputs), ids_mapped  # Called again for any outer vmap.


def _same_masks(where: str, verb: str) -> ValueError:
    return ValueError(
        f"the input varies along {where}, but neither example_ids nor key does, so different examples would "
        f"get the same dropout masks. Number the examples, and {verb} example_ids together with the input."
    )
