"""Addressed dropout outside a layer, for embeddings and heads."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Integer, PRNGKeyArray

from rnnkit.core import masking, sharding, validation
from rnnkit.core.precision import accumulation_dtype
from rnnkit.core.validation import Lists
from rnnkit.rng import auditing, bits, masks

_LARGEST_START = 2**31 - 1


def dropout(
    key: PRNGKeyArray | None,
    xs: Float[ArrayLike, "*steps features"],
    rate: float,
    *,
    deterministic: bool = False,
    example_ids: Integer[ArrayLike, "*batch"] | Lists | None = None,
    start: Integer[ArrayLike, "*#batch"] | Lists | None = None,
    seq_lengths: Integer[ArrayLike, "*batch"] | Lists | None = None,
    mask: Bool[ArrayLike, "*steps"] | Lists | None = None,
    time_major: bool = False,
) -> Float[Array, "*steps features"]:
    """Dropout whose bits depend on (key, example id, position, unit) alone, as a layer's do.

    Args:
        key: One JAX key. It may be None when nothing is dropped.
        xs: Sequences `[*batch, T, F]`, or single steps `[*batch, F]`. The shape of `example_ids` says which;
            without it, two axes are `[B, F]` and more are sequences.
        rate: The probability of dropping a unit. The others are scaled by `1 / (1 - rate)`.
        deterministic: Turns dropout off.
        example_ids: `[*batch]`, which example each row is. By default the row's number.
        start: `[*batch]`, or one number: the position of the first step. When running in chunks or step by
            step, pass `carry.position` as it was before them.
        seq_lengths: `[*batch]`. Steps from here on are padding, which comes out as 0.
        mask: The axes of `xs` but its last, true at real steps. Other steps are padding and take no position.
        time_major: T is the first axis of `xs` and `mask`.
    """
    validation.check_rate("rate", rate)
    validation.check_flag("deterministic", deterministic)
    validation.check_flag("time_major", time_major)
    inputs = validation.features_last("xs", xs)
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        raise TypeError(f"xs must hold floats, got dtype {inputs.dtype}")
    if example_ids is None:
        has_time = inputs.ndim > 2 or (time_major and inputs.ndim == 2)
    else:
        has_time = validation.real_array("example_ids", example_ids).ndim < inputs.ndim - 1
    time_axis = (0 if time_major else inputs.ndim - 2) if has_time else None
    batch_shape = inputs.shape[:-1] if time_axis is None else validation.without(inputs.shape[:-1], time_axis)

    active = bool(rate) and not deterministic
    ids = masks.check(key, example_ids, batch_shape, active=active)
    first = None
    if start is not None:
        shape = validation.real_array("start", start).shape and batch_shape
        first = validation.integers("start", start, shape, "one for each row", _LARGEST_START)
    if seq_lengths is not None and time_axis is None:
        raise ValueError(f"seq_lengths needs sequences, but xs of shape {inputs.shape} has no time axis")
    lengths = None if time_axis is None else validation.lengths(seq_lengths, inputs, time_axis)
    arrays = key, inputs, ids, first, lengths, validation.step_flags("mask", mask, inputs)
    return _run(float(rate) if active else 0.0, time_axis, auditing.current_site(), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(rate: float, time_axis: int | None, site: str | None, key: Array, xs: Array, *rest: Any) -> Array:
    def run(
        key: Array,
        xs: Array,
        ids: Array | None,
        start: Array | None,
        lengths: Array | None,
        mask: Array | None,
    ) -> Array:
        shape, axis = xs.shape, time_axis or 0
        if time_axis is None:
            xs, mask = jax.tree.map(lambda array: array[None], (xs, mask))
        if start is not None:
            start = jnp.broadcast_to(start, validation.without(xs.shape[:-1], axis))
        invalid = masking.invalid_rows(axis, [mask], [(ids, masks.LARGEST_ID), (start, _LARGEST_START)])
        mask = masking.within_lengths(masking.as_booleans(mask), lengths, xs.shape[:-1], axis)
        ys = masking.zero_padding(xs, mask)
        if rate:
            examples = masks.identify(key, ids, xs, axis)
            first = 0 if start is None else start.astype(np.int32)
            positions = masking.positions(first, mask, xs.shape[:-1], axis)
            keys = examples.keys_below(masks.site_key(examples.key, bits.Tag.STANDALONE_DROPOUT))
            if site is not None and rate < 1:
                auditing.note_masks(site, examples.key, keys, examples.ids, positions, mask, xs)
            keep = masks.keep(keys, positions, xs.shape[-1], rate)
            ys = masks.drop(ys.astype(accumulation_dtype(xs.dtype)), keep, rate).astype(xs.dtype)
        return (ys if invalid is None else masking.fill_with_nan(ys, invalid)).reshape(shape)

    return sharding.compiler_sharded(run, (key, xs, *rest), lambda: PartitionSpec(*sharding.spec_of(xs)))
