"""Addressed dropout outside a layer, for embeddings and heads."""

import functools
from typing import Any, Literal, NamedTuple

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

_LARGEST_COUNT = 2**31 - 1


class _Rows(NamedTuple):
    """The arguments that have a number for each row."""

    ids: Array | None
    start: Array | None
    segment: Array | None
    lengths: Array | None


def dropout(
    key: PRNGKeyArray | None,
    xs: Float[ArrayLike, "*steps features"],
    rate: float,
    *,
    mode: Literal["step", "sequence"] = "step",
    deterministic: bool = False,
    example_ids: Integer[ArrayLike, "*batch"] | Lists | None = None,
    start: Integer[ArrayLike, "*#batch"] | Lists | None = None,
    segment: Integer[ArrayLike, "*#batch"] | Lists | None = None,
    seq_lengths: Integer[ArrayLike, "*batch"] | Lists | None = None,
    mask: Bool[ArrayLike, "*steps"] | Lists | None = None,
    resets: Bool[ArrayLike, "*steps"] | Lists | None = None,
    time_major: bool = False,
) -> Float[Array, "*steps features"]:
    """Dropout whose bits depend on (key, example id, position, unit) alone, as a layer's do.

    Args:
        key: One JAX key. It may be None when nothing is dropped.
        xs: Sequences `[*batch, T, F]`, or single steps `[*batch, F]`. The shape of `example_ids` says which;
            without it, two axes are `[B, F]` and more are sequences.
        rate: The probability of dropping a unit. The others are scaled by `1 / (1 - rate)`.
        mode: `"step"` draws a new mask at each step. `"sequence"` draws one that lasts until the row's next
            reset: its bits depend on the segment's number in place of the position.
        deterministic: Turns dropout off.
        example_ids: `[*batch]`, which example each row is. By default the row's number.
        start: `[*batch]`, or one number: the position of the first step. When running in chunks or step by
            step, pass `carry.position` as it was before them.
        segment: Likewise, the resets before the first step: `carry.segment` as it was.
        seq_lengths: `[*batch]`. Steps from here on are padding, which comes out as 0.
        mask: The axes of `xs` but its last, true at real steps. Other steps are padding and take no position.
        resets: Shaped like `mask`, true where a new segment starts.
        time_major: T is the first axis of `xs`, `mask` and `resets`.
    """
    validation.check_rate("rate", rate)
    validation.check_choice("mode", mode, ("step", "sequence"))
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
    if seq_lengths is not None and time_axis is None:
        raise ValueError(f"seq_lengths needs sequences, but xs of shape {inputs.shape} has no time axis")
    rows = _Rows(
        ids,
        _check_counter("start", start, batch_shape),
        _check_counter("segment", segment, batch_shape),
        None if time_axis is None else validation.lengths(seq_lengths, inputs, time_axis),
    )
    flags = validation.step_flags("mask", mask, inputs), validation.step_flags("resets", resets, inputs)
    static = float(rate) if active else 0.0, mode == "sequence", time_axis, auditing.current_site()
    return _run(*static, key, inputs, rows, flags)


def _check_counter(name: str, value: object, batch_shape: validation.Shape) -> Array | None:
    if value is None:
        return None
    shape = validation.real_array(name, value).shape and batch_shape
    return validation.integers(name, value, shape, "one for each row", _LARGEST_COUNT)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    rate: float,
    per_sequence: bool,
    time_axis: int | None,
    site: str | None,
    key: Array,
    xs: Array,
    *rest: Any,
) -> Array:
    def run(key: Array, xs: Array, rows: _Rows, flags: tuple[Array | None, ...]) -> Array:
        shape, axis = xs.shape, time_axis or 0
        if time_axis is None:
            xs, flags = jax.tree.map(lambda array: array[None], (xs, flags))
        steps_shape = xs.shape[:-1]
        batch_shape = validation.without(steps_shape, axis)
        counters = [
            None if c is None else jnp.broadcast_to(c, batch_shape) for c in (rows.start, rows.segment)
        ]
        limits = [
            (masks.unsigned(rows.ids), masks.LARGEST_ID),
            *((counter, _LARGEST_COUNT) for counter in counters),
        ]
        invalid = masking.invalid_rows(axis, flags, limits)
        mask, resets = map(masking.as_booleans, flags)
        mask = masking.within_lengths(mask, rows.lengths, steps_shape, axis)
        ys = masking.zero_padding(xs, mask)
        if rate:
            examples = masks.identify(key, rows.ids, xs, axis)
            start, segment = (
                jnp.zeros(batch_shape, np.int32) if c is None else c.astype(np.int32) for c in counters
            )
            positions = masking.positions(start, mask, steps_shape, axis)
            kind = bits.Tag.STANDALONE_SEQUENCE_DROPOUT if per_sequence else bits.Tag.STANDALONE_DROPOUT
            keys = examples.keys_below(masks.site_key(examples.key, kind))
            if site is not None and rate < 1:
                auditing.note_masks(site, examples.key, keys, examples.ids, positions, mask, xs)
            counter = masking.totals(segment, resets, axis) if per_sequence else positions
            keep = masks.keep(keys, counter, xs.shape[-1], rate)
            ys = masks.drop(ys.astype(accumulation_dtype(xs.dtype)), keep, rate).astype(xs.dtype)
        return (ys if invalid is None else masking.fill_with_nan(ys, invalid)).reshape(shape)

    return sharding.compiler_sharded(run, (key, xs, *rest), lambda: PartitionSpec(*sharding.spec_of(xs)))
