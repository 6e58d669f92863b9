"""Runs a stretch of time through layers and directions, with dropout in its places."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit import backends
from rnnkit.backends import Operands, StepMasks
from rnnkit.cells import State, Weights
from rnnkit.core import masking
from rnnkit.core.precision import cast
from rnnkit.layers import dropout
from rnnkit.layers.checkpointing import Results
from rnnkit.layers.dropout import Counters
from rnnkit.layers.plan import Plan, Slot
from rnnkit.rng.masks import Examples


class Timeline(NamedTuple):
    """What is known of each step before any is run. Arrays have the axes of the input but its last."""

    masks: tuple[StepMasks, ...]
    """For each direction, without the masks of single units."""
    counters: Counters


def make_timeline(plan: Plan, mask: Array | None, resets: Array | None, counters: Counters) -> Timeline:
    every, axis, shape = plan.recurrence.truncate_every, plan.recurrence.time_axis, counters.positions.shape
    masks = (
        StepMasks(
            mask,
            None if resets is None else masking.resets_in_running_order(resets, mask, reverse, axis),
            None if every is None else masking.truncations(every, mask, resets, shape, reverse, axis),
        )
        for _, reverse in plan.directions
    )
    return Timeline(tuple(masks), counters)


def run(
    plan: Plan,
    weights: dict[Slot, tuple[Weights, State | None]],
    states: dict[Slot, State],
    inputs: tuple[Array, ...],
    timeline: Timeline,
    examples: Examples | None,
) -> Results:
    """Runs the slots that `states` names. `weights` has each one's arranged weights and state to reset to.

    `inputs` are `xs` and the side inputs. Like the states and the results, they are flat.
    """
    finals, history, (xs, *sides) = {}, {}, cast(inputs, plan.recurrence.matmul.accumulator)
    for layer, slots in itertools.groupby(sorted(states), lambda slot: slot[0]):
        if examples is not None and plan.input_rates[layer]:
            xs = dropout.drop_input(plan, layer, xs, examples, timeline.counters)
        ys = []
        for slot in slots:
            arranged, reset_to = weights[slot]
            recurrence = dataclasses.replace(plan.recurrence, reverse=plan.directions[slot[1]][1])
            recurrence, sorted_weights = recurrence.with_weights(arranged)
            finals[slot], outputs = backends.BACKENDS[plan.implementation].run(
                recurrence,
                Operands(*sorted_weights, states[slot], reset_to, xs, tuple(sides)),
                _step_masks(plan, slot, timeline, examples),
            )
            history[slot], y = recurrence.output_parts(outputs)
            ys.append(y)
        xs = jnp.concatenate(ys, axis=-1)
        xs = merge(plan, xs) if len(ys) > 1 else xs
    is_last = max(states)[0] == plan.slots[-1][0]
    return Results(finals, xs.astype(plan.recurrence.matmul.operand) if is_last else xs, history)


def merge(plan: Plan, both: Array) -> Array:
    """A layer's outputs, from those of its two directions side by side."""
    if not (spatial_shape := plan.recurrence.spatial_shape):
        return both
    by_place = both.reshape(*both.shape[:-1], 2, math.prod(spatial_shape), -1)
    return by_place.swapaxes(-3, -2).reshape(both.shape)


def _step_masks(plan: Plan, slot: Slot, timeline: Timeline, examples: Examples | None) -> StepMasks:
    """All of the slot's masks, time-major."""
    masks = timeline.masks[slot[1]]
    if examples is not None:
        address = plan, slot, examples, timeline.counters
        if plan.recurrence.recurrent_dropout_rate:
            masks = masks._replace(recurrent_keep=dropout.recurrent_mask(*address))
        if plan.recurrence.zoneout_rate:
            masks = masks._replace(zoneout_keep=dropout.zoneout_masks(*address))
    return jax.tree.map(lambda flags: jnp.moveaxis(flags, plan.recurrence.time_axis, 0), masks)
