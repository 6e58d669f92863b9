"""Dropout whose every bit has an address: key, kind, layer, direction, example, position and unit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rnnkit import shapes, sharding
from rnnkit.rng import bits


def check_example_ids(example_ids: Any, batch_shape: shapes.Shape, *, needed: bool) -> Array | None:
    """The ids as given, or None where row numbers will do. `needed` says that dropout is active."""
    if example_ids is not None:
        ids = shapes.integers("example_ids", example_ids, batch_shape, "one id for each row", 2**32 - 1)
        return ids.astype(np.uint32)
    if needed and not batch_shape:
        raise ValueError(
            "dropout needs example_ids when the input has no batch axis, or every example would get the same "
            "mask. Pass this example's number; under vmap, map over jnp.arange(batch_size)."
        )
    if needed and (axes := sharding.manual_axes()):
        raise ValueError(
            f"dropout needs example_ids under shard_map or pmap (here over {axes}), or every shard would get "
            "the same masks. Pass jnp.arange(batch_size) in, sharded like the input."
        )
    return None


def row_ids(key: Array, example_ids: Array | None, xs: Array, batch_shape: shapes.Shape) -> Array:
    """The id of each row, by default its number. Refuses ids and a key that repeat where `xs` does not."""
    if example_ids is None:
        example_ids = lax.iota(np.uint32, math.prod(batch_shape)).reshape(batch_shape)
    if axes := sharding.varying_axes(xs) - sharding.varying_axes(key, example_ids):
        raise _same_masks(f"the shard_map axes {sorted(axes)}", "shard")
    # An empty slice of booleans is mapped whenever xs is, costs nothing, and has no derivative.
    return _refuse_unmapped(example_ids, key, xs[..., :0] == 0)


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


def step_dropout(xs: Array, rate: float, key: Array, layer: int, ids: Array, positions: Array) -> Array:
    """Dropout on the input of a layer, new at each position, and shared by both directions.

    `positions` has the shape of `xs` without its last axis, and `ids` broadcasts against it.
    """
    if rate == 1:
        return jnp.zeros_like(xs)
    site = bits.derive(bits.words_of(key), bits.Tag.STEP_DROPOUT, 2 * layer)
    low, high = bits.derive(site, bits.Tag.EXAMPLE, ids)
    units = lax.broadcasted_iota(np.uint32, xs.shape, xs.ndim - 1)
    words = bits.word_at((low[..., None], high[..., None]), positions[..., None], units)
    keep = words >= np.uint32(min(round(rate * 2**32), 2**32 - 1))
    return jnp.where(keep, xs * (1 / (1 - rate)), 0)
