"""Runs a stretch of time through layers and directions, with dropout in its places."""

import dataclasses
import itertools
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
    xs: Array,
    timeline: Timeline,
    examples: Examples | None,
) -> Results:
    """Runs the slots that `states` names. `weights` has each one's arranged weights and state to reset to."""
    recurrence, finals, history = plan.recurrence, {}, {}
    xs = cast(xs, recurrence.matmul.accumulator)
    for layer, slots in itertools.groupby(sorted(states), lambda slot: slot[0]):
        if examples is not None and plan.input_rates[layer]:
            xs = dropout.drop_input(plan, layer, xs, examples, timeline.counters)
        hs = []
        for slot in slots:
            finals[slot], outputs = backends.BACKENDS[plan.implementation].run(
                dataclasses.replace(recurrence, reverse=plan.directions[slot[1]][1]),
                _operands(*weights[slot], states[slot], xs),
                _step_masks(plan, slot, timeline, examples),
            )
            hs.append(recurrence.output_parts(outputs)["h"])
            if recurrence.return_states:
                history[slot] = outputs
        xs = jnp.concatenate(hs, axis=-1)
        if recurrence.return_states:  # On padding the back end has returned the state, and not 0.
            xs = masking.zero_padding(xs, timeline.masks[0].mask)
    is_last = max(states)[0] == plan.slots[-1][0]
    return Results(finals, xs.astype(recurrence.matmul.operand) if is_last else xs, history)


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


def _operands(weights: Weights, reset_to: State | None, state: State, xs: Array) -> Operands:
    others = {name: weight for name, weight in weights.items() if name not in ("kernel", "bias")}
    matrices, vectors = ({name: w for name, w in others.items() if w.ndim == ndim} for ndim in (2, 1))
    return Operands(weights["kernel"], weights.get("bias"), matrices, vectors, state, reset_to, xs)
