"""Dropout whose every bit has an address: key, kind, layer, direction, example, position and unit."""

import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from rnnkit.core import sharding, validation
from rnnkit.rng import bits

LARGEST_ID = 2**32 - 1


def check(
    key: Any, example_ids: object, batch_shape: validation.Shape, *, active: bool, by_example: bool = True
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
        ids = validation.integers("example_ids", ids, batch_shape, "one id for each row", LARGEST_ID)
    if not active:
        return None
    if by_example:
        _check_ids(key, example_ids, batch_shape)
    return ids


def unsigned(ids: Array | None) -> Array | None:
    """Without x64, jit turns an id from 2**31 on into a negative int32, whose bits are still that id's."""
    return ids.astype(np.uint32) if ids is not None and ids.dtype == np.int32 else ids


def _check_ids(key: Array, ids: object, batch_shape: validation.Shape) -> None:
    axes, key_is_constant = sharding.manual_axes(), not isinstance(key, jax.core.Tracer)
    untracked = not all(map(sharding.tracks_varying, axes))
    if ids is None and not batch_shape and key_is_constant:
        _refuse_lone_example()
    if ids is None and axes and (key_is_constant or untracked):
        raise ValueError(
            f"dropout needs example_ids under shard_map or pmap (here over {axes}), or shards could get "
            "the same masks. Only a shard_map with check_vma=True can see that each has its own key instead. "
            "Pass jnp.arange(batch_size) in, sharded like the input."
        )
    # Where JAX does not track what varies over devices, constants are still known not to.
    if untracked and key_is_constant and not validation.is_traced(ids):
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
    first, second = bits.words_of(key)
    if ids is None:
        batch_shape = validation.without(xs.shape[:-1], time_axis)
        if by_example and not batch_shape and not sharding.varying_axes(key):
            first = _require_mapped_p.bind(first)
        ids = lax.iota(np.uint32, math.prod(batch_shape)).reshape(batch_shape)
    if by_example:
        if axes := sharding.varying_axes(xs) - sharding.varying_axes(key, ids):
            raise _same_masks(f"the shard_map axes {sorted(axes)}", "shard")
        # An empty slice of booleans is mapped whenever xs is, costs nothing, and has no derivative.
        ids = _refuse_unmapped(ids, key, xs[..., :0].astype(bool))
    return Examples((first, second), jnp.expand_dims(ids, time_axis).astype(np.uint32))


def site_key(key: bits.Words, kind: bits.Tag, layer: int = 0, direction: int = 0) -> bits.Words:
    """The key of one kind of dropout in one layer and direction."""
    return bits.derive(key, *site_address(kind, layer, direction))


def site_address(kind: bits.Tag, layer: int, direction: int = 0) -> tuple[int, int]:
    """Where `site_key` lies below the call's key."""
    return kind, 2 * layer + direction


def keep(keys: bits.Words, counters: Array, units: int, rate: float) -> Array:
    """`[*counters.shape, units]` booleans, each false with probability `rate`."""
    shape = (*counters.shape, units)
    if rate == 1:
        return jnp.zeros_like(counters[..., None], bool, shape)
    low, high, counters = (jnp.broadcast_to(word, counters.shape)[..., None] for word in (*keys, counters))
    numbers = lax.broadcasted_iota(np.uint32, shape, len(shape) - 1)
    return bits.threefry((low, high), counters.astype(np.uint32), numbers)[0] >= threshold(rate)


def threshold(rate: float) -> np.uint32:
    """The least random word that keeps a unit."""
    return np.uint32(min(round(rate * 2**32), 2**32 - 1))


def draw(
    key: bits.Words, path: bits.Path, ids: Array | None, counters: Array, units: int, rate: float
) -> Array:
    """`keep` for the key at `path` below `key`, or with `ids` for those examples' keys below that one."""
    for address in path:
        key = bits.derive(key, *address)
    return keep(key if ids is None else bits.derive(key, bits.Tag.EXAMPLE, ids), counters, units, rate)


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


def _refuse_lone_example(*_: object) -> NoReturn:
    raise ValueError(
        "dropout needs example_ids when the input has no batch axis and vmap does not map the key, or "
        "examples that share a key would get the same mask. Pass this example's number, or 0 if each call "
        "has its own key; under vmap, map over keys or over jnp.arange(batch_size)."
    )


# An identity that only a vmap over its operand removes, and that refuses to run. A jitted function is traced
# before an outer vmap sees it, so whether its key is mapped is not known until it is compiled.
_require_mapped_p = Primitive("rnnkit_require_mapped")
_require_mapped_p.def_abstract_eval(lambda word: word)
_require_mapped_p.def_impl(_refuse_lone_example)
mlir.register_lowering(_require_mapped_p, _refuse_lone_example)
batching.primitive_batchers[_require_mapped_p] = lambda words, axes: (words[0], axes[0])


def _same_masks(where: str, verb: str) -> ValueError:
    return ValueError(
        f"the input varies along {where}, but neither example_ids nor key does, so different examples would "
        f"get the same dropout masks. Number the examples, and {verb} example_ids together with the input."
    )
