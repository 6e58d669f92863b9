"""Runs a stretch of time through layers and directions, with dropout in its places."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rnnkit import backends
from rnnkit.backends import Operands, StepMasks
from rnnkit.cells import State, Weights
from rnnkit.cells.forms import Form
from rnnkit.core import masking, merging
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
    every, axis, shape = plan.shared.truncate_every, plan.shared.time_axis, counters.positions.shape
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
    inputs: tuple[Array, dict[str, Array]],
    timeline: Timeline,
    examples: Examples | None,
) -> Results:
    """Runs the slots that `states` names. `weights` has each one's arranged weights and state to reset to.

    `inputs` are `xs` and the side inputs. Like the states and the results, they are flat. Given one direction
    of two, it leaves `finish_layer` to the caller.
    """
    finals, history, (xs, sides) = {}, {}, cast(inputs, plan.shared.matmul.accumulator)
    for layer, slots in itertools.groupby(sorted(states), lambda slot: slot[0]):
        dropped, ys = xs, []
        if examples is not None and plan.input_rates[layer]:
            dropped = dropout.drop_input(plan, layer, xs, examples, timeline.counters)
        for slot in slots:
            arranged, reset_to = weights[slot]
            recurrence = dataclasses.replace(plan.recurrences[layer], reverse=plan.directions[slot[1]][1])
            recurrence, (kernel, bias, matrices, vectors) = recurrence.with_weights(arranged)
            own_sides = tuple(sides[name] for name in recurrence.cell.side_features())
            finals[slot], outputs = backends.BACKENDS[plan.implementations[layer]].run(
                recurrence,
                Operands(kernel, bias, matrices, vectors, states[slot], reset_to, dropped, own_sides),
                _step_masks(plan, slot, timeline, examples),
            )
            history[slot], y = recurrence.output_parts(outputs)
            ys.append(y)
        if len(ys) == len(plan.directions):
            xs = finish_layer(plan, layer, xs, ys)
        else:  # With nothing left to add to them, outputs are narrowed before they span the sequence.
            xs = ys[0] if plan.residual or plan.merge != "concat" else _narrow_if_last(plan, layer, ys[0])
    return Results(finals, xs, history)


def finish_layer(plan: Plan, layer: int, xs: Array, directions: Sequence[Array]) -> Array:
    """A layer's outputs, from its inputs before dropout and the outputs of each direction."""
    ys, form = directions[0], plan.recurrences[layer].output_form
    if len(directions) == 2:
        joined = merging.join(plan.merge, *map(form.restore, directions))
        ys = Form((*form.shape[:-1], joined.shape[-1])).flatten(joined)
    return _narrow_if_last(plan, layer, ys + xs if plan.residual and layer else ys)


def _narrow_if_last(plan: Plan, layer: int, ys: Array) -> Array:
    return ys.astype(plan.shared.matmul.operand) if layer == len(plan.recurrences) - 1 else ys


def _step_masks(plan: Plan, slot: Slot, timeline: Timeline, examples: Examples | None) -> StepMasks:
    """All of the slot's masks, time-major."""
    masks = jax.tree.map(lambda flags: jnp.moveaxis(flags, plan.shared.time_axis, 0), timeline.masks[slot[1]])
    if examples is not None:
        address = plan, slot, examples, timeline.counters
        if plan.recurrences[slot[0]].recurrent_dropout_rate:
            masks = masks._replace(recurrent_keep=dropout.recurrent_mask(*address))
        if plan.shared.zoneout_rate:
            masks = masks._replace(zoneout_keep=dropout.zoneout_masks(*address))
    return masks
